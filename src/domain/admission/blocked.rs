//! `blocked`: halts a run whose version or hop must not be installed.

use std::collections::BTreeSet;

use super::{AdmissionState, run_index::RunIndex};
use crate::domain::{
    spec::rollout::RolloutSpec,
    types::{
        names::{UpgradeId, short_list},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::Phase,
};

/// The first of the spec's version and hops that is blocked.
pub(super) fn blocked_version(spec: &RolloutSpec) -> Option<&Version> {
    [&spec.version].into_iter().chain(&spec.via).find(|version| spec.is_blocked(version))
}

impl AdmissionState {
    /// The halt of a run that has a blocked version. It names the clusters that have such a version.
    pub(super) fn blocked_halt(&self, index: &RunIndex) -> Option<Wait> {
        let spec = &index.spec;
        let version = spec.variants.iter().chain([spec]).find_map(|variant| blocked_version(variant))?;
        let mut clusters = BTreeSet::new();
        for upgrade in self.state.upgrades_of(&spec.name).filter(|upgrade| upgrade.is_shown()) {
            // An attempt that is in flight, or has failed, may have moved only some of its pods.
            let moved_to = upgrade.attempt().filter(|_| upgrade.in_flight().is_some() || upgrade.failure().is_some());
            let is_rolled_back = upgrade.phase() == Phase::RolledBack;
            let mut versions =
                upgrade.running.iter().chain(moved_to.filter(|_| !is_rolled_back).map(|attempt| &attempt.to));
            if versions.any(|version| spec.is_blocked(version)) {
                clusters.insert(&upgrade.id.cluster);
            }
        }
        let message = if clusters.is_empty() {
            format!("version {version} is blocked in the fleet file; no cluster has it")
        } else {
            format!("version {version} is blocked in the fleet file; these clusters have it: {}", short_list(clusters))
        };
        Some(Wait::new(Reason::Blocked, message))
    }

    /// Whether fleetup has set the target to a version that is blocked now, or that has halted an earlier run.
    pub(super) fn is_set_to_bad_version(&self, index: &RunIndex, id: &UpgradeId) -> bool {
        let Some(change) = self.state.upgrades.get(id).and_then(|upgrade| upgrade.last_change.as_ref()) else {
            return false;
        };
        let mut bad_runs = self.state.runs.get(&id.rollout).into_iter().flat_map(|run| &run.earlier.bad);
        index.spec.is_blocked(&change.to) || bad_runs.any(|bad| bad.number == change.run)
    }
}
