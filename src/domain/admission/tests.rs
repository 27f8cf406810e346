use super::*;
use crate::{
    domain::{
        schedule::Operation,
        spec::rollout::WaveSpec,
        steering::{Command, Flags, Note, Verb},
        types::{int_or_percent::IntOrPercent, names::RunNumber},
        upgrade::{Omission, UpgradeEvent, attempt::AttemptReport},
    },
    testing::fixtures::{at, fault, finished, fleet_spec, rollout_spec, upgrade_id, upgrading, waiting, wave},
};

fn ledger_with(rules: RolloutSpec, clusters: &[&str]) -> AdmissionState {
    let mut ledger = AdmissionState::new(State::default());
    ledger.load_spec(fleet_spec(rules, clusters), at(0));
    clusters.iter().for_each(|cluster| store(&mut ledger, waiting(cluster, Reason::WaitingForSlot)));
    ledger
}

fn ledger(clusters: &[&str]) -> AdmissionState {
    ledger_with(rollout_spec("1.1"), clusters)
}

/// Clusters whose names begin with `c` and `p`.
fn two_waves() -> RolloutSpec {
    RolloutSpec { waves: vec![wave("canary"), WaveSpec { approval: true, ..wave("prod") }], ..rollout_spec("1.1") }
}

fn store(ledger: &mut AdmissionState, mut upgrade: Upgrade) {
    upgrade.revision = ledger.state.upgrades.get(&upgrade.id).map_or(1, |known| known.revision + 1);
    ledger.record_upgrade(Arc::new(upgrade), at(0));
}

fn omitted(cluster: &str, why: Omission, reason: Reason) -> Upgrade {
    let mut upgrade = waiting(cluster, reason);
    upgrade.transition(UpgradeEvent::Omitted(why, vec![Wait::new(reason, "")]), at(0));
    upgrade
}

fn roll_back(upgrade: &mut Upgrade, note: Note) {
    upgrade.transition(UpgradeEvent::RollbackRequested(upgrade.rollback_request(note, None, false).unwrap()), at(0));
}

fn gates(ledger: &AdmissionState, cluster: &str) -> Vec<Reason> {
    let question =
        GateQuery { id: upgrade_id(cluster), run: ledger.state.runs["shop"].number, operation: Operation::Upgrade };
    ledger.query_gates(question).gates.iter().map(|wait| wait.reason).collect()
}

fn called(ledger: &mut AdmissionState, second: i64) -> Vec<String> {
    ledger.review(at(second)).wake.to_reconcile.iter().map(ToString::to_string).collect()
}

fn standing(ledger: &mut AdmissionState) -> (RunPhase, Option<Reason>) {
    ledger.review(at(0));
    let run = &ledger.state.runs["shop"];
    (run.phase(), run.wait().map(|wait| wait.reason))
}

fn steer(ledger: &mut AdmissionState, verb: Verb, wave: Option<&str>) {
    let command =
        Command::new(verb, Some("shop"), Flags { wave: wave.map(String::from), ..Flags::default() }, "test", at(0));
    ledger.apply_steering(&command.plan(ledger.state()).unwrap().changes, at(0));
}

#[test]
fn an_incident_within_the_budget_holds_the_next_wave_from_the_moment_its_own_has_passed() {
    let waves = vec![WaveSpec { max_failures: IntOrPercent::Count(1), ..wave("canary") }, wave("prod")];
    let mut ledger = ledger_with(RolloutSpec { waves, ..rollout_spec("1.1") }, &["c", "p"]);
    let mut canary = finished("c", AttemptReport::Succeeded);
    let mut arrived = canary.arrived().unwrap().clone();
    arrived.health.observe_fault("its check fails", Duration::ZERO, true, &rollout_spec("1.1").policy, at(0));
    let event =
        UpgradeEvent::HealthObserved { health: arrived.health, soak_role: arrived.soak_role, waits: Vec::new() };
    canary.transition(event, at(0));
    store(&mut ledger, canary);
    assert_eq!(called(&mut ledger, 0), [""; 0]);
    assert_eq!(gates(&ledger, "p")[0], Reason::UpgradedUnhealthy);
}

#[test]
fn members_take_the_slot_in_order_also_after_a_pause() {
    let mut ledger = ledger_with(RolloutSpec { paused: true, ..rollout_spec("1.1") }, &["b", "a"]);
    ["a", "b"].into_iter().for_each(|cluster| store(&mut ledger, waiting(cluster, Reason::Paused)));
    assert_eq!(called(&mut ledger, 0), [""; 0]);
    ledger.load_spec(fleet_spec(rollout_spec("1.1"), &["b", "a"]), at(0));
    assert_eq!(called(&mut ledger, 0), ["b"]);
    store(&mut ledger, upgrading("b"));
    assert_eq!((gates(&ledger, "b"), gates(&ledger, "a")), (vec![], vec![Reason::WaitingForSlot]));
    store(&mut ledger, finished("b", AttemptReport::Succeeded));
    assert_eq!(called(&mut ledger, 1), ["a"]);
    store(&mut ledger, finished("a", AttemptReport::Succeeded));
    assert_eq!(standing(&mut ledger).0, RunPhase::Completed);
}

#[test]
fn a_slot_is_kept_for_as_long_as_preflight_takes_and_can_be_used() {
    let mut ledger = ledger(&["a", "b"]);
    assert_eq!((called(&mut ledger, 0), called(&mut ledger, 3600)), (vec!["a".into()], vec![]));
    steer(&mut ledger, Verb::Pause, None);
    ledger.review(at(3602));
    assert!(!ledger.has_reservation(&upgrade_id("a")));
    steer(&mut ledger, Verb::Resume, None);
    assert_eq!(called(&mut ledger, 3603), ["a"]);
    store(&mut ledger, waiting("a", Reason::Unreachable));
    assert_eq!(called(&mut ledger, 3604), ["b"]);
}

#[test]
fn first_starts_wait_briefly_for_a_look_at_every_member() {
    let mut ledger = ledger(&["a"]);
    ledger.load_spec(fleet_spec(rollout_spec("1.1"), &["a", "silent"]), at(0));
    assert_eq!((called(&mut ledger, 4), called(&mut ledger, 5)), (vec![], vec!["a".into()]));
}

#[test]
fn a_failure_halts_the_run_even_when_its_cluster_leaves_the_file() {
    let mut ledger = ledger(&["a", "b"]);
    store(&mut ledger, finished("a", AttemptReport::Fault(fault())));
    ledger.load_spec(fleet_spec(rollout_spec("1.1"), &["b"]), at(0));
    assert_eq!((gates(&ledger, "b")[0], standing(&mut ledger).0), (Reason::Halted, RunPhase::Halted));
}

#[test]
fn a_new_run_keeps_a_pause_and_attempts_in_flight_but_no_failure_or_approval() {
    let mut ledger = ledger_with(two_waves(), &["c1", "c2", "p1"]);
    store(&mut ledger, finished("c2", AttemptReport::Fault(fault())));
    store(&mut ledger, upgrading("p1"));
    steer(&mut ledger, Verb::Approve, Some("prod"));
    steer(&mut ledger, Verb::Pause, None);
    ledger.load_spec(fleet_spec(RolloutSpec { version: "1.2".into(), ..two_waves() }, &["c1", "c2", "p1"]), at(0));
    let mut second = waiting("c1", Reason::Paused);
    second.run = RunNumber(2);
    store(&mut ledger, second);
    assert_eq!((standing(&mut ledger).0, ledger.state.runs["shop"].waves[1].approved), (RunPhase::Paused, false));
    steer(&mut ledger, Verb::Resume, None);
    assert_eq!((called(&mut ledger, 60), gates(&ledger, "c1")), (vec![], vec![Reason::WaitingForSlot]));
}

#[test]
fn a_wave_with_nobody_proven_waits_for_a_person() {
    let mut ledger = ledger_with(two_waves(), &["c1", "p1"]);
    store(&mut ledger, omitted("c1", Omission::AheadOfTarget, Reason::AheadOfTarget));
    assert_eq!(standing(&mut ledger).1, Some(Reason::NoCanary));
    let flags = Flags { wave: Some("canary".into()), ..Flags::default() };
    let approve = |flags| Command::new(Verb::Approve, Some("shop"), flags, "test", at(0)).plan(ledger.state());
    assert!(approve(flags.clone()).is_err());
    let waived = approve(Flags { without_canary: true, ..flags }).unwrap();
    ledger.apply_steering(&waived.changes, at(0));
    assert_eq!(standing(&mut ledger).1, Some(Reason::WaitingForApproval));
    steer(&mut ledger, Verb::Approve, Some("prod"));
    assert_eq!(called(&mut ledger, 0), ["p1"]);
}

#[test]
fn a_late_joiner_reopens_the_run_and_holds_no_later_wave() {
    let rules = || RolloutSpec { waves: vec![wave("canary"), wave("prod")], ..rollout_spec("1.1") };
    let mut ledger = ledger_with(rules(), &["c1", "p1"]);
    store(&mut ledger, finished("c1", AttemptReport::Succeeded));
    ledger.review(at(0));
    ledger.load_spec(fleet_spec(rules(), &["c1", "c2", "p1"]), at(0));
    store(&mut ledger, waiting("c2", Reason::Unreachable));
    assert_eq!(called(&mut ledger, 0), ["p1"]);
    store(&mut ledger, finished("p1", AttemptReport::Succeeded));
    assert_eq!(standing(&mut ledger).0, RunPhase::Progressing);
}

#[test]
fn a_breached_window_spends_no_budget() {
    let mut ledger = ledger(&["a"]);
    store(&mut ledger, omitted("a", Omission::MissedWindow, Reason::WindowBreached));
    assert_eq!(standing(&mut ledger).0, RunPhase::Incomplete);
}

#[test]
fn a_rollout_of_no_cluster_is_not_completed() {
    assert_eq!(standing(&mut ledger(&[])), (RunPhase::Progressing, Some(Reason::NoCanary)));
}

fn parked(cluster: &str) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    upgrade.report(AttemptReport::WriteLanded, at(0));
    upgrade.transition(UpgradeEvent::SlotChanged(SlotState::Parked), at(0));
    upgrade
}

#[test]
fn a_rollout_that_is_proven_nowhere_lets_none_come_after_it() {
    let tolerant = RolloutSpec {
        waves: vec![WaveSpec { max_failures: IntOrPercent::Count(1), ..wave("all") }],
        ..rollout_spec("1.1")
    };
    let next = RolloutMembers {
        spec: Arc::new(RolloutSpec { name: "next".into(), after: vec!["shop".into()], ..rollout_spec("7") }),
        members: [].into(),
    };
    let mut ledger = AdmissionState::new(State::default());
    ledger.load_spec(
        Arc::new(FleetSpec {
            rollouts: vec![fleet_spec(tolerant, &["a"]).rollouts[0].clone(), next],
            ..FleetSpec::default()
        }),
        at(0),
    );
    store(&mut ledger, finished("a", AttemptReport::Fault(fault())));
    assert_eq!(standing(&mut ledger).1, Some(Reason::NoCanary));
    assert!(ledger.unfinished(&["shop".into()]).is_some());
}

#[test]
fn an_approval_is_needed_even_where_its_own_wave_has_nothing_to_do() {
    let mut waves = two_waves();
    waves.waves.push(wave("rest"));
    let mut ledger = ledger_with(waves, &["c1", "p1", "r1"]);
    ["c1", "p1"].into_iter().for_each(|cluster| store(&mut ledger, finished(cluster, AttemptReport::Succeeded)));
    assert_eq!((standing(&mut ledger).1, called(&mut ledger, 0)), (Some(Reason::WaitingForApproval), vec![]));
}

#[test]
fn other_driver_settings_go_through_the_waves_again() {
    let mut ledger = ledger_with(two_waves(), &["c1", "p1"]);
    store(&mut ledger, finished("c1", AttemptReport::Succeeded));
    steer(&mut ledger, Verb::Approve, Some("prod"));
    assert_eq!(called(&mut ledger, 0), ["p1"]);
    ledger.load_spec(fleet_spec(RolloutSpec { settings_hash: "other".into(), ..two_waves() }, &["c1", "p1"]), at(0));
    assert_eq!((called(&mut ledger, 60), gates(&ledger, "p1")[0]), (vec![], Reason::WaitingForWave));
    assert!(!ledger.state.runs["shop"].waves[1].approved);
}

#[test]
fn a_stored_hash_of_all_driver_settings_keeps_proof_and_approval() {
    let mut ledger = ledger_with(two_waves(), &["c1", "p1"]);
    store(&mut ledger, finished("c1", AttemptReport::Succeeded));
    steer(&mut ledger, Verb::Approve, Some("prod"));
    let all_settings_hash = Some(ledger.state.runs["shop"].settings_hash.clone());
    ledger.load_spec(
        fleet_spec(RolloutSpec { settings_hash: "identity".into(), all_settings_hash, ..two_waves() }, &["c1", "p1"]),
        at(0),
    );
    assert_eq!(called(&mut ledger, 0), ["p1"]);
    assert!(ledger.state.runs["shop"].waves[1].approved);
    assert_eq!(ledger.state.runs["shop"].settings_hash, "identity");
}

#[test]
fn a_parked_attempt_goes_on_neither_past_a_halt_nor_by_leaving_the_file() {
    let mut ledger = ledger(&["a", "b"]);
    store(&mut ledger, parked("a"));
    store(&mut ledger, finished("b", AttemptReport::Fault(fault())));
    ledger.review(at(0));
    assert!(
        matches!(ledger.decide_activity(&parked("a"), Activity::Write, at(0)), Decision::Hold(wait) if wait.reason == Reason::Halted)
    );
    ledger.load_spec(fleet_spec(rollout_spec("1.1"), &["b"]), at(0));
    assert_eq!(ledger.decide_activity(&parked("a"), Activity::Write, at(0)), Decision::Abandon(Wait::removed()));
}

#[test]
fn an_attempt_on_a_dead_cluster_that_has_left_the_file_is_given_up_in_time() {
    let (mut ledger, mut lost) = (ledger(&["b"]), upgrading("a"));
    lost.report(AttemptReport::Waiting(Wait::new(Reason::Unreachable, "")), at(0));
    let leaves = [0, 1799, 1800].map(|second| ledger.decide_activity(&lost, Activity::Watch, at(second)));
    assert_eq!(leaves, [Decision::Proceed, Decision::Proceed, Decision::Abandon(Wait::removed())]);
}

#[test]
fn a_rollback_is_stopped_by_what_comes_after_it_whatever_the_clocks_say() {
    let held_by = |stop: &dyn Fn(&mut AdmissionState)| {
        let (mut ledger, mut upgrade) = (ledger(&["a"]), finished("a", AttemptReport::Succeeded));
        roll_back(&mut upgrade, Note { by: "a clock that is ahead".into(), at: at(3600), reason: None });
        store(&mut ledger, upgrade);
        stop(&mut ledger);
        ledger.holds(&upgrade_id("a"), RunNumber(1), Operation::ManualRollback).unwrap().first().map(|wait| wait.reason)
    };
    assert_eq!(held_by(&|_| {}), None);
    assert_eq!(held_by(&|ledger| steer(ledger, Verb::Pause, None)), Some(Reason::Paused));
    assert_eq!(held_by(&|ledger| steer(ledger, Verb::Abort, None)), Some(Reason::Aborted));
    let paused = fleet_spec(RolloutSpec { paused: true, ..rollout_spec("1.1") }, &["a"]);
    assert_eq!(held_by(&|ledger| drop(ledger.load_spec(paused.clone(), at(0)))), Some(Reason::Paused));
}

#[test]
fn a_rollback_passes_what_came_before_it_whatever_the_clocks_say() {
    let one = Flags { cluster: Some("a".into()), ..Flags::default() };
    let all = Flags { all_clusters: true, ..Flags::default() };
    for (stop, flags) in [(Verb::Pause, one.clone()), (Verb::Abort, one), (Verb::Pause, all)] {
        let (mut ledger, mut upgrade) = (ledger(&["a"]), finished("a", AttemptReport::Succeeded));
        store(&mut ledger, upgrade.clone());
        let ahead = Command::new(stop, Some("shop"), Flags::default(), "a clock that is ahead", at(3600));
        ledger.apply_steering(&ahead.plan(ledger.state()).unwrap().changes, at(0));
        let rollback = Command::new(Verb::Rollback, Some("shop"), flags, "test", at(0));
        let steered = rollback.plan(ledger.state()).unwrap();
        ledger.apply_steering(&steered.changes, at(0));
        match ledger.state.runs["shop"].direction() {
            Direction::RollingBack(order) => roll_back(&mut upgrade, order.note),
            _ => upgrade.transition(rollback.event_for(&upgrade, steered.upgrades[0].1).unwrap(), at(0)),
        }
        store(&mut ledger, upgrade);
        assert_eq!(
            ledger.holds(&upgrade_id("a"), RunNumber(1), Operation::ManualRollback).unwrap(),
            [],
            "after {stop}"
        );
    }
}

#[test]
fn a_large_wave_is_woken_for_a_halt_and_not_for_each_further_failure() {
    let names: Vec<_> = (0..200).map(|number| format!("c{number}")).collect();
    let mut ledger = ledger(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let told = ["c0", "c1"].map(|cluster| {
        store(&mut ledger, finished(cluster, AttemptReport::Fault(fault())));
        ledger.review(at(0)).wake.to_refresh.len()
    });
    assert_eq!(told, [199, 0]);
}
