//! What people are told of. A notice is committed with the change that it is about.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    run::{Run, RunPhase, WavePhase, WaveState},
    types::{
        names::{ClusterName, RolloutName, RunNumber, TargetName, WaveName},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{
        Phase, Upgrade,
        attempt::{AttemptKind, AttemptStage, OpeningWrite},
    },
};

/// The gravest comes first.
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notification {
    pub event: Topic,
    pub at: Timestamp,
    pub rollout: RolloutName,
    pub run: RunNumber,
    /// The upgrade's, or else the run's.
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
    /// Every cluster has these, and nobody has to act on them at once.
    pub fn is_routine(&self) -> bool {
        let was_asked_for = self.cluster.is_some() && self.reason == Some(Reason::Recalled);
        was_asked_for || matches!(self.event, Topic::Delayed | Topic::Succeeded | Topic::Started)
    }

    /// Whether this is good news that a later notice has made untrue.
    pub fn is_superseded_by(&self, later: &Self) -> bool {
        let is_bad = matches!(later.event, Topic::Failed | Topic::RolledBack | Topic::Halted | Topic::Degraded);
        (&self.rollout, self.run) == (&later.rollout, later.run)
            && match self.event {
                Topic::Succeeded => {
                    is_bad && (&self.cluster, &self.target, &self.to) == (&later.cluster, &later.target, &later.to)
                }
                Topic::Completed => is_bad || matches!(later.event, Topic::Started | Topic::Completed),
                _ => false,
            }
    }
}

impl Upgrade {
    /// It is its turn or it is moving, and something that needs looking at holds it.
    pub(super) fn is_delayed(&self) -> bool {
        let is_due = self.is_waiting() && self.current_waits().iter().all(|wait| !wait.reason.is_gate());
        let is_blocked = self
            .current_waits()
            .first()
            .is_some_and(|wait| wait.reason.is_deferrable() || wait.reason.is_misconfiguration());
        let has_stalled = self.in_flight().is_some_and(|attempt| !attempt.steps.stalled_drains.is_empty());
        (is_due && is_blocked) || has_stalled || self.phase() == Phase::Deferred || self.waits_for(Reason::PoolPaused)
    }
}

pub fn of_upgrade(before: &Upgrade, after: &Upgrade, at: Timestamp) -> impl Iterator<Item = Notification> {
    let under_way = |upgrade: &Upgrade| {
        let attempt = upgrade
            .in_flight()
            .filter(|it| it.stage == AttemptStage::Forward && it.opening_write == OpeningWrite::Landed);
        attempt.filter(|it| it.kind != AttemptKind::Recall).map(|it| it.id.clone())
    };
    let success =
        |upgrade: &Upgrade| upgrade.last_result.as_ref().filter(|last| last.succeeded).map(|last| last.completed_at);
    let enters = |phases: &[Phase]| before.phase() != after.phase() && phases.contains(&after.phase());
    let goes_back = |upgrade: &Upgrade| upgrade.in_flight().is_some_and(|attempt| attempt.stage == AttemptStage::Back);
    // The way back may be long, or held.
    let turns_back = goes_back(after) && !goes_back(before) && !before.has_failure();
    let topics = [
        (Topic::Started, under_way(after).is_some() && under_way(before) != under_way(after)),
        (Topic::Delayed, after.was_delayed && !before.was_delayed),
        (Topic::Succeeded, success(after).is_some() && success(before) != success(after)),
        (Topic::Failed, turns_back || enters(&[Phase::Failed, Phase::RollbackFailed])),
        (Topic::Degraded, after.incident().is_some() && before.incident().is_none()),
        (Topic::RolledBack, enters(&[Phase::RolledBack])),
    ];
    topics.into_iter().filter(|(_, applies)| *applies).map(move |(event, _)| {
        let wait = after.waits().next().filter(|_| !matches!(event, Topic::Started | Topic::Succeeded));
        Notification {
            event,
            at,
            rollout: after.id.rollout.clone(),
            run: after.run,
            phase: after.phase().to_string(),
            wave: Some(after.wave.clone()),
            cluster: Some(after.id.cluster.clone()),
            target: Some(after.id.target.clone()),
            from: after.from.clone(),
            to: after.hop_version().clone(),
            reason: wait.map(|wait| wait.reason),
            message: wait.map(|wait| wait.message.clone()),
        }
    })
}

/// `before` is the same run as it was, if it is not new.
pub fn of_run(before: Option<&Run>, after: &Run, at: Timestamp) -> Vec<Notification> {
    let notice = |event, wave: Option<&WaveName>, wait: Option<&Wait>| Notification {
        event,
        at,
        rollout: after.rollout.clone(),
        run: after.number,
        phase: after.phase().to_string(),
        wave: wave.cloned(),
        cluster: None,
        target: None,
        from: None,
        to: after.version.clone(),
        reason: wait.map(|wait| wait.reason),
        message: wait.map(|wait| wait.message.clone()),
    };
    let guards = |run: &Run| run.removed_guards.as_ref().map(|guards| guards.message.clone());
    let has_lost_guard = after.removed_guards.is_some() && before.and_then(guards) != guards(after);
    let topic = match after.phase() {
        _ if before.is_some_and(|run| run.phase() == after.phase()) => None,
        RunPhase::Halted => Some(Topic::Halted),
        RunPhase::RolledBack => Some(Topic::RolledBack),
        RunPhase::Completed | RunPhase::Incomplete => Some(Topic::Completed),
        _ => None,
    };
    let is_known = |wave: &WaveState| {
        before.is_some_and(|run| run.waves.iter().any(|old| old.name == wave.name && old.wait == wave.wait))
    };
    let waiting = after
        .waves
        .iter()
        .filter(|wave| wave.phase == WavePhase::WaitingForApproval && after.is_active() && !is_known(wave));
    let approvals = waiting.map(|wave| notice(Topic::ApprovalNeeded, Some(&wave.name), wave.wait.as_ref()));
    let of_guards = has_lost_guard.then(|| notice(Topic::Halted, None, after.pause_since(Timestamp::MIN).as_ref()));
    topic
        .map(|topic| notice(topic, None, after.wait().as_ref()))
        .into_iter()
        .chain(of_guards)
        .chain(approvals)
        .collect()
}
