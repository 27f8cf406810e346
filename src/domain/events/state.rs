//! The present as the store has it. Readers keep a copy current by applying each committed change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::change::Change;
use crate::domain::{
    health::Condition,
    run::Run,
    schedule::time_after,
    spec::{config_revision::ConfigRevisionHistory, edit::GuardBaselines, selector_matches::MatchesByRollout},
    steering::Note,
    types::{
        cluster_identity::{ClusterIdentity, IdentityHistory},
        names::{ClusterName, Labels, RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Upgrade, orphan::StoreTrust},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterState {
    pub name: ClusterName,
    /// In the fleet file, or gone from it with an attempt still in flight or a target still held.
    pub listed: bool,
    pub labels: Labels,
    /// `None` until the first probe.
    pub reachable: Option<bool>,
    /// Why it is unreachable.
    pub message: String,
    pub kubernetes_version: Option<String>,
    pub components: BTreeMap<String, Vec<Condition>>,
    #[serde(default)]
    pub matches: MatchesByRollout,
    #[serde(default)]
    pub identities: IdentityHistory,
    /// Equal for two entries with the same kubeconfig and context.
    #[serde(default)]
    pub address: String,
}

impl ClusterState {
    /// Takes the server's version, or why there is none.
    pub fn record_probe(&mut self, probe: Result<String, Wait>) {
        self.reachable = Some(probe.is_ok());
        match probe {
            Ok(version) => (self.kubernetes_version, self.message) = (Some(version), String::new()),
            Err(wait) => self.message = wait.message,
        }
    }

    pub fn new(name: ClusterName) -> Self {
        Self {
            name,
            listed: true,
            labels: Labels::new(),
            reachable: None,
            message: String::new(),
            kubernetes_version: None,
            components: BTreeMap::new(),
            matches: MatchesByRollout::new(),
            identities: IdentityHistory::default(),
            address: String::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// Set by `pause --all`.
    pub paused: Option<Note>,
    pub trust: StoreTrust,
    pub config_revisions: ConfigRevisionHistory,
    pub baselines: Arc<GuardBaselines>,
    /// The latest run of each rollout.
    pub runs: BTreeMap<RolloutName, Run>,
    pub clusters: BTreeMap<ClusterName, Arc<ClusterState>>,
    /// The latest upgrade of each target.
    pub upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
}

impl State {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Run(run) => drop(self.runs.insert(run.rollout.clone(), Run::clone(run))),
            Change::Cluster(cluster) => drop(self.clusters.insert(cluster.name.clone(), cluster.clone())),
            Change::Upgrade(upgrade) => drop(self.upgrades.insert(upgrade.id.clone(), upgrade.clone())),
            Change::PauseAll(note) => self.paused.clone_from(note),
            Change::Trust(trust) => self.trust.clone_from(trust),
            Change::ConfigRevisions(editions) => self.config_revisions.clone_from(editions),
            Change::Baselines(baselines) => self.baselines.clone_from(baselines),
            Change::ForgetUpgrade(id) => drop(self.upgrades.remove(id)),
            Change::ForgetCluster(name) => {
                for id in self.for_cluster(name).upgrades.keys() {
                    self.upgrades.remove(id);
                }
                self.clusters.remove(name);
            }
            Change::WithdrawAttempt(_)
            | Change::Version(_)
            | Change::Count(_)
            | Change::Event(_)
            | Change::Notification(_) => {}
        }
    }

    /// One cluster's record and its upgrades.
    pub fn for_cluster(&self, cluster: &ClusterName) -> Self {
        let upgrades = self.runs.keys().flat_map(|rollout| self.upgrades_in(rollout, cluster));
        Self {
            clusters: self.clusters.get(cluster).map(|it| (cluster.clone(), it.clone())).into_iter().collect(),
            upgrades: upgrades.map(|upgrade| (upgrade.id.clone(), upgrade.clone())).collect(),
            ..Self::default()
        }
    }

    /// Whether the status shows the upgrade, or a present run still goes by its failure or its skip.
    fn needs(&self, upgrade: &Upgrade) -> bool {
        let is_current = self.runs.get(&upgrade.id.rollout).is_some_and(|run| run.listed && run.number == upgrade.run);
        let is_skipped = upgrade.omission() == Some(Omission::Skipped);
        upgrade.is_shown() || (is_current && (upgrade.counts_as_failure() || is_skipped))
    }

    /// The clusters that have left the fleet file, and none of whose upgrades is needed.
    pub fn removable_clusters(&self) -> Vec<ClusterName> {
        let unlisted = self.clusters.values().filter(|cluster| !cluster.listed);
        let gone =
            unlisted.filter(|cluster| !self.for_cluster(&cluster.name).upgrades.values().any(|it| self.needs(it)));
        gone.map(|cluster| cluster.name.clone()).collect()
    }

    /// The upgrades that the fleet file has not asked for since before `cutoff`, and that are not needed.
    pub fn removable_upgrades(&self, cutoff: Timestamp) -> Vec<UpgradeId> {
        let old = self.upgrades.values().filter(|upgrade| upgrade.unlisted_at.is_some_and(|at| at < cutoff));
        old.filter(|upgrade| !self.needs(upgrade)).map(|upgrade| upgrade.id.clone()).collect()
    }

    /// Whether any entry leads to this cluster, or has before.
    pub fn has_seen(&self, identity: &ClusterIdentity) -> bool {
        self.clusters.values().any(|cluster| cluster.identities.has_seen(identity))
    }

    /// What is known of a kubeconfig and context under any entry's name, so that a rename accepts no other cluster.
    pub fn identities_at(&self, address: &str) -> Option<IdentityHistory> {
        let same = self.clusters.values().filter(|it| it.address == address && it.identities.known.is_some());
        same.max_by_key(|cluster| cluster.listed).map(|cluster| cluster.identities.clone())
    }

    /// It has seen no more than a first run of anything, and nobody has vouched for it.
    pub fn is_new(&self) -> bool {
        self.trust == StoreTrust::Untested && self.runs.values().all(|run| run.number.0 == 1)
    }

    /// Why nothing starts: the kill switch, or another store's unfinished work.
    pub fn fleet_pause_note(&self) -> Option<&Note> {
        self.paused.as_ref().or(if let StoreTrust::Withheld(note) = &self.trust { Some(note) } else { None })
    }

    /// `at`, or just after the rollout's last pause, abort or rollback if that was dated by a clock that is ahead. The
    /// later of a stop and a rollback wins, so their dates have to keep their order.
    pub fn next_steering_time(&self, rollout: &RolloutName, at: Timestamp) -> Timestamp {
        let whole = self.runs.get(rollout).into_iter().flat_map(Run::steered_at);
        let recalls = self
            .upgrades_of(rollout)
            .filter_map(|it| Some(it.rollback().or_else(|| it.active_attempt()?.next_rollback.as_ref())?.note.at));
        whole.chain(recalls).map(|it| time_after(it, Duration::from_nanos(1))).fold(at, Timestamp::max)
    }

    pub fn kill_switch(&self) -> Option<Wait> {
        self.paused.as_ref().and_then(|_| self.fleet_hold())
    }

    pub fn fleet_hold(&self) -> Option<Wait> {
        let message = |note| format!("everything was paused {note}; go on with `fleetup resume --all`");
        self.fleet_pause_note().map(|note| Wait::new(Reason::Paused, message(note)))
    }

    pub fn upgrades_in<'a>(
        &'a self,
        rollout: &'a RolloutName,
        cluster: &'a ClusterName,
    ) -> impl Iterator<Item = &'a Arc<Upgrade>> {
        let first = UpgradeId { rollout: rollout.clone(), cluster: cluster.clone(), target: "".into() };
        let is_there = move |id: &UpgradeId| id.rollout == *rollout && id.cluster == *cluster;
        self.upgrades.range(first..).take_while(move |(id, _)| is_there(id)).map(|(_, upgrade)| upgrade)
    }

    pub fn upgrades_of<'a>(&'a self, rollout: &'a RolloutName) -> impl Iterator<Item = &'a Arc<Upgrade>> {
        let first = UpgradeId { rollout: rollout.clone(), cluster: "".into(), target: "".into() };
        self.upgrades.range(first..).take_while(move |(id, _)| id.rollout == *rollout).map(|(_, upgrade)| upgrade)
    }
}
