//! What an upgrade asks of a cluster, and what an idle cluster costs the daemon.

use fleetup::sim::workload;
use serde_json::json;

use crate::support::{
    lab::{Lab, rollout},
    member::{Backend, Member},
    until,
};

#[tokio::test]
async fn an_upgrade_takes_thirty_requests_and_one_for_each_pod_however_long_they_take() {
    let member = Member::running(Backend::Own, "one", "1.0.0").await;
    member.deploy(workload::stateful_set("dns", "dns:1", 1)).await;
    member.inject(|faults| faults.pod_start_ms = 4000);
    let check = json!({"workloads": {"namespace": member.namespace, "statefulSets": ["dns"]}});
    let (plane, lab) = (
        member.own.as_ref().unwrap(),
        Lab::new(&[&member], rollout("1.1.0", json!({"checks": [check], "stableFor": "1s"}))),
    );
    let before = plane.requests().len();
    lab.once(0).await;
    let requests: Vec<_> = plane.requests().into_iter().skip(before).filter(|it| it != "update leases").collect();
    assert!((10..=30 + 3).contains(&requests.len()), "{requests:#?}");
}

#[tokio::test]
async fn an_idle_cluster_holds_no_client_and_no_connection() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({})));
    member.hang("1.1.0");
    let daemon = lab.start(&[]).await;
    until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks > Some(2.0)).await;
    member.release();
    daemon.sees("one", "Upgraded").await;
    until(async || daemon.metric("tasks", &[]).await, |tasks| *tasks == Some(0.0)).await;
}
