//! How many requests an upgrade sends to a cluster, and what an idle cluster costs the daemon.

use fleetup::sim::workload;
use serde_json::json;

use crate::support::{
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

#[tokio::test]
async fn an_upgrade_sends_at_most_thirty_requests_plus_one_per_pod_however_slow_the_pods_are() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("dns", "dns:1", 1)).await;
    member.inject(|faults| faults.pod_start_ms = 4000);
    let check = json!({"workloads": {"namespace": member.namespace, "statefulSets": ["dns"]}});
    let control_plane = member.dedicated.as_ref().unwrap();
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check], "stableFor": "1s"})));
    let before = control_plane.requests().len();
    env.run_once(0).await;
    let requests: Vec<_> =
        control_plane.requests().into_iter().skip(before).filter(|request| request != "update leases").collect();
    assert!((10..=30 + 3).contains(&requests.len()), "{requests:#?}");
}

#[tokio::test]
async fn an_idle_cluster_holds_no_client_and_no_connection() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    member.hang_pods_on("1.1.0");
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks > Some(2.0)).await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    wait_until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks == Some(0.0)).await;
}
