//! The earlier fleets that an edit is compared with. A removed guard pauses its rollout, however many edits follow,
//! until the guard is restored, the fleet file confirms the removal, or a person resumes the rollout.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Consent, FleetDiff, FleetSpecSummary, WeakenedGuard, compare};
use crate::domain::{schedule::time_after, types::names::RolloutName};

/// A truncated fleet file retires rollouts and clusters. A rollout or cluster that returns within this time must still
/// have its guards.
const RETIRED_RETENTION: Duration = Duration::from_hours(7 * 24);
/// How many baselines that pause no rollout are kept.
const MAX_RETIRED_BASELINES: usize = 16;
/// A pause message names at most this many guards.
const MAX_NAMED_GUARDS: usize = 4;

/// The fleet in force, and the earlier fleets that still have to be compared with each edit.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardBaselines {
    pub in_force: Option<Arc<FleetSpecSummary>>,
    earlier: Vec<Baseline>,
}

/// An earlier fleet that has guards which the fleet in force lacks, or has rollouts or clusters that were retired
/// since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Baseline {
    fleet: Arc<FleetSpecSummary>,
    /// When this fleet was replaced, or when it last paused a rollout.
    needed_at: Timestamp,
    /// The rollouts that still have all guards of this fleet, or that a person has resumed.
    settled: BTreeSet<RolloutName>,
    /// The removals that later files have confirmed. They are kept here so that the line need not stay in the file.
    removed: BTreeSet<String>,
    /// The rollouts that are paused because they lack a guard of this fleet.
    paused: BTreeSet<RolloutName>,
}

impl Baseline {
    fn new(fleet: Arc<FleetSpecSummary>, needed_at: Timestamp) -> Self {
        Self { fleet, needed_at, settled: BTreeSet::new(), removed: BTreeSet::new(), paused: BTreeSet::new() }
    }

    /// Returns the guards that `new` lacks without consent, and whether this baseline is still needed.
    fn compare_with(&mut self, new: &FleetSpecSummary, now: Timestamp) -> (Vec<WeakenedGuard>, bool) {
        if !self.fleet.removed.is_subset(&new.removed) {
            Arc::make_mut(&mut self.fleet).removed.retain(|item| new.removed.contains(item));
        }
        let FleetDiff { mut weakened, kept_rollouts, .. } = compare(&self.fleet, new, now);
        self.removed.extend(&new.removed - &self.fleet.removed);
        for (old_name, name) in &kept_rollouts {
            if self.settled.contains(old_name) {
                self.settled.insert(name.clone());
            }
        }
        weakened.retain(|guard| guard.consent != Consent::Given);
        weakened.retain(|guard| !self.settled.contains(&guard.rollout) && !guard.is_among(&self.removed));
        self.paused = weakened.iter().map(|guard| guard.rollout.clone()).collect();
        for (old_name, name) in kept_rollouts.iter().filter(|(_, name)| !self.paused.contains(*name)) {
            self.settled.extend([old_name.clone(), name.clone()]);
        }
        if !self.paused.is_empty() {
            self.needed_at = now;
        }
        let awaits_return = if self.fleet.rollouts.is_empty() {
            self.fleet.clusters.keys().any(|name| !new.clusters.contains_key(name))
        } else {
            self.fleet.rollouts.keys().any(|name| !self.settled.contains(name) && !kept_rollouts.contains_key(name))
        };
        let is_retained = awaits_return && now < time_after(self.needed_at, RETIRED_RETENTION);
        (weakened, !self.paused.is_empty() || is_retained)
    }
}

/// The clusters that an edit has dropped, with the freezes, windows and limits that applied to them.
fn retired_clusters(old: &FleetSpecSummary, new: &FleetSpecSummary) -> Option<FleetSpecSummary> {
    let mut retired = FleetSpecSummary { rollouts: BTreeMap::new(), discovery: Vec::new(), ..old.clone() };
    retired.clusters.retain(|name, _| !new.clusters.contains_key(name));
    let has_guards = !(old.freezes.is_empty() && old.windows.is_empty() && old.limits.is_empty());
    (old.digest != new.digest && has_guards && !retired.clusters.is_empty()).then_some(retired)
}

impl GuardBaselines {
    /// Puts a fleet in force. Returns the pause message of each rollout that has lost a guard.
    pub fn apply_edit(&mut self, new: &Arc<FleetSpecSummary>, now: Timestamp) -> BTreeMap<RolloutName, String> {
        if let Some(old) = self.in_force.replace(new.clone()) {
            let retired = retired_clusters(&old, new);
            self.earlier.push(Baseline::new(old, now));
            if let Some(retired) = retired {
                self.earlier.push(Baseline::new(Arc::new(retired), now));
            }
        }
        let mut removed = BTreeMap::<_, Vec<_>>::new();
        self.earlier.retain_mut(|baseline| {
            let (guards, is_needed) = baseline.compare_with(new, now);
            for guard in guards {
                let known = removed.entry(guard.rollout.clone()).or_default();
                if known.iter().all(|other: &WeakenedGuard| other.id != guard.id) {
                    known.push(guard);
                }
            }
            is_needed
        });
        while self.earlier.iter().filter(|baseline| baseline.paused.is_empty()).count() > MAX_RETIRED_BASELINES {
            let oldest = self.earlier.iter().position(|baseline| baseline.paused.is_empty()).unwrap_or_default();
            self.earlier.remove(oldest);
        }
        removed.into_iter().map(|(rollout, guards)| (rollout.clone(), pause_message(&rollout, &guards))).collect()
    }

    /// Records that a person has accepted the loss of the rollout's guards.
    pub fn accept_removed_guards(&mut self, rollout: &RolloutName) {
        for baseline in &mut self.earlier {
            baseline.paused.remove(rollout);
            baseline.settled.insert(rollout.clone());
        }
    }
}

/// Names the guards that a rollout has lost, and says how to restore them or confirm their removal.
fn pause_message(rollout: &RolloutName, guards: &[WeakenedGuard]) -> String {
    let mut named: Vec<_> = guards.iter().take(MAX_NAMED_GUARDS).map(|guard| guard.text.clone()).collect();
    if guards.len() > MAX_NAMED_GUARDS {
        named.push(format!("and {} more, which `fleetup history` lists", guards.len() - MAX_NAMED_GUARDS));
    }
    let mut lines = Vec::new();
    let mut ids = Vec::new();
    for guard in guards {
        match &guard.consent {
            Consent::NeedsLine(line) => lines.push(format!("`{line}` in its place")),
            Consent::NeedsRemoved => ids.push(guard.id.as_str()),
            Consent::Given | Consent::LeftOver => {}
        }
    }
    if !ids.is_empty() {
        lines.push(format!("`removed: [{}]`", ids.join(", ")));
    }
    let how_to_confirm = if guards.iter().any(|guard| guard.consent == Consent::LeftOver) {
        format!("run `fleetup resume {rollout}`, since the file's `removed` is left over from an earlier edit")
    } else {
        format!("run `fleetup resume {rollout}`, or add {} to the fleet file", lines.join(" and "))
    };
    format!("{}. Undo that change; or if it is intended, {how_to_confirm}", named.join("; "))
}
