//! The driver `command`.

use fleetup::sim::{kinds, standins::nodes};
use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all,
        member::{Backend, Member},
        postgres::Database,
        replicas::start_replica,
        targets::{Fixture, cluster::CommandFixture},
        test_env::{TestEnv, phase_and_reason, upgrade},
        wait_until,
    },
};

fn use_script(env: &TestEnv, script: &str, extra: Value) {
    env.patch_rollout(json!({"driver": {"command": {"upgrade": ["sh", "-c", script, "sh", "{{ from }} $HOME;{{ to }}"], "rollback": null}}}));
    env.patch_rollout(json!({"driver": {"command": extra}}));
}

async fn move_nodes(member: &Member, names: &[&str], version: &str) {
    for name in names {
        nodes::set_version(&member.remote(kinds::NODE), name, version).await.unwrap();
    }
}

#[tokio::test]
async fn exit_code_0_alone_is_not_success_and_the_program_gets_one_kubeconfig_and_no_settings() {
    let (member, _proxy, mut env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"progressDeadline": "1s"})).await;
    env.variables.push(("FLEETUP_PROBE_INTERVAL", "1s".into()));
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0]], CommandFixture::TO).await;
    use_script(
        &env,
        r#"echo "got $1"; echo "settings: $(env | grep -c FLEETUP)"; echo "$KUBECONFIG" >path; kubectl config get-contexts -o name"#,
        json!({}),
    );
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_contains_all(&failed["message"], &["exited with 0", "node agent-2 reports v1.33.4"]);
    assert_eq!(env.events("Output").await, ["got v1.33.4 $HOME;v1.34.3", "settings: 0", "one"]);
    assert!(!std::path::Path::new(env.read("path").trim()).exists());
}

#[tokio::test]
async fn a_timeout_kills_the_whole_process_group_and_the_stored_output_is_bounded() {
    let (_member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"progressDeadline": "1s"})).await;
    use_script(&env, "seq 100000; sleep 600 & echo $! >pid; wait", json!({"timeout": "3s"}));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &["killed after 3s", "100000"]);
    let state = async || std::fs::read_to_string(format!("/proc/{}/stat", env.read("pid").trim())).unwrap_or_default();
    wait_until(state, |state| state.is_empty() || state.contains(") Z")).await;
    assert_eq!(env.events("Output").await.len(), 40);
}

#[tokio::test]
async fn after_a_daemon_crash_the_program_is_not_launched_again_and_its_exit_code_counts() {
    // `$PPID` is the shim, which runs the program and records its exit code.
    for (timeout, end, expected) in [
        ("10m", "exit 0", "Upgraded"),
        ("10m", "exit 3", "Failed CommandFailed"),
        ("20s", "kill -9 $PPID; while test -e launches -a ! -e free; do sleep 0.2; done", "Failed OutcomeUnknown"),
    ] {
        let (member, _proxy, env) =
            prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({"progressDeadline": "1s"}))
                .await;
        use_script(
            &env,
            &format!(
                r#"exec >own.log 2>&1; echo "$KUBECONFIG" >>launches; while test -e launches -a ! -e go; do sleep 0.2; done; {end}"#
            ),
            json!({"timeout": timeout}),
        );
        let daemon = env.start_daemon(&[]).await;
        wait_until(async || env.read("launches"), |launches| !launches.is_empty()).await;
        daemon.kill().await;
        let daemon = env.start_daemon(&[]).await;
        wait_until(
            async || upgrade(&daemon.status().await, "one"),
            |upgrade| upgrade.to_string().contains("before a restart"),
        )
        .await;
        if timeout == "10m" {
            move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], CommandFixture::TO).await;
            wait_until(
                async || upgrade(&daemon.status().await, "one"),
                |upgrade| upgrade.to_string().contains("still running"),
            )
            .await;
        }
        env.write("go", "");
        daemon.wait_for_upgrade("one", expected).await;
        assert_eq!(env.read("launches").lines().count(), 1);
        assert!(!std::path::Path::new(env.read("launches").trim()).exists());
        if timeout != "10m" {
            env.run_ok("retry cart --cluster one").await;
            daemon.wait_for_upgrade("one", "Upgrading Locked").await;
            env.write("free", "");
            wait_until(async || env.read("launches"), |launches| launches.lines().count() == 2).await;
        }
    }
}

#[tokio::test]
async fn a_leader_on_another_machine_waits_for_the_timeout_and_reports_an_unknown_outcome() {
    let (member, _proxy, mut env) =
        prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({})).await;
    use_script(
        &env,
        r#"basename "$KUBECONFIG" .kubeconfig >>launches; while test -e launches; do sleep 0.2; done"#,
        json!({"timeout": "25s"}),
    );
    let url = Database::create().await.url();
    let first = start_replica(&env, &url, &[]).await;
    wait_until(async || env.read("launches"), |launches| !launches.is_empty()).await;
    first.signal("TERM").await;
    first.exit_code().await;
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], CommandFixture::TO).await;
    // fleetup tells machines apart only by their temporary folders, so a new folder imitates another machine.
    env.variables.push(("TMPDIR", env.path("").display().to_string()));
    for end in ["in", "out", "tag"] {
        env.write(&format!("{}.{end}", env.read("launches").trim()), "left by an earlier launch on that machine");
    }
    let second = start_replica(&env, &url, &[]).await;
    wait_until(async || second.status().await.to_string(), |status| status.contains("on another machine")).await;
    second.wait_for_upgrade("one", "Failed OutcomeUnknown").await;
    assert_eq!(env.read("launches").lines().count(), 1);
}

#[tokio::test]
async fn a_program_that_is_killed_with_its_container_has_an_unknown_outcome_whatever_the_versions_say() {
    let (member, _proxy, env) = prepare::<CommandFixture>(Backend::Simulated, CommandFixture::FROM, json!({})).await;
    // The script kills itself and its shim, so no exit code is recorded.
    let script = "echo run >>launches; while test -e launches -a ! -e go; do sleep 0.2; done; kill -9 $PPID $$";
    use_script(&env, script, json!({}));
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || env.read("launches"), |launches| !launches.is_empty()).await;
    daemon.kill().await;
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], CommandFixture::TO).await;
    env.write("go", "");
    for _ in 0..2 {
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed OutcomeUnknown");
    }
    assert_eq!(env.read("launches").lines().count(), 1);

    use_script(&env, r#"echo "$1" >again"#, json!({}));
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(env.read("again"), &[CommandFixture::FROM, CommandFixture::TO]);
}

#[tokio::test]
async fn a_failed_program_stays_failed_although_the_cluster_reaches_the_version() {
    let (member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, "v1.33.4-eks-49a6c0", json!({"version": "1.34"})).await;
    use_script(&env, r#"echo "$1"; exit 3"#, json!({"verify": "controlPlane"}));
    env.run_once(1).await;
    move_nodes(&member, &[nodes::SERVER], CommandFixture::TO).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed CommandFailed");
    assert_eq!(env.events("Output").await, ["1.33 $HOME;1.34"]);
}

#[tokio::test]
async fn a_provider_build_satisfies_a_minor_version_and_a_missing_program_is_reported() {
    let (member, _proxy, env) =
        prepare::<CommandFixture>(Backend::Simulated, "v1.33.4-eks-49a6c0", json!({"version": "1.33"})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
    env.patch_rollout(json!({"version": "1.34", "driver": {"command": {"upgrade": ["./absent"]}}}));
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["./absent", "cannot be run"]);
    assert_eq!(CommandFixture::running(&member).await.unwrap(), "v1.33.4-eks-49a6c0");
}
