//! Tests of admission as a whole, with the fixtures' rollout `shop`.

use super::*;
use crate::{
    domain::{
        run::{Direction, RunPhase},
        schedule::Operation,
        spec::{
            after::{AfterScope, EarlierRollout},
            fleet::RolloutMembers,
            rollout::{Member, RolloutSpec, WaveSpec},
        },
        steering::{Command, Flags, Note, Verb},
        types::{int_or_percent::IntOrPercent, names::RunNumber, wait::Wait},
        upgrade::{Omission, SlotState, Upgrade, UpgradeEvent, attempt::AttemptReport},
    },
    testing::fixtures::{at, fault, finished, fleet_spec, note, rollout_spec, upgrade_id, upgrading, waiting, wave},
};

/// Every cluster is ready to start.
fn admission_with(spec: RolloutSpec, clusters: &[&str]) -> AdmissionState {
    let mut admission = AdmissionState::new(State::default());
    admission.load_spec(fleet_spec(spec, clusters), at(0));
    for cluster in clusters {
        store(&mut admission, waiting(cluster, Reason::WaitingForSlot));
    }
    admission
}

fn admission_for(clusters: &[&str]) -> AdmissionState {
    admission_with(rollout_spec("1.1"), clusters)
}

/// The wave `canary` takes the clusters whose names begin with `c`. The wave `prod` takes `p`, and needs approval.
fn two_waves() -> RolloutSpec {
    RolloutSpec { waves: vec![wave("canary"), WaveSpec { approval: true, ..wave("prod") }], ..rollout_spec("1.1") }
}

pub(super) fn store(admission: &mut AdmissionState, mut upgrade: Upgrade) {
    upgrade.revision = admission.state.upgrades.get(&upgrade.id).map_or(1, |known| known.revision + 1);
    admission.record_upgrade(Arc::new(upgrade), at(0));
}

pub(super) fn omitted(cluster: &str, omission: Omission, reason: Reason) -> Upgrade {
    let mut upgrade = waiting(cluster, reason);
    upgrade.transition(UpgradeEvent::Omitted(omission, vec![Wait::new(reason, "")]), at(0));
    upgrade
}

fn roll_back(upgrade: &mut Upgrade, note: Note) {
    upgrade.transition(UpgradeEvent::RollbackRequested(upgrade.rollback_request(note, None, false).unwrap()), at(0));
}

fn gates(admission: &AdmissionState, cluster: &str) -> Vec<Reason> {
    let query =
        GateQuery { id: upgrade_id(cluster), run: admission.state.runs["shop"].number, operation: Operation::Upgrade };
    admission.query_gates(query).gates.iter().map(|wait| wait.reason).collect()
}

/// Reviews at this time, and returns the clusters that are woken to reconcile.
pub(super) fn woken(admission: &mut AdmissionState, second: i64) -> Vec<String> {
    admission.review(at(second)).wake.with_work().iter().map(ToString::to_string).collect()
}

/// Reviews, and returns the run's phase and the reason for which the run waits.
fn run_status(admission: &mut AdmissionState) -> (RunPhase, Option<Reason>) {
    admission.review(at(0));
    let run = &admission.state.runs["shop"];
    (run.phase(), run.wait().map(|wait| wait.reason))
}

pub(super) fn steer(admission: &mut AdmissionState, verb: Verb, wave: Option<&str>) {
    let command =
        Command::new(verb, Some("shop"), Flags { wave: wave.map(String::from), ..Flags::default() }, "test", at(0));
    admission.apply_steering(&command.plan(admission.state()).unwrap().changes, at(0));
}

#[test]
fn an_incident_within_max_failures_holds_the_next_wave_as_soon_as_its_own_wave_has_passed() {
    let waves = vec![WaveSpec { max_failures: IntOrPercent::Count(1), ..wave("canary") }, wave("prod")];
    let mut admission = admission_with(RolloutSpec { waves, ..rollout_spec("1.1") }, &["c", "p"]);
    let mut canary = finished("c", AttemptReport::Succeeded);
    let mut on_version = canary.on_version().unwrap().clone();
    on_version.health.observe_fault("its check fails", Duration::ZERO, true, &rollout_spec("1.1").policy, at(0));
    let event =
        UpgradeEvent::HealthObserved { health: on_version.health, soak_role: on_version.soak_role, waits: Vec::new() };
    canary.transition(event, at(0));
    store(&mut admission, canary);
    assert_eq!(woken(&mut admission, 0), [""; 0]);
    assert_eq!(gates(&admission, "p")[0], Reason::UpgradedUnhealthy);
}

/// The canary `c1` has soaked, and the health of `c2` is unknown from the start until `second`.
fn after_outage_until(second: i64) -> AdmissionState {
    let soak = Duration::from_mins(1);
    let waves = vec![WaveSpec { soak, ..wave("canary") }, wave("prod")];
    let mut admission = admission_with(RolloutSpec { waves, ..rollout_spec("1.1") }, &["c1", "c2", "p"]);
    for canary in ["c1", "c2"] {
        store(&mut admission, finished(canary, AttemptReport::Succeeded));
    }
    admission.review(at(0));
    for canary in ["c1", "c1", "c2", "c2"] {
        admission.add_soak_sample(&upgrade_id(canary), SoakSample::Healthy(soak));
    }
    admission.add_soak_sample(&upgrade_id("c2"), SoakSample::Unknown);
    admission.review(at(0));
    admission.review(at(second));
    admission
}

#[test]
fn after_a_long_outage_a_wave_passes_only_on_new_samples_of_its_canaries() {
    let healthy = SoakSample::Healthy(Duration::ZERO);
    let mut admission = after_outage_until(3600);
    admission.add_soak_sample(&upgrade_id("c2"), healthy);
    assert_eq!(woken(&mut admission, 3600), ["c1", "c2"]);
    assert_eq!(gates(&admission, "p")[0], Reason::WaitingForWave);

    // A check that is still running makes the health unknown for a moment, which causes no further round of probes.
    admission.add_soak_sample(&upgrade_id("c1"), SoakSample::Unknown);
    admission.add_soak_sample(&upgrade_id("c2"), healthy);
    assert_eq!(woken(&mut admission, 3601), [""; 0]);
    admission.add_soak_sample(&upgrade_id("c1"), healthy);
    assert_eq!(woken(&mut admission, 3660), ["p"]);
}

#[test]
fn a_short_outage_does_not_slow_the_probes_of_the_other_canaries() {
    for (second, expected) in [(299, false), (300, true)] {
        let admission = after_outage_until(second);
        let run = admission.state.runs["shop"].number;
        let status = admission.query_gates(GateQuery { id: upgrade_id("c1"), run, operation: Operation::Upgrade });
        assert_eq!(status.soak.unwrap().has_long_outage, expected);
    }
}

#[test]
fn a_retried_upgrade_gets_the_first_slot_after_the_halt() {
    let mut admission = admission_for(&["a", "b"]);
    let mut failed = finished("b", AttemptReport::Fault(fault()));
    failed.last_change = None;
    store(&mut admission, failed.clone());
    assert_eq!(run_status(&mut admission).0, RunPhase::Halted);

    failed.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(1));
    store(&mut admission, failed.clone());
    assert_eq!(woken(&mut admission, 1), [""; 0], "nothing starts until the retried target has been read");
    let waits = vec![Wait::new(Reason::WaitingForSlot, "")];
    failed.transition(UpgradeEvent::Blocked { waits, defer: false }, at(2));
    store(&mut admission, failed);
    assert_eq!(woken(&mut admission, 2), ["b"]);
}

#[test]
fn a_retried_target_that_cannot_be_read_holds_the_others_although_it_was_rolled_back() {
    let mut admission = admission_for(&["a", "b"]);
    let mut failed = finished("b", AttemptReport::Fault(fault()));
    failed.last_change = None;
    failed.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(1));
    failed.transition(UpgradeEvent::Blocked { waits: vec![Wait::new(Reason::Unreachable, "")], defer: false }, at(2));
    store(&mut admission, failed);
    assert_eq!(woken(&mut admission, 2), [""; 0]);
    assert_eq!(gates(&admission, "a")[0], Reason::WaitingForRecovery);
}

#[test]
fn members_get_slots_in_fleet_file_order_also_after_a_pause() {
    let mut admission = admission_with(RolloutSpec { paused: true, ..rollout_spec("1.1") }, &["b", "a"]);
    for cluster in ["a", "b"] {
        store(&mut admission, waiting(cluster, Reason::Paused));
    }
    assert_eq!(woken(&mut admission, 0), [""; 0]);
    admission.load_spec(fleet_spec(rollout_spec("1.1"), &["b", "a"]), at(0));
    assert_eq!(woken(&mut admission, 0), ["b"]);
    store(&mut admission, upgrading("b"));
    assert_eq!((gates(&admission, "b"), gates(&admission, "a")), (vec![], vec![Reason::WaitingForSlot]));
    store(&mut admission, finished("b", AttemptReport::Succeeded));
    assert_eq!(woken(&mut admission, 1), ["a"]);
    store(&mut admission, finished("a", AttemptReport::Succeeded));
    assert_eq!(run_status(&mut admission).0, RunPhase::Completed);
}

#[test]
fn a_reservation_lasts_through_a_slow_preflight_until_the_upgrade_cannot_use_it() {
    let mut admission = admission_for(&["a", "b"]);
    assert_eq!((woken(&mut admission, 0), woken(&mut admission, 3600)), (vec!["a".into()], vec![]));
    steer(&mut admission, Verb::Pause, None);
    admission.review(at(3602));
    assert!(!admission.has_reservation(&upgrade_id("a")));
    steer(&mut admission, Verb::Resume, None);
    assert_eq!(woken(&mut admission, 3603), ["a"]);
    store(&mut admission, waiting("a", Reason::Unreachable));
    assert_eq!(woken(&mut admission, 3604), ["b"]);
}

#[test]
fn first_starts_wait_briefly_for_a_probe_of_every_member() {
    let mut admission = admission_for(&["a"]);
    admission.load_spec(fleet_spec(rollout_spec("1.1"), &["a", "silent"]), at(0));
    assert_eq!((woken(&mut admission, 4), woken(&mut admission, 5)), (vec![], vec!["a".into()]));
}

#[test]
fn a_failure_halts_the_run_even_when_its_cluster_leaves_the_file() {
    let mut admission = admission_for(&["a", "b"]);
    store(&mut admission, finished("a", AttemptReport::Fault(fault())));
    admission.load_spec(fleet_spec(rollout_spec("1.1"), &["b"]), at(0));
    assert_eq!((gates(&admission, "b")[0], run_status(&mut admission).0), (Reason::Halted, RunPhase::Halted));
}

#[test]
fn a_new_run_keeps_a_pause_and_attempts_in_flight_but_no_failure_or_approval() {
    let mut admission = admission_with(two_waves(), &["c1", "c2", "p1"]);
    store(&mut admission, finished("c2", AttemptReport::Fault(fault())));
    store(&mut admission, upgrading("p1"));
    steer(&mut admission, Verb::Approve, Some("prod"));
    steer(&mut admission, Verb::Pause, None);
    admission.load_spec(fleet_spec(RolloutSpec { version: "1.2".into(), ..two_waves() }, &["c1", "c2", "p1"]), at(0));
    let mut in_second_run = waiting("c1", Reason::Paused);
    in_second_run.run = RunNumber(2);
    store(&mut admission, in_second_run);
    assert_eq!(
        (run_status(&mut admission).0, admission.state.runs["shop"].waves[1].approved),
        (RunPhase::Paused, false)
    );
    steer(&mut admission, Verb::Resume, None);
    assert_eq!((woken(&mut admission, 60), gates(&admission, "c1")), (vec![], vec![Reason::WaitingForSlot]));
}

#[test]
fn a_wave_with_no_target_on_the_version_waits_for_approve_without_canary() {
    let mut admission = admission_with(two_waves(), &["c1", "p1"]);
    store(&mut admission, omitted("c1", Omission::OnLaterVersion, Reason::AheadOfTarget));
    assert_eq!(run_status(&mut admission).1, Some(Reason::NoCanary));
    let flags = Flags { wave: Some("canary".into()), ..Flags::default() };
    let approve = |flags| Command::new(Verb::Approve, Some("shop"), flags, "test", at(0)).plan(admission.state());
    assert!(approve(flags.clone()).is_err());
    let approval = approve(Flags { without_canary: true, ..flags }).unwrap();
    admission.apply_steering(&approval.changes, at(0));
    assert_eq!(run_status(&mut admission).1, Some(Reason::WaitingForApproval));
    steer(&mut admission, Verb::Approve, Some("prod"));
    assert_eq!(woken(&mut admission, 0), ["p1"]);
}

#[test]
fn a_cluster_that_joins_a_passed_wave_keeps_the_run_open_and_holds_no_later_wave() {
    let spec = || RolloutSpec { waves: vec![wave("canary"), wave("prod")], ..rollout_spec("1.1") };
    let mut admission = admission_with(spec(), &["c1", "p1"]);
    store(&mut admission, finished("c1", AttemptReport::Succeeded));
    admission.review(at(0));
    admission.load_spec(fleet_spec(spec(), &["c1", "c2", "p1"]), at(0));
    store(&mut admission, waiting("c2", Reason::Unreachable));
    assert_eq!(woken(&mut admission, 0), ["p1"]);
    store(&mut admission, finished("p1", AttemptReport::Succeeded));
    assert_eq!(run_status(&mut admission).0, RunPhase::Progressing);
}

#[test]
fn a_missed_start_within_does_not_count_against_max_failures() {
    let mut admission = admission_for(&["a"]);
    store(&mut admission, omitted("a", Omission::MissedWindow, Reason::WindowBreached));
    assert_eq!(run_status(&mut admission).0, RunPhase::Incomplete);
}

#[test]
fn a_rollout_of_no_cluster_is_not_completed() {
    assert_eq!(run_status(&mut admission_for(&[])), (RunPhase::Progressing, Some(Reason::NoCanary)));
}

fn with_released_slots(cluster: &str) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    upgrade.report(AttemptReport::WriteApplied, at(0));
    upgrade.transition(UpgradeEvent::SlotChanged(SlotState::WaveSlotOnly), at(0));
    upgrade
}

#[test]
fn a_rollout_with_no_target_on_its_version_blocks_the_rollouts_after_it() {
    let tolerant = RolloutSpec {
        waves: vec![WaveSpec { max_failures: IntOrPercent::Count(1), ..wave("all") }],
        ..rollout_spec("1.1")
    };
    let after = vec![EarlierRollout { name: "shop".into(), scope: AfterScope::Fleet }];
    let next = RolloutMembers {
        spec: Arc::new(RolloutSpec { name: "next".into(), after: after.clone(), ..rollout_spec("7") }),
        members: [].into(),
    };
    let mut admission = AdmissionState::new(State::default());
    admission.load_spec(
        Arc::new(FleetSpec {
            rollouts: vec![fleet_spec(tolerant, &["a"]).rollouts[0].clone(), next],
            ..FleetSpec::default()
        }),
        at(0),
    );
    store(&mut admission, finished("a", AttemptReport::Fault(fault())));
    assert_eq!(run_status(&mut admission).1, Some(Reason::NoCanary));
    assert!(admission.wait_for_rollouts(&after).is_some());
}

#[test]
fn an_approval_is_needed_even_where_its_own_wave_has_nothing_to_do() {
    let mut spec = two_waves();
    spec.waves.push(wave("rest"));
    let mut admission = admission_with(spec, &["c1", "p1", "r1"]);
    for cluster in ["c1", "p1"] {
        store(&mut admission, finished(cluster, AttemptReport::Succeeded));
    }
    assert_eq!((run_status(&mut admission).1, woken(&mut admission, 0)), (Some(Reason::WaitingForApproval), vec![]));
}

#[test]
fn a_changed_driver_identity_restarts_the_waves_and_drops_approvals() {
    let mut admission = admission_with(two_waves(), &["c1", "p1"]);
    store(&mut admission, finished("c1", AttemptReport::Succeeded));
    steer(&mut admission, Verb::Approve, Some("prod"));
    assert_eq!(woken(&mut admission, 0), ["p1"]);
    admission.load_spec(fleet_spec(RolloutSpec { settings_hash: "other".into(), ..two_waves() }, &["c1", "p1"]), at(0));
    assert_eq!((woken(&mut admission, 60), gates(&admission, "p1")[0]), (vec![], Reason::WaitingForWave));
    assert!(!admission.state.runs["shop"].waves[1].approved);
}

#[test]
fn a_stored_hash_of_all_driver_settings_keeps_passed_waves_and_approvals() {
    let mut admission = admission_with(two_waves(), &["c1", "p1"]);
    store(&mut admission, finished("c1", AttemptReport::Succeeded));
    steer(&mut admission, Verb::Approve, Some("prod"));
    let all_settings_hash = Some(admission.state.runs["shop"].settings_hash.clone());
    admission.load_spec(
        fleet_spec(RolloutSpec { settings_hash: "identity".into(), all_settings_hash, ..two_waves() }, &["c1", "p1"]),
        at(0),
    );
    assert_eq!(woken(&mut admission, 0), ["p1"]);
    assert!(admission.state.runs["shop"].waves[1].approved);
    assert_eq!(admission.state.runs["shop"].settings_hash, "identity");
}

#[test]
fn an_attempt_with_released_slots_is_blocked_by_a_halt_and_abandoned_when_its_cluster_leaves_the_file() {
    let mut admission = admission_for(&["a", "b"]);
    store(&mut admission, with_released_slots("a"));
    store(&mut admission, finished("b", AttemptReport::Fault(fault())));
    admission.review(at(0));
    let decision = admission.decide_activity(&with_released_slots("a"), Activity::Write, at(0));
    assert!(matches!(decision, Decision::Hold(wait) if wait.reason == Reason::Halted));
    admission.load_spec(fleet_spec(rollout_spec("1.1"), &["b"]), at(0));
    assert_eq!(
        admission.decide_activity(&with_released_slots("a"), Activity::Write, at(0)),
        Decision::Abandon(Wait::removed())
    );
}

#[test]
fn an_attempt_in_an_unreachable_unlisted_cluster_is_abandoned_after_defer_after() {
    let mut admission = admission_for(&["b"]);
    let mut unreachable = upgrading("a");
    unreachable.report(AttemptReport::Waiting(Wait::new(Reason::Unreachable, "")), at(0));
    let decisions = [0, 1799, 1800].map(|second| admission.decide_activity(&unreachable, Activity::Watch, at(second)));
    assert_eq!(decisions, [Decision::Proceed, Decision::Proceed, Decision::Abandon(Wait::removed())]);
}

#[test]
fn a_later_pause_or_abort_holds_a_rollback_in_spite_of_clock_skew() {
    let held_by = |stop: &dyn Fn(&mut AdmissionState)| {
        let mut admission = admission_for(&["a"]);
        let mut upgrade = finished("a", AttemptReport::Succeeded);
        roll_back(&mut upgrade, Note { by: "a clock that is ahead".into(), at: at(3600), reason: None });
        store(&mut admission, upgrade);
        stop(&mut admission);
        admission
            .holds(&upgrade_id("a"), RunNumber(1), Operation::ManualRollback)
            .unwrap()
            .first()
            .map(|wait| wait.reason)
    };
    assert_eq!(held_by(&|_| {}), None);
    assert_eq!(held_by(&|admission| steer(admission, Verb::Pause, None)), Some(Reason::Paused));
    assert_eq!(held_by(&|admission| steer(admission, Verb::Abort, None)), Some(Reason::Aborted));
    let paused = fleet_spec(RolloutSpec { paused: true, ..rollout_spec("1.1") }, &["a"]);
    assert_eq!(held_by(&|admission| drop(admission.load_spec(paused.clone(), at(0)))), Some(Reason::Paused));
}

#[test]
fn an_earlier_pause_or_abort_does_not_hold_a_rollback_in_spite_of_clock_skew() {
    let one_cluster = Flags { cluster: Some("a".into()), ..Flags::default() };
    let all_clusters = Flags { all_clusters: true, ..Flags::default() };
    for (stop, flags) in [(Verb::Pause, one_cluster.clone()), (Verb::Abort, one_cluster), (Verb::Pause, all_clusters)] {
        let mut admission = admission_for(&["a"]);
        let mut upgrade = finished("a", AttemptReport::Succeeded);
        store(&mut admission, upgrade.clone());
        let ahead = Command::new(stop, Some("shop"), Flags::default(), "a clock that is ahead", at(3600));
        admission.apply_steering(&ahead.plan(admission.state()).unwrap().changes, at(0));
        let rollback = Command::new(Verb::Rollback, Some("shop"), flags, "test", at(0));
        let plan = rollback.plan(admission.state()).unwrap();
        admission.apply_steering(&plan.changes, at(0));
        match admission.state.runs["shop"].direction() {
            Direction::RollingBack(run_rollback) => roll_back(&mut upgrade, run_rollback.note),
            _ => upgrade.transition(rollback.event_for(&upgrade, plan.upgrades[0].1).unwrap(), at(0)),
        }
        store(&mut admission, upgrade);
        assert_eq!(
            admission.holds(&upgrade_id("a"), RunNumber(1), Operation::ManualRollback).unwrap(),
            [],
            "after {stop}"
        );
    }
}

#[test]
fn a_large_wave_is_woken_for_a_halt_and_not_for_each_further_failure() {
    let names: Vec<_> = (0..200).map(|number| format!("c{number}")).collect();
    let mut admission = admission_for(&names.iter().map(String::as_str).collect::<Vec<_>>());
    let refreshed = ["c0", "c1"].map(|cluster| {
        store(&mut admission, finished(cluster, AttemptReport::Fault(fault())));
        admission.review(at(0)).wake.to_refresh.len()
    });
    assert_eq!(refreshed, [199, 0]);
}

/// The rollouts `names` with their `maxConcurrentPerCluster`, each with three ready targets in the cluster `a`.
fn admission_with_targets(rollouts: &[(&str, usize)]) -> AdmissionState {
    let members_of = |&(name, max_concurrent_per_cluster): &(&str, usize)| {
        let waves = vec![WaveSpec { max_concurrent: IntOrPercent::Count(9), ..wave("all") }];
        let spec = RolloutSpec { name: name.into(), waves, max_concurrent_per_cluster, ..rollout_spec("1.1") };
        let member = |target| Member { id: target_id(name, target), wave: Some(0), schedule: 0, variant: 0 };
        RolloutMembers { spec: Arc::new(spec), members: ["x", "y", "z"].map(member).into() }
    };
    let fleet = FleetSpec { rollouts: rollouts.iter().map(members_of).collect(), ..FleetSpec::default() };
    let ids: Vec<_> =
        fleet.rollouts.iter().flat_map(|rollout| rollout.members.iter()).map(|member| member.id.clone()).collect();
    let mut admission = AdmissionState::new(State::default());
    admission.load_spec(Arc::new(fleet), at(0));
    for id in ids {
        store_as(&mut admission, id, waiting("a", Reason::WaitingForSlot));
    }
    admission
}

fn target_id(rollout: &str, target: &str) -> UpgradeId {
    UpgradeId { rollout: rollout.into(), cluster: "a".into(), target: target.into() }
}

fn store_as(admission: &mut AdmissionState, id: UpgradeId, mut upgrade: Upgrade) {
    upgrade.id = id;
    store(admission, upgrade);
}

fn newly_reserved(admission: &mut AdmissionState) -> Vec<String> {
    admission.review(at(0)).wake.reserved.iter().map(|id| format!("{} {}", id.rollout, id.target)).collect()
}

#[test]
fn the_lowest_max_concurrent_per_cluster_among_a_clusters_attempts_applies() {
    assert_eq!(newly_reserved(&mut admission_with_targets(&[("db", 2), ("web", 9)])), ["db x", "db y"]);
    assert_eq!(newly_reserved(&mut admission_with_targets(&[("db", 9), ("web", 1)])), ["db x", "db y", "db z"]);
    assert_eq!(
        newly_reserved(&mut admission_with_targets(&[("db", 9), ("web", 4)])),
        ["db x", "db y", "db z", "web x"]
    );
}

#[test]
fn a_rollout_that_has_to_run_alone_is_not_starved_by_a_later_rollout_that_moves_several_targets() {
    let mut admission = admission_with_targets(&[("alone", 1), ("db", 2)]);
    for target in ["x", "y"] {
        store_as(&mut admission, target_id("db", target), upgrading("a"));
    }
    store_as(&mut admission, target_id("db", "x"), finished("a", AttemptReport::Succeeded));
    assert_eq!(newly_reserved(&mut admission), [""; 0]);
    store_as(&mut admission, target_id("db", "y"), finished("a", AttemptReport::Succeeded));
    assert_eq!(newly_reserved(&mut admission), ["alone x"]);
}

#[test]
fn an_attempt_that_was_paused_gets_its_slots_back_before_any_upgrade_starts() {
    let mut admission = admission_with_targets(&[("shop", 1)]);
    steer(&mut admission, Verb::Pause, None);
    store_as(&mut admission, target_id("shop", "z"), with_released_slots("a"));
    admission.review(at(0));
    steer(&mut admission, Verb::Resume, None);
    for second in [0, 5, 10] {
        assert!(admission.review(at(second)).wake.reserved.is_empty());
        assert!(admission.has_reservation(&target_id("shop", "z")));
    }
    store_as(&mut admission, target_id("shop", "z"), finished("a", AttemptReport::Succeeded));
    assert_eq!(newly_reserved(&mut admission), ["shop x"]);
}
