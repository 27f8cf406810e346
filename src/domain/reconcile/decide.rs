//! What a probe of a target means for an upgrade that has no attempt in flight.

use jiff::Timestamp;

use super::pending::pending;
use crate::domain::{
    admission::Answer,
    reconcile::{
        preflight_result::Finding,
        target_status::{Position, Survey},
    },
    run::{Course, Probation},
    schedule::Timing,
    spec::rollout::Rules,
    steering::Note,
    types::{
        names::{AttemptId, StoreId},
        wait::{Reason, Wait},
    },
    upgrade::{
        Failure, FailureKind, FollowUp, Omission, Rollback, Upgrade, UpgradeEvent, UpgradeState,
        attempt::{Outcome, Stage},
        orphan::{self, Legacy},
    },
};

/// All that a decision about one upgrade rests on.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub rules: &'a Rules,
    pub finding: &'a Finding,
    pub timing: &'a Timing,
    pub answer: &'a Answer,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

/// Whether an attempt should follow. The upgrade in it has that attempt in flight.
#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    None,
    /// It needs admission.
    Start(Box<Upgrade>),
    /// It sets nothing moving, so it needs none.
    Follow(Box<Upgrade>),
}

/// Brings `upgrade` up to date with what was found, and says whether an attempt should follow.
pub fn decide(upgrade: &mut Upgrade, situation: Situation<'_>, new_id: impl FnOnce() -> AttemptId) -> Action {
    let Situation { rules, finding, timing, answer, now, .. } = situation;
    let survey = finding.survey.as_ref();
    let has_same_settings = survey.is_none() || upgrade.fingerprint == finding.fingerprint;
    if let Some(survey) = survey {
        record(upgrade, survey, situation);
    }
    if let Some(skip) = answer.skip.clone().filter(|_| !survey.is_some_and(Survey::has_arrived)) {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Skipped, vec![skip]), now);
        return Action::None;
    }
    if follow_course(upgrade, &answer.course, now) || finding.is_unchanged {
        return Action::None;
    }
    if survey.is_some() {
        upgrade.fingerprint.clone_from(&finding.fingerprint);
    }
    if let Some(wait) = &finding.no_match {
        upgrade.settings.clone_from(&rules.settings);
        upgrade.transition(UpgradeEvent::Omitted(Omission::NoMatch, vec![wait.clone()]), now);
        return Action::None;
    }

    match upgrade.state() {
        UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. } => return pending(upgrade, situation, new_id),
        UpgradeState::Arrived(arrived) if arrived.is_at_stop => at_stop(upgrade, situation),
        UpgradeState::Arrived(_) => on_version(upgrade, has_same_settings, situation),
        UpgradeState::Failed(failure) => return after_failure(upgrade, Failure::clone(failure), situation),
        UpgradeState::Omitted { why, .. } => {
            let has_new_selector = *why == Omission::NoMatch && !rules.has_identity(&upgrade.settings);
            if why.is_out_of_scope() && (survey.is_some() || has_new_selector) {
                return pending(upgrade, situation, new_id);
            }
            if *why == Omission::MissedWindow && timing.breach.is_none() {
                reopen(upgrade, "it is no longer too late to start", now);
            }
        }
        UpgradeState::InFlight(_) => {}
    }
    Action::None
}

fn record(upgrade: &mut Upgrade, survey: &Survey, situation: Situation<'_>) {
    let Situation { rules, finding, .. } = situation;
    if upgrade.running.is_none() && orphan::foreign(survey, situation).is_some() {
        upgrade.legacy = Some(Legacy::Met);
    }
    if let Some(earlier) = upgrade.running.replace(survey.running.clone())
        && earlier != survey.running
    {
        upgrade.remember_version(&earlier);
    }
    upgrade.settings.clone_from(&rules.settings);
    if finding.target_uid.is_some() {
        upgrade.target_uid.clone_from(&finding.target_uid);
        upgrade.manager.clone_from(&finding.manager);
    }
    upgrade.target_state.clone_from(&finding.state);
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
fn follow_course(upgrade: &mut Upgrade, course: &Course, now: Timestamp) -> bool {
    if let Course::Back(order) = course
        && upgrade.is_to_go_back(order.to.as_ref())
        && upgrade.rollback().is_none_or(|own| own.note.at < order.note.at && (order.is_now || order.to.is_some()))
        && let Some(rollback) = upgrade.rollback_request(order.note.clone(), order.to.as_ref(), order.is_now)
    {
        upgrade.transition(UpgradeEvent::RollbackRequested(rollback), now);
        return true;
    }
    let Some(stop) = course.stop_for(upgrade) else { return false };
    if upgrade.is_waiting() {
        upgrade.transition(UpgradeEvent::Omitted(Omission::Cancelled, vec![stop]), now);
        return true;
    }
    upgrade.is_out_of_scope()
}

/// At a stop it soaks as it would at the end, until its wave goes on.
fn at_stop(upgrade: &mut Upgrade, situation: Situation<'_>) {
    let Situation { rules, finding, answer, now, .. } = situation;
    let survey = finding.survey.as_ref();
    let is_dropped = !rules.via.contains(upgrade.hop());
    if answer.may_leave_stop || is_dropped || survey.is_some_and(|survey| has_moved_on(upgrade, survey)) {
        let stop = upgrade.hop().clone();
        upgrade.ladder.leave_stop();
        reopen(upgrade, &format!("it goes on from the stop {stop}"), now);
        upgrade.from = Some(stop);
    } else if survey.is_some_and(|survey| matches!(survey.position, Position::Partway { .. })) {
        reopen(upgrade, "a part of it has yet to reach the stop", now);
    } else if let Some(survey) = survey {
        notice_revert(upgrade, survey, now);
    }
}

fn on_version(upgrade: &mut Upgrade, has_same_settings: bool, situation: Situation<'_>) {
    let Situation { finding, answer, now, .. } = situation;
    let Some(survey) = &finding.survey else {
        if finding.blockers.iter().any(|wait| wait.reason == Reason::Invalid) && !upgrade.spends_budget() {
            upgrade.transition(UpgradeEvent::Reopened(finding.blockers.clone()), now);
        }
        return;
    };
    if !has_same_settings && !survey.has_arrived() {
        reopen(upgrade, "its settings have changed", now);
    } else if answer.probation == Probation::All && has_moved_on(upgrade, survey) && !upgrade.spends_budget() {
        let message = "it was set to a later version during the soak, and so proves nothing about this one";
        upgrade
            .transition(UpgradeEvent::Omitted(Omission::Ahead, vec![Wait::new(Reason::AheadOfTarget, message)]), now);
    } else {
        notice_revert(upgrade, survey, now);
    }
}

pub(super) fn is_well(survey: &Survey, finding: &Finding) -> bool {
    survey.has_arrived()
        && survey.unhealthy.is_none()
        && finding.unhealthy.is_empty()
        && finding.awaited_check.is_none()
        && finding.locked.is_none()
}

pub(super) fn has_moved_on(upgrade: &Upgrade, survey: &Survey) -> bool {
    survey.set_to.is_after(upgrade.hop()) && upgrade.attempt().is_none_or(|attempt| attempt.from != survey.set_to)
}

/// A success that someone has taken back is no longer one. Moving on to a later version takes nothing back.
fn notice_revert(upgrade: &mut Upgrade, survey: &Survey, now: Timestamp) {
    if survey.position == Position::Elsewhere && !has_moved_on(upgrade, survey) {
        let who = survey.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, survey.set_to);
        upgrade.transition(UpgradeEvent::WentBad(Wait::new(Reason::Reverted, message), None), now);
    }
}

/// Something may still have to be done about a failure. Only a missed deadline can turn into a success by itself.
fn after_failure(upgrade: &mut Upgrade, failure: Failure, situation: Situation<'_>) -> Action {
    let Situation { finding, now, .. } = situation;
    let Some(survey) = &finding.survey else { return Action::None };
    if failure.todo == Some(FollowUp::RollBack)
        && let Some((from, to)) = upgrade.way_back(None)
    {
        let note = Note { by: "fleetup".into(), at: now, reason: Some(failure.cause.message.clone()) };
        let rollback =
            Rollback { note, from: from.clone(), to: to.clone(), is_urgent: true, cause: Some(failure.cause) };
        upgrade.transition(UpgradeEvent::RollbackRequested(Box::new(rollback)), now);
        return Action::None;
    }
    if upgrade.attempt().is_none_or(|attempt| attempt.target_uid != survey.uid) {
        upgrade.transition(UpgradeEvent::FollowedUp(None), now);
        return Action::None;
    }

    let is_late = failure.kind == FailureKind::Failed && failure.cause.reason == Reason::ProgressDeadlineExceeded;
    let can_release = survey.held.as_ref().is_some_and(|held| held.releasable) && finding.locked.is_none();
    let stage = if failure.todo.is_some() {
        Stage::Tidying(Outcome::Failed)
    } else if is_late && is_well(survey, finding) {
        Stage::Recheck
    } else if can_release {
        Stage::Tidying(failure.kind.outcome())
    } else {
        return Action::None;
    };
    let mut reopened = Box::new(upgrade.clone());
    reopened.transition(UpgradeEvent::FollowedUp(Some(stage)), now);
    Action::Follow(reopened)
}
