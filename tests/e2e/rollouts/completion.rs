//! A run that has upgraded no target is not complete, and does not release the rollouts that come after it.

use serde_json::{Value, json};

use crate::e2e::fixtures::members;
use crate::support::{
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn a_run_whose_targets_are_all_ahead_or_unmatched_is_incomplete_and_blocks_later_rollouts() {
    let command = json!({"statefulSet": null, "command": {"upgrade": ["touch", "ran"], "verify": "controlPlane"}});
    let unmatched = json!({"statefulSet": {"name": null, "selector": "app=none"}});
    for (driver, expected) in [(command, "Incomplete NoCanary"), (unmatched, "Incomplete NoMatch")] {
        let [one] = members(["one"]).await;
        let env = TestEnv::new(&[&one], Value::Null);
        let first = rollout("1.17.1", json!({"name": "before", "driver": driver}));
        env.write_fleet(&[first, rollout("1.1.0", json!({"after": ["before"]}))]);
        let status = env.run_once(1).await;
        assert_eq!(phase_and_reason(&status["rollouts"][0]), expected);
        assert_eq!(phase_and_reason(&status["rollouts"][1]["upgrades"][0]), "Pending WaitingForRollout");
        assert!(!env.path("ran").exists());
        one.assert_untouched().await;

        env.run_ok("approve before --wave all --without-canary").await;
        assert_eq!(phase_and_reason(&env.run_once(1).await["rollouts"][1]), "Completed");
    }
}

#[tokio::test]
async fn approving_a_canary_wave_twice_does_not_waive_its_canary() {
    let ahead = Member::running(Backend::RealB, "canary", "2.0.0").await;
    let [prod] = members(["prod"]).await;
    let waves = json!([{"name": "canary", "selector": "env=canary", "approval": true}, {"name": "prod"}]);
    let env = TestEnv::new(&[&ahead, &prod], rollout("1.1.0", json!({"waves": waves})));
    env.run_once(3).await;
    env.run_ok("approve cart --wave canary").await;
    env.run_once(3).await;
    let again = env.run(&["approve", "cart", "--wave", "canary"]).await;
    assert!(again.code == 1 && again.stderr.contains("--without-canary"), "{}", again.stderr);
    assert_eq!(phase_and_reason(&env.run_once(3).await["rollouts"][0]), "Progressing NoCanary");
    prod.assert_only_read().await;
    env.run_ok("approve cart --wave canary --without-canary").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "prod")), "Upgraded");
}
