//! Reads a Helm release with its workloads, and whatever its upgrade needs next.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use serde::Deserialize;

use super::{
    CrdPolicy, HelmDriver,
    cli::Helm,
    crds::{self, ChartCrd, ComparedCrd},
    inputs::{ChartInputs, HelmCommands},
    plan::{HelmOperation, HelmPlan},
    preview::Preview,
    release::{InstalledRelease, Revision},
    workloads::{self, ChartJobState},
};
use crate::{
    domain::{
        types::{version::Version, wait::Wait},
        upgrade::attempt::{Attempt, AttemptStage},
    },
    drivers::common::managed_workloads::Workloads,
    drivers::{
        ObserveContext,
        common::{annotations::Annotations, error::ObserveError},
    },
    k8s::read::Reader,
};

/// The one key under which fleetup's annotations record a failed version.
pub const ANNOTATION_KEY: &str = "chart";

/// One read of a Helm release.
pub struct HelmObservation {
    pub settings: HelmDriver,
    pub title: String,
    pub is_during_attempt: bool,
    pub release: InstalledRelease,
    /// Whether fleetup has made the latest revision, by an upgrade or by a rollback that has not completed.
    pub is_latest_own: bool,
    /// The revision that fleetup's own latest revision goes back to, if the history still has it.
    pub previous: Option<Arc<Revision>>,
    /// The workloads of [`Self::running_revision`].
    pub workloads: Workloads,
    /// The Jobs that have not succeeded. They are read only during an attempt.
    pub jobs: Vec<ChartJobState>,
    pub config_map: Option<Arc<ConfigMap>>,
    pub annotations: Annotations<HelmPlan>,
    /// Read only while the upgrade waits to start.
    pub preview: Option<Arc<Preview>>,
    /// Read only while an attempt may still have to launch Helm.
    pub launch_inputs: Option<Result<LaunchInputs, Wait>>,
    /// The CRDs that an attempt with `crds: apply` has to apply before it launches Helm.
    pub crds: Vec<ComparedCrd>,
}

/// Everything that an attempt needs to launch Helm.
#[derive(Clone)]
pub struct LaunchInputs {
    pub commands: HelmCommands,
    /// `None` in a rollback.
    pub chart: Option<ChartInputs>,
    /// The revision that a rollback goes to, if the history still has it.
    pub rollback_target: Option<Arc<Revision>>,
    crds: Vec<Arc<ChartCrd>>,
    /// The latest revision's number and the attempt's stage, for which these inputs were read.
    read_for: (u32, AttemptStage),
}

impl HelmObservation {
    pub async fn read(driver: &HelmDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let reader = &mut *context.clients.kubernetes;
        let title = driver.title();
        let config_map = reader.get::<ConfigMap>(&driver.namespace, &driver.config_map_name()).await?;
        let no_metadata = ObjectMeta::default();
        let metadata = config_map.as_ref().map_or(&no_metadata, |config_map| &config_map.metadata);
        let annotations =
            Annotations::<HelmPlan>::of_target(metadata, &format!("ConfigMap {}", driver.config_map_name()))?;

        let release = InstalledRelease::read(driver, reader).await?;
        let latest = &release.latest;
        let own_rollback_target = annotations.upgrade.as_ref().and_then(|upgrade| {
            let is_unfinished = !latest.is_deployed() && latest.number >= upgrade.plan.base;
            upgrade.plan.rollback_target().filter(|target| is_unfinished && latest.is_rollback_to(*target))
        });
        let previous = match latest.own_upgrade.as_ref().map_or(own_rollback_target, |own| own.previous) {
            Some(number) => release.revision(number, reader.client()).await?,
            None => None,
        };
        // The workloads are read after the release, so that they are never older than a deployed revision.
        let running = running_revision(&release, previous.as_ref());
        let (workloads, jobs) = workloads::read(running, context.attempt.is_some(), reader).await?;

        let mut observation = Self {
            settings: driver.clone(),
            title,
            is_during_attempt: context.attempt.is_some(),
            is_latest_own: latest.own_upgrade.is_some() || own_rollback_target.is_some(),
            release,
            previous,
            workloads,
            jobs,
            config_map,
            annotations,
            preview: None,
            launch_inputs: None,
            crds: Vec::new(),
        };
        if let Some(attempt) = context.attempt {
            observation.read_launch_inputs(attempt, reader).await?;
        } else if context.is_waiting {
            observation.preview = observation.read_preview(context).await?;
        }
        Ok(observation)
    }

    /// The revision whose objects are certain to exist.
    pub fn running_revision(&self) -> &Revision {
        running_revision(&self.release, self.previous.as_ref())
    }

    /// Whether the latest revision is one that this attempt may count as its result.
    pub fn has_reached(&self, version: &Version, plan: &HelmPlan, is_rollback: bool) -> bool {
        let latest = &self.release.latest;
        let needs_new_revision = !is_rollback && plan.operation != HelmOperation::Verify;
        latest.is_deployed() && latest.has_version(version) && (latest.number > plan.base || !needs_new_revision)
    }

    async fn read_preview(&self, context: &mut ObserveContext<'_>) -> Result<Option<Arc<Preview>>, ObserveError> {
        let to = context.to;
        if self.foreign_pending().is_some() {
            return Ok(None);
        }
        match self.operation(to) {
            HelmOperation::Verify => Ok(None),
            HelmOperation::Rollback(_) => {
                Ok(Helm::of(&self.settings).major_version().await.err().map(Preview::blocked))
            }
            HelmOperation::Upgrade => {
                let has_failed = self.annotations.records_failure_of(ANNOTATION_KEY, to);
                Ok(Some(Preview::get(&self.settings, &self.release, to, has_failed, &mut context.clients).await?))
            }
        }
    }

    async fn read_launch_inputs(&mut self, attempt: &Attempt, reader: &mut Reader) -> Result<(), ObserveError> {
        let Ok(plan) = HelmPlan::deserialize(&*attempt.saved_plan) else { return Ok(()) };
        let is_rollback = attempt.stage == AttemptStage::RollingBack;
        let is_forward = attempt.stage == AttemptStage::Forward && !attempt.adopted;
        let may_launch = is_rollback || (is_forward && plan.operation != HelmOperation::Verify);
        if !may_launch || self.has_reached(if is_rollback { &attempt.from } else { &attempt.to }, &plan, is_rollback) {
            return Ok(());
        }
        let read_for = (self.release.latest.number, attempt.stage);
        let inputs = match reader.cached_external::<LaunchInputs>().filter(|cached| cached.read_for == read_for) {
            Some(cached) => Ok(cached),
            None => self.fetch_launch_inputs(attempt, &plan, reader).await?,
        };
        if let Ok(inputs) = &inputs {
            reader.cache_external(inputs.clone());
            self.crds = ComparedCrd::read_all(&inputs.crds, reader).await?;
        }
        self.launch_inputs = Some(inputs);
        Ok(())
    }

    /// The outer error is a failed read of the cluster, and the inner one a problem on fleetup's side.
    async fn fetch_launch_inputs(
        &self,
        attempt: &Attempt,
        plan: &HelmPlan,
        reader: &Reader,
    ) -> Result<Result<LaunchInputs, Wait>, ObserveError> {
        let Self { settings, release, .. } = self;
        let client = reader.client();
        let major_version = match Helm::of(settings).major_version().await {
            Ok(major_version) => major_version,
            Err(wait) => return Ok(Err(wait)),
        };
        let mut inputs = LaunchInputs {
            commands: HelmCommands::read(settings, major_version, release, plan.rollback_target(), client).await?,
            chart: None,
            rollback_target: None,
            crds: Vec::new(),
            read_for: (release.latest.number, attempt.stage),
        };
        if let Some(number) = plan.rollback_target() {
            inputs.rollback_target = release.revision(number, client).await?;
        }
        let has_made_revision =
            release.latest.own_upgrade.as_ref().is_some_and(|own| own.attempt == attempt.id.as_str());
        if attempt.stage != AttemptStage::Forward || plan.operation != HelmOperation::Upgrade || has_made_revision {
            return Ok(Ok(inputs));
        }
        let server_version = client.probed_version().await?;
        let with_chart = async move {
            let chart = ChartInputs::read(settings, &attempt.to, Duration::MAX).await?;
            chart.ensure_same_chart(settings, release.current())?;
            if settings.crds == Some(CrdPolicy::Apply) && !release.current().version.is_after(&attempt.to) {
                inputs.crds = crds::render(&inputs.commands, &chart, &server_version).await?;
            }
            Ok(LaunchInputs { chart: Some(chart), ..inputs })
        };
        Ok(with_chart.await)
    }
}

fn running_revision<'a>(release: &'a InstalledRelease, previous: Option<&'a Arc<Revision>>) -> &'a Revision {
    release.deployed.as_ref().or(previous).unwrap_or(&release.latest)
}
