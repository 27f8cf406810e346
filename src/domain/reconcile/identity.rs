//! Records which cluster answers a probe, and resets the upgrades when another cluster replaces it.

use std::sync::Arc;

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::{Change, Event},
    types::{
        cluster_identity::{ClusterIdentity, IdentityHistory},
        wait::Wait,
    },
    upgrade::UpgradeEvent,
};

impl ClusterReconciler {
    pub fn inherit_identities(&mut self, identities: IdentityHistory, now: Timestamp) -> Vec<Change> {
        self.edit_cluster(now, |cluster| cluster.identities = identities)
    }

    /// Records the server's version, or why it could not be read, and the identity of the cluster that answered.
    pub fn record_probe(
        &mut self,
        server_version: Result<String, Wait>,
        identity: Option<ClusterIdentity>,
        hub_object: Option<&String>,
        is_new_cluster: bool,
        now: Timestamp,
    ) -> Vec<Change> {
        if is_new_cluster {
            Arc::make_mut(&mut self.cluster).identities.replacement = identity.map(Box::new);
            return self.accept_replacement(now);
        }
        self.edit_cluster(now, |cluster| {
            cluster.record_probe(server_version);
            if let Some(identity) = identity {
                cluster.identities.observe(identity, hub_object);
            }
        })
    }

    /// If the context points to another cluster, accepts that cluster and forgets what was known about the old targets.
    pub(super) fn accept_replacement(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(replacement) = self.cluster.identities.replacement.clone() else { return Vec::new() };
        let mut changes = self.edit_cluster(now, |cluster| {
            cluster.identities.accept_replacement();
            cluster.components.clear();
        });
        let cluster = Some(self.cluster.name.clone());
        let message = format!("the cluster is now {replacement}");
        changes.push(Change::Event(Event { cluster, message, ..Event::new(now, "Identity", None) }));
        for id in self.upgrades.keys().cloned().collect::<Vec<_>>() {
            changes.extend(self.edit(&id, now, |upgrade| upgrade.transition(UpgradeEvent::ClusterReplaced, now)));
        }
        changes.extend(self.sync_upgrades(now));
        changes
    }
}
