//! Property tests of the rules: seeded fleets with churn, faults and restarts, on a virtual clock.
//!
//! A `world` is the true state of a fleet. The `runner` runs the daemon's rules against a world, and the `checker`
//! panics when they violate an invariant. Only tests and benchmarks call this module.

mod checker;
#[cfg_attr(not(test), allow(dead_code, reason = "only the tests of the checker choose a defect"))]
mod defects;
mod faults;
mod fortnight;
mod random_world;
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
use self::{defects::Defect, runner::WorldRunner, world::World};

/// How often each kind of fault has had an effect, by its description.
#[derive(Debug, Default)]
pub struct FaultCounts(pub BTreeMap<&'static str, u64>);

impl FaultCounts {
    fn add(&mut self, fault: &'static str) {
        *self.0.entry(fault).or_default() += 1;
    }

    fn add_if(&mut self, fault: &'static str, has_occurred: bool) {
        if has_occurred {
            self.add(fault);
        }
    }
}

/// Simulates a faulty world for each seed. Returns the seeds that violated an invariant, each with the checker's
/// message.
pub fn simulate_faults(seeds: Range<u64>, fault_counts: &mut FaultCounts) -> Vec<(u64, String)> {
    seeds.filter_map(|seed| Some((seed, find_violation(seed, None, fault_counts)?))).collect()
}

/// The checker's message for the first invariant that is violated in the faulty world of this seed.
fn find_violation(seed: u64, defect: Option<Defect>, fault_counts: &mut FaultCounts) -> Option<String> {
    let simulate = || checker::check_final_state(WorldRunner::run(World::faulty(seed), defect, fault_counts).state());
    let panic = catch_unwind(AssertUnwindSafe(simulate)).err()?;
    match panic.downcast_ref::<&str>() {
        Some(message) => Some(message.to_string()),
        None => Some(panic.downcast_ref::<String>().cloned().unwrap_or_default()),
    }
}
