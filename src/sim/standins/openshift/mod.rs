//! Stand-ins for OpenShift's cluster-version, machine-config and machine operators.

mod graph;
mod machines;
mod pools;
mod version;

use kube::Client;
use serde_json::json;
use tokio::sync::watch;

pub use self::graph::image;
use crate::sim::{
    Faults, kinds,
    remote::{JsonApi, Reconcile, now, run_operator, set_condition},
    workload,
};

pub const MACHINE_API: &str = "openshift-machine-api";
const NAMESPACES: [&str; 4] = ["openshift-config", "openshift-config-managed", "openshift-monitoring", MACHINE_API];
const OPERATORS: [&str; 3] = ["etcd", "ingress", "machine-config"];
/// The name of each node, and the name of its pool.
const NODES: [(&str, &str); 4] =
    [("master-1", "master"), ("node-1", "worker"), ("node-2", "worker"), ("infra-1", "infra")];

/// The stand-in for OpenShift's operators.
#[derive(Clone)]
pub struct OpenShift {
    client: Client,
    pub versions: JsonApi,
    pub operators: JsonApi,
    pub pools: JsonApi,
    pub configs: JsonApi,
    pub nodes: JsonApi,
    pub machine_sets: JsonApi,
    pub machines: JsonApi,
    /// The ConfigMaps in `openshift-config`.
    pub settings: JsonApi,
    /// The ConfigMaps in `openshift-config-managed`.
    pub managed: JsonApi,
}

impl OpenShift {
    pub fn new(client: &Client) -> Self {
        let api = |kind, namespace| JsonApi::new(client, kind, namespace);
        Self {
            client: client.clone(),
            versions: api(kinds::CLUSTER_VERSION, ""),
            operators: api(kinds::CLUSTER_OPERATOR, ""),
            pools: api(kinds::POOL, ""),
            configs: api(kinds::MACHINE_CONFIG, ""),
            nodes: api(kinds::NODE, ""),
            machine_sets: api(kinds::MACHINE_SET, MACHINE_API),
            machines: api(kinds::MACHINE, MACHINE_API),
            settings: api(kinds::CONFIG_MAP, NAMESPACES[0]),
            managed: api(kinds::CONFIG_MAP, NAMESPACES[1]),
        }
    }

    /// Creates the objects of a healthy OpenShift cluster on `release`, in the stable channel of that minor version.
    pub async fn install(&self, release: &str) -> anyhow::Result<()> {
        for namespace in NAMESPACES {
            // An API server that is reused already has these namespaces.
            workload::namespace(&self.client, namespace).await.ok();
        }
        self.settings.create("admin-acks", json!({})).await?;
        self.managed.create("admin-gates", json!({})).await?;
        for operator in OPERATORS {
            let mut status = json!({"versions": [{"name": "operator", "version": release}]});
            set_condition(&mut status, "Available", true, "AsExpected", "");
            self.operators.create(operator, json!({"spec": {}, "status": status})).await?;
        }
        self.install_pools(release).await?;
        let image = image(release);
        let entry = json!({"state": "Completed", "version": release, "image": image, "startedTime": now(), "completionTime": now(), "verified": true});
        let status = json!({"desired": graph::release(release), "history": [entry], "observedGeneration": 1, "versionHash": "", "availableUpdates": []});
        let spec = json!({"clusterID": uuid::Uuid::new_v4(), "channel": graph::channels(release)[0]});
        self.versions.create("version", json!({"spec": spec, "status": status})).await?;
        while self.reconcile(&Faults::default()).await? {}
        Ok(())
    }

    /// Runs the operators forever.
    pub async fn run(self, faults: watch::Receiver<Faults>) {
        let watched = [&self.versions, &self.operators, &self.pools, &self.machine_sets, &self.settings, &self.managed]
            .map(JsonApi::clone);
        run_operator(self, &watched, faults).await;
    }
}

impl Reconcile for OpenShift {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        Ok(self.reconcile_version(faults).await?
            | self.reconcile_pools().await?
            | self.reconcile_machines(faults).await?)
    }
}
