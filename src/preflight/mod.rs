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

pub use self::results::{Checks, Occasion};
use self::results::{Moment, TargetChecks};
use crate::{
    checks::{self, CheckSpec, runner::ResultSignal},
    clients::Clients,
    config::{
        fleet::{Cluster, Rollout},
        job::{Job, render_check, render_driver},
    },
    domain::{
        health::Reading,
        reconcile::{
            preflight_result::Finding,
            target_status::{Position, Survey},
        },
        schedule::window::Span,
        spec::selector_matches::{Matches, MatchesByRollout},
        types::{
            cluster_identity::Identity,
            names::{UpgradeId, short_hash},
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Upgrade, orphan::Trace},
    },
    drivers::{DriverSpec, Focus, Observation},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        lease::TargetLease,
        rbac::{self, Permission},
        read::Reader,
    },
};

/// Once a probe has taken this long, it reads its other targets several at a time, and they share no reads.
const SERIAL_FOR: Duration = Duration::from_secs(1);
const TARGETS_AT_ONCE: usize = 16;

pub struct Brief {
    pub cluster: Arc<Cluster>,
    /// Why there is none, if the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub upgrades: Vec<Arc<Upgrade>>,
    /// Nothing waits for this look, so a proven target that has not changed since the last is left at that.
    pub is_routine: bool,
    pub occasion: Occasion,
}

impl Brief {
    pub fn has_checks(&self) -> bool {
        self.targets().any(|(rollout, _)| !rollout.method(&self.cluster).checks.is_empty())
    }

    pub fn has_attempt(&self) -> bool {
        self.upgrades.iter().any(|upgrade| upgrade.in_flight().is_some())
    }

    fn targets(&self) -> impl Iterator<Item = (&Rollout, &Upgrade)> {
        self.upgrades.iter().filter_map(|upgrade| {
            let rollout = self.rollouts.iter().find(|rollout| rollout.rules.name == upgrade.id.rollout)?;
            Some((rollout.as_ref(), upgrade.as_ref()))
        })
    }
}

pub type Leases = HashMap<UpgradeId, TargetLease>;

#[derive(Default)]
pub struct Inspection {
    /// An upgrade in flight has none: its Upgrader watches it.
    pub findings: HashMap<UpgradeId, Finding>,
    pub leases: Leases,
    /// Of the selectors that could be read.
    pub matches: MatchesByRollout,
    pub components: BTreeMap<String, Component>,
    /// With all that was read.
    pub reader: Option<Reader>,
    /// For the checks' results that arrive later.
    pub signal: Option<ResultSignal>,
}

#[derive(Default)]
pub struct Component {
    pub reading: Reading,
    /// The first run of its check has not ended yet.
    pub is_pending: bool,
    /// The upgrades that list it among their checks.
    pub guards: Vec<UpgradeId>,
}

/// `leases` are as an earlier look saw them. `checks` may be `None` only if the brief has none.
pub async fn inspect(brief: Brief, mut leases: Leases, checks: Option<&Checks>) -> Inspection {
    let began = Instant::now();
    leases.retain(|id, _| brief.upgrades.iter().any(|upgrade| upgrade.id == *id));
    let mut inspector = Inspector::new(&brief, leases, MatchesByRollout::default());
    let mut remaining = Vec::new();
    for (rollout, upgrade) in brief.targets() {
        if began.elapsed() < SERIAL_FOR {
            inspector.inspect(rollout, upgrade, brief.is_routine).instrument(span(&upgrade.id)).await;
        } else {
            remaining.push((rollout, upgrade));
        }
    }
    if !remaining.is_empty() {
        Box::pin(inspector.inspect_together(&brief, remaining)).await;
    }
    let Inspector { reader, mut inspection, target_checks, .. } = inspector;
    if let Some(checks) = checks {
        Box::pin(checks.read(&brief, &target_checks, began, &mut inspection)).await;
    }
    Inspection { reader: reader.ok(), ..inspection }
}

/// For a rollout whose driver has a selector.
pub async fn matches(rollout: &Rollout, cluster: &Cluster, reader: &mut Reader) -> Result<Matches, Wait> {
    let method = rollout.method(cluster);
    let spec = render_driver(&method.driver, cluster.values(None, &method.rules.version))?;
    Ok(Matches { settings: rollout.rules.settings.clone(), targets: spec.matches(reader).await? })
}

/// At the highest level, so that no filter takes the names off a warning.
pub fn span(id: &UpgradeId) -> tracing::Span {
    tracing::error_span!("fleet", cluster = %id.cluster, rollout = %id.rollout, target = %id.target)
}

fn hop<'a>(upgrade: &'a Upgrade, finding: &'a Finding) -> &'a Version {
    finding.stops.first().unwrap_or(&upgrade.to)
}

fn goal<'a>(upgrade: &'a Upgrade, finding: &'a Finding) -> &'a Version {
    if upgrade.rollback().is_some() { upgrade.goal() } else { hop(upgrade, finding) }
}

/// The permissions that are missing, in the cluster or else in its management cluster.
async fn denied(job: &Job, discovered: Option<Vec<Permission>>, reader: &mut Reader) -> Result<Option<Wait>, ApiError> {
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
fn target_uid(survey: &Survey, id: &UpgradeId, cluster: Option<&Identity>) -> Option<Arc<str>> {
    if !survey.uid.is_empty() {
        return Some(survey.uid.as_str().into());
    }
    cluster.map(|cluster| format!("{}/{}", cluster.uid.as_ref().unwrap_or(&cluster.server), id.target).into())
}

type Surveyed = (Survey, Box<dyn Observation>);

struct Inspector<'a> {
    cluster: &'a Cluster,
    /// Shared by all rollouts, so that what two of them need is read once.
    reader: Result<Reader, Wait>,
    inspection: Inspection,
    /// They are read last, once it is known how each target stands.
    target_checks: Vec<TargetChecks>,
}

impl<'a> Inspector<'a> {
    fn new(brief: &'a Brief, leases: Leases, matches: MatchesByRollout) -> Self {
        Self {
            cluster: &brief.cluster,
            reader: brief.client.clone().map(Reader::new),
            inspection: Inspection { leases, matches, ..Inspection::default() },
            target_checks: Vec::new(),
        }
    }

    async fn inspect_together(&mut self, brief: &'a Brief, targets: Vec<(&Rollout, &Upgrade)>) {
        let mut reads = Vec::new();
        for (rollout, upgrade) in targets {
            let lease = self.inspection.leases.remove_entry(&upgrade.id);
            let mut inspector = Self::new(brief, lease.into_iter().collect(), self.inspection.matches.clone());
            reads.push(Box::pin(async move {
                inspector.inspect(rollout, upgrade, brief.is_routine).instrument(span(&upgrade.id)).await;
                (inspector.inspection, inspector.target_checks)
            }));
        }
        let mut reads = stream::iter(reads).buffered(TARGETS_AT_ONCE);
        while let Some((inspection, target_checks)) = reads.next().await {
            self.inspection.findings.extend(inspection.findings);
            self.inspection.leases.extend(inspection.leases);
            self.inspection.matches.extend(inspection.matches);
            self.target_checks.extend(target_checks);
        }
    }

    async fn inspect(&mut self, rollout: &Rollout, upgrade: &Upgrade, is_routine: bool) {
        let mut finding = Finding::default();
        finding.stops.clone_from(&upgrade.ladder.ahead);
        if rollout.rules.selects {
            let found = self.select(rollout).await;
            if upgrade.id.target.stands_for_selector() {
                match found {
                    Ok(()) => {
                        finding.no_match =
                            Some(Wait::new(Reason::NoMatch, "nothing in this cluster matches the driver's selector"))
                    }
                    Err(wait) => finding.blockers.push(wait),
                }
                // Having just been found is no verdict on a target, and the next look has it as an upgrade of its own.
                finding.no_match.take_if(|_| {
                    self.inspection.matches.get(&rollout.rules.name).is_some_and(|it| !it.targets.is_empty())
                });
                self.inspection.findings.insert(upgrade.id.clone(), finding);
                return;
            }
        }
        let has_alerts = upgrade.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
        if is_routine && upgrade.is_proven() && has_alerts && self.is_unchanged(rollout, upgrade, &finding).await {
            self.render_checks(rollout, upgrade, &mut finding);
            finding.is_unchanged = true;
            self.inspection.findings.insert(upgrade.id.clone(), finding);
            return;
        }
        let (mut permissions, mut evictions) = (None, Vec::new());
        if upgrade.in_flight().is_none() {
            let surveyed = self.survey(rollout, upgrade, &mut finding).await;
            match surveyed {
                Ok((survey, observation)) => {
                    (finding.state, finding.warnings) = (observation.state(), observation.warnings());
                    let is_leased = finding.trace.is_some();
                    finding.trace =
                        observation.trace().map(|mark| Trace { is_leased, ..mark }).or(finding.trace.take());
                    if survey.has_arrived() {
                        self.is_unchanged(rollout, upgrade, &finding).await;
                    }
                    if upgrade.is_waiting() && upgrade.rollback().is_none() && survey.blockers.is_empty() {
                        evictions = observation.evictions(goal(upgrade, &finding));
                    }
                    (finding.survey, permissions) = (Some(survey), observation.permissions());
                }
                Err(wait) => finding.blockers.push(wait),
            }
        }
        if upgrade.is_waiting() && !upgrade.is_resting() && upgrade.rollback().is_none() {
            finding.blockers.extend(self.cluster.hold.as_deref().cloned());
        }
        let driver = self.driver(rollout, upgrade, &finding);
        let checks = self.render_checks(rollout, upgrade, &mut finding);
        if upgrade.in_flight().is_some() {
            return;
        }
        let unread = upgrade.last_result.as_ref().filter(|last| last.alerts.is_none() && finding.survey.is_some());
        if let (Some(last), Ok(reader)) = (unread, &mut self.reader) {
            finding.alerts =
                checks::alerts_during(&checks, Span { start: last.started_at, end: last.completed_at }, reader).await;
        }
        if let Ok(driver) = driver {
            let management = rollout.method(self.cluster).manager(&driver).ok().flatten().cloned();
            let identity = self.reader.as_ref().ok().and_then(|reader| reader.client().known_identity());
            finding.target_uid =
                finding.survey.as_ref().and_then(|survey| target_uid(survey, &upgrade.id, identity.as_ref()));
            let job = Job { endpoint: self.cluster.endpoint.clone(), identity, management, driver, checks };
            // Where the target itself is a mistake, what it would need is beside the point.
            let is_due = upgrade.is_waiting()
                && !upgrade.is_resting()
                && finding.blockers.iter().all(|it| it.reason != Reason::Invalid);
            if let (Ok(reader), true) = (&mut self.reader, is_due) {
                let denied = denied(&job, permissions, reader).await;
                finding.deny(denied.unwrap_or_else(|error| Some(error.wait())));
                finding.blockers.extend(webhook_outage(&upgrade.id, reader.client()).await);
                if let Some(survey) =
                    finding.survey.as_mut().filter(|it| it.unhealthy.is_none() && finding.blockers.is_empty())
                {
                    survey.unhealthy =
                        Box::pin(evictions::of_workload(&upgrade.id.target, evictions, reader.client())).await;
                }
                if job.driver.driver().nature().whole_cluster && upgrade.rollback().is_none() {
                    let waivers = rollout.waivers.iter().filter(|it| {
                        let is_for_version = it.version.as_ref().is_none_or(|version| version.stands_for(&upgrade.to));
                        is_for_version && it.selector.matches(&self.cluster.labels)
                    });
                    let to = hop(upgrade, &finding).clone();
                    kubernetes::examine(job.driver.driver(), &to, &waivers.collect::<Vec<_>>(), reader, &mut finding)
                        .await;
                }
            }
            finding.fingerprint = short_hash(&json!([job.endpoint, job.driver]).to_string());
            finding.job = json!(job);
        }
        self.inspection.findings.insert(upgrade.id.clone(), finding);
    }

    /// Whether the target is as it was when this was last asked.
    async fn is_unchanged(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &Finding) -> bool {
        let (Ok(spec), Ok(reader)) = (self.driver(rollout, upgrade, finding), &mut self.reader) else { return false };
        let Some(glance) = spec.driver().glance(reader).await else { return false };
        let question = format!("{} {}", upgrade.id.rollout, upgrade.id.target);
        let is_unchanged = reader.client().kept::<String>(&question).is_some_and(|known| known == glance);
        reader.client().keep(&question, glance);
        is_unchanged
    }

    /// Reads the rollout's selector, once in a look.
    async fn select(&mut self, rollout: &Rollout) -> Result<(), Wait> {
        if !self.inspection.matches.contains_key(&rollout.rules.name) {
            let found = matches(rollout, self.cluster, self.reader.as_mut().map_err(|wait| wait.clone())?).await?;
            self.inspection.matches.insert(rollout.rules.name.clone(), found);
        }
        Ok(())
    }

    fn driver(&self, rollout: &Rollout, upgrade: &Upgrade, finding: &Finding) -> Result<DriverSpec, Wait> {
        let spec =
            render_driver(&rollout.method(self.cluster).driver, self.cluster.values(None, goal(upgrade, finding)))?;
        spec.aimed_at(&upgrade.id.target)
    }

    async fn survey(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut Finding) -> Result<Surveyed, Wait> {
        let spec = self.driver(rollout, upgrade, finding)?;
        let client = self.reader.as_ref().map_err(Wait::clone)?.client();
        if let (Some(endpoint), Some(management)) =
            (rollout.method(self.cluster).manager(&spec)?, spec.driver().management())
        {
            let manager = identity::manager(client, management.cluster, endpoint, upgrade.manager.as_deref()).await?;
            finding.manager = Some(Box::new(manager));
        }
        let surveyed = self.survey_with_lease(rollout, &spec, upgrade, finding).await?;
        let stops = upgrade.ladder.needed(&rollout.method(self.cluster).rules.via, &surveyed.0.set_to);
        let is_free = (upgrade.is_waiting() || upgrade.is_out_of_scope())
            && !upgrade.is_resting()
            && upgrade.rollback().is_none();
        if !is_free || stops == finding.stops {
            return Ok(surveyed);
        }
        finding.stops = stops;
        self.survey_hop(rollout, &self.driver(rollout, upgrade, finding)?, upgrade, finding).await
    }

    async fn survey_with_lease(
        &mut self,
        rollout: &Rollout,
        spec: &DriverSpec,
        upgrade: &Upgrade,
        finding: &mut Finding,
    ) -> Result<Surveyed, Wait> {
        if upgrade.is_proven() {
            return self.survey_hop(rollout, spec, upgrade, finding).await;
        }
        let client = self.reader.as_ref().map_err(Wait::clone)?.client().clone();
        let mut lease = self.inspection.leases.remove(&upgrade.id).unwrap_or_else(|| spec.driver().target().lease());
        // The probe before a start often follows another at once. Taking the Lease fails if it is no longer vacant.
        if upgrade.is_ready() && lease.assume_vacant(&client) {
            let (survey, observation) = self.survey_hop(rollout, spec, upgrade, finding).await?;
            if survey.position == Position::Elsewhere && observation.trace().is_none() {
                self.inspection.leases.insert(upgrade.id.clone(), lease);
                return Ok((survey, observation));
            }
            self.reader = Ok(Reader::new(client.clone()));
        }
        // The Lease comes first: read last, it could be free only because its holder has just failed.
        let inspected = lease.inspect(&client).await;
        self.inspection.leases.insert(upgrade.id.clone(), lease);
        (finding.locked, finding.trace) = inspected.map_err(|error| error.wait())?;
        self.survey_hop(rollout, spec, upgrade, finding).await
    }

    async fn survey_hop(
        &mut self,
        rollout: &Rollout,
        spec: &DriverSpec,
        upgrade: &Upgrade,
        finding: &Finding,
    ) -> Result<Surveyed, Wait> {
        let (to, management) = (goal(upgrade, finding), rollout.method(self.cluster).manager(spec)?);
        let clients = Clients { kubernetes: self.reader.as_mut().map_err(|wait| wait.clone())? };
        let mut context = Focus { clients, to, end: &upgrade.to, flight: None, management, results: None };
        let observation = spec.driver().observe(&mut context).await.map_err(|error| error.wait())?;
        Ok((observation.survey(to, upgrade.last_move.as_ref())?, observation))
    }

    /// Fills in the templates of the rollout's checks, and notes them to be read.
    fn render_checks(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut Finding) -> Vec<CheckSpec> {
        let seen = finding
            .survey
            .as_ref()
            .map(|survey| survey.from.clone())
            .filter(|_| upgrade.is_waiting() && !upgrade.is_resting());
        let mut checks = Vec::new();
        for spec in &rollout.method(self.cluster).checks {
            match render_check(
                spec,
                self.cluster.values(seen.as_ref().or(upgrade.from.as_ref()), hop(upgrade, finding)),
            ) {
                Ok(spec) => checks.push(spec),
                // No verdict may be reached without this check.
                Err(mistake) => finding.blockers.extend(finding.survey.take().map(|_| mistake)),
            }
        }
        if !checks.is_empty() {
            let moment = Moment::of(upgrade, finding, hop(upgrade, finding));
            self.target_checks.push(TargetChecks { id: upgrade.id.clone(), specs: checks.clone(), moment });
        }
        checks
    }
}
