//! An upgrade that is half done moves no further pod once it should not, and its clocks outlive the daemon.

use std::time::Duration;

use serde_json::json;

use super::fleet::members;
use crate::support::{
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_rollback_an_abort_or_another_version_stops_an_upgrade_before_its_next_pod() {
    for way in ["rollback cart --all-clusters", "rollback cart --cluster one", "abort cart", "version"] {
        let [one] = members(["one"]).await;
        let (lab, log) = (TestEnv::new(&[&one], rollout("1.1.0", json!({}))), one.log_pods().await);
        one.hang_pods_on("1.1.0");
        let daemon = lab.start_daemon(&[]).await;
        one.wait_for_pod_on("1.1.0").await;
        if way == "version" {
            lab.patch_rollout(json!({"version": "1.2.0"}));
            wait_until(async || daemon.status().await["rollouts"][0]["run"].take(), |run| *run == 2).await;
        } else {
            lab.run_ok(way).await;
        }
        one.unhang_pods();
        let (end, versions) = match way {
            "abort cart" => ("Cancelled Aborted", ["1.0.0", "1.0.0", "1.1.0"]),
            "version" => ("Upgraded", ["1.2.0"; 3]),
            _ => ("RolledBack Recalled", ["1.0.0"; 3]),
        };
        daemon.wait_for_upgrade("one", end).await;
        assert_eq!(one.versions().await, versions, "{way}");
        let taken_down = log.history().await.taken_down;
        assert!(
            !taken_down.iter().any(|pod| ["cart-1@1.1.0", "cart-0@1.1.0"].contains(&pod.as_str())),
            "{way}: {taken_down:?}"
        );
    }
}

#[tokio::test]
async fn a_daemon_that_returns_in_a_freeze_evicts_nothing_until_it_is_over() {
    let [one] = members(["one"]).await;
    let lab = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
    one.hang_pods_on("1.1.0");
    let daemon = lab.start_daemon(&[]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    lab.freeze();
    one.unhang_pods();
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading Frozen").await;
    assert_eq!(one.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    lab.edit_fleet(|fleet| fleet["freezes"] = json!([]));
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn a_daemon_that_returns_outside_the_window_goes_on_only_if_it_was_not_away_for_long() {
    for (away, expected) in [("+1m", "Upgraded"), ("+10m", "Upgrading OutsideWindow")] {
        let [one] = members(["one"]).await;
        let lab = TestEnv::new(&[&one], rollout("1.1.0", json!({})));
        one.hang_pods_on("1.1.0");
        let daemon = lab.start_daemon(&[]).await;
        one.wait_for_pod_on("1.1.0").await;
        daemon.kill().await;
        let hour = |ahead: i8| format!("{:02}:00", (jiff::Zoned::now().in_tz("UTC").unwrap().hour() + ahead) % 24);
        lab.edit_fleet(|fleet| {
            fleet["windows"] = json!([{"name": "later", "from": hour(6), "to": hour(7), "timezone": "UTC"}])
        });
        one.unhang_pods();
        lab.write("clock", away);
        let daemon = lab.spawn_daemon(lab.set_clock_by_file(&mut lab.command(&["run"])));
        daemon.wait_for_upgrade("one", expected).await;
    }
}

#[tokio::test]
async fn a_crashing_pod_gets_its_verdict_although_no_daemon_lives_for_as_long_as_faulty_for() {
    let [one] = members(["one"]).await;
    one.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let lab = TestEnv::new(&[&one], rollout("1.1.0", json!({"faultyFor": "10s"})));
    let one_life = async || {
        let daemon = lab.start_daemon(&[]).await;
        // Its life is cut short whether or not the verdict has come.
        tokio::time::timeout(Duration::from_secs(6), daemon.wait_for_upgrade("one", "Failed")).await.ok();
        daemon.kill().await;
        phase_and_reason(&upgrade(&lab.run_json(&["status"], 0).await, "one"))
    };
    wait_until(one_life, |standing| standing == "Failed PodFaulty").await;
}
