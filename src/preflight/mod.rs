//! One look at a cluster: permissions, Leases, targets and checks. It writes nothing. The Validator and `plan` share it.

mod evictions;
pub mod identity;
mod kubernetes;
mod results;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::time::Instant;
use tracing::Instrument;

use self::results::{CheckPhase, TargetChecks};
pub use self::results::{ClusterChecks, ProbeContext};
use crate::{
    checks::{self, CheckSpec, runner::ResultSignal},
    clients::Clients,
    config::{
        fleet::{Cluster, Rollout},
        job::{AttemptSpec, render_check, render_driver},
    },
    domain::{
        health::CheckReading,
        reconcile::{
            preflight_result::PreflightResult,
            target_status::{TargetStatus, VersionPosition},
        },
        schedule::window::Span,
        spec::selector_matches::{MatchesByRollout, SelectorMatches},
        types::{
            cluster_identity::ClusterIdentity,
            names::{UpgradeId, short_hash},
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Upgrade, orphan::OrphanEvidence},
    },
    drivers::{DriverSpec, Observation, ObserveContext},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        lease::TargetLease,
        rbac::{self, Permission},
        read::Reader,
    },
};

/// Once a probe has taken this long, it reads its other targets several at a time, and they share no reads.
const MAX_SERIAL_TIME: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_TARGETS: usize = 16;

pub struct PreflightRequest {
    pub cluster: Arc<Cluster>,
    /// Why there is none, if the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub upgrades: Vec<Arc<Upgrade>>,
    /// Nothing waits for this look, so a proven target that has not changed since the last is left at that.
    pub is_routine: bool,
    pub occasion: ProbeContext,
}

impl PreflightRequest {
    pub fn has_checks(&self) -> bool {
        self.targets().any(|(rollout, _)| !rollout.method(&self.cluster).checks.is_empty())
    }

    pub fn has_attempt(&self) -> bool {
        self.upgrades.iter().any(|upgrade| upgrade.in_flight().is_some())
    }

    fn targets(&self) -> impl Iterator<Item = (&Rollout, &Upgrade)> {
        self.upgrades.iter().filter_map(|upgrade| {
            let rollout = self.rollouts.iter().find(|rollout| rollout.spec.name == upgrade.id.rollout)?;
            Some((rollout.as_ref(), upgrade.as_ref()))
        })
    }
}

pub type Leases = HashMap<UpgradeId, TargetLease>;

#[derive(Default)]
pub struct PreflightReport {
    /// An upgrade in flight has none: its Upgrader watches it.
    pub results: HashMap<UpgradeId, PreflightResult>,
    pub leases: Leases,
    /// Of the selectors that could be read.
    pub matches: MatchesByRollout,
    pub components: BTreeMap<String, ComponentResult>,
    /// With all that was read.
    pub reader: Option<Reader>,
    /// For the checks' results that arrive later.
    pub signal: Option<ResultSignal>,
}

#[derive(Default)]
pub struct ComponentResult {
    pub reading: CheckReading,
    /// The first run of its check has not ended yet.
    pub is_pending: bool,
    /// The upgrades that list it among their checks.
    pub used_by: Vec<UpgradeId>,
}

/// `leases` are as an earlier look saw them. `checks` may be `None` only if the brief has none.
pub async fn run(brief: PreflightRequest, mut leases: Leases, checks: Option<&ClusterChecks>) -> PreflightReport {
    let began = Instant::now();
    leases.retain(|id, _| brief.upgrades.iter().any(|upgrade| upgrade.id == *id));
    let mut inspector = TargetProber::new(&brief, leases, MatchesByRollout::default());
    let mut remaining = Vec::new();
    for (rollout, upgrade) in brief.targets() {
        if began.elapsed() < MAX_SERIAL_TIME {
            inspector.probe_target(rollout, upgrade, brief.is_routine).instrument(upgrade_span(&upgrade.id)).await;
        } else {
            remaining.push((rollout, upgrade));
        }
    }
    if !remaining.is_empty() {
        Box::pin(inspector.probe_concurrently(&brief, remaining)).await;
    }
    let TargetProber { reader, report: mut inspection, target_checks, .. } = inspector;
    if let Some(checks) = checks {
        Box::pin(checks.read(&brief, &target_checks, began, &mut inspection)).await;
    }
    PreflightReport { reader: reader.ok(), ..inspection }
}

/// For a rollout whose driver has a selector.
pub async fn selector_matches(
    rollout: &Rollout,
    cluster: &Cluster,
    reader: &mut Reader,
) -> Result<SelectorMatches, Wait> {
    let method = rollout.method(cluster);
    let spec = render_driver(&method.driver, cluster.template_values(None, &method.spec.version))?;
    Ok(SelectorMatches { settings: rollout.spec.settings_hash.clone(), targets: spec.matching_targets(reader).await? })
}

/// At the highest level, so that no filter takes the names off a warning.
pub fn upgrade_span(id: &UpgradeId) -> tracing::Span {
    tracing::error_span!("fleet", cluster = %id.cluster, rollout = %id.rollout, target = %id.target)
}

fn hop<'a>(upgrade: &'a Upgrade, finding: &'a PreflightResult) -> &'a Version {
    finding.remaining_hops.first().unwrap_or(&upgrade.to)
}

fn goal<'a>(upgrade: &'a Upgrade, finding: &'a PreflightResult) -> &'a Version {
    if upgrade.rollback().is_some() { upgrade.next_version() } else { hop(upgrade, finding) }
}

/// The permissions that are missing, in the cluster or else in its management cluster.
async fn denied(
    job: &AttemptSpec,
    discovered: Option<Vec<Permission>>,
    reader: &mut Reader,
) -> Result<Option<Wait>, ApiError> {
    let own = rbac::missing(reader.client(), &job.permissions(discovered)).await?;
    let (None, Some(endpoint), Some(management)) = (&own, &job.management, job.driver.driver().management()) else {
        return Ok(own);
    };
    let missing = rbac::missing(reader.peer(endpoint).await?.client(), &management.permissions).await?;
    Ok(missing.map(|wait| Wait::new(wait.reason, format!("in {}, {}", management.cluster, wait.message))))
}

/// Whether the admission webhook that failed this target's last start is still down.
async fn webhook_outage(id: &UpgradeId, client: &Client) -> Option<Wait> {
    let write = client.blocked_writes().get(&id.target).cloned()?;
    match Box::pin(write.dry_run(client)).await {
        Err(error) if matches!(error.kind, ErrorKind::WebhookDown | ErrorKind::Unavailable) => Some(error.wait()),
        Ok(_) | Err(_) => {
            client.blocked_writes().remove(&id.target);
            None
        }
    }
}

/// A target with no object of its own, such as a cluster's nodes, is known by its cluster.
fn target_uid(survey: &TargetStatus, id: &UpgradeId, cluster: Option<&ClusterIdentity>) -> Option<Arc<str>> {
    if !survey.uid.is_empty() {
        return Some(survey.uid.as_str().into());
    }
    cluster.map(|cluster| format!("{}/{}", cluster.uid.as_ref().unwrap_or(&cluster.server), id.target).into())
}

type Surveyed = (TargetStatus, Box<dyn Observation>);

struct TargetProber<'a> {
    cluster: &'a Cluster,
    /// Shared by all rollouts, so that what two of them need is read once.
    reader: Result<Reader, Wait>,
    report: PreflightReport,
    /// They are read last, once it is known how each target stands.
    target_checks: Vec<TargetChecks>,
}

impl<'a> TargetProber<'a> {
    fn new(brief: &'a PreflightRequest, leases: Leases, matches: MatchesByRollout) -> Self {
        Self {
            cluster: &brief.cluster,
            reader: brief.client.clone().map(Reader::new),
            report: PreflightReport { leases, matches, ..PreflightReport::default() },
            target_checks: Vec::new(),
        }
    }

    async fn probe_concurrently(&mut self, brief: &'a PreflightRequest, targets: Vec<(&Rollout, &Upgrade)>) {
        let mut reads = Vec::new();
        for (rollout, upgrade) in targets {
            let lease = self.report.leases.remove_entry(&upgrade.id);
            let mut inspector = Self::new(brief, lease.into_iter().collect(), self.report.matches.clone());
            reads.push(Box::pin(async move {
                inspector.probe_target(rollout, upgrade, brief.is_routine).instrument(upgrade_span(&upgrade.id)).await;
                (inspector.report, inspector.target_checks)
            }));
        }
        let mut reads = stream::iter(reads).buffered(MAX_CONCURRENT_TARGETS);
        while let Some((inspection, target_checks)) = reads.next().await {
            self.report.results.extend(inspection.results);
            self.report.leases.extend(inspection.leases);
            self.report.matches.extend(inspection.matches);
            self.target_checks.extend(target_checks);
        }
    }

    async fn probe_target(&mut self, rollout: &Rollout, upgrade: &Upgrade, is_routine: bool) {
        let mut finding = PreflightResult::default();
        finding.remaining_hops.clone_from(&upgrade.path.remaining);
        if rollout.spec.has_target_selector {
            let found = self.read_selector(rollout).await;
            if upgrade.id.target.is_selector_placeholder() {
                match found {
                    Ok(()) => {
                        finding.no_match =
                            Some(Wait::new(Reason::NoMatch, "nothing in this cluster matches the driver's selector"))
                    }
                    Err(wait) => finding.blockers.push(wait),
                }
                // Having just been found is no verdict on a target, and the next look has it as an upgrade of its own.
                finding
                    .no_match
                    .take_if(|_| self.report.matches.get(&rollout.spec.name).is_some_and(|it| !it.targets.is_empty()));
                self.report.results.insert(upgrade.id.clone(), finding);
                return;
            }
        }
        let has_alerts = upgrade.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
        if is_routine
            && upgrade.is_on_final_version()
            && has_alerts
            && self.is_unchanged(rollout, upgrade, &finding).await
        {
            self.render_checks(rollout, upgrade, &mut finding);
            finding.is_unchanged = true;
            self.report.results.insert(upgrade.id.clone(), finding);
            return;
        }
        let (mut permissions, mut evictions) = (None, Vec::new());
        if upgrade.in_flight().is_none() {
            let surveyed = self.observe(rollout, upgrade, &mut finding).await;
            match surveyed {
                Ok((survey, observation)) => {
                    (finding.driver_state, finding.warnings) = (observation.driver_state(), observation.warnings());
                    let is_leased = finding.orphan_evidence.is_some();
                    finding.orphan_evidence = observation
                        .orphan_evidence()
                        .map(|mark| OrphanEvidence { is_leased, ..mark })
                        .or(finding.orphan_evidence.take());
                    if survey.has_arrived() {
                        self.is_unchanged(rollout, upgrade, &finding).await;
                    }
                    if upgrade.is_waiting() && upgrade.rollback().is_none() && survey.blockers.is_empty() {
                        evictions = observation.evictions(goal(upgrade, &finding));
                    }
                    (finding.status, permissions) = (Some(survey), observation.permissions());
                }
                Err(wait) => finding.blockers.push(wait),
            }
        }
        if upgrade.is_waiting() && !upgrade.is_waiting_at_hop() && upgrade.rollback().is_none() {
            finding.blockers.extend(self.cluster.hold.as_deref().cloned());
        }
        let driver = self.driver(rollout, upgrade, &finding);
        let checks = self.render_checks(rollout, upgrade, &mut finding);
        if upgrade.in_flight().is_some() {
            return;
        }
        let unread = upgrade.last_result.as_ref().filter(|last| last.alerts.is_none() && finding.status.is_some());
        if let (Some(last), Ok(reader)) = (unread, &mut self.reader) {
            finding.alerts =
                checks::alerts_during(&checks, Span { start: last.started_at, end: last.completed_at }, reader).await;
        }
        if let Ok(driver) = driver {
            let management = rollout.method(self.cluster).management_cluster(&driver).ok().flatten().cloned();
            let identity = self.reader.as_ref().ok().and_then(|reader| reader.client().known_identity());
            finding.target_uid =
                finding.status.as_ref().and_then(|survey| target_uid(survey, &upgrade.id, identity.as_ref()));
            let job = AttemptSpec { endpoint: self.cluster.endpoint.clone(), identity, management, driver, checks };
            // Where the target itself is a mistake, what it would need is beside the point.
            let is_due = upgrade.is_waiting()
                && !upgrade.is_waiting_at_hop()
                && finding.blockers.iter().all(|it| it.reason != Reason::Invalid);
            if let (Ok(reader), true) = (&mut self.reader, is_due) {
                let denied = denied(&job, permissions, reader).await;
                finding.apply_permission_review(denied.unwrap_or_else(|error| Some(error.wait())));
                finding.blockers.extend(webhook_outage(&upgrade.id, reader.client()).await);
                if let Some(survey) =
                    finding.status.as_mut().filter(|it| it.unhealthy.is_none() && finding.blockers.is_empty())
                {
                    survey.unhealthy =
                        Box::pin(evictions::of_workload(&upgrade.id.target, evictions, reader.client())).await;
                }
                if job.driver.driver().capabilities().whole_cluster && upgrade.rollback().is_none() {
                    let waivers = rollout.waivers.iter().filter(|it| {
                        let is_for_version =
                            it.version.as_ref().is_none_or(|version| version.matches_build(&upgrade.to));
                        is_for_version && it.selector.matches(&self.cluster.labels)
                    });
                    let to = hop(upgrade, &finding).clone();
                    kubernetes::check_concerns(
                        job.driver.driver(),
                        &to,
                        &waivers.collect::<Vec<_>>(),
                        reader,
                        &mut finding,
                    )
                    .await;
                }
            }
            finding.fingerprint = short_hash(&json!([job.endpoint, job.driver]).to_string());
            finding.job = json!(job);
        }
        self.report.results.insert(upgrade.id.clone(), finding);
    }

    /// Whether the target is as it was when this was last asked.
    async fn is_unchanged(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &PreflightResult) -> bool {
        let (Ok(spec), Ok(reader)) = (self.driver(rollout, upgrade, finding), &mut self.reader) else { return false };
        let Some(glance) = spec.driver().fingerprint(reader).await else { return false };
        let question = format!("{} {}", upgrade.id.rollout, upgrade.id.target);
        let is_unchanged = reader.client().cached::<String>(&question).is_some_and(|known| known == glance);
        reader.client().cache(&question, glance);
        is_unchanged
    }

    /// Reads the rollout's selector, once in a look.
    async fn read_selector(&mut self, rollout: &Rollout) -> Result<(), Wait> {
        if !self.report.matches.contains_key(&rollout.spec.name) {
            let found =
                selector_matches(rollout, self.cluster, self.reader.as_mut().map_err(|wait| wait.clone())?).await?;
            self.report.matches.insert(rollout.spec.name.clone(), found);
        }
        Ok(())
    }

    fn driver(&self, rollout: &Rollout, upgrade: &Upgrade, finding: &PreflightResult) -> Result<DriverSpec, Wait> {
        let spec = render_driver(
            &rollout.method(self.cluster).driver,
            self.cluster.template_values(None, goal(upgrade, finding)),
        )?;
        spec.for_target(&upgrade.id.target)
    }

    async fn observe(
        &mut self,
        rollout: &Rollout,
        upgrade: &Upgrade,
        finding: &mut PreflightResult,
    ) -> Result<Surveyed, Wait> {
        let spec = self.driver(rollout, upgrade, finding)?;
        let client = self.reader.as_ref().map_err(Wait::clone)?.client();
        if let (Some(endpoint), Some(management)) =
            (rollout.method(self.cluster).management_cluster(&spec)?, spec.driver().management())
        {
            let manager = identity::verify_management_cluster(
                client,
                management.cluster,
                endpoint,
                upgrade.management_cluster.as_deref(),
            )
            .await?;
            finding.management_cluster = Some(Box::new(manager));
        }
        let surveyed = self.observe_with_lease(rollout, &spec, upgrade, finding).await?;
        let stops = upgrade.path.remaining_hops(&rollout.method(self.cluster).spec.via, &surveyed.0.set_to);
        let is_free = (upgrade.is_waiting() || upgrade.is_out_of_scope())
            && !upgrade.is_waiting_at_hop()
            && upgrade.rollback().is_none();
        if !is_free || stops == finding.remaining_hops {
            return Ok(surveyed);
        }
        finding.remaining_hops = stops;
        self.observe_hop(rollout, &self.driver(rollout, upgrade, finding)?, upgrade, finding).await
    }

    async fn observe_with_lease(
        &mut self,
        rollout: &Rollout,
        spec: &DriverSpec,
        upgrade: &Upgrade,
        finding: &mut PreflightResult,
    ) -> Result<Surveyed, Wait> {
        if upgrade.is_on_final_version() {
            return self.observe_hop(rollout, spec, upgrade, finding).await;
        }
        let client = self.reader.as_ref().map_err(Wait::clone)?.client().clone();
        let mut lease = self.report.leases.remove(&upgrade.id).unwrap_or_else(|| spec.driver().target().lease());
        // The probe before a start often follows another at once. Taking the Lease fails if it is no longer vacant.
        if upgrade.is_ready() && lease.assume_vacant(&client) {
            let (survey, observation) = self.observe_hop(rollout, spec, upgrade, finding).await?;
            if survey.position == VersionPosition::OtherVersion && observation.orphan_evidence().is_none() {
                self.report.leases.insert(upgrade.id.clone(), lease);
                return Ok((survey, observation));
            }
            self.reader = Ok(Reader::new(client.clone()));
        }
        // The Lease comes first: read last, it could be free only because its holder has just failed.
        let inspected = lease.inspect(&client).await;
        self.report.leases.insert(upgrade.id.clone(), lease);
        (finding.locked, finding.orphan_evidence) = inspected.map_err(|error| error.wait())?;
        self.observe_hop(rollout, spec, upgrade, finding).await
    }

    async fn observe_hop(
        &mut self,
        rollout: &Rollout,
        spec: &DriverSpec,
        upgrade: &Upgrade,
        finding: &PreflightResult,
    ) -> Result<Surveyed, Wait> {
        let (to, management) = (goal(upgrade, finding), rollout.method(self.cluster).management_cluster(spec)?);
        let clients = Clients { kubernetes: self.reader.as_mut().map_err(|wait| wait.clone())? };
        let mut context =
            ObserveContext { clients, to, final_version: &upgrade.to, timers: None, management, results: None };
        let observation = spec.driver().observe(&mut context).await.map_err(|error| error.wait())?;
        Ok((observation.status(to, upgrade.last_change.as_ref())?, observation))
    }

    /// Fills in the templates of the rollout's checks, and notes them to be read.
    fn render_checks(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut PreflightResult) -> Vec<CheckSpec> {
        let seen = finding
            .status
            .as_ref()
            .map(|survey| survey.from.clone())
            .filter(|_| upgrade.is_waiting() && !upgrade.is_waiting_at_hop());
        let mut checks = Vec::new();
        for spec in &rollout.method(self.cluster).checks {
            match render_check(
                spec,
                self.cluster.template_values(seen.as_ref().or(upgrade.from.as_ref()), hop(upgrade, finding)),
            ) {
                Ok(spec) => checks.push(spec),
                // No verdict may be reached without this check.
                Err(mistake) => finding.blockers.extend(finding.status.take().map(|_| mistake)),
            }
        }
        if !checks.is_empty() {
            let moment = CheckPhase::of(upgrade, finding, hop(upgrade, finding));
            self.target_checks.push(TargetChecks { id: upgrade.id.clone(), specs: checks.clone(), phase: moment });
        }
        checks
    }
}
