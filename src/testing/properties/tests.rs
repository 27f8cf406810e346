//! The property tests, and the tests which show that the invariant checker can fail.

use std::time::Duration;

use super::{upgrader::FAULTLESS_UPGRADE_DURATION, world::start_time, *};
use crate::domain::{
    events::state::State,
    forecast::{Forecast, UpgradeDurations, forecast, simulation::Simulation},
    reconcile::preflight_result::PreflightResult,
};

const SEEDS: u64 = 256;

#[test]
fn no_faulty_world_violates_an_invariant() {
    let mut fault_counts = FaultCounts::default();
    assert_eq!(simulate_faults(0..SEEDS, &mut fault_counts), []);
    assert_eq!(fault_counts.0.len(), 30, "some kind of fault has had no effect: {fault_counts:#?}");
}

#[test]
fn a_probe_that_fails_one_target_starts_no_other_in_its_cluster() {
    assert_eq!(simulate_faults(2412..2413, &mut FaultCounts::default()), []);
}

#[test]
fn two_unready_periods_of_a_pod_are_not_added_up_between_rare_probes() {
    assert_eq!(simulate_faults(7675..7676, &mut FaultCounts::default()), []);
}

#[test]
fn a_short_soak_is_not_probed_at_its_pace_throughout_another_canarys_outage() {
    assert_eq!(simulate_faults(94202..94203, &mut FaultCounts::default()), []);
}

#[test]
fn with_no_faults_the_forecast_equals_the_real_starts() {
    for seed in 0..96 {
        let world = World::faultless(seed);
        let mut first_probes = Simulation::new(State::default(), &world.spec, "ours".into(), None, start_time());
        first_probes.admission.starts_blocked = true;
        for cluster in world.clusters.keys() {
            first_probes.probe(cluster, start_time(), |upgrade| {
                let status = world.targets[&upgrade.id].status(upgrade.next_version(), start_time());
                Some(PreflightResult { status: Some(status), ..PreflightResult::default() })
            });
        }
        let mut durations = UpgradeDurations::default();
        durations.assumed = Some(FAULTLESS_UPGRADE_DURATION);
        let (expected, _) = forecast(first_probes.admission.into_state(), &world.spec, &durations, start_time());
        let sorted = |spans: Forecast| spans.into_iter().collect::<BTreeMap<_, _>>();
        assert_eq!(
            sorted(expected),
            sorted(WorldRunner::run(world, None, &mut FaultCounts::default()).starts),
            "seed {seed}"
        );
    }
}

#[test]
fn a_good_version_gets_through_a_noisy_fleet_unattended() {
    let result = simulate_fortnight(0, 60, false, &mut FaultCounts::default());
    assert!(result.completed_in.is_some_and(|took| took > Duration::from_hours(16)), "{result:#?}");
}

#[test]
fn a_version_that_crashes_now_and_then_stops_in_the_first_wave() {
    let result = simulate_fortnight(0, 60, true, &mut FaultCounts::default());
    assert!(result.is_halted && result.waves_started == 1, "{result:#?}");
}

/// Asserts that in some faulty world, the checker reports a daemon with this defect by a message that contains
/// `expected`. `first_seed` only shortens the search.
fn assert_checker_reports(defect: Defect, expected: &str, first_seed: u64) {
    let seeds = first_seed..first_seed + SEEDS;
    let mut messages = seeds.filter_map(|seed| find_violation(seed, Some(defect), &mut FaultCounts::default()));
    assert!(messages.any(|message| message.contains(expected)), "with {defect:?}, the checker never said: {expected}");
}

#[test]
fn invariant_checker_reports_a_start_beside_an_incident() {
    assert_checker_reports(Defect::NoMaxFailures, "upgraded targets are unhealthy", 0);
}

#[test]
fn invariant_checker_reports_a_soak_that_ignores_incidents() {
    assert_checker_reports(Defect::IncidentKeepsSoak, "short of its soak", 0);
}

#[test]
fn invariant_checker_reports_a_halt_that_lifts_itself() {
    assert_checker_reports(Defect::LateFinishIsForgiven, "has lifted by itself", 0);
}

#[test]
fn invariant_checker_reports_a_rollback_with_no_slot() {
    assert_checker_reports(Defect::RollbackNeedsNoSlot, "the rollback has no slot", 64);
}

#[test]
fn invariant_checker_reports_churn_taken_for_a_fault() {
    assert_checker_reports(Defect::StartingPodIsFailing, "for mere churn", 0);
}

#[test]
fn invariant_checker_reports_a_clock_that_slow_probes_stop() {
    assert_checker_reports(Defect::ProbeDurationIsIgnored, "an incident that lasts", 0);
}

#[test]
fn invariant_checker_reports_an_incident_that_the_daemon_misses() {
    assert_checker_reports(Defect::ChecksAfterSuccessAreIgnored, "is shown as healthy", 0);
}

#[test]
fn invariant_checker_reports_a_missing_halt() {
    assert_checker_reports(Defect::NoMaxFailures, "but is not halted", 0);
}

#[test]
fn invariant_checker_reports_a_start_outside_a_window() {
    assert_checker_reports(Defect::NoWindows, "outside its window", 0);
}

#[test]
fn invariant_checker_reports_a_start_during_a_freeze() {
    assert_checker_reports(Defect::NoFreezes, "during a freeze", 0);
}

#[test]
fn invariant_checker_reports_a_start_before_upgrade_at() {
    assert_checker_reports(Defect::NoUpgradeAt, "before upgradeAt", 0);
}

#[test]
fn invariant_checker_reports_a_wave_that_passes_with_no_soak() {
    assert_checker_reports(Defect::NoSoak, "short of its soak", 0);
}

#[test]
fn invariant_checker_reports_a_start_over_max_concurrent() {
    assert_checker_reports(Defect::NoMaxConcurrent, "the upgrade has no slot in its wave", 0);
}

#[test]
fn invariant_checker_reports_a_start_over_a_limit() {
    assert_checker_reports(Defect::NoLimits, "the upgrade has no slot under", 0);
}

#[test]
fn invariant_checker_reports_too_many_deferrals() {
    assert_checker_reports(Defect::NoMaxDeferred, "over its maxDeferred", 0);
}

#[test]
fn invariant_checker_reports_a_start_ahead_of_an_earlier_wave() {
    assert_checker_reports(Defect::WavesInReverse, "ahead of its wave", 0);
}

#[test]
fn invariant_checker_reports_a_start_ahead_of_an_earlier_rollout() {
    assert_checker_reports(Defect::NoAfter, "ahead of rollout", 0);
}
