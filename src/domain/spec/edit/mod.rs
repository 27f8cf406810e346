//! Edits of the fleet file: the changes that an edit makes, and the guards that it weakens.
//!
//! A guard is anything in the fleet file that restricts a rollout, such as a window, a freeze, a limit, a wave or a
//! check. A truncated or mistyped file can lose a guard by accident, so an unconfirmed loss pauses the rollout.

mod baselines;
mod describe;
mod fleet_guards;
mod follow_guards;
mod hook_guards;
mod pairs;
mod rollout_guards;
mod summary;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use self::pairs::{ClusterPairs, RolloutPair};
pub use self::{
    baselines::GuardBaselines,
    summary::{
        CheckSpecSummary, ClusterSpecSummary, FleetSpecSummary, FollowSpecSummary, FreezeSpecSummary, HookSpecSummary,
        LimitSpecSummary, MethodSpecSummary, RolloutSpecSummary, SettingSummary, WaveSpecSummary, WindowSpecSummary,
    },
};
use crate::domain::types::{names::RolloutName, selector::Selector, wait::one_line};

/// The kinds that may come before the `/` in an item of `removed`.
pub const GUARD_KINDS: [&str; 32] = [
    "freeze",
    "limit",
    "window",
    "wave",
    "check",
    "hook",
    "override",
    "label",
    "discovery",
    "after",
    "selector",
    "from",
    "via",
    "driver",
    "waive",
    "paused",
    "upgradeAt",
    "startWithin",
    "stableFor",
    "deferAfter",
    "failAfter",
    "failureLimit",
    "restartTolerance",
    "approval",
    "groups",
    "soak",
    "maxConcurrent",
    "maxFailures",
    "maxDeferred",
    "blocked",
    "follow",
    "minAge",
];

/// An event lists at most this many changes.
const MAX_LISTED_CHANGES: usize = 40;

/// The differences between two fleets.
#[derive(Debug, Default, PartialEq)]
pub struct FleetDiff {
    pub weakened: Vec<WeakenedGuard>,
    /// A description of each change that weakens no guard.
    pub changes: Vec<String>,
    /// Maps the old name of each rollout that both fleets have to its new name.
    pub kept_rollouts: BTreeMap<RolloutName, RolloutName>,
}

/// A guard that restricts one rollout less than it did before the edit.
#[derive(Clone, Debug, PartialEq)]
pub struct WeakenedGuard {
    pub rollout: RolloutName,
    /// The guard's name in `removed`, such as `freeze/sale`.
    pub id: String,
    pub text: String,
    pub consent: Consent,
}

/// Whether the new fleet file confirms that a guard is meant to be weaker.
#[derive(Clone, Debug, PartialEq)]
pub enum Consent {
    /// Confirmed by an explicit value or by `removed`. A truncated file cannot produce either.
    Given,
    /// Listing the guard in `removed` would confirm the change.
    NeedsRemoved,
    /// Writing this key and value would confirm the change.
    NeedsLine(String),
    /// `removed` listed the guard while the guard was still in force, so that item is left over from an earlier edit.
    LeftOver,
}

/// Collects the weakened guards of one rollout.
struct GuardCollector<'a> {
    rollout: &'a RolloutName,
    /// The fleet after the edit.
    fleet: &'a FleetSpecSummary,
    weakened: &'a mut Vec<WeakenedGuard>,
}

impl GuardCollector<'_> {
    fn is_truncated_selector(&self, old: &Selector, new: &Selector) -> bool {
        new.is_truncation_of(old, self.fleet.clusters.values().map(|cluster| cluster.labels.as_ref()))
    }

    fn add(&mut self, id: String, text: String, consent: Consent) {
        self.weakened.push(WeakenedGuard { rollout: self.rollout.clone(), id, text, consent });
    }
}

impl WeakenedGuard {
    /// Whether these items of [`FleetSpecSummary::removed`] cover this guard.
    fn is_among(&self, removed: &BTreeSet<String>) -> bool {
        let kind = self.id.split('/').next().unwrap_or_default();
        [kind, &self.id].iter().any(|id| removed.contains(*id) || removed.contains(&format!("{}:{id}", self.rollout)))
    }
}

/// Compares two fleets. Freezes that have ended by `now` are ignored.
pub fn compare(old: &FleetSpecSummary, new: &FleetSpecSummary, now: Timestamp) -> FleetDiff {
    let clusters = ClusterPairs::of(old, new);
    let rollouts = RolloutPair::all(old, new);
    let mut weakened = Vec::new();
    for pair in &rollouts {
        let mut guards = GuardCollector { rollout: pair.name, fleet: new, weakened: &mut weakened };
        fleet_guards::compare(old, new, pair, &clusters, now, &mut guards);
        rollout_guards::compare(old, new, pair, &clusters, now, &mut guards);
    }
    let newly_removed = &new.removed - &old.removed;
    for guard in weakened.iter_mut().filter(|guard| guard.consent != Consent::Given) {
        if guard.is_among(&newly_removed) {
            guard.consent = Consent::Given;
        } else if guard.consent == Consent::NeedsRemoved && new.removed.contains(&guard.id) {
            guard.consent = Consent::LeftOver;
        }
    }
    let kept = rollouts.iter().filter(|pair| pair.old.is_some());
    FleetDiff {
        changes: describe::describe_changes(old, new, &rollouts, &clusters, &weakened),
        weakened,
        kept_rollouts: kept.map(|pair| (pair.old_name.clone(), pair.name.clone())).collect(),
    }
}

impl FleetDiff {
    /// Each change once, starting with the weakened guards.
    pub fn lines(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let all = self.weakened.iter().map(|guard| &guard.text).chain(&self.changes);
        all.map(String::as_str).filter(|line| seen.insert(*line)).collect()
    }

    /// The message of the event that records the edit.
    pub fn message(&self) -> String {
        let lines = self.lines();
        let mut shown: Vec<_> = lines.iter().take(MAX_LISTED_CHANGES).map(|line| one_line(line)).collect();
        match lines.len() {
            0 => shown.push("the text of the fleet file has changed, and its meaning has not".into()),
            1..=MAX_LISTED_CHANGES => {}
            count => shown.push(format!("and {} more changes", count - MAX_LISTED_CHANGES)),
        }
        shown.join("; ")
    }
}
