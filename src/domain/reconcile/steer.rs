//! A person's command for one upgrade, and the cluster that takes another's place.

use jiff::Timestamp;

use super::ClusterReconciler;
use crate::domain::{
    events::change::{Change, Event},
    steering::{Command, CommandStamp},
    types::{
        cluster_identity::{ClusterIdentity, IdentityHistory},
        names::UpgradeId,
        wait::Wait,
    },
    upgrade::UpgradeEvent,
};

impl ClusterReconciler {
    /// `None` if the command does not fit the upgrade any more.
    pub fn steer(
        &mut self,
        command: &Command,
        id: &UpgradeId,
        occasion: CommandStamp,
        now: Timestamp,
    ) -> Option<Vec<Change>> {
        let mut changes = if command.accepts_identity() { self.accept_replacement(now) } else { Vec::new() };
        if let Ok(event) = command.event_for(self.get(id)?, occasion) {
            changes.extend(self.transition(id, event, now));
        } else if changes.is_empty() {
            return None;
        }
        changes.insert(0, command.event(Some(occasion.run), Some(id)));
        Some(changes)
    }

    pub fn inherit_identities(&mut self, identities: IdentityHistory, now: Timestamp) -> Vec<Change> {
        self.edit_cluster(now, |cluster| cluster.identities = identities)
    }

    /// Takes the server's version or why there is none, and which cluster has answered.
    pub fn record_probe(
        &mut self,
        server_version: Result<String, Wait>,
        identity: Option<ClusterIdentity>,
        hub_object: Option<&String>,
        is_new_cluster: bool,
        now: Timestamp,
    ) -> Vec<Change> {
        if is_new_cluster {
            self.cluster.identities.replacement = identity.map(Box::new);
            return self.accept_replacement(now);
        }
        self.edit_cluster(now, |cluster| {
            cluster.record_probe(server_version);
            if let Some(identity) = identity {
                cluster.identities.observe(identity, hub_object);
            }
        })
    }

    /// From now on the entry stands for the cluster that its context has been found to lead to, if that is another.
    fn accept_replacement(&mut self, now: Timestamp) -> Vec<Change> {
        let Some(replacement) = self.cluster.identities.replacement.clone() else { return Vec::new() };
        let mut changes = self.edit_cluster(now, |cluster| {
            cluster.identities.accept_replacement();
            cluster.components.clear();
        });
        let (cluster, message) = (Some(self.cluster.name.clone()), format!("the cluster is now {replacement}"));
        changes.push(Change::Event(Event { cluster, message, ..Event::new(now, "Identity", None) }));
        for id in self.upgrades.keys().cloned().collect::<Vec<_>>() {
            changes.extend(self.edit(&id, now, |upgrade| upgrade.transition(UpgradeEvent::ClusterReplaced, now)));
        }
        changes.extend(self.sync_upgrades(now));
        changes
    }
}
