//! Fixtures for the drivers `deployment` and `daemonSet`.

use fleetup::sim::kinds;
use serde_json::{Value, json};

use super::Fixture;
use crate::support::{member::Member, wait_until};

pub type Deployment = Rolling<false>;
pub type DaemonSet = Rolling<true>;

/// A Deployment or a DaemonSet with three pods.
pub struct Rolling<const IS_DAEMON: bool>;

/// A Deployment of three pods or, with `daemon_of`, a DaemonSet on the nodes that [`add_nodes`] made for that
/// namespace.
pub fn workload(name: &str, version: &str, daemon_of: Option<&str>) -> Value {
    let mut workload = json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [{"name": "cart", "image": format!("shop/cart:{version}")}]}},
        },
    });
    let pod = daemon_of.map(|owner| json!({"nodeSelector": {"of": owner}, "tolerations": [{"operator": "Exists"}]}));
    json_patch::merge(
        &mut workload["spec"],
        &pod.map_or(json!({"replicas": 3}), |pod| json!({"template": {"spec": pod}})),
    );
    workload
}

/// Adds three nodes that only this member's DaemonSets select.
pub async fn add_nodes(member: &Member) {
    for node in 0..3 {
        let labelled = json!({"metadata": {"labels": {"of": member.namespace}}});
        member.remote(kinds::NODE).create(&format!("{}-{node}", member.namespace), labelled).await.unwrap();
    }
}

impl<const IS_DAEMON: bool> Fixture for Rolling<IS_DAEMON> {
    const FROM: &str = "1.0.0";
    const TO: &str = "1.1.0";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "s/cart");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({if IS_DAEMON { "daemonSet" } else { "deployment" }: {"namespace": "{{ cluster.labels.namespace }}", "name": "cart"}})
    }

    async fn install(member: &Member, version: &str) {
        if IS_DAEMON {
            add_nodes(member).await;
        }
        let (path, count) = if IS_DAEMON {
            ("apis/apps/v1/daemonsets", "numberAvailable")
        } else {
            ("apis/apps/v1/deployments", "availableReplicas")
        };
        member.create(path, workload("cart", version, IS_DAEMON.then_some(&member.namespace))).await;
        wait_until(async || member.get(&format!("{path}/cart")).await["status"].take(), |status| status[count] == 3)
            .await;
    }

    async fn running(member: &Member) -> Option<String> {
        let versions = member.versions().await;
        // An autoscaler or a new node may have added pods.
        versions.get(2).filter(|third| versions.iter().all(|version| version == *third)).cloned()
    }
}
