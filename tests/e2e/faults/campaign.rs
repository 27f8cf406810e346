//! The short form of the fault campaign. `tests/run bench campaign` runs the long form.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use strum::IntoEnumIterator;
use tokio::sync::RwLock;

use crate::support::{
    campaign::{
        guard::Guard,
        run_campaign,
        scenario::{Fault, Scenario},
    },
    member::{Backend, Member},
    test_env::{TestEnv, rollout},
};

/// A campaign of many daemons leaves a real controller too little CPU time to follow an autoscaler. Such campaigns share
/// this lock, and a test that needs a prompt controller takes it alone.
pub static CORES: RwLock<()> = RwLock::const_new(());

#[tokio::test]
async fn a_scenario_for_each_kind_of_fault_violates_no_invariant() {
    let _cores = CORES.read().await;
    // A test cannot build the released binary, so here this build replaces itself.
    let replacing = Scenario::replacing(0, env!("CARGO_BIN_EXE_fleetup"));
    let scenarios = (0..).take(Fault::iter().len()).map(Scenario::new).chain([replacing]);
    let report = run_campaign(Backend::Simulated, scenarios, 9).await;
    assert!(report.violations.is_empty(), "{report}");
    // Whether a fault hits a request depends on the machine's timing. The long form requires every fault to fire.
    assert!(report.unfired_faults().len() <= 9, "{:?} never fired", report.unfired_faults());
}

#[tokio::test]
async fn killing_the_daemon_on_a_real_api_server_violates_no_invariant() {
    let report = run_campaign(Backend::RealB, [Scenario::kills_only(1)], 1).await;
    assert!(report.violations.is_empty() && report.fired["Kill"] > 0, "{report}");
}

#[tokio::test]
async fn the_invariant_checker_reports_each_disabled_guard() {
    let _cores = CORES.read().await;
    let report = run_campaign(Backend::Simulated, Guard::iter().map(Guard::scenario), 8).await;
    for guard in Guard::iter() {
        let title = format!("{}:", guard.scenario().title());
        let is_expected =
            |violation: &String| violation.starts_with(&title) && violation.contains(guard.expected_violation());
        assert!(report.violations.iter().any(is_expected), "{guard:?}: {report}");
    }
}

/// The campaign imitates a server restart by cutting connections. Here the process dies, and loses its watch cache.
#[tokio::test]
async fn an_upgrade_survives_a_crash_of_a_real_api_server() {
    let member = Member::running(Backend::Dedicated, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = env.start_daemon(&[]).await;
    let control_plane = member.dedicated.as_ref().unwrap();
    member.wait_for_pod_on("1.1.0").await;
    let pid = std::fs::read_to_string(control_plane.folder.join("pid")).unwrap();
    kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), Signal::KILL).unwrap();
    daemon.wait_for_upgrade("one", "Upgrading Unreachable").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(member.versions().await, ["1.1.0"; 3]);
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert_eq!(daemon.metric("api_requests_total", &["\"evict\"", "\"ok\""]).await, Some(3.0));
}
