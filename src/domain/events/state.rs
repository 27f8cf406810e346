//! The current state of the fleet, as the store has it. A reader keeps its copy up to date by applying each committed
//! change.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::change::Change;
use crate::domain::{
    follow::{Choice, Choices, FollowSpec, SourceState},
    health::Condition,
    run::Run,
    schedule::time_after,
    spec::{
        config_revision::ConfigRevisionHistory, edit::GuardBaselines, fleet::FleetSpec, rollout::RolloutSpec,
        selector_matches::MatchesByRollout,
    },
    steering::Note,
    types::{
        cluster_identity::{ClusterIdentity, IdentityHistory},
        names::{ClusterName, Labels, RolloutName, SourceId, UpgradeId},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Upgrade, orphan::OrphanPause},
};

/// The stored facts about one cluster, apart from its upgrades.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterState {
    pub name: ClusterName,
    /// The cluster is in the fleet file, or has left the file with an attempt still in flight or a target still held.
    pub listed: bool,
    pub labels: Arc<Labels>,
    /// `None` until the first probe.
    pub reachable: Option<bool>,
    /// Why the cluster is unreachable.
    pub message: String,
    pub kubernetes_version: Option<String>,
    /// The health conditions of each of the cluster's components.
    pub components: BTreeMap<Box<str>, Box<[Condition]>>,
    /// The targets that each rollout's selector has matched in the cluster.
    #[serde(default)]
    pub matches: MatchesByRollout,
    #[serde(default)]
    pub identities: IdentityHistory,
    /// Equal for two cluster entries with the same kubeconfig and context.
    #[serde(default)]
    pub address: String,
}

impl ClusterState {
    pub fn new(name: ClusterName) -> Self {
        Self {
            name,
            listed: true,
            labels: Arc::default(),
            reachable: None,
            message: String::new(),
            kubernetes_version: None,
            components: BTreeMap::new(),
            matches: MatchesByRollout::new(),
            identities: IdentityHistory::default(),
            address: String::new(),
        }
    }

    /// Records the API server's version, or why the probe could not read the version.
    pub fn record_probe(&mut self, server_version: Result<String, Wait>) {
        self.reachable = Some(server_version.is_ok());
        match server_version {
            Ok(version) => {
                self.kubernetes_version = Some(version);
                self.message = String::new();
            }
            Err(wait) => self.message = wait.message,
        }
    }
}

/// Everything in the store except the history, the counters and the outbox.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    /// The kill switch, which `pause --all` sets.
    pub paused: Option<Note>,
    pub trust: OrphanPause,
    pub config_revisions: ConfigRevisionHistory,
    pub baselines: Arc<GuardBaselines>,
    /// The latest run of each rollout.
    pub runs: BTreeMap<RolloutName, Run>,
    pub sources: BTreeMap<SourceId, Arc<SourceState>>,
    pub clusters: BTreeMap<ClusterName, Arc<ClusterState>>,
    /// The latest upgrade of each target.
    pub upgrades: BTreeMap<UpgradeId, Arc<Upgrade>>,
}

impl State {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Run(run) => {
                self.runs.insert(run.rollout.clone(), Run::clone(run));
            }
            Change::Cluster(cluster) => {
                self.clusters.insert(cluster.name.clone(), cluster.clone());
            }
            Change::Upgrade(upgrade) => {
                self.upgrades.insert(upgrade.id.clone(), upgrade.clone());
            }
            Change::Source(source) => {
                self.sources.insert(source.id.clone(), source.clone());
            }
            Change::ForgetSource(id) => {
                self.sources.remove(id);
            }
            Change::PauseAll(note) => self.paused.clone_from(note),
            Change::Trust(trust) => self.trust.clone_from(trust),
            Change::ConfigRevisions(revisions) => self.config_revisions.clone_from(revisions),
            Change::Baselines(baselines) => self.baselines.clone_from(baselines),
            Change::ForgetUpgrade(id) => {
                self.upgrades.remove(id);
            }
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

    /// A state that holds only one cluster's record and that cluster's upgrades.
    pub fn for_cluster(&self, cluster: &ClusterName) -> Self {
        let upgrades = self.runs.keys().flat_map(|rollout| self.upgrades_in(rollout, cluster));
        Self {
            clusters: self.clusters.get(cluster).map(|state| (cluster.clone(), state.clone())).into_iter().collect(),
            upgrades: upgrades.map(|upgrade| (upgrade.id.clone(), upgrade.clone())).collect(),
            ..Self::default()
        }
    }

    /// The choices that `fleet` has to be built with before it is put in force.
    pub fn choices_for(&self, fleet: &FleetSpec) -> Choices {
        let choice = |(rollout, follow): (&RolloutSpec, &FollowSpec)| {
            Some(((rollout.name.clone(), follow.selector.clone()), self.stored_choice(fleet, rollout, follow)?))
        };
        fleet.follows().filter_map(choice).collect()
    }

    fn stored_choice(&self, fleet: &FleetSpec, rollout: &RolloutSpec, follow: &FollowSpec) -> Option<Choice> {
        // A renamed rollout keeps its version, and with it any abort.
        let is_predecessor = |run: &&Run| {
            run.listed
                && run.follows.iter().any(|other| other.source == follow.source)
                && fleet.rollouts.iter().all(|listed| listed.spec.name != run.rollout)
        };
        let run = self.runs.get(&rollout.name).or_else(|| self.runs.values().find(is_predecessor))?;
        if let Some(state) = follow.state_among(&run.follows, &rollout.follows) {
            return state.chosen.clone();
        }
        // A `follow` that replaces `version` goes on from that version.
        let summary = self.baselines.in_force.as_ref().and_then(|summary| summary.rollouts.get(&run.rollout));
        let (version, via) = if follow.selector.is_empty() {
            (&run.version, summary.map(|summary| summary.own.via.clone()).unwrap_or_default())
        } else {
            let (_, method) =
                summary?.overrides.iter().find(|(selector, _)| selector.to_string() == follow.selector)?;
            (&method.version, method.via.clone())
        };
        (!version.is_unchosen()).then(|| Choice { version: version.clone(), via })
    }

    /// Whether the status shows the upgrade, or a current run still depends on its failure, problem or skip.
    fn is_needed(&self, upgrade: &Upgrade) -> bool {
        let is_current = self.runs.get(&upgrade.id.rollout).is_some_and(|run| run.listed && run.number == upgrade.run);
        let is_skipped = upgrade.omission() == Some(Omission::Skipped);
        upgrade.is_shown() || (is_current && (upgrade.counts_as_failure() || upgrade.has_open_problem() || is_skipped))
    }

    /// The clusters that have left the fleet file, and none of whose upgrades is needed.
    pub fn removable_clusters(&self) -> Vec<ClusterName> {
        let has_needed_upgrade = |name| self.for_cluster(name).upgrades.values().any(|upgrade| self.is_needed(upgrade));
        let removable = self.clusters.values().filter(|cluster| !cluster.listed && !has_needed_upgrade(&cluster.name));
        removable.map(|cluster| cluster.name.clone()).collect()
    }

    /// The upgrades that the fleet file has not asked for since before `cutoff`, and that are not needed.
    pub fn removable_upgrades(&self, cutoff: Timestamp) -> Vec<UpgradeId> {
        let old = self.upgrades.values().filter(|upgrade| upgrade.unlisted_at.is_some_and(|at| at < cutoff));
        old.filter(|upgrade| !self.is_needed(upgrade)).map(|upgrade| upgrade.id.clone()).collect()
    }

    /// Whether any cluster entry leads to the cluster with this identity, or has led there before.
    pub fn has_seen(&self, identity: &ClusterIdentity) -> bool {
        self.clusters.values().any(|cluster| cluster.identities.has_seen(identity))
    }

    /// The identities known for a kubeconfig and context under any cluster name. A renamed entry inherits these, so
    /// that a rename cannot make fleetup accept another cluster.
    pub fn identities_at(&self, address: &str) -> Option<IdentityHistory> {
        let same =
            self.clusters.values().filter(|cluster| cluster.address == address && cluster.identities.known.is_some());
        same.max_by_key(|cluster| cluster.listed).map(|cluster| cluster.identities.clone())
    }

    /// Whether the store has seen only first runs, and its trust has been neither withheld nor given by `resume --all`.
    pub fn is_new(&self) -> bool {
        self.trust == OrphanPause::None && self.runs.values().all(|run| run.number.0 <= 1)
    }

    /// Why the whole fleet is paused: by the kill switch, or because of another store's unfinished work.
    pub fn fleet_pause_note(&self) -> Option<&Note> {
        match (&self.paused, &self.trust) {
            (Some(note), _) | (None, OrphanPause::Paused(note)) => Some(note),
            (None, OrphanPause::None | OrphanPause::Resumed) => None,
        }
    }

    /// The time to record for a command given at `at`. If a clock that is ahead has dated the rollout's last pause,
    /// abort or rollback, this is just after that time. The later of two commands wins, so their times must keep their
    /// order.
    pub fn next_steering_time(&self, rollout: &RolloutName, at: Timestamp) -> Timestamp {
        let run_commands = self.runs.get(rollout).into_iter().flat_map(Run::steered_at);
        let rollback_requests = self.upgrades_of(rollout).filter_map(|upgrade| {
            let request = upgrade.rollback().or_else(|| upgrade.active_attempt()?.next_rollback.as_ref())?;
            Some(request.note.at)
        });
        match run_commands.chain(rollback_requests).max() {
            Some(latest) => at.max(time_after(latest, Duration::from_nanos(1))),
            None => at,
        }
    }

    /// Like [`Self::fleet_pause`], but only for `pause --all`, which also holds attempts in flight and rollbacks.
    pub fn kill_switch(&self) -> Option<Wait> {
        if self.paused.is_some() { self.fleet_pause() } else { None }
    }

    /// Whether the fleet file in force blocks this version for the rollout.
    pub fn is_blocked(&self, rollout: &RolloutName, version: &Version) -> bool {
        let summary = self.baselines.in_force.as_ref().and_then(|summary| summary.rollouts.get(rollout));
        summary.is_some_and(|summary| summary.blocked.iter().any(|range| range.contains(version)))
    }

    /// The gate that blocks new upgrades while the whole fleet is paused.
    pub fn fleet_pause(&self) -> Option<Wait> {
        let note = self.fleet_pause_note()?;
        Some(Wait::new(Reason::Paused, format!("everything was paused {note}; go on with `fleetup resume --all`")))
    }

    /// The upgrades of one rollout in one cluster.
    pub fn upgrades_in<'a>(
        &'a self,
        rollout: &'a RolloutName,
        cluster: &'a ClusterName,
    ) -> impl Iterator<Item = &'a Arc<Upgrade>> {
        let first = UpgradeId { rollout: rollout.clone(), cluster: cluster.clone(), target: "".into() };
        let is_in_range = move |id: &UpgradeId| id.rollout == *rollout && id.cluster == *cluster;
        self.upgrades.range(first..).take_while(move |(id, _)| is_in_range(id)).map(|(_, upgrade)| upgrade)
    }

    /// The upgrades of one rollout in all clusters.
    pub fn upgrades_of<'a>(&'a self, rollout: &'a RolloutName) -> impl Iterator<Item = &'a Arc<Upgrade>> {
        let first = UpgradeId { rollout: rollout.clone(), cluster: "".into(), target: "".into() };
        self.upgrades.range(first..).take_while(move |(id, _)| id.rollout == *rollout).map(|(_, upgrade)| upgrade)
    }
}
