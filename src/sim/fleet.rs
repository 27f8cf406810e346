//! A simulated fleet on its own thread, so that the simulation does not delay a daemon in the same process.

use std::{
    io::{self, Write},
    path::Path,
};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use serde_json::Value;
use tokio::sync::oneshot;

use super::{
    Faults, Server, SimCluster, kinds,
    remote::run_operator,
    standins::{cluster_api::ClusterApi, nodes, openshift::OpenShift, system_upgrade::SystemUpgrade},
    workload,
};

/// Describes a cluster to simulate. Each cluster runs the StatefulSets `shop/cart` (three pods under a disruption
/// budget) and `kube-system/dns` (one pod).
pub struct SimClusterSpec {
    pub name: String,
    /// The image tag of `shop/cart`.
    pub version: &'static str,
    /// Gives the cluster nodes on this release, and the operators that upgrade them.
    pub distribution: Option<(Distribution, &'static str)>,
    /// The faults take effect once the pods are ready.
    pub faults: Faults,
}

/// The Kubernetes distribution that a simulated cluster imitates.
#[derive(Clone, Copy, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Distribution {
    Openshift,
    /// The cluster is its own management cluster, with the Cluster `shop/main`.
    ClusterApi,
    K3s,
}

/// A running simulated fleet. Dropping this value ends the simulation.
pub struct SimFleet {
    kubeconfig: Value,
    _stop: oneshot::Sender<()>,
}

impl SimFleet {
    pub async fn start(specs: Vec<SimClusterSpec>) -> anyhow::Result<Self> {
        // Both ends of each connection may be in this process. If the limit cannot be raised, connections fail later.
        rlimit::increase_nofile_limit(u64::MAX).ok();
        let (ready, started) = oneshot::channel();
        let (stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let simulate = async {
            ready.send(build(specs).await).ok();
            stopped.await.ok();
        };
        std::thread::Builder::new().name("simulator".into()).spawn(move || runtime.block_on(simulate))?;
        Ok(Self { kubeconfig: started.await.context("the simulator's thread ended during startup")??, _stop: stop })
    }

    /// Writes the fleet's kubeconfig atomically, with mode 0600. Fails if the file exists.
    pub fn write_kubeconfig(&self, path: &Path) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        writeln!(file, "{:#}", self.kubeconfig)?;
        file.persist_noclobber(path)?;
        Ok(())
    }
}

async fn build(specs: Vec<SimClusterSpec>) -> anyhow::Result<Value> {
    let clusters: Vec<_> = stream::iter(specs).map(populate).buffered(32).try_collect().await?;
    let server = Server::bind(&clusters).await?;
    let kubeconfig = server.kubeconfig.clone();
    tokio::spawn(server.run());
    Ok(kubeconfig)
}

async fn populate(
    SimClusterSpec { name, version, distribution, faults }: SimClusterSpec,
) -> anyhow::Result<(String, SimCluster)> {
    let cluster = SimCluster::default();
    let client = cluster.client();
    tokio::spawn(cluster.clone().run_controllers());
    workload::deploy(&client, "kube-system", workload::stateful_set("dns", "dns:1", 1)).await?;
    for namespace in ["kube-system", "shop"] {
        workload::namespace(&client, namespace).await?;
    }
    workload::create::<PodDisruptionBudget>(&client, "shop", workload::disruption_budget("cart", 1)).await?;
    workload::deploy(&client, "shop", workload::stateful_set("cart", &format!("shop/cart:{version}"), 3)).await?;
    let fault_updates = cluster.faults.subscribe();
    match distribution {
        Some((Distribution::Openshift, release)) => {
            let operators = OpenShift::new(&client);
            operators.install(release).await?;
            tokio::spawn(operators.run(fault_updates));
        }
        Some((Distribution::ClusterApi, release)) => {
            let operator = ClusterApi::new(&client, "shop", kinds::CLUSTER_API, &client);
            operator.install(release, true).await?;
            tokio::spawn(async move { run_operator(operator.clone(), &operator.watched(), fault_updates).await });
        }
        Some((Distribution::K3s, release)) => {
            let operator = SystemUpgrade::new(&client, "system-upgrade");
            workload::namespace(&client, "system-upgrade").await?;
            nodes::install(&operator.nodes, release, serde_json::json!({})).await?;
            tokio::spawn(async move { run_operator(operator.clone(), &[operator.plans], fault_updates).await });
        }
        None => {}
    }
    cluster.faults.send_replace(faults);
    Ok((name, cluster))
}
