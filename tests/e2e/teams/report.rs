//! `fleetup report`.

use jiff::Timestamp;
use serde_json::json;

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
    wait_until,
};

#[tokio::test]
async fn a_report_says_who_approved_what_and_in_which_window() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let hooks = json!({"before": [{"name": "ticket", "run": ["true"]}]});
    let extra = json!({"waves": [{"name": "prod", "approval": true}], "hooks": hooks});
    let mut env = TestEnv::empty();
    env.extra_keys = json!({"windows": [{"name": "hourly", "cron": "0 * * * *", "duration": "1h", "timezone": "UTC"}]});
    env.add_cluster("one", &member);
    env.write_fleet(&[rollout("1.1.0", extra)]);
    env.variables.push(("USER", "=cmd".into()));
    env.run_once(3).await;
    assert_eq!(env.run(&["retry", "cart", "--cluster", "two", "--reason", "a typo"]).await.code, 2);
    assert_eq!(env.run(&["approve", "cart", "--wave", "prod", "--reason", "CHG-7"]).await.code, 0);
    env.run_once(0).await;
    let between = Timestamp::now().to_string();
    env.freeze();
    env.run_ok("rollback cart --cluster one --now").await;
    env.run_once(1).await;

    let report = env.run_json(&["report", "--since", "2020-01-01"], 0).await;
    let [upgrade, rollback] = [0, 1].map(|index| &report["attempts"][index]);
    let grounds = &upgrade["grounds"];
    assert_eq!(
        [&grounds["timing"], &grounds["window"]["name"], &grounds["approvals"][0]["reason"]],
        ["inWindow", "hourly", "CHG-7"]
    );
    assert_eq!(upgrade["hooks"], json!([{"name": "ticket", "when": "before", "state": "succeeded"}]));
    assert_eq!([&rollback["grounds"]["timing"], &rollback["grounds"]["request"]["by"]], ["urgent", "=cmd"]);
    assert_contains_all(&report["events"], &["Refused", "a typo", "Approve", "Edit", "Rollback"]);
    assert_contains_all(&report["warnings"], &["reaches back beyond what is kept"]);

    let later = env.run_json(&["report", "--since", &between], 0).await;
    assert_eq!((&later["attempts"], &later["warnings"]), (&json!([rollback]), &json!([])));
    assert_eq!(env.run_json(&["history", "--until", &between], 0).await["attempts"], json!([upgrade]));
    assert_contains_all(env.run_ok("report --since 1h").await, &["inWindow: hourly (", "prod by =cmd", "(CHG-7)"]);

    assert_contains_all(env.run_ok("report --since 1h --cluster two").await, &["the history has no cluster \"two\""]);
    let from_store = env.run_ok("report --since 2020-01-01 -o csv").await;
    assert!(from_store.contains(r#""'=cmd""#) && !from_store.contains(r#","=cmd"#), "{from_store}");
    let _daemon = env.start_daemon(&[]).await;
    assert_eq!(env.run_ok("report --since 2020-01-01 -o csv").await, from_store);
}

#[tokio::test]
async fn what_a_report_needs_outlives_routine_events_and_the_report_says_when_it_has_gone_too() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"waves": [{"name": "prod", "approval": true}]})));
    let daemon = env.start_daemon(&["--retention", "1s", "--audit-retention", "400d"]).await;
    daemon.wait_for_run("Progressing WaitingForApproval").await;
    let since = Timestamp::now().to_string();
    env.run_ok("approve cart --wave prod").await;
    daemon.wait_for_run("Completed").await;
    wait_until(async || env.events("Write").await, Vec::is_empty).await;
    let report = env.run_json(&["report", "--since", &since], 0).await;
    assert_eq!([&report["attempts"][0]["result"], &report["events"][0]["kind"]], ["succeeded", "Approve"]);

    daemon.kill().await;
    let _daemon = env.start_daemon(&["--retention", "1s"]).await;
    let read = async || env.run_json(&["report", "--since", &since], 0).await;
    let report = wait_until(read, |report| report["events"] == json!([])).await;
    assert_contains_all(&report["warnings"], &["reaches back beyond what is kept"]);
}
