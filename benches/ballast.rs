//! What it costs to watch over clusters that are large.

use std::time::Duration;

use fleetup::sim::{kinds, remote::JsonApi};
use futures::{StreamExt, stream};
use serde_json::json;

use crate::{
    goal,
    process::Process,
    simulation::reaches,
    support::{
        lab::{TestEnv, rollout},
        member::{Backend, Member},
    },
};

const CLUSTERS: usize = 20;

async fn add_nodes(member: &Member, numbers: std::ops::Range<usize>) {
    let images: Vec<_> =
        (0..50).map(|it| json!({"names": [format!("shop/image-{it}@sha256:{it:064}")], "sizeBytes": 1})).collect();
    let status = json!({"nodeInfo": {"kubeletVersion": "v1.34.3"}, "conditions": [{"type": "Ready", "status": "True"}], "images": images});
    let nodes = JsonApi::new(&member.client, kinds::NODE, "");
    let add = async |number| nodes.create(&format!("node-{number}"), json!({"status": status})).await.unwrap();
    stream::iter(numbers).for_each_concurrent(16, add).await;
}

/// One API server is listed so many times, with a StatefulSet and Kubernetes itself to look after.
async fn resident(member: &Member) -> f64 {
    let mut lab = TestEnv::empty();
    (0..CLUSTERS).for_each(|number| lab.add_cluster(&format!("c{number}"), member));
    let kubernetes = json!({"name": "kubernetes", "version": "1.34", "driver": {"command": {"upgrade": ["false"]}}});
    lab.write_fleet(&[rollout("1.0.0", json!({})), kubernetes]);
    let daemon = lab.start_daemon(&[]).await;
    reaches(&daemon, "rollout_upgrades", &["UpToDate"], 2 * CLUSTERS, Duration::from_secs(1)).await;
    tokio::time::sleep(Duration::from_secs(15)).await;
    let process = Process(daemon.pid());
    println!("  {CLUSTERS} clusters: {:.1} MiB, after {:.1} MiB at the peak", process.resident(), process.peak());
    process.resident()
}

pub async fn run() {
    let member = Member::running(Backend::Dedicated, "large", "1.0.0").await;
    // The stand-in kubelet would take minutes over the other pods.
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
    println!("MiB more for each cluster: {:.2?}", [large, larger].map(|it| (it - small) / CLUSTERS as f64));
    // In proportion, it would be three times. Any burst of reading leaves the allocator some half-empty pages.
    goal(larger - small < 2.0 * (large - small), "three times the nodes cost under twice as much");
}
