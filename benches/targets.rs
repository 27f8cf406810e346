//! One simulated cluster with many targets of one selector: what each upgrade costs, and what an idle probe costs.

use std::time::{Duration, Instant};

use fleetup::sim::{
    SimCluster,
    kinds::{self, ResourceKind},
    remote::{JsonApi, is_true, items, run_operator},
    standins::{StandIns, bookkeeper::Bookkeeper, flux::Flux, kubeblocks::KubeBlocks},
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
        targets::operator::recipe,
        test_env::{Daemon, TestEnv},
    },
};

const DRIVERS: [(&str, &ResourceKind); 6] = [
    ("statefulSet", &kinds::namespaced("apps/v1", "statefulsets", "StatefulSet")),
    ("deployment", &kinds::namespaced("apps/v1", "deployments", "Deployment")),
    ("daemonSet", &kinds::namespaced("apps/v1", "daemonsets", "DaemonSet")),
    ("bookkeeper", kinds::BOOKKEEPER),
    ("kubeblocks", kinds::DATABASE),
    ("resource", kinds::HELM_RELEASE),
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

/// A target of this kind on the version 1.0.0.
fn target(kind: &ResourceKind, name: &str) -> Value {
    let component = json!({"name": "db", "componentDef": "db", "serviceVersion": "1.0.0", "replicas": PODS});
    let mut object = match kind.name {
        "BookkeeperCluster" => json!({"spec": {"version": "1.0.0", "replicas": PODS}}),
        "Cluster" => json!({"spec": {"componentSpecs": [component]}}),
        "HelmRelease" => json!({"spec": {"chart": {"spec": {"chart": "db", "version": "1.0.0"}}}}),
        _ => workload::stateful_set(name, "shop/db:1.0.0", PODS),
    };
    object["metadata"]["labels"]["tier"] = json!("db");
    if kind.name != "StatefulSet" {
        json_patch::merge(&mut object["spec"], &json!({"serviceName": null, "updateStrategy": null}));
    }
    object
}

fn is_ready(status: &Value) -> bool {
    let has_pods = status["readyReplicas"] == PODS || status["numberAvailable"] == PODS;
    has_pods || status["phase"] == "Running" || is_true(status, "Ready")
}

/// Starts the controllers or the operator for the targets of this kind in one namespace.
fn start_controller(cluster: &SimCluster, kind: &'static ResourceKind, namespace: &str) -> Task {
    let (client, faults, namespace) = (cluster.client(), cluster.faults.subscribe(), namespace.to_owned());
    Task::spawn(async move {
        let api = |kind| JsonApi::new(&client, kind, &namespace);
        match kind.name {
            "BookkeeperCluster" => run_operator(Bookkeeper(api(kind)), &[api(kind)], faults).await,
            "HelmRelease" => run_operator(Flux(api(kind)), &[api(kind)], faults).await,
            "Cluster" => {
                let operator = KubeBlocks { clusters: api(kind), requests: api(kinds::OPS_REQUEST) };
                run_operator(operator, &[api(kind), api(kinds::OPS_REQUEST)], faults).await;
            }
            _ => StandIns { client, namespace: Some(namespace), controllers: true, faults }.run().await,
        }
    })
}

/// Adds both versions to KubeBlocks' catalogue.
async fn publish_versions(cluster: &SimCluster) {
    let versions = ["1.0.0", "1.1.0"];
    let releases = versions
        .map(|version| json!({"name": version, "serviceVersion": version, "images": {"db": format!("db:{version}")}}));
    let spec = json!({"releases": releases, "compatibilityRules": [{"compDefs": ["db"], "releases": versions}]});
    let api = JsonApi::new(&cluster.client(), kinds::COMPONENT_VERSION, "");
    api.create("db", json!({"spec": spec})).await.unwrap();
    api.patch_status("db", json!({"phase": "Available", "observedGeneration": 1})).await.unwrap();
}

/// Creates the targets, and returns the tasks of their controllers once every target is ready.
async fn populate(cluster: &SimCluster, kind: &'static ResourceKind, count: usize) -> Vec<Task> {
    let client = cluster.client();
    let mut controllers = Vec::new();
    workload::namespace(&client, "kube-system").await.unwrap();
    publish_versions(cluster).await;
    for index in 0..count {
        let namespace = format!("team-{:03}", index / TARGETS_PER_NAMESPACE);
        if index % TARGETS_PER_NAMESPACE == 0 {
            controllers.push(start_controller(cluster, kind, &namespace));
        }
        let name = format!("db-{index:04}");
        let api = JsonApi::new(&client, kind, &namespace);
        api.create(&name, target(kind, &name)).await.unwrap();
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
    let mut settings = if driver == "resource" { recipe("flux") } else { json!({}) };
    json_patch::merge(&mut settings, &json!({driver: {"namespace": "*", "name": null, "selector": "tier=db"}}));
    let write_fleet = |version: &str| {
        let rollout = json!({
            "name": "db", "version": version, "stableFor": "0s",
            "maxConcurrent": CONCURRENCY, "maxConcurrentPerCluster": CONCURRENCY,
            "driver": settings,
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

pub fn is_driver(name: &str) -> bool {
    DRIVERS.iter().any(|(driver, _)| *driver == name)
}

pub async fn run(only_driver: Option<String>, counts: &[usize]) {
    for (driver, kind) in DRIVERS {
        if only_driver.as_ref().is_some_and(|only| only != driver) {
            continue;
        }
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
