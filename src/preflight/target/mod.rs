//! The preflight of one target: its Lease, its status, and whatever would block its start.

mod pin;

use std::sync::Arc;

use serde_json::json;

use super::{
    access,
    check_results::{CheckPhase, TargetChecks},
    evictions, hooks, identity, kubernetes,
    prober::TargetProber,
};
use crate::{
    checks::{self, CheckSpec},
    clients::Clients,
    config::{
        attempt_spec::{AttemptSpec, render_check, render_driver},
        fleet::{Cluster, Rollout, UpgradeMethod},
        waiver::Waiver,
    },
    domain::{
        reconcile::{
            preflight_result::PreflightResult,
            target_status::{TargetStatus, VersionPosition},
        },
        schedule::window::Span,
        types::{
            cluster_identity::ClusterIdentity,
            image_digests::DigestPolicy,
            names::short_hash,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Upgrade, orphan::OrphanEvidence},
    },
    drivers::{DriverSpec, Observation, ObserveContext},
    hooks::{HookSpec, LoadedHooks},
    k8s::{rbac::Permission, read::Reader, write::Write},
};

/// Builds the [`PreflightResult`] of one upgrade.
pub struct TargetPreflight<'a, 'request> {
    prober: &'a mut TargetProber<'request>,
    cluster: &'a Cluster,
    rollout: &'a Rollout,
    method: &'a UpgradeMethod,
    upgrade: &'a Upgrade,
    result: PreflightResult,
    /// See [`AttemptSpec::digests`].
    digests: Option<DigestPolicy>,
}

/// A driver's observation, and the status that follows from it.
struct ObservedTarget {
    status: TargetStatus,
    observation: Box<dyn Observation>,
}

impl ObservedTarget {
    /// Whether nobody has begun to upgrade the target.
    fn is_untouched(&self) -> bool {
        self.status.position == VersionPosition::OtherVersion && self.observation.orphan_evidence().is_none()
    }
}

/// What an observation says that an attempt would need from the API server.
#[derive(Default)]
struct AttemptNeeds {
    /// See [`Observation::permissions`].
    permissions: Option<Vec<Permission>>,
    evictions: Vec<Write>,
}

impl<'a, 'request> TargetPreflight<'a, 'request> {
    pub fn new(
        prober: &'a mut TargetProber<'request>,
        rollout: &'a Rollout,
        upgrade: &'a Upgrade,
        result: PreflightResult,
    ) -> Self {
        let cluster = &prober.request.cluster;
        Self { prober, cluster, rollout, method: rollout.method(cluster), upgrade, result, digests: None }
    }

    /// `None` for an upgrade in flight: the Upgrader watches its target, and only its checks are run here.
    pub async fn run(mut self) -> Option<PreflightResult> {
        if self.can_skip_full_read().await {
            self.render_checks();
            self.result.is_unchanged = true;
            return Some(self.result);
        }
        if self.upgrade.in_flight().is_some() {
            self.render_checks();
            return None;
        }
        let needs = match self.observe_with_digests().await {
            Ok(observed) => self.record_observation(observed).await,
            Err(wait) => {
                self.result.blockers.push(wait);
                AttemptNeeds::default()
            }
        };
        if self.is_waiting_to_start() && self.upgrade.rollback().is_none() {
            self.result.blockers.extend(self.cluster.hold.as_deref().cloned());
            self.result.blockers.extend(self.rollout.blockers.get(&self.cluster.name).cloned());
        }
        let checks = self.render_checks();
        self.read_missing_alerts(&checks).await;
        if let Ok(driver) = self.render_driver() {
            self.result.fingerprint = short_hash(&json!([self.cluster.endpoint, driver]).to_string());
            let hooks = self.prepare_hooks(&driver).await;
            let spec = AttemptSpec { hooks, ..self.attempt_spec(driver, checks) };
            self.result.target_uid = self.target_uid(spec.identity.as_ref());
            // Where the target or its settings are invalid, the permissions that it would need are beside the point.
            let is_invalid = self.result.blockers.iter().any(|blocker| blocker.reason == Reason::Invalid);
            if self.is_waiting_to_start() && !is_invalid && !self.result.is_status_only {
                self.find_start_blockers(&spec, needs).await;
            }
            if !self.result.is_status_only && !self.upgrade.is_on_final_version() {
                self.result.job = json!(spec);
            }
        }
        Some(self.result)
    }

    fn is_waiting_to_start(&self) -> bool {
        self.upgrade.is_waiting() && !self.upgrade.is_waiting_at_hop()
    }

    /// The version that the next hop ends on.
    fn hop_version(&self) -> &Version {
        self.result.remaining_hops.first().unwrap_or(&self.upgrade.to)
    }

    /// The version that the next attempt goes to, whether it is a hop or a rollback.
    fn next_version(&self) -> &Version {
        if self.upgrade.rollback().is_some() { self.upgrade.next_version() } else { self.hop_version() }
    }

    fn render_driver(&self) -> Result<DriverSpec, Wait> {
        self.render_driver_for(self.next_version())
    }

    fn render_driver_for(&self, to: &Version) -> Result<DriverSpec, Wait> {
        let values = self.cluster.template_values(None, to);
        render_driver(&self.method.driver, values)?.for_target(&self.upgrade.id.target)
    }

    /// Whether this is a routine probe of an upgraded target that has not changed.
    async fn can_skip_full_read(&mut self) -> bool {
        let lacks_alerts = self.upgrade.last_result.as_ref().is_some_and(|last| last.alerts.is_none());
        self.prober.request.is_routine
            && self.upgrade.is_on_final_version()
            && !lacks_alerts
            && self.refresh_fingerprint().await
    }

    /// Reads and caches the driver's fingerprint of the target. Returns whether it equals the previous fingerprint.
    async fn refresh_fingerprint(&mut self) -> bool {
        let Ok(driver) = self.render_driver() else { return false };
        let Ok(reader) = &mut self.prober.reader else { return false };
        let Some(fingerprint) = driver.driver().fingerprint(reader).await else { return false };
        let cache_key = format!("{} {}", self.upgrade.id.rollout, self.upgrade.id.target);
        let is_unchanged = reader.client().cached::<String>(&cache_key).is_some_and(|cached| cached == fingerprint);
        reader.client().cache(&cache_key, fingerprint);
        is_unchanged
    }

    /// Observes the target, and observes it again if its version shows that the next hop is a different one.
    async fn observe(&mut self) -> Result<ObservedTarget, Wait> {
        let driver = self.render_driver()?;
        self.verify_management_cluster(&driver).await?;
        let observed = self.observe_with_lease(&driver).await?;
        let upgrade = self.upgrade;
        let hops = upgrade.path.remaining_hops(&self.method.spec.via, &observed.status.set_to);
        let may_change_path = (upgrade.is_waiting() || upgrade.is_out_of_scope())
            && !upgrade.is_waiting_at_hop()
            && upgrade.rollback().is_none();
        if !may_change_path || hops == self.result.remaining_hops {
            return Ok(observed);
        }
        self.result.remaining_hops = hops;
        self.observe_hop(&self.render_driver()?).await
    }

    async fn verify_management_cluster(&mut self, driver: &DriverSpec) -> Result<(), Wait> {
        let client = self.prober.reader()?.client();
        if let Some(endpoint) = self.method.management_cluster(driver)?
            && let Some(management) = driver.driver().management()
        {
            let known = self.upgrade.management_cluster.as_deref();
            let found = identity::verify_management_cluster(client, management.cluster, endpoint, known).await?;
            self.result.management_cluster = Some(Box::new(found));
        }
        Ok(())
    }

    async fn observe_with_lease(&mut self, driver: &DriverSpec) -> Result<ObservedTarget, Wait> {
        if self.upgrade.is_on_final_version() {
            return self.observe_hop(driver).await;
        }
        let id = &self.upgrade.id;
        let client = self.prober.reader()?.client().clone();
        if self.prober.request.needs_only_status(self.rollout, self.upgrade) {
            let observed = self.observe_hop(driver).await;
            self.result.is_status_only = observed.as_ref().ok().is_none_or(ObservedTarget::is_untouched);
            if self.result.is_status_only {
                return observed;
            }
            self.prober.reader = Ok(Reader::new(client.clone()));
        }
        let lease = self.prober.report.leases.remove(id).unwrap_or_else(|| driver.driver().target().lease());
        let mut lease = lease.in_cluster(driver.cluster_of_target().zip(self.method.management_cluster(driver)?));
        // The probe before a start often follows another probe at once, so the Lease is not read again.
        // Acquiring the Lease fails if it is no longer vacant.
        if self.upgrade.is_ready() && lease.assume_vacant(&client) {
            let observed = self.observe_hop(driver).await?;
            if observed.is_untouched() {
                self.prober.report.leases.insert(id.clone(), lease);
                return Ok(observed);
            }
            self.prober.reader = Ok(Reader::new(client.clone()));
        }
        // The Lease is read before the target. If it were read after, it could be free only because its holder has just
        // failed.
        let inspected = lease.inspect(&client).await;
        self.prober.report.leases.insert(id.clone(), lease);
        let (locked, orphan_evidence) = inspected.map_err(|error| error.wait())?;
        self.result.locked = locked;
        self.result.orphan_evidence = orphan_evidence;
        self.observe_hop(driver).await
    }

    async fn observe_hop(&mut self, driver: &DriverSpec) -> Result<ObservedTarget, Wait> {
        self.observe_version(driver, self.next_version().clone()).await
    }

    async fn observe_version(&mut self, driver: &DriverSpec, to: Version) -> Result<ObservedTarget, Wait> {
        let mut context = ObserveContext {
            management: self.method.management_cluster(driver)?,
            clients: Clients { kubernetes: self.prober.reader()? },
            to: &to,
            final_version: &self.upgrade.to,
            is_waiting: self.upgrade.is_waiting() || self.upgrade.rollback().is_some(),
            attempt: None,
            is_rollback: self.upgrade.rollback().is_some(),
            timers: None,
            results: None,
            is_program_running: false,
        };
        let observation = driver.driver().observe(&mut context).await.map_err(|error| error.wait())?;
        let mut status = observation.status(&to, self.upgrade.last_change.as_ref())?;
        // A driver's dry run says nothing if the credentials cannot write.
        status.blockers.retain(|wait| wait.reason != Reason::Forbidden || !self.prober.request.context.is_read_only);
        Ok(ObservedTarget { status, observation })
    }

    async fn record_observation(&mut self, ObservedTarget { status, observation }: ObservedTarget) -> AttemptNeeds {
        self.result.driver_state = observation.driver_state();
        self.result.warnings = observation.warnings();
        self.result.planned_changes = observation.planned_changes();
        if let Some(annotation) = observation.orphan_evidence() {
            // Any evidence so far comes from the Lease.
            let is_leased = self.result.orphan_evidence.is_some();
            self.result.orphan_evidence = Some(OrphanEvidence { is_leased, ..annotation });
        }
        if status.is_on_version() {
            self.refresh_fingerprint().await;
        }
        let mut needs = AttemptNeeds { permissions: observation.permissions(), evictions: Vec::new() };
        if self.upgrade.is_waiting() && self.upgrade.rollback().is_none() && status.blockers.is_empty() {
            needs.evictions = observation.evictions(self.next_version());
        }
        self.result.status = Some(status);
        needs
    }

    /// Fills in the templates of the rollout's checks, and queues the checks to be read.
    fn render_checks(&mut self) -> Vec<CheckSpec> {
        let from = match &self.result.status {
            Some(status) if self.is_waiting_to_start() => Some(status.from.clone()),
            _ => self.upgrade.from.clone(),
        };
        let mut checks = Vec::new();
        for spec in &self.method.checks {
            match render_check(spec, self.cluster.template_values(from.as_ref(), self.hop_version())) {
                Ok(spec) => checks.push(spec),
                Err(invalid) => {
                    // Nothing may be decided about the target without this check, so the status is dropped.
                    if self.result.status.take().is_some() {
                        self.result.blockers.push(invalid);
                    }
                }
            }
        }
        if !checks.is_empty() {
            let phase = CheckPhase::of(self.upgrade, &self.result, self.hop_version());
            self.prober.target_checks.push(TargetChecks { id: self.upgrade.id.clone(), specs: checks.clone(), phase });
        }
        checks
    }

    /// Reads the alerts that fired during the last attempt, if they could not be read when the attempt ended.
    async fn read_missing_alerts(&mut self, checks: &[CheckSpec]) {
        if let Some(last) = &self.upgrade.last_result
            && last.alerts.is_none()
            && self.result.status.is_some()
            && let Ok(reader) = &mut self.prober.reader
        {
            let span = Span { start: last.started_at, end: last.completed_at };
            self.result.alerts = checks::alerts_during(checks, span, reader).await;
        }
    }

    /// Loads the hooks for the next attempt, and tests that they could start.
    async fn prepare_hooks(&mut self, driver: &DriverSpec) -> LoadedHooks {
        let may_start = self.upgrade.is_waiting() || self.upgrade.is_out_of_scope();
        let (Some(status), Ok(reader)) = (&self.result.status, &self.prober.reader) else {
            return LoadedHooks::default();
        };
        if self.method.hooks.is_empty() || !may_start || self.result.is_status_only {
            return LoadedHooks::default();
        }
        let loaded = hooks::load(&self.method.hooks, driver.driver().target().namespace, &self.cluster.labels).await;
        let values = self.cluster.template_values(Some(&status.from), self.next_version());
        self.result.hook_blocker = match &loaded {
            // No hook holds a rollback, and a target that is on the version runs hooks only for a retry.
            Ok(_) if self.upgrade.rollback().is_some() => None,
            Ok(_) if status.is_on_version() && self.upgrade.retry().is_none() => None,
            Ok(_) if self.prober.request.context.is_read_only => None,
            Ok(loaded) => Box::pin(hooks::verify(loaded, values, reader.client())).await.err(),
            Err(invalid) => Some(invalid.clone()),
        };
        let loaded = loaded.unwrap_or_default();
        self.result.hooks = loaded.specs.iter().map(HookSpec::pending).collect();
        loaded
    }

    fn attempt_spec(&self, driver: DriverSpec, checks: Vec<CheckSpec>) -> AttemptSpec {
        AttemptSpec {
            endpoint: self.cluster.endpoint.clone(),
            identity: self.prober.reader.as_ref().ok().and_then(|reader| reader.client().known_identity()),
            management: self.method.management_cluster(&driver).ok().flatten().cloned(),
            driver,
            checks,
            hooks: LoadedHooks::default(),
            digests: self.digests.clone(),
        }
    }

    /// A target with no object of its own, such as a cluster's nodes, is identified by its cluster.
    fn target_uid(&self, cluster: Option<&ClusterIdentity>) -> Option<Arc<str>> {
        let status = self.result.status.as_ref()?;
        if !status.uid.is_empty() {
            return Some(status.uid.as_str().into());
        }
        let cluster = cluster?;
        Some(format!("{}/{}", cluster.uid.as_ref().unwrap_or(&cluster.server), self.upgrade.id.target).into())
    }

    /// Tests the permissions, the admission webhooks and the evictions, and for Kubernetes itself the whole cluster.
    async fn find_start_blockers(&mut self, spec: &AttemptSpec, needs: AttemptNeeds) {
        let to = self.hop_version().clone();
        let Self { prober, cluster, rollout, upgrade, result, .. } = self;
        let Ok(reader) = &mut prober.reader else { return };
        let target = &upgrade.id.target;
        let is_read_only = prober.request.context.is_read_only;
        if !is_read_only {
            let missing = access::missing_permissions(spec, needs.permissions, reader).await;
            result.apply_permission_review(missing.unwrap_or_else(|error| Some(error.wait())));
        }
        result.blockers.extend(access::webhook_outage(target, reader.client()).await);
        if let Some(status) = &mut result.status
            && status.unhealthy.is_none()
            && result.blockers.is_empty()
            && !is_read_only
        {
            status.unhealthy = Box::pin(evictions::workload_blocker(target, needs.evictions, reader.client())).await;
        }
        let driver = spec.driver.driver();
        if driver.capabilities().whole_cluster && upgrade.rollback().is_none() {
            let waivers: Vec<&Waiver> =
                rollout.waivers.iter().filter(|waiver| waiver.applies_to(&cluster.labels, &upgrade.to)).collect();
            kubernetes::check_concerns(driver, &to, &waivers, reader, result).await;
        }
    }
}
