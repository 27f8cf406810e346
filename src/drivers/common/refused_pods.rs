//! Why a workload's controller cannot create a pod. A StatefulSet and a DaemonSet say that only in Events.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use crate::{
    domain::health::{Instance, InstanceState},
    k8s::{client::Client, rbac::Permission},
};

/// In every upgrade a pod is missing for a moment, which is worth no request.
const USUAL_GAP: Duration = Duration::from_secs(2);
const ASK_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Stall {
    /// The UIDs of the pods that there are.
    pods: Vec<Option<String>>,
    next_at: Instant,
    cause: Option<String>,
}

pub fn permissions(namespace: &str) -> Vec<Permission> {
    Permission::optional(Permission::for_verbs(&["list"], "", "events", namespace))
}

/// For a workload that lacks a pod. It is `None` too if Events may not be read.
pub async fn cause(
    workload: &impl ResourceExt,
    pods: &[Arc<Pod>],
    is_followed: bool,
    client: &Client,
) -> Option<String> {
    let uid = workload.uid()?;
    let (question, uids) = (format!("refused pods {uid}"), pods.iter().map(|pod| pod.uid()).collect());
    let known = client.cached::<Stall>(&question).filter(|stall| stall.pods == uids);
    let first_at = Instant::now() + if is_followed { USUAL_GAP } else { Duration::ZERO };
    let mut stall = known.unwrap_or(Stall { pods: uids, next_at: first_at, cause: None });
    if stall.next_at <= Instant::now() {
        let events = Api::<Event>::namespaced(client.kube(), &workload.namespace()?);
        let query = ListParams::default().fields(&format!("involvedObject.uid={uid},reason=FailedCreate")).limit(100);
        // An error here says nothing about the connection, so it does not go through `call`.
        let listed = tokio::time::timeout(ASK_EVERY, events.list(&query)).await.ok().and_then(Result::ok);
        let last_created = pods.iter().filter_map(|pod| pod.creation_timestamp()).max();
        let latest = listed.into_iter().flatten().max_by_key(|event| event.last_timestamp.clone());
        stall.cause = latest.filter(|event| event.last_timestamp >= last_created).and_then(|event| event.message);
        stall.next_at = Instant::now() + ASK_EVERY;
    }
    client.cache(&question, stall.clone());
    stall.cause
}

pub fn with_cause(why: String, cause: Option<&str>) -> String {
    match cause {
        Some(cause) => format!("{why}; its controller cannot create a pod: {cause}"),
        None => why,
    }
}

/// Adds the cause to each part that is missing.
pub fn explain(mut parts: Vec<Instance>, cause: Option<&str>) -> Vec<Instance> {
    for part in &mut parts {
        if let InstanceState::Missing(why) = &mut part.state {
            *why = with_cause(std::mem::take(why), cause);
        }
    }
    parts
}
