//! A requested rollback of an app's last upgrade. The app has one previous version, the lowest, but each workload
//! returns to its own previous images.

use serde::Deserialize;
use serde_json::json;

use super::{
    assessment::AppChange,
    observation::AppObservation,
    plan::{self, AppPlan, PlanPurpose, WorkloadPlan},
    workload::AppWorkload,
};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{version::Version, wait::Wait},
    },
    drivers::common::container::{ImagePlan, PlanDirection},
};

impl AppObservation {
    /// Adapts the status for a rollback to `to`, if that rollback undoes the last upgrade.
    pub fn undo_status(
        &self,
        mut status: TargetStatus,
        to: &Version,
        last: Option<&AppChange<'_>>,
    ) -> Result<TargetStatus, Wait> {
        let last = last.filter(|last| last.change.from == *to);
        let Some(undone) = last.map(|last| &last.change.to).or_else(|| self.version_undone_by_another_store(to)) else {
            return Ok(status);
        };
        let mut plan = AppPlan { purpose: PlanPurpose::Undo, workloads: Vec::new() };
        let mut unrelated_version = None;
        status.blockers.clear();
        for workload in self.workloads.iter().rev() {
            let Some(images) = upgraded_images(workload, last) else { continue };
            let Some(previous) = plan::previous_version(workload, &images, undone) else { continue };
            let own = workload.status(&previous, last.map(|last| last.with_images(&images)).as_ref())?;
            let containers = workload.containers();
            let is_back = containers.has_planned_images(&images, PlanDirection::Rollback);
            // The upgrade may not have reached a workload that an earlier upgrade left on a failed version.
            let is_as_found = last
                .and_then(|last| last.plan.entry_for(workload))
                .is_some_and(|entry| entry.found == workload.images());
            if !is_back && !is_as_found && !containers.has_planned_images(&images, PlanDirection::Forward) {
                unrelated_version.get_or_insert(own.set_to);
                continue;
            }
            let has_other_pods =
                matches!(own.position, VersionPosition::Partway { .. } | VersionPosition::Moving { .. });
            let needs_write = !is_back || has_other_pods || workload.annotation.is_some();
            // A workload that the upgrade never reached has no say in whether the rollback succeeds.
            if !needs_write && workload.failure.as_ref().is_none_or(|failure| failure.version != *undone) {
                continue;
            }
            let mut entry = WorkloadPlan::new(workload, &own.saved_plan, needs_write)?;
            entry.images = plan::reversed(&images);
            plan.workloads.push(entry);
            if needs_write {
                status.blockers.extend(own.blockers);
            }
        }

        let needs_write = plan.workloads.iter().any(|entry| entry.needs_write);
        (status.position, status.set_to) = match unrelated_version {
            _ if needs_write => (VersionPosition::OtherVersion, undone.clone()),
            Some(version) => (VersionPosition::OtherVersion, version),
            None => (VersionPosition::OnVersion, to.clone()),
        };
        status.saved_plan = json!(plan);
        Ok(status)
    }

    /// The failed version, if the annotations show an unfinished automatic rollback to `to`.
    fn version_undone_by_another_store(&self, to: &Version) -> Option<&Version> {
        self.workloads.iter().find_map(|workload| {
            let failure = workload.failure.as_ref().filter(|failure| failure.from == *to)?;
            workload.annotation.as_ref()?.is_rollback.then_some(&failure.version)
        })
    }
}

/// The workload's images before and after the upgrade that is undone: from the store, or else from the annotation.
fn upgraded_images(workload: &AppWorkload, last: Option<&AppChange<'_>>) -> Option<ImagePlan> {
    match last {
        Some(last) => Some(last.plan.images_of(workload)),
        None => ImagePlan::deserialize(&workload.annotation.as_ref()?.plan).ok(),
    }
}
