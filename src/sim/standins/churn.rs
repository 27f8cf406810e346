//! Ordinary churn: an autoscaler, and nodes that join and leave.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use kube::{
    Client, ResourceExt,
    api::{ListParams, Patch, PatchParams},
};
use serde::Serialize;
use serde_json::json;
use tokio::sync::watch;

use super::api_of;
use crate::{
    k8s::read::{Object, api},
    sim::{Faults, kinds, remote::JsonApi},
};

/// The number of extra pods or nodes at each step of the cycle.
const EXTRA_COUNTS: [i64; 4] = [0, 1, 2, 1];

/// Scales workloads, and adds and removes nodes, at the intervals that the faults set.
pub struct Churn {
    pub client: Client,
    /// An empty string means all namespaces.
    pub namespace: String,
    pub faults: watch::Receiver<Faults>,
}

impl Churn {
    /// Waits for one period. While the period is 0, keeps waiting.
    async fn tick(&self, period_ms: impl Fn(&Faults) -> u32) {
        let mut faults = self.faults.clone();
        loop {
            let period = faults.wait_for(|faults| period_ms(faults) > 0).await.map(|faults| period_ms(&faults));
            let Ok(period) = period else { return std::future::pending().await };
            tokio::time::sleep(Duration::from_millis(period.into())).await;
            if period_ms(&faults.borrow()) > 0 {
                return;
            }
        }
    }

    /// Scales every Deployment and StatefulSet up and down, forever.
    pub async fn autoscale(&self) {
        let mut steps = BTreeMap::new();
        loop {
            self.tick(|faults| faults.autoscale_every_ms).await;
            let result = self.scale::<Deployment>(&mut steps).await.and(self.scale::<StatefulSet>(&mut steps).await);
            if let Err(error) = result {
                tracing::debug!(%error, "the stand-in autoscaler failed to scale a workload");
            }
        }
    }

    /// `steps` has each workload's position in [`EXTRA_COUNTS`], by UID.
    async fn scale<K: Object + Serialize>(&self, steps: &mut BTreeMap<Option<String>, usize>) -> kube::Result<()> {
        for workload in api::<K>(self.client.clone(), &self.namespace).list(&ListParams::default()).await? {
            let step = steps.entry(workload.uid()).or_default();
            let next = (*step + 1) % EXTRA_COUNTS.len();
            let replicas =
                json!(workload)["spec"]["replicas"].as_i64().unwrap_or(1) + EXTRA_COUNTS[next] - EXTRA_COUNTS[*step];
            let patch = Patch::Merge(json!({"spec": {"replicas": replicas.max(0)}}));
            api_of(&self.client, &workload).patch(&workload.name_any(), &PatchParams::default(), &patch).await?;
            *step = next;
        }
        Ok(())
    }

    /// Adds and removes nodes forever. The stand-in controller reads `extra_nodes`. A real controller needs Node objects.
    pub async fn cycle_nodes(&self, extra_nodes: watch::Sender<u64>, needs_objects: bool) {
        for extra in EXTRA_COUNTS.into_iter().map(i64::unsigned_abs).cycle().skip(1) {
            self.tick(|faults| faults.node_churn_every_ms).await;
            let before = extra_nodes.send_replace(extra);
            if needs_objects && let Err(error) = self.add_or_remove_node(before, extra).await {
                tracing::debug!(%error, "failed to add or remove a stand-in node");
            }
        }
    }

    async fn add_or_remove_node(&self, before: u64, after: u64) -> kube::Result<()> {
        let nodes = JsonApi::new(&self.client, kinds::NODE, "");
        let name = format!("extra-{}-{}", self.namespace, before.max(after));
        if after < before {
            return nodes.delete(&name).await;
        }
        let mut labels = BTreeMap::new();
        for set in api::<DaemonSet>(self.client.clone(), &self.namespace).list(&ListParams::default()).await? {
            labels.extend(set.spec.and_then(|spec| spec.template.spec?.node_selector).unwrap_or_default());
        }
        nodes.create(&name, json!({"metadata": {"labels": labels}})).await
    }
}
