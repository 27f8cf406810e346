//! What a person or a failure has stopped stays stopped under another name.

use serde_json::json;

use crate::support::{
    assert_mentions,
    lab::{Lab, rollout, standing, upgrade},
    member::{Backend, Member},
};

async fn waiting() -> (Member, Lab) {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({"paused": true})));
    lab.once(3).await;
    (member, lab)
}

#[tokio::test]
async fn a_pause_and_an_abort_follow_a_renamed_rollout() {
    for (command, code, expected) in [("pause cart", 3, "Paused Paused"), ("abort cart", 1, "Aborted Aborted")] {
        let (member, lab) = waiting().await;
        lab.steer(command).await;
        for name in ["basket", "trolley"] {
            lab.amend(json!({"name": name, "paused": false}));
            assert_eq!(standing(&lab.once(code).await["rollouts"][0]), expected);
        }
        member.assert_untouched().await;
        if code == 3 {
            lab.steer("resume trolley").await;
            lab.once(0).await;
        }
    }
}

#[tokio::test]
async fn a_skip_follows_a_renamed_cluster_and_a_renamed_rollout() {
    let (member, mut lab) = waiting().await;
    lab.steer("skip cart --cluster one --reason migrating").await;
    lab.amend(json!({"name": "basket", "paused": false}));
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "Skipped Skipped");
    lab.remove("one");
    lab.add("uno", &member);
    lab.ask_for(&[rollout("1.1.0", json!({"name": "basket"}))]);
    assert_mentions(&upgrade(&lab.once(1).await, "uno")["message"], &["migrating", "as cluster one"]);
    member.assert_untouched().await;
    lab.steer("retry basket --cluster uno").await;
    lab.once(0).await;
}

#[tokio::test]
async fn a_bad_version_follows_a_renamed_rollout() {
    let (one, two) = (
        Member::running(Backend::Simulated, "one", "1.0.0").await,
        Member::running(Backend::Simulated, "two", "1.0.0").await,
    );
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let lab = Lab::new(&[&one, &two], rollout("1.1.0", json!({"rollback": "auto"})));
    lab.once(1).await;
    lab.amend(json!({"name": "basket", "selector": "env=two"}));
    assert_eq!(standing(&lab.once(1).await["rollouts"][0]), "Halted FailedBefore");
    two.assert_untouched().await;
}

#[tokio::test]
async fn a_paused_attempt_moves_no_further_pod_under_a_new_name_until_that_is_resumed() {
    let member = Member::running(Backend::A, "one", "1.0.0").await;
    member.hang("1.1.0");
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = lab.start(&[]).await;
    member.has_a_pod_on("1.1.0").await;
    lab.steer("pause cart").await;
    member.release();
    daemon.sees("one", "Upgrading Paused").await;
    lab.amend(json!({"name": "basket"}));
    daemon.sees("one", "Pending Paused").await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    lab.steer("resume basket").await;
    daemon.sees("one", "Upgraded").await;
}
