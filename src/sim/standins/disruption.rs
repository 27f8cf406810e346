//! The disruption controller, for budgets over StatefulSets.

use std::sync::Arc;

use k8s_openapi::{
    api::{apps::v1::StatefulSet, core::v1::Pod, policy::v1::PodDisruptionBudget},
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{
    Client, ResourceExt,
    core::{Selector, SelectorExt},
};
use serde_json::json;

use super::{PendingRequest, is_owned_by, update_status};
use crate::k8s::resources::pods;

pub fn reconcile(
    client: &Client,
    budget: &PodDisruptionBudget,
    sets: &[Arc<StatefulSet>],
    all_pods: &[Arc<Pod>],
) -> Option<PendingRequest> {
    let spec = budget.spec.as_ref()?;
    let selector = Selector::try_from(spec.selector.clone()?).ok()?;
    let covered =
        || all_pods.iter().filter(|pod| pod.namespace() == budget.namespace() && selector.matches(pod.labels()));
    let owners = sets.iter().filter(|set| covered().any(|pod| is_owned_by(pod, set)));
    let expected: i64 = owners.filter_map(|set| set.spec.as_ref()?.replicas).map(i64::from).sum();
    let healthy = i64::try_from(covered().filter(|pod| pods::is_ready(pod)).count()).ok()?;
    let count = |amount: &IntOrString| match amount {
        IntOrString::Int(count) => Some(i64::from(*count)),
        IntOrString::String(text) => {
            Some((i64::from(text.strip_suffix('%')?.parse::<u8>().ok()?) * expected + 99) / 100)
        }
    };
    let desired = match &spec.max_unavailable {
        Some(max_unavailable) => (expected - count(max_unavailable)?).max(0),
        None => count(spec.min_available.as_ref()?)?,
    };
    let status = json!({
        "observedGeneration": budget.metadata.generation,
        "expectedPods": expected,
        "currentHealthy": healthy,
        "desiredHealthy": desired,
        "disruptionsAllowed": (healthy - desired).max(0),
    });
    update_status(client, budget, &json!(budget.status), status)
}
