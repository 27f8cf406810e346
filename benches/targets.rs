//! One simulated cluster with many targets of one selector: what each upgrade costs, and what an idle probe costs.

use std::time::{Duration, Instant};

use fleetup::sim::{
    SimCluster,
    kinds::{self, ResourceKind},
    remote::{JsonApi, items},
    standins::StandIns,
    workload,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    goal,
    process::Process,
    support::{
        Task,
        api_proxy::ApiProxy,
        control_plane,
        test_env::{Daemon, TestEnv},
    },
};

const DRIVERS: [(&str, &ResourceKind); 3] = [
    ("statefulSet", &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet")),
    ("deployment", &kinds::namespaced("apps/v1", "deployments", "Deployment")),
    ("daemonSet", &kinds::namespaced("apps/v1", "daemonsets", "DaemonSet")),
];
const PODS: u32 = 3;
const TARGETS_PER_NAMESPACE: usize = 10;
const CONCURRENCY: usize = 5;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// What the upgrade of one target costs.
struct TargetCost {
    requests: f64,
    cpu: Duration,
}

/// Creates the targets, and returns the tasks of their controllers once every pod is ready.
async fn populate(cluster: &SimCluster, kind: &'static ResourceKind, count: usize) -> Vec<Task> {
    let client = cluster.client();
    let mut controllers = Vec::new();
    workload::namespace(&client, "kube-system").await.unwrap();
    for index in 0..count {
        let namespace = format!("team-{:03}", index / TARGETS_PER_NAMESPACE);
        if index % TARGETS_PER_NAMESPACE == 0 {
            let (client, namespace, faults) = (client.clone(), Some(namespace.clone()), cluster.faults.subscribe());
            controllers.push(Task::spawn(StandIns { client, namespace, controllers: true, faults }.run()));
        }
        let name = format!("db-{index:04}");
        let mut object = workload::stateful_set(&name, "shop/db:1.0.0", PODS);
        object["metadata"]["labels"]["tier"] = json!("db");
        if kind.name != "StatefulSet" {
            json_patch::merge(&mut object["spec"], &json!({"serviceName": null, "updateStrategy": null}));
        }
        let api = JsonApi::new(&client, kind, &namespace);
        api.create(&name, object).await.unwrap();
        let is_ready = |status: &Value| status["readyReplicas"] == PODS || status["numberAvailable"] == PODS;
        while !is_ready(&api.get(&name).await.unwrap()["status"]) {
            tokio::task::yield_now().await;
        }
    }
    controllers
}

/// Unlike the status and the metrics, this costs the daemon the same however many targets it has.
async fn wait_for_completed_runs(daemon: &Daemon<'_>, count: usize) {
    let began = Instant::now();
    loop {
        let text = daemon.text("/api/v1/events?kind=Completed&limit=9").await;
        if items(&serde_json::from_str::<Value>(&text).unwrap()["events"]).count() >= count {
            return;
        }
        assert!(began.elapsed() < Duration::from_mins(15), "the run does not complete");
        sleep(POLL_INTERVAL).await;
    }
}

/// The most requests that one of the first three probes of a new daemon sends.
async fn idle_requests(env: &TestEnv, proxy: &ApiProxy) -> usize {
    let before = proxy.requests().len();
    let _daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    loop {
        sleep(POLL_INTERVAL).await;
        let requests = proxy.requests().split_off(before);
        let probes: Vec<_> = requests.split(|request| request == "GET /version").skip(1).collect();
        if probes.len() > 3 {
            return 1 + probes[..3].iter().map(|probe| probe.len()).max().unwrap();
        }
    }
}

async fn measure(driver: &str, kind: &'static ResourceKind, count: usize) -> TargetCost {
    let cluster = SimCluster::default();
    let _controllers = populate(&cluster, kind, count).await;
    let proxy = ApiProxy::start(cluster.client()).await;
    let env = TestEnv::empty();
    env.write("one.json", control_plane::kubeconfig("one", &json!({"server": proxy.url}), &json!({})).to_string());
    let write_fleet = |version: &str| {
        let rollout = json!({
            "name": "db", "version": version, "stableFor": "0s",
            "maxConcurrent": CONCURRENCY, "maxConcurrentPerCluster": CONCURRENCY,
            "driver": {driver: {"namespace": "*", "selector": "tier=db"}},
        });
        let fleet = json!({"clusters": [{"name": "one", "kubeconfig": "one.json"}], "rollouts": [rollout]});
        env.write("fleet.yaml", fleet.to_string());
    };
    write_fleet("1.0.0");
    let daemon = env.start_daemon(&[]).await;
    wait_for_completed_runs(&daemon, 1).await;

    let process = Process(daemon.pid());
    let (began, cpu, requests) = (Instant::now(), process.cpu(), proxy.requests().len());
    write_fleet("1.1.0");
    wait_for_completed_runs(&daemon, 2).await;
    let (took, peak) = (began.elapsed(), process.peak());
    let cost = TargetCost {
        requests: (proxy.requests().len() - requests) as f64 / count as f64,
        cpu: (process.cpu() - cpu) / count as u32,
    };
    assert_eq!(daemon.metric("upgrades_total", &["succeeded"]).await, Some(count as f64));
    daemon.kill().await;

    let idle = idle_requests(&env, &proxy).await;
    println!(
        "{driver}, {count} targets: {:.1} requests and {:.1?} of CPU for each; {took:.0?} and {peak:.0} MiB in all; \
         {idle} requests for an idle probe",
        cost.requests, cost.cpu
    );
    goal(cost.requests <= f64::from(40 + PODS), "40 requests for each target, and one for each pod");
    goal(idle <= 10 + count / 10, "an idle probe costs pages of lists");
    cost
}

pub async fn run(counts: &[usize]) {
    for (driver, kind) in DRIVERS {
        let mut costs = Vec::new();
        for count in counts {
            costs.push(measure(driver, kind, *count).await);
        }
        if let [first, .., last] = &costs[..] {
            goal(last.requests < 1.2 * first.requests, "the requests for each target grow by under 20%");
            goal(last.cpu < first.cpu.mul_f64(1.2), "the CPU time for each target grows by under 20%");
        }
    }
}
