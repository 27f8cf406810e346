//! Decides what a probe of a target means for an upgrade that has no attempt in flight.

use jiff::Timestamp;

use super::{orphan, start::decide_start, upgraded_health::is_on_probation};
use crate::domain::{
    admission::GateStatus,
    hooks::HookMoment,
    reconcile::{
        preflight_result::PreflightResult,
        target_status::{TargetStatus, VersionPosition},
    },
    run::{Direction, Probation},
    schedule::ScheduleStatus,
    spec::rollout::RolloutSpec,
    steering::Note,
    types::{
        names::{AttemptId, StoreId},
        wait::{Reason, Wait},
    },
    upgrade::{
        FailureKind, FollowUp, Omission, RollbackRequest, Upgrade, UpgradeEvent, UpgradeFailure, UpgradeState,
        attempt::{AttemptOutcome, AttemptStage},
        orphan::OrphanState,
    },
};

/// The inputs to the decision about one upgrade.
#[derive(Clone, Copy)]
pub struct DecisionContext<'a> {
    pub rollout: &'a RolloutSpec,
    pub preflight: &'a PreflightResult,
    pub timing: &'a ScheduleStatus,
    pub admission: &'a GateStatus,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

/// Whether an attempt should begin. The upgrade in a variant is a copy that has the new attempt in flight.
#[derive(Clone, Debug, PartialEq)]
pub enum NextAction {
    None,
    /// The attempt changes the target, so Admission has to allow it.
    Start(Box<Upgrade>),
    /// The attempt starts no version change, so it needs no admission.
    Follow(Box<Upgrade>),
}

/// Updates `upgrade` from its preflight result, and returns whether an attempt should begin.
pub fn decide(upgrade: &mut Upgrade, context: DecisionContext<'_>, new_id: impl FnOnce() -> AttemptId) -> NextAction {
    let DecisionContext { rollout, preflight, timing, admission, now, .. } = context;
    let status = preflight.status.as_ref();
    let has_same_settings = status.is_none() || upgrade.fingerprint == preflight.fingerprint;
    let needs_reopening = status.is_some_and(|status| has_gained_outdated_workload(upgrade, status));
    upgrade.unconfirmed_image = preflight.unconfirmed_image;
    if let Some(status) = status {
        record_status(upgrade, status, context);
    }
    if let Some(skip) = &admission.inherited_skip
        && !status.is_some_and(TargetStatus::is_on_version)
    {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Skipped, vec![skip.clone()]), now);
        return NextAction::None;
    }
    if follow_run_direction(upgrade, &admission.direction, now) || preflight.is_unchanged {
        return NextAction::None;
    }
    if status.is_some() {
        upgrade.fingerprint.clone_from(&preflight.fingerprint);
    }
    if let Some(wait) = &preflight.no_match {
        upgrade.settings_hash.clone_from(&rollout.settings_hash);
        upgrade.transition(UpgradeEvent::Omitted(Omission::NoMatch, vec![wait.clone()]), now);
        return NextAction::None;
    }

    match upgrade.state() {
        UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. } => {
            return decide_start(upgrade, context, new_id);
        }
        UpgradeState::OnVersion(_) if needs_reopening => {
            reopen(upgrade, "a workload on another version has joined the target", now);
        }
        UpgradeState::OnVersion(on_version) if on_version.is_at_hop => decide_at_hop(upgrade, context),
        UpgradeState::OnVersion(_) => decide_on_version(upgrade, has_same_settings, context),
        UpgradeState::Failed(failure) => return decide_after_failure(upgrade, UpgradeFailure::clone(failure), context),
        UpgradeState::Omitted { reason, .. } => {
            let has_new_selector = *reason == Omission::NoMatch && !rollout.has_identity(&upgrade.settings_hash);
            if reason.is_out_of_scope() && (status.is_some() || has_new_selector) {
                return decide_start(upgrade, context, new_id);
            }
            if *reason == Omission::MissedWindow && timing.missed_deadline.is_none() {
                reopen(upgrade, "the schedule allows the upgrade to start again", now);
            }
        }
        UpgradeState::InFlight(_) => {}
    }
    NextAction::None
}

/// Whether the target has left the version since the last probe because it has a new workload. Nobody has reverted
/// such a target. A workload that is created again under a known name is not new.
fn has_gained_outdated_workload(upgrade: &Upgrade, status: &TargetStatus) -> bool {
    status.workloads.keys().any(|name| !upgrade.workloads.contains_key(name))
        && !status.is_on_version()
        && !status.is_moving()
        && !is_set_to_later_version(upgrade, status)
        && !upgrade.counts_as_failure()
}

/// Copies the facts about the target into the upgrade.
fn record_status(upgrade: &mut Upgrade, status: &TargetStatus, context: DecisionContext<'_>) {
    let DecisionContext { rollout, preflight, .. } = context;
    if upgrade.running.is_none() && orphan::find(status, context).is_some() {
        upgrade.orphan = Some(OrphanState::Found);
    }
    if let Some(earlier) = upgrade.running.replace(status.running.clone())
        && earlier != status.running
    {
        upgrade.remember_version(&earlier);
    }
    upgrade.settings_hash.clone_from(&rollout.settings_hash);
    if preflight.target_uid.is_some() {
        upgrade.target_uid.clone_from(&preflight.target_uid);
        upgrade.management_cluster.clone_from(&preflight.management_cluster);
    }
    upgrade.workloads.clone_from(&status.workloads);
    upgrade.driver_state.clone_from(&preflight.driver_state);
    upgrade.warnings.clone_from(&preflight.warnings);
    upgrade.held = status.held.as_ref().map(|held| held.message.clone());
    if let Some(last) = upgrade.last_result.as_mut().filter(|last| last.alerts.is_none()) {
        last.alerts.clone_from(&preflight.alerts);
    }
}

fn reopen(upgrade: &mut Upgrade, message: &str, now: Timestamp) {
    upgrade.transition(UpgradeEvent::Reopened(vec![Wait::new(Reason::InProgress, message)]), now);
}

/// Applies an abort or a rollback of the whole run. Returns true if this probe has nothing more to decide.
fn follow_run_direction(upgrade: &mut Upgrade, direction: &Direction, now: Timestamp) -> bool {
    if let Direction::RollingBack(requested) = direction
        && upgrade.needs_rollback(requested.to.as_ref())
        && upgrade
            .rollback()
            .is_none_or(|own| own.note.at < requested.note.at && (requested.ignores_schedule || requested.to.is_some()))
        && let Some(rollback) =
            upgrade.rollback_request(requested.note.clone(), requested.to.as_ref(), requested.ignores_schedule)
    {
        upgrade.transition(UpgradeEvent::RollbackRequested(rollback), now);
        return true;
    }
    let Some(stop_reason) = direction.stop_reason_for(upgrade) else { return false };
    if upgrade.is_waiting() {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Cancelled, vec![stop_reason]), now);
        return true;
    }
    upgrade.is_out_of_scope()
}

/// A target soaks at a hop as it does on the final version, until its wave continues.
fn decide_at_hop(upgrade: &mut Upgrade, context: DecisionContext<'_>) {
    let DecisionContext { rollout, preflight, admission, now, .. } = context;
    let status = preflight.status.as_ref();
    let is_dropped = !rollout.via.contains(upgrade.hop_version());
    if admission.may_leave_hop || is_dropped || status.is_some_and(|status| is_set_to_later_version(upgrade, status)) {
        let hop = upgrade.hop_version().clone();
        upgrade.path.pass_hop();
        reopen(upgrade, &format!("the upgrade continues from the hop {hop}"), now);
        upgrade.from = Some(hop);
    } else if status.is_some_and(|status| matches!(status.position, VersionPosition::Partway { .. })) {
        reopen(upgrade, "some of the target's pods or nodes have not reached the hop yet", now);
    } else if let Some(status) = status {
        fail_if_reverted(upgrade, status, now);
    }
}

/// Checks that an upgraded target is still on the run's version.
fn decide_on_version(upgrade: &mut Upgrade, has_same_settings: bool, context: DecisionContext<'_>) {
    let DecisionContext { preflight, admission, now, .. } = context;
    let Some(status) = &preflight.status else {
        if preflight.blockers.iter().any(|wait| wait.reason == Reason::Invalid) && !upgrade.counts_as_failure() {
            decide_on_missing_target(upgrade, has_same_settings, context);
        }
        return;
    };
    if !has_same_settings && !status.is_on_version() {
        reopen(upgrade, "the driver's settings or the cluster's connection have changed", now);
    } else if admission.probation == Probation::All
        && is_set_to_later_version(upgrade, status)
        && !upgrade.counts_as_failure()
    {
        let message =
            "the target was set to a later version during the soak, so it proves nothing about this run's version";
        upgrade.transition(
            UpgradeEvent::Omitted(Omission::OnLaterVersion, vec![Wait::new(Reason::AheadOfTarget, message)]),
            now,
        );
    } else {
        fail_if_reverted(upgrade, status, now);
    }
}

/// An upgraded target is gone. On probation, its open incident can no longer end, and so fails the upgrade.
fn decide_on_missing_target(upgrade: &mut Upgrade, has_same_settings: bool, context: DecisionContext<'_>) {
    let DecisionContext { preflight, admission, now, .. } = context;
    let on_probation = upgrade.on_version().filter(|on_version| is_on_probation(on_version, admission.probation));
    let event = match on_probation.and_then(|on_version| on_version.health.incident.as_ref()) {
        Some(incident) if has_same_settings => {
            let message = format!("the target has disappeared during an incident: {}", incident.cause);
            UpgradeEvent::FailedAfterSuccess(Wait::new(Reason::SoakFailed, message), None)
        }
        Some(_) | None => UpgradeEvent::Reopened(preflight.blockers.clone()),
    };
    upgrade.transition(event, now);
}

/// Whether the target is on the wanted version, is healthy, passes its checks, and is not locked by another attempt.
pub(super) fn is_healthy_on_version(status: &TargetStatus, preflight: &PreflightResult) -> bool {
    status.is_on_version()
        && status.unhealthy.is_none()
        && preflight.unhealthy.is_empty()
        && preflight.awaited_check.is_none()
        && preflight.locked.is_none()
}

/// Whether someone has set the target to a version after the current hop, other than the version that the attempt
/// started from.
pub(super) fn is_set_to_later_version(upgrade: &Upgrade, status: &TargetStatus) -> bool {
    status.set_to.is_after(upgrade.hop_version())
        && upgrade.attempt().is_none_or(|attempt| attempt.from != status.set_to)
}

/// Fails an upgrade whose version someone has reverted. A change to a later version is not a revert.
fn fail_if_reverted(upgrade: &mut Upgrade, status: &TargetStatus, now: Timestamp) {
    if status.position == VersionPosition::OtherVersion && !is_set_to_later_version(upgrade, status) {
        let who = status.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, status.set_to);
        upgrade.transition(UpgradeEvent::FailedAfterSuccess(Wait::new(Reason::Reverted, message), None), now);
    }
}

/// Starts the rollback or cleanup that a failure still needs. Only a missed deadline can turn into a success by itself.
fn decide_after_failure(upgrade: &mut Upgrade, failure: UpgradeFailure, context: DecisionContext<'_>) -> NextAction {
    let DecisionContext { preflight, now, .. } = context;
    let Some(status) = &preflight.status else { return NextAction::None };
    if failure.follow_up == Some(FollowUp::RollBack)
        && let Some((from, to)) = upgrade.rollback_versions(None)
    {
        let note = Note { by: "fleetup".into(), at: now, reason: Some(failure.cause.message.clone()) };
        let rollback = RollbackRequest {
            note,
            from: from.clone(),
            to: to.clone(),
            ignores_schedule: true,
            cause: Some(failure.cause),
        };
        upgrade.transition(UpgradeEvent::RollbackRequested(Box::new(rollback)), now);
        return NextAction::None;
    }
    if upgrade.attempt().is_none_or(|attempt| attempt.target_uid != status.uid) {
        upgrade.transition(UpgradeEvent::FollowedUp(None), now);
        return NextAction::None;
    }

    // A target that has missed its `after` hooks is not verified, and only a retry runs them.
    let is_late = failure.kind == FailureKind::Failed
        && failure.cause.reason == Reason::ProgressDeadlineExceeded
        && upgrade.attempt().is_some_and(|attempt| attempt.hooks.has_passed(HookMoment::After));
    let can_release = status.held.as_ref().is_some_and(|held| held.releasable) && preflight.locked.is_none();
    let stage = if failure.follow_up.is_some() {
        AttemptStage::CleaningUp(AttemptOutcome::Failed)
    } else if is_late && is_healthy_on_version(status, preflight) {
        AttemptStage::Recheck
    } else if can_release {
        AttemptStage::CleaningUp(failure.kind.outcome())
    } else {
        return NextAction::None;
    };
    let mut reopened = Box::new(upgrade.clone());
    reopened.transition(UpgradeEvent::FollowedUp(Some(stage)), now);
    NextAction::Follow(reopened)
}
