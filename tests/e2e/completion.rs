//! A run that has proven nothing is not complete, and opens nothing.

use serde_json::{Value, json};

use super::fleet::members;
use crate::support::{
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
};

#[tokio::test]
async fn a_run_in_which_all_were_ahead_or_unmatched_is_incomplete_and_opens_no_after() {
    let command = json!({"statefulSet": null, "command": {"upgrade": ["touch", "ran"], "verify": "controlPlane"}});
    let unmatched = json!({"statefulSet": {"name": null, "selector": "app=none"}});
    for (driver, expected) in [(command, "Incomplete NoCanary"), (unmatched, "Incomplete NoMatch")] {
        let [one] = members(["one"]).await;
        let lab = TestEnv::new(&[&one], Value::Null);
        let first = rollout("1.17.1", json!({"name": "before", "driver": driver}));
        lab.write_fleet(&[first, rollout("1.1.0", json!({"after": ["before"]}))]);
        let status = lab.run_once(1).await;
        assert_eq!(phase_and_reason(&status["rollouts"][0]), expected);
        assert_eq!(phase_and_reason(&status["rollouts"][1]["upgrades"][0]), "Pending WaitingForRollout");
        assert!(!lab.path("ran").exists());
        one.assert_untouched().await;

        lab.run_ok("approve before --wave all --without-canary").await;
        assert_eq!(phase_and_reason(&lab.run_once(1).await["rollouts"][1]), "Completed");
    }
}

#[tokio::test]
async fn approving_a_canary_wave_twice_does_not_waive_its_canary() {
    let ahead = Member::running(Backend::RealB, "canary", "2.0.0").await;
    let [prod] = members(["prod"]).await;
    let waves = json!([{"name": "canary", "selector": "env=canary", "approval": true}, {"name": "prod"}]);
    let lab = TestEnv::new(&[&ahead, &prod], rollout("1.1.0", json!({"waves": waves})));
    lab.run_once(3).await;
    lab.run_ok("approve cart --wave canary").await;
    lab.run_once(3).await;
    let again = lab.run(&["approve", "cart", "--wave", "canary"]).await;
    assert!(again.code == 1 && again.stderr.contains("--without-canary"), "{}", again.stderr);
    assert_eq!(phase_and_reason(&lab.run_once(3).await["rollouts"][0]), "Progressing NoCanary");
    prod.assert_only_read().await;
    lab.run_ok("approve cart --wave canary --without-canary").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "prod")), "Upgraded");
}
