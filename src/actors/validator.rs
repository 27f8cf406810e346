//! The Validator: whether. It reads permissions, Leases, targets and checks, and writes nothing.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use actix::{Actor, ActorFutureExt, Context, Handler, Message, ResponseActFuture, WrapFuture};
use serde_json::json;
use tracing::Instrument;

use crate::{
    checks::When,
    config::{
        fleet::{Cluster, Rollout},
        job::{Job, render_check, render_driver},
    },
    domain::{
        health::Reading,
        names::{UpgradeId, short_hash},
        settle::Finding,
        survey::Survey,
        upgrade::Upgrade,
        wait::Wait,
    },
    drivers::DriverSpec,
    k8s::{access, client::Client, lease::TargetLease, reader::Reader},
};

/// It remembers for how long each Lease has stood unchanged.
#[derive(Default)]
pub struct Validator {
    leases: HashMap<UpgradeId, TargetLease>,
}

#[derive(Message)]
#[rtype("Inspection")]
pub struct Inspect {
    pub cluster: Arc<Cluster>,
    /// Why there is none, if the cluster cannot be reached.
    pub client: Result<Client, Wait>,
    pub upgrades: Vec<(Arc<Rollout>, Arc<Upgrade>)>,
}

#[derive(Default)]
pub struct Inspection {
    /// An upgrade in flight has none: its Upgrader watches it.
    pub findings: HashMap<UpgradeId, Finding>,
    pub leases: HashMap<UpgradeId, TargetLease>,
    pub components: BTreeMap<String, Component>,
}

#[derive(Default)]
pub struct Component {
    pub reading: Reading,
    /// The upgrades that list it among their checks.
    pub guards: Vec<UpgradeId>,
}

impl Actor for Validator {
    type Context = Context<Self>;
}

impl Handler<Inspect> for Validator {
    type Result = ResponseActFuture<Self, Inspection>;

    fn handle(&mut self, Inspect { cluster, client, upgrades }: Inspect, _: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("validator");
        let inspection = Inspection { leases: sightings(&self.leases), ..Inspection::default() };
        let inspect = async move {
            let mut inspector = Inspector { cluster, reader: client.map(Reader::new), inspection };
            inspector.inspection.leases.retain(|id, _| upgrades.iter().any(|(_, upgrade)| upgrade.id == *id));
            for (rollout, upgrade) in &upgrades {
                inspector.inspect(rollout, upgrade).instrument(super::span(&upgrade.id)).await;
            }
            inspector.inspection
        };
        Box::pin(inspect.into_actor(self).map(|inspection, this, _| {
            this.leases = sightings(&inspection.leases);
            inspection
        }))
    }
}

fn sightings(leases: &HashMap<UpgradeId, TargetLease>) -> HashMap<UpgradeId, TargetLease> {
    leases.iter().map(|(id, lease)| (id.clone(), lease.sighting())).collect()
}

struct Inspector {
    cluster: Arc<Cluster>,
    /// Shared by all rollouts, so that what two of them need is read once.
    reader: Result<Reader, Wait>,
    inspection: Inspection,
}

impl Inspector {
    async fn inspect(&mut self, rollout: &Rollout, upgrade: &Upgrade) {
        let cluster = self.cluster.clone();
        let mut finding = Finding::default();
        let driver = render_driver(&rollout.driver, cluster.values(None, &upgrade.to));
        if upgrade.in_flight().is_none() {
            let surveyed = match &driver {
                Ok(driver) => self.survey(driver, upgrade, &mut finding).await,
                Err(mistake) => Err(mistake.clone()),
            };
            finding.survey = surveyed.map_err(|wait| finding.blockers.push(wait)).ok();
        }

        let known = upgrade.from.as_ref();
        let seen = finding.survey.as_ref().map(|survey| survey.from.clone()).filter(|_| upgrade.is_waiting());
        let mut checks = Vec::new();
        for spec in &rollout.checks {
            match render_check(spec, cluster.values(seen.as_ref().or(known), &upgrade.to)) {
                Ok(spec) => checks.push(spec),
                Err(mistake) if finding.survey.is_some() => {
                    // No verdict may be reached without this check.
                    finding.survey = None;
                    finding.blockers.push(mistake);
                }
                Err(_) => {}
            }
        }
        let arrived = finding.survey.as_ref().is_some_and(Survey::has_arrived);
        for spec in &checks {
            let reading = match &mut self.reader {
                Ok(reader) => spec.check().read(reader).await,
                Err(unreachable) => Reading::unknown(unreachable.clone()),
            };
            if spec.applies(if arrived { When::After } else { When::Before }) {
                finding.unhealthy.extend(reading.blocker(spec.check().name()));
            }
            let component = self.inspection.components.entry(spec.check().name().to_owned()).or_default();
            component.reading.merge(reading);
            component.guards.push(upgrade.id.clone());
        }

        if let Ok(driver) = driver {
            let job = Job { endpoint: cluster.endpoint.clone(), driver, checks };
            if let (Ok(reader), true) = (&self.reader, upgrade.is_waiting()) {
                let denied = access::missing(reader.client(), &job.permissions()).await;
                finding.deny(denied.unwrap_or_else(|error| Some(error.wait())));
            }
            finding.fingerprint = short_hash(&json!([job.endpoint, job.driver]).to_string());
            finding.job = json!(job);
        }
        if upgrade.in_flight().is_none() {
            self.inspection.findings.insert(upgrade.id.clone(), finding);
        }
    }

    async fn survey(&mut self, spec: &DriverSpec, upgrade: &Upgrade, finding: &mut Finding) -> Result<Survey, Wait> {
        let (driver, reader) = (spec.driver(), self.reader.as_mut().map_err(|wait| wait.clone())?);
        // The Lease comes first: read last, it could be free only because its holder has just failed.
        if !upgrade.is_proven() {
            let lease = self.inspection.leases.entry(upgrade.id.clone()).or_insert_with(|| driver.target().lease());
            finding.locked = lease.inspect(reader.client()).await.map_err(|error| error.wait())?;
        }
        let observation = driver.observe(reader).await.map_err(|error| error.wait())?;
        observation.survey(&upgrade.to, upgrade.last_move.as_ref())
    }
}
