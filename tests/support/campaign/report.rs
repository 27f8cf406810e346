//! What a campaign has found, and how often each fault has hit.

use std::{collections::BTreeMap, fmt};

use strum::IntoEnumIterator;

use super::scenario::{ACTORS, Fault};

/// The combined result of some scenarios.
#[derive(Default)]
pub struct Report {
    pub runs: u32,
    /// Each violated invariant, with the seed of its scenario.
    pub violations: Vec<String>,
    /// How often each kind of fault has hit something.
    pub fired: BTreeMap<String, u32>,
}

impl Report {
    /// The kinds of fault that never hit anything.
    pub fn unfired_faults(&self) -> Vec<String> {
        let kinds =
            Fault::iter().map(|fault| format!("{fault:?}")).chain(ACTORS.map(|(actor, _)| format!("Panic in {actor}")));
        kinds.filter(|kind| !self.fired.contains_key(kind)).collect()
    }

    pub fn merge(mut self, other: Self) -> Self {
        for (fault, count) in other.fired {
            *self.fired.entry(fault).or_default() += count;
        }
        self.runs += other.runs;
        self.violations.extend(other.violations);
        self
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} runs, {} invariants violated", self.runs, self.violations.len())?;
        for (fault, count) in &self.fired {
            writeln!(f, "{count:>7} {fault}")?;
        }
        for violation in &self.violations {
            writeln!(f, "{violation}")?;
        }
        Ok(())
    }
}
