//! Random fleets, churn, faults and restarts on a virtual clock. Only tests and benchmarks call it.

mod fortnight;
mod judge;
mod runner;
#[cfg(test)]
mod tests;
mod upgrader;
mod workload;
mod world;

use std::{
    collections::BTreeMap,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

pub use self::fortnight::simulate_fortnight;
use self::{runner::Play, world::World};
use crate::domain::{events::state::State, run::RunPhase, types::wait::Reason};

/// How often each fault has hit something.
#[derive(Debug, Default)]
pub struct FaultCounts(pub BTreeMap<&'static str, u64>);

impl FaultCounts {
    fn add(&mut self, fault: &'static str) {
        *self.0.entry(fault).or_default() += 1;
    }

    fn add_if(&mut self, fault: &'static str, has_fired: bool) {
        if has_fired {
            self.add(fault);
        }
    }
}

/// Every fault is over by now, so only a person can be awaited.
fn check_end(state: &State) {
    for run in state.runs.values() {
        let awaited = run.wait().map(|wait| wait.reason);
        let mut waits = state.upgrades_of(&run.rollout).flat_map(|it| it.waits());
        let is_named = waits.any(|wait| wait.reason == Reason::WaitingForRollout)
            || matches!(awaited, Some(Reason::Halted | Reason::NoCanary | Reason::WaitingForRollout));
        assert!(
            is_named || matches!(run.phase(), RunPhase::Completed | RunPhase::Incomplete),
            "it is stalled: {run:#?}"
        );
    }
    for upgrade in state.upgrades.values() {
        let id = &upgrade.id;
        assert!(!upgrade.phase().is_waiting() || upgrade.reason().is_some(), "{id:?} waits with no reason");
        assert!(upgrade.rollback().is_none() && !upgrade.needs_prompt_probe(), "{id:?} is stalled after its failure");
    }
}

/// Plays an untidy fleet for each seed. Returns the seeds that broke a promise, each with the judge's complaint.
pub fn simulate_faults(seeds: Range<u64>, fired: &mut FaultCounts) -> Vec<(u64, String)> {
    let mut broken = Vec::new();
    for seed in seeds {
        let play = AssertUnwindSafe(|| check_end(Play::through(World::untidy(seed), fired).state()));
        if let Err(panic) = catch_unwind(play) {
            let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
            broken.push((seed, text.or_else(|| panic.downcast_ref::<String>().cloned()).unwrap_or_default()));
        }
    }
    broken
}
