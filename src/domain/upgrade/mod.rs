//! An upgrade: one run on one target.

pub mod attempt;
mod in_flight;
pub mod orphan;
pub mod progress;
mod state;
#[cfg(test)]
mod tests;
mod transition;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;

use self::{
    attempt::{Attempt, AttemptKind, AttemptReport, AttemptStage},
    orphan::OrphanState,
};
pub use self::{
    state::{
        ActiveAttempt, Arrival, Arrived, AttemptOrigin, FailureKind, FollowUp, Omission, Phase, Retry, RollbackRequest,
        SlotState, SoakRole, UpgradeFailure, UpgradeState, Waiting, WaitingStage,
    },
    transition::UpgradeEvent,
};
use super::{
    health::Incident,
    schedule::Operation,
    spec::upgrade_path::UpgradePath,
    steering::Note,
    types::{
        cluster_identity::ManagementCluster,
        names::{RunNumber, UpgradeId, WaveName},
        version::{Stream, Version},
        wait::{Reason, Wait},
    },
};

/// How many of a target's earlier versions `rollback --to` knows.
const REMEMBERED_VERSIONS: usize = 20;

/// One run on one target: its state, and what is known of the target.
#[derive(Clone, Debug, PartialEq)]
pub struct Upgrade {
    pub id: UpgradeId,
    pub run: RunNumber,
    /// Goes up by one with each commit; the store refuses any other number.
    pub revision: u32,
    /// Whether the fleet file selects this target.
    pub listed: bool,
    /// Since when it does not.
    pub unlisted_at: Option<Timestamp>,
    pub wave: WaveName,
    state: UpgradeState,
    /// The latest attempt of this hop, once it has ended.
    last_attempt: Option<Box<Attempt>>,
    /// A person has let the run go on in spite of its failure.
    is_failure_accepted: bool,
    /// For how long it has been seen stuck or out of reach, in steps, and up to `deferAfter`.
    pub stuck_for: Duration,
    /// Where its present hop begins.
    pub from: Option<Version>,
    pub to: Version,
    pub path: UpgradePath,
    pub running: Option<Version>,
    /// A change of fleetup's that could not be put back yet.
    pub held: Option<String>,
    /// The target's own word for how it stands, if it has one.
    pub driver_state: Option<String>,
    /// What is likely to go wrong, and holds nothing.
    pub warnings: Vec<String>,
    /// People have been told so, which happens once in a run.
    pub was_delayed: bool,
    /// Of the settings through which the target was last seen.
    pub fingerprint: String,
    /// The [`super::spec::rollout::Rules::settings_hash`] under which it was last seen.
    pub settings_hash: String,
    pub orphan: Option<OrphanState>,
    /// This and the fields below are about the target, and pass from run to run.
    pub last_change: Option<VersionChange>,
    pub last_result: Option<LastResult>,
    pub rollback_failed: bool,
    /// Those that it ran before, the latest last.
    pub earlier_versions: Vec<Version>,
    /// The same for every name under which the target can be reached.
    pub target_uid: Option<Arc<str>>,
    pub management_cluster: Option<Box<ManagementCluster>>,
    /// The attempt that made the change which is `held`, once that is no longer the last attempt.
    pub held_by: Option<Box<Attempt>>,
}

/// A move that was not taken back. Going to its `from` is a rollback, and no downgrade.
#[derive(Clone, Debug, PartialEq)]
pub struct VersionChange {
    pub run: RunNumber,
    pub from: Version,
    pub to: Version,
    pub saved_plan: Arc<Value>,
}

/// How a target's latest attempt ended, in whichever run.
#[derive(Clone, Debug, PartialEq)]
pub struct LastResult {
    pub from: Version,
    pub to: Version,
    pub succeeded: bool,
    /// Those that fired during the attempt. `None` until they could be read.
    pub alerts: Option<Vec<String>>,
    pub started_at: Timestamp,
    pub completed_at: Timestamp,
}

impl Upgrade {
    pub fn new(id: UpgradeId, run: RunNumber, wave: WaveName, to: Version, earlier: Option<&Self>) -> Self {
        Self {
            id,
            run,
            revision: 0,
            listed: true,
            unlisted_at: None,
            wave,
            state: UpgradeState::default(),
            last_attempt: None,
            is_failure_accepted: false,
            stuck_for: Duration::ZERO,
            from: None,
            path: UpgradePath::default(),
            to,
            running: earlier.and_then(|earlier| earlier.running.clone()),
            held: earlier.and_then(|earlier| earlier.held.clone()),
            driver_state: earlier.and_then(|earlier| earlier.driver_state.clone()),
            warnings: Vec::new(),
            was_delayed: false,
            fingerprint: String::new(),
            settings_hash: String::new(),
            orphan: None,
            last_change: earlier.and_then(|earlier| earlier.last_change.clone()),
            last_result: earlier.and_then(|earlier| earlier.last_result.clone()),
            rollback_failed: earlier.is_some_and(|earlier| earlier.rollback_failed),
            earlier_versions: earlier.map(|earlier| earlier.earlier_versions.clone()).unwrap_or_default(),
            target_uid: earlier.and_then(|earlier| earlier.target_uid.clone()),
            management_cluster: earlier.and_then(|earlier| earlier.management_cluster.clone()),
            held_by: earlier.and_then(Self::holding_attempt).cloned().map(Box::new),
        }
    }

    /// For the store, which reads back what [`Self::transition`] has made.
    pub fn restored(self, state: UpgradeState, last_attempt: Option<Attempt>, is_failure_accepted: bool) -> Self {
        Self { state, last_attempt: last_attempt.map(Box::new), is_failure_accepted, ..self }
    }

    pub fn report(&mut self, report: AttemptReport, now: Timestamp) {
        self.transition(UpgradeEvent::Reported(report), now);
    }

    pub fn remember_version(&mut self, version: &Version) {
        self.earlier_versions.retain(|known| known != version);
        self.earlier_versions.push(version.clone());
        if self.earlier_versions.len() > REMEMBERED_VERSIONS {
            self.earlier_versions.remove(0);
        }
    }

    pub fn state(&self) -> &UpgradeState {
        &self.state
    }

    pub fn phase(&self) -> Phase {
        self.state.phase()
    }

    /// For people: the fault, if there is one, and then everything that it waits for.
    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.state.cause().into_iter().chain(self.state.current_waits())
    }

    /// For people: that of the first of its [`Self::waits`].
    pub fn reason(&self) -> Option<Reason> {
        self.waits().next().map(|wait| wait.reason)
    }

    pub fn current_waits(&self) -> &[Wait] {
        self.state.current_waits()
    }

    pub fn waits_for(&self, reason: Reason) -> bool {
        self.current_waits().iter().any(|wait| wait.reason == reason)
    }

    pub fn active_attempt(&self) -> Option<&ActiveAttempt> {
        if let UpgradeState::InFlight(flight) = &self.state { Some(flight) } else { None }
    }

    pub fn arrived(&self) -> Option<&Arrived> {
        if let UpgradeState::Arrived(arrived) = &self.state { Some(arrived) } else { None }
    }

    pub fn failure(&self) -> Option<&UpgradeFailure> {
        if let UpgradeState::Failed(failure) = &self.state { Some(failure) } else { None }
    }

    pub fn omission(&self) -> Option<Omission> {
        if let UpgradeState::Omitted { reason: why, .. } = self.state { Some(why) } else { None }
    }

    /// The rollback that waits, or that is in flight.
    pub fn rollback(&self) -> Option<&RollbackRequest> {
        match &self.state {
            UpgradeState::RollbackWaiting { rollback, .. } => Some(rollback),
            UpgradeState::InFlight(flight) => match &flight.origin {
                AttemptOrigin::Rollback(rollback) => Some(rollback),
                AttemptOrigin::Upgrade(_) | AttemptOrigin::Failure { .. } => None,
            },
            _ => None,
        }
    }

    pub fn retry(&self) -> Option<Retry> {
        match &self.state {
            UpgradeState::Waiting(waiting) => waiting.retry,
            UpgradeState::InFlight(flight) => match flight.origin {
                AttemptOrigin::Upgrade(retry) => retry,
                AttemptOrigin::Rollback(_) | AttemptOrigin::Failure { .. } => None,
            },
            _ => None,
        }
    }

    pub fn incident(&self) -> Option<&Incident> {
        self.arrived()?.health.incident.as_ref()
    }

    /// It is in an incident that no person has excused.
    pub fn has_counted_incident(&self) -> bool {
        self.arrived()
            .is_some_and(|arrived| arrived.health.incident.is_some() && arrived.soak_role != SoakRole::Excused)
    }

    /// The attempt that holds a slot.
    pub fn in_flight(&self) -> Option<&Attempt> {
        self.active_attempt().map(|flight| &flight.attempt)
    }

    /// The latest attempt of its present hop, ended or not.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.in_flight().or(self.last_attempt.as_deref())
    }

    /// The version that its present hop ends on.
    pub fn hop_version(&self) -> &Version {
        self.path.remaining.first().unwrap_or(&self.to)
    }

    /// The version that its next attempt is for.
    pub fn next_version(&self) -> &Version {
        self.rollback().map_or(self.hop_version(), |rollback| &rollback.to)
    }

    /// Of its present hop.
    pub fn stream(&self) -> Stream {
        self.from.as_ref().map_or(Stream::Unknown, |from| from.stream_to(self.hop_version()))
    }

    pub fn operation(&self) -> Operation {
        match self.rollback() {
            None => Operation::Upgrade,
            Some(rollback) if rollback.is_urgent => Operation::UrgentRollback,
            Some(_) => Operation::ManualRollback,
        }
    }

    pub fn is_shown(&self) -> bool {
        self.listed || self.active_attempt().is_some() || self.is_held_unlisted()
    }

    /// The fleet file no longer asks for it, and a change of fleetup's is still in place. `skip` gives that up.
    pub fn is_held_unlisted(&self) -> bool {
        !self.listed
            && self.held.is_some()
            && self.active_attempt().is_none()
            && self.omission() != Some(Omission::Skipped)
    }

    /// The attempt that has the undo for what is `held`.
    pub fn holding_attempt(&self) -> Option<&Attempt> {
        self.held.as_ref()?;
        self.last_attempt.as_deref().filter(|attempt| attempt.kind == AttemptKind::Upgrade).or(self.held_by.as_deref())
    }

    pub fn is_parked(&self) -> bool {
        self.active_attempt().is_some_and(ActiveAttempt::is_parked)
    }

    /// It has reached a stop, and waits there for its wave.
    pub fn is_waiting_at_hop(&self) -> bool {
        self.arrived().is_some_and(|arrived| arrived.is_at_hop)
    }

    /// It is on the run's version.
    pub fn is_on_final_version(&self) -> bool {
        self.arrived().is_some_and(|arrived| !arrived.is_at_hop)
    }

    /// It has failed, and its target still moves.
    pub fn is_overdue(&self) -> bool {
        self.in_flight().is_some_and(|attempt| attempt.stage == AttemptStage::Overdue)
    }

    /// It has yet to start, to go on from a stop, or to start on its way back.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting_at_hop()
            || matches!(self.state, UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. })
    }

    /// It waits only for Admission and the clock.
    pub fn is_ready(&self) -> bool {
        let obstacles = self.current_waits();
        let is_clear = !obstacles.is_empty() && obstacles.iter().all(|wait| wait.reason.is_gate());
        self.is_waiting() && !self.is_waiting_at_hop() && is_clear
    }

    /// Unreachable, or unhealthy before our write: in time it may be left behind.
    pub fn is_stuck(&self) -> bool {
        match &self.state {
            UpgradeState::Waiting(waiting) => waiting.waits.first().is_some_and(|wait| wait.reason.is_deferrable()),
            UpgradeState::InFlight(flight) => {
                let is_forward =
                    flight.attempt.stage == AttemptStage::Forward && matches!(flight.origin, AttemptOrigin::Upgrade(_));
                is_forward && self.waits_for(Reason::Unreachable)
            }
            _ => false,
        }
    }

    /// It waits for another attempt at a version that fleetup has put there, and is not known to be well on it.
    /// That counts against the version, so it is not left behind as a cluster with trouble of its own is.
    pub fn is_unhealthy_on_version(&self) -> bool {
        let UpgradeState::Waiting(waiting) = &self.state else { return false };
        let Some(reason) = waiting.waits.first().map(|wait| wait.reason) else { return false };
        let is_unproven = waiting.retry.is_some() && (reason.is_unknown() || reason == Reason::InProgress);
        let has_version = self.last_change.as_ref().is_some_and(|last| last.to == *self.hop_version());
        has_version && (reason == Reason::Unhealthy || is_unproven)
    }

    /// It is upgraded, its run needs to know its health, and its cluster gives no answer.
    pub fn is_upgraded_and_unreachable(&self) -> bool {
        self.arrived().is_some() && self.waits_for(Reason::Unreachable)
    }

    /// Its next step is fleetup's own, and needs only another probe.
    pub fn needs_prompt_probe(&self) -> bool {
        let has_follow_up = self.failure().is_some_and(|failure| failure.follow_up.is_some());
        has_follow_up || (self.rollback().is_some() && self.is_waiting() && self.waits_for(Reason::InProgress))
    }

    /// The run does not apply to it, as things stand.
    pub fn is_out_of_scope(&self) -> bool {
        self.omission().is_some_and(Omission::is_out_of_scope)
    }

    /// fleetup has set it to this run's version, and has not taken that back.
    pub fn has_changed_version(&self) -> bool {
        self.last_change.as_ref().is_some_and(|last| last.run == self.run)
    }

    /// True from the moment a fault is confirmed or a rollback is asked for, so that nothing starts meanwhile.
    pub fn has_failure(&self) -> bool {
        match &self.state {
            UpgradeState::Failed(_) | UpgradeState::RollbackWaiting { .. } => true,
            UpgradeState::InFlight(flight) => {
                flight.attempt.fault.is_some() || flight.next_rollback.is_some() || self.rollback().is_some()
            }
            UpgradeState::Arrived(arrived) => arrived.how == Arrival::Late,
            UpgradeState::Waiting(_) | UpgradeState::Omitted { .. } => false,
        }
    }

    pub fn is_failure_accepted(&self) -> bool {
        self.is_failure_accepted
    }

    /// It counts against `maxFailures`.
    pub fn counts_as_failure(&self) -> bool {
        self.has_failure() && !self.is_failure_accepted
    }

    /// Where a rollback would take it: to `wanted` if it ran that before, or else to where this run found it.
    pub fn rollback_versions<'a>(&'a self, wanted: Option<&Version>) -> Option<(&'a Version, &'a Version)> {
        let own_move = self.last_change.as_ref().filter(|last| last.run == self.run);
        let Some(wanted) = wanted else { return own_move.map(|last| (&last.to, &last.from)) };
        // While an upgrade is half done, `running` is still the older version.
        let half_done = self.last_change.as_ref().filter(|last| self.running.as_ref() == Some(&last.from));
        let from = own_move.or(half_done).map(|last| &last.to).or(self.running.as_ref())?;
        let to = self.earlier_versions.iter().find(|known| *known == wanted)?;
        (from != to).then_some((from, to))
    }

    /// A person's request to take it back, if there is a way. With no version, one that waits keeps its own.
    pub fn rollback_request(&self, note: Note, wanted: Option<&Version>, is_now: bool) -> Option<Box<RollbackRequest>> {
        let waiting = self.rollback();
        let (from, to) = match waiting.filter(|_| wanted.is_none()) {
            Some(waiting) => (&waiting.from, &waiting.to),
            None => self.rollback_versions(wanted)?,
        };
        let was_urgent = waiting.is_some_and(|rollback| rollback.is_urgent);
        let is_urgent = is_now || was_urgent || self.failure().is_some() || self.incident().is_some();
        Some(Box::new(RollbackRequest { note, from: from.clone(), to: to.clone(), is_urgent, cause: None }))
    }

    /// A rollback of the whole run has yet to take it back.
    pub fn needs_rollback(&self, wanted: Option<&Version>) -> bool {
        let is_given_up = self.phase() == Phase::RollbackFailed || self.omission() == Some(Omission::Skipped);
        self.rollback_versions(wanted).is_some() && !is_given_up
    }

    fn stop_wait(&self) -> Wait {
        Wait::new(Reason::Soaking, format!("it is at the stop {}, until its wave has soaked there", self.hop_version()))
    }
}
