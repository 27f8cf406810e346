//! `via`, which works alike for every driver.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    openshift,
    support::{
        assert_contains_all,
        lab::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
    },
};

fn waves(soak: &str) -> Value {
    json!([{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}])
}

async fn attempts(lab: &TestEnv) -> Vec<Value> {
    lab.run_json(&["history"], 0).await["attempts"].as_array().unwrap().clone()
}

#[tokio::test]
async fn each_cluster_takes_the_stops_it_needs_and_a_wave_soaks_at_each() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let (behind, ahead) = (
        Member::running(Backend::RealB, "prod-1", "1.0.0").await,
        Member::running(Backend::RealB, "prod-2", "1.1.7").await,
    );
    let lab = TestEnv::new(
        &[&canary, &ahead, &behind],
        rollout("2.0.0", json!({"via": ["1.1.0", "1.2.0"], "waves": waves("1s")})),
    );
    let plan = lab.run_json(&["plan", "--assume-duration", "1h"], 0).await;
    assert_eq!(upgrade(&plan, "prod-2")["path"], json!(["1.2.0", "2.0.0"]));
    let takes = |it: Value| parse_time(&it["expectedEnd"]).duration_since(parse_time(&it["expectedStart"])).as_hours();
    assert_eq!(takes(upgrade(&plan, "canary")), 3);
    let done = upgrade(&lab.run_once(0).await, "prod-1");
    assert_eq!(
        (phase_and_reason(&done), &done["from"], &done["path"]),
        ("Upgraded".into(), &json!("1.0.0"), &json!(["1.1.0", "1.2.0", "2.0.0"]))
    );
    let attempts = attempts(&lab).await;
    let hops: Vec<_> =
        attempts.iter().map(|it| ["cluster", "to", "stream"].map(|key| it[key].as_str().unwrap()).join(" ")).collect();
    assert_eq!(hops[..4], ["canary 1.1.0 y", "canary 1.2.0 y", "canary 2.0.0 x", "prod-1 1.1.0 y"]);
    assert_eq!(hops[4..].iter().map(|hop| &hop[7..]).collect::<Vec<_>>(), ["1.2.0 y", "1.2.0 y", "2.0.0 x", "2.0.0 x"]);
    for pair in attempts[..4].windows(2) {
        assert!(
            parse_time(&pair[1]["startedAt"]) >= parse_time(&pair[0]["completedAt"]) + Duration::from_secs(1),
            "{pair:#?}"
        );
    }
}

#[tokio::test]
async fn each_hop_keeps_to_the_freezes_of_its_own_stream() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let mut lab = TestEnv::new(&[&member], Value::Null);
    lab.extra_keys = json!({"freezes": [{"name": "minors", "from": "2020-01-01", "to": "2100-01-01", "timezone": "UTC", "streams": ["y"]}]});
    lab.write_fleet(&[rollout("1.1.0", json!({"via": ["1.0.9"]}))]);
    let daemon = lab.start_daemon(&[]).await;
    assert_eq!(daemon.wait_for_upgrade("one", "Pending Frozen").await["running"], "1.0.9");
    assert_eq!(lab.attempts().await, ["1.0.0 1.0.9 succeeded"]);
}

#[tokio::test]
async fn a_later_wave_enters_no_stop_that_nobody_has_soaked_at_until_it_is_approved() {
    let (canary, prod) = (
        Member::running(Backend::RealA, "canary", "1.1.5").await,
        Member::running(Backend::RealB, "prod", "1.0.0").await,
    );
    let lab = TestEnv::new(&[&canary, &prod], rollout("1.2.0", json!({"via": ["1.1.0"], "waves": waves("0s")})));
    let waiting = upgrade(&lab.run_once(3).await, "prod");
    assert_eq!(phase_and_reason(&waiting), "Pending NoCanary");
    assert_contains_all(&waiting["message"], &["stop 1.1.0", "fleetup approve cart --wave prod --without-canary"]);
    prod.assert_untouched().await;
    lab.run_ok("approve cart --wave prod --without-canary").await;
    lab.run_once(0).await;
    assert_eq!(attempts(&lab).await.len(), 3);
}

#[tokio::test]
async fn a_stop_is_no_success_and_going_bad_there_ends_the_climb() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let settings = json!({"via": ["1.1.0"], "waves": [{"name": "canary", "soak": "1h"}], "progressDeadline": "5s"});
    let lab = TestEnv::new(&[&member], rollout("1.2.0", settings));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("canary", "Pending Soaking").await;
    daemon.kill().await;
    member.break_pod("cart-0").await;
    let daemon = lab.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("canary", "Failed SoakFailed").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
    member.inject(|faults| faults.broken_pods.clear());
    lab.run_ok_when_idle("rollback cart --cluster canary").await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn a_stop_may_need_the_channel_of_its_own_minor() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let cluster = member.install_openshift("4.18.10").await;
    let lab = TestEnv::new(
        &[&member],
        openshift::to("4.20.2", json!({"channel": "stable-4.20"}), json!({"via": ["4.19.5"]})),
    );
    lab.run_once(0).await;
    assert_eq!(openshift::release(&cluster).await.as_deref(), Some("4.20.2"));
}

#[tokio::test]
async fn a_canary_that_fails_and_is_retried_still_soaks_at_every_stop() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let settings = json!({"via": ["1.1.0", "1.2.0"], "waves": [{"name": "canary", "soak": "1h"}], "rollback": "auto"});
    let lab = TestEnv::new(&[&member], rollout("2.0.0", settings));
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    member.inject(|faults| faults.crashing.clear());
    lab.run_ok("retry cart --cluster canary").await;
    assert_contains_all(&daemon.wait_for_run("Progressing Soaking").await["message"], &["at the stop 1.1.0"]);
}

#[tokio::test]
async fn a_stop_that_is_added_during_a_run_is_soaked_at() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let waves = json!([{"name": "canary", "soak": "1h"}]);
    let lab = TestEnv::new(&[&member], rollout("2.0.0", json!({"waves": waves, "paused": true})));
    lab.run_once(3).await;
    lab.write_fleet(&[rollout("2.0.0", json!({"waves": waves, "via": ["1.1.0"], "paused": false}))]);
    assert_contains_all(
        &lab.start_daemon(&[]).await.wait_for_run("Progressing Soaking").await["message"],
        &["at the stop 1.1.0"],
    );
}
