//! Upgrades that reach one target by different names: those that conflict, and skips that follow a rename.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use super::AdmissionState;
use crate::domain::{
    types::{
        names::{ClusterName, RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Phase, Upgrade, UpgradeState},
};

#[derive(Debug, Default)]
pub(super) struct Targets {
    /// By the target's UID.
    writers: HashMap<Arc<str>, Vec<Writer>>,
    /// Those that a person has skipped, and that the fleet file no longer has.
    unlisted_skips: BTreeSet<UpgradeId>,
}

/// An upgrade that has yet to write to its target, or is writing.
#[derive(Debug, PartialEq)]
struct Writer {
    id: UpgradeId,
    /// It has not been probed in this run, and may turn out to be on its version.
    is_unseen: bool,
}

impl AdmissionState {
    /// Call it before the ledger's own record of the upgrade is replaced.
    pub(super) fn index_target(&mut self, upgrade: &Upgrade) {
        let id = &upgrade.id;
        let book = self.book(&id.rollout).map(|index| &self.books[index]).filter(|it| it.positions.contains_key(id));
        if book.is_none() && upgrade.omission() == Some(Omission::Skipped) {
            self.targets.unlisted_skips.insert(id.clone());
        } else {
            self.targets.unlisted_skips.remove(id);
        }

        let is_unseen = book.is_some_and(|book| book.run != upgrade.run) || upgrade.phase() == Phase::New;
        let is_due = upgrade.is_waiting() && upgrade.running.as_ref() != Some(&upgrade.to);
        let writes = upgrade.rollback().is_none() && (is_unseen || is_due || upgrade.in_flight().is_some());
        let writer = (book.is_some() && writes).then(|| Writer { id: id.clone(), is_unseen });
        let earlier_uid = self.state.upgrades.get(id).and_then(|known| known.target_uid.clone());
        if let Some(uid) = earlier_uid.filter(|uid| Some(uid) != upgrade.target_uid.as_ref()) {
            self.set_writer(uid, id, None);
        }
        if let Some(uid) = upgrade.target_uid.clone() {
            self.set_writer(uid, id, writer);
        }
    }

    fn set_writer(&mut self, uid: Arc<str>, id: &UpgradeId, writer: Option<Writer>) {
        let mut writers = self.targets.writers.remove(&uid).unwrap_or_default();
        let earlier = writers.iter().position(|it| it.id == *id).map(|index| writers.remove(index));
        if earlier != writer {
            self.wake.to_refresh.extend(writers.iter().map(|other| other.id.cluster.clone()));
            if !writers.is_empty() {
                self.wake.to_refresh.insert(id.cluster.clone());
            }
        }
        writers.reserve_exact(writer.iter().len());
        writers.extend(writer);
        if !writers.is_empty() {
            self.targets.writers.insert(uid, writers);
        }
    }

    fn comes_after(&self, later: &RolloutName, earlier: &RolloutName) -> bool {
        let after = self.book(later).map(|index| self.books[index].rules.after.as_slice()).unwrap_or_default();
        after.iter().any(|name| name == earlier || self.comes_after(name, earlier))
    }

    /// Set while another entry or another rollout would write to the same target, with nothing to put the two in order.
    /// `from` needs no rule here: an upgrade that it leaves out does not write.
    pub(super) fn conflict(&self, upgrade: &Upgrade) -> Option<Wait> {
        let (id, writers) = (&upgrade.id, self.targets.writers.get(upgrade.target_uid.as_ref()?)?);
        writers.iter().find(|writer| writer.id == *id)?;
        let is_ordered =
            |other: &RolloutName| self.comes_after(&id.rollout, other) || self.comes_after(other, &id.rollout);
        let rivals = writers.iter().filter(|other| other.id != *id && !is_ordered(&other.id.rollout));
        let Writer { id: other, is_unseen } = rivals.min_by_key(|other| (other.is_unseen, &other.id))?;
        let UpgradeId { rollout, cluster, target } = other;
        if *is_unseen {
            let message = format!("rollout {rollout} has the same target in cluster {cluster}, and is yet to read it");
            return Some(Wait::new(Reason::WaitingForSlot, message));
        }
        let message = if *cluster == id.cluster {
            format!(
                "rollout {rollout} would also upgrade {target}; narrow a selector, or order the two with `after` or `from`"
            )
        } else {
            format!(
                "cluster {cluster} leads to the same {target}, which rollout {rollout} would upgrade there; correct a context, or take one entry out"
            )
        };
        Some(Wait::new(Reason::Conflict, message))
    }

    fn is_same_cluster(&self, one: &ClusterName, other: &ClusterName) -> bool {
        let (Some(a), Some(b)) = (self.state.clusters.get(one), self.state.clusters.get(other)) else {
            return one == other;
        };
        let identities = a.identities.known.as_ref().zip(b.identities.known.as_ref());
        one == other || identities.map_or(!a.address.is_empty() && a.address == b.address, |(a, b)| a.is_same(b))
    }

    /// The skip that a person gave for this target and version, under a name that has left the fleet file.
    pub(super) fn inherited_skip(&self, upgrade: &Upgrade) -> Option<Wait> {
        if !matches!(upgrade.state(), UpgradeState::Waiting(_)) || upgrade.retry().is_some() {
            return None;
        }
        let id = &upgrade.id;
        let skips = self.targets.unlisted_skips.iter().filter(|other| other.target == id.target);
        let skipped = skips.filter_map(|other| self.state.upgrades.get(other)).find(|other| {
            let is_other_object = upgrade.target_uid.iter().zip(&other.target_uid).any(|(own, other)| own != other);
            other.to == upgrade.to && !is_other_object && self.is_same_cluster(&id.cluster, &other.id.cluster)
        })?;
        let UpgradeId { rollout, cluster, .. } = &skipped.id;
        let message = format!("{}, as cluster {cluster} of rollout {rollout}", skipped.waits().next()?.message);
        Some(Wait::new(Reason::Skipped, message))
    }
}
