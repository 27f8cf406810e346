//! Fixtures for the drivers that upgrade Kubernetes on any distribution.

use fleetup::sim::{
    Faults, kinds,
    remote::{JsonApi, Reconcile, name, run_operator, text},
    standins::{cluster_api::ClusterApi, nodes, system_upgrade::SystemUpgrade},
};
use serde_json::{Value, json};

use super::Fixture;
use crate::support::member::Member;

/// The kubelet version, if all nodes have the same version and are schedulable.
pub async fn kubelet_version(member: &Member) -> Option<String> {
    let all_nodes = member.remote(kinds::NODE).list().await.unwrap();
    let first = nodes::version(all_nodes.first()?);
    all_nodes
        .iter()
        .all(|node| nodes::version(node) == first && node["spec"]["unschedulable"] != true)
        .then(|| first.to_owned())
}

/// A k3s cluster with the system-upgrade-controller.
pub struct K3s;

impl Fixture for K3s {
    const FROM: &str = "v1.33.4+k3s1";
    const TO: &str = "v1.34.3+k3s1";
    const OPENING_WRITE: (&str, &str) = ("POST", "/plans");
    const ROLLS_BACK: bool = false;

    fn driver() -> Value {
        json!({"systemUpgrade": {"namespace": "{{ cluster.labels.namespace }}"}})
    }

    async fn install(member: &Member, version: &str) {
        nodes::install(&member.remote(kinds::NODE), version, json!({})).await.unwrap();
        member.spawn_reconciler(SystemUpgrade::new(&member.client, &member.namespace), &[kinds::PLAN]);
    }

    async fn running(member: &Member) -> Option<String> {
        kubelet_version(member).await
    }

    async fn assert_requested_once(member: &Member) {
        assert_eq!(member.remote(kinds::JOB).list().await.unwrap().len(), 3, "a Job for each node");
        assert_eq!(member.remote(kinds::PLAN).list().await.unwrap(), [Value::Null; 0]);
    }
}

/// A cluster that manages itself with Cluster API.
pub struct ClusterApiFixture<const HAS_TOPOLOGY: bool>;

impl<const HAS_TOPOLOGY: bool> Fixture for ClusterApiFixture<HAS_TOPOLOGY> {
    const FROM: &str = "v1.33.4";
    const TO: &str = "v1.34.3";
    const OPENING_WRITE: (&str, &str) = ("PATCH", if HAS_TOPOLOGY { "/clusters/" } else { "/kubeadmcontrolplanes/" });
    const ROLLS_BACK: bool = false;

    fn driver() -> Value {
        json!({"clusterApi": {"management": "{{ cluster.name }}", "namespace": "{{ cluster.labels.namespace }}", "name": "main"}})
    }

    async fn install(member: &Member, version: &str) {
        let operator = ClusterApi::new(&member.client, &member.namespace, kinds::CLUSTER_API, &member.client);
        operator.install(version, HAS_TOPOLOGY).await.unwrap();
        member
            .spawn_operator(|faults| async move { run_operator(operator.clone(), &operator.watched(), faults).await });
    }

    async fn running(member: &Member) -> Option<String> {
        let control_plane = member.remote(kinds::CLUSTER_API[1]).get(nodes::SERVER).await.unwrap();
        kubelet_version(member).await.filter(|version| control_plane["spec"]["version"] == *version)
    }
}

/// A cloud provider that takes upgrade requests from a node annotation, and a CLI that writes the annotation.
pub struct CommandFixture;

const CLI: &str = r#"
echo "$1" >>launches
kubectl annotate --overwrite node server-1 "wanted=$1" || exit
while sleep 0.2 && test -e launches; do
    case $(kubectl get node server-1 -o 'jsonpath={.metadata.annotations.answer}') in
    "taken $1") exit 0 ;;
    "refused $1") echo "there is no capacity for $1" >&2; exit 1 ;;
    esac
done
"#;

struct Provider(JsonApi);

impl Reconcile for Provider {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut all_nodes = self.0.list().await?;
        all_nodes.sort_by_key(|node| !nodes::is_server(node));
        let annotations = &all_nodes[0]["metadata"]["annotations"];
        let Some(wanted) = annotations["wanted"].as_str() else { return Ok(false) };
        let is_refused = faults.crashing.contains(wanted);
        let answer = format!("{} {wanted}", if is_refused { "refused" } else { "taken" });
        if annotations["answer"] != answer {
            return self
                .0
                .patch(nodes::SERVER, json!({"metadata": {"annotations": {"answer": answer}}}))
                .await
                .map(|()| true);
        }
        match all_nodes
            .iter()
            .find(|node| nodes::version(node) != wanted && !is_refused && !faults.hanging.contains(wanted))
        {
            Some(node) => nodes::set_version(&self.0, name(node), wanted).await.map(|()| true),
            None => Ok(false),
        }
    }
}

impl Fixture for CommandFixture {
    const FROM: &str = "v1.33.4";
    const TO: &str = "v1.34.3";
    const OPENING_WRITE: (&str, &str) = ("POST", "/configmaps");
    const ROLLS_BACK: bool = true;
    const STALLED: &str = "Upgrading InProgress";

    fn driver() -> Value {
        let argv = ["sh", "-c", CLI, "cli", "{{ to }}"];
        json!({"command": {"upgrade": argv, "rollback": argv}})
    }

    async fn install(member: &Member, version: &str) {
        nodes::install(&member.remote(kinds::NODE), version, json!({})).await.unwrap();
        member.spawn_reconciler(Provider(member.remote(kinds::NODE)), &[kinds::NODE]);
    }

    async fn running(member: &Member) -> Option<String> {
        let annotations =
            member.remote(kinds::NODE).get(nodes::SERVER).await.unwrap()["metadata"]["annotations"].take();
        kubelet_version(member)
            .await
            .filter(|version| annotations["answer"].is_null() || text(&annotations["answer"]).ends_with(version))
    }
}

/// Like [`CommandFixture`], but a program prints the version: that of the node which the provider upgrades last.
pub struct RunningFixture;

impl Fixture for RunningFixture {
    const FROM: &str = CommandFixture::FROM;
    const TO: &str = CommandFixture::TO;
    const OPENING_WRITE: (&str, &str) = CommandFixture::OPENING_WRITE;
    const ROLLS_BACK: bool = true;
    const STALLED: &str = CommandFixture::STALLED;

    fn driver() -> Value {
        let mut driver = CommandFixture::driver();
        let path = "jsonpath={.status.nodeInfo.kubeletVersion}";
        driver["command"]["running"] = json!(["kubectl", "get", "node", nodes::AGENTS[1], "-o", path]);
        driver
    }

    async fn install(member: &Member, version: &str) {
        CommandFixture::install(member, version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        CommandFixture::running(member).await
    }
}
