//! The daemon's memory for clusters with many nodes and pods.

use std::time::Duration;

use fleetup::sim::{kinds, remote::JsonApi};
use futures::{StreamExt, stream};
use serde_json::json;

use crate::{
    goal,
    process::Process,
    simulation::wait_for_metric,
    support::{
        member::{Backend, Member},
        test_env::{TestEnv, rollout},
    },
};

const CLUSTERS: usize = 20;

async fn add_nodes(member: &Member, numbers: std::ops::Range<usize>) {
    let images: Vec<_> = (0..50)
        .map(|index| json!({"names": [format!("shop/image-{index}@sha256:{index:064}")], "sizeBytes": 1}))
        .collect();
    let status = json!({"nodeInfo": {"kubeletVersion": "v1.34.3"}, "conditions": [{"type": "Ready", "status": "True"}], "images": images});
    let nodes = JsonApi::new(&member.client, kinds::NODE, "");
    let add = async |number| nodes.create(&format!("node-{number}"), json!({"status": status})).await.unwrap();
    stream::iter(numbers).for_each_concurrent(16, add).await;
}

/// The daemon's resident MiB when one API server is listed [`CLUSTERS`] times, with a StatefulSet rollout and a
/// Kubernetes rollout.
async fn resident(member: &Member) -> f64 {
    let mut env = TestEnv::empty();
    for number in 0..CLUSTERS {
        env.add_cluster(&format!("c{number}"), member);
    }
    let kubernetes = json!({"name": "kubernetes", "version": "1.34", "driver": {"command": {"upgrade": ["false"]}}});
    env.write_fleet(&[rollout("1.0.0", json!({})), kubernetes]);
    let daemon = env.start_daemon(&[]).await;
    wait_for_metric(&daemon, "rollout_upgrades", &["UpToDate"], 2 * CLUSTERS, Duration::from_secs(1)).await;
    tokio::time::sleep(Duration::from_secs(15)).await;
    let process = Process(daemon.pid());
    println!("  {CLUSTERS} clusters: {:.1} MiB, after {:.1} MiB at the peak", process.resident(), process.peak());
    process.resident()
}

pub async fn run() {
    let member = Member::running(Backend::Dedicated, "large", "1.0.0").await;
    // Stops the stand-in kubelet, which would take minutes to start the 5,000 other pods.
    member.tasks.lock().unwrap().clear();
    add_nodes(&member, 0..3).await;
    println!("3 nodes");
    let small = resident(&member).await;
    add_nodes(&member, 3..1000).await;
    let pod = |number| json!({"metadata": {"name": format!("other-{number}")}, "spec": {"containers": [{"name": "it", "image": "it"}]}});
    stream::iter(0..5000).for_each_concurrent(16, |number| member.create("api/v1/pods", pod(number))).await;
    println!("1,000 nodes, and 5,000 other pods in the StatefulSet's namespace");
    let large = resident(&member).await;
    add_nodes(&member, 1000..3000).await;
    println!("3,000 nodes");
    let larger = resident(&member).await;
    println!("MiB more for each cluster: {:.2?}", [large, larger].map(|resident| (resident - small) / CLUSTERS as f64));
    // Linear growth would be three times. Some growth is allowed, since a burst of reads leaves half-empty allocator
    // pages.
    goal(larger - small < 2.0 * (large - small), "three times the nodes cost under twice as much");
}
