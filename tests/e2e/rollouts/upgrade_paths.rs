//! Upgrade paths with several hops (`via`), which work alike for every driver.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    drivers::cluster::openshift,
    support::{
        assert_contains_all,
        member::{Backend, Member},
        targets::openshift::release,
        test_env::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    },
};

fn waves(soak: &str) -> Value {
    json!([{"name": "canary", "selector": "env=canary", "soak": soak}, {"name": "prod"}])
}

async fn attempts(env: &TestEnv) -> Vec<Value> {
    env.run_json(&["history"], 0).await["attempts"].as_array().unwrap().clone()
}

#[tokio::test]
async fn each_cluster_takes_the_hops_that_it_needs_and_a_wave_soaks_at_each_hop() {
    let canary = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let behind = Member::running(Backend::RealB, "prod-1", "1.0.0").await;
    let ahead = Member::running(Backend::RealB, "prod-2", "1.1.7").await;
    let env = TestEnv::new(
        &[&canary, &ahead, &behind],
        rollout("2.0.0", json!({"via": ["1.1.0", "1.2.0"], "waves": waves("1s")})),
    );
    let plan = env.run_json(&["plan", "--assume-duration", "1h"], 0).await;
    assert_eq!(upgrade(&plan, "prod-2")["path"], json!(["1.2.0", "2.0.0"]));
    let duration_hours = |upgrade: Value| {
        parse_time(&upgrade["expectedEnd"]).duration_since(parse_time(&upgrade["expectedStart"])).as_hours()
    };
    assert_eq!(duration_hours(upgrade(&plan, "canary")), 3);
    let done = upgrade(&env.run_once(0).await, "prod-1");
    assert_eq!(
        (phase_and_reason(&done), &done["from"], &done["path"]),
        ("Upgraded".into(), &json!("1.0.0"), &json!(["1.1.0", "1.2.0", "2.0.0"]))
    );
    let attempts = attempts(&env).await;
    let hops: Vec<_> = attempts
        .iter()
        .map(|attempt| ["cluster", "to", "stream"].map(|key| attempt[key].as_str().unwrap()).join(" "))
        .collect();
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
async fn each_hop_respects_the_freezes_of_its_own_stream() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let mut env = TestEnv::new(&[&member], Value::Null);
    env.extra_keys = json!({"freezes": [{"name": "minors", "from": "2020-01-01", "to": "2100-01-01", "timezone": "UTC", "streams": ["y"]}]});
    env.write_fleet(&[rollout("1.1.0", json!({"via": ["1.0.9"]}))]);
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(daemon.wait_for_upgrade("one", "Pending Frozen").await["running"], "1.0.9");
    assert_eq!(env.attempts().await, ["1.0.0 1.0.9 succeeded"]);
}

#[tokio::test]
async fn a_later_wave_needs_approval_for_a_hop_that_no_canary_has_soaked() {
    let canary = Member::running(Backend::RealA, "canary", "1.1.5").await;
    let prod = Member::running(Backend::RealB, "prod", "1.0.0").await;
    let env = TestEnv::new(&[&canary, &prod], rollout("1.2.0", json!({"via": ["1.1.0"], "waves": waves("0s")})));
    let waiting = upgrade(&env.run_once(3).await, "prod");
    assert_eq!(phase_and_reason(&waiting), "Pending NoCanary");
    assert_contains_all(&waiting["message"], &["hop 1.1.0", "fleetup approve cart --wave prod --without-canary"]);
    prod.assert_untouched().await;
    env.run_ok("approve cart --wave prod --without-canary").await;
    env.run_once(0).await;
    assert_eq!(attempts(&env).await.len(), 3);
}

#[tokio::test]
async fn a_failed_soak_at_an_intermediate_hop_ends_the_upgrade() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let settings = json!({"via": ["1.1.0"], "waves": [{"name": "canary", "soak": "1h"}], "progressDeadline": "5s"});
    let env = TestEnv::new(&[&member], rollout("1.2.0", settings));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("canary", "Pending Soaking").await;
    daemon.kill().await;
    member.break_pod("cart-0").await;
    let daemon = env.start_daemon(&["--probe-interval", "1s"]).await;
    daemon.wait_for_upgrade("canary", "Failed SoakFailed").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
    member.inject(|faults| faults.broken_pods.clear());
    env.run_ok_when_idle("rollback cart --cluster canary").await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn an_openshift_hop_uses_the_channel_of_its_own_minor_version() {
    let member = Member::empty(Backend::Simulated, "one").await;
    let cluster = member.install_openshift("4.18.10").await;
    let env = TestEnv::new(
        &[&member],
        openshift::rollout_to("4.20.2", json!({"channel": "stable-4.20"}), json!({"via": ["4.19.5"]})),
    );
    env.run_once(0).await;
    assert_eq!(release(&cluster).await.as_deref(), Some("4.20.2"));
}

#[tokio::test]
async fn a_canary_that_fails_and_is_retried_still_soaks_at_every_hop() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    let settings = json!({"via": ["1.1.0", "1.2.0"], "waves": [{"name": "canary", "soak": "1h"}], "rollback": "auto"});
    let env = TestEnv::new(&[&member], rollout("2.0.0", settings));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("canary", "RolledBack").await;
    member.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --cluster canary").await;
    assert_contains_all(&daemon.wait_for_run("Progressing Soaking").await["message"], &["at the hop 1.1.0"]);
}

#[tokio::test]
async fn a_hop_that_is_added_during_a_run_is_soaked() {
    let member = Member::running(Backend::RealA, "canary", "1.0.0").await;
    let waves = json!([{"name": "canary", "soak": "1h"}]);
    let env = TestEnv::new(&[&member], rollout("2.0.0", json!({"waves": waves, "paused": true})));
    env.run_once(3).await;
    env.write_fleet(&[rollout("2.0.0", json!({"waves": waves, "via": ["1.1.0"], "paused": false}))]);
    assert_contains_all(
        &env.start_daemon(&[]).await.wait_for_run("Progressing Soaking").await["message"],
        &["at the hop 1.1.0"],
    );
}
