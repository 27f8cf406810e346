//! Renamed rollouts and clusters. A rename must not lift a pause, an abort, a halt or a skip.

use std::collections::{BTreeMap, HashSet};

use super::AdmissionState;
use crate::domain::{
    run::Run,
    spec::fleet::{FleetSpec, RolloutMembers},
    types::{
        names::{ClusterName, RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Upgrade, UpgradeState},
};

impl AdmissionState {
    /// The runs of the rollouts that have left the fleet file, and whose targets `rollout` has taken over.
    pub(super) fn predecessors<'a>(
        &self,
        rollout: &RolloutMembers,
        fleet: &FleetSpec,
        stored_runs: &'a BTreeMap<RolloutName, Run>,
    ) -> Vec<&'a Run> {
        let is_new = stored_runs.get(&rollout.spec.name).is_none_or(|run| !run.listed);
        let has_left = |run: &Run| fleet.rollouts.iter().all(|listed| listed.spec.name != run.rollout);
        // A rename can also take two edits: the first adds the new name, and the second drops the old name.
        let is_candidate = |run: &Run| is_new || (run.listed && run.version == rollout.spec.version);
        let mut predecessors: Vec<_> =
            stored_runs.values().filter(|run| run.renamed_to.is_none() && has_left(run) && is_candidate(run)).collect();
        if predecessors.is_empty() {
            return predecessors;
        }

        let members: HashSet<_> =
            rollout.members.iter().map(|member| (&member.id.cluster, &member.id.target)).collect();
        let targets: HashSet<_> = rollout.members.iter().map(|member| &member.id.target).collect();
        let is_taken_over = |old: &UpgradeId| {
            // The cluster may have been renamed in the same edit.
            let has_cluster_left =
                fleet.summary.as_ref().is_some_and(|summary| !summary.clusters.contains_key(&old.cluster));
            let mut same_targets = targets.iter().filter(|target| target.includes(&old.target));
            same_targets.any(|target| has_cluster_left || members.contains(&(&old.cluster, *target)))
        };
        predecessors.retain(|run| self.state.upgrades_of(&run.rollout).any(|upgrade| is_taken_over(&upgrade.id)));
        predecessors
    }

    pub(super) fn index_unlisted_skip(&mut self, upgrade: &Upgrade) {
        let id = &upgrade.id;
        let is_member = || self.run_index(&id.rollout).is_some_and(|index| index.positions.contains_key(id));
        if upgrade.omission() == Some(Omission::Skipped) && !is_member() {
            self.unlisted_skips.insert(id.clone());
        } else {
            self.unlisted_skips.remove(id);
        }
    }

    /// The skip that a person gave for this target and version, under a name that has left the fleet file.
    pub(super) fn inherited_skip(&self, upgrade: &Upgrade) -> Option<Wait> {
        if !matches!(upgrade.state(), UpgradeState::Waiting(_)) || upgrade.retry().is_some() {
            return None;
        }
        let id = &upgrade.id;
        let same_name = self.unlisted_skips.iter().filter(|skipped| skipped.target == id.target);
        let skipped = same_name.filter_map(|skipped| self.state.upgrades.get(skipped)).find(|skipped| {
            let is_other_object = matches!((&upgrade.target_uid, &skipped.target_uid), (Some(a), Some(b)) if a != b);
            skipped.to == upgrade.to && !is_other_object && self.is_same_cluster(&id.cluster, &skipped.id.cluster)
        })?;
        let UpgradeId { rollout, cluster, .. } = &skipped.id;
        let message = format!("{}, as cluster {cluster} of rollout {rollout}", skipped.waits().next()?.message);
        Some(Wait::new(Reason::Skipped, message))
    }

    /// Whether two names stand for one cluster: by its identity if both identities are known, and else by its address.
    fn is_same_cluster(&self, a: &ClusterName, b: &ClusterName) -> bool {
        if a == b {
            return true;
        }
        let Some(a) = self.state.clusters.get(a) else { return false };
        let Some(b) = self.state.clusters.get(b) else { return false };
        match (&a.identities.known, &b.identities.known) {
            (Some(a), Some(b)) => a.is_same(b),
            _ => !a.address.is_empty() && a.address == b.address,
        }
    }
}
