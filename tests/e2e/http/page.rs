//! The web page, in a real browser.

use fantoccini::key::Key;
use serde_json::json;

use crate::support::{
    assert_contains_all,
    browser::Browser,
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

const MARKUP: &str = "<img src=x onerror=alert(1)>";

#[tokio::test]
async fn the_page_shows_pauses_and_approves_a_rollout_and_refuses_a_wrong_token() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    canary.hang_pods_on("1.1.0");
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "prod", "approval": true}]);
    let env = TestEnv::new(&[&canary, &prod], rollout("1.1.0", json!({"waves": waves})));
    let daemon = env.start_daemon(&[]).await;
    let browser = Browser::open(&format!("http://{}/", daemon.address)).await;
    browser.wait_for_text("upgrade[data-cluster=canary][data-phase=Upgrading]", "canary").await;
    canary.unhang_pods();
    browser.wait_for_text("upgrade[data-cluster=canary][data-phase=Upgraded]", "1.0.0 → 1.1.0").await;

    browser.click("approve[data-wave=prod]").await;
    browser.fill("token", "a-guess").await;
    browser.click("confirm").await;
    browser.wait_for_text("error", "token").await;
    browser.click("cancel").await;
    daemon.wait_for_upgrade("prod", "Pending WaitingForApproval").await;

    browser.click("pause").await;
    browser.fill("token", env.read(".fleetup/token").trim()).await;
    browser.fill("reason", MARKUP).await;
    browser.click("confirm").await;
    browser.wait_for_text("resume", "Resume").await;
    assert_contains_all(&daemon.status().await["rollouts"][0], &["Paused", MARKUP]);
    browser.click("upgrade[data-cluster=prod]").await;
    browser.wait_for_text("detail", MARKUP).await;
    assert_eq!(browser.eval("document.querySelector('img[src=x]')").await, json!(null));
    browser.press_keys(&Key::Escape).await;
    browser.wait_for_count("detail", 0).await;
    prod.assert_untouched().await;

    for verb in ["resume", "approve[data-wave=prod]"] {
        browser.click(verb).await;
        browser.click("confirm").await;
        browser.wait_for_count("confirm", 0).await;
    }
    browser.wait_for_text("upgrade[data-cluster=prod][data-phase=Upgraded]", "prod").await;
    assert_eq!(prod.versions().await, ["1.1.0"; 3]);

    browser.click("tab-timeline").await;
    browser.wait_for_count("bar[role=img]:not(.forecast)", 2).await;
    browser.click("tab-fleet").await;
    browser.wait_for_count("upgrade", 2).await;
    browser.press_keys("/").await;
    browser.press_keys("env=canary").await;
    browser.wait_for_count("upgrade", 1).await;
}

#[tokio::test]
async fn the_page_lists_a_stuck_cluster_under_attention_and_a_viewer_cannot_steer() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let proxy = member.start_proxy().await;
    proxy.set_disconnected(true);
    let mut env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.variables.push(("LOOK", "may-look-at-the-fleet".into()));
    env.write("settings.toml", "tokens = [{name = 'wall', role = 'viewer', env = 'LOOK'}]");
    let daemon = env.start_daemon(&["--settings", "settings.toml"]).await;
    // Reading needs a token under any host name except a local name.
    let browser = Browser::open(&format!("http://{}/", daemon.address.replace("127.0.0.1", "fleetup.test"))).await;

    browser.fill("login-token", "a-guess").await;
    browser.click("login").await;
    browser.wait_for_text("login-error", "token").await;
    browser.wait_for_count("upgrade", 0).await;
    browser.fill("login-token", "may-look-at-the-fleet").await;
    browser.click("login").await;
    browser.wait_for_text("attention", "Unreachable").await;

    browser.click("pause").await;
    browser.fill("token", "may-look-at-the-fleet").await;
    browser.click("confirm").await;
    browser.wait_for_text("error", "operator").await;
    assert_ne!(daemon.status().await["rollouts"][0]["phase"], "Paused");
}

async fn confirm(browser: &Browser) {
    browser.click("confirm").await;
    browser.wait_for_count("confirm", 0).await;
}

#[tokio::test]
async fn the_page_counts_no_unhealthy_cluster_as_done_and_shows_a_frozen_rollback_as_waiting() {
    let unhealthy = Member::running(Backend::Simulated, "sick", "1.0.0").await;
    let healthy = Member::running(Backend::Simulated, "well", "1.0.0").await;
    let env = TestEnv::new(&[&unhealthy, &healthy], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_run("Completed").await;
    let browser = Browser::open(&format!("http://{}/", daemon.address)).await;
    browser.wait_for_text("done", "2 of 2 done").await;

    unhealthy.break_pod("cart-1").await;
    browser
        .wait_for_text("upgrade[data-cluster=sick][data-phase=Upgraded][data-category=unhealthy]", "Unhealthy")
        .await;
    browser.wait_for_text("done", "1 of 2 done").await;
    for part in ["1 cluster needs attention", "UpgradedUnhealthy", "CrashLoopBackOff"] {
        browser.wait_for_text("attention", part).await;
    }
    browser.click("upgrade[data-cluster=sick]").await;
    browser.wait_for_text("detail", "Unhealthy since").await;
    browser.click("skip").await;
    browser.fill("token", env.read(".fleetup/token").trim()).await;
    confirm(&browser).await;
    browser.wait_for_text("upgrade[data-cluster=sick][data-category=unhealthy]", "excused").await;
    browser.click("close-detail").await;

    env.freeze();
    let calendar = "/api/v1/calendar?from=2030-01-01T00:00:00Z&to=2030-01-02T00:00:00Z";
    wait_until(async || daemon.text(calendar).await, |calendar| calendar.contains("\"now\"")).await;
    browser.click("upgrade[data-cluster=well]").await;
    browser.click("rollback").await;
    browser.fill("to", "1.0.0").await;
    confirm(&browser).await;
    browser.wait_for_text("upgrade[data-cluster=well][data-category=unreverted]", "frozen").await;
    browser.wait_for_text("attention", "Waiting to roll back").await;
    browser.wait_for_text("done", "0 of 2 done").await;
    assert_eq!(healthy.versions().await, ["1.1.0"; 3]);

    browser.wait_for_text("rollback", "Roll back now").await;
    browser.click("rollback").await;
    confirm(&browser).await;
    browser.wait_for_text("upgrade[data-cluster=well][data-category=back]", "Rolled back").await;
    assert_eq!(healthy.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_halt_a_missing_canary_and_a_bad_version_are_each_lifted_by_their_own_button() {
    let canary = Member::running(Backend::Simulated, "canary", "1.0.0").await;
    let prod = Member::running(Backend::Simulated, "prod", "1.0.0").await;
    canary.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let waves = json!([{"name": "canary", "selector": "env=canary"}, {"name": "prod"}]);
    let env = TestEnv::new(&[&canary, &prod], rollout("1.1.0", json!({"waves": waves, "rollback": "auto"})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    env.patch_rollout(json!({"version": "1.0.0"}));
    daemon.wait_for_run("Completed").await;
    env.patch_rollout(json!({"version": "1.1.0"}));
    daemon.wait_for_run("Halted FailedBefore").await;

    let browser = Browser::open(&format!("http://{}/", daemon.address)).await;
    browser.click("retry-version").await;
    browser.fill("token", env.read(".fleetup/token").trim()).await;
    confirm(&browser).await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    browser.click("accept-failures").await;
    confirm(&browser).await;
    browser.wait_for_text("approve[data-wave=canary]", "Approve without canary").await;
    assert_eq!(prod.versions().await, ["1.0.0"; 3]);
    browser.click("approve[data-wave=canary]").await;
    confirm(&browser).await;
    browser.wait_for_text("upgrade[data-cluster=prod][data-category=done]", "1.0.0 → 1.1.0").await;
}

#[tokio::test]
async fn the_page_reads_a_large_fleet_in_pages_and_polls_the_summary() {
    let last = Member::running(Backend::Simulated, "last", "1.0.0").await;
    let env = TestEnv::new(&[&last], rollout("1.1.0", json!({"selector": "name=last", "paused": true})));
    env.edit_fleet(|fleet| {
        let others = (0..1000).map(|number| json!({"name": format!("idle-{number}"), "kubeconfig": "last.kubeconfig"}));
        fleet["clusters"].as_array_mut().unwrap().extend(others);
    });
    let daemon = env.start_daemon(&[]).await;
    let browser = Browser::open(&format!("http://{}/", daemon.address)).await;
    browser.wait_for_text("attention", "1,001 clusters").await;
    env.patch_rollout(json!({"paused": false}));
    browser.wait_for_count("upgrade[data-cluster=last][data-phase=Upgraded]", 1).await;

    let urls = "performance.getEntriesByType('resource').map((entry) => entry.name).join(' ') + ' '";
    let requested =
        wait_until(async || browser.eval(urls).await.to_string(), |urls| urls.contains("/api/v1/summary ")).await;
    assert!(!requested.contains("/api/v1/status "), "{requested}");
}
