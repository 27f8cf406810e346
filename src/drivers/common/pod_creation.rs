//! Finds out why a controller cannot create a pod. StatefulSets and DaemonSets report that only in Events.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use crate::k8s::{client::Client, rbac::Permission};

/// In every upgrade a pod is missing for a moment. Events are not listed until the pod has been missing this long.
const MISSING_POD_GRACE: Duration = Duration::from_secs(2);
/// The time between two lists of Events, and the timeout of each list.
const EVENT_POLL_INTERVAL: Duration = Duration::from_secs(5);

/// The result of the last list of Events, which is cached while the workload's pods stay the same.
#[derive(Clone)]
struct EventPoll {
    pod_uids: Vec<Option<String>>,
    next_poll_at: Instant,
    error: Option<String>,
}

pub fn permissions(namespace: &str) -> Vec<Permission> {
    Permission::optional(Permission::for_verbs(&["list"], "", "events", namespace))
}

/// The message of the latest `FailedCreate` Event of a workload that lacks a pod.
/// `None` if there is no such Event since the newest pod was created, or if fleetup may not list Events.
pub async fn read_error(
    workload: &impl ResourceExt,
    pods: &[Arc<Pod>],
    is_during_attempt: bool,
    client: &Client,
) -> Option<String> {
    let uid = workload.uid()?;
    let cache_key = format!("pod creation error {uid}");
    let pod_uids: Vec<_> = pods.iter().map(|pod| pod.uid()).collect();
    let cached = client.cached::<EventPoll>(&cache_key).filter(|poll| poll.pod_uids == pod_uids);
    let grace = if is_during_attempt { MISSING_POD_GRACE } else { Duration::ZERO };
    let mut poll = cached.unwrap_or(EventPoll { pod_uids, next_poll_at: Instant::now() + grace, error: None });
    if poll.next_poll_at <= Instant::now() {
        let events = Api::<Event>::namespaced(client.kube(), &workload.namespace()?);
        let query = ListParams::default().fields(&format!("involvedObject.uid={uid},reason=FailedCreate")).limit(100);
        // A failure of this optional request says nothing about the connection, so it bypasses `Client::call`.
        let listed = tokio::time::timeout(EVENT_POLL_INTERVAL, events.list(&query)).await.ok().and_then(Result::ok);
        let last_created = pods.iter().filter_map(|pod| pod.creation_timestamp()).max();
        let latest = listed.into_iter().flatten().max_by_key(|event| event.last_timestamp.clone());
        poll.error = latest.filter(|event| event.last_timestamp >= last_created).and_then(|event| event.message);
        poll.next_poll_at = Instant::now() + EVENT_POLL_INTERVAL;
    }
    client.cache(&cache_key, poll.clone());
    poll.error
}

/// Appends the controller's error, if there is one, to a message about a workload.
pub fn append_error(message: String, creation_error: Option<&str>) -> String {
    match creation_error {
        Some(error) => format!("{message}; the controller cannot create a pod: {error}"),
        None => message,
    }
}
