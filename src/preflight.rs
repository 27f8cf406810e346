//! One look at a cluster: permissions, Leases, targets and checks. It writes nothing. The Validator and `plan` share it.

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
        names::{UpgradeId, short_hash},
        survey::Survey,
        upgrade::Upgrade,
        version::Version,
        wait::Wait,
        window::Span,
    },
    drivers::{DriverSpec, Focus},
    k8s::{access, client::Client, lease::TargetLease, reader::Reader},
};

pub struct Brief {
    pub cluster: Arc<Cluster>,
    /// Why there is none, if the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub upgrades: Vec<(Arc<Rollout>, Arc<Upgrade>)>,
}

pub type Leases = HashMap<UpgradeId, TargetLease>;

#[derive(Default)]
pub struct Inspection {
    /// An upgrade in flight has none: its Upgrader watches it.
    pub findings: HashMap<UpgradeId, Finding>,
    pub leases: Leases,
    pub components: BTreeMap<String, Component>,
}

#[derive(Default)]
pub struct Component {
    pub reading: Reading,
    /// The upgrades that list it among their checks.
    pub guards: Vec<UpgradeId>,
}

/// `leases` are as an earlier look saw them.
pub async fn inspect(Brief { cluster, client, upgrades }: Brief, mut leases: Leases) -> Inspection {
    leases.retain(|id, _| upgrades.iter().any(|(_, upgrade)| upgrade.id == *id));
    let inspection = Inspection { leases, ..Inspection::default() };
    let mut inspector = Inspector { cluster: &cluster, reader: client.map(Reader::new), inspection };
    for (rollout, upgrade) in &upgrades {
        inspector.inspect(rollout, upgrade).instrument(span(&upgrade.id)).await;
    }
    inspector.inspection
}

/// At the highest level, so that no filter takes the names off a warning.
pub fn span(id: &UpgradeId) -> tracing::Span {
    tracing::error_span!("fleet", cluster = %id.cluster, rollout = %id.rollout, target = %id.target)
}

fn hop<'a>(upgrade: &'a Upgrade, finding: &'a Finding) -> &'a Version {
    finding.stops.first().unwrap_or(&upgrade.to)
}

struct Inspector<'a> {
    cluster: &'a Cluster,
    /// Shared by all rollouts, so that what two of them need is read once.
    reader: Result<Reader, Wait>,
    inspection: Inspection,
}

impl Inspector<'_> {
    async fn inspect(&mut self, rollout: &Rollout, upgrade: &Upgrade) {
        let mut finding = Finding::default();
        finding.stops.clone_from(&upgrade.ladder.ahead);
        if upgrade.in_flight().is_none() {
            let surveyed = self.survey(rollout, upgrade, &mut finding).await;
            finding.survey = surveyed.map_err(|wait| finding.blockers.push(wait)).ok();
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
            let job = Job { endpoint: self.cluster.endpoint.clone(), driver, checks };
            if let (Ok(reader), true) = (&self.reader, upgrade.is_waiting() && !upgrade.is_resting()) {
                let denied = access::missing(reader.client(), &job.permissions()).await;
                finding.deny(denied.unwrap_or_else(|error| Some(error.wait())));
            }
            finding.fingerprint = short_hash(&json!([job.endpoint, job.driver]).to_string());
            finding.job = json!(job);
        }
        self.inspection.findings.insert(upgrade.id.clone(), finding);
    }

    fn driver(&self, rollout: &Rollout, upgrade: &Upgrade, finding: &Finding) -> Result<DriverSpec, Wait> {
        render_driver(&rollout.driver, self.cluster.values(None, hop(upgrade, finding)))
    }

    async fn survey(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut Finding) -> Result<Survey, Wait> {
        let spec = self.driver(rollout, upgrade, finding)?;
        let client = self.reader.as_ref().map_err(Wait::clone)?.client();
        // The Lease comes first: read last, it could be free only because its holder has just failed.
        if !upgrade.is_proven() {
            let lease =
                self.inspection.leases.entry(upgrade.id.clone()).or_insert_with(|| spec.driver().target().lease());
            finding.locked = lease.inspect(client).await.map_err(|error| error.wait())?;
        }
        let survey = self.survey_hop(&spec, upgrade, finding).await?;
        let stops = upgrade.ladder.needed(&rollout.rules.via, &survey.set_to);
        let is_free =
            (upgrade.is_waiting() || upgrade.is_excused()) && !upgrade.is_resting() && upgrade.recalled.is_none();
        if !is_free || stops == finding.stops {
            return Ok(survey);
        }
        finding.stops = stops;
        self.survey_hop(&self.driver(rollout, upgrade, finding)?, upgrade, finding).await
    }

    async fn survey_hop(&mut self, spec: &DriverSpec, upgrade: &Upgrade, finding: &Finding) -> Result<Survey, Wait> {
        let to = if upgrade.recalled.is_some() { upgrade.goal() } else { hop(upgrade, finding) };
        let (reader, focus) =
            (self.reader.as_mut().map_err(|wait| wait.clone())?, Focus { to, end: &upgrade.to, flight: None });
        let observation = spec.driver().observe(reader, &focus).await.map_err(|error| error.wait())?;
        observation.survey(to, upgrade.last_move.as_ref())
    }

    /// Reads the rollout's checks, and returns them with their templates filled in.
    async fn check(&mut self, rollout: &Rollout, upgrade: &Upgrade, finding: &mut Finding) -> Vec<CheckSpec> {
        let seen = finding
            .survey
            .as_ref()
            .map(|survey| survey.from.clone())
            .filter(|_| upgrade.is_waiting() && !upgrade.is_resting());
        let mut checks = Vec::new();
        for spec in &rollout.checks {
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
