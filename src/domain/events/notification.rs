//! Which changes people are notified of. A notification is committed together with the change that it reports.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    run::{Run, RunPhase, WavePhase},
    types::{
        names::{AttemptId, ClusterName, RolloutName, RunNumber, TargetName, WaveName},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{
        Phase, Upgrade,
        attempt::{AttemptKind, AttemptStage, StartWrite},
    },
};

/// The subjects that a receiver can subscribe to, from the most severe to the least.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum Topic {
    Halted,
    Failed,
    RolledBack,
    Degraded,
    ApprovalNeeded,
    Completed,
    Delayed,
    Succeeded,
    Started,
}

/// A message for the receivers about one upgrade or, if `cluster` is `None`, about a whole run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    pub event: Topic,
    pub at: Timestamp,
    pub rollout: RolloutName,
    pub run: RunNumber,
    /// The phase of the upgrade, or of the run if the notification is about a run.
    pub phase: String,
    pub wave: Option<WaveName>,
    pub cluster: Option<ClusterName>,
    pub target: Option<TargetName>,
    pub from: Option<Version>,
    pub to: Version,
    pub reason: Option<Reason>,
    pub message: Option<String>,
}

impl Notification {
    /// Whether this is a notification that every cluster has, and that nobody has to act on at once.
    pub fn is_routine(&self) -> bool {
        let is_manual_rollback = self.cluster.is_some() && self.reason == Some(Reason::Recalled);
        is_manual_rollback || matches!(self.event, Topic::Delayed | Topic::Succeeded | Topic::Started)
    }

    /// Whether this notification reports a success that the `later` notification has made untrue.
    pub fn is_superseded_by(&self, later: &Self) -> bool {
        if self.rollout != later.rollout || self.run != later.run {
            return false;
        }
        let is_failure = matches!(later.event, Topic::Failed | Topic::RolledBack | Topic::Halted | Topic::Degraded);
        match self.event {
            Topic::Succeeded => {
                is_failure && self.cluster == later.cluster && self.target == later.target && self.to == later.to
            }
            Topic::Completed => is_failure || matches!(later.event, Topic::Started | Topic::Completed),
            _ => false,
        }
    }

    fn about_upgrade(topic: Topic, upgrade: &Upgrade, at: Timestamp) -> Self {
        let wait = if matches!(topic, Topic::Started | Topic::Succeeded) { None } else { upgrade.waits().next() };
        Self {
            event: topic,
            at,
            rollout: upgrade.id.rollout.clone(),
            run: upgrade.run,
            phase: upgrade.phase().to_string(),
            wave: Some(upgrade.wave.clone()),
            cluster: Some(upgrade.id.cluster.clone()),
            target: Some(upgrade.id.target.clone()),
            from: upgrade.from.clone(),
            to: upgrade.hop_version().clone(),
            reason: wait.map(|wait| wait.reason),
            message: wait.map(|wait| wait.message.clone()),
        }
    }

    fn about_run(topic: Topic, run: &Run, wait: Option<&Wait>, at: Timestamp) -> Self {
        Self {
            event: topic,
            at,
            rollout: run.rollout.clone(),
            run: run.number,
            phase: run.phase().to_string(),
            wave: None,
            cluster: None,
            target: None,
            from: None,
            to: run.version.clone(),
            reason: wait.map(|wait| wait.reason),
            message: wait.map(|wait| wait.message.clone()),
        }
    }
}

/// Whether a problem that needs attention holds an upgrade that is moving, or whose turn has come.
pub(super) fn is_delayed(upgrade: &Upgrade) -> bool {
    let waits = upgrade.current_waits();
    let has_turn = upgrade.is_waiting() && waits.iter().all(|wait| !wait.reason.is_gate());
    let is_blocked = waits.first().is_some_and(|wait| wait.reason.is_deferrable() || wait.reason.is_misconfiguration());
    let has_stalled_drain = upgrade.in_flight().is_some_and(|attempt| !attempt.steps.stalled_drains.is_empty());
    // A missing image holds the whole run, so it does not matter whose turn it is.
    let lacks_image = upgrade.awaits_image() && upgrade.waits_for(Reason::Invalid);
    (has_turn && is_blocked)
        || lacks_image
        || has_stalled_drain
        || upgrade.phase() == Phase::Deferred
        || upgrade.waits_for(Reason::PoolPaused)
        || upgrade.waits_for(Reason::HookBackOff)
}

/// The attempt that is moving the target forward, once its first write has landed.
fn started_attempt(upgrade: &Upgrade) -> Option<&AttemptId> {
    let attempt = upgrade.in_flight()?;
    let has_started = attempt.stage == AttemptStage::Forward && attempt.start_write == StartWrite::Applied;
    (has_started && attempt.kind != AttemptKind::ManualRollback).then_some(&attempt.id)
}

/// The notifications for the change of an upgrade from `before` to `after`.
pub fn of_upgrade(before: &Upgrade, after: &Upgrade, at: Timestamp) -> impl Iterator<Item = Notification> {
    let succeeded_at =
        |upgrade: &Upgrade| upgrade.last_result.as_ref().filter(|last| last.succeeded).map(|last| last.completed_at);
    let has_entered = |phases: &[Phase]| before.phase() != after.phase() && phases.contains(&after.phase());
    let is_rolling_back =
        |upgrade: &Upgrade| upgrade.in_flight().is_some_and(|attempt| attempt.stage == AttemptStage::RollingBack);
    // A rollback may take long or be held, so the failure is reported when the rollback begins.
    let begins_rollback = is_rolling_back(after) && !is_rolling_back(before) && !before.has_failure();
    let topics = [
        (Topic::Started, started_attempt(after).is_some() && started_attempt(before) != started_attempt(after)),
        (Topic::Delayed, after.was_delayed && !before.was_delayed),
        (Topic::Succeeded, succeeded_at(after).is_some() && succeeded_at(before) != succeeded_at(after)),
        (Topic::Failed, begins_rollback || has_entered(&[Phase::Failed, Phase::RollbackFailed])),
        (Topic::Degraded, after.incident().is_some() && before.incident().is_none()),
        (Topic::RolledBack, has_entered(&[Phase::RolledBack])),
    ];
    topics
        .into_iter()
        .filter(|(_, applies)| *applies)
        .map(move |(topic, _)| Notification::about_upgrade(topic, after, at))
}

/// The notifications for the change of a run. `before` is the same run before the change, or `None` for a new run.
pub fn of_run(before: Option<&Run>, after: &Run, at: Timestamp) -> Vec<Notification> {
    let mut notifications = Vec::new();
    if before.is_none_or(|run| run.phase() != after.phase())
        && let Some(topic) = topic_of_phase(after.phase())
    {
        notifications.push(Notification::about_run(topic, after, after.wait().as_ref(), at));
    }
    if let Some(blocked) = &after.blocked
        && before.is_some_and(|run| run.blocked.is_none() && run.phase() == after.phase())
    {
        notifications.push(Notification::about_run(Topic::Halted, after, Some(blocked), at));
    }
    if let Some(guards) = &after.removed_guards
        && before.and_then(|run| run.removed_guards.as_ref()).is_none_or(|old| old.message != guards.message)
    {
        notifications.push(Notification::about_run(Topic::Halted, after, after.current_pause().as_ref(), at));
    }
    for wave in &after.waves {
        let is_reported =
            || before.is_some_and(|run| run.waves.iter().any(|old| old.name == wave.name && old.wait == wave.wait));
        if wave.phase == WavePhase::WaitingForApproval && after.is_active() && !is_reported() {
            let notification = Notification::about_run(Topic::ApprovalNeeded, after, wave.wait.as_ref(), at);
            notifications.push(Notification { wave: Some(wave.name.clone()), ..notification });
        }
    }
    notifications
}

fn topic_of_phase(phase: RunPhase) -> Option<Topic> {
    match phase {
        RunPhase::Halted => Some(Topic::Halted),
        RunPhase::RolledBack => Some(Topic::RolledBack),
        RunPhase::Completed | RunPhase::Incomplete => Some(Topic::Completed),
        RunPhase::Progressing | RunPhase::Paused | RunPhase::RollingBack | RunPhase::Aborted | RunPhase::Superseded => {
            None
        }
    }
}
