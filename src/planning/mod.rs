//! The parts of a plan that need no cluster. `fleetup plan` and the API's route for a proposed fleet file share them.

mod from_observations;

use std::sync::Arc;

use jiff::Timestamp;

pub use self::from_observations::plan_from_observations;
use crate::{
    api::status::Status,
    config::fleet::Fleet,
    domain::{
        events::state::State,
        forecast::{UpgradeDurations, completion::is_misconfigured, forecast},
        run::RunPhase,
        types::{
            names::UpgradeId,
            wait::{Reason, Wait},
        },
        upgrade::{Omission, Phase, UpgradeEvent},
    },
};

/// The status with the forecast, and whether it has a problem that time will not clear.
pub fn planned_status(
    fleet: &Fleet,
    state: &mut State,
    durations: &UpgradeDurations,
    now: Timestamp,
) -> (Status, bool) {
    let is_in_fleet_file = |id: &UpgradeId| {
        state.clusters.get(&id.cluster).is_some_and(|cluster| cluster.listed) && fleet.rollout(&id.rollout).is_some()
    };
    state.upgrades.retain(|id, upgrade| {
        let is_skipped_and_unlisted = upgrade.omission() == Some(Omission::Skipped) && !upgrade.listed;
        is_in_fleet_file(id)
            || upgrade.in_flight().is_some()
            || upgrade.counts_as_failure()
            || upgrade.is_held_unlisted()
            || is_skipped_and_unlisted
    });
    let (expected, final_state) = forecast(state.clone(), &fleet.spec, durations, now);
    add_future_blockers(state, &final_state, now);
    let has_fatal_problem = state
        .upgrades
        .values()
        .any(|upgrade| upgrade.listed && (is_misconfigured(upgrade) || upgrade.waits_for(Reason::WindowBreached)))
        || state.runs.values().any(|run| run.listed && run.phase() == RunPhase::Halted)
        || fleet.sources.iter().any(|source| state.sources.get(&source.id).is_some_and(|read| read.error.is_some()));

    let mut status = Status::with_forecast(state, &expected);
    // An upgrade that would start right now is not blocked by the queue that the simulation has put it in.
    for upgrade in status.rollouts.iter_mut().flat_map(|rollout| &mut rollout.upgrades) {
        if upgrade.expected_start == Some(now) && upgrade.blockers.iter().all(|wait| wait.reason.is_queued()) {
            upgrade.blockers.clear();
            upgrade.reason.clear();
            upgrade.message.clear();
        }
    }
    (status, has_fatal_problem)
}

/// Adds the blockers that an upgrade will meet later. The daemon reports only the blockers that apply now.
fn add_future_blockers(state: &mut State, final_state: &State, now: Timestamp) {
    for upgrade in state.upgrades.values_mut().filter(|upgrade| upgrade.is_waiting() && upgrade.rollback().is_none()) {
        let mut future_blockers = Vec::new();
        let mut waves = state.runs.get(&upgrade.id.rollout).into_iter().flat_map(|run| &run.waves);
        if let Some(wave) = waves.find(|wave| wave.name == upgrade.wave && wave.needs_approval && !wave.approved) {
            future_blockers
                .push(Wait::new(Reason::WaitingForApproval, format!("wave {} will need an approval", wave.name)));
        }
        if let Some(at_end) = final_state.upgrades.get(&upgrade.id) {
            if upgrade.is_ready() && at_end.reason() == Some(Reason::WindowBreached) {
                future_blockers
                    .push(Wait::new(Reason::WindowBreached, "the upgrade will not get a slot within startWithin"));
            }
            future_blockers.extend(at_end.current_waits().iter().find(|wait| wait.reason == Reason::NoCanary).cloned());
        }
        future_blockers.retain(|wait| !upgrade.waits_for(wait.reason));
        if !future_blockers.is_empty() {
            let waits = upgrade.current_waits().iter().cloned().chain(future_blockers).collect();
            let defer = upgrade.phase() == Phase::Deferred;
            Arc::make_mut(upgrade).transition(UpgradeEvent::Blocked { waits, defer }, now);
        }
    }
}
