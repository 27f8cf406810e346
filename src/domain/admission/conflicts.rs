//! Conflicts: two upgrades that would write to the same Kubernetes object, through two rollouts or two cluster entries.

use std::{collections::HashMap, sync::Arc};

use super::AdmissionState;
use crate::domain::{
    types::{
        names::UpgradeId,
        wait::{Reason, Wait},
    },
    upgrade::{Phase, Upgrade},
};

/// The writers of each object, by the object's UID.
pub(super) type TargetWriters = HashMap<Arc<str>, Vec<TargetWriter>>;

/// An upgrade that has yet to write to its target, or is writing.
#[derive(Debug, PartialEq)]
pub(super) struct TargetWriter {
    id: UpgradeId,
    /// The target has not been probed in this run, and may turn out to be on the version already.
    is_unprobed: bool,
}

/// The UIDs of the objects that an upgrade writes to: its target's workloads, or else the target itself.
fn written_uids(upgrade: &Upgrade) -> impl Iterator<Item = &Arc<str>> {
    let target = upgrade.target_uid.as_ref().filter(|_| upgrade.workloads.is_empty());
    upgrade.workloads.values().chain(target)
}

impl AdmissionState {
    /// Call this before `self.state` gets the new upgrade: the old upgrade says which UIDs the target had.
    pub(super) fn index_writer(&mut self, upgrade: &Upgrade) {
        let id = &upgrade.id;
        if let Some(known) = self.state.upgrades.get(id).cloned() {
            for old_uid in written_uids(&known) {
                if written_uids(upgrade).all(|uid| uid != old_uid) {
                    self.set_writer(old_uid.clone(), id, None);
                }
            }
        }
        for uid in written_uids(upgrade) {
            self.set_writer(uid.clone(), id, self.as_writer(upgrade));
        }
    }

    /// `None` if the upgrade will not write the run's version to its target.
    fn as_writer(&self, upgrade: &Upgrade) -> Option<TargetWriter> {
        let id = &upgrade.id;
        let index = self.run_index(&id.rollout).filter(|index| index.positions.contains_key(id))?;
        let is_unprobed = index.run != upgrade.run || upgrade.phase() == Phase::New;
        let needs_upgrade = upgrade.is_waiting() && upgrade.running.as_ref() != Some(&upgrade.to);
        let writes = upgrade.rollback().is_none() && (is_unprobed || needs_upgrade || upgrade.in_flight().is_some());
        writes.then(|| TargetWriter { id: id.clone(), is_unprobed })
    }

    fn set_writer(&mut self, uid: Arc<str>, id: &UpgradeId, writer: Option<TargetWriter>) {
        let mut writers = self.writers.remove(&uid).unwrap_or_default();
        let old_writer = writers.iter().position(|known| known.id == *id).map(|position| writers.remove(position));
        if old_writer != writer && !writers.is_empty() {
            self.wake.to_refresh.extend(writers.iter().map(|other| other.id.cluster.clone()));
            self.wake.to_refresh.insert(id.cluster.clone());
        }
        if let Some(writer) = writer {
            // Nearly every target has one writer, and `push` alone would allocate room for four.
            writers.reserve_exact(1);
            writers.push(writer);
        }
        if !writers.is_empty() {
            self.writers.insert(uid, writers);
        }
    }

    /// Set while another cluster entry or rollout would write to the same target, and no `after` orders the two.
    /// `from` needs no rule here, because an upgrade that `from` leaves out is not a writer.
    pub(super) fn conflict(&self, upgrade: &Upgrade) -> Option<Wait> {
        let id = &upgrade.id;
        let writers = written_uids(upgrade)
            .filter_map(|uid| self.writers.get(uid))
            .filter(|writers| writers.iter().any(|writer| writer.id == *id))
            .flatten();
        let is_ordered = |other: &UpgradeId| self.comes_after(id, other) || self.comes_after(other, id);
        let others = writers.filter(|other| other.id != *id && !is_ordered(&other.id));
        let other = others.min_by_key(|other| (other.is_unprobed, &other.id))?;
        let UpgradeId { rollout, cluster, target } = &other.id;
        if other.is_unprobed {
            let message =
                format!("rollout {rollout} has the same target in cluster {cluster}, and has not read the target yet");
            return Some(Wait::new(Reason::WaitingForSlot, message));
        }
        let message = if *cluster == id.cluster {
            format!(
                "rollout {rollout} would also upgrade {target}; narrow a selector, or order the two with `after` or `from`"
            )
        } else if let Some(management) = &upgrade.management_cluster
            && !self.run_index(&id.rollout)?.spec.policy.capabilities.whole_cluster
        {
            format!(
                "rollout {rollout} would upgrade the same {target} in management cluster {} for cluster {cluster}; give each cluster its own object, as with `{{{{ cluster.name }}}}` in the driver's `name`",
                management.name
            )
        } else {
            format!(
                "cluster {cluster} leads to the same {target}, which rollout {rollout} would upgrade there; correct a context, or take one entry out"
            )
        };
        Some(Wait::new(Reason::Conflict, message))
    }
}
