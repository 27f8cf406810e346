//! What an upgrade of an app to a version means for one of its workloads.

use serde::Deserialize;
use serde_json::json;

use super::{
    plan::{self, AppPlan, WorkloadPlan},
    workload::AppWorkload,
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{version::Version, wait::Wait},
        upgrade::VersionChange,
    },
    drivers::common::container::ImagePlan,
};

/// The app's last version change, with its plan parsed.
pub struct AppChange<'a> {
    pub change: &'a VersionChange,
    pub plan: AppPlan,
}

impl<'a> AppChange<'a> {
    pub fn parse(change: &'a VersionChange) -> Option<Self> {
        Some(Self { change, plan: AppPlan::deserialize(&*change.saved_plan).ok()? })
    }

    /// The change as the driver of a workload with these images would have stored it.
    pub fn with_images(&self, images: &ImagePlan) -> VersionChange {
        VersionChange { saved_plan: json!(images).into(), ..self.change.clone() }
    }
}

/// A workload's status and plan for the version that it should get.
pub struct WorkloadAssessment<'a> {
    pub workload: &'a AppWorkload,
    /// The app's version, unless the workload is past that hop.
    pub wanted: Version,
    pub status: TargetStatus,
    pub plan: WorkloadPlan,
    /// The version that a rollback takes the workload to, if an earlier attempt has moved it and left no annotation.
    pub moved_from: Option<Version>,
}

impl<'a> WorkloadAssessment<'a> {
    pub fn new(
        workload: &'a AppWorkload,
        to: &Version,
        is_hop: bool,
        last: Option<&AppChange<'_>>,
    ) -> Result<Self, Wait> {
        let last_images = last.map(|last| last.plan.images_of(workload));
        let last_change = last.zip(last_images.as_ref()).map(|(last, images)| last.with_images(images));
        let mut wanted = to.clone();
        let mut status = workload.status(to, last_change.as_ref())?;
        if is_hop && status.set_to.is_after(to) {
            wanted = status.set_to;
            status = workload.status(&wanted, last_change.as_ref())?;
        }
        if status.position == VersionPosition::OtherVersion {
            status.blockers.extend(workload.owner_blocker());
        }
        // An annotation that an earlier attempt has left needs a write too, which makes it this attempt's to remove.
        let needs_write = !status.is_on_version() || workload.annotation.is_some();
        let mut plan = WorkloadPlan::new(workload, &status.saved_plan, needs_write)?;

        // An attempt that continues an earlier one must be able to take back what that one moved.
        let mut moved_from = None;
        if let Some(images) = last_images
            && last.is_some_and(|last| last.change.to == *to)
            && status.from == *to
            && workload.containers().is_result_of(&images)
        {
            moved_from = plan::previous_version(workload, &images, to);
            plan.images = images;
        }
        Ok(Self { workload, wanted, status, plan, moved_from })
    }

    /// Whether the workload's template has yet to get the wanted version.
    pub fn is_outdated(&self) -> bool {
        self.status.position == VersionPosition::OtherVersion
    }

    /// Whether the version in the template comes from an upgrade that has failed or has not ended.
    pub fn is_unfinished(&self) -> bool {
        self.workload.annotation.as_ref().is_some_and(|annotation| !annotation.is_rollback)
            || self.workload.failure.as_ref().is_some_and(|failure| failure.version == self.status.set_to)
    }
}
