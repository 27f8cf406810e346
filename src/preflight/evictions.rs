//! Finds the evictions that the API server would refuse, by dry runs and by what budgets say. Nothing is evicted.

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

/// How long dry runs that passed are trusted: for one workload, and for a whole cluster.
const WORKLOAD_PASS_HOLDS: Duration = Duration::from_mins(1);
const CLUSTER_PASS_HOLDS: Duration = Duration::from_mins(10);
const CLUSTER_REFUSAL_HOLDS: Duration = Duration::from_mins(1);
const DRY_RUNS_AT_ONCE: usize = 8;

/// The server's refusal of this eviction, if it would refuse.
async fn refusal(eviction: &Write, client: &Client) -> Result<Option<ApiError>, ApiError> {
    let Err(error) = eviction.dry_run(client).await else { return Ok(None) };
    match error.kind {
        ErrorKind::NotFound | ErrorKind::Conflict => Ok(None),
        ErrorKind::Refused | ErrorKind::WebhookDown | ErrorKind::DisruptionBudget => Ok(Some(error)),
        ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::Forbidden => Err(error),
    }
}

/// Why one workload's upgrade could not evict its pods.
pub async fn of_workload(target: &TargetName, evictions: Vec<Write>, client: &Client) -> Option<Wait> {
    let question = format!("evictions {target}");
    if evictions.is_empty() || client.cached::<Instant>(&question).is_some_and(|at| at.elapsed() < WORKLOAD_PASS_HOLDS)
    {
        return None;
    }
    for eviction in &evictions {
        match refusal(eviction, client).await {
            Ok(None) => {}
            Ok(Some(refusal)) => return Some(Wait::new(Reason::Unhealthy, format!("a dry run says: {refusal}"))),
            Err(error) => return Some(error.wait()),
        }
    }
    client.cache(&question, Instant::now());
    None
}

/// What would stop a drain. `warnings` get what could not be checked for lack of a permission.
pub(super) async fn of_cluster(reader: &mut Reader, warnings: &mut Vec<String>) -> Result<Vec<Evidence>, ApiError> {
    let budgets = reader.list::<PodDisruptionBudget>("", Filter::All).await?;
    let mut evidence: Vec<_> = budgets.iter().filter_map(|it| budget(it)).collect();
    for more in [overlaps(budgets, reader).await, admission(reader).await] {
        match more {
            Ok(more) => evidence.extend(more),
            Err(error) if error.kind == ErrorKind::Forbidden => {
                warnings.push(format!("not every eviction was checked; grant what `fleetup rbac` prints: {error}"));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(evidence)
}

fn subject(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

fn budget(budget: &PodDisruptionBudget) -> Option<Evidence> {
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
    Some(Evidence { subject: subject(budget), reason, fact })
}

/// A drain leaves the pods of DaemonSets and static pods where they are.
fn is_drained(pod: &impl ResourceExt) -> bool {
    let stays = pod.owner_references().iter().any(|owner| ["DaemonSet", "Node"].contains(&owner.kind.as_str()));
    !stays && pod.meta().deletion_timestamp.is_none()
}

/// Whether two budgets may cover the same pod, as far as their plain labels tell.
fn may_overlap(a: &PodDisruptionBudget, b: &PodDisruptionBudget) -> bool {
    let labels = |it: &PodDisruptionBudget| it.spec.as_ref()?.selector.as_ref()?.match_labels.clone();
    let (own, other) = (labels(a).unwrap_or_default(), labels(b).unwrap_or_default());
    own.iter().all(|(key, value)| other.get(key).is_none_or(|other| other == value))
}

/// The pods that several budgets cover, one for each namespace.
async fn overlaps(budgets: Vec<Arc<PodDisruptionBudget>>, reader: &mut Reader) -> Result<Vec<Evidence>, ApiError> {
    let mut evidence = Vec::new();
    for group in budgets.chunk_by(|a, b| a.namespace() == b.namespace()) {
        if !(1..group.len()).any(|index| group[..index].iter().any(|other| may_overlap(other, &group[index]))) {
            continue;
        }
        let (namespace, budgets) = (group[0].namespace().unwrap_or_default(), DisruptionBudgets(group.to_vec()));
        let all = reader.list::<Pod>(&namespace, Filter::All).await?;
        let mut running = all.iter().filter(|pod| is_drained(pod.as_ref()) && !pods::has_ended(pod));
        if let Some(wait) = running.find_map(|pod| budgets.covering(pod).err()) {
            evidence.push(Evidence {
                subject: namespace,
                reason: wait.reason,
                fact: format!("has a pod that cannot go: {}", wait.message),
            });
        }
    }
    Ok(evidence)
}

/// Whether any rule in this webhook configuration or policy is about evictions.
fn is_about_evictions(object: &Value) -> bool {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let of_webhooks = list(&object["webhooks"]).into_iter().flat_map(|webhook| list(&webhook["rules"]));
    let rules = of_webhooks.chain(list(&object["spec"]["matchConstraints"]["resourceRules"]));
    let mut resources = rules.flat_map(|rule| list(&rule["resources"]));
    resources.any(|it| ["pods/eviction", "pods/*", "*/eviction", "*/*"].iter().any(|name| it == *name))
}

/// Where admission has a say in evictions, tries that of one pod of each controller.
async fn admission(reader: &mut Reader) -> Result<Vec<Evidence>, ApiError> {
    const QUESTION: &str = "evictions in a drain";
    if let Some((at, evidence)) = reader.client().cached::<(Instant, Vec<Evidence>)>(QUESTION)
        && at.elapsed() < if evidence.is_empty() { CLUSTER_PASS_HOLDS } else { CLUSTER_REFUSAL_HOLDS }
    {
        return Ok(evidence);
    }
    let mut has_a_say = false;
    for (kind, plural) in admission::KINDS {
        let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(admission::GROUP, "v1", kind), plural);
        let all = if_served(reader.list_any(&resource, "", Filter::All).await)?.unwrap_or_default();
        has_a_say |= all.iter().any(|object| is_about_evictions(&object.data));
    }
    let client = reader.client();
    let pods = if has_a_say { one_pod_of_each_controller(client).await? } else { Vec::new() };
    let try_one = |pod: Pod| async move {
        let eviction = Write::evict(&pod, String::new());
        (pod.namespace().unwrap_or_default(), refusal(&eviction, client).await)
    };
    let mut answers = stream::iter(pods).map(try_one).buffered(DRY_RUNS_AT_ONCE);
    let mut by_namespace = BTreeMap::new();
    while let Some((namespace, answer)) = answers.next().await {
        // Budgets are read afresh at every probe.
        if let Some(refusal) = answer?.filter(|refusal| refusal.kind != ErrorKind::DisruptionBudget) {
            by_namespace.entry(namespace).or_insert(format!("has a pod that cannot go: {refusal}"));
        }
    }
    let evidence: Vec<_> =
        by_namespace.into_iter().map(|(subject, fact)| Evidence { subject, reason: Reason::Unhealthy, fact }).collect();
    client.cache(QUESTION, (Instant::now(), evidence.clone()));
    Ok(evidence)
}

/// They have only their names, so that a large cluster costs little memory.
async fn one_pod_of_each_controller(client: &Client) -> Result<Vec<Pod>, ApiError> {
    let (api, mut query) =
        (Api::<Pod>::all(client.kube()), ListParams::default().fields("status.phase=Running").limit(500));
    let (mut controllers, mut pods) = (BTreeSet::new(), Vec::new());
    loop {
        let page = client.call("list", "pods", api.list_metadata(&query)).await?;
        for found in page.items.into_iter().filter(is_drained) {
            let controller = found.owner_references().first().map(|owner| owner.uid.clone()).or(found.uid());
            if controllers.insert(controller) {
                let mut pod = Pod::default();
                (pod.metadata.namespace, pod.metadata.name) = (found.metadata.namespace, found.metadata.name);
                pods.push(pod);
            }
        }
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => query = query.continue_token(&token),
            None => return Ok(pods),
        }
    }
}
