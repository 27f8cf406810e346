//! Drops the records of removed targets and clusters, through the actors that own them.

use std::collections::BTreeMap;

use actix::{Context, Handler, Message};

use super::Supervisor;
use crate::{
    actors::cluster::ForgetUpgrades,
    domain::{
        events::change::Change,
        types::names::{ClusterName, UpgradeId},
    },
};

/// Drops the records of targets and clusters that have been gone for the whole of `retention`.
#[derive(Message)]
#[rtype("()")]
pub struct Prune {
    pub upgrades: Vec<UpgradeId>,
    pub clusters: Vec<ClusterName>,
}

impl Handler<Prune> for Supervisor {
    type Result = ();

    fn handle(&mut self, Prune { upgrades, clusters }: Prune, ctx: &mut Context<Self>) {
        // While a fleet file is being applied, a cluster that it adds back has no actor yet, and must not be dropped.
        if !self.is_in_force {
            return;
        }
        let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
        for id in upgrades {
            by_cluster.entry(id.cluster.clone()).or_default().push(id);
        }
        let mut changes = Vec::new();
        for (name, ids) in by_cluster {
            match self.clusters.get(&name) {
                Some(cluster) => cluster.actor.actor_ref.tell(ForgetUpgrades(ids)),
                None => changes.extend(ids.into_iter().map(Change::ForgetUpgrade)),
            }
        }
        changes
            .extend(clusters.into_iter().filter(|name| !self.clusters.contains_key(name)).map(Change::ForgetCluster));
        self.services.save_later(changes, ctx);
    }
}
