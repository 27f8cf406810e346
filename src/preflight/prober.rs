//! Goes through a cluster's targets, and shares one reader, the Leases and the selectors' matches between them.

use std::sync::Arc;

use futures::{StreamExt, stream};
use tokio::sync::Semaphore;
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
        spec::selector_matches::SelectorMatches,
        types::{
            cluster_identity::ManagementCluster,
            names::TargetName,
            wait::{Reason, Wait},
        },
        upgrade::Upgrade,
    },
    k8s::read::{Reader, SharedLists},
};

const MAX_CONCURRENT_TARGETS: usize = 16;
const MIN_TARGETS_TO_SHARE_LISTS: usize = 4;

/// A probe can always read one target. Each further target that it reads at the same time needs one of these permits,
/// which all probes share, so that a burst of probes does not take 16 times the memory and the sockets.
static SHARED_READ_PERMITS: Semaphore = Semaphore::const_new(128);

/// One target of a probe.
pub struct ProbedTarget<'a> {
    rollout: &'a Rollout,
    upgrade: &'a Upgrade,
    /// The first target of each rollout reads the rollout's selector for all.
    is_first: bool,
    pub shared_lists: Option<Arc<SharedLists>>,
}

/// The request's targets. Those that need no Lease share their lists, if a selector has matched many of them.
pub fn targets_of(request: &PreflightRequest) -> Vec<ProbedTarget<'_>> {
    let all: Vec<_> = request.targets().collect();
    let mut targets = Vec::new();
    for own in all.chunk_by(|(a, _), (b, _)| a.spec.name == b.spec.name) {
        let (rollout, _) = own[0];
        let can_share =
            |upgrade: &Upgrade| upgrade.is_on_final_version() || request.needs_only_status(rollout, upgrade);
        let count = own.iter().filter(|(_, upgrade)| can_share(upgrade)).count();
        let lists = (request.may_start.is_some() && count >= MIN_TARGETS_TO_SHARE_LISTS).then(|| {
            let target = rollout.method(&request.cluster).driver.driver().target_ref();
            Arc::new(SharedLists::new(target.is_some_and(|target| target.namespace().is_empty()), count))
        });
        for (index, &(_, upgrade)) in own.iter().enumerate() {
            let shared_lists = lists.clone().filter(|_| can_share(upgrade));
            targets.push(ProbedTarget { rollout, upgrade, is_first: index == 0, shared_lists });
        }
    }
    targets
}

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
    pub fn new(request: &'a PreflightRequest, leases: Leases, shared_lists: Option<Arc<SharedLists>>) -> Self {
        Self {
            request,
            reader: request.client.clone().map(|client| Reader::with_shared_lists(client, shared_lists)),
            report: PreflightReport { leases, ..PreflightReport::default() },
            target_checks: Vec::new(),
        }
    }

    /// The reader, or the reason why the cluster cannot be reached.
    pub fn reader(&mut self) -> Result<&mut Reader, Wait> {
        self.reader.as_mut().map_err(|unreachable| unreachable.clone())
    }

    /// Probes one target, and adds its result to the report.
    pub async fn probe(&mut self, target: &ProbedTarget<'_>) {
        let id = &target.upgrade.id;
        if let Some(result) = self.result_for(target).instrument(upgrade_span(id)).await {
            self.report.results.insert(id.clone(), result);
        }
    }

    /// Probes several targets at a time, each with its own reader.
    pub async fn probe_concurrently(&mut self, targets: Vec<ProbedTarget<'_>>) {
        let request = self.request;
        let leases: Vec<_> = targets.iter().map(|target| self.report.leases.remove_entry(&target.upgrade.id)).collect();
        let own_permit = &Semaphore::new(1);
        let probes = stream::iter(targets.into_iter().zip(leases)).map(|(target, lease)| async move {
            let _permit = tokio::select! {
                biased;
                permit = own_permit.acquire() => permit,
                permit = SHARED_READ_PERMITS.acquire() => permit,
            };
            let probe = async move {
                let mut prober = Self::new(request, lease.into_iter().collect(), target.shared_lists.clone());
                prober.probe(&target).await;
                (prober.report, prober.target_checks)
            };
            Box::pin(probe).await
        });
        let mut probes = probes.buffered(MAX_CONCURRENT_TARGETS);
        while let Some((report, target_checks)) = probes.next().await {
            self.report.results.extend(report.results);
            self.report.leases.extend(report.leases);
            self.report.matches.extend(report.matches);
            self.report.needs_complete_probe |= report.needs_complete_probe;
            self.target_checks.extend(target_checks);
            // Shared lists answer without waiting, and other clusters need this thread too.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn result_for(&mut self, target: &ProbedTarget<'_>) -> Option<PreflightResult> {
        let &ProbedTarget { rollout, upgrade, is_first, .. } = target;
        let mut result = PreflightResult { remaining_hops: upgrade.path.remaining.clone(), ..Default::default() };
        if upgrade.id.target.is_selector_placeholder() && rollout.spec.has_target_selector {
            match self.read_selector(rollout).await {
                // Each match becomes an upgrade of its own, which the next probe reads.
                Ok(true) => self.report.needs_complete_probe = true,
                Ok(false) => {
                    let message = "nothing in this cluster matches the driver's selector";
                    result.no_match = Some(Wait::new(Reason::NoMatch, message));
                }
                Err(wait) => result.blockers.push(wait),
            }
            return Some(result);
        }
        if rollout.spec.has_target_selector && self.request.is_partial {
            result.blockers.extend(Box::pin(self.confirm_match(rollout, upgrade)).await.err());
        } else if rollout.spec.has_target_selector && is_first {
            // A selector that cannot be read keeps its last matches.
            self.read_selector(rollout).await.ok();
        }
        TargetPreflight::new(self, rollout, upgrade, result).run().await
    }

    /// Reads the rollout's selector. Returns whether it matches any target.
    async fn read_selector(&mut self, rollout: &Rollout) -> Result<bool, Wait> {
        let request = self.request;
        let mut upgrades = request.upgrades.iter().filter(|upgrade| upgrade.id.rollout == rollout.spec.name);
        let known = upgrades.find_map(|upgrade| upgrade.management_cluster.as_deref());
        let matches = selector_matches(rollout, &request.cluster, known, None, self.reader()?).await?;
        let has_match = !matches.targets.is_empty();
        self.report.matches.insert(rollout.spec.name.clone(), matches);
        Ok(has_match)
    }

    /// A partial probe does not list what the selector matches, so a target that may start has its own labels read.
    /// A run keeps the targets that it has touched, whatever their labels.
    async fn confirm_match(&mut self, rollout: &Rollout, upgrade: &Upgrade) -> Result<(), Wait> {
        let request = self.request;
        let is_touched = upgrade.has_changed_version() || upgrade.has_failure();
        if !upgrade.is_waiting() || is_touched || request.needs_only_status(rollout, upgrade) {
            return Ok(());
        }
        let (known, target) = (upgrade.management_cluster.as_deref(), &upgrade.id.target);
        let matches = selector_matches(rollout, &request.cluster, known, Some(target), self.reader()?).await?;
        if matches.targets.is_empty() {
            self.report.needs_complete_probe = true;
            return Err(Wait::new(Reason::InProgress, format!("the driver's selector no longer matches {target}")));
        }
        Ok(())
    }
}

/// The targets that the selector of a rollout's driver matches for this cluster. `known` is the management cluster in
/// which earlier matches were read. With `only`, no other target is looked for.
pub async fn selector_matches(
    rollout: &Rollout,
    cluster: &Cluster,
    known: Option<&ManagementCluster>,
    only: Option<&TargetName>,
    reader: &mut Reader,
) -> Result<SelectorMatches, Wait> {
    let method = rollout.method(cluster);
    let spec = render_driver(&method.driver, cluster.template_values(None, &method.spec.version))?;
    let targets = match spec.cluster_of_target().zip(method.management_cluster(&spec)?) {
        None => spec.matching_targets(only, reader).await?,
        Some((name, endpoint)) => {
            // The objects of another management cluster would be new targets, with no identity to compare.
            verify_management_cluster(reader.client(), name, endpoint, known).await?;
            let reader = reader.peer(endpoint).await.map_err(|error| error.in_management_cluster(name).wait())?;
            let in_management = |wait: Wait| Wait::new(wait.reason, format!("in {name}, {}", wait.message));
            spec.matching_targets(only, reader).await.map_err(in_management)?
        }
    };
    Ok(SelectorMatches { settings: rollout.spec.settings_hash.clone(), targets })
}
