//! One look at a cluster: permissions, Leases, targets and checks. It writes nothing. The Validator and `plan` share it.

pub mod kubernetes;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use serde_json::json;
use tracing::Instrument;

use crate::{
    checks::{self, CheckSpec, When},
    config::{
        fleet::{Cluster, Rollout},
        job::{Job, render_check, render_driver},
    },
    domain::{
        finding::Finding,
        health::Reading,
        legacy::Trace,
        matches::{Matches, MatchesByRollout},
        names::{UpgradeId, short_hash},
        survey::Survey,
        upgrade::Upgrade,
        version::Version,
        wait::{Reason, Wait},
        window::Span,
    },
    drivers::{DriverSpec, Focus, Observation},
    k8s::{
        access::{self, Permission},
        client::Client,
        error::ApiError,
        lease::TargetLease,
        reader::Reader,
    },
};

pub struct Brief {
    pub cluster: Arc<Cluster>,
    /// Why there is none, if the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub rollouts: Vec<Arc<Rollout>>,
    pub upgrades: Vec<Arc<Upgrade>>,
    /// Nothing waits for this look, so a proven target that has not changed since the last is left at that.
    pub is_routine: bool,
}

pub type Leases = HashMap<UpgradeId, TargetLease>;

#[derive(Default)]
pub struct Inspection {
    /// An upgrade in flight has none: its Upgrader watches it. Nor has one that a routine look finds unchanged.
    pub findings: HashMap<UpgradeId, Finding>,
    pub leases: Leases,
    /// Of the selectors that could be read.
    pub matches: MatchesByRollout,
    pub components: BTreeMap<String, Component>,
    /// With all that was read.
    pub reader: Option<Reader>,
}

#[derive(Default)]
pub struct Component {
    pub reading: Reading,
    /// The upgrades that list it among their checks.
    pub guards: Vec<UpgradeId>,
}

/// `leases` are as an earlier look saw them.
pub async fn inspect(
    Brief { cluster, client, rollouts, upgrades, is_routine }: Brief,
    mut leases: Leases,
) -> Inspection {
    leases.retain(|id, _| upgrades.iter().any(|upgrade| upgrade.id == *id));
    let inspection = Inspection { leases, ..Inspection::default() };
    let mut inspector = Inspector { cluster: &cluster, reader: client.map(Reader::new), inspection };
    for upgrade in &upgrades {
        let Some(rollout) = rollouts.iter().find(|rollout| rollout.rules.name == upgrade.id.rollout) else { continue };
        inspector.inspect(rollout, upgrade, is_routine).instrument(span(&upgrade.id)).await;
    }
    Inspection { reader: inspector.reader.ok(), ..inspector.inspection }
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
    if upgrade.recalled.is_some() { upgrade.goal() } else { hop(upgrade, finding) }
}

/// The permissions that are missing, in the cluster or else in its management cluster.
async fn denied(job: &Job, discovered: Option<Vec<Permission>>, reader: &mut Reader) -> Result<Option<Wait>, ApiError> {
    let own = access::missing(reader.client(), &job.permissions(discovered)).await?;
    let (None, Some(endpoint), Some(management)) = (&own, &job.management, job.driver.driver().management()) else {
        return Ok(own);
    };
    let missing = access::missing(reader.peer(endpoint).await?.client(), &management.permissions).await?;
    Ok(missing.map(|wait| Wait::new(wait.reason, format!("in {}, {}", management.cluster, wait.message))))
}

type Surveyed = (Survey, Box<dyn Observation>);

struct Inspector<'a> {
    cluster: &'a Cluster,
    /// Shared by all rollouts, so that what two of them need is read once.
    reader: Result<Reader, Wait>,
    inspection: Inspection,
}

impl Inspector<'_> {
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
            self.check(rollout, upgrade, &mut finding).await;
            return;
        }
        let mut permissions = None;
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
                    (finding.survey, permissions) = (Some(survey), observation.permissions());
                }
                Err(wait) => finding.blockers.push(wait),
            }
        }
        let driver = self.driver(rollout, upgrade, &finding);
        let checks = self.check(rollout, upgrade, &mut finding).await;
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
            let job = Job { endpoint: self.cluster.endpoint.clone(), management, driver, checks };
            // Where the target itself is a mistake, what it would need is beside the point.
            let is_due = upgrade.is_waiting()
                && !upgrade.is_resting()
                && finding.blockers.iter().all(|it| it.reason != Reason::Invalid);
            if let (Ok(reader), true) = (&mut self.reader, is_due) {
                let denied = denied(&job, permissions, reader).await;
                finding.deny(denied.unwrap_or_else(|error| Some(error.wait())));
                if job.driver.driver().nature().whole_cluster && upgrade.recalled.is_none() {
                    let waivers = rollout.waivers.iter().filter(|it| it.selector.matches(&self.cluster.labels));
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
        // The Lease comes first: read last, it could be free only because its holder has just failed.
        if !upgrade.is_proven() {
            let lease =
                self.inspection.leases.entry(upgrade.id.clone()).or_insert_with(|| spec.driver().target().lease());
            (finding.locked, finding.trace) = lease.inspect(client).await.map_err(|error| error.wait())?;
        }
        let surveyed = self.survey_hop(rollout, &spec, upgrade, finding).await?;
        let stops = upgrade.ladder.needed(&rollout.method(self.cluster).rules.via, &surveyed.0.set_to);
        let is_free =
            (upgrade.is_waiting() || upgrade.is_excused()) && !upgrade.is_resting() && upgrade.recalled.is_none();
        if !is_free || stops == finding.stops {
            return Ok(surveyed);
        }
        finding.stops = stops;
        self.survey_hop(rollout, &self.driver(rollout, upgrade, finding)?, upgrade, finding).await
    }

    async fn survey_hop(
        &mut self,
        rollout: &Rollout,
        spec: &DriverSpec,
        upgrade: &Upgrade,
        finding: &Finding,
    ) -> Result<Surveyed, Wait> {
        let (to, management) = (goal(upgrade, finding), rollout.method(self.cluster).manager(spec)?);
        let (reader, focus) = (
            self.reader.as_mut().map_err(|wait| wait.clone())?,
            Focus { to, end: &upgrade.to, flight: None, management },
        );
        let observation = spec.driver().observe(reader, &focus).await.map_err(|error| error.wait())?;
        Ok((observation.survey(to, upgrade.last_move.as_ref())?, observation))
    }

    /// Reads the rollout's checks, and returns them with their templates filled in.
    async fn check(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut Finding) -> Vec<CheckSpec> {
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
        let moment = match &finding.survey {
            _ if upgrade.is_proven() || upgrade.is_resting() => When::Soak,
            Some(survey) if survey.has_arrived() => When::After,
            _ => When::Before,
        };
        for spec in &checks {
            let reading = match &mut self.reader {
                Ok(reader) => spec.check().read(reader).await,
                Err(unreachable) => Reading::unknown(unreachable.clone()),
            };
            if spec.applies(moment) && self.reader.is_ok() {
                finding.unhealthy.extend(reading.blocker(spec.check().name()));
            }
            let component = self.inspection.components.entry(spec.check().name().to_owned()).or_default();
            component.reading.merge(reading);
            component.guards.push(upgrade.id.clone());
        }
        checks
    }
}
