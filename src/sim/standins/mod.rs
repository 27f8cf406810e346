//! Stand-ins for the kubelet and the workload controllers. They are ordinary API clients, so they
//! work the same against the simulator and against a real API server.

pub mod bookkeeper;
mod churn;
pub mod cluster_api;
mod disruption;
pub mod embedded_cluster;
pub mod flux;
pub mod kubeblocks;
mod kubelet;
pub mod nodes;
pub mod openshift;
mod rolling;
mod stateful_set;
pub mod system_upgrade;

use std::{sync::Arc, time::Duration};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all},
    stream::{self, BoxStream},
};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::Pod,
    policy::v1::PodDisruptionBudget,
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
    runtime::{WatchStreamExt, reflector, watcher},
};
use serde_json::{Value, json};
use tokio::{sync::watch, time::Instant};

use super::Faults;
use crate::k8s::read::Object;

const RETRY_DELAY: Duration = Duration::from_millis(200);
const RESYNC_INTERVAL: Duration = Duration::from_secs(3600);

/// A write that a stand-in wants to send. Each write has a precondition, so a write based on a stale cache is harmless.
type PendingRequest = BoxFuture<'static, kube::Result<()>>;

/// The stand-in kubelet and workload controllers of one cluster or namespace.
pub struct StandIns {
    pub client: Client,
    /// `None` means all namespaces.
    pub namespace: Option<String>,
    /// Whether to run the workload controllers. False if a real controller manager runs, and only the kubelet is missing.
    pub controllers: bool,
    pub faults: watch::Receiver<Faults>,
}

impl StandIns {
    /// Runs the stand-ins forever.
    pub async fn run(self) {
        let namespace = self.namespace.clone().unwrap_or_default();
        let churn = churn::Churn { client: self.client.clone(), namespace, faults: self.faults.clone() };
        let (sender, extra_nodes) = watch::channel(0);
        let nodes = churn.cycle_nodes(sender, !self.controllers);
        tokio::join!(churn.autoscale(), nodes, self.reconcile(extra_nodes));
    }

    async fn reconcile(mut self, mut extra_nodes: watch::Receiver<u64>) {
        let (pods, pod_changes) = self.watch_kind::<Pod>();
        let (sets, set_changes) = self.watch_kind::<StatefulSet>();
        let (budgets, budget_changes) = self.watch_kind::<PodDisruptionBudget>();
        let (deployments, deployment_changes) = self.watch_kind::<Deployment>();
        let (daemon_sets, daemon_set_changes) = self.watch_kind::<DaemonSet>();
        let mut watches = Vec::new();
        if self.controllers {
            watches.extend([set_changes, budget_changes, deployment_changes, daemon_set_changes]);
        }
        watches.push(pod_changes);
        let mut changes = stream::select_all(watches).ready_chunks(1024);
        let mut kubelet = kubelet::Kubelet::default();
        let mut controller = stateful_set::StatefulSetController::default();
        let mut rolling = rolling::RollingController::default();
        let mut wake_at = Instant::now();
        loop {
            tokio::select! {
                _ = changes.next() => {}
                Ok(()) = self.faults.changed() => {}
                Ok(()) = extra_nodes.changed() => {}
                () = tokio::time::sleep_until(wake_at) => {}
            }
            let faults = self.faults.borrow_and_update().clone();
            let (mut requests, due) = kubelet.reconcile(&self.client, &pods.state(), &faults);
            if self.controllers && !faults.stalled && pods.wait_until_ready().now_or_never().is_some() {
                let pods = pods.state();
                let sets = sets.state();
                let extra = *extra_nodes.borrow();
                requests.extend(sets.iter().flat_map(|set| controller.reconcile(&self.client, set, &pods)));
                for deployment in deployments.state() {
                    requests.extend(rolling.reconcile(&self.client, deployment.as_ref(), &pods, 0));
                }
                for daemon_set in daemon_sets.state() {
                    requests.extend(rolling.reconcile(&self.client, daemon_set.as_ref(), &pods, extra));
                }
                let budgets = budgets.state().into_iter();
                requests
                    .extend(budgets.filter_map(|budget| disruption::reconcile(&self.client, &budget, &sets, &pods)));
            }
            let failed = join_all(requests).await.iter().any(Result::is_err);
            let pause = Instant::now() + if failed { RETRY_DELAY } else { RESYNC_INTERVAL };
            wake_at = due.map_or(pause, |due| due.min(pause));
        }
    }

    fn watch_kind<K: Object>(&self) -> (reflector::Store<K>, BoxStream<'static, ()>) {
        let client = self.client.clone();
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        };
        let (store, writer) = reflector::store();
        (store, watcher(api, watcher::Config::default()).default_backoff().reflect(writer).map(drop).boxed())
    }
}

fn api_of<K: Object>(client: &Client, object: &K) -> Api<K> {
    Api::namespaced(client.clone(), &object.namespace().unwrap_or_default())
}

fn set_status<K: Object>(client: &Client, object: &K, status: Value) -> PendingRequest {
    let api = api_of(client, object);
    let name = object.name_any();
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": object.resource_version()}, "status": status}));
    async move { api.patch_status(&name, &PatchParams::default(), &patch).await.map(drop) }.boxed()
}

/// Returns a write only if a field of `status` differs from `found`. API servers omit zeroes, so null equals 0.
fn update_status<K: Object>(client: &Client, object: &K, found: &Value, status: Value) -> Option<PendingRequest> {
    let differs = |(name, value): (&String, &Value)| found[name] != *value && !(found[name].is_null() && *value == 0);
    status.as_object()?.iter().any(differs).then(|| set_status(client, object, status))
}

fn delete(client: &Client, pod: &Pod, grace_period_seconds: Option<u32>) -> PendingRequest {
    let api = api_of(client, pod);
    let name = pod.name_any();
    let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
    let params = DeleteParams { grace_period_seconds, preconditions, ..DeleteParams::default() };
    async move { api.delete(&name, &params).await.map(drop) }.boxed()
}

fn is_owned_by(pod: &Arc<Pod>, set: &StatefulSet) -> bool {
    pod.owner_references().iter().any(|owner| Some(&owner.uid) == set.metadata.uid.as_ref())
}
