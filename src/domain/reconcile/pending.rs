//! An upgrade or a rollback that waits: whether it needs an attempt at all, and whether that may begin.

use super::{DecisionContext, NextAction, decide::is_well};
use crate::domain::{
    health::InstanceState,
    reconcile::target_status::{TargetStatus, VersionPosition},
    spec::rollout::{AttemptPolicy, Capabilities},
    types::{
        names::AttemptId,
        step::StepProgress,
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{
        Omission, RollbackRequest, Upgrade, UpgradeEvent,
        attempt::{Attempt, AttemptKind, AttemptReport, AttemptStage, EffectResults, OpeningWrite, Progress},
        orphan::{self, OrphanState},
    },
};

pub(super) fn pending(
    upgrade: &mut Upgrade,
    situation: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { preflight: finding, now, .. } = situation;
    let Some(survey) = &finding.status else {
        return hold(upgrade, finding.blockers.clone(), situation);
    };
    // Admission's answer was about the hop that is stored.
    let mut is_reaimed = false;
    if upgrade.rollback().is_none() {
        is_reaimed = upgrade.path.remaining.first() != finding.remaining_hops.first();
        upgrade.path.remaining.clone_from(&finding.remaining_hops);
    }
    if orphan::take_up(upgrade, survey, situation) {
        let waits = vec![Wait::new(Reason::InProgress, "it has found another store's unfinished work")];
        upgrade.transition(UpgradeEvent::Blocked { waits, defer: false }, now);
        return NextAction::None;
    }
    match upgrade.rollback().cloned() {
        Some(rollback) => go_back(upgrade, rollback, survey, situation, new_id),
        None => go_forward(upgrade, is_reaimed, survey, situation, new_id),
    }
}

fn go_back(
    upgrade: &mut Upgrade,
    rollback: RollbackRequest,
    survey: &TargetStatus,
    situation: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { preflight: finding, timing, admission: answer, now, .. } = situation;
    // Even where the target has arrived, another store's work leaves a mark to take away and a result to count.
    let is_finishing = upgrade.orphan == Some(OrphanState::Finishing);
    if survey.has_arrived() && survey.unhealthy.is_none() && survey.held.is_none() && !is_finishing {
        upgrade.transition(UpgradeEvent::FoundOnVersion, now);
        return NextAction::None;
    }
    if !rollback.is_urgent && is_in_trouble(survey, situation) {
        upgrade.transition(
            UpgradeEvent::RollbackRequested(Box::new(RollbackRequest { is_urgent: true, ..rollback })),
            now,
        );
        return NextAction::None;
    }

    let is_adopted = survey.is_moving() && !is_paused(situation);
    let mut blockers: Vec<_> = finding.blockers.iter().chain(&finding.locked).cloned().collect();
    if !is_adopted {
        blockers.extend(survey.blockers.iter().cloned());
        blockers.extend(third_version(upgrade, &rollback, survey));
    }
    let is_allowed = timing.blocker().is_none() && answer.gates.is_empty();
    if !blockers.is_empty() || !(is_adopted || is_allowed) {
        return hold(upgrade, blockers, situation);
    }

    // The failed attempt has the undo, and its result is counted already.
    let failed =
        upgrade.attempt().filter(|attempt| attempt.kind == AttemptKind::Upgrade && attempt.target_uid == survey.uid);
    if let Some(failed) = failed.filter(|_| rollback.is_automatic() && !is_adopted) {
        let mut attempt = failed.clone();
        attempt.begin_rollback();
        return start(upgrade, attempt, situation);
    }
    // Going back is how a broken target gets well again, so its health cannot be a condition.
    let mut attempt = new_attempt(new_id(), AttemptKind::Recall, &rollback.from, &rollback.to, survey, situation);
    if !is_adopted && let Some(undo) = &survey.rollback_plan {
        attempt.saved_plan = undo.clone().into();
    }
    start(upgrade, Attempt { repair: true, adopted: is_adopted, ..attempt }, situation)
}

/// A check fails, or the driver finds the target broken. Pods that are only starting are no trouble.
fn is_in_trouble(survey: &TargetStatus, situation: DecisionContext<'_>) -> bool {
    let is_broken = match &survey.instances {
        Some(parts) => parts.iter().any(|part| matches!(part.state, InstanceState::Failing(_))),
        None => survey.unhealthy.as_ref().is_some_and(|wait| !wait.reason.is_unknown()),
    };
    is_broken || situation.preflight.unhealthy.iter().any(|wait| !wait.reason.is_unknown())
}

fn is_paused(situation: DecisionContext<'_>) -> bool {
    situation.admission.gates.iter().any(|gate| gate.reason.is_pause())
}

fn go_forward(
    upgrade: &mut Upgrade,
    is_reaimed: bool,
    survey: &TargetStatus,
    situation: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { rollout: rules, preflight: finding, timing, admission: answer, now, .. } = situation;
    let kind = kind(upgrade, survey, rules.policy.nature);
    let retry = upgrade.retry();
    let is_finishing = upgrade.orphan == Some(OrphanState::Finishing);
    upgrade.from = Some(survey.from.clone());
    if let Some(event) = ending(upgrade, survey, kind, situation) {
        upgrade.transition(event, now);
        return NextAction::None;
    }

    let is_in_place = is_well(survey, finding) && is_tidy(upgrade, survey);
    if is_in_place && retry.is_none() && !is_finishing {
        upgrade.transition(UpgradeEvent::FoundOnVersion, now);
        return NextAction::None;
    }
    // A target that needs no attempt must not be queued for a slot while its check runs.
    if let Some(wait) = finding.awaited_check.as_ref().filter(|_| survey.has_arrived() && finding.unhealthy.is_empty())
    {
        return hold(upgrade, vec![Wait::new(Reason::InProgress, &wait.message)], situation);
    }
    // After a retry, being on the version is no success until it has held for `stableFor` again.
    let only_verifies = is_in_place && retry.is_some_and(|retry| !retry.rerun);
    let (moves_by_itself, since) = match survey.position {
        VersionPosition::Moving { since } => (true, since),
        VersionPosition::Partway { since } => (false, since),
        VersionPosition::Arrived => (is_finishing, None),
        VersionPosition::OtherVersion => (false, None),
    };
    let adopted = (only_verifies || (moves_by_itself && retry.is_none())) && !is_paused(situation);
    let is_fix = kind == AttemptKind::Upgrade && is_lower_fix(upgrade, survey, rules.policy.nature);
    let repair = kind == AttemptKind::Revert || is_fix || retry.is_some_and(|retry| retry.repair);

    let mut blockers: Vec<_> = finding.blockers.iter().chain(&finding.locked).cloned().collect();
    if !adopted {
        if rules.policy.nature.whole_cluster {
            blockers.extend(skipped_minor(upgrade, survey));
        }
        blockers.extend(survey.blockers.iter().cloned());
        if kind == AttemptKind::Upgrade && !rules.allow_downgrade && !is_fix {
            blockers.extend(downgrade(upgrade, survey));
        }
        if !repair {
            blockers.extend(ailments(upgrade, survey, situation));
        }
        if is_reaimed {
            blockers.push(Wait::new(Reason::InProgress, format!("its next hop is to {}", upgrade.hop_version())));
        }
    }
    if upgrade.to != rules.version {
        blockers.push(Wait::new(Reason::InProgress, format!("the fleet file now asks for {} here", rules.version)));
    }
    let is_due = timing.blocker().is_none() && answer.gates.iter().all(|gate| gate.reason.is_queued());
    let has_turn = is_due && answer.gates.is_empty();
    if blockers.is_empty() && has_turn && !adopted && !repair {
        blockers.extend(finding.awaited_check.clone());
    }
    if !blockers.is_empty() || !(adopted || has_turn) {
        return hold(upgrade, blockers, situation);
    }

    let mut attempt = new_attempt(new_id(), kind, &survey.from, upgrade.hop_version(), survey, situation);
    attempt.repair = repair;
    attempt.adopted = adopted;
    attempt.rerun = retry.is_some_and(|retry| retry.rerun);
    if let Some(since) = since.filter(|_| retry.is_none()) {
        attempt.started_at = since.min(now);
    }
    // Where the target is on the version already, only the record of the move knows the way back.
    if let Some(last) = upgrade.last_change.as_ref().filter(|last| retry.is_some() && last.to == attempt.to)
        && survey.has_arrived()
    {
        attempt.kind = AttemptKind::Upgrade;
        attempt.from = last.from.clone();
        if only_verifies {
            attempt.saved_plan = last.saved_plan.clone();
        }
    }
    // What someone else began, when fleetup would not have, is not fleetup's to take back. Nor is a control plane that
    // this attempt does not move, or the version that broke a target.
    let is_half_done = rules.policy.nature.whole_cluster && matches!(survey.position, VersionPosition::Partway { .. });
    attempt.policy.auto_rollback &= (is_due || only_verifies) && !is_half_done && !is_fix && attempt.from != attempt.to;
    start(upgrade, attempt, situation)
}

fn new_attempt(
    id: AttemptId,
    kind: AttemptKind,
    from: &Version,
    to: &Version,
    survey: &TargetStatus,
    situation: DecisionContext<'_>,
) -> Attempt {
    Attempt {
        id,
        kind,
        from: from.clone(),
        to: to.clone(),
        target_uid: survey.uid.clone(),
        policy: AttemptPolicy::clone(&situation.rollout.policy),
        job: situation.preflight.job.clone().into(),
        saved_plan: survey.saved_plan.clone().into(),
        repair: false,
        rerun: false,
        started_at: situation.now,
        stage: AttemptStage::Forward,
        opening_write: OpeningWrite::Unsent,
        prepared: false,
        adopted: false,
        steps: StepProgress::default(),
        progress: Progress::default(),
        checkpoint: None,
        launch: None,
        results: EffectResults::new(),
        last_write: None,
        fault: None,
        result: None,
        completed_at: None,
    }
}

fn start(upgrade: &Upgrade, attempt: Attempt, situation: DecisionContext<'_>) -> NextAction {
    let mut started = Box::new(upgrade.clone());
    let is_adopted = attempt.adopted && attempt.stage == AttemptStage::Forward;
    started.transition(UpgradeEvent::Started(Box::new(attempt)), situation.now);
    if !is_adopted {
        return NextAction::Start(started);
    }
    started.report(AttemptReport::WriteLanded, situation.now);
    NextAction::Follow(started)
}

fn kind(upgrade: &Upgrade, survey: &TargetStatus, nature: Capabilities) -> AttemptKind {
    let recorded = upgrade.last_change.as_ref().is_some_and(|last| last.from == upgrade.to && last.to == survey.from);
    let goes_back = (recorded || survey.is_previous_version) && !upgrade.to.is_after(&survey.from);
    if nature.reversible && goes_back { AttemptKind::Revert } else { AttemptKind::Upgrade }
}

/// What holds nodes back at a stop is meant to stay there.
fn is_tidy(upgrade: &Upgrade, survey: &TargetStatus) -> bool {
    survey.held.as_ref().is_none_or(|held| !upgrade.path.remaining.is_empty() && !held.releasable)
}

/// The target is set to a later version that has failed there, or whose attempt was cut short.
fn is_lower_fix(upgrade: &Upgrade, survey: &TargetStatus, nature: Capabilities) -> bool {
    // Or someone has set it to the fix, and only pods of the failed version are later.
    if let Some(mark) =
        survey.failure_annotation.as_ref().filter(|_| nature.reversible && survey.set_to == *upgrade.hop_version())
    {
        let mut later = survey.versions.iter().filter(|version| version.is_after(upgrade.hop_version())).peekable();
        return later.peek().is_some()
            && later.all(|version| *version == mark.version)
            && !mark.from.is_after(upgrade.hop_version());
    }
    let is_marked = survey.failure_annotation.as_ref().is_some_and(|mark| mark.version == survey.set_to);
    let has_failed = upgrade.last_result.as_ref().is_some_and(|last| !last.succeeded && last.to == survey.set_to);
    let is_our_move = upgrade.last_change.as_ref().is_some_and(|last| last.to == survey.set_to);
    // The fix must not be below the version that the target came from.
    let came_from = survey.failure_annotation.as_ref().filter(|_| is_marked).map(|mark| &mark.from);
    let came_from = came_from.or(upgrade.last_change.as_ref().map(|last| &last.from));
    nature.reversible
        && survey.set_to.is_after(upgrade.hop_version())
        && (is_marked || (has_failed && is_our_move))
        && came_from.is_some_and(|from| !from.is_after(upgrade.hop_version()))
}

/// What is wrong with the target or its checks, and holds a start that is no repair.
fn ailments(upgrade: &Upgrade, survey: &TargetStatus, situation: DecisionContext<'_>) -> Vec<Wait> {
    let mut waits = Vec::new();
    // Half-way there, a target is rarely at rest; the attempt judges that, as the one before it would have.
    if upgrade.orphan != Some(OrphanState::Finishing) {
        waits.extend(survey.unhealthy.as_ref().map(|wait| with_way_out(wait, survey, situation)));
    }
    waits.extend(situation.preflight.unhealthy.iter().cloned());
    if upgrade.rollback_failed && !is_well(survey, situation.preflight) {
        let message = "a rollback of this target failed; see `fleetup history`, then `fleetup retry --allow-unhealthy`";
        waits.push(Wait::new(Reason::RollbackFailed, message));
    }
    waits
}

/// A target that a version has broken does not get well by itself.
fn with_way_out(wait: &Wait, survey: &TargetStatus, situation: DecisionContext<'_>) -> Wait {
    let can_go_back = situation.rollout.policy.nature.reversible;
    let Some(mark) = survey.failure_annotation.as_ref().filter(|mark| can_go_back && mark.version == survey.set_to)
    else {
        return wait.clone();
    };
    let (cause, failed, from) = (&wait.message, &mark.version, &mark.from);
    Wait::new(
        wait.reason,
        format!("{cause}; {failed} failed here, so go back to {from} first, or use `fleetup retry --allow-unhealthy`"),
    )
}

/// Looks at the whole way, so that no cluster sets out on one that ends short.
fn skipped_minor(upgrade: &Upgrade, survey: &TargetStatus) -> Option<Wait> {
    let way: Vec<_> = [&survey.from].into_iter().chain(&upgrade.path.remaining).chain([&upgrade.to]).collect();
    let hop = way.windows(2).find(|hop| hop[0].skips_minor_to(hop[1]))?;
    let message = format!("from {} to {} leaves out a minor version; add a stop on it to `via`", hop[0], hop[1]);
    Some(Wait::new(Reason::Invalid, message))
}

fn third_version(upgrade: &Upgrade, rollback: &RollbackRequest, survey: &TargetStatus) -> Option<Wait> {
    let (target, set_to) = (&upgrade.id.target, &survey.set_to);
    let message = format!("{target} has been set to {set_to} since, so there is nothing of this run to take back");
    (*set_to != rollback.from && *set_to != rollback.to).then(|| Wait::new(Reason::Invalid, message))
}

/// The ways in which an upgrade ends with neither an attempt nor a success.
fn ending(
    upgrade: &Upgrade,
    survey: &TargetStatus,
    kind: AttemptKind,
    situation: DecisionContext<'_>,
) -> Option<UpgradeEvent> {
    let DecisionContext { rollout: rules, store, .. } = situation;
    let to = upgrade.hop_version();
    let failed_before = survey.failure_annotation.as_ref().is_some_and(|mark| {
        // The run itself remembers the versions that have halted this rollout.
        let is_known = mark.store == *store && mark.rollout == upgrade.id.rollout && mark.run < upgrade.run;
        mark.version == *to && !is_known && upgrade.retry().is_none()
    });
    if failed_before {
        let message = format!(
            "{to} has failed on {} before, as its annotation fleetup.io/failed records; it is not tried again until `fleetup retry`",
            upgrade.id.target
        );
        return Some(UpgradeEvent::FoundFailedBefore(Wait::new(Reason::FailedBefore, message)));
    }
    if kind != AttemptKind::Upgrade {
        return None;
    }
    let has_set_out = upgrade.path.origin.is_some() || (survey.has_arrived() && upgrade.path.remaining.is_empty());
    if let Some(from) = rules.from.as_ref().filter(|from| !has_set_out && !from.is_prefix_of(&survey.from)) {
        let message = format!("it runs {}, and the rollout is only for those on {from}", survey.from);
        return Some(UpgradeEvent::Omitted(Omission::NotFrom, vec![Wait::new(Reason::NotFrom, message)]));
    }
    let is_ahead = survey.from.is_after(to) && survey.versions.iter().all(|version| version.is_after(to));
    let is_broken = survey.unhealthy.is_some()
        && survey.failure_annotation.as_ref().is_some_and(|mark| mark.version == survey.from);
    if is_ahead && !is_broken && !rules.allow_downgrade && !is_lower_fix(upgrade, survey, rules.policy.nature) {
        let way = if rules.policy.nature.reversible { "; set allowDowngrade to go back" } else { "" };
        let message = format!("it runs {}, which is later than {to}{way}", survey.from);
        return Some(UpgradeEvent::Omitted(Omission::AheadOfTarget, vec![Wait::new(Reason::AheadOfTarget, message)]));
    }
    None
}

/// Only a part of the target is ahead, so it can be neither skipped nor moved.
fn downgrade(upgrade: &Upgrade, survey: &TargetStatus) -> Option<Wait> {
    let Upgrade { id, to, .. } = upgrade;
    let later = survey.versions.iter().chain([&survey.from]).find(|version| version.is_after(to))?;
    let message =
        format!("{} runs or is set to {later}, which is later than {to}; set allowDowngrade to go back", id.target);
    Some(Wait::new(Reason::Invalid, message))
}

fn hold(upgrade: &mut Upgrade, blockers: Vec<Wait>, situation: DecisionContext<'_>) -> NextAction {
    let DecisionContext { timing, admission: answer, now, .. } = situation;
    if let Some(breach) = &timing.missed_deadline {
        let waits = [breach.clone()].into_iter().chain(blockers).collect();
        upgrade.transition(UpgradeEvent::Omitted(Omission::MissedWindow, waits), now);
        return NextAction::None;
    }
    // A queue is no news while something else is in the way.
    let mut waits = blockers;
    waits.extend(answer.gates.iter().filter(|gate| !gate.reason.is_queued()).chain(&timing.waits).cloned());
    if waits.is_empty() {
        waits.clone_from(&answer.gates);
    }
    upgrade.transition(UpgradeEvent::Blocked { waits, defer: answer.defer }, now);
    NextAction::None
}
