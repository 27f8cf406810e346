//! The hops that fleetup finds for Kubernetes and OpenShift.

use std::future::ready;

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use super::{file_source, following, wait_for_version};
use crate::support::{
    assert_contains_all,
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    targets::{Fixture, cluster::K3s, openshift::release},
    test_env::TestEnv,
    wait_until,
};

const K3S_RELEASES: &str = "v1.32.9+k3s1\nv1.33.4+k3s1\nv1.33.5+k3s1\nv1.33.6-rc1+k3s1\nv1.34.3+k3s1\nv1.35.0+k3s1\n";

async fn k3s(name: &str, version: &str) -> Member {
    let member = Member::empty(Backend::Simulated, name).await;
    K3s::install(&member, version).await;
    member
}

fn k3s_fleet(members: &[&Member], extra: Value) -> TestEnv {
    let mut rollout = following(file_source(), extra);
    rollout["follow"]["range"] = json!("~1.34");
    rollout["driver"] = K3s::driver();
    let env = TestEnv::new(members, rollout);
    env.write("versions", K3S_RELEASES);
    env
}

#[tokio::test]
async fn kubernetes_goes_minor_by_minor_and_around_a_blocked_patch() {
    let (old, recent) = (k3s("old", "v1.31.2+k3s1").await, k3s("recent", "v1.33.1+k3s1").await);
    let env = k3s_fleet(&[&old, &recent], json!({"blocked": ["1.33.5"]}));
    assert_contains_all(env.run_ok("plan").await, &["v1.34.3+k3s1", "v1.32.9+k3s1", "v1.33.4+k3s1"]);
    env.run_once(0).await;
    let mut attempts = env.attempts().await;
    attempts.sort();
    let expected = [
        "v1.31.2+k3s1 v1.32.9+k3s1 succeeded",
        "v1.32.9+k3s1 v1.33.4+k3s1 succeeded",
        "v1.33.1+k3s1 v1.33.4+k3s1 succeeded",
        "v1.33.4+k3s1 v1.34.3+k3s1 succeeded",
        "v1.33.4+k3s1 v1.34.3+k3s1 succeeded",
    ];
    assert_eq!(attempts, expected);
}

#[tokio::test]
async fn a_cluster_does_not_skip_a_minor_version_whose_releases_are_all_blocked() {
    let member = k3s("one", "v1.32.9+k3s1").await;
    let env = k3s_fleet(&[&member], json!({"blocked": ["~1.33"]}));
    let daemon = env.start_daemon(&[]).await;
    let message = wait_until(async || daemon.status().await.to_string(), |status| status.contains("minor"));
    assert_contains_all(message.await, &["v1.32.9+k3s1"]);
    assert_eq!(K3s::running(&member).await.unwrap(), "v1.32.9+k3s1");

    env.patch_rollout(json!({"blocked": ["~1.33"], "follow": {"range": "~1.32"}}));
    wait_for_version(&daemon, "v1.32.9+k3s1 Completed").await;
}

/// A graph in the form of OpenShift's update service. 4.19.7 is the highest 4.19, but only a conditional edge leads
/// to it.
fn update_graph() -> Value {
    let versions = ["4.20.2", "4.18.30", "4.19.7", "4.19.1", "4.19.5"];
    let nodes = versions
        .map(|version| json!({"version": version, "payload": format!("registry.test/release@sha256:{version}")}));
    let conditional = json!([{"edges": [{"from": "4.18.30", "to": "4.19.7"}], "risks": [{"name": "SlowStorage"}]}]);
    let edges = [[1, 2], [1, 3], [1, 4], [3, 4], [2, 0], [3, 0], [4, 0]];
    json!({"version": 1, "nodes": nodes, "edges": edges, "conditionalEdges": conditional})
}

#[tokio::test]
async fn openshift_takes_recommended_updates_along_the_graph_and_leaves_out_a_blocked_hop() {
    let service = HttpServer::start(false, |request| {
        assert_eq!(request.uri().query(), Some("channel=eus-4.20&arch=amd64"));
        ready(json_response(200, &update_graph()))
    })
    .await;
    let member = Member::empty(Backend::Dedicated, "one").await;
    let cluster = member.install_openshift("4.18.30").await;
    let source = json!({"openshift": {"channel": "eus-4.20", "url": service.url}, "range": "~4.20"});
    let mut rollout = following(source, json!({}));
    rollout["driver"] = json!({"openshift": {"channel": "eus-4.20"}});
    let env = TestEnv::new(&[&member], rollout);
    let planned_hops = async || env.run_json(&["plan"], 0).await["rollouts"][0]["follow"][0]["via"].take();
    assert_eq!(planned_hops().await, json!(["4.19.5"]));
    env.patch_rollout(json!({"blocked": ["4.19.5"]}));
    assert_eq!(planned_hops().await, json!(["4.19.1"]));

    env.run_once(0).await;
    assert_eq!(release(&cluster).await.unwrap(), "4.20.2");
    let status = cluster.versions.get("version").await.unwrap()["status"].take();
    let history: Vec<_> = items(&status["history"]).map(|entry| text(&entry["version"])).collect();
    assert_eq!(history, ["4.20.2", "4.19.1", "4.18.30"]);
}
