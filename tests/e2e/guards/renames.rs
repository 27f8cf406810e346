//! A pause, an abort, a skip or a failure still applies after a rollout or a cluster is renamed.

use serde_json::json;

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

async fn paused_rollout() -> (Member, TestEnv) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"paused": true})));
    env.run_once(3).await;
    (member, env)
}

#[tokio::test]
async fn a_pause_and_an_abort_follow_a_renamed_rollout() {
    for (command, code, expected) in [("pause cart", 3, "Paused Paused"), ("abort cart", 1, "Aborted Aborted")] {
        let (member, env) = paused_rollout().await;
        env.run_ok(command).await;
        for name in ["basket", "trolley"] {
            env.patch_rollout(json!({"name": name, "paused": false}));
            assert_eq!(phase_and_reason(&env.run_once(code).await["rollouts"][0]), expected);
        }
        member.assert_untouched().await;
        if code == 3 {
            env.run_ok("resume trolley").await;
            env.run_once(0).await;
        }
    }
}

#[tokio::test]
async fn a_skip_follows_a_renamed_cluster_and_a_renamed_rollout() {
    let (member, mut env) = paused_rollout().await;
    env.run_ok("skip cart --cluster one --reason migrating").await;
    env.patch_rollout(json!({"name": "basket", "paused": false}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Skipped Skipped");
    env.remove_cluster("one");
    env.add_cluster("uno", &member);
    env.write_fleet(&[rollout("1.1.0", json!({"name": "basket"}))]);
    assert_contains_all(&upgrade(&env.run_once(1).await, "uno")["message"], &["migrating", "as cluster one"]);
    member.assert_untouched().await;
    env.run_ok("retry basket --cluster uno").await;
    env.run_once(0).await;
}

#[tokio::test]
async fn a_failed_version_is_remembered_after_the_rollout_is_renamed() {
    let one = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let two = Member::running(Backend::Simulated, "two", "1.0.0").await;
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let env = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({"rollback": "auto"})));
    env.run_once(1).await;
    env.patch_rollout(json!({"name": "basket", "selector": "env=two"}));
    assert_eq!(phase_and_reason(&env.run_once(1).await["rollouts"][0]), "Halted FailedBefore");
    two.assert_untouched().await;
}

#[tokio::test]
async fn a_paused_attempt_moves_no_further_pod_until_the_renamed_rollout_is_resumed() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    env.run_ok("pause cart").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    env.patch_rollout(json!({"name": "basket"}));
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    env.run_ok("resume basket").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
