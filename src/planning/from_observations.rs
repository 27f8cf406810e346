//! Plans a proposed fleet from what a daemon has last seen. No cluster, source or program is asked.

use std::{collections::HashMap, sync::Arc};

use jiff::Timestamp;

use super::planned_status;
use crate::{
    api::plan::ProposedPlan,
    config::fleet::Fleet,
    domain::{
        events::state::{ClusterState, State},
        forecast::{UpgradeDurations, simulation::Simulation},
        reconcile::{
            preflight_result::PreflightResult,
            target_status::{TargetStatus, VersionPosition},
        },
        types::{
            names::{ClusterName, TargetName},
            wait::{Reason, Wait},
        },
        upgrade::Upgrade,
    },
};

/// What a daemon knows of its clusters and targets, whichever rollout it has read them for.
struct Observations<'a> {
    state: &'a State,
    by_target: HashMap<(&'a ClusterName, &'a TargetName), &'a Upgrade>,
    proposed: &'a Fleet,
    addresses: HashMap<&'a ClusterName, String>,
}

impl Observations<'_> {
    fn preflight(&self, upgrade: &Upgrade) -> PreflightResult {
        self.try_preflight(upgrade)
            .unwrap_or_else(|wait| PreflightResult { blockers: vec![wait], ..PreflightResult::default() })
    }

    fn try_preflight(&self, upgrade: &Upgrade) -> Result<PreflightResult, Wait> {
        let id = &upgrade.id;
        let unseen = |what: &str| {
            Wait::new(
                Reason::CheckUnknown,
                format!("the daemon has not read this {what}; `fleetup plan --read-only` does"),
            )
        };
        let cluster = self
            .state
            .clusters
            .get(&id.cluster)
            .filter(|known| known.listed && Some(&known.address) == self.addresses.get(&id.cluster));
        let cluster = cluster.ok_or_else(|| unseen("cluster"))?;
        if cluster.reachable == Some(false) {
            return Err(Wait::new(Reason::Unreachable, &cluster.message));
        }
        let own = self.state.upgrades.get(id).map(AsRef::as_ref).filter(|own| own.listed);
        let seen = own.or(self.by_target.get(&(&id.cluster, &id.target)).copied()).ok_or_else(|| unseen("target"))?;
        let rollout = self.proposed.rollout(&id.rollout).ok_or_else(|| unseen("rollout"))?;
        let mut specs = rollout.spec.variants.iter().chain([&rollout.spec]);
        if !specs.any(|spec| spec.has_identity(&seen.settings_hash)) {
            return Err(unseen("target with these settings of the driver"));
        }
        // A mistake that the daemon has found stands unless the proposed file changes the version.
        let is_same_request = seen.to == upgrade.to;
        let is_lasting = |wait: &&Wait| {
            wait.reason.is_deferrable()
                || (wait.reason.is_misconfiguration() && !wait.reason.is_gate() && is_same_request)
        };
        let mut blockers: Vec<_> = seen.current_waits().iter().filter(is_lasting).cloned().collect();
        blockers.extend(rollout.blockers.get(&id.cluster).cloned());
        let Some(running) = &seen.running else {
            return Err(blockers.into_iter().next().unwrap_or_else(|| unseen("target")));
        };

        let member = rollout.members.iter().find(|member| member.id.cluster == id.cluster);
        let via = member.map_or(&rollout.spec.via, |member| &rollout.spec.for_member(member).via);
        let is_free = upgrade.is_waiting() && !upgrade.is_waiting_at_hop() && upgrade.rollback().is_none();
        let remaining_hops =
            if is_free { upgrade.path.remaining_hops(via, running) } else { upgrade.path.remaining.clone() };
        let next = if upgrade.rollback().is_some() {
            upgrade.next_version()
        } else {
            remaining_hops.first().unwrap_or(&upgrade.to)
        };
        let position =
            if next.is_same(running.as_str()) { VersionPosition::OnVersion } else { VersionPosition::OtherVersion };
        let (unhealthy, blockers) = blockers.into_iter().partition(|wait| wait.reason.is_deferrable());
        Ok(PreflightResult {
            status: Some(TargetStatus {
                workloads: seen.workloads.clone(),
                ..TargetStatus::healthy(position, running)
            }),
            remaining_hops,
            blockers,
            unhealthy,
            warnings: seen.warnings.clone(),
            target_uid: seen.target_uid.clone(),
            management_cluster: seen.management_cluster.clone(),
            fingerprint: upgrade.fingerprint.clone(),
            ..PreflightResult::default()
        })
    }
}

pub fn plan_from_observations(
    observed: &State,
    proposed: &Fleet,
    durations: &UpgradeDurations,
    now: Timestamp,
) -> ProposedPlan {
    let read = observed.upgrades.values().filter(|upgrade| upgrade.listed && upgrade.running.is_some());
    let observations = Observations {
        state: observed,
        by_target: read.map(|upgrade| ((&upgrade.id.cluster, &upgrade.id.target), upgrade.as_ref())).collect(),
        proposed,
        addresses: proposed.clusters.iter().map(|cluster| (&cluster.name, cluster.endpoint.address())).collect(),
    };
    let mut state = observed.clone();
    for cluster in state.clusters.values_mut().filter(|cluster| !observations.addresses.contains_key(&cluster.name)) {
        Arc::make_mut(cluster).listed = false;
    }
    for cluster in &proposed.clusters {
        let known = state
            .clusters
            .entry(cluster.name.clone())
            .or_insert_with(|| Arc::new(ClusterState::new(cluster.name.clone())));
        Arc::make_mut(known).labels.clone_from(&cluster.labels);
        Arc::make_mut(known).listed = true;
    }
    let mut simulation = Simulation::new(state, &proposed.spec, "".into(), None, now);
    simulation.admission.starts_blocked = true;
    // One cluster's result can open or close the gates of the others, so all results are applied twice.
    for _ in 0..2 {
        for cluster in &proposed.clusters {
            simulation.probe(&cluster.name, now, |upgrade| Some(observations.preflight(upgrade)));
        }
        simulation.admission.review(now);
    }
    let (status, has_fatal_problem) = planned_status(proposed, &mut simulation.admission.into_state(), durations, now);
    let names = proposed.rollouts.iter().map(|rollout| &rollout.spec.name);
    let mean_seconds =
        names.filter_map(|name| Some((name.clone(), durations.measured(name, None)?.as_secs()))).collect();
    ProposedPlan { status, has_fatal_problem, mean_seconds, warnings: proposed.warnings.clone() }
}
