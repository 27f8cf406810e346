//! The simulator by itself, as kubectl and a daemon in another process see it.

use std::process::Stdio;

use serde_json::{Value, json};
use tokio::process::{Child, Command};

use crate::support::{
    assert_contains_all, programs,
    test_env::{TestEnv, rollout, signal},
    wait_until,
};

async fn simulate(env: &TestEnv, faults: Value) -> Child {
    let args = ["simulate", "--kubeconfig", "sim.yaml", "--clusters", "2", "--faults", &faults.to_string()];
    let child = env.command(&args).stderr(Stdio::null()).spawn().unwrap();
    wait_until(async || env.path("sim.yaml").exists(), |exists| *exists).await;
    child
}

async fn kubectl(env: &TestEnv, args: &str) -> String {
    let mut command = Command::new(programs::find("kubectl"));
    command.current_dir(env.path("")).env_clear().env("HOME", env.path("")).env("KUBECONFIG", "sim.yaml");
    let output = command.args(args.split(' ')).output().await.unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[tokio::test]
async fn kubectl_can_drive_the_simulator_and_inject_faults() {
    let env = TestEnv::empty();
    let mut simulator = simulate(&env, json!({})).await;
    assert_eq!(env.run(&["simulate", "--kubeconfig", "sim.yaml"]).await.code, 2);
    kubectl(&env, "-n shop set image statefulset/cart cart=shop/cart:2").await;
    assert_contains_all(kubectl(&env, "-n shop rollout status statefulset/cart --timeout 60s").await, &["complete"]);
    let images = "get pods -A -l app=cart -o jsonpath={..spec..image}";
    assert_eq!(kubectl(&env, images).await, ["shop/cart:2"; 3].join(" "));
    assert_eq!(kubectl(&env, &format!("--context sim-2 {images}")).await, ["shop/cart:1.0.0"; 3].join(" "));
    assert_contains_all(kubectl(&env, "--token wrong get --raw /version").await, &["Unauthorized"]);

    for (faults, expected) in [(r#"{"errorRate": 1}"#, "a simulated error"), (r#"{"errorRate": 0}"#, "gitVersion")] {
        env.write("faults.json", faults);
        kubectl(&env, "replace --raw /faults -f faults.json").await;
        assert_contains_all(kubectl(&env, "get --raw /version").await, &[expected]);
    }
    signal(&simulator, "TERM").await;
    assert!(simulator.wait().await.unwrap().success() && !env.path("sim.yaml").exists());
}

#[tokio::test]
async fn a_fleet_is_upgraded_despite_errors_and_lost_responses() {
    let env = TestEnv::empty();
    let _simulator = simulate(&env, json!({"errorRate": 0.04, "lostReplyRate": 0.04, "latencyMs": 2})).await;
    let cart = rollout("1.1.0", json!({"maxConcurrent": 2, "driver": {"statefulSet": {"namespace": "shop"}}}));
    env.write(
        "fleet.yaml",
        json!({"discovery": [{"kubeconfig": {"path": "sim.yaml"}}], "rollouts": [cart]}).to_string(),
    );
    env.run_json(&["run", "--once", "--probe-interval", "300ms"], 0).await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 2]);
}
