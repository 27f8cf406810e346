//! What a probe of a target means for an upgrade that has no attempt in flight.

use jiff::Timestamp;

use super::pending::pending;
use crate::domain::{
    admission::GateStatus,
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
        orphan::{self, OrphanState},
    },
};

/// All that a decision about one upgrade rests on.
#[derive(Clone, Copy)]
pub struct DecisionContext<'a> {
    pub rollout: &'a RolloutSpec,
    pub preflight: &'a PreflightResult,
    pub timing: &'a ScheduleStatus,
    pub admission: &'a GateStatus,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

/// Whether an attempt should follow. The upgrade in it has that attempt in flight.
#[derive(Clone, Debug, PartialEq)]
pub enum NextAction {
    None,
    /// It needs admission.
    Start(Box<Upgrade>),
    /// It sets nothing moving, so it needs none.
    Follow(Box<Upgrade>),
}

/// Brings `upgrade` up to date with what was found, and says whether an attempt should follow.
pub fn decide(upgrade: &mut Upgrade, situation: DecisionContext<'_>, new_id: impl FnOnce() -> AttemptId) -> NextAction {
    let DecisionContext { rollout: rules, preflight: finding, timing, admission: answer, now, .. } = situation;
    let survey = finding.status.as_ref();
    let has_same_settings = survey.is_none() || upgrade.fingerprint == finding.fingerprint;
    if let Some(survey) = survey {
        record(upgrade, survey, situation);
    }
    if let Some(skip) = answer.inherited_skip.clone().filter(|_| !survey.is_some_and(TargetStatus::has_arrived)) {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Skipped, vec![skip]), now);
        return NextAction::None;
    }
    if follow_course(upgrade, &answer.direction, now) || finding.is_unchanged {
        return NextAction::None;
    }
    if survey.is_some() {
        upgrade.fingerprint.clone_from(&finding.fingerprint);
    }
    if let Some(wait) = &finding.no_match {
        upgrade.settings_hash.clone_from(&rules.settings_hash);
        upgrade.transition(UpgradeEvent::Omitted(Omission::NoMatch, vec![wait.clone()]), now);
        return NextAction::None;
    }

    match upgrade.state() {
        UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. } => return pending(upgrade, situation, new_id),
        UpgradeState::Arrived(arrived) if arrived.is_at_hop => at_stop(upgrade, situation),
        UpgradeState::Arrived(_) => on_version(upgrade, has_same_settings, situation),
        UpgradeState::Failed(failure) => return after_failure(upgrade, UpgradeFailure::clone(failure), situation),
        UpgradeState::Omitted { reason: why, .. } => {
            let has_new_selector = *why == Omission::NoMatch && !rules.has_identity(&upgrade.settings_hash);
            if why.is_out_of_scope() && (survey.is_some() || has_new_selector) {
                return pending(upgrade, situation, new_id);
            }
            if *why == Omission::MissedWindow && timing.missed_deadline.is_none() {
                reopen(upgrade, "it is no longer too late to start", now);
            }
        }
        UpgradeState::InFlight(_) => {}
    }
    NextAction::None
}

fn record(upgrade: &mut Upgrade, survey: &TargetStatus, situation: DecisionContext<'_>) {
    let DecisionContext { rollout: rules, preflight: finding, .. } = situation;
    if upgrade.running.is_none() && orphan::foreign(survey, situation).is_some() {
        upgrade.orphan = Some(OrphanState::Met);
    }
    if let Some(earlier) = upgrade.running.replace(survey.running.clone())
        && earlier != survey.running
    {
        upgrade.remember_version(&earlier);
    }
    upgrade.settings_hash.clone_from(&rules.settings_hash);
    if finding.target_uid.is_some() {
        upgrade.target_uid.clone_from(&finding.target_uid);
        upgrade.management_cluster.clone_from(&finding.management_cluster);
    }
    upgrade.driver_state.clone_from(&finding.driver_state);
    upgrade.warnings.clone_from(&finding.warnings);
    upgrade.held = survey.held.as_ref().map(|held| held.message.clone());
    if let Some(last) = upgrade.last_result.as_mut().filter(|last| last.alerts.is_none()) {
        last.alerts.clone_from(&finding.alerts);
    }
}

fn reopen(upgrade: &mut Upgrade, why: &str, now: Timestamp) {
    upgrade.transition(UpgradeEvent::Reopened(vec![Wait::new(Reason::InProgress, why)]), now);
}

/// Follows a run that was aborted or rolled back. True if that is all that this probe can do.
fn follow_course(upgrade: &mut Upgrade, course: &Direction, now: Timestamp) -> bool {
    if let Direction::RollingBack(order) = course
        && upgrade.needs_rollback(order.to.as_ref())
        && upgrade
            .rollback()
            .is_none_or(|own| own.note.at < order.note.at && (order.ignores_schedule || order.to.is_some()))
        && let Some(rollback) = upgrade.rollback_request(order.note.clone(), order.to.as_ref(), order.ignores_schedule)
    {
        upgrade.transition(UpgradeEvent::RollbackRequested(rollback), now);
        return true;
    }
    let Some(stop) = course.stop_reason_for(upgrade) else { return false };
    if upgrade.is_waiting() {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Cancelled, vec![stop]), now);
        return true;
    }
    upgrade.is_out_of_scope()
}

/// At a stop it soaks as it would at the end, until its wave goes on.
fn at_stop(upgrade: &mut Upgrade, situation: DecisionContext<'_>) {
    let DecisionContext { rollout: rules, preflight: finding, admission: answer, now, .. } = situation;
    let survey = finding.status.as_ref();
    let is_dropped = !rules.via.contains(upgrade.hop_version());
    if answer.may_leave_hop || is_dropped || survey.is_some_and(|survey| has_moved_on(upgrade, survey)) {
        let stop = upgrade.hop_version().clone();
        upgrade.path.pass_hop();
        reopen(upgrade, &format!("it goes on from the stop {stop}"), now);
        upgrade.from = Some(stop);
    } else if survey.is_some_and(|survey| matches!(survey.position, VersionPosition::Partway { .. })) {
        reopen(upgrade, "a part of it has yet to reach the stop", now);
    } else if let Some(survey) = survey {
        notice_revert(upgrade, survey, now);
    }
}

fn on_version(upgrade: &mut Upgrade, has_same_settings: bool, situation: DecisionContext<'_>) {
    let DecisionContext { preflight: finding, admission: answer, now, .. } = situation;
    let Some(survey) = &finding.status else {
        if finding.blockers.iter().any(|wait| wait.reason == Reason::Invalid) && !upgrade.counts_as_failure() {
            upgrade.transition(UpgradeEvent::Reopened(finding.blockers.clone()), now);
        }
        return;
    };
    if !has_same_settings && !survey.has_arrived() {
        reopen(upgrade, "its settings have changed", now);
    } else if answer.probation == Probation::All && has_moved_on(upgrade, survey) && !upgrade.counts_as_failure() {
        let message = "it was set to a later version during the soak, and so proves nothing about this one";
        upgrade.transition(
            UpgradeEvent::Omitted(Omission::AheadOfTarget, vec![Wait::new(Reason::AheadOfTarget, message)]),
            now,
        );
    } else {
        notice_revert(upgrade, survey, now);
    }
}

pub(super) fn is_well(survey: &TargetStatus, finding: &PreflightResult) -> bool {
    survey.has_arrived()
        && survey.unhealthy.is_none()
        && finding.unhealthy.is_empty()
        && finding.awaited_check.is_none()
        && finding.locked.is_none()
}

pub(super) fn has_moved_on(upgrade: &Upgrade, survey: &TargetStatus) -> bool {
    survey.set_to.is_after(upgrade.hop_version())
        && upgrade.attempt().is_none_or(|attempt| attempt.from != survey.set_to)
}

/// A success that someone has taken back is no longer one. Moving on to a later version takes nothing back.
fn notice_revert(upgrade: &mut Upgrade, survey: &TargetStatus, now: Timestamp) {
    if survey.position == VersionPosition::OtherVersion && !has_moved_on(upgrade, survey) {
        let who = survey.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, survey.set_to);
        upgrade.transition(UpgradeEvent::FailedAfterSuccess(Wait::new(Reason::Reverted, message), None), now);
    }
}

/// Something may still have to be done about a failure. Only a missed deadline can turn into a success by itself.
fn after_failure(upgrade: &mut Upgrade, failure: UpgradeFailure, situation: DecisionContext<'_>) -> NextAction {
    let DecisionContext { preflight: finding, now, .. } = situation;
    let Some(survey) = &finding.status else { return NextAction::None };
    if failure.follow_up == Some(FollowUp::RollBack)
        && let Some((from, to)) = upgrade.rollback_versions(None)
    {
        let note = Note { by: "fleetup".into(), at: now, reason: Some(failure.cause.message.clone()) };
        let rollback =
            RollbackRequest { note, from: from.clone(), to: to.clone(), is_urgent: true, cause: Some(failure.cause) };
        upgrade.transition(UpgradeEvent::RollbackRequested(Box::new(rollback)), now);
        return NextAction::None;
    }
    if upgrade.attempt().is_none_or(|attempt| attempt.target_uid != survey.uid) {
        upgrade.transition(UpgradeEvent::FollowedUp(None), now);
        return NextAction::None;
    }

    let is_late = failure.kind == FailureKind::Failed && failure.cause.reason == Reason::ProgressDeadlineExceeded;
    let can_release = survey.held.as_ref().is_some_and(|held| held.releasable) && finding.locked.is_none();
    let stage = if failure.follow_up.is_some() {
        AttemptStage::Tidying(AttemptOutcome::Failed)
    } else if is_late && is_well(survey, finding) {
        AttemptStage::Recheck
    } else if can_release {
        AttemptStage::Tidying(failure.kind.outcome())
    } else {
        return NextAction::None;
    };
    let mut reopened = Box::new(upgrade.clone());
    reopened.transition(UpgradeEvent::FollowedUp(Some(stage)), now);
    NextAction::Follow(reopened)
}
