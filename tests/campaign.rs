//! The quick form of the fault campaign. `tests/run bench campaign` is the long one.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use strum::IntoEnumIterator;

use crate::support::{
    campaign::{
        plot::{Fault, Plot},
        wage,
    },
    lab::{Lab, rollout},
    member::{Backend, Member},
};

#[tokio::test]
async fn a_run_for_each_kind_of_fault_breaks_no_promise() {
    let report = wage(Backend::Simulated, (0..).take(Fault::iter().len()).map(Plot::new), 8).await;
    assert!(report.broken.is_empty(), "{}{report}", report.logs);
    // Whether a fault finds a request to hit depends on the machine. The long form insists on every one.
    assert!(report.unfired().len() <= 6, "{:?} never fired", report.unfired());
}

#[tokio::test]
async fn kills_against_a_real_api_server_break_no_promise() {
    let report = wage(Backend::B, [Plot::of_kills(1)], 1).await;
    assert!(report.broken.is_empty() && report.fired["Kill"] > 0, "{}{report}", report.logs);
}

#[tokio::test]
async fn the_judge_notices_each_guard_that_is_taken_out() {
    for (unguarded, complaint) in [
        (&["calendar"], "written to under a freeze"),
        (&["waves"], "ahead of the canary"),
        (&["one_pod_at_a_time"], "pods were down at once"),
    ] {
        let plot = Plot { blows: Vec::new(), bad: None, has_budgets: false, unguarded, ..Plot::of_kills(1) };
        let report = wage(Backend::Simulated, [plot], 1).await;
        assert!(report.broken.iter().any(|broken| broken.contains(complaint)), "{}{report}", report.logs);
    }
}

/// The campaign's restarts are cut connections. Here the process dies, and its watch cache with it.
#[tokio::test]
async fn an_upgrade_outlasts_the_death_of_a_real_api_server() {
    let member = Member::running(Backend::Own, "one", "1.0.0").await;
    member.hang("1.1.0");
    let lab = Lab::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let (daemon, plane) = (lab.start(&[]).await, member.own.as_ref().unwrap());
    member.has_a_pod_on("1.1.0").await;
    let pid = std::fs::read_to_string(plane.folder.join("pid")).unwrap();
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    daemon.sees("one", "Upgrading Unreachable").await;
    member.release();
    daemon.sees("one", "Upgraded").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
    assert_eq!(lab.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(daemon.metric("api_requests_total", &["\"evict\"", "\"ok\""]).await, Some(3.0));
}
