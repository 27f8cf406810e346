//! What PodDisruptionBudgets say about evicting a pod.

use std::sync::Arc;

use k8s_openapi::{
    api::{core::v1::Pod, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    ResourceExt,
    core::{Selector, SelectorExt},
};

use crate::domain::types::{
    names::short_list,
    wait::{Reason, Wait},
};

pub struct DisruptionBudgets(pub Vec<Arc<PodDisruptionBudget>>);

/// What the disruption controller says if it cannot count a budget's pods. Such a budget allows no eviction.
pub fn sync_failure(budget: &PodDisruptionBudget) -> Option<&str> {
    let mut conditions = budget.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.find(|it| it.type_ == "DisruptionAllowed" && it.reason == "SyncFailed").map(|it| it.message.as_str())
}

impl DisruptionBudgets {
    /// An error if there are several.
    pub fn covering(&self, pod: &Pod) -> Result<Option<&PodDisruptionBudget>, Wait> {
        // An empty selector covers every pod, and an absent one covers none.
        let covers = |budget: &&PodDisruptionBudget| {
            let selector = budget.spec.as_ref().and_then(|spec| spec.selector.clone());
            selector
                .and_then(|selector| Selector::try_from(selector).ok())
                .is_some_and(|selector| selector.matches(pod.labels()) && budget.namespace() == pod.namespace())
        };
        match self.0.iter().map(Arc::as_ref).filter(covers).collect::<Vec<_>>()[..] {
            [] => Ok(None),
            [budget] => Ok(Some(budget)),
            ref several => Err(Wait::new(
                Reason::DisruptionBudget,
                format!(
                    "pod {} is covered by several PodDisruptionBudgets ({}), so Kubernetes refuses to evict it; keep one",
                    pod.name_any(),
                    short_list(several.iter().map(|budget| budget.name_any()))
                ),
            )),
        }
    }

    /// A budget that refuses this pod even when all `replicas`, and whatever else it covers, are healthy.
    pub fn permanent_blocker(&self, pod: &Pod, replicas: i32) -> Option<Wait> {
        let budget = match self.covering(pod) {
            Ok(budget) => budget?,
            Err(wait) => return Some(wait),
        };
        if let Some(cause) = sync_failure(budget) {
            let message =
                format!("PodDisruptionBudget {} is in SyncFailed, and allows no eviction: {cause}", budget.name_any());
            return Some(Wait::new(Reason::DisruptionBudget, message));
        }
        let expected = i64::from(budget.status.as_ref().map_or(0, |status| status.expected_pods).max(replicas));
        let count = |amount: &IntOrString| match amount {
            IntOrString::Int(count) => Some((i64::from(*count), count.to_string())),
            // Kubernetes rounds these percentages up.
            IntOrString::String(text) => {
                let percent = i64::from(text.strip_suffix('%')?.parse::<i32>().ok()?);
                Some(((percent * expected + 99) / 100, text.clone()))
            }
        };
        let spec = budget.spec.as_ref()?;
        let rule = match (spec.max_unavailable.as_ref().and_then(count), spec.min_available.as_ref().and_then(count)) {
            (Some((0, written)), _) => format!("maxUnavailable: {written}"),
            (_, Some((least, written))) if least >= expected => format!("minAvailable: {written}"),
            _ => return None,
        };
        let message = format!(
            "PodDisruptionBudget {} ({rule}, of {expected} pods) can never allow an eviction; loosen it",
            budget.name_any()
        );
        Some(Wait::new(Reason::DisruptionBudget, message))
    }

    /// Saves asking for an eviction that would be refused. The API server has the last word.
    pub fn current_blocker(&self, pod: &Pod) -> Option<Wait> {
        let budget = match self.covering(pod) {
            Ok(budget) => budget?,
            Err(wait) => return Some(wait),
        };
        let current = budget.status.as_ref().filter(|status| status.observed_generation >= budget.metadata.generation);
        let cause = match (sync_failure(budget), current) {
            (Some(cause), _) => format!("it is in SyncFailed: {cause}"),
            (None, None) => "the disruption controller has not seen it yet".into(),
            (None, Some(status)) if status.disruptions_allowed > 0 => return None,
            (None, Some(status)) => {
                format!("it needs {} healthy pods, and has {}", status.desired_healthy, status.current_healthy)
            }
        };
        let (budget, pod) = (budget.name_any(), pod.name_any());
        Some(Wait::new(
            Reason::DisruptionBudget,
            format!("PodDisruptionBudget {budget} does not allow evicting pod {pod} now: {cause}"),
        ))
    }
}
