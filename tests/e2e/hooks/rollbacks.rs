//! Which hooks run for each kind of rollback. None of them blocks one.

use serde_json::json;

use super::{calls, env_with_hooks, member, remove, wait_for_call};
use crate::support::{
    assert_contains_all,
    test_env::{phase_and_reason, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_failed_after_hook_rolls_back_before_finally_runs() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"rollback": "auto"}));
    env.write("fail-smoke", "");
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack HookFailed");
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|rolled_back"]);
}

#[tokio::test]
async fn a_target_that_breaks_under_a_hanging_after_hook_is_rolled_back_at_once() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"rollback": "auto"}));
    env.write("hold-smoke", "");
    let daemon = env.start_daemon(&[]).await;
    wait_for_call(&env, "smoke").await;
    member.inject(|faults| faults.crashing_after_ms.extend([("1.1.0".into(), 0)]));
    wait_until(async || member.versions().await, |versions| *versions == ["1.0.0"; 3]).await;
    assert_eq!(calls(&env), ["ticket", "smoke"]);
    remove(&env, "hold-smoke");
    daemon.wait_for_upgrade("one", "RolledBack PodFaulty").await;
    assert_eq!(calls(&env)[2..], ["close|ticket-out|rolled_back"]);
}

#[tokio::test]
async fn success_is_observed_again_after_the_after_hooks() {
    let member = member().await;
    let env = env_with_hooks(&member, json!({"stableFor": "5s"}));
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || upgrade(&daemon.status().await, "one"), |upgrade| upgrade["hooks"][1]["state"] == "succeeded")
        .await;
    member.break_pod("cart-0").await;
    daemon.wait_for_upgrade("one", "Failed PodFaulty").await;
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|failed"]);
}

#[tokio::test]
async fn the_automatic_rollback_after_a_soak_failure_repeats_no_hook() {
    let member = member().await;
    let waves = json!([{"name": "canary", "selector": "env=one", "soak": "1h"}, {"name": "prod", "allowEmpty": true}]);
    let env = env_with_hooks(&member, json!({"rollback": "auto", "failAfter": "1s", "waves": waves}));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    remove(&env, "hook");
    member.inject(|faults| faults.crashing_after_ms.extend([("1.1.0".into(), 0)]));
    let rolled_back = daemon.wait_for_upgrade("one", "RolledBack SoakFailed").await;
    assert_eq!(rolled_back["warnings"], json!([]));
    assert_eq!(calls(&env), ["ticket", "smoke", "close|ticket-out|succeeded"]);
}

#[tokio::test]
async fn a_healthy_target_goes_back_with_its_hooks_even_if_they_fail() {
    for is_revert in [false, true] {
        let member = member().await;
        let env = env_with_hooks(&member, json!({}));
        env.run_once(0).await;
        env.write("fail-ticket", "");
        env.write("fail-smoke", "");
        if is_revert {
            env.patch_rollout(json!({"version": "1.0.0"}));
        } else {
            env.run_ok("rollback cart --cluster one").await;
        }
        let ended = upgrade(&env.run_once((!is_revert).into()).await, "one");
        assert_eq!(member.versions().await, ["1.0.0"; 3]);
        assert_contains_all(&ended["warnings"], &["hook ticket failed", "hook smoke failed"]);
        assert_eq!(calls(&env)[3..], ["ticket", "smoke", "close|ticket-out|rolled_back"]);
    }
}

#[tokio::test]
async fn a_broken_target_goes_back_without_waiting_for_any_hook() {
    for is_revert in [false, true] {
        let member = member().await;
        member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
        let env = env_with_hooks(&member, json!({}));
        env.run_once(1).await;
        env.patch_rollout(json!({"hooks": {"before": [{"name": "ticket", "run": ["./absent"]}]}}));
        if is_revert {
            env.patch_rollout(json!({"version": "1.0.0"}));
        } else {
            env.run_ok("rollback cart --cluster one").await;
        }
        env.run_once((!is_revert).into()).await;
        assert_eq!(member.versions().await, ["1.0.0"; 3]);
        assert_eq!(calls(&env), ["ticket", "close|ticket-out|failed", "close||rolled_back"]);
    }
}

#[tokio::test]
async fn an_upgrade_that_someone_else_began_skips_only_the_before_hooks() {
    let member = member().await;
    member.hang_pods_on("1.1.0");
    member.set_image("someone", "shop/cart:1.1.0").await;
    member.wait_for_pod_on("1.1.0").await;
    let env = env_with_hooks(&member, json!({}));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(calls(&env), ["smoke", "close||succeeded"]);
}
