//! What a look at a target means for an upgrade that has no attempt in flight.

use std::mem::replace;

use jiff::Timestamp;

use super::{
    attempt::{Attempt, Kind, Opening, Outcome, Progress, Report, Stage},
    finding::Finding,
    ledger::{Answer, Soak},
    names::{AttemptId, StoreId},
    rollout::{Rules, Terms},
    run::Course,
    schedule::Timing,
    survey::{Position, Survey},
    upgrade::{Phase, Retry, Upgrade},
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
        upgrade.running = Some(survey.running.clone());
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
        Course::Back(note) if upgrade.has_moved() && upgrade.phase != Phase::RollbackFailed => {
            upgrade.recall(note.clone())
        }
        _ if upgrade.is_waiting() => upgrade.cancel(stop),
        _ => return upgrade.is_excused(),
    }
    true
}

/// While its wave soaks, a proven upgrade shows what ails it, and fails if that lasts.
fn soak(upgrade: &mut Upgrade, Situation { finding, answer, .. }: Situation<'_>) {
    match &answer.soak {
        Soak::Off => upgrade.waits.clear(),
        Soak::Watch(_) => upgrade.waits = finding.ailments().cloned().collect(),
        Soak::Failed(wait) => {
            let ours = upgrade.attempt.as_ref().filter(|attempt| attempt.kind == Kind::Upgrade);
            upgrade.owed =
                ours.map(|it| if it.terms.auto_rollback { Stage::Back } else { Stage::Tidying(Outcome::Failed) });
            let message = format!("it stayed degraded in soak, past progressDeadline: {}", wait.message);
            upgrade.enter(Phase::Failed, [Wait::new(Reason::SoakFailed, message)]);
        }
    }
}

fn pending(upgrade: &mut Upgrade, situation: Situation<'_>, new_id: impl FnOnce() -> AttemptId) -> Next {
    let Situation { rules, finding, timing, answer: Answer { gates, .. }, now, .. } = situation;
    let Some(survey) = &finding.survey else {
        hold(upgrade, finding.blockers.clone(), situation);
        return Next::Rest;
    };
    let kind = kind(upgrade, survey);
    if kind == Kind::Recall && survey.has_arrived() && survey.unhealthy.is_none() && survey.held.is_none() {
        upgrade.finish_recall();
        return Next::Rest;
    }
    if kind != Kind::Recall {
        upgrade.from = Some(survey.from.clone());
        if let Some((phase, wait)) = verdict(upgrade, survey, kind, situation) {
            upgrade.rollback_failed &= phase != Phase::UpToDate;
            upgrade.enter(phase, wait);
            return Next::Rest;
        }
    }

    let (adopted, since) = match survey.position {
        Position::Moving { since } => (true, since),
        Position::Partway { since } => (false, since),
        Position::Elsewhere | Position::Arrived => (false, None),
    };
    let adopted = adopted && upgrade.retry.is_none() && gates.iter().all(|gate| gate.reason != Reason::Paused);
    // Going back is how a broken target gets well again, so its health cannot be a condition.
    let repair = kind != Kind::Upgrade || upgrade.retry == Some(Retry::Repair);
    let mut blockers: Vec<_> = finding.blockers.iter().chain(&finding.locked).cloned().collect();
    if !adopted {
        blockers.extend(survey.blockers.iter().cloned());
        blockers.extend(match kind {
            Kind::Upgrade => downgrade(upgrade, survey).filter(|_| !rules.allow_downgrade),
            Kind::Recall => third_version(upgrade, survey),
            Kind::Revert => None,
        });
    }
    if !adopted && !repair {
        blockers.extend(survey.unhealthy.iter().chain(&finding.unhealthy).cloned());
        blockers.extend((upgrade.rollback_failed && !is_well(survey, finding)).then(|| {
            let message =
                "a rollback of this target failed; see `fleetup history`, then `fleetup retry --allow-unhealthy`";
            Wait::new(Reason::RollbackFailed, message)
        }));
    }
    let is_due = timing.obstacle().is_none() && gates.iter().all(|gate| gate.reason.is_queue());
    if !blockers.is_empty() || !(adopted || (is_due && gates.is_empty())) {
        hold(upgrade, blockers, situation);
        return Next::Rest;
    }

    let mut started = Box::new(upgrade.clone());
    started.begin(Attempt {
        id: new_id(),
        kind,
        from: if kind == Kind::Recall { upgrade.to.clone() } else { survey.from.clone() },
        to: upgrade.goal().clone(),
        target_uid: survey.uid.clone(),
        // What someone else began, when fleetup would not have, is not fleetup's to take back.
        terms: Terms { auto_rollback: rules.terms.auto_rollback && is_due, ..rules.terms.clone() },
        job: finding.job.clone(),
        saved: survey.saved.clone(),
        repair,
        started_at: since
            .filter(|_| upgrade.retry.is_none() && kind != Kind::Recall)
            .map_or(now, |since| since.min(now)),
        stage: Stage::Forward,
        parked: false,
        opening: Opening::Unsent,
        progress: Progress::default(),
        last_write: None,
        fault: None,
        result: None,
        completed_at: None,
    });
    if adopted {
        started.apply(Report::Landed, now);
        Next::Follow(started)
    } else {
        Next::Start(started)
    }
}

fn kind(upgrade: &Upgrade, survey: &Survey) -> Kind {
    let recorded = upgrade.last_move.as_ref().is_some_and(|last| last.from == upgrade.to && last.to == survey.from);
    match upgrade.recalled {
        Some(_) => Kind::Recall,
        None if (recorded || survey.returns) && !upgrade.to.is_after(&survey.from) => Kind::Revert,
        None => Kind::Upgrade,
    }
}

fn third_version(upgrade: &Upgrade, survey: &Survey) -> Option<Wait> {
    let message = format!(
        "{} has been set to {} since, so there is nothing of this run to take back",
        upgrade.id.target, survey.set_to
    );
    (survey.set_to != upgrade.to && survey.set_to != *upgrade.goal()).then(|| Wait::new(Reason::Invalid, message))
}

/// The ways in which an upgrade ends with no attempt.
fn verdict(upgrade: &Upgrade, survey: &Survey, kind: Kind, situation: Situation<'_>) -> Option<(Phase, Option<Wait>)> {
    let Situation { rules, finding, store, .. } = situation;
    let to = &upgrade.to;
    if is_well(survey, finding) && survey.held.is_none() {
        return Some((Phase::UpToDate, None));
    }
    let failed_before = survey.failed.as_ref().is_some_and(|mark| {
        // A later run of the same rollout is a person asking for that version again.
        let asked_again = mark.store == *store && mark.rollout == upgrade.id.rollout && mark.run < upgrade.run;
        mark.version == *to && !asked_again && upgrade.retry.is_none()
    });
    if failed_before && !is_well(survey, finding) {
        let message = format!(
            "{to} has failed on {} before, as its annotation fleetup.io/failed records; it is not tried again until `fleetup retry`",
            upgrade.id.target
        );
        return Some((Phase::Failed, Some(Wait::new(Reason::FailedBefore, message))));
    }
    if let Some(from) = rules
        .from
        .as_ref()
        .filter(|from| kind == Kind::Upgrade && !survey.has_arrived() && !from.takes_in(&survey.from))
    {
        let message = format!("it runs {}, and the rollout is only for those on {from}", survey.from);
        return Some((Phase::Skipped, Some(Wait::new(Reason::NotFrom, message))));
    }
    let is_ahead = survey.from.is_after(to) && survey.versions.iter().all(|version| version.is_after(to));
    let is_broken =
        survey.unhealthy.is_some() && survey.failed.as_ref().is_some_and(|mark| mark.version == survey.from);
    (kind == Kind::Upgrade && is_ahead && !is_broken && !rules.allow_downgrade).then(|| {
        let message = format!("it runs {}, which is later than {to}; set allowDowngrade to go back", survey.from);
        (Phase::Skipped, Some(Wait::new(Reason::AheadOfTarget, message)))
    })
}

/// Only a part of the target is ahead, so it can be neither skipped nor moved.
fn downgrade(upgrade: &Upgrade, survey: &Survey) -> Option<Wait> {
    let Upgrade { id, to, .. } = upgrade;
    let later = survey.versions.iter().chain([&survey.from]).find(|version| version.is_after(to))?;
    let message =
        format!("{} runs or is set to {later}, which is later than {to}; set allowDowngrade to go back", id.target);
    Some(Wait::new(Reason::Invalid, message))
}

fn is_well(survey: &Survey, finding: &Finding) -> bool {
    survey.position == Position::Arrived
        && survey.unhealthy.is_none()
        && finding.unhealthy.is_empty()
        && finding.locked.is_none()
}

fn hold(upgrade: &mut Upgrade, blockers: Vec<Wait>, situation: Situation<'_>) {
    if let Some(breach) = &situation.timing.breach {
        return upgrade.enter(Phase::Failed, [breach.clone()].into_iter().chain(blockers));
    }
    // A queue is no news while something else is in the way.
    let mut waits = blockers;
    waits.extend(
        situation.answer.gates.iter().filter(|gate| !gate.reason.is_queue()).chain(&situation.timing.waits).cloned(),
    );
    if waits.is_empty() {
        waits.extend(situation.answer.gates.iter().cloned());
    }
    upgrade.start_over(waits);
    if situation.answer.defer && upgrade.is_stuck() {
        upgrade.phase = Phase::Deferred;
    }
}

/// A success that someone has taken back is no longer one. Moving on to a later version takes nothing back.
fn notice_revert(upgrade: &mut Upgrade, survey: &Survey) {
    let upgraded_from = upgrade.attempt.as_ref().map(|attempt| &attempt.from);
    let moved_on = survey.set_to.is_after(&upgrade.to) && upgraded_from != Some(&survey.set_to);
    if survey.position == Position::Elsewhere && !moved_on {
        let who = survey.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, survey.set_to);
        upgrade.owed = None;
        upgrade.enter(Phase::Failed, [Wait::new(Reason::Reverted, message)]);
    }
}

/// After a failure: the target may have finished by itself, or something is still to be done about it.
fn revisit(upgrade: &mut Upgrade, survey: &Survey, finding: &Finding) -> Next {
    // A version that went bad once is not cleared by a good spell.
    let finished =
        upgrade.phase == Phase::Failed && upgrade.reason() != Some(Reason::SoakFailed) && is_well(survey, finding);
    let mut reopened = Box::new(upgrade.clone());
    let Some(attempt) = reopened.attempt.as_mut().filter(|attempt| attempt.target_uid == survey.uid) else {
        upgrade.owed = None;
        if finished {
            upgrade.enter(Phase::UpToDate, None);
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
    }
    Next::Follow(reopened)
}

#[cfg(test)]
#[path = "settle_tests.rs"]
mod tests;
