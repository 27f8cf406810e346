//! Whether PodDisruptionBudgets allow a pod to be evicted.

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

/// The PodDisruptionBudgets that were listed, from one namespace or from all.
pub struct DisruptionBudgets(pub Vec<Arc<PodDisruptionBudget>>);

/// The disruption controller's message if it cannot count a budget's pods. Such a budget allows no eviction.
pub fn sync_failure(budget: &PodDisruptionBudget) -> Option<&str> {
    let mut conditions = budget.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let failure =
        conditions.find(|condition| condition.type_ == "DisruptionAllowed" && condition.reason == "SyncFailed")?;
    Some(&failure.message)
}

/// An empty selector covers every pod, and an absent selector covers none.
fn covers(budget: &PodDisruptionBudget, pod: &Pod) -> bool {
    let Some(selector) = budget.spec.as_ref().and_then(|spec| spec.selector.as_ref()) else { return false };
    // A namespace may have thousands of budgets, and this rules most of them out without a copy.
    let has_labels = selector.match_labels.iter().flatten().all(|(key, value)| pod.labels().get(key) == Some(value));
    has_labels
        && budget.metadata.namespace == pod.metadata.namespace
        && Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(pod.labels()))
}

impl DisruptionBudgets {
    /// The budget that covers the pod. Several budgets are an error, because Kubernetes then refuses every eviction.
    pub fn covering(&self, pod: &Pod) -> Result<Option<&PodDisruptionBudget>, Wait> {
        let covering: Vec<_> = self.0.iter().map(Arc::as_ref).filter(|budget| covers(budget, pod)).collect();
        if covering.len() > 1 {
            let message = format!(
                "pod {} is covered by several PodDisruptionBudgets ({}), so Kubernetes refuses to evict it; keep only one budget",
                pod.name_any(),
                short_list(covering.iter().map(|budget| budget.name_any()))
            );
            return Err(Wait::new(Reason::DisruptionBudget, message));
        }
        Ok(covering.first().copied())
    }

    /// Why a budget would refuse to evict the pod even if all `replicas`, and all its other pods, were healthy.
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
        // Gives the number of pods, and the amount as the budget writes it.
        let resolve = |amount: &IntOrString| match amount {
            IntOrString::Int(count) => Some((i64::from(*count), count.to_string())),
            // Kubernetes rounds these percentages up.
            IntOrString::String(text) => {
                let percent = i64::from(text.strip_suffix('%')?.parse::<i32>().ok()?);
                Some(((percent * expected + 99) / 100, text.clone()))
            }
        };
        let spec = budget.spec.as_ref()?;
        let max_unavailable = spec.max_unavailable.as_ref().and_then(resolve);
        let min_available = spec.min_available.as_ref().and_then(resolve);
        let rule = match (max_unavailable, min_available) {
            (Some((0, written)), _) => format!("maxUnavailable: {written}"),
            (_, Some((minimum, written))) if minimum >= expected => format!("minAvailable: {written}"),
            _ => return None,
        };
        let message = format!(
            "PodDisruptionBudget {} ({rule}, of {expected} pods) can never allow an eviction; loosen it",
            budget.name_any()
        );
        Some(Wait::new(Reason::DisruptionBudget, message))
    }

    /// Why a budget would refuse to evict the pod now. This only saves a request: the API server still decides.
    pub fn current_blocker(&self, pod: &Pod) -> Option<Wait> {
        let budget = match self.covering(pod) {
            Ok(budget) => budget?,
            Err(wait) => return Some(wait),
        };
        let status = budget.status.as_ref().filter(|status| status.observed_generation >= budget.metadata.generation);
        let cause = match (sync_failure(budget), status) {
            (Some(cause), _) => format!("the budget is in SyncFailed: {cause}"),
            (None, None) => "the disruption controller has not seen the budget yet".into(),
            (None, Some(status)) if status.disruptions_allowed > 0 => return None,
            (None, Some(status)) => {
                format!("the budget needs {} healthy pods, and has {}", status.desired_healthy, status.current_healthy)
            }
        };
        let message = format!(
            "PodDisruptionBudget {} does not allow evicting pod {} now: {cause}",
            budget.name_any(),
            pod.name_any()
        );
        Some(Wait::new(Reason::DisruptionBudget, message))
    }
}
