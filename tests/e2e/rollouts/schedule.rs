//! Windows, freezes, limits, and the order of rollouts.

use fleetup::sim::workload;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
    wait_until,
};

fn time_of_day_in(seconds_from_now: i64) -> String {
    (Timestamp::now() + SignedDuration::from_secs(seconds_from_now)).strftime("%H:%M:%S").to_string()
}

fn env_with(members: &[&Member], extra_keys: Value, rollouts: &[Value]) -> TestEnv {
    let mut env = TestEnv::new(members, Value::Null);
    env.extra_keys = extra_keys;
    env.write_fleet(rollouts);
    env
}

fn till_rollout(version: &str, mut extra: Value) -> Value {
    json_patch::merge(&mut extra, &json!({"name": "till", "driver": {"statefulSet": {"name": "till"}}}));
    rollout(version, extra)
}

async fn member_with_till(backend: Backend, name: &str) -> Member {
    let member = Member::running(backend, name, "1.0.0").await;
    member.deploy(workload::stateful_set("till", "shop/till:7.0.0", 1)).await;
    member
}

#[tokio::test]
async fn an_upgrade_starts_when_its_window_opens_and_not_after_a_missed_window() {
    let [soon, past, none] = [
        Member::running(Backend::RealA, "soon", "1.0.0").await,
        Member::running(Backend::RealB, "past", "1.0.0").await,
        Member::running(Backend::RealA, "none", "1.0.0").await,
    ];
    let opens = time_of_day_in(4);
    let windows = json!([
        {"name": "soon", "selector": "env=soon", "from": opens, "to": time_of_day_in(3600)},
        {"name": "past", "selector": "env=past", "from": time_of_day_in(-7200), "to": time_of_day_in(-60)},
    ]);
    let env = env_with(&[&past, &none, &soon], json!({"windows": windows}), &[rollout("1.1.0", json!({}))]);
    let daemon = env.start_daemon(&["--probe-interval", "1h"]).await;
    let started_at = parse_time(&daemon.wait_for_upgrade("soon", "Upgraded").await["startedAt"]);
    let late_by = started_at
        .to_zoned(jiff::tz::TimeZone::UTC)
        .time()
        .wrapping_sub(jiff::civil::Time::MIN.duration_until(opens.parse().unwrap()));
    assert_eq!(late_by.hour(), 0, "the upgrade started at {started_at}, and the window opened at {opens}");

    let waiting = daemon.wait_for_upgrade("past", "Pending OutsideWindow").await;
    assert_eq!(parse_time(&waiting["expectedStart"]).duration_since(Timestamp::now()).as_hours(), 21);
    daemon.wait_for_upgrade("none", "Pending NoWindow").await;
    past.assert_only_read().await;
    none.assert_only_read().await;
}

#[tokio::test]
async fn an_exemption_lets_one_rollout_through_a_freeze_and_is_recorded() {
    let member = member_with_till(Backend::RealA, "one").await;
    let freezes = json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2999-01-01"}]});
    let exempt = json!({"exempt": {"freezes": ["sale"], "version": "7.0.1", "reason": "CVE-2027-1"}});
    let env = env_with(&[&member], freezes, &[rollout("1.1.0", json!({})), till_rollout("7.0.1", exempt)]);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || env.attempts().await, |attempts| attempts == &["7.0.0 7.0.1 succeeded"]).await;
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    member.assert_untouched().await;
    assert_contains_all(env.run(&["history"]).await.stdout, &["till: Exempt: exempt from freeze sale: CVE-2027-1"]);
    let grounds = &env.run_json(&["report", "--since", "1h"], 0).await["attempts"][0]["grounds"];
    assert_eq!([&grounds["timing"], &grounds["exemption"]], ["exempt", "exempt from freeze sale: CVE-2027-1"]);
}

#[tokio::test]
async fn a_freeze_does_not_block_an_automatic_rollback() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let cart = rollout("1.1.0", json!({"rollback": "auto"}));
    let mut env = TestEnv::new(&[&member], cart.clone());
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    env.extra_keys = json!({"freezes": [{"name": "sale", "from": "2020-01-01", "to": "2999-01-01"}]});
    env.write_fleet(&[cart]);
    member.inject(|faults| faults.crashing.extend(["1.1.0".into()]));
    assert_eq!(upgrade(&env.run_once(1).await, "one")["phase"], "RolledBack");
}

#[tokio::test]
async fn a_limit_applies_across_rollouts_and_the_higher_priority_goes_first() {
    let [first, second, other] = [
        member_with_till(Backend::RealA, "eu-1").await,
        member_with_till(Backend::RealB, "eu-2").await,
        Member::running(Backend::RealA, "us-1", "1.0.0").await,
    ];
    second.hang_pods_on("7.0.1");
    let rollouts = [
        rollout("1.1.0", json!({"maxConcurrent": 9})),
        till_rollout("7.0.1", json!({"priority": 1, "selector": "name=eu-2"})),
    ];
    let env = env_with(&[&first, &second, &other], json!({"limits": [{"per": "env", "maxConcurrent": 1}]}), &rollouts);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("us-1", "Upgraded").await;
    daemon.wait_for_upgrade("eu-1", "Pending WaitingForSlot").await;
    first.assert_only_read().await;
    second.unhang_pods();
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn the_after_key_orders_rollouts_and_the_from_key_filters_their_targets() {
    let old = member_with_till(Backend::RealA, "old").await;
    let new = Member::running(Backend::RealB, "new", "1.1.0").await;
    old.hang_pods_on("7.0.1");
    let rollouts = [
        rollout("1.2.0", json!({"after": ["till"], "from": "1.1"})),
        till_rollout("7.0.1", json!({"selector": "name=old"})),
    ];
    let env = env_with(&[&old, &new], json!({}), &rollouts);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("new", "Pending WaitingForRollout").await;
    new.assert_only_read().await;
    old.unhang_pods();
    let done = json!({"rollouts": [daemon.wait_for_run("Completed").await]});
    assert_eq!(
        [upgrade(&done, "old"), upgrade(&done, "new")].each_ref().map(phase_and_reason),
        ["Skipped NotFrom", "Upgraded"]
    );
    assert_eq!(env.attempts().await, ["7.0.0 7.0.1 succeeded", "1.1.0 1.2.0 succeeded"]);
}

#[tokio::test]
async fn freezes_and_upgrade_at_are_respected_when_the_clock_jumps() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let hour = |hours: i64| (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours)).to_string();
    let mut env = TestEnv::empty();
    env.add_cluster("one", &member);
    env.extra_keys = json!({"freezes": [{"name": "later", "from": hour(48), "to": hour(96), "timezone": "UTC"}]});
    env.write_fleet(&[rollout("1.1.0", json!({"upgradeAt": hour(24)}))]);
    env.write("clock", "+0");
    let mut command = env.command(&["run", "--probe-interval", "1h"]);
    let daemon = env.spawn_daemon(env.set_clock_by_file(&mut command));
    daemon.wait_for_upgrade("one", "Pending NotBefore").await;
    for (offset, expected) in [("+72h", "Pending Frozen"), ("-72h", "Pending NotBefore")] {
        env.write("clock", offset);
        daemon.wait_for_upgrade("one", expected).await;
        member.assert_untouched().await;
    }
    env.write("clock", "+30h");
    daemon.wait_for_upgrade("one", "Upgraded").await;
    daemon.signal("TERM").await;
    assert_eq!(daemon.exit_code().await, Some(0));
}
