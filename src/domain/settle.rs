//! What a look at a target means for an upgrade that has no attempt in flight.

use std::mem::replace;

use jiff::Timestamp;
use serde_json::Value;

use super::{
    attempt::{Attempt, Kind, Opening, Outcome, Progress, Report, Stage},
    names::{AttemptId, StoreId},
    rollout::{Rules, Terms},
    schedule::Timing,
    survey::{Position, Survey},
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

/// All that the Validator found out about one target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Finding {
    /// `None` if the target could not be read; `blockers` then says why.
    pub survey: Option<Survey>,
    /// Reachability, permissions and settings.
    pub blockers: Vec<Wait>,
    /// Checks that do not pass.
    pub unhealthy: Vec<Wait>,
    /// Another attempt holds the target's Lease.
    pub locked: Option<Wait>,
    /// See [`Attempt::job`].
    pub job: Value,
    /// Changes when the driver's settings or the connection do.
    pub fingerprint: String,
}

impl Finding {
    /// Takes the review of permissions, which names all that is missing, in place of the first read that was refused.
    pub fn deny(&mut self, review: Option<Wait>) {
        if let Some(wait) = review {
            self.blockers.retain(|blocker| blocker.reason != wait.reason);
            self.blockers.insert(0, wait);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub rules: &'a Rules,
    pub finding: &'a Finding,
    pub timing: &'a Timing,
    /// What Admission, or another attempt in this cluster, holds a start back for.
    pub gates: &'a [Wait],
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
    let Situation { finding, timing, .. } = situation;
    let same_settings =
        survey.is_none() || replace(&mut upgrade.fingerprint, finding.fingerprint.clone()) == finding.fingerprint;
    let is_gone = finding.blockers.iter().any(|wait| wait.reason == Reason::Invalid);
    match (upgrade.phase, survey) {
        (Phase::New | Phase::Pending, _) => return pending(upgrade, situation, new_id),
        (Phase::Skipped, Some(_)) if upgrade.is_ahead() => return pending(upgrade, situation, new_id),
        (Phase::Failed, _) if upgrade.reason() == Some(Reason::WindowBreached) && timing.breach.is_none() => {
            upgrade.start_over([Wait::new(Reason::InProgress, "it is no longer too late to start")]);
        }
        (Phase::Upgraded | Phase::UpToDate, None) if is_gone => upgrade.start_over(finding.blockers.clone()),
        (Phase::Upgraded | Phase::UpToDate, Some(survey)) if !same_settings && !survey.has_arrived() => {
            upgrade.start_over([Wait::new(Reason::InProgress, "its settings have changed")]);
        }
        (Phase::Upgraded | Phase::UpToDate, Some(survey)) => notice_revert(upgrade, survey),
        (Phase::Failed | Phase::RolledBack | Phase::RollbackFailed, Some(survey)) => {
            return revisit(upgrade, survey, finding);
        }
        _ => {}
    }
    Next::Rest
}

fn pending(upgrade: &mut Upgrade, situation: Situation<'_>, new_id: impl FnOnce() -> AttemptId) -> Next {
    let Situation { rules, finding, timing, gates, now, .. } = situation;
    let Some(survey) = &finding.survey else {
        hold(upgrade, finding.blockers.clone(), situation);
        return Next::Rest;
    };
    upgrade.from = Some(survey.from.clone());
    let kind = kind(upgrade, survey);
    if let Some((phase, wait)) = verdict(upgrade, survey, kind, situation) {
        upgrade.rollback_failed &= phase != Phase::UpToDate;
        upgrade.enter(phase, wait);
        return Next::Rest;
    }

    let (adopted, since) = match survey.position {
        Position::Moving { since } => (true, since),
        Position::Partway { since } => (false, since),
        Position::Elsewhere | Position::Arrived => (false, None),
    };
    let paused = gates.iter().any(|gate| gate.reason == Reason::Paused);
    let adopted = adopted && !paused;
    let mut blockers: Vec<_> = finding.blockers.iter().chain(&finding.locked).cloned().collect();
    if !adopted {
        blockers.extend(survey.blockers.iter().cloned());
    }
    // A revert is how a broken target gets well again, so its health cannot be a condition.
    if !adopted && kind == Kind::Upgrade {
        blockers.extend(downgrade(upgrade, survey).filter(|_| !rules.allow_downgrade));
        blockers.extend(survey.unhealthy.iter().chain(&finding.unhealthy).cloned());
        blockers.extend((upgrade.rollback_failed && !is_well(survey, finding)).then(|| {
            Wait::new(
                Reason::RollbackFailed,
                "a rollback of this target failed; see `fleetup history`, and go back to the version before it",
            )
        }));
    }
    let is_due = timing.waits.is_empty() && timing.breach.is_none() && gates.iter().all(|gate| gate.reason.is_queue());
    if !blockers.is_empty() || !(adopted || (is_due && gates.is_empty())) {
        hold(upgrade, blockers, situation);
        return Next::Rest;
    }

    let mut started = Box::new(upgrade.clone());
    started.begin(Attempt {
        id: new_id(),
        kind,
        from: survey.from.clone(),
        to: upgrade.to.clone(),
        target_uid: survey.uid.clone(),
        // What someone else began, when fleetup would not have, is not fleetup's to take back.
        terms: Terms { auto_rollback: rules.terms.auto_rollback && is_due, ..rules.terms.clone() },
        job: finding.job.clone(),
        saved: survey.saved.clone(),
        repair: kind == Kind::Revert,
        started_at: since.map_or(now, |since| since.min(now)),
        stage: Stage::Forward,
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
    if (recorded || survey.returns) && !upgrade.to.is_after(&survey.from) { Kind::Revert } else { Kind::Upgrade }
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
        mark.version == *to && !asked_again
    });
    if failed_before && !is_well(survey, finding) {
        let message = format!(
            "{to} has failed on {} before, as its annotation fleetup.io/failed records; it is not tried again by itself",
            upgrade.id.target
        );
        return Some((Phase::Failed, Some(Wait::new(Reason::FailedBefore, message))));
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
    waits.extend(situation.gates.iter().filter(|gate| !gate.reason.is_queue()).chain(&situation.timing.waits).cloned());
    if waits.is_empty() {
        waits.extend(situation.gates.iter().cloned());
    }
    upgrade.enter(Phase::Pending, waits);
}

/// A success that someone has taken back is no longer one. Moving on to a later version takes nothing back.
fn notice_revert(upgrade: &mut Upgrade, survey: &Survey) {
    let upgraded_from = upgrade.attempt.as_ref().map(|attempt| &attempt.from);
    let moved_on = survey.set_to.is_after(&upgrade.to) && upgraded_from != Some(&survey.set_to);
    if survey.position == Position::Elsewhere && !moved_on {
        let who = survey.set_by.as_deref().unwrap_or("someone else");
        let message = format!("{who} set {} to {}; change the version at its source", upgrade.id.target, survey.set_to);
        upgrade.enter(Phase::Failed, [Wait::new(Reason::Reverted, message)]);
    }
}

/// After a failure: the target may have finished by itself, or a held change may be free to go.
fn revisit(upgrade: &mut Upgrade, survey: &Survey, finding: &Finding) -> Next {
    let finished = upgrade.phase == Phase::Failed && is_well(survey, finding);
    let mut reopened = Box::new(upgrade.clone());
    let Some(attempt) = reopened.attempt.as_mut().filter(|attempt| attempt.target_uid == survey.uid) else {
        if finished {
            upgrade.enter(Phase::UpToDate, None);
        }
        return Next::Rest;
    };
    let releasable = survey.held.as_ref().is_some_and(|held| held.releasable) && finding.locked.is_none();
    attempt.stage = match attempt.result {
        _ if finished => Stage::Recheck,
        Some(outcome) if releasable && outcome != Outcome::Succeeded => Stage::Tidying(outcome),
        _ => return Next::Rest,
    };
    attempt.opening = Opening::Landed;
    attempt.fault = upgrade.waits.first().cloned();
    Next::Follow(reopened)
}

#[cfg(test)]
#[path = "settle_tests.rs"]
mod tests;
