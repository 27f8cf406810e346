//! What a person or a failure has stopped stays stopped under another name.

use serde_json::json;

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
};

async fn waiting() -> (Member, TestEnv) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"paused": true})));
    lab.run_once(3).await;
    (member, lab)
}

#[tokio::test]
async fn a_pause_and_an_abort_follow_a_renamed_rollout() {
    for (command, code, expected) in [("pause cart", 3, "Paused Paused"), ("abort cart", 1, "Aborted Aborted")] {
        let (member, lab) = waiting().await;
        lab.run_ok(command).await;
        for name in ["basket", "trolley"] {
            lab.patch_rollout(json!({"name": name, "paused": false}));
            assert_eq!(phase_and_reason(&lab.run_once(code).await["rollouts"][0]), expected);
        }
        member.assert_untouched().await;
        if code == 3 {
            lab.run_ok("resume trolley").await;
            lab.run_once(0).await;
        }
    }
}

#[tokio::test]
async fn a_skip_follows_a_renamed_cluster_and_a_renamed_rollout() {
    let (member, mut lab) = waiting().await;
    lab.run_ok("skip cart --cluster one --reason migrating").await;
    lab.patch_rollout(json!({"name": "basket", "paused": false}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Skipped Skipped");
    lab.remove_cluster("one");
    lab.add_cluster("uno", &member);
    lab.write_fleet(&[rollout("1.1.0", json!({"name": "basket"}))]);
    assert_contains_all(&upgrade(&lab.run_once(1).await, "uno")["message"], &["migrating", "as cluster one"]);
    member.assert_untouched().await;
    lab.run_ok("retry basket --cluster uno").await;
    lab.run_once(0).await;
}

#[tokio::test]
async fn a_bad_version_follows_a_renamed_rollout() {
    let (one, two) = (
        Member::running(Backend::Simulated, "one", "1.0.0").await,
        Member::running(Backend::Simulated, "two", "1.0.0").await,
    );
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let lab = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({"rollback": "auto"})));
    lab.run_once(1).await;
    lab.patch_rollout(json!({"name": "basket", "selector": "env=two"}));
    assert_eq!(phase_and_reason(&lab.run_once(1).await["rollouts"][0]), "Halted FailedBefore");
    two.assert_untouched().await;
}

#[tokio::test]
async fn a_paused_attempt_moves_no_further_pod_under_a_new_name_until_that_is_resumed() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    lab.run_ok("pause cart").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgrading Paused").await;
    lab.patch_rollout(json!({"name": "basket"}));
    daemon.wait_for_upgrade("one", "Pending Paused").await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    lab.run_ok("resume basket").await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}
