//! The driver `command`.

use fleetup::sim::{kinds, standins::nodes};
use serde_json::{Value, json};

use crate::{
    conformance::{Fixture, kubernetes::Cloud, scenarios::prepare},
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, upgrade},
        member::{Backend, Member},
        postgres::Database,
        replicas::start_replica,
        wait_until,
    },
};

fn use_script(lab: &TestEnv, script: &str, more: Value) {
    lab.patch_rollout(json!({"driver": {"command": {"upgrade": ["sh", "-c", script, "sh", "{{ from }} $HOME;{{ to }}"], "rollback": null}}}));
    lab.patch_rollout(json!({"driver": {"command": more}}));
}

async fn move_nodes(member: &Member, names: &[&str], version: &str) {
    for name in names {
        nodes::set_version(&member.remote(kinds::NODE), name, version).await.unwrap();
    }
}

#[tokio::test]
async fn exit_0_is_not_success_and_the_program_gets_one_cluster_and_no_setting() {
    let (member, _tap, mut lab) =
        prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({"progressDeadline": "1s"})).await;
    lab.variables.push(("FLEETUP_PROBE_INTERVAL", "1s".into()));
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0]], Cloud::TO).await;
    use_script(
        &lab,
        r#"echo "got $1"; echo "settings: $(env | grep -c FLEETUP)"; echo "$KUBECONFIG" >path; kubectl config get-contexts -o name"#,
        json!({}),
    );
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_contains_all(&failed["message"], &["exited with 0", "node agent-2 reports v1.33.4"]);
    assert_eq!(lab.events("Output").await, ["got v1.33.4 $HOME;v1.34.3", "settings: 0", "one"]);
    assert!(!std::path::Path::new(lab.read("path").trim()).exists());
}

#[tokio::test]
async fn a_time_out_ends_the_whole_group_and_the_output_is_bounded() {
    let (_member, _tap, lab) =
        prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({"progressDeadline": "1s"})).await;
    use_script(&lab, "seq 100000; sleep 600 & echo $! >pid; wait", json!({"timeout": "3s"}));
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &["killed after 3s", "100000"]);
    let state = async || std::fs::read_to_string(format!("/proc/{}/stat", lab.read("pid").trim())).unwrap_or_default();
    wait_until(state, |state| state.is_empty() || state.contains(") Z")).await;
    assert_eq!(lab.events("Output").await.len(), 40);
}

#[tokio::test]
async fn after_a_crash_it_is_not_launched_again_and_its_exit_code_still_counts() {
    // The program's parent is its warden.
    for (timeout, end, expected) in [
        ("10m", "exit 0", "Upgraded"),
        ("10m", "exit 3", "Failed CommandFailed"),
        ("20s", "kill -9 $PPID; while test -e launches -a ! -e free; do sleep 0.2; done", "Failed OutcomeUnknown"),
    ] {
        let (member, _tap, lab) =
            prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({"progressDeadline": "1s"})).await;
        use_script(
            &lab,
            &format!(
                r#"exec >own.log 2>&1; echo "$KUBECONFIG" >>launches; while test -e launches -a ! -e go; do sleep 0.2; done; {end}"#
            ),
            json!({"timeout": timeout}),
        );
        let daemon = lab.start_daemon(&[]).await;
        wait_until(async || lab.read("launches"), |launches| !launches.is_empty()).await;
        daemon.kill().await;
        let daemon = lab.start_daemon(&[]).await;
        wait_until(async || upgrade(&daemon.status().await, "one"), |it| it.to_string().contains("before a restart"))
            .await;
        if timeout == "10m" {
            move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], Cloud::TO).await;
            wait_until(async || upgrade(&daemon.status().await, "one"), |it| it.to_string().contains("still running"))
                .await;
        }
        lab.write("go", "");
        daemon.wait_for_upgrade("one", expected).await;
        assert_eq!(lab.read("launches").lines().count(), 1);
        assert!(!std::path::Path::new(lab.read("launches").trim()).exists());
        if timeout != "10m" {
            lab.run_ok("retry cart --cluster one").await;
            daemon.wait_for_upgrade("one", "Upgrading Locked").await;
            lab.write("free", "");
            wait_until(async || lab.read("launches"), |launches| launches.lines().count() == 2).await;
        }
    }
}

#[tokio::test]
async fn a_leader_on_another_machine_waits_for_the_timeout_and_does_not_believe_the_versions() {
    let (member, _tap, mut lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    use_script(
        &lab,
        r#"basename "$KUBECONFIG" .kubeconfig >>launches; while test -e launches; do sleep 0.2; done"#,
        json!({"timeout": "25s"}),
    );
    let url = Database::create().await.url();
    let first = start_replica(&lab, &url, &[]).await;
    wait_until(async || lab.read("launches"), |launches| !launches.is_empty()).await;
    first.signal("TERM").await;
    first.exit_code().await;
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], Cloud::TO).await;
    // A temporary folder of its own is all that tells the machines apart.
    lab.variables.push(("TMPDIR", lab.path("").display().to_string()));
    for end in ["in", "out", "tag"] {
        lab.write(&format!("{}.{end}", lab.read("launches").trim()), "left by an earlier launch on that machine");
    }
    let second = start_replica(&lab, &url, &[]).await;
    wait_until(async || second.status().await.to_string(), |status| status.contains("on another machine")).await;
    second.wait_for_upgrade("one", "Failed OutcomeUnknown").await;
    assert_eq!(lab.read("launches").lines().count(), 1);
}

#[tokio::test]
async fn a_program_that_is_killed_with_its_container_has_an_unknown_outcome_whatever_the_versions_say() {
    let (member, _tap, lab) = prepare::<Cloud>(Backend::Simulated, Cloud::FROM, json!({})).await;
    // Its parent keeps the exit code, and dies with it.
    let script = "echo run >>launches; while test -e launches -a ! -e go; do sleep 0.2; done; kill -9 $PPID $$";
    use_script(&lab, script, json!({}));
    let daemon = lab.start_daemon(&[]).await;
    wait_until(async || lab.read("launches"), |launches| !launches.is_empty()).await;
    daemon.kill().await;
    move_nodes(&member, &[nodes::SERVER, nodes::AGENTS[0], nodes::AGENTS[1]], Cloud::TO).await;
    lab.write("go", "");
    for _ in 0..2 {
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed OutcomeUnknown");
    }
    assert_eq!(lab.read("launches").lines().count(), 1);

    use_script(&lab, r#"echo "$1" >again"#, json!({}));
    lab.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(lab.read("again"), &[Cloud::FROM, Cloud::TO]);
}

#[tokio::test]
async fn a_program_that_failed_is_not_overruled_by_the_version() {
    let (member, _tap, lab) =
        prepare::<Cloud>(Backend::Simulated, "v1.33.4-eks-49a6c0", json!({"version": "1.34"})).await;
    use_script(&lab, r#"echo "$1"; exit 3"#, json!({"verify": "controlPlane"}));
    lab.run_once(1).await;
    move_nodes(&member, &[nodes::SERVER], Cloud::TO).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed CommandFailed");
    assert_eq!(lab.events("Output").await, ["1.33 $HOME;1.34"]);
}

#[tokio::test]
async fn a_minor_is_met_by_a_providers_build_and_a_missing_program_is_named() {
    let (member, _tap, lab) =
        prepare::<Cloud>(Backend::Simulated, "v1.33.4-eks-49a6c0", json!({"version": "1.33"})).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "UpToDate");
    lab.patch_rollout(json!({"version": "1.34", "driver": {"command": {"upgrade": ["./absent"]}}}));
    assert_contains_all(&upgrade(&lab.run_once(1).await, "one")["message"], &["./absent", "cannot be run"]);
    assert_eq!(Cloud::running(&member).await.unwrap(), "v1.33.4-eks-49a6c0");
}
