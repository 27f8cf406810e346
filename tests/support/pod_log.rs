//! An independent witness of what happens to `cart`'s pods.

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

#[derive(Clone, Debug, Default)]
pub struct PodHistory {
    /// Each pod that was evicted or deleted, as `cart-2@1.0.0`.
    pub taken_down: Vec<String>,
    pub max_unavailable: usize,
    /// From a pod turning ready to the next going down.
    pub gaps: Vec<Duration>,
    /// Each pod's resource version, and whether it is ready.
    pods: BTreeMap<String, (Option<String>, bool)>,
}

pub struct PodLog {
    api: Api<Pod>,
    seen: Arc<Mutex<PodHistory>>,
    _watch: Task,
}

pub fn tag(pod: &Pod) -> String {
    let image = pod.spec.as_ref().unwrap().containers[0].image.as_ref().unwrap();
    image.split('@').next().unwrap().rsplit(':').next().unwrap().to_owned()
}

fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn index(pods: &[Pod]) -> BTreeMap<String, (Option<String>, bool)> {
    pods.iter().map(|pod| (pod.name_any(), (pod.resource_version(), is_ready(pod)))).collect()
}

impl PodLog {
    pub async fn start(api: Api<Pod>) -> Self {
        let list = api.list(&ListParams::default().labels("app=cart")).await.unwrap();
        let (total, mut version) = (list.items.len(), list.metadata.resource_version.unwrap());
        let seen = Arc::new(Mutex::new(PodHistory { pods: index(&list.items), ..PodHistory::default() }));
        let follow = |api: Api<Pod>, version: String| async move {
            api.watch(&WatchParams::default().labels("app=cart"), &version).await.map(Box::pin)
        };
        let (mut events, shared, again) =
            (follow(api.clone(), version.clone()).await.unwrap(), seen.clone(), api.clone());
        let watch = Task::spawn(async move {
            let (mut gone, mut ready_at) = (HashSet::new(), None::<Instant>);
            while let Ok(event) = events.try_next().await {
                // A server ends a watch after five minutes.
                let Some(event) = event else {
                    let Ok(next) = follow(again.clone(), version.clone()).await else { return };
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
                let (mut seen, name) = (shared.lock().unwrap(), pod.name_any());
                if (deleted || pod.metadata.deletion_timestamp.is_some()) && gone.insert(pod.uid()) {
                    seen.taken_down.push(format!("{name}@{}", tag(&pod)));
                    seen.gaps.extend(ready_at.take().map(|at| at.elapsed()));
                } else if is_ready(&pod) && !seen.pods.get(&name).is_some_and(|(_, was_ready)| *was_ready) {
                    ready_at = Some(Instant::now());
                }
                seen.pods.remove(&name);
                seen.pods.extend(index(&[pod]).into_iter().filter(|_| !deleted));
                let ready = seen.pods.values().filter(|(_, ready)| *ready).count();
                seen.max_unavailable = seen.max_unavailable.max(total.saturating_sub(ready));
            }
        });
        Self { api, seen, _watch: watch }
    }

    /// All that has happened up to now.
    pub async fn history(&self) -> PodHistory {
        let both = async || {
            let listed = self.api.list(&ListParams::default().labels("app=cart")).await.unwrap();
            (index(&listed.items), self.seen.lock().unwrap().clone())
        };
        wait_until(both, |(listed, seen)| *listed == seen.pods).await.1
    }
}
