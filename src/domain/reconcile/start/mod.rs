//! Decides whether a waiting upgrade or rollback needs an attempt, and whether that attempt may start.

mod rollback;
mod upgrade;

use self::{rollback::decide_rollback, upgrade::decide_upgrade};
use super::{DecisionContext, NextAction, orphan, target_status::TargetStatus};
use crate::domain::{
    hooks::{AttemptHooks, HookOccasion},
    spec::rollout::AttemptPolicy,
    types::{
        names::AttemptId,
        step::StepProgress,
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{
        Omission, Upgrade, UpgradeEvent,
        attempt::{Attempt, AttemptKind, AttemptReport, AttemptStage, EffectResults, Progress, StartWrite},
        grounds::StartGrounds,
    },
};

pub(super) fn decide_start(
    upgrade: &mut Upgrade,
    context: DecisionContext<'_>,
    new_id: impl FnOnce() -> AttemptId,
) -> NextAction {
    let DecisionContext { preflight, admission, now, .. } = context;
    if !admission.earlier_in_cluster.is_empty()
        && upgrade.waits_for(Reason::WaitingForRollout)
        && admission.gates.iter().all(|gate| gate.reason != Reason::WaitingForRollout)
    {
        upgrade.released_at = Some(now);
    }
    let Some(status) = &preflight.status else {
        let blockers = preflight.blockers.iter().cloned().chain(known_half_way_failure(upgrade)).collect();
        return keep_waiting(upgrade, blockers, context);
    };
    // Admission decided about the stored hop. If the next hop has changed, a start needs a new decision.
    let mut has_new_hop = false;
    if upgrade.rollback().is_none() {
        has_new_hop = upgrade.path.remaining.first() != preflight.remaining_hops.first();
        upgrade.path.remaining.clone_from(&preflight.remaining_hops);
    }
    if orphan::update_state(upgrade, status, context) {
        let waits = vec![Wait::new(Reason::InProgress, "the target has another store's unfinished work")];
        upgrade.transition(UpgradeEvent::Blocked { waits, defer: false }, now);
        return NextAction::None;
    }
    match upgrade.rollback().cloned() {
        Some(rollback) => decide_rollback(upgrade, rollback, status, context, new_id),
        None => decide_upgrade(upgrade, has_new_hop, status, context, new_id),
    }
}

/// A target that was seen broken half-way to the version counts as such until it can be read again.
fn known_half_way_failure(upgrade: &Upgrade) -> Option<Wait> {
    upgrade.current_waits().iter().find(|wait| wait.reason == Reason::ClusterFailing).cloned()
}

fn is_paused(context: DecisionContext<'_>) -> bool {
    context.admission.gates.iter().any(|gate| gate.reason.is_pause())
}

fn hooks_for(occasion: HookOccasion, context: DecisionContext<'_>) -> AttemptHooks {
    AttemptHooks::new(&context.preflight.hooks, occasion, context.rollout.defer_after)
}

/// Keeps an attempt whose hooks have run in vain from running them again at once. An urgent rollback never waits.
fn hook_backoff(upgrade: &Upgrade, occasion: HookOccasion, context: DecisionContext<'_>) -> Option<Wait> {
    let is_held = matches!(occasion, HookOccasion::Upgrade | HookOccasion::PlannedRollback);
    upgrade.hook_withdrawal.as_ref().filter(|_| is_held)?.backoff(context.now)
}

fn start_grounds(context: DecisionContext<'_>) -> StartGrounds {
    let mut grounds = StartGrounds { waivers: context.preflight.waived.clone(), ..context.admission.grounds.clone() };
    grounds.record_schedule(context.timing);
    grounds
}

fn new_attempt(
    id: AttemptId,
    kind: AttemptKind,
    from: &Version,
    to: &Version,
    status: &TargetStatus,
    context: DecisionContext<'_>,
) -> Attempt {
    Attempt {
        id,
        kind,
        from: from.clone(),
        to: to.clone(),
        target_uid: status.uid.clone(),
        policy: AttemptPolicy::clone(&context.rollout.policy),
        job: (&context.preflight.job).into(),
        saved_plan: status.saved_plan.clone().into(),
        repair: false,
        rerun: false,
        started_at: context.now,
        grounds: Some(start_grounds(context).into()),
        stage: AttemptStage::Forward,
        start_write: StartWrite::Unsent,
        prepared: false,
        adopted: false,
        steps: StepProgress::default(),
        progress: Progress::default(),
        checkpoint: None,
        launch: None,
        results: EffectResults::new(),
        hooks: AttemptHooks::default(),
        last_write: None,
        fault: None,
        result: None,
        completed_at: None,
    }
}

/// Puts the attempt in flight on a copy of the upgrade. An adopted attempt has no start write to send.
fn start_attempt(upgrade: &Upgrade, attempt: Attempt, context: DecisionContext<'_>) -> NextAction {
    let mut started = Box::new(upgrade.clone());
    let is_adopted = attempt.adopted && attempt.stage == AttemptStage::Forward;
    started.transition(UpgradeEvent::Started(Box::new(attempt)), context.now);
    if !is_adopted {
        return NextAction::Start(started);
    }
    started.report(AttemptReport::WriteApplied, context.now);
    NextAction::Follow(started)
}

/// Records why the upgrade cannot start, or ends it if `startWithin` has run out.
fn keep_waiting(upgrade: &mut Upgrade, blockers: Vec<Wait>, context: DecisionContext<'_>) -> NextAction {
    let DecisionContext { timing, admission, now, .. } = context;
    if let Some(missed_deadline) = &timing.missed_deadline {
        let waits = [missed_deadline.clone()].into_iter().chain(blockers).collect();
        upgrade.transition(UpgradeEvent::Omitted(Omission::MissedWindow, waits), now);
        return NextAction::None;
    }
    // Show the wait for a slot only if nothing else blocks the upgrade.
    let mut waits = blockers;
    waits.extend(admission.gates.iter().filter(|gate| !gate.reason.is_queued()).chain(&timing.waits).cloned());
    if waits.is_empty() {
        waits.clone_from(&admission.gates);
    }
    upgrade.transition(UpgradeEvent::Blocked { waits, defer: admission.defer }, now);
    NextAction::None
}
