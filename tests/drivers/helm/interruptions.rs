//! A killed daemon, a killed Helm, and someone else's Helm.

use std::time::Duration;

use serde_json::{Value, json};

use super::{Shop, assert_no_password};
use crate::support::{
    assert_contains_all,
    helm::{self, Charts, HELM_3, HELM_4, HelmCli, POST_UPGRADE_HOOK},
    member::{Backend, Member},
    programs::free_port,
    test_env::{TestEnv, rollout},
    wait_until,
};

#[tokio::test]
async fn twenty_kills_of_the_daemon_leave_each_release_deployed_once() {
    let charts = Charts::new(&["1.0.0", "1.1.0"]);
    let mut members = Vec::new();
    for (index, program) in [HELM_3, HELM_4].repeat(3).into_iter().enumerate() {
        let member = Member::empty(Backend::RealB, &format!("{program}-{index}")).await;
        HelmCli::new(program, &member).install(&charts.path("1.0.0"), "").await;
        members.push(member);
    }
    let driver = helm::driver(&charts.path("{{ to }}"), json!({"program": "{{ cluster.labels.env }}"}));
    let env = TestEnv::new(&members.iter().collect::<Vec<_>>(), rollout("1.1.0", json!({"driver": driver})));
    let steps = async || env.read("daemon.log").lines().filter(|line| line.contains("release/")).count();
    for _ in 0..20 {
        // Each daemon is killed a random moment after it has taken a step, so the kills fall within the upgrades.
        let steps_before = steps().await;
        let daemon = env.start_daemon(&[]).await;
        let is_done = async || daemon.status().await["rollouts"][0]["phase"] == "Completed";
        wait_until(async || steps().await > steps_before || is_done().await, |has_moved| *has_moved).await;
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..150))).await;
        daemon.kill().await;
    }
    env.run_once(0).await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"; 6]);
    for member in &members {
        assert_eq!(HelmCli::new(HELM_4, member).history().await, ["superseded cart-1.0.0", "deployed cart-1.1.0"]);
    }
}

/// Starts the upgrade, and kills Helm while it waits for the chart's hook. The daemon runs until `expected`.
async fn kill_helm(program: &'static str, extra: Value, expected: &str) -> Shop {
    let shop = Shop::new(program, "", extra).await;
    shop.charts.write("1.1.0", &[POST_UPGRADE_HOOK]);
    shop.member.hang_pods_on("hook");
    let daemon = shop.env.start_daemon(&[]).await;
    wait_until(async || shop.member.get("apis/batch/v1/jobs").await, |jobs| jobs["items"] != json!([])).await;
    let log = shop.env.read("helm.log");
    let pid = log.lines().find(|line| line.contains("--labels")).unwrap().split(' ').next().unwrap();
    assert!(std::process::Command::new("sh").args(["-c", &format!("kill -9 {pid}")]).status().unwrap().success());
    daemon.wait_for_upgrade("one", expected).await;
    daemon.kill().await;
    shop.member.unhang_pods();
    shop
}

#[tokio::test]
async fn retry_clears_the_revision_that_a_killed_helm_has_left_pending() {
    for program in [HELM_3, HELM_4] {
        let shop = kill_helm(program, json!({}), "Failed OutcomeUnknown").await;
        assert_contains_all(shop.run_once(1).await, &["revision 2", "pending-upgrade", "`fleetup retry`"]);
        shop.env.run_ok("retry cart --cluster one").await;
        assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
        assert_eq!(shop.helm().history().await[2..], ["superseded cart-1.0.0", "deployed cart-1.1.0"]);
        assert_no_password(&shop.env).await;
    }
}

#[tokio::test]
async fn a_rollback_clears_the_revision_that_a_killed_helm_has_left_pending() {
    let manual = kill_helm(HELM_3, json!({}), "Failed OutcomeUnknown").await;
    manual.env.run_ok("rollback cart --cluster one").await;
    assert_contains_all(manual.run_once(1).await, &["RolledBack"]);
    let automatic = kill_helm(HELM_4, json!({"rollback": "auto"}), "RolledBack OutcomeUnknown").await;
    for shop in [manual, automatic] {
        assert_eq!(shop.helm().history().await[2..], ["deployed cart-1.0.0"]);
        wait_until(async || shop.member.versions().await, |versions| *versions == ["1.0.0"; 3]).await;
    }
}

#[tokio::test]
async fn someone_elses_pending_revision_holds_the_start_until_it_has_ended() {
    let shop = Shop::new(HELM_3, "", json!({})).await;
    shop.charts.write("1.0.1", &[POST_UPGRADE_HOOK]);
    shop.member.hang_pods_on("hook");
    let chart = shop.charts.path("1.0.1");
    let their_upgrade = async { shop.helm().run(&["upgrade", "cart", &chart]).await };
    let our_upgrade = async {
        wait_until(async || helm::has_pending_revision(&shop.member).await, |is_pending| *is_pending).await;
        let daemon = shop.env.start_daemon(&[]).await;
        let held = daemon.wait_for_upgrade("one", "Pending Locked").await;
        assert_contains_all(&held["message"], &["revision 2", "fleetup did not make it", "helm rollback cart 1"]);
        shop.member.assert_only_read().await;
        shop.member.unhang_pods();
        daemon.wait_for_upgrade("one", "Upgraded").await;
    };
    tokio::join!(their_upgrade, our_upgrade);
    assert_eq!(shop.env.attempts().await, ["1.0.1 1.1.0 succeeded"]);
}

#[tokio::test]
async fn helm_runs_again_after_an_outage_that_stopped_it_before_any_change() {
    let shop = Shop::new(HELM_4, "", json!({})).await;
    let fail_once = r#"case "$*" in *--labels*) mkdir $folder/once && exec $real "$@" --kube-apiserver https://127.0.0.1:PORT;; esac"#;
    helm::write_wrapper(&shop.env, HELM_4, &fail_once.replace("PORT", &free_port().to_string()));
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
    assert_eq!(shop.env.read("helm.log").matches("--labels").count(), 2);
}
