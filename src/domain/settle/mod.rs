//! What a look at a target means for an upgrade that has no attempt in flight.

mod pending;
#[cfg(test)]
mod tests;

use std::mem::replace;

use jiff::Timestamp;

use self::pending::pending;
use super::{
    attempt::{Kind, Opening, Outcome, Progress, Stage},
    finding::Finding,
    ledger::{Answer, Soak},
    legacy::{self, Legacy},
    names::{AttemptId, StoreId},
    rollout::Rules,
    run::Course,
    schedule::Timing,
    steering::Note,
    survey::{Position, Survey},
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub rules: &'a Rules,
    pub finding: &'a Finding,
    pub timing: &'a Timing,
    pub answer: &'a Answer,
    pub store: &'a StoreId,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Next {
    Rest,
    /// Ask Admission to store this upgrade, which has a new attempt.
    Start(Box<Upgrade>),
    /// Store and follow this upgrade. Its attempt sets nothing moving, so it needs no admission.
    Follow(Box<Upgrade>),
}

/// Brings `upgrade` up to date with what was seen, and says whether an attempt should follow.
pub fn settle(upgrade: &mut Upgrade, situation: Situation<'_>, new_id: impl FnOnce() -> AttemptId) -> Next {
    let survey = situation.finding.survey.as_ref();
    if let Some(survey) = survey {
        if upgrade.running.is_none() && legacy::foreign(survey, situation).is_some() {
            upgrade.legacy = Some(Legacy::Met);
        }
        upgrade.settings.clone_from(&situation.rules.settings);
        upgrade.running = Some(survey.running.clone());
        upgrade.state.clone_from(&situation.finding.state);
        upgrade.warnings.clone_from(&situation.finding.warnings);
        upgrade.held = survey.held.as_ref().map(|held| held.message.clone());
    }
    let Situation { finding, timing, answer, .. } = situation;
    if obey(upgrade, &answer.course) {
        return Next::Rest;
    }
    if let Some(last) = upgrade.last_result.as_mut().filter(|last| last.alerts.is_none()) {
        last.alerts.clone_from(&finding.alerts);
    }
    let same_settings =
        survey.is_none() || replace(&mut upgrade.fingerprint, finding.fingerprint.clone()) == finding.fingerprint;
    let is_gone = finding.blockers.iter().any(|wait| wait.reason == Reason::Invalid);
    match (upgrade.phase, survey) {
        _ if finding.no_match.is_some() => {
            upgrade.settings.clone_from(&situation.rules.settings);
            upgrade.enter(Phase::Skipped, finding.no_match.clone());
        }
        (Phase::Skipped, None)
            if upgrade.reason() == Some(Reason::NoMatch) && upgrade.settings != situation.rules.settings =>
        {
            return pending(upgrade, situation, new_id);
        }
        _ if upgrade.is_resting() => rest(upgrade, situation),
        _ if upgrade.is_waiting() => return pending(upgrade, situation, new_id),
        (Phase::Skipped, Some(_)) if upgrade.is_excused() => return pending(upgrade, situation, new_id),
        (Phase::Failed, _) if upgrade.reason() == Some(Reason::WindowBreached) && timing.breach.is_none() => {
            upgrade.start_over([Wait::new(Reason::InProgress, "it is no longer too late to start")]);
        }
        (Phase::Upgraded | Phase::UpToDate, None) if is_gone => upgrade.start_over(finding.blockers.clone()),
        (Phase::Upgraded | Phase::UpToDate, Some(survey)) if !same_settings && !survey.has_arrived() => {
            upgrade.start_over([Wait::new(Reason::InProgress, "its settings have changed")]);
        }
        (Phase::Upgraded | Phase::UpToDate, _) => {
            soak(upgrade, situation);
            survey.into_iter().for_each(|survey| notice_revert(upgrade, survey));
            if let Some(survey) = survey.filter(|_| upgrade.owed.is_some()) {
                return revisit(upgrade, survey, finding);
            }
        }
        (Phase::Failed | Phase::RolledBack | Phase::RollbackFailed, Some(survey)) => {
            return revisit(upgrade, survey, finding);
        }
        _ => {}
    }
    Next::Rest
}

/// Follows a run that was aborted or rolled back. True if that is all that this look can do.
fn obey(upgrade: &mut Upgrade, course: &Course) -> bool {
    let Some(stop) = course.stop_for(upgrade) else { return false };
    match course {
        Course::Back(note) if upgrade.is_to_go_back() => upgrade.recall(note.clone()),
        _ if upgrade.is_waiting() => upgrade.cancel(stop),
        _ => return upgrade.is_excused(),
    }
    true
}

/// At a stop it soaks as it would at the end, until its wave goes on.
fn rest(upgrade: &mut Upgrade, situation: Situation<'_>) {
    let survey = situation.finding.survey.as_ref();
    let is_dropped = !situation.rules.via.contains(upgrade.hop());
    if situation.answer.may_leave_stop || is_dropped || survey.is_some_and(|survey| has_moved_on(upgrade, survey)) {
        let wait = Wait::new(Reason::InProgress, format!("it goes on from the stop {}", upgrade.hop()));
        upgrade.from = Some(upgrade.hop().clone());
        upgrade.ladder.leave_stop();
        return upgrade.start_over([wait]);
    }
    if survey.is_some_and(|survey| matches!(survey.position, Position::Partway { .. })) {
        return upgrade.start_over([Wait::new(Reason::InProgress, "a part of it has yet to reach the stop")]);
    }
    soak(upgrade, situation);
    survey.into_iter().for_each(|survey| notice_revert(upgrade, survey));
    if upgrade.is_resting() {
        upgrade.waits.push(upgrade.stop_wait());
    }
}

/// While its wave soaks, a proven upgrade shows what ails it, and fails if that lasts.
fn soak(upgrade: &mut Upgrade, Situation { rules, finding, answer, now, .. }: Situation<'_>) {
    match &answer.soak {
        Soak::Off => upgrade.waits.clear(),
        Soak::Watch(_) if finding.survey.as_ref().is_some_and(|survey| has_moved_on(upgrade, survey)) => {
            let message = "it was set to a later version during the soak, and so proves nothing about this one";
            upgrade.enter(Phase::Skipped, [Wait::new(Reason::AheadOfTarget, message)]);
        }
        Soak::Watch(_) => upgrade.waits = finding.ailments().cloned().collect(),
        Soak::Failed(wait) => {
            let ours = upgrade.attempt.as_ref().filter(|attempt| attempt.kind == Kind::Upgrade);
            upgrade.owed =
                ours.map(|it| if it.terms.auto_rollback { Stage::Back } else { Stage::Tidying(Outcome::Failed) });
            let message = format!("it stayed degraded in soak, past progressDeadline: {}", wait.message);
            upgrade.enter(Phase::Failed, [Wait::new(Reason::SoakFailed, &message)]);
            // After a retry there is no attempt left to take up again.
            if upgrade.owed.is_none() && upgrade.has_moved() && rules.terms.auto_rollback {
                upgrade.recall(Note { by: "fleetup".into(), at: now, reason: Some(message) });
            }
        }
    }
}

fn is_well(survey: &Survey, finding: &Finding) -> bool {
    survey.position == Position::Arrived
        && survey.unhealthy.is_none()
        && finding.unhealthy.is_empty()
        && finding.locked.is_none()
}

fn has_moved_on(upgrade: &Upgrade, survey: &Survey) -> bool {
    survey.set_to.is_after(upgrade.hop())
        && upgrade.attempt.as_ref().is_none_or(|attempt| attempt.from != survey.set_to)
}

/// A success that someone has taken back is no longer one. Moving on to a later version takes nothing back.
fn notice_revert(upgrade: &mut Upgrade, survey: &Survey) {
    if survey.position == Position::Elsewhere && !has_moved_on(upgrade, survey) {
        let who = survey.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, survey.set_to);
        upgrade.owed = None;
        upgrade.enter(Phase::Failed, [Wait::new(Reason::Reverted, message)]);
    }
}

/// After a failure: the target may have finished by itself, or something is still to be done about it.
fn revisit(upgrade: &mut Upgrade, survey: &Survey, finding: &Finding) -> Next {
    // A version that went bad once is not cleared by a good spell, and a program knows more than can be observed.
    let finished = upgrade.phase == Phase::Failed
        && !matches!(upgrade.reason(), Some(Reason::SoakFailed | Reason::CommandFailed))
        && is_well(survey, finding);
    let mut reopened = Box::new(upgrade.clone());
    let Some(attempt) = reopened.attempt.as_mut().filter(|attempt| attempt.target_uid == survey.uid) else {
        upgrade.owed = None;
        if finished {
            upgrade.arrive(Phase::UpToDate);
        }
        return Next::Rest;
    };
    let releasable = survey.held.as_ref().is_some_and(|held| held.releasable) && finding.locked.is_none();
    attempt.stage = match (reopened.owed.take(), upgrade.phase) {
        (Some(stage), _) => stage,
        _ if finished => Stage::Recheck,
        (_, Phase::Failed) if releasable => Stage::Tidying(Outcome::Failed),
        (_, Phase::RolledBack) if releasable => Stage::Tidying(Outcome::RolledBack),
        _ if releasable => Stage::Tidying(Outcome::RollbackFailed),
        _ => return Next::Rest,
    };
    (attempt.opening, attempt.fault) = (Opening::Landed, upgrade.waits.first().cloned());
    if attempt.stage == Stage::Back {
        (attempt.opening, attempt.progress, reopened.phase) =
            (Opening::Unsent, Progress::default(), Phase::RollingBack);
        attempt.launch = None;
    }
    Next::Follow(reopened)
}
