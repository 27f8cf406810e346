//! What a caller's grants let the caller see and steer.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use crate::{
    api::status::Status,
    config::{
        access::{Grant, Role},
        fleet::{Cluster, Fleet},
    },
    domain::{
        events::state::State,
        run::RunState,
        spec::fleet::{FleetSpec, RolloutMembers},
        steering::{Command, Verb},
        types::names::{ClusterName, RolloutName, UpgradeId, short_list},
    },
    store::history::EntrySubject,
};

/// A caller's grants, applied to the fleet in force. Labels come from that fleet, and never from the caller.
pub struct CallerScope {
    grants: Arc<[Grant]>,
    /// `None` for a caller who may see everything.
    restricted: Option<VisibleFleet>,
}

#[derive(Default)]
struct VisibleFleet {
    all_clusters: HashMap<ClusterName, Arc<Cluster>>,
    /// The rollouts and the clusters of the members that the caller may see.
    rollouts: HashSet<RolloutName>,
    clusters: HashSet<ClusterName>,
}

fn covers_rollout(grant: &Grant, rollout: &RolloutName) -> bool {
    grant.rollouts.as_ref().is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(rollout.as_str())))
}

impl VisibleFleet {
    /// A cluster that has left the fleet has no labels, so no selector covers it.
    fn covers_cluster(&self, grant: &Grant, name: &ClusterName) -> bool {
        let cluster = self.all_clusters.get(name);
        grant.clusters.as_ref().is_none_or(|selector| cluster.is_some_and(|cluster| selector.matches(&cluster.labels)))
    }

    fn of(fleet: &Fleet) -> Self {
        let all_clusters = fleet.clusters.iter().map(|cluster| (cluster.name.clone(), cluster.clone())).collect();
        Self { all_clusters, ..Self::default() }
    }
}

impl CallerScope {
    pub fn everything() -> Self {
        Self { grants: Arc::default(), restricted: None }
    }

    pub fn new(grants: Arc<[Grant]>, fleet: &Fleet) -> Self {
        if grants.iter().any(Grant::covers_whole_fleet) {
            return Self::everything();
        }
        let mut visible = VisibleFleet::of(fleet);
        for rollout in &fleet.rollouts {
            for grant in grants.iter().filter(|grant| covers_rollout(grant, &rollout.spec.name)) {
                for member in rollout.members.iter() {
                    if visible.covers_cluster(grant, &member.id.cluster) {
                        visible.rollouts.insert(rollout.spec.name.clone());
                        visible.clusters.insert(member.id.cluster.clone());
                    }
                }
            }
        }
        Self { grants, restricted: Some(visible) }
    }

    pub fn is_restricted(&self) -> bool {
        self.restricted.is_some()
    }

    fn sees_upgrade(&self, rollout: &RolloutName, cluster: &ClusterName) -> bool {
        self.restricted.as_ref().is_none_or(|visible| {
            self.grants.iter().any(|grant| covers_rollout(grant, rollout) && visible.covers_cluster(grant, cluster))
        })
    }

    fn sees_rollout(&self, rollout: &RolloutName) -> bool {
        let covers_all_clusters = |grant: &Grant| grant.clusters.is_none() && covers_rollout(grant, rollout);
        let Some(visible) = &self.restricted else { return true };
        visible.rollouts.contains(rollout) || self.grants.iter().any(covers_all_clusters)
    }

    /// Whether the caller may see everything that runs in the cluster, whichever team it belongs to.
    pub fn sees_all_of(&self, cluster: &ClusterName) -> bool {
        self.restricted.as_ref().is_none_or(|visible| {
            self.grants.iter().any(|grant| grant.rollouts.is_none() && visible.covers_cluster(grant, cluster))
        })
    }

    fn sees_cluster(&self, cluster: &ClusterName) -> bool {
        self.sees_all_of(cluster) || self.restricted.as_ref().is_some_and(|visible| visible.clusters.contains(cluster))
    }

    pub fn sees(&self, EntrySubject { rollout, cluster, kind }: EntrySubject<'_>) -> bool {
        match (rollout, cluster) {
            (Some(rollout), Some(cluster)) => self.sees_upgrade(rollout, cluster),
            (Some(rollout), None) => self.sees_rollout(rollout),
            (None, Some(cluster)) => self.sees_cluster(cluster),
            // An edit describes every team's rollouts. A pause of the whole fleet concerns everyone.
            (None, None) => {
                !self.is_restricted() || [Verb::Pause, Verb::Resume].iter().any(|verb| verb.to_string() == kind)
            }
        }
    }

    pub fn narrow_state(&self, state: &mut State) {
        if self.is_restricted() {
            state.runs.retain(|rollout, _| self.sees_rollout(rollout));
            state.clusters.retain(|cluster, _| self.sees_cluster(cluster));
            state.upgrades.retain(|UpgradeId { rollout, cluster, .. }, _| self.sees_upgrade(rollout, cluster));
        }
    }

    pub fn narrow_status(&self, status: &mut Status) {
        for rollout in &mut status.rollouts {
            rollout.upgrades.retain(|upgrade| self.sees_upgrade(&rollout.name, &upgrade.cluster));
        }
        status.rollouts.retain(|rollout| self.sees_rollout(&rollout.name) || !rollout.upgrades.is_empty());
        let with_upgrade: HashSet<_> = status.upgrades().map(|(_, upgrade)| upgrade.cluster.clone()).collect();
        status.clusters.retain(|cluster| self.sees_cluster(&cluster.name) || with_upgrade.contains(&cluster.name));
    }

    /// Only the rollouts and their members, which is what a calendar needs.
    pub fn narrow_spec(&self, fleet: &FleetSpec) -> FleetSpec {
        let narrow = |RolloutMembers { spec, members }: &RolloutMembers| RolloutMembers {
            spec: spec.clone(),
            members: members
                .iter()
                .filter(|member| self.sees_upgrade(&spec.name, &member.id.cluster))
                .cloned()
                .collect(),
        };
        let rollouts = fleet.rollouts.iter().filter(|rollout| self.sees_rollout(&rollout.spec.name));
        FleetSpec { rollouts: rollouts.map(narrow).collect(), ..FleetSpec::default() }
    }
}

/// The grants that allow the command's verb on its rollout, or what is missing.
pub fn grants_for<'a>(grants: &'a [Grant], command: &Command) -> Result<Vec<&'a Grant>, String> {
    let verb = command.verb.to_string().to_lowercase();
    let mut found: Vec<_> = grants.iter().filter(|grant| grant.role == Role::Operator).collect();
    if found.is_empty() {
        return Err("has the role viewer; steering needs the role operator".to_owned());
    }
    let place = match &command.rollout {
        Some(rollout) => {
            found.retain(|grant| covers_rollout(grant, rollout));
            format!("the rollout {rollout}")
        }
        None => {
            found.retain(|grant| grant.covers_whole_fleet());
            format!("the whole fleet, which `{verb} --all` needs")
        }
    };
    if found.is_empty() {
        return Err(format!("has no grant with the role operator for {place}"));
    }
    found.retain(|grant| grant.verbs.as_ref().is_none_or(|verbs| verbs.contains(&command.verb)));
    if found.is_empty() { Err(format!("has no grant with the verb {verb} for {place}")) } else { Ok(found) }
}

/// Checks that the grants, which all have `clusters`, together cover each cluster that the command affects.
pub fn check_clusters(grants: &[&Grant], command: &Command, fleet: &Fleet, state: &State) -> Result<(), String> {
    let verb = command.verb.to_string().to_lowercase();
    let affected = affected_clusters(command, fleet, state);
    if affected.is_empty() {
        return Err(format!("may {verb} only in some clusters, and the clusters of this command are not known"));
    }
    let visible = VisibleFleet::of(fleet);
    if affected.iter().all(|cluster| grants.iter().any(|grant| visible.covers_cluster(grant, cluster))) {
        return Ok(());
    }
    let selectors = short_list(grants.iter().filter_map(|grant| grant.clusters.as_ref()));
    Err(format!("may {verb} only in the clusters that match `{selectors}`, and this command affects others too"))
}

fn affected_clusters(command: &Command, fleet: &Fleet, state: &State) -> BTreeSet<ClusterName> {
    let Some(name) = &command.rollout else { return BTreeSet::new() };
    let starts_run = command.verb == Verb::Retry
        && state.runs.get(name).is_some_and(|run| matches!(run.state(), RunState::FailedBefore(_)));
    if let Some(cluster) = command.flags.cluster.as_ref().filter(|_| !starts_run) {
        return [cluster.as_str().into()].into();
    }
    // These let later waves start that would otherwise wait, so they affect the whole rollout.
    let lifts_canary = starts_run || command.flags.without_canary || command.verb == Verb::Skip;
    let wave = command.flags.wave.as_deref().filter(|_| !lifts_canary);
    let mut clusters = BTreeSet::new();
    for upgrade in state.upgrades_of(name).filter(|upgrade| upgrade.is_shown()) {
        if wave.is_none_or(|wave| upgrade.wave.as_str() == wave) {
            clusters.insert(upgrade.id.cluster.clone());
        }
    }
    let Some(rollout) = fleet.rollout(name) else { return clusters };
    for member in rollout.members.iter() {
        let own_wave = member.wave.map(|wave| rollout.spec.waves[wave].name.as_str());
        if wave.is_none() || own_wave == wave {
            clusters.insert(member.id.cluster.clone());
        }
    }
    clusters
}
