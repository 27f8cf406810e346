//! The clusters of a scenario, and its fleet file.

use std::net::TcpListener;

use fleetup::sim::{kinds, remote};
use serde_json::{Value, json};

use super::{
    driver::Driver,
    fault_injector::FaultInjector,
    guard::Guard,
    programs,
    scenario::{HANGING_CLUSTER, MAX_CONCURRENT, Scenario, VersionSource},
};
use crate::support::{
    control_plane,
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
};

/// An exec plugin that hangs once each time that the file `CLUSTER.hang` is created.
const PLUGIN: &str = r#"#!/bin/sh
cd "${0%/*}" || exit
if rm "$1.hang" 2>/dev/null; then echo >>hangs; sleep 45; fi
read -r token <"$1.token"
echo '{"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": "'"$WHO.$token"'"}}'
"#;

pub async fn start_member(backend: Backend, scenario: &Scenario, name: &str) -> Member {
    let driver = scenario.driver;
    let member = if driver == Driver::StatefulSet && !scenario.has_budgets {
        Member::running(backend, name, driver.old_version()).await
    } else {
        // Helm needs a real API server.
        let member = Member::empty(if driver.is_helm() { Backend::RealA } else { backend }, name).await;
        driver.install(&member).await;
        member
    };
    if driver == Driver::EmbeddedCluster {
        // Two clusters with the fixture's id would be one target.
        let installations = member.remote(kinds::INSTALLATION);
        let first = installations.list().await.unwrap().remove(0);
        installations.patch(remote::name(&first), json!({"spec": {"clusterID": name}})).await.unwrap();
    }
    let crashes = scenario.crashing_cluster == Some(name);
    member.inject(|faults| {
        let is_slow = scenario.disabled_guard.is_some_and(Guard::needs_slow_pods) && !crashes;
        faults.pod_start_ms = if is_slow { 3000 } else { 300 };
        faults.pod_stop_ms = 50;
        match driver {
            _ if !scenario.is_untidy => {}
            Driver::Deployment => faults.autoscale_every_ms = 1500,
            Driver::DaemonSet => faults.node_churn_every_ms = 1500,
            Driver::Images | Driver::GitPush | Driver::GitPullRequest => {
                faults.pod_restarts = ["db-1", "cart-1"].map(|pod| (pod.into(), 1)).into();
            }
            _ => {}
        }
    });
    if crashes {
        driver.make_faulty(&member);
    }
    if scenario.disabled_guard == Some(Guard::ObservedSuccess) {
        member.hang_pods_on(driver.new_version());
    }
    member
}

pub fn freeze(name: &str, selector: &str) -> Value {
    json!({"name": name, "from": "2000-01-01", "to": "2200-01-01", "timezone": "UTC", "selector": selector})
}

/// Adds each member to the fleet, behind its fault injector.
pub fn add_clusters(env: &mut TestEnv, members: &[Member], injectors: &[FaultInjector]) {
    env.write_script("plugin", PLUGIN);
    for (member, injector) in members.iter().zip(injectors) {
        let name = &member.name;
        env.add_cluster(name, member);
        let plugin = json!({
            "apiVersion": "client.authentication.k8s.io/v1", "command": env.path("plugin"), "args": [name],
            "env": [{"name": "LD_PRELOAD", "value": ""}], "interactiveMode": "Never",
        });
        let config = control_plane::kubeconfig(name, &injector.cluster, &json!({"exec": plugin}));
        env.write(&format!("{name}.kubeconfig"), config.to_string());
        env.write(&format!("{name}.token"), "0");
    }
}

/// Adds [`HANGING_CLUSTER`] with the labels of `like`, and returns the cluster's socket.
pub fn add_hanging_cluster(env: &mut TestEnv, like: &Member) -> TcpListener {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let cluster = json!({"server": format!("http://{}", socket.local_addr().unwrap())});
    env.add_cluster(HANGING_CLUSTER, like);
    let config = control_plane::kubeconfig(HANGING_CLUSTER, &cluster, &json!({}));
    env.write(&format!("{HANGING_CLUSTER}.kubeconfig"), config.to_string());
    socket
}

fn waves(scenario: &Scenario) -> Value {
    let mut waves = json!([{"name": "canary", "selector": "env=canary", "soak": "1s"}, {"name": "prod"}]);
    if scenario.has_sign_in {
        waves[1]["approval"] = json!({"count": 2, "groups": ["sre"]});
    }
    match scenario.disabled_guard {
        Some(Guard::WaveOrder) => waves = json!([{"name": "prod", "selector": "env!=canary"}, {"name": "canary"}]),
        Some(Guard::SecondApproval) => waves[1]["approval"]["count"] = 1.into(),
        Some(Guard::Deferral) => waves[0]["selector"] = format!("env in (canary, {HANGING_CLUSTER})").into(),
        _ => {}
    }
    waves
}

/// The keys of the rollout that take the scenario's disabled guard away.
fn without_guard(guard: Option<Guard>) -> Value {
    match guard {
        Some(Guard::MaxConcurrent) => json!({"maxConcurrent": "100%"}),
        Some(Guard::MaxFailures) => json!({"maxFailures": "100%"}),
        Some(Guard::Incidents) => json!({"failAfter": "1h"}),
        Some(Guard::TimeForSlowPods) => json!({"progressDeadline": "1s"}),
        Some(Guard::ObservedSuccess) => {
            json!({"driver": {"resource": {"running": "self.spec.chart.spec.version", "ready": "true", "done": "true"}}})
        }
        _ => json!({}),
    }
}

/// Writes the fleet file. `services` has the rollout's keys for the scenario's services.
pub fn write_fleet(env: &mut TestEnv, scenario: &Scenario, services: &Value) {
    let &Scenario { driver, disabled_guard, .. } = scenario;
    env.write("clock", "+0");
    if disabled_guard != Some(Guard::Freeze) {
        env.extra_keys = json!({"freezes": [freeze("always", "env=frozen")]});
    }
    let rollback = if driver.rolls_back() { "auto" } else { "manual" };
    // All runs with Helm share one real controller manager, which falls behind on a busy machine.
    let deadline = if driver.is_helm() { "2m" } else { "20s" };
    let settings = json!({
        "waves": waves(scenario), "maxConcurrent": MAX_CONCURRENT, "rollback": rollback, "progressDeadline": deadline,
    });
    let mut rollout = rollout(driver.new_version(), settings);
    rollout["driver"] = driver.settings();
    programs::add_to_rollout(&mut rollout, env, scenario);
    if scenario.source == VersionSource::Command {
        env.write("versions", driver.new_version());
        json_patch::merge(&mut rollout, &follow(json!({"command": {"run": ["cat", "versions"]}})));
    }
    json_patch::merge(&mut rollout, services);
    json_patch::merge(&mut rollout, &without_guard(disabled_guard));
    env.write_fleet(&[rollout]);
}

/// The keys with which a rollout follows this source.
pub fn follow(mut source: Value) -> Value {
    json_patch::merge(&mut source, &json!({"range": "*", "minAge": "0s", "every": "500ms"}));
    json!({"version": null, "follow": source})
}
