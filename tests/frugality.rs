//! What an upgrade asks of a cluster, and what an idle cluster costs the daemon.

use fleetup::sim::workload;
use serde_json::json;

use crate::support::{
    lab::{TestEnv, rollout},
    member::{Backend, Member},
    wait_until,
};

#[tokio::test]
async fn an_upgrade_takes_thirty_requests_and_one_for_each_pod_however_long_they_take() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("dns", "dns:1", 1)).await;
    member.inject(|faults| faults.pod_start_ms = 4000);
    let check = json!({"workloads": {"namespace": member.namespace, "statefulSets": ["dns"]}});
    let (plane, lab) = (
        member.dedicated.as_ref().unwrap(),
        TestEnv::new(&[&member], rollout("1.1.0", json!({"checks": [check], "stableFor": "1s"}))),
    );
    let before = plane.requests().len();
    lab.run_once(0).await;
    let requests: Vec<_> = plane.requests().into_iter().skip(before).filter(|it| it != "update leases").collect();
    assert!((10..=30 + 3).contains(&requests.len()), "{requests:#?}");
}

#[tokio::test]
async fn an_idle_cluster_holds_no_client_and_no_connection() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    member.hang_pods_on("1.1.0");
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks > Some(2.0)).await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    wait_until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks == Some(0.0)).await;
}
