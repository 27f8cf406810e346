//! The input and the output of a preflight.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use super::{DigestSource, ProbeContext};
use crate::{
    checks::runner::ResultSignal,
    config::fleet::{Cluster, Rollout},
    domain::{
        health::CheckReading,
        reconcile::preflight_result::PreflightResult,
        spec::selector_matches::MatchesByRollout,
        types::{names::UpgradeId, wait::Wait},
        upgrade::Upgrade,
    },
    k8s::{client::Client, lease::TargetLease, read::Reader},
};

/// The cluster and the upgrades that one preflight reads.
pub struct PreflightRequest {
    pub cluster: Arc<Cluster>,
    /// The cluster's client, or the reason why the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub upgrades: Vec<Arc<Upgrade>>,
    /// Nothing waits for this probe, so an upgraded target that has not changed since the last probe is not read in
    /// full.
    pub is_routine: bool,
    /// `upgrades` are only some of the cluster's upgrades.
    pub is_partial: bool,
    /// In a cluster with many targets: the upgrades that may be about to start. Of the others that have passed
    /// preflight already, only the status is read.
    pub may_start: Option<BTreeSet<UpgradeId>>,
    pub context: ProbeContext,
    pub digests: Arc<dyn DigestSource>,
}

impl PreflightRequest {
    pub fn has_checks(&self) -> bool {
        self.targets().any(|(rollout, _)| !rollout.method(&self.cluster).checks.is_empty())
    }

    /// Whether the upgrade's status is enough, as long as the target is still on its old version.
    pub(super) fn needs_only_status(&self, rollout: &Rollout, upgrade: &Upgrade) -> bool {
        self.may_start.as_ref().is_some_and(|ids| !ids.contains(&upgrade.id))
            && (upgrade.is_ready() || upgrade.omission().is_some())
            && upgrade.orphan.is_none()
            && !rollout.spec.policy.capabilities.whole_cluster
    }

    pub fn has_attempt(&self) -> bool {
        self.upgrades.iter().any(|upgrade| upgrade.in_flight().is_some())
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = (&Rollout, &Upgrade)> {
        self.upgrades.iter().filter_map(|upgrade| {
            let rollout = self.rollouts.iter().find(|rollout| rollout.spec.name == upgrade.id.rollout)?;
            Some((rollout.as_ref(), upgrade.as_ref()))
        })
    }
}

/// The Lease of each target, as it was last read.
pub type Leases = HashMap<UpgradeId, TargetLease>;

/// Everything that one preflight has found in a cluster.
#[derive(Default)]
pub struct PreflightReport {
    /// An upgrade in flight has no result here, because the Upgrader watches its target.
    pub results: HashMap<UpgradeId, PreflightResult>,
    pub leases: Leases,
    /// The targets that each rollout's selector matches, for the selectors that could be read.
    pub matches: MatchesByRollout,
    /// The checks' readings, by component name.
    pub components: BTreeMap<String, ComponentResult>,
    /// The reader with every list that was read, for an attempt to start its watches from.
    pub reader: Option<Reader>,
    /// Signals the check results that arrive after this report.
    pub signal: Option<ResultSignal>,
    /// A partial probe has found something that concerns the other targets too.
    pub needs_complete_probe: bool,
}

/// The merged readings of the checks that share one component name.
#[derive(Default)]
pub struct ComponentResult {
    pub reading: CheckReading,
    /// The first run of one of the component's checks has not ended yet.
    pub is_pending: bool,
    /// The upgrades whose checks include this component.
    pub used_by: Vec<UpgradeId>,
}
