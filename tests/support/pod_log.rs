//! Watches the pods of `cart` independently of fleetup, and records what happens to them.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};

use super::{Task, wait_until};

/// The disruptions that the pods of `cart` have had.
#[derive(Clone, Debug, Default)]
pub struct PodHistory {
    /// Each pod that was evicted or deleted, as `cart-2@1.0.0`.
    pub taken_down: Vec<String>,
    pub max_unavailable: usize,
    /// The times from a pod turning ready to the next pod going down.
    pub gaps: Vec<Duration>,
    /// Each pod's resource version, and whether it is ready.
    pods: BTreeMap<String, (Option<String>, bool)>,
}

/// A running watch on the pods of `cart`.
pub struct PodLog {
    api: Api<Pod>,
    history: Arc<Mutex<PodHistory>>,
    _watch: Task,
}

/// The image tag of the pod's first container.
pub fn tag(pod: &Pod) -> String {
    let image = pod.spec.as_ref().unwrap().containers[0].image.as_ref().unwrap();
    image.split('@').next().unwrap().rsplit(':').next().unwrap().to_owned()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none()
        && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

fn index(pods: &[Pod]) -> BTreeMap<String, (Option<String>, bool)> {
    pods.iter().map(|pod| (pod.name_any(), (pod.resource_version(), is_ready(pod)))).collect()
}

impl PodLog {
    pub async fn start(api: Api<Pod>) -> Self {
        let list = api.list(&ListParams::default().labels("app=cart")).await.unwrap();
        let total = list.items.len();
        let mut version = list.metadata.resource_version.unwrap();
        let history = Arc::new(Mutex::new(PodHistory { pods: index(&list.items), ..PodHistory::default() }));
        let start_watch = |api: Api<Pod>, version: String| async move {
            api.watch(&WatchParams::default().labels("app=cart"), &version).await.map(Box::pin)
        };
        let mut events = start_watch(api.clone(), version.clone()).await.unwrap();
        let shared = history.clone();
        let watch_api = api.clone();
        let watch = Task::spawn(async move {
            let mut gone = HashSet::new();
            let mut ready_at = None::<Instant>;
            while let Ok(event) = events.try_next().await {
                // A server ends a watch after five minutes.
                let Some(event) = event else {
                    let Ok(next) = start_watch(watch_api.clone(), version.clone()).await else { return };
                    events = next;
                    continue;
                };
                let (pod, deleted) = match event {
                    WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (pod, false),
                    WatchEvent::Deleted(pod) => (pod, true),
                    WatchEvent::Bookmark(_) => continue,
                    WatchEvent::Error(_) => return,
                };
                version = pod.resource_version().unwrap();
                let mut history = shared.lock().unwrap();
                let name = pod.name_any();
                if (deleted || pod.metadata.deletion_timestamp.is_some()) && gone.insert(pod.uid()) {
                    history.taken_down.push(format!("{name}@{}", tag(&pod)));
                    if let Some(ready_at) = ready_at.take() {
                        history.gaps.push(ready_at.elapsed());
                    }
                } else if is_ready(&pod) && !history.pods.get(&name).is_some_and(|(_, was_ready)| *was_ready) {
                    ready_at = Some(Instant::now());
                }
                history.pods.remove(&name);
                if !deleted {
                    history.pods.extend(index(&[pod]));
                }
                let ready = history.pods.values().filter(|(_, ready)| *ready).count();
                history.max_unavailable = history.max_unavailable.max(total.saturating_sub(ready));
            }
        });
        Self { api, history, _watch: watch }
    }

    /// The history up to now. Waits until the watch has caught up with a fresh list.
    pub async fn history(&self) -> PodHistory {
        let listed_and_watched = async || {
            let listed = self.api.list(&ListParams::default().labels("app=cart")).await.unwrap();
            (index(&listed.items), self.history.lock().unwrap().clone())
        };
        wait_until(listed_and_watched, |(listed, history)| *listed == history.pods).await.1
    }
}
