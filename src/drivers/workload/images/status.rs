//! The status of an app outside an attempt, and the plan for upgrading it.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    assessment::{AppChange, WorkloadAssessment},
    observation::AppObservation,
    plan::{AppPlan, PlanPurpose},
};
use crate::{
    domain::{
        reconcile::target_status::{HeldChange, TargetStatus, VersionPosition},
        types::{
            names::short_list,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::image,
};

pub const NO_PODS: &str = "none of the app's workloads has pods, so no pod can verify a version";

/// The lowest version. Of versions that have no order, the first.
pub fn lowest<'a>(versions: impl Iterator<Item = &'a Version>) -> Option<&'a Version> {
    versions.reduce(|lowest, version| if lowest.is_after(version) { version } else { lowest })
}

impl AppObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        if let Some(wait) = self.unused_repository.as_ref().filter(|_| !self.is_rollback) {
            return Err(wait.clone());
        }
        let last = last_change.and_then(AppChange::parse);
        let mut all = Vec::new();
        for workload in &self.workloads {
            all.push(WorkloadAssessment::new(workload, to, self.is_hop, last.as_ref())?);
        }
        let mut status = combine(&all, to);
        if status.unhealthy.is_none() && !self.has_pods() {
            status.unhealthy = Some(Wait::new(Reason::Unhealthy, NO_PODS));
        }

        let is_lower = status.from.is_after(to);
        let was_run_before =
            status.is_previous_version || last_change.is_some_and(|last| last.from == *to && last.to == status.from);
        let returns = self.is_rollback || (was_run_before && !to.is_after(&status.from));
        if !returns {
            status.blockers.extend(self.unknown_order_entry.clone().into_iter().chain(lost_variant(&all)));
        }
        let mut plan = AppPlan {
            purpose: if returns { PlanPurpose::Return } else { PlanPurpose::Upgrade },
            workloads: all.iter().map(|each| each.plan.clone()).collect(),
        };
        if returns || is_lower {
            plan.workloads.reverse();
        }
        status.saved_plan = json!(plan);

        if self.is_rollback {
            status.running = lowest(all.iter().map(|each| &each.status.running)).unwrap_or(to).clone();
            return self.undo_status(status, to, last.as_ref());
        }
        Ok(status)
    }

    pub fn has_pods(&self) -> bool {
        self.workloads.iter().any(|workload| workload.object.wants_pods())
    }
}

/// One status for all workloads, without a plan.
fn combine(all: &[WorkloadAssessment<'_>], to: &Version) -> TargetStatus {
    let position = position(all);
    let statuses = || all.iter().map(|each| &each.status);
    let lowest_set = lowest(statuses().map(|status| &status.set_to)).unwrap_or(to);

    // What an upgrade left unfinished decides whether the next version is a fix, and whether a rollback applies.
    let outdated = || all.iter().filter(|each| each.is_outdated() && position == VersionPosition::OtherVersion);
    let lowest_outdated = lowest(outdated().map(|each| &each.status.set_to));
    let decisive = outdated()
        .find(|each| each.is_unfinished())
        .or_else(|| outdated().find(|each| Some(&each.status.set_to) == lowest_outdated));
    let set_to = match (decisive, position) {
        (Some(each), _) => &each.status.set_to,
        (None, VersionPosition::Partway { .. }) => to,
        (None, _) => lowest_set,
    };

    let mut origins = Vec::new();
    for each in all {
        match &each.moved_from {
            Some(version) if position != VersionPosition::OnVersion => origins.push(version),
            _ if each.status.from != each.wanted => origins.push(&each.status.from),
            _ => {}
        }
    }
    let lagging = all.iter().filter(|each| each.status.running != each.wanted).map(|each| &each.status.running);

    let failures = statuses().filter_map(|status| status.failure_annotation.as_ref());
    let problems = statuses().filter_map(|status| status.unhealthy.as_ref());
    let written = all.iter().filter(|each| each.plan.needs_write);
    TargetStatus {
        workloads: all.iter().map(|each| (each.workload.id.clone(), each.workload.uid().into())).collect(),
        running: lowest(lagging).unwrap_or(lowest_set).clone(),
        versions: statuses().flat_map(|status| status.versions.iter().chain([&status.set_to])).cloned().collect(),
        instances: Some(statuses().flat_map(|status| status.instances.iter().flatten()).cloned().collect()),
        set_to: set_to.clone(),
        set_by: decisive.and_then(|each| each.status.set_by.clone()),
        is_previous_version: statuses().any(|status| status.is_previous_version),
        blockers: written.flat_map(|each| each.status.blockers.clone()).collect(),
        // Once the app is upgraded, this field only says whether its health is known.
        unhealthy: problems.min_by_key(|wait| !wait.reason.is_unknown()).cloned(),
        failure_annotation: failures
            .max_by_key(|failure| (failure.version == *to, failure.version == *set_to))
            .cloned(),
        held: held_change(all, position, to),
        ..TargetStatus::healthy(position, lowest(origins.into_iter()).unwrap_or(lowest_set))
    }
}

fn position(all: &[WorkloadAssessment<'_>]) -> VersionPosition {
    let moved = || all.iter().filter(|each| !each.is_outdated());
    let start_times = moved().filter_map(|each| match each.status.position {
        VersionPosition::Partway { since } | VersionPosition::Moving { since } => since,
        _ => each.workload.annotation.as_ref().map(|annotation| annotation.started_at),
    });
    let since = start_times.min();
    if all.iter().any(WorkloadAssessment::is_outdated) {
        let is_going_back =
            all.iter().any(|each| each.workload.annotation.as_ref().is_some_and(|annotation| annotation.is_rollback));
        // Workloads that differ for any other reason are not an upgrade that has stopped half-way.
        let has_begun = !is_going_back && moved().any(WorkloadAssessment::is_unfinished);
        return if has_begun { VersionPosition::Partway { since } } else { VersionPosition::OtherVersion };
    }
    if all.iter().all(|each| each.status.is_on_version()) {
        VersionPosition::OnVersion
    } else if all.iter().all(|each| each.status.is_on_version() || each.status.is_moving()) {
        VersionPosition::Moving { since }
    } else {
        VersionPosition::Partway { since }
    }
}

/// The holds on the workloads, and the workloads that an upgrade which stopped half-way has not reached.
fn held_change(all: &[WorkloadAssessment<'_>], position: VersionPosition, to: &Version) -> Option<HeldChange> {
    let holds: Vec<_> = all.iter().filter_map(|each| each.status.held.as_ref()).collect();
    let mut messages: Vec<_> = holds.iter().map(|held| held.message.clone()).collect();
    let (outdated, moved): (Vec<_>, Vec<_>) = all.iter().partition(|each| each.is_outdated());
    if matches!(position, VersionPosition::Partway { .. }) && !outdated.is_empty() {
        let [moved, outdated] = [moved, outdated].map(|part| short_list(part.iter().map(|each| &each.workload.id)));
        messages.push(format!("the upgrade to {to} has reached {moved}, and not {outdated}"));
    }
    if messages.is_empty() {
        return None;
    }
    Some(HeldChange { message: messages.join("; "), releasable: holds.iter().any(|held| held.releasable) })
}

/// Every workload gets the same tag, which would silently give workloads of different variants the same variant.
fn lost_variant(all: &[WorkloadAssessment<'_>]) -> Option<Wait> {
    let variants = |image: &str| image::version(image).variants();
    let mut changes = Vec::new();
    for each in all {
        changes.extend(each.plan.images.changes().map(|change| (each, change, variants(&change.previous_image))));
    }
    if changes.iter().map(|(_, _, before)| before).collect::<BTreeSet<_>>().len() < 2 {
        return None;
    }
    let (each, change, _) = changes.iter().find(|(each, change, before)| {
        each.is_outdated() && !before.is_empty() && *before != variants(&change.image)
    })?;
    let message = format!(
        "{} runs {}, and {} would lose its own variant; give the workload its own rollout",
        each.workload.title, change.previous_image, change.image
    );
    Some(Wait::new(Reason::Invalid, message))
}
