use std::{process::Command, time::Duration};

use super::{upgrader::TAKES, world::beginning, *};
use crate::domain::{
    forecast::{Forecast, UpgradeDurations, forecast, simulation::Simulation},
    reconcile::preflight_result::PreflightResult,
};

const SEEDS: u64 = 256;

#[test]
fn no_untidy_fleet_breaks_a_promise() {
    let mut fired = FaultCounts::default();
    assert_eq!(simulate_faults(0..SEEDS, &mut fired), []);
    assert_eq!(fired.0.len(), 30, "a kind of fault has not fired: {fired:#?}");
}

#[test]
fn a_probe_that_fails_one_target_starts_no_other_in_its_cluster() {
    assert_eq!(simulate_faults(2412..2413, &mut FaultCounts::default()), []);
}

#[test]
fn two_spells_of_an_unready_pod_are_not_added_up_between_rare_probes() {
    assert_eq!(simulate_faults(7675..7676, &mut FaultCounts::default()), []);
}

#[test]
fn with_no_faults_the_forecast_is_the_run() {
    for seed in 0..96 {
        let world = World::tidy(seed);
        let mut first_look = Simulation::new(State::default(), &world.agenda, "ours".into(), None, beginning());
        first_look.admission.starts_blocked = true;
        for cluster in world.clusters.keys() {
            first_look.probe(cluster, beginning(), |upgrade| {
                let survey = world.targets[&upgrade.id].survey(upgrade.next_version(), beginning());
                Some(PreflightResult { status: Some(survey), ..PreflightResult::default() })
            });
        }
        let mut durations = UpgradeDurations::default();
        durations.assumed = Some(TAKES);
        let (expected, _) = forecast(first_look.admission.into_state(), &world.agenda, &durations, beginning());
        let sorted = |spans: Forecast| spans.into_iter().collect::<BTreeMap<_, _>>();
        assert_eq!(sorted(expected), sorted(Play::through(world, &mut FaultCounts::default()).starts), "seed {seed}");
    }
}

#[test]
fn a_good_version_gets_through_a_noisy_fleet_unattended() {
    let end = simulate_fortnight(0, 60, false, &mut FaultCounts::default());
    assert!(end.completed_in.is_some_and(|took| took > Duration::from_hours(16)), "{end:#?}");
}

#[test]
fn a_version_that_crashes_now_and_then_stops_in_the_first_wave() {
    let end = simulate_fortnight(0, 60, true, &mut FaultCounts::default());
    assert!(end.is_halted && end.waves_started == 1, "{end:#?}");
}

/// Fail points hold for a whole process, so the test `name` runs itself again in one of its own.
/// `first_seed` only shortens the search.
fn the_judge_notices(name: &str, guard: &str, complaint: &str, first_seed: u64) {
    const IS_CHILD: &str = "FLEETUP_TEST_WITHOUT_GUARD";
    if std::env::var_os(IS_CHILD).is_some() {
        fail::cfg(guard, "return").unwrap();
        let mut complaints = (first_seed..first_seed + SEEDS)
            .flat_map(|seed| simulate_faults(seed..seed + 1, &mut FaultCounts::default()));
        assert!(complaints.any(|(_, text)| text.contains(complaint)), "the judge never said: {complaint}");
        return;
    }
    let test = format!("domain::properties::tests::{name}");
    let output = Command::new(std::env::current_exe().unwrap()).args(["--exact", &test]).env(IS_CHILD, "1").output();
    let stdout = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(stdout.contains("1 passed"), "{stdout}");
}

#[test]
fn the_judge_notices_a_start_beside_an_incident() {
    the_judge_notices("the_judge_notices_a_start_beside_an_incident", "incidents", "upgraded targets are unhealthy", 0);
}

#[test]
fn the_judge_notices_a_soak_that_ignores_incidents() {
    the_judge_notices("the_judge_notices_a_soak_that_ignores_incidents", "soak_again", "short of its soak", 0);
}

#[test]
fn the_judge_notices_a_halt_that_lifts_itself() {
    the_judge_notices("the_judge_notices_a_halt_that_lifts_itself", "late_finish", "lifted by itself", 0);
}

#[test]
fn the_judge_notices_a_rollback_with_no_slot() {
    the_judge_notices("the_judge_notices_a_rollback_with_no_slot", "rollback_slots", "has no slot", 149);
}

#[test]
fn the_judge_notices_churn_taken_for_a_fault() {
    the_judge_notices("the_judge_notices_churn_taken_for_a_fault", "churn", "for mere churn", 0);
}

#[test]
fn the_judge_notices_a_clock_that_slow_probes_stop() {
    the_judge_notices("the_judge_notices_a_clock_that_slow_probes_stop", "slow_probes", "an incident that lasts", 0);
}
