//! `fleetup plan`.

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, parse_time, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn plan_forecasts_waves_soak_windows_and_freezes_and_writes_nothing() {
    let members = [
        Member::running(Backend::RealA, "canary", "1.0.0").await,
        Member::running(Backend::RealB, "prod-1", "1.1.0").await,
        Member::running(Backend::RealA, "prod-2", "1.0.0").await,
    ];
    let mut env = TestEnv::new(&members.each_ref(), Value::Null);
    env.extra_keys = json!({
        "windows": [
            {"name": "any", "selector": "env=canary", "always": true},
            {"name": "night", "selector": "env=prod", "days": ["Mon", "Tue", "Wed", "Thu"], "from": "22:00", "to": "04:00", "timezone": "Europe/Berlin"},
        ],
        "freezes": [{"name": "sale", "from": "2027-01-01", "to": "2027-01-14", "selector": "env=prod", "streams": ["y"]}],
    });
    let waves = json!([{"name": "canary", "selector": "env=canary", "soak": "1d"}, {"name": "prod", "approval": true}]);
    env.write_fleet(&[rollout("1.1.1", json!({"waves": waves}))]);

    // A Monday.
    let args = ["plan", "--now", "2027-01-11T09:00:00Z", "--assume-duration", "20m"];
    let plan = env.run_json(&args, 0).await;
    for (cluster, stream, start, blockers) in [
        ("canary", "y", "2027-01-11T09:00:00Z", &[][..]),
        ("prod-1", "z", "2027-01-12T21:00:00Z", &["WaitingForWave", "OutsideWindow", "WaitingForApproval"]),
        ("prod-2", "y", "2027-01-15T00:00:00Z", &["WaitingForWave", "Frozen", "OutsideWindow", "WaitingForApproval"]),
    ] {
        let upgrade = upgrade(&plan, cluster);
        assert_eq!([&upgrade["stream"], &upgrade["expectedStart"]], [stream, start]);
        assert_eq!(
            parse_time(&upgrade["expectedEnd"]).duration_since(parse_time(&upgrade["expectedStart"])).as_mins(),
            20
        );
        assert_eq!(
            upgrade["blockers"]
                .as_array()
                .unwrap()
                .iter()
                .map(|blocker| blocker["reason"].as_str().unwrap())
                .collect::<Vec<_>>(),
            blockers
        );
    }
    assert_contains_all(
        env.run(&args).await.stdout,
        &["TIMELINE", "Tue 2027-01-12 21:00", "█", "freeze sale", "20m each, as given"],
    );
    assert_contains_all(
        env.run(&[&args[..], &["-o", "markdown"]].concat()).await.stdout,
        &["| prod-2 | prod | statefulset/", "/cart | 1.0.0 | 1.1.1 | y | Fri 2027-01-15 00:00 |"],
    );
    env.write_fleet(&[rollout("1.1.1", json!({"startWithin": "1h"}))]);
    assert_contains_all(&upgrade(&env.run_json(&args, 1).await, "prod-1")["blockers"], &["WindowBreached"]);
    assert!(!env.path(".fleetup").exists());
    for member in &members {
        member.assert_only_read().await;
    }
}

#[tokio::test]
async fn plan_uses_past_durations_and_fails_only_for_blockers_that_time_will_not_clear() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let done = upgrade(&env.run_once(0).await, "one");
    env.write_fleet(&[rollout("1.2.0", json!({}))]);
    let next = upgrade(&env.run_json(&["plan"], 0).await, "one");
    let [took, expected] = [[&done["startedAt"], &done["completedAt"]], [&next["expectedStart"], &next["expectedEnd"]]]
        .map(|[start, end]| parse_time(end).duration_since(parse_time(start)).as_millis());
    assert_eq!((took, &env.run_json(&["status"], 0).await["rollouts"][0]["run"]), (expected, &json!(1)));

    member.break_pod("cart-0").await;
    let unhealthy = upgrade(&env.run_json(&["plan"], 0).await, "one");
    assert_eq!(
        (phase_and_reason(&unhealthy).as_str(), &unhealthy["expectedStart"]),
        ("Pending Unhealthy", &Value::Null)
    );
    env.write_fleet(&[rollout("1.2.0", json!({"driver": {"statefulSet": {"name": "kart"}}}))]);
    env.run_json(&["plan"], 1).await;
}
