//! Finds the evictions that the API server would refuse, by dry runs and from the disruption budgets. Nothing is
//! evicted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use k8s_openapi::api::{core::v1::Pod, policy::v1::PodDisruptionBudget};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, GroupVersionKind, ListParams},
};
use serde_json::Value;

use super::kubernetes::Evidence;
use crate::{
    domain::types::{
        names::TargetName,
        wait::{Reason, Wait},
    },
    drivers::common::disruption_budgets::{DisruptionBudgets, sync_failure},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        read::{Filter, Reader, if_served},
        resources::{admission, pods},
        write::Write,
    },
};

/// How long the results of dry runs are cached: for one workload, and for a whole cluster.
const WORKLOAD_PASS_TTL: Duration = Duration::from_mins(1);
const CLUSTER_PASS_TTL: Duration = Duration::from_mins(10);
const CLUSTER_REFUSAL_TTL: Duration = Duration::from_mins(1);
const MAX_CONCURRENT_DRY_RUNS: usize = 8;

/// The API server's refusal of this eviction, if a dry run is refused.
async fn dry_run_refusal(eviction: &Write, client: &Client) -> Result<Option<ApiError>, ApiError> {
    let Err(error) = eviction.dry_run(client).await else { return Ok(None) };
    match error.kind {
        ErrorKind::NotFound | ErrorKind::Conflict => Ok(None),
        ErrorKind::Refused | ErrorKind::WebhookDown | ErrorKind::DisruptionBudget => Ok(Some(error)),
        ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::Forbidden => Err(error),
    }
}

/// Why the upgrade of one workload could not evict its pods.
pub async fn workload_blocker(target: &TargetName, evictions: Vec<Write>, client: &Client) -> Option<Wait> {
    let cache_key = format!("evictions {target}");
    if evictions.is_empty() || client.cached::<Instant>(&cache_key).is_some_and(|at| at.elapsed() < WORKLOAD_PASS_TTL) {
        return None;
    }
    for eviction in &evictions {
        match dry_run_refusal(eviction, client).await {
            Ok(None) => {}
            Ok(Some(refusal)) => return Some(Wait::new(Reason::Unhealthy, format!("a dry run says: {refusal}"))),
            Err(error) => return Some(error.wait()),
        }
    }
    client.cache(&cache_key, Instant::now());
    None
}

/// Everything that would block a node's drain. A test that lacks a permission adds to `warnings` instead.
pub(super) async fn drain_blockers(reader: &mut Reader, warnings: &mut Vec<String>) -> Result<Vec<Evidence>, ApiError> {
    let budgets = reader.list::<PodDisruptionBudget>("", Filter::All).await?;
    let mut evidence: Vec<_> = budgets.iter().filter_map(|budget| budget_problem(budget)).collect();
    for found in [overlapping_budgets(budgets, reader).await, admission_refusals(reader).await] {
        match found {
            Ok(found) => evidence.extend(found),
            Err(error) if error.kind == ErrorKind::Forbidden => {
                warnings.push(format!("not every eviction was checked; grant what `fleetup rbac` prints: {error}"));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(evidence)
}

fn namespaced_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

/// Why a disruption budget allows no eviction.
fn budget_problem(budget: &PodDisruptionBudget) -> Option<Evidence> {
    let status = budget.status.as_ref().filter(|status| status.observed_generation >= budget.metadata.generation);
    let (reason, fact) = match (sync_failure(budget), status) {
        (Some(cause), _) => (Reason::DisruptionBudget, format!("is in SyncFailed, and allows no eviction: {cause}")),
        (None, None) => (Reason::StaleStatus, "has no current status".into()),
        (None, Some(status)) if status.disruptions_allowed > 0 => return None,
        (None, Some(status)) if status.expected_pods == 0 && status.current_healthy == 0 => return None,
        (None, Some(status)) if status.expected_pods == 0 => (
            Reason::DisruptionBudget,
            "allows no eviction, because no controller says how many of its pods to expect".into(),
        ),
        (None, Some(status)) if status.desired_healthy >= status.expected_pods => (
            Reason::DisruptionBudget,
            format!("allows no eviction even when all {} pods are healthy", status.expected_pods),
        ),
        (None, Some(status)) => (
            Reason::Unhealthy,
            format!("allows no eviction with {} of {} pods healthy", status.current_healthy, status.expected_pods),
        ),
    };
    Some(Evidence { subject: namespaced_name(budget), reason, fact })
}

/// A drain leaves the pods of DaemonSets and static pods where they are.
fn is_drained(pod: &impl ResourceExt) -> bool {
    let is_left_on_node =
        pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
    !is_left_on_node && pod.meta().deletion_timestamp.is_none()
}

/// Whether two budgets may cover the same pod, as far as their `matchLabels` tell.
fn may_overlap(a: &PodDisruptionBudget, b: &PodDisruptionBudget) -> bool {
    let labels = |budget: &PodDisruptionBudget| budget.spec.as_ref()?.selector.as_ref()?.match_labels.clone();
    let labels_of_a = labels(a).unwrap_or_default();
    let labels_of_b = labels(b).unwrap_or_default();
    labels_of_a.iter().all(|(key, value)| labels_of_b.get(key).is_none_or(|other| other == value))
}

/// Pods that several budgets cover, which the API server never evicts. One pod is named for each namespace.
async fn overlapping_budgets(
    budgets: Vec<Arc<PodDisruptionBudget>>,
    reader: &mut Reader,
) -> Result<Vec<Evidence>, ApiError> {
    let mut evidence = Vec::new();
    for group in budgets.chunk_by(|a, b| a.namespace() == b.namespace()) {
        let overlaps_earlier = |index: usize| group[..index].iter().any(|other| may_overlap(other, &group[index]));
        // Listing a namespace's pods is costly, so it is done only where two budgets may overlap.
        if !(1..group.len()).any(overlaps_earlier) {
            continue;
        }
        let namespace = group[0].namespace().unwrap_or_default();
        let budgets = DisruptionBudgets(group.to_vec());
        let namespace_pods = reader.list::<Pod>(&namespace, Filter::All).await?;
        let mut running = namespace_pods.iter().filter(|pod| is_drained(pod.as_ref()) && !pods::has_ended(pod));
        if let Some(wait) = running.find_map(|pod| budgets.covering(pod).err()) {
            evidence.push(Evidence {
                subject: namespace,
                reason: wait.reason,
                fact: format!("has a pod that cannot be evicted: {}", wait.message),
            });
        }
    }
    Ok(evidence)
}

/// Whether any rule in this webhook configuration or policy is about evictions.
fn is_about_evictions(object: &Value) -> bool {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let webhook_rules = list(&object["webhooks"]).into_iter().flat_map(|webhook| list(&webhook["rules"]));
    let rules = webhook_rules.chain(list(&object["spec"]["matchConstraints"]["resourceRules"]));
    let mut resources = rules.flat_map(|rule| list(&rule["resources"]));
    resources.any(|resource| ["pods/eviction", "pods/*", "*/eviction", "*/*"].iter().any(|name| resource == *name))
}

/// If any admission webhook or policy covers evictions, dry-runs the eviction of one pod of each controller.
async fn admission_refusals(reader: &mut Reader) -> Result<Vec<Evidence>, ApiError> {
    const CACHE_KEY: &str = "evictions in a drain";
    if let Some((at, evidence)) = reader.client().cached::<(Instant, Vec<Evidence>)>(CACHE_KEY)
        && at.elapsed() < if evidence.is_empty() { CLUSTER_PASS_TTL } else { CLUSTER_REFUSAL_TTL }
    {
        return Ok(evidence);
    }
    let mut covers_evictions = false;
    for (kind, plural) in admission::KINDS {
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(admission::GROUP, "v1", kind), plural);
        let objects = if_served(reader.list_any(&resource, "", Filter::All).await)?.unwrap_or_default();
        covers_evictions |= objects.iter().any(|object| is_about_evictions(&object.data));
    }
    let client = reader.client();
    let pods = if covers_evictions { one_pod_of_each_controller(client).await? } else { Vec::new() };
    let dry_run = |pod: Pod| async move {
        let eviction = Write::evict(&pod, String::new());
        (pod.namespace().unwrap_or_default(), dry_run_refusal(&eviction, client).await)
    };
    let mut results = stream::iter(pods).map(dry_run).buffered(MAX_CONCURRENT_DRY_RUNS);
    let mut by_namespace = BTreeMap::new();
    while let Some((namespace, result)) = results.next().await {
        // A budget's refusal is left out of the cache, because the budgets are read again at every probe.
        if let Some(refusal) = result?.filter(|refusal| refusal.kind != ErrorKind::DisruptionBudget) {
            by_namespace.entry(namespace).or_insert(format!("has a pod that cannot be evicted: {refusal}"));
        }
    }
    let evidence: Vec<_> =
        by_namespace.into_iter().map(|(subject, fact)| Evidence { subject, reason: Reason::Unhealthy, fact }).collect();
    client.cache(CACHE_KEY, (Instant::now(), evidence.clone()));
    Ok(evidence)
}

/// One running pod of each controller. The pods have only their names, so that a large cluster costs little memory.
async fn one_pod_of_each_controller(client: &Client) -> Result<Vec<Pod>, ApiError> {
    let api = Api::<Pod>::all(client.kube());
    let mut query = ListParams::default().fields("status.phase=Running").limit(500);
    let mut controllers = BTreeSet::new();
    let mut pods = Vec::new();
    loop {
        let page = client.call("list", "pods", api.list_metadata(&query)).await?;
        for found in page.items.into_iter().filter(is_drained) {
            let controller = found.owner_references().first().map(|owner| owner.uid.clone()).or(found.uid());
            if controllers.insert(controller) {
                let mut pod = Pod::default();
                pod.metadata.namespace = found.metadata.namespace;
                pod.metadata.name = found.metadata.name;
                pods.push(pod);
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => query = query.continue_token(&token),
            None => return Ok(pods),
        }
    }
}
