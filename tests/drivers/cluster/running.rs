//! The driver `command` with `running`. Each target is a file in the test's folder that holds its version.

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

/// A rollout of the target in the file `name`. The tests share a cluster, so the namespace tells their targets apart.
fn file_rollout(name: &str, version: &str, script: &str) -> Value {
    let program = |script: &str| json!(["sh", "-c", script, name, "{{ from }}", "{{ to }}"]);
    let driver = json!({
        "upgrade": program(&format!(r#"echo "upgrade $1 $2" >>$0.log; {script}"#)),
        "rollback": program(r#"echo "rollback $1 $2" >>$0.log; echo "$2" >$0"#),
        "running": ["sh", "-c", "echo a warning >&2; test ! -e $0.sh || . ./$0.sh; cat $0", name, "{{ cluster.labels.namespace }}"],
    });
    rollout(version, json!({"name": name, "driver": {"statefulSet": null, "command": driver}}))
}

const INSTALL: &str = r#"printf 'v%s\r\n' "$2" >$0"#;

async fn prepare(installed: &str, rollout: Value) -> (Member, TestEnv) {
    let member = Member::empty(Backend::RealA, "one").await;
    let env = TestEnv::new(&[&member], rollout);
    env.write("os", installed);
    (member, env)
}

async fn run_once(env: &TestEnv, code: i32) -> String {
    phase_and_reason(&upgrade(&env.run_once(code).await, "one"))
}

#[tokio::test]
async fn two_targets_and_kubernetes_share_a_cluster_and_need_only_the_printed_permissions() {
    let (member, env) = prepare("v3.1.0\r\n", Value::Null).await;
    env.write("mesh", "aurora\n");
    let rollouts = [file_rollout("os", "3.9.0", INSTALL), file_rollout("mesh", "borealis", r#"echo "$2" >$0"#)];
    let kubernetes = json!({"statefulSet": null, "command": {"upgrade": ["false"], "verify": "controlPlane"}});
    env.write_fleet(&[rollouts.to_vec(), vec![rollout("1.35", json!({"name": "k8s", "driver": kubernetes}))]].concat());
    let targets = |status: &Value| -> Vec<String> {
        items(&status["rollouts"]).map(|rollout| text(&rollout["upgrades"][0]["target"]).to_owned()).collect()
    };
    let plan = env.run(&["plan", "-o", "json"]).await;
    assert!(!plan.stdout.contains("Conflict") && !plan.stderr.contains("Conflict"), "{}{}", plan.stdout, plan.stderr);
    let planned = targets(&serde_json::from_str(&plan.stdout).unwrap());
    assert!(planned[0] == "cluster/kubernetes" && planned[1] != planned[2], "{planned:?}");

    env.write_fleet(&rollouts);
    let rbac = env.run_ok("rbac").await;
    assert!(["nodes", "pods", "/metrics", "fleetup-kubernetes"].iter().all(|word| !rbac.contains(word)), "{rbac}");
    env.use_least_permissions(&member).await;
    assert_eq!(targets(&env.run_once(0).await), planned[1..]);
    assert_eq!([env.read("os.log"), env.read("mesh.log")], ["upgrade 3.1.0 3.9.0\n", "upgrade aurora borealis\n"]);

    // These versions have no order, so only the command says that this is a rollback.
    env.run_ok("rollback mesh --cluster one").await;
    env.run_once(1).await;
    assert_eq!(env.read("mesh.log"), "upgrade aurora borealis\nrollback borealis aurora\n");
    let marks = member.kubectl(&["get", "configmaps", "-n", "kube-system", "-o", "name"], "").await;
    for target in &planned[1..] {
        assert_contains_all(&marks, &[&format!("fleetup-{}", target.replace('/', "-"))]);
    }
}

#[tokio::test]
async fn two_rollouts_with_the_same_running_conflict() {
    let first = file_rollout("os", "2.0", INSTALL);
    let mut second = file_rollout("os", "3.0", "exit 1");
    second["name"] = "other".into();
    let (_member, env) = prepare("1.0", Value::Null).await;
    env.write_fleet(&[first, second]);
    assert_eq!(run_once(&env, 1).await, "Pending Conflict");
    assert_eq!(env.read("os.log"), "");
}

#[tokio::test]
async fn bad_settings_and_bad_output_get_a_clear_message_and_start_nothing() {
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", INSTALL)).await;
    for (script, expected) in [
        ("exit 0", "has printed nothing"),
        ("echo 1.0", "has printed 2 lines"),
        ("printf 'version: '", "has printed \"version: 1.0\""),
        ("echo no route to node >&2; exit 3", "exit status: 3: no route to node"),
        ("sleep 600", "did not end within 20s"),
    ] {
        env.write("os.sh", script);
        assert_contains_all(env.plan_blockers().await, &["CheckUnknown", expected]);
    }
    let good = env.read("fleet.yaml");
    for (settings, expected) in [
        (json!({"running": []}), "list the program"),
        (json!({"running": ["echo", "{{ to }}"]}), "the same for every version"),
        (json!({"verify": "nodes"}), "`verify` is for Kubernetes"),
        (json!({"name": "Node OS"}), "not a Kubernetes name"),
        (json!({"name": "os", "running": null}), "`name` needs `running`"),
    ] {
        env.write("fleet.yaml", &good);
        env.patch_rollout(json!({"driver": {"command": settings}}));
        let checked = env.run(&["check"]).await;
        assert!(checked.code == 2 && checked.stderr.contains(expected), "{expected}: {}", checked.stderr);
    }
    assert_eq!(env.read("os.log"), "");
}

#[tokio::test]
async fn a_version_that_does_not_last_for_stable_for_is_no_success() {
    // `running` prints the new version once, and the old version from then on.
    let script = r#"echo 'rm $0.sh; echo 2.0; exit' >$0.sh"#;
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", script)).await;
    env.patch_rollout(json!({"stableFor": "1s", "progressDeadline": "2s"}));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed ProgressDeadlineExceeded");
    assert_contains_all(&failed["message"], &["`running` prints 1.0, and not 2.0"]);
    assert!(!env.path("os.sh").exists());
}

#[tokio::test]
async fn a_failing_running_is_neither_success_nor_fault_and_later_drift_is_reverted() {
    let script = format!("{INSTALL}; echo 'echo >>tries; exit 1' >$0.sh");
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", &script)).await;
    env.patch_rollout(json!({"progressDeadline": "1s", "rollback": "auto"}));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    let more_tries = async || {
        let before = env.read("tries").len();
        wait_until(async || env.read("tries").len(), |tries| *tries >= before + 4).await;
        phase_and_reason(&upgrade(&daemon.status().await, "one"))
    };
    assert_eq!(more_tries().await, "Upgrading CheckUnknown");
    std::fs::remove_file(env.path("os.sh")).unwrap();
    daemon.wait_for_upgrade("one", "Upgraded").await;

    env.write("os.sh", "echo >>tries; exit 1");
    assert_eq!(more_tries().await, "Upgraded");
    env.write("os", "1.0");
    std::fs::remove_file(env.path("os.sh")).unwrap();
    daemon.wait_for_upgrade("one", "Failed Reverted").await;
    assert_eq!(env.read("os.log"), "upgrade 1.0 2.0\n");
}

#[tokio::test]
async fn a_failed_program_rolls_back_although_the_version_is_unknown() {
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", "rm $0; exit 1")).await;
    env.patch_rollout(json!({"rollback": "auto"}));
    assert_eq!(run_once(&env, 1).await, "RolledBack CommandFailed");
    assert_eq!(env.read("os.log"), "upgrade 1.0 2.0\nrollback 2.0 1.0\n");
}

#[tokio::test]
async fn an_aborted_attempt_whose_version_stays_unknown_ends_after_defer_after() {
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", "rm $0")).await;
    env.patch_rollout(json!({"deferAfter": "1s"}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading CheckUnknown").await;
    env.run_ok("abort os").await;
    daemon.wait_for_upgrade("one", "Cancelled").await;
}

#[tokio::test]
async fn a_lost_exit_code_holds_until_retry_runs_the_program_again() {
    // `$PPID` is the shim, which would record the exit code.
    let script = format!("{INSTALL}; test -e once || {{ touch once; kill -9 $PPID $$; }}");
    let (_member, env) = prepare("1.0", file_rollout("os", "2.0", &script)).await;
    assert_eq!(run_once(&env, 1).await, "Failed OutcomeUnknown");
    env.run_ok("retry os --cluster one").await;
    assert_eq!(run_once(&env, 0).await, "Upgraded");
    assert_eq!(env.read("os.log"), "upgrade 1.0 2.0\n".repeat(2));
}
