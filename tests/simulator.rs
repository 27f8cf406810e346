//! The simulator by itself, as kubectl and a daemon in another process see it.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, rollout, signal},
    programs, wait_until,
};

async fn simulate(lab: &TestEnv, faults: Value) -> Child {
    let args = ["simulate", "--kubeconfig", "sim.yaml", "--clusters", "2", "--faults", &faults.to_string()];
    let child = lab.command(&args).stderr(Stdio::null()).spawn().unwrap();
    wait_until(async || lab.path("sim.yaml").exists(), |exists| *exists).await;
    child
}

async fn kubectl(lab: &TestEnv, args: &str) -> String {
    let mut command = Command::new(programs::find("kubectl"));
    command.current_dir(lab.path("")).env_clear().env("HOME", lab.path("")).env("KUBECONFIG", "sim.yaml");
    let output = command.args(args.split(' ')).output().await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test]
async fn kubectl_can_drive_it_and_inject_faults() {
    let lab = TestEnv::empty();
    let mut simulator = simulate(&lab, json!({})).await;
    assert_eq!(lab.run(&["simulate", "--kubeconfig", "sim.yaml"]).await.code, 2);
    kubectl(&lab, "-n shop set image statefulset/cart cart=shop/cart:2").await;
    assert_contains_all(kubectl(&lab, "-n shop rollout status statefulset/cart --timeout 60s").await, &["complete"]);
    let images = "get pods -A -l app=cart -o jsonpath={..spec..image}";
    assert_eq!(kubectl(&lab, images).await, ["shop/cart:2"; 3].join(" "));
    assert_eq!(kubectl(&lab, &format!("--context sim-2 {images}")).await, ["shop/cart:1.0.0"; 3].join(" "));
    assert_contains_all(kubectl(&lab, "--token wrong get --raw /version").await, &["Unauthorized"]);

    for (faults, expected) in [(r#"{"errorRate": 1}"#, "a simulated error"), (r#"{"errorRate": 0}"#, "gitVersion")] {
        lab.write("faults.json", faults);
        kubectl(&lab, "replace --raw /faults -f faults.json").await;
        assert_contains_all(kubectl(&lab, "get --raw /version").await, &[expected]);
    }
    signal(&simulator, "TERM").await;
    assert!(simulator.wait().await.unwrap().success() && !lab.path("sim.yaml").exists());
}

#[tokio::test]
async fn a_fleet_gets_there_through_errors_and_lost_replies() {
    let lab = TestEnv::empty();
    let _simulator = simulate(&lab, json!({"errorRate": 0.04, "lostReplyRate": 0.04, "latencyMs": 2})).await;
    let cart = rollout("1.1.0", json!({"maxConcurrent": 2, "driver": {"statefulSet": {"namespace": "shop"}}}));
    lab.write(
        "fleet.yaml",
        json!({"discovery": [{"kubeconfig": {"path": "sim.yaml"}}], "rollouts": [cart]}).to_string(),
    );
    lab.run_json(&["run", "--once", "--probe-interval", "300ms"], 0).await;
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"; 2]);
}
