//! A CronJob of an app. One patch sets the images of its job template. Its Jobs are neither changed nor read.

use std::sync::Arc;

use k8s_openapi::api::{batch::v1::CronJob, core::v1::PodTemplateSpec};
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::json;

use super::kinds::WorkloadObservation;
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{image_digests::DigestPolicy, version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation, ObserveContext,
        common::{
            annotations::{Annotations, REMOVE_ANNOTATIONS},
            container::{ContainerGroup, ImagePlan, ImageSettings, PlanDirection},
            error::ObserveError,
            owners,
        },
    },
    k8s::write::Write,
};

pub fn template(cron_job: &CronJob) -> Option<&PodTemplateSpec> {
    Some(&cron_job.spec.as_ref()?.job_template.spec.as_ref()?.template)
}

/// One read of a CronJob.
pub struct CronJobObservation {
    object: Arc<CronJob>,
    title: String,
    containers: ContainerGroup,
    annotations: Annotations<ImagePlan>,
}

impl CronJobObservation {
    pub async fn read(
        object: Arc<CronJob>,
        title: String,
        settings: ImageSettings<'_>,
        context: &mut ObserveContext<'_>,
    ) -> Result<Self, ObserveError> {
        let annotations = Annotations::<ImagePlan>::of_target(&object.metadata, &title)?;
        let upgrade = annotations.upgrade.as_ref();
        let last_write = upgrade.and_then(|upgrade| Some((&upgrade.plan, PlanDirection::last_written(upgrade)?)));
        let template = template(&object).cloned().unwrap_or_default();
        let mut containers =
            ContainerGroup::find(&object.metadata, &template, settings, context.to, last_write, &title)
                .map_err(ObserveError::invalid)?;
        if context.timers.is_none() {
            containers.check_digest_pinning(object.as_ref(), context.to, context.clients.kubernetes.client()).await?;
        }
        Ok(Self { object, title, containers, annotations })
    }

    fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        let plan: ImagePlan = match context.parse_saved_plan(self.object.metadata.uid.as_deref(), &self.title) {
            Ok(plan) => plan,
            Err(error) => return Action::gone(error),
        };
        let direction = PlanDirection::of(context);
        let has_images = |direction| self.containers.has_planned_images(&plan, direction);
        if context.has_started && has_images(direction) {
            return Action::done(Vec::new());
        }
        // A rollback must not overwrite an image that someone else has set.
        let may_start =
            !context.is_rollback || has_images(PlanDirection::Forward) || has_images(PlanDirection::Rollback);
        if context.has_started || !may_start {
            return self.containers.report_reverted(&plan, direction);
        }
        let body = json!({
            "metadata": {"annotations": self.annotations.start_patch(&self.containers.main.name, context, plan.clone())},
            "spec": {"jobTemplate": {"spec": {"template": self.containers.template_patch(&plan, direction)}}},
        });
        Action::start(Write::patch(self.object.as_ref(), body, plan.describe(direction)))
    }

    fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        if let Some(write) = self.containers.record_admission(self.object.as_ref()) {
            return Some(write);
        }
        if let Some((body, description)) = self.annotations.cleanup_patch(&self.containers.main.name, context, failed) {
            return Some(Write::patch(self.object.as_ref(), body, description));
        }
        // A manual rollback counts as a failure of `context.to`, but leaves nothing to undo.
        let mut annotations = self.annotations.clone();
        let undone = annotations.upgrade.take_if(|upgrade| {
            upgrade.is_owned_by(context) && !self.containers.has_version(&upgrade.plan.main.image, context.to)
        });
        let (body, description) = match undone {
            Some(_) => (json!({"metadata": {"annotations": annotations.merge_patch()}}), REMOVE_ANNOTATIONS.to_owned()),
            None => owners::release_fields_patch(&self.object.metadata)?,
        };
        Some(Write::patch(self.object.as_ref(), body, description))
    }
}

impl Observation for CronJobObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let containers = &self.containers;
        let main = &containers.main;
        let failure = self.annotations.failed.get(&main.name);
        let known_versions = [Some(to), last_change.map(|last| &last.to), failure.map(|failure| &failure.version)];
        let known_versions: Vec<_> = known_versions.into_iter().flatten().collect();
        let outdated_image = containers.first_outdated_image(to);
        let set_to = containers.version(outdated_image.unwrap_or(&main.image), &known_versions);

        let unfinished = self.annotations.upgrade.as_ref().map(|upgrade| &upgrade.plan);
        let unfinished = unfinished.filter(|plan| containers.is_result_of(plan));
        let stored_plan = last_change.and_then(|last| ImagePlan::deserialize(&*last.saved_plan).ok());
        let last_plan = unfinished.or(stored_plan.as_ref()).filter(|plan| containers.is_result_of(plan));
        let (position, previous_image) = match (outdated_image, unfinished) {
            (Some(_), _) => (VersionPosition::OtherVersion, &main.image),
            (None, Some(plan)) => (VersionPosition::OnVersion, &plan.main.previous_image),
            (None, None) => (VersionPosition::OnVersion, &main.image),
        };
        let from = if *previous_image == main.image {
            set_to.clone()
        } else {
            containers.version(previous_image, &known_versions)
        };
        Ok(TargetStatus {
            uid: self.object.uid().unwrap_or_default(),
            running: set_to.clone(),
            versions: containers.other_versions(&known_versions),
            instances: Some(Vec::new()),
            set_by: main.manager.clone(),
            is_previous_version: failure.is_some_and(|failure| failure.version == set_to && failure.from == *to),
            set_to,
            blockers: containers.blockers(to, last_plan),
            failure_annotation: failure.cloned(),
            saved_plan: json!(containers.plan(to, previous_image, last_plan)),
            ..TargetStatus::healthy(position, &from)
        })
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        (self.next_action(context), Progress::default())
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn use_digests(&mut self, policy: &DigestPolicy) {
        self.containers.use_digests(policy);
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.object.metadata, &self.title)
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}

impl WorkloadObservation for CronJobObservation {
    fn containers(&self) -> &ContainerGroup {
        &self.containers
    }
}
