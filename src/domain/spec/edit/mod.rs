//! Edits of the fleet file: what an edit changes, and which guards it removes.

mod baselines;
mod calendar;
mod describe;
mod pairs;
mod rollout;
mod summary;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use self::pairs::{ClusterPairs, RolloutPair};
pub use self::{
    baselines::GuardBaselines,
    summary::{
        CheckSpecSummary, ClusterSpecSummary, FleetSpecSummary, FreezeSpecSummary, LimitSpecSummary, MethodSpecSummary,
        RolloutSpecSummary, SettingSummary, WaveSpecSummary, WindowSpecSummary,
    },
};
use crate::domain::types::{names::RolloutName, selector::Selector, wait::one_line};

/// What may stand before the `/` of an item of `removed`.
pub const GUARD_KINDS: [&str; 27] = [
    "freeze",
    "limit",
    "window",
    "wave",
    "check",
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
    "soak",
    "maxConcurrent",
    "maxFailures",
    "maxDeferred",
];

/// An event names this many changes.
const DESCRIBED: usize = 40;

/// What differs between two fleets.
#[derive(Debug, Default, PartialEq)]
pub struct FleetDiff {
    pub weakened: Vec<WeakenedGuard>,
    /// Every other change, in words.
    pub changes: Vec<String>,
    /// The new name of each rollout of the old fleet that is still there.
    pub kept_rollouts: BTreeMap<RolloutName, RolloutName>,
}

/// A guard that holds one rollout back less than it did.
#[derive(Clone, Debug, PartialEq)]
pub struct WeakenedGuard {
    pub rollout: RolloutName,
    /// As `removed` names it, such as `freeze/sale`.
    pub id: String,
    pub text: String,
    pub consent: Consent,
}

/// Whether the new file says that a guard is meant to be weaker.
#[derive(Clone, Debug, PartialEq)]
pub enum Consent {
    /// By a value or by `removed`, which a file that was cut short cannot have.
    Given,
    /// `removed` would give it.
    NeedsRemoved,
    /// This key and value would give it.
    NeedsLine(String),
    /// `removed` had the guard while it was still in force, so that line is left over from an earlier edit.
    LeftOver,
}

/// Collects the weakened guards of one rollout.
struct GuardCollector<'a> {
    rollout: &'a RolloutName,
    /// After the edit.
    fleet: &'a FleetSpecSummary,
    weakened: &'a mut Vec<WeakenedGuard>,
}

impl GuardCollector<'_> {
    fn has_lost_part(&self, old: &Selector, new: &Selector) -> bool {
        new.is_truncation_of(old, self.fleet.clusters.values().map(|cluster| &cluster.labels))
    }

    fn add(&mut self, id: String, text: String, consent: Consent) {
        self.weakened.push(WeakenedGuard { rollout: self.rollout.clone(), id, text, consent });
    }
}

impl WeakenedGuard {
    /// Whether one of these [`FleetSpecSummary::removed`] covers it.
    fn is_among(&self, removed: &BTreeSet<String>) -> bool {
        let kind = self.id.split('/').next().unwrap_or_default();
        [kind, &self.id].iter().any(|id| removed.contains(*id) || removed.contains(&format!("{}:{id}", self.rollout)))
    }
}

/// Compares two fleets. `now` tells which freezes have ended.
pub fn compare(old: &FleetSpecSummary, new: &FleetSpecSummary, now: Timestamp) -> FleetDiff {
    let clusters = ClusterPairs::of(old, new);
    let rollouts = RolloutPair::all(old, new);
    let mut weakened = Vec::new();
    for pair in &rollouts {
        let mut report = GuardCollector { rollout: pair.name, fleet: new, weakened: &mut weakened };
        calendar::compare(old, new, pair, &clusters, now, &mut report);
        rollout::compare(old, new, pair, &clusters, now, &mut report);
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
        changes: describe::changes(old, new, &rollouts, &clusters, &weakened),
        weakened,
        kept_rollouts: kept.map(|pair| (pair.old_name.clone(), pair.name.clone())).collect(),
    }
}

impl FleetDiff {
    /// Each change once, weakened guards first.
    pub fn lines(&self) -> Vec<&str> {
        let mut seen = BTreeSet::new();
        let all = self.weakened.iter().map(|guard| &guard.text).chain(&self.changes);
        all.map(String::as_str).filter(|line| seen.insert(*line)).collect()
    }

    /// The message of an event.
    pub fn message(&self) -> String {
        let lines = self.lines();
        let mut shown: Vec<_> = lines.iter().take(DESCRIBED).map(|line| one_line(line)).collect();
        match lines.len() {
            0 => shown.push("the text of the fleet file has changed, and its meaning has not".into()),
            1..=DESCRIBED => {}
            count => shown.push(format!("and {} more changes", count - DESCRIBED)),
        }
        shown.join("; ")
    }
}
