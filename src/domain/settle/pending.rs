//! An upgrade that waits: whether it needs an attempt at all, and whether that may begin.

use super::{Next, Situation, is_well};
use crate::domain::{
    attempt::{Attempt, Kind, Opening, Progress, Report, Stage},
    ledger::Answer,
    legacy::{self, Legacy},
    names::AttemptId,
    rollout::{Nature, Terms},
    segment::Detail,
    survey::{Position, Survey},
    upgrade::{Phase, Retry, Upgrade},
    version::Version,
    wait::{Reason, Wait},
};

pub(super) fn pending(upgrade: &mut Upgrade, situation: Situation<'_>, new_id: impl FnOnce() -> AttemptId) -> Next {
    let Situation { rules, finding, timing, answer: Answer { gates, .. }, now, .. } = situation;
    let Some(survey) = &finding.survey else {
        hold(upgrade, finding.blockers.clone(), situation);
        return Next::Rest;
    };
    // Admission's answer was about the hop that is stored.
    let is_reaimed = upgrade.recalled.is_none()
        && std::mem::replace(&mut upgrade.ladder.ahead, finding.stops.clone()).first() != finding.stops.first();
    if legacy::take_up(upgrade, survey, situation) {
        upgrade.start_over([Wait::new(Reason::InProgress, "it has found another store's unfinished work")]);
        return Next::Rest;
    }
    // Even where the target has arrived, there is a mark to take away and a result that nobody has counted.
    let is_finishing = upgrade.legacy == Some(Legacy::Finishing);
    let kind = kind(upgrade, survey, rules.terms.nature);
    if kind == Kind::Recall
        && !is_finishing
        && survey.has_arrived()
        && survey.unhealthy.is_none()
        && survey.held.is_none()
    {
        upgrade.finish_recall();
        return Next::Rest;
    }
    if kind != Kind::Recall {
        upgrade.from = Some(survey.from.clone());
        if let Some(wait) = finding.awaited_check.as_ref().filter(|_| survey.has_arrived()) {
            upgrade.start_over([Wait::new(Reason::InProgress, &wait.message)]);
            return Next::Rest;
        }
        if let Some((phase, wait)) =
            verdict(upgrade, survey, kind, situation).filter(|(phase, _)| !is_finishing || *phase != Phase::UpToDate)
        {
            upgrade.rollback_failed &= phase != Phase::UpToDate;
            if phase == Phase::UpToDate {
                upgrade.arrive(phase);
            } else {
                upgrade.enter(phase, wait);
            }
            return Next::Rest;
        }
    }

    let (adopted, since) = match survey.position {
        Position::Moving { since } => (true, since),
        Position::Partway { since } => (false, since),
        Position::Arrived => (is_finishing && kind != Kind::Recall, None),
        Position::Elsewhere => (false, None),
    };
    let adopted = adopted && upgrade.retry.is_none() && gates.iter().all(|gate| gate.reason != Reason::Paused);
    // Going back is how a broken target gets well again, so its health cannot be a condition.
    let repair = kind != Kind::Upgrade || upgrade.retry == Some(Retry::Repair);
    let mut blockers: Vec<_> = finding.blockers.iter().chain(&finding.locked).cloned().collect();
    if !adopted {
        blockers.extend(jump(upgrade, survey).filter(|_| rules.terms.nature.whole_cluster));
        blockers.extend(survey.blockers.iter().cloned());
        blockers.extend(match kind {
            Kind::Upgrade => downgrade(upgrade, survey).filter(|_| !rules.allow_downgrade),
            Kind::Recall => third_version(upgrade, survey),
            Kind::Revert => None,
        });
    }
    if !adopted && !repair {
        // Half-way there, a target is rarely at rest; the attempt judges that, as the one before it would have.
        blockers.extend(survey.unhealthy.iter().filter(|_| !is_finishing).chain(&finding.unhealthy).cloned());
        blockers.extend((upgrade.rollback_failed && !is_well(survey, finding)).then(|| {
            let message =
                "a rollback of this target failed; see `fleetup history`, then `fleetup retry --allow-unhealthy`";
            Wait::new(Reason::RollbackFailed, message)
        }));
    }
    blockers.extend(
        (is_reaimed && !adopted)
            .then(|| Wait::new(Reason::InProgress, format!("its next hop is to {}", upgrade.hop()))),
    );
    blockers.extend(
        (kind != Kind::Recall && upgrade.to != rules.version)
            .then(|| Wait::new(Reason::InProgress, format!("the fleet file now asks for {} here", rules.version))),
    );
    let is_due = timing.obstacle().is_none() && gates.iter().all(|gate| gate.reason.is_queue());
    if blockers.is_empty() && is_due && gates.is_empty() && !adopted && !repair {
        blockers.extend(finding.awaited_check.clone());
    }
    if !blockers.is_empty() || !(adopted || (is_due && gates.is_empty())) {
        hold(upgrade, blockers, situation);
        return Next::Rest;
    }

    // Going back would also take back a control plane that this attempt does not move.
    let is_half_done = rules.terms.nature.whole_cluster && matches!(survey.position, Position::Partway { .. });
    let mut started = Box::new(upgrade.clone());
    started.begin(Attempt {
        id: new_id(),
        kind,
        from: if kind == Kind::Recall { taken(upgrade) } else { &survey.from }.clone(),
        to: upgrade.goal().clone(),
        target_uid: survey.uid.clone(),
        // What someone else began, when fleetup would not have, is not fleetup's to take back.
        terms: Terms { auto_rollback: rules.terms.auto_rollback && is_due && !is_half_done, ..rules.terms.clone() },
        job: finding.job.clone().into(),
        saved: survey.saved.clone().into(),
        repair,
        rerun: false,
        started_at: since
            .filter(|_| upgrade.retry.is_none() && kind != Kind::Recall)
            .map_or(now, |since| since.min(now)),
        stage: Stage::Forward,
        parked: false,
        opening: Opening::Unsent,
        prepared: false,
        adopted,
        detail: Detail::default(),
        progress: Progress::default(),
        launch: None,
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

fn kind(upgrade: &Upgrade, survey: &Survey, nature: Nature) -> Kind {
    let recorded = upgrade.last_move.as_ref().is_some_and(|last| last.from == upgrade.to && last.to == survey.from);
    match upgrade.recalled {
        Some(_) => Kind::Recall,
        None if nature.reversible && (recorded || survey.returns) && !upgrade.to.is_after(&survey.from) => Kind::Revert,
        None => Kind::Upgrade,
    }
}

/// The version that a recall takes back.
fn taken(upgrade: &Upgrade) -> &Version {
    upgrade.last_move.as_ref().map_or(&upgrade.to, |last| &last.to)
}

/// Looks at the whole way, so that no cluster sets out on one that ends short.
fn jump(upgrade: &Upgrade, survey: &Survey) -> Option<Wait> {
    let way: Vec<_> = [&survey.from].into_iter().chain(&upgrade.ladder.ahead).chain([&upgrade.to]).collect();
    let hop = way.windows(2).find(|hop| hop[0].jumps_to(hop[1]))?;
    let message = format!("from {} to {} leaves out a minor version; add a stop on it to `via`", hop[0], hop[1]);
    Some(Wait::new(Reason::Invalid, message))
}

fn third_version(upgrade: &Upgrade, survey: &Survey) -> Option<Wait> {
    let message = format!(
        "{} has been set to {} since, so there is nothing of this run to take back",
        upgrade.id.target, survey.set_to
    );
    (survey.set_to != *taken(upgrade) && survey.set_to != *upgrade.goal()).then(|| Wait::new(Reason::Invalid, message))
}

/// The ways in which an upgrade ends with no attempt.
fn verdict(upgrade: &Upgrade, survey: &Survey, kind: Kind, situation: Situation<'_>) -> Option<(Phase, Option<Wait>)> {
    let Situation { rules, finding, store, .. } = situation;
    let (to, is_stop) = (upgrade.hop(), !upgrade.ladder.ahead.is_empty());
    let has_set_out = upgrade.ladder.origin.is_some() || (survey.has_arrived() && !is_stop);
    let not_from =
        rules.from.as_ref().filter(|from| kind == Kind::Upgrade && !has_set_out && !from.takes_in(&survey.from));
    // What holds nodes back at a stop is meant to stay there.
    let is_tidy = survey.held.as_ref().is_none_or(|held| is_stop && !held.releasable);
    if is_well(survey, finding) && is_tidy && not_from.is_none() {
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
    if let Some(from) = not_from {
        let message = format!("it runs {}, and the rollout is only for those on {from}", survey.from);
        return Some((Phase::Skipped, Some(Wait::new(Reason::NotFrom, message))));
    }
    let is_ahead = survey.from.is_after(to) && survey.versions.iter().all(|version| version.is_after(to));
    let is_broken =
        survey.unhealthy.is_some() && survey.failed.as_ref().is_some_and(|mark| mark.version == survey.from);
    (kind == Kind::Upgrade && is_ahead && !is_broken && !rules.allow_downgrade).then(|| {
        let way = if rules.terms.nature.reversible { "; set allowDowngrade to go back" } else { "" };
        let message = format!("it runs {}, which is later than {to}{way}", survey.from);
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
