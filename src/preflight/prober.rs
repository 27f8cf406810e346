//! Goes through a cluster's targets, and shares one reader, the Leases and the selectors' matches between them.

use futures::{StreamExt, stream};
use tracing::Instrument;

use super::{
    Leases, PreflightReport, PreflightRequest, check_results::TargetChecks, identity::verify_management_cluster,
    target::TargetPreflight, upgrade_span,
};
use crate::{
    config::{
        attempt_spec::render_driver,
        fleet::{Cluster, Rollout},
    },
    domain::{
        reconcile::preflight_result::PreflightResult,
        spec::selector_matches::{MatchesByRollout, SelectorMatches},
        types::{
            cluster_identity::ManagementCluster,
            wait::{Reason, Wait},
        },
        upgrade::Upgrade,
    },
    k8s::read::Reader,
};

const MAX_CONCURRENT_TARGETS: usize = 16;

/// Probes the targets of one cluster, and collects their results.
pub struct TargetProber<'a> {
    pub request: &'a PreflightRequest,
    /// All rollouts share the reader, so that a list that two of them need is read once.
    pub reader: Result<Reader, Wait>,
    pub report: PreflightReport,
    /// The checks are read last, once every target's status is known.
    pub target_checks: Vec<TargetChecks>,
}

impl<'a> TargetProber<'a> {
    pub fn new(request: &'a PreflightRequest, leases: Leases, matches: MatchesByRollout) -> Self {
        Self {
            request,
            reader: request.client.clone().map(Reader::new),
            report: PreflightReport { leases, matches, ..PreflightReport::default() },
            target_checks: Vec::new(),
        }
    }

    /// The reader, or the reason why the cluster cannot be reached.
    pub fn reader(&mut self) -> Result<&mut Reader, Wait> {
        self.reader.as_mut().map_err(|unreachable| unreachable.clone())
    }

    /// Probes one target, and adds its result to the report.
    pub async fn probe(&mut self, rollout: &Rollout, upgrade: &Upgrade) {
        if let Some(result) = self.result_for(rollout, upgrade).instrument(upgrade_span(&upgrade.id)).await {
            self.report.results.insert(upgrade.id.clone(), result);
        }
    }

    /// Probes several targets at a time, each with its own reader.
    pub async fn probe_concurrently(&mut self, targets: Vec<(&Rollout, &Upgrade)>) {
        let mut probes = Vec::new();
        for (rollout, upgrade) in targets {
            let lease = self.report.leases.remove_entry(&upgrade.id);
            let mut prober = Self::new(self.request, lease.into_iter().collect(), self.report.matches.clone());
            probes.push(Box::pin(async move {
                prober.probe(rollout, upgrade).await;
                (prober.report, prober.target_checks)
            }));
        }
        let mut probes = stream::iter(probes).buffered(MAX_CONCURRENT_TARGETS);
        while let Some((report, target_checks)) = probes.next().await {
            self.report.results.extend(report.results);
            self.report.leases.extend(report.leases);
            self.report.matches.extend(report.matches);
            self.target_checks.extend(target_checks);
        }
    }

    async fn result_for(&mut self, rollout: &Rollout, upgrade: &Upgrade) -> Option<PreflightResult> {
        let mut result = PreflightResult { remaining_hops: upgrade.path.remaining.clone(), ..Default::default() };
        if rollout.spec.has_target_selector {
            let has_match = self.read_selector(rollout).await;
            if upgrade.id.target.is_selector_placeholder() {
                match has_match {
                    // Each match becomes an upgrade of its own, which the next probe reads.
                    Ok(true) => {}
                    Ok(false) => {
                        let message = "nothing in this cluster matches the driver's selector";
                        result.no_match = Some(Wait::new(Reason::NoMatch, message));
                    }
                    Err(wait) => result.blockers.push(wait),
                }
                return Some(result);
            }
        }
        TargetPreflight::new(self, rollout, upgrade, result).run().await
    }

    /// Reads the rollout's selector, once in each probe. Returns whether the selector matches any target.
    async fn read_selector(&mut self, rollout: &Rollout) -> Result<bool, Wait> {
        let name = &rollout.spec.name;
        if !self.report.matches.contains_key(name) {
            let request = self.request;
            let mut upgrades = request.upgrades.iter().filter(|upgrade| upgrade.id.rollout == *name);
            let known = upgrades.find_map(|upgrade| upgrade.management_cluster.as_deref());
            let matches = selector_matches(rollout, &request.cluster, known, self.reader()?).await?;
            self.report.matches.insert(name.clone(), matches);
        }
        Ok(self.report.matches.get(name).is_some_and(|matches| !matches.targets.is_empty()))
    }
}

/// The targets that the selector of a rollout's driver matches for this cluster. `known` is the management cluster in
/// which earlier matches were read.
pub async fn selector_matches(
    rollout: &Rollout,
    cluster: &Cluster,
    known: Option<&ManagementCluster>,
    reader: &mut Reader,
) -> Result<SelectorMatches, Wait> {
    let method = rollout.method(cluster);
    let spec = render_driver(&method.driver, cluster.template_values(None, &method.spec.version))?;
    let targets = match spec.cluster_of_target().zip(method.management_cluster(&spec)?) {
        None => spec.matching_targets(reader).await?,
        Some((name, endpoint)) => {
            // The objects of another management cluster would be new targets, with no identity to compare.
            verify_management_cluster(reader.client(), name, endpoint, known).await?;
            let reader = reader.peer(endpoint).await.map_err(|error| error.in_management_cluster(name).wait())?;
            let in_management = |wait: Wait| Wait::new(wait.reason, format!("in {name}, {}", wait.message));
            spec.matching_targets(reader).await.map_err(in_management)?
        }
    };
    Ok(SelectorMatches { settings: rollout.spec.settings_hash.clone(), targets })
}
