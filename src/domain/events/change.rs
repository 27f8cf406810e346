//! What goes into the store. A transition is a list of changes, committed as one.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    notification::{self, Notification},
    state::ClusterState,
};
use crate::domain::{
    health::{Condition, ConditionStatus},
    run::{Run, WavePhase},
    spec::{config_revision::ConfigRevisionHistory, edit::GuardBaselines, rollout::DEFAULT_WAVE_NAME},
    steering::Note,
    types::{
        names::{AttemptId, ClusterName, RolloutName, RunNumber, TargetName, UpgradeId},
        step::Step,
        version::{Stream, Version},
        wait::{Reason, Wait},
    },
    upgrade::{
        Upgrade,
        attempt::{Attempt, AttemptOutcome},
        orphan::StoreTrust,
    },
};

#[derive(Clone, Debug, PartialEq)]
pub enum Change {
    Run(Box<Run>),
    PauseAll(Option<Note>),
    Trust(StoreTrust),
    ConfigRevisions(ConfigRevisionHistory),
    Baselines(Arc<GuardBaselines>),
    Cluster(Arc<ClusterState>),
    Upgrade(Arc<Upgrade>),
    /// Drops the record of a target that is gone.
    ForgetUpgrade(UpgradeId),
    /// Drops the record of a cluster that is gone, and those of its targets.
    ForgetCluster(ClusterName),
    /// Takes back an attempt whose write never landed.
    WithdrawAttempt(AttemptId),
    Version(VersionSeen),
    Count(ResultCount),
    Event(Event),
    /// For the outbox.
    Notification(Notification),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VersionSeen {
    pub at: Timestamp,
    #[serde(flatten)]
    pub id: UpgradeId,
    pub version: Version,
}

/// Results of one kind whose durations fall into one bucket.
#[derive(Clone, Debug, PartialEq)]
pub struct ResultCount {
    pub kind: ResultKind,
    /// The bucket's upper bound in seconds, or `u32::MAX`.
    pub bucket: u32,
    pub count: u64,
    pub total: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResultKind {
    pub rollout: RolloutName,
    pub driver: String,
    pub stream: Stream,
    pub result: AttemptOutcome,
    /// Set if this is about a part of attempts: it has succeeded by ending, or failed by running out of time.
    pub step: Option<Step>,
}

/// Upper bounds in seconds, from one quick pod to a day of draining nodes.
pub const DURATION_BUCKETS: [u32; 14] = [5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 28800, 86400];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub at: Timestamp,
    pub rollout: Option<RolloutName>,
    pub run: Option<RunNumber>,
    pub cluster: Option<ClusterName>,
    pub target: Option<TargetName>,
    /// The phase entered, a steering command, `Edit`, `Discovery`, `Identity`, `Incident`, `IncidentEnded`, `Write`, `Output`, `State`, `Warning`, `Wave`, `Exempt`, `Reachable`, `Unreachable` or `Health`.
    pub kind: String,
    pub reason: String,
    pub message: String,
    /// Who gave the command.
    pub by: Option<String>,
}

impl Event {
    pub fn new(at: Timestamp, kind: impl ToString, wait: Option<&Wait>) -> Self {
        Self {
            at,
            rollout: None,
            run: None,
            cluster: None,
            target: None,
            by: None,
            kind: kind.to_string(),
            reason: wait.map(|wait| wait.reason.to_string()).unwrap_or_default(),
            message: wait.map(|wait| wait.message.clone()).unwrap_or_default(),
        }
    }

    pub fn is_problem(&self) -> bool {
        let kinds = [
            "Failed",
            "RollingBack",
            "RolledBack",
            "RollbackFailed",
            "Halted",
            "Incomplete",
            "Unreachable",
            "Warning",
            "Incident",
        ];
        kinds.contains(&self.kind.as_str())
            || ["Degraded", "GuardRemoved", "IdentityChanged"].contains(&self.reason.as_str())
    }

    fn or_version(self, version: &Version) -> Self {
        if self.message.is_empty() { Self { message: format!("version {version}"), ..self } } else { self }
    }

    pub fn of_run(self, run: &Run) -> Change {
        Change::Event(Self { rollout: Some(run.rollout.clone()), run: Some(run.number), ..self })
    }

    fn of(self, upgrade: &Upgrade) -> Change {
        let UpgradeId { rollout, cluster, target } = upgrade.id.clone();
        Change::Event(Self {
            rollout: Some(rollout),
            run: Some(upgrade.run),
            cluster: Some(cluster),
            target: Some(target),
            ..self
        })
    }
}

/// All that follows from an upgrade's change, and nothing if there is none. Gives `after` its revision.
pub fn upgrade_changes(before: &Upgrade, after: &mut Upgrade, now: Timestamp) -> Vec<Change> {
    after.revision = before.revision;
    if before == after && before.revision > 0 {
        return Vec::new();
    }
    after.revision += 1;
    after.was_delayed |= after.is_delayed();
    let mut changes = vec![Change::Upgrade(Arc::new(after.clone()))];
    let incident = incident_event(before, after, now);
    // An incident has events of its own.
    if before.phase() != after.phase() || (before.reason() != after.reason() && incident.is_none()) {
        changes.push(Event::new(now, after.phase(), after.waits().next()).or_version(&after.to).of(after));
    }
    changes.extend(incident.map(|event| event.of(after)));
    if let Some(version) = after.running.clone().filter(|_| before.running != after.running) {
        changes.push(Change::Version(VersionSeen { at: now, id: after.id.clone(), version }));
    }
    let state =
        after.driver_state.iter().filter(|_| before.driver_state != after.driver_state).map(|state| ("State", state));
    let warnings =
        after.warnings.iter().filter(|warning| !before.warnings.contains(warning)).map(|warning| ("Warning", warning));
    for (kind, message) in state.chain(warnings) {
        changes.push(Event { message: message.clone(), ..Event::new(now, kind, None) }.of(after));
    }
    changes.extend(notification::of_upgrade(before, after, now).map(Change::Notification));
    match (before.attempt(), after.attempt()) {
        (Some(old), None) if old.result.is_none() => changes.push(Change::WithdrawAttempt(old.id.clone())),
        (Some(old), Some(new)) if old.id == new.id => {
            if let Some(message) = new.last_write.clone().filter(|_| old.last_write != new.last_write) {
                changes.push(Event { message, ..Event::new(now, "Write", None) }.of(after));
            }
            let exit = new.launch.as_ref().filter(|_| old.launch != new.launch).and_then(|it| it.exit.as_ref());
            for line in exit.into_iter().flat_map(|exit| exit.output.lines()).map(crate::domain::types::wait::one_line)
            {
                let event = Event { message: line, ..Event::new(now, "Output", None) };
                changes.extend((!event.message.is_empty()).then(|| event.of(after)));
            }
            changes.extend(tallies(&after.id.rollout, old, new).map(Change::Count));
        }
        _ => {}
    }
    changes
}

/// The beginning of an incident, or its end with how long it lasted.
fn incident_event(before: &Upgrade, after: &Upgrade, now: Timestamp) -> Option<Event> {
    match (before.incident(), after.incident()) {
        (None, Some(new)) => Some(Event::new(now, "Incident", Some(&new.wait()))),
        (Some(old), None) => {
            let seconds = now.duration_since(old.since).as_secs().max(0).unsigned_abs();
            let lasted = humantime::format_duration(Duration::from_secs(seconds));
            let how =
                if after.arrived().is_some() { "the target is well again" } else { "the target is no longer upgraded" };
            let message = crate::domain::types::wait::one_line(&format!("{how} after {lasted}: {}", old.cause));
            Some(Event { message, ..Event::new(now, "IncidentEnded", None) })
        }
        (None, None) | (Some(_), Some(_)) => None,
    }
}

/// What an attempt's change adds to the counters.
fn tallies(rollout: &RolloutName, old: &Attempt, new: &Attempt) -> impl Iterator<Item = ResultCount> {
    let whole =
        new.result.zip(new.duration()).filter(|_| old.result.is_none()).map(|(result, took)| (None, result, took));
    let ended = new.steps.durations.iter().filter(|(segment, _)| !old.steps.durations.contains_key(segment));
    let ended = ended.map(|(segment, took)| (Some(*segment), AttemptOutcome::Succeeded, *took));
    let is_late =
        old.fault.is_none() && new.fault.as_ref().is_some_and(|it| it.reason == Reason::ProgressDeadlineExceeded);
    let late = new
        .steps
        .segment
        .filter(|_| is_late && new.policy.nature.whole_cluster)
        .map(|segment| (Some(segment), AttemptOutcome::Failed, Duration::ZERO));
    let went_bad = (old.result == Some(AttemptOutcome::Succeeded) && new.result != old.result).then_some((
        Some(Step::AfterSuccess),
        AttemptOutcome::Failed,
        Duration::ZERO,
    ));
    whole.into_iter().chain(ended).chain(late).chain(went_bad).map(|(segment, result, took)| {
        let bucket = DURATION_BUCKETS.into_iter().find(|bound| took.as_secs_f64() <= f64::from(*bound));
        let (rollout, driver) = (rollout.clone(), new.policy.driver.clone());
        ResultCount {
            kind: ResultKind { rollout, driver, stream: new.stream(), result, step: segment },
            bucket: bucket.unwrap_or(u32::MAX),
            count: 1,
            // As the store keeps it, so that a restart does not make a sum go down.
            total: Duration::new(took.as_secs(), took.subsec_millis() * 1_000_000),
        }
    })
}

pub fn run_changes(before: Option<&Run>, after: &Run, now: Timestamp) -> Vec<Change> {
    if before == Some(after) {
        return Vec::new();
    }
    let mut changes = vec![Change::Run(Box::new(after.clone()))];
    let before = before.filter(|before| before.number == after.number);
    if let Some(message) =
        after.exempt.clone().filter(|_| before.and_then(|run| run.exempt.as_ref()) != after.exempt.as_ref())
    {
        changes.push(Event { message, ..Event::new(now, "Exempt", None) }.of_run(after));
    }
    for wave in
        after.waves.iter().filter(|wave| wave.name.as_str() != DEFAULT_WAVE_NAME && wave.phase != WavePhase::Pending)
    {
        if !before.is_some_and(|run| run.waves.iter().any(|old| (&old.name, old.phase) == (&wave.name, wave.phase))) {
            let (reason, message) = (wave.phase.to_string(), wave.name.to_string());
            changes.push(Event { reason, message, ..Event::new(now, "Wave", None) }.of_run(after));
        }
    }
    changes.extend(notification::of_run(before, after, now).into_iter().map(Change::Notification));
    let headline = |run: &Run| (run.phase(), run.wait().map(|wait| wait.reason));
    if before.map(headline) != Some(headline(after)) {
        changes.push(Event::new(now, after.phase(), after.wait().as_ref()).or_version(&after.version).of_run(after));
    }
    changes
}

pub fn cluster_changes(before: Option<&ClusterState>, after: &ClusterState, now: Timestamp) -> Vec<Change> {
    if before == Some(after) {
        return Vec::new();
    }
    let mut events = Vec::new();
    if let Some(reachable) = after.reachable.filter(|_| before.and_then(|old| old.reachable) != after.reachable) {
        let kind = if reachable { "Reachable" } else { "Unreachable" };
        events.push(Event { message: after.message.clone(), ..Event::new(now, kind, None) });
    }
    let replacement = |cluster: &ClusterState| cluster.identities.replacement.clone();
    if after.identities.replacement.is_some() && before.and_then(replacement) != replacement(after) {
        events.push(Event::new(now, "Identity", Some(&Wait::new(Reason::IdentityChanged, &after.message))));
    }
    for (name, conditions) in &after.components {
        let old = before.and_then(|old| old.components.get(name)).map(Vec::as_slice).unwrap_or_default();
        let turned = |new: &&Condition| {
            new.status == ConditionStatus::True
                && !old.iter().any(|old| (old.kind, old.status) == (new.kind, new.status))
        };
        events.extend(conditions.iter().filter(turned).map(|condition| Event {
            reason: condition.kind.to_string(),
            message: format!("{name}: {}", condition.message),
            ..Event::new(now, "Health", None)
        }));
    }
    let events = events.into_iter().map(|event| Change::Event(Event { cluster: Some(after.name.clone()), ..event }));
    [Change::Cluster(Arc::new(after.clone()))].into_iter().chain(events).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::upgrade::attempt::AttemptReport,
        testing::fixtures::{at, ended, upgrading},
    };

    #[test]
    fn an_attempt_counts_once_and_no_change_writes_nothing() {
        let mut upgrade = upgrading("a");
        upgrade.revision = 1;
        let mut counts = Vec::new();
        for report in [AttemptReport::WriteLanded, AttemptReport::Succeeded, ended(), ended()] {
            let before = upgrade.clone();
            upgrade.report(report, at(40));
            counts.extend(upgrade_changes(&before, &mut upgrade, at(40)).into_iter().filter_map(
                |change| match change {
                    Change::Count(tally) => Some((tally.kind.stream, tally.bucket, tally.total.as_secs())),
                    _ => None,
                },
            ));
        }
        assert_eq!(counts, [(Stream::Y, 60, 40)]);
        assert_eq!(upgrade_changes(&upgrade.clone(), &mut upgrade, at(50)), []);
    }
}
