//! The earlier fleets that an edit is compared with. A removed guard stays removed, however many edits follow, until it
//! is back, the file says that it is meant to go, or a person resumes the rollout.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Consent, FleetDiff, FleetSpecSummary, WeakenedGuard, compare};
use crate::domain::{schedule::time_after, types::names::RolloutName};

/// A file that was cut short retires rollouts and clusters. One that comes back within this time must bring its guards.
const RETIRED_FOR: Duration = Duration::from_hours(7 * 24);
const MAX_RETIRED: usize = 16;
/// A message names this many guards.
const NAMED: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardBaselines {
    pub in_force: Option<Arc<FleetSpecSummary>>,
    earlier: Vec<Baseline>,
}

/// An earlier fleet that has guards which the one in force lacks, or rollouts or clusters that have been retired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Baseline {
    fleet: Arc<FleetSpecSummary>,
    /// When it was replaced, or last paused a rollout.
    needed_at: Timestamp,
    /// The rollouts that have lost nothing of it, or that a person has resumed.
    settled: BTreeSet<RolloutName>,
    /// What later files have said outright. Such a line need not stay in the file.
    removed: BTreeSet<String>,
    /// The rollouts that it pauses.
    paused: BTreeSet<RolloutName>,
}

impl Baseline {
    fn new(fleet: Arc<FleetSpecSummary>, needed_at: Timestamp) -> Self {
        let (settled, removed, paused) = Default::default();
        Self { fleet, needed_at, settled, removed, paused }
    }

    /// Returns the guards that `new` lacks without consent, and whether this baseline is still needed.
    fn follow(&mut self, new: &FleetSpecSummary, now: Timestamp) -> (Vec<WeakenedGuard>, bool) {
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
        (weakened, !self.paused.is_empty() || (awaits_return && now < time_after(self.needed_at, RETIRED_FOR)))
    }
}

/// The clusters that an edit has dropped, with the freezes, windows and limits that they had.
fn retired_clusters(old: &FleetSpecSummary, new: &FleetSpecSummary) -> Option<FleetSpecSummary> {
    let mut retired = FleetSpecSummary { rollouts: BTreeMap::new(), discovery: Vec::new(), ..old.clone() };
    retired.clusters.retain(|name, _| !new.clusters.contains_key(name));
    let has_guards = !(old.freezes.is_empty() && old.windows.is_empty() && old.limits.is_empty());
    (old.digest != new.digest && has_guards && !retired.clusters.is_empty()).then_some(retired)
}

impl GuardBaselines {
    /// Puts a fleet in force. Returns why each rollout that has lost a guard is paused.
    pub fn apply_edit(&mut self, new: &Arc<FleetSpecSummary>, now: Timestamp) -> BTreeMap<RolloutName, String> {
        if let Some(old) = self.in_force.replace(new.clone()) {
            let retired = retired_clusters(&old, new).map(Arc::new);
            self.earlier.extend([old].into_iter().chain(retired).map(|fleet| Baseline::new(fleet, now)));
        }
        let mut removed = BTreeMap::<_, Vec<_>>::new();
        self.earlier.retain_mut(|baseline| {
            let (guards, is_needed) = baseline.follow(new, now);
            for guard in guards {
                let known = removed.entry(guard.rollout.clone()).or_default();
                if known.iter().all(|other: &WeakenedGuard| other.id != guard.id) {
                    known.push(guard);
                }
            }
            is_needed
        });
        while self.earlier.iter().filter(|baseline| baseline.paused.is_empty()).count() > MAX_RETIRED {
            let oldest = self.earlier.iter().position(|baseline| baseline.paused.is_empty()).unwrap_or_default();
            self.earlier.remove(oldest);
        }
        removed.into_iter().map(|(rollout, guards)| (rollout.clone(), message(&rollout, &guards))).collect()
    }

    /// A person has accepted that the rollout's guards are gone.
    pub fn accept_removed_guards(&mut self, rollout: &RolloutName) {
        for baseline in &mut self.earlier {
            baseline.paused.remove(rollout);
            baseline.settled.insert(rollout.clone());
        }
    }
}

fn message(rollout: &RolloutName, guards: &[WeakenedGuard]) -> String {
    let mut named: Vec<_> = guards.iter().take(NAMED).map(|guard| guard.text.clone()).collect();
    if guards.len() > NAMED {
        named.push(format!("and {} more, which `fleetup history` lists", guards.len() - NAMED));
    }
    let (mut lines, mut ids) = (Vec::new(), Vec::new());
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
    let way_out = if guards.iter().any(|guard| guard.consent == Consent::LeftOver) {
        format!("give `fleetup resume {rollout}`, since the file's `removed` is left over from an earlier edit")
    } else {
        format!("give `fleetup resume {rollout}`, or add {} to the fleet file", lines.join(" and "))
    };
    format!("{}. Put that back; or if it is meant, {way_out}", named.join("; "))
}
