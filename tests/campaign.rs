//! The quick form of the fault campaign. `tests/run bench campaign` is the long one.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use strum::IntoEnumIterator;

use crate::support::{
    campaign::{
        plot::{Fault, Scenario},
        run_campaign,
    },
    lab::{TestEnv, rollout},
    member::{Backend, Member},
};

#[tokio::test]
async fn a_run_for_each_kind_of_fault_breaks_no_promise() {
    let report = run_campaign(Backend::Simulated, (0..).take(Fault::iter().len()).map(Scenario::new), 8).await;
    assert!(report.violations.is_empty(), "{}{report}", report.logs);
    // Whether a fault finds a request to hit depends on the machine. The long form insists on every one.
    assert!(report.unfired_faults().len() <= 6, "{:?} never fired", report.unfired_faults());
}

#[tokio::test]
async fn kills_against_a_real_api_server_break_no_promise() {
    let report = run_campaign(Backend::RealB, [Scenario::kills_only(1)], 1).await;
    assert!(report.violations.is_empty() && report.fired["Kill"] > 0, "{}{report}", report.logs);
}

#[tokio::test]
async fn the_judge_notices_each_guard_that_is_taken_out() {
    for (unguarded, complaint) in [
        (&["calendar"], "written to under a freeze"),
        (&["waves"], "ahead of the canary"),
        (&["one_pod_at_a_time"], "pods were down at once"),
    ] {
        let plot = Scenario {
            faults: Vec::new(),
            crashing_cluster: None,
            has_budgets: false,
            disabled_guards: unguarded,
            ..Scenario::kills_only(1)
        };
        let report = run_campaign(Backend::Simulated, [plot], 1).await;
        assert!(report.violations.iter().any(|broken| broken.contains(complaint)), "{}{report}", report.logs);
    }
}

/// The campaign's restarts are cut connections. Here the process dies, and its watch cache with it.
#[tokio::test]
async fn an_upgrade_outlasts_the_death_of_a_real_api_server() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let (daemon, plane) = (lab.start_daemon(&[]).await, member.dedicated.as_ref().unwrap());
    member.wait_for_pod_on("1.1.0").await;
    let pid = std::fs::read_to_string(plane.folder.join("pid")).unwrap();
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(daemon.metric("api_requests_total", &["\"evict\"", "\"ok\""]).await, Some(3.0));
}
