//! The recipe for a CloudNativePG Cluster.

use fleetup::sim::{
    Faults, kinds,
    remote::{JsonApi, Reconcile, text},
};
use serde_json::json;

use super::env_from_recipe;
use crate::support::{assert_contains_all, crds::POSTGRES, member::Member, test_env::TestEnv, wait_until};

/// The operator for one instance, whose first container is a mesh's proxy.
struct CloudNativePg {
    clusters: JsonApi,
    pods: JsonApi,
}

impl Reconcile for CloudNativePg {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let cluster = self.clusters.get("cart").await?;
        let pod = self.pods.get("cart-1").await?;
        let image = text(&cluster["spec"]["imageName"]);
        // The status names the new image, and is healthy, before any pod has restarted.
        let status = json!({"phase": "Cluster in healthy state", "readyInstances": 1, "image": image});
        if self.clusters.set_status(&cluster, status).await? {
            return Ok(true);
        }
        if pod["spec"]["containers"][1]["image"] == image || !faults.hanging.is_empty() {
            return Ok(false);
        }
        if !pod.is_null() {
            self.pods.delete("cart-1").await?;
        }
        let containers = json!([{"name": "proxy", "image": "mesh/proxy:1.0.0"}, {"name": "postgres", "image": image}]);
        let pod = json!({"metadata": {"labels": {"cnpg.io/cluster": "cart"}}, "spec": {"containers": containers}});
        self.pods.create("cart-1", pod).await.map(|()| true)
    }
}

async fn database(image: &str) -> (Member, JsonApi, TestEnv) {
    let object = json!({"spec": {"imageName": format!("ghcr.io/cloudnative-pg/{image}"), "instances": 1}});
    let operator =
        |member: &Member| CloudNativePg { clusters: member.remote(POSTGRES), pods: member.remote(kinds::POD) };
    env_from_recipe("cloudnative-pg", (POSTGRES, object), operator, "17.6").await
}

#[tokio::test]
async fn the_version_is_read_from_the_postgres_containers_and_the_image_variant_is_kept() {
    let (member, remote, env) = database("postgresql:17.5-standard-trixie").await;
    member.hang_pods_on("17.6");
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.status().await.to_string(), |status| status.contains("runs 17.5, and is not done"))
        .await;
    member.unhang_pods();
    assert_eq!(daemon.wait_for_upgrade("one", "Upgraded").await["from"], "17.5");
    assert_contains_all(&remote.get("cart").await.unwrap()["spec"]["imageName"], &["postgresql:17.6-standard-trixie"]);
}

#[tokio::test]
async fn an_image_with_another_variant_or_repository_is_never_overwritten() {
    for image in ["postgresql:17.5", "postgresql:17.5-minimal-trixie", "postgis:17.5-3.5-standard-trixie"] {
        let (_member, _, env) = database(image).await;
        assert_contains_all(env.plan_blockers().await, &["Invalid", image, "would change more than the version"]);
    }
}
