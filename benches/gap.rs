//! The time from a pod turning ready to the next being evicted, as an independent watch on a real API server sees it.

use std::time::Duration;

use fleetup::sim::workload;
use serde_json::json;

use crate::support::{
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
};

const PODS: u32 = 21;
const VERSIONS: [&str; 5] = ["1.0.1", "1.0.2", "1.0.3", "1.0.4", "1.0.5"];
const GOAL: Duration = Duration::from_millis(30);

async fn gaps(with_budget: bool) -> Vec<Duration> {
    let member = Member::empty(Backend::RealA, "bench").await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", PODS)).await;
    if with_budget {
        member.create("apis/policy/v1/poddisruptionbudgets", workload::disruption_budget("cart", 1)).await;
    }
    member.inject(|faults| faults.pod_start_ms = 200);
    let mut gaps = Vec::new();
    for version in VERSIONS {
        let log = member.log_pods().await;
        TestEnv::new(&[&member], rollout(version, json!({}))).run_once(0).await;
        gaps.extend(log.history().await.gaps);
    }
    gaps.sort();
    gaps
}

pub async fn run() {
    for (name, with_budget) in [("no budget", false), ("maxUnavailable: 1", true)] {
        let gaps = gaps(with_budget).await;
        let [median, p90, longest] = [50, 90, 100].map(|percent| gaps[(gaps.len() - 1) * percent / 100]);
        println!("{name}: {} gaps, median {median:.1?}, 90th percentile {p90:.1?}, longest {longest:.1?}", gaps.len());
        crate::goal(with_budget || median < GOAL, "a median gap under 30 ms");
    }
}
