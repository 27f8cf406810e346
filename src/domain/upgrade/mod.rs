//! An upgrade: one run on one target. The states are in `state.rs`, and the state machine is in `transition.rs`.

pub mod attempt;
pub mod closing;
mod enter;
pub mod grounds;
mod in_flight;
pub mod orphan;
mod predicates;
pub mod progress;
mod rollback;
mod state;
#[cfg(test)]
mod tests;
mod transition;
#[cfg(test)]
mod transition_table_test;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;

use self::{
    attempt::{Attempt, AttemptKind, AttemptReport},
    orphan::OrphanState,
};
pub use self::{
    state::{
        ActiveAttempt, AttemptOrigin, FailureKind, FollowUp, Omission, OnVersion, OnVersionCause, Phase, Retry,
        RollbackRequest, SlotState, SoakRole, UpgradeFailure, UpgradeState, Waiting, WaitingStage,
    },
    transition::UpgradeEvent,
};
use super::{
    health::Incident,
    hooks::withdrawal::HookWithdrawal,
    reconcile::target_status::WorkloadUids,
    schedule::Operation,
    spec::upgrade_path::UpgradePath,
    types::{
        cluster_identity::ManagementCluster,
        image_digests::UnconfirmedImage,
        names::{RunNumber, UpgradeId, WaveName},
        version::{Stream, Version},
        wait::{Reason, Wait},
    },
};

/// How many earlier versions of a target are kept for `rollback --to`.
const MAX_EARLIER_VERSIONS: usize = 20;

/// One run on one target: the state of the upgrade, and the known facts about the target.
#[derive(Clone, Debug, PartialEq)]
pub struct Upgrade {
    pub id: UpgradeId,
    pub run: RunNumber,
    /// Increases by one with each commit. The store rejects any other number.
    pub revision: u32,
    /// Whether the fleet file selects this target.
    pub listed: bool,
    /// When the fleet file stopped selecting this target.
    pub unlisted_at: Option<Timestamp>,
    pub wave: WaveName,
    state: UpgradeState,
    /// The latest attempt of the current hop, once that attempt has ended.
    last_attempt: Option<Box<Attempt>>,
    /// A person has let the run continue in spite of this upgrade's failure.
    is_failure_accepted: bool,
    /// For how long the upgrade has been observed stuck or unreachable. Grows in coarse increments, up to `deferAfter`.
    pub stuck_for: Duration,
    /// When the earlier rollouts in the cluster last stopped holding the upgrade. `startWithin` counts from this time.
    pub released_at: Option<Timestamp>,
    /// The version that the current hop starts from.
    pub from: Option<Version>,
    pub to: Version,
    pub path: UpgradePath,
    pub running: Option<Version>,
    /// Describes a temporary change that fleetup has made and could not undo yet.
    pub held: Option<String>,
    /// The state that the target reports about itself, if it reports one.
    pub driver_state: Option<String>,
    /// Likely problems that do not block the upgrade.
    pub warnings: Vec<String>,
    /// Whether the upgrade has been reported as delayed, which happens at most once in a run.
    pub was_delayed: bool,
    /// The fingerprint of the driver settings and the connection with which the target was last read.
    pub fingerprint: String,
    /// The [`super::spec::rollout::RolloutSpec::settings_hash`] under which the target was last read.
    pub settings_hash: String,
    pub orphan: Option<OrphanState>,
    pub hook_withdrawal: Option<Box<HookWithdrawal>>,
    /// Set if the last probe could not confirm that an image which `pin: true` would write exists.
    pub unconfirmed_image: Option<UnconfirmedImage>,
    /// This field and the fields below describe the target, and pass from run to run.
    pub last_change: Option<VersionChange>,
    pub last_result: Option<LastResult>,
    pub rollback_failed: bool,
    /// The versions that the target ran before, oldest first.
    pub earlier_versions: Vec<Version>,
    /// Identifies the target, whichever cluster entry or name leads to it.
    pub target_uid: Option<Arc<str>>,
    pub workloads: WorkloadUids,
    pub management_cluster: Option<Box<ManagementCluster>>,
    /// The attempt that made the change in `held`. Set only once that attempt is no longer the last attempt.
    pub held_by: Option<Box<Attempt>>,
}

/// A version change that has not been rolled back. Returning to its `from` is a rollback, not a downgrade.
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
    /// The alerts that fired during the attempt. `None` until the alerts could be read.
    pub alerts: Option<Vec<String>>,
    pub started_at: Timestamp,
    pub completed_at: Timestamp,
}

impl Upgrade {
    /// A new upgrade. It inherits the facts about the target from the `earlier` upgrade of the same target.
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
            released_at: None,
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
            hook_withdrawal: None,
            unconfirmed_image: None,
            last_change: earlier.and_then(|earlier| earlier.last_change.clone()),
            last_result: earlier.and_then(|earlier| earlier.last_result.clone()),
            rollback_failed: earlier.is_some_and(|earlier| earlier.rollback_failed),
            earlier_versions: earlier.map(|earlier| earlier.earlier_versions.clone()).unwrap_or_default(),
            target_uid: earlier.and_then(|earlier| earlier.target_uid.clone()),
            workloads: earlier.map(|earlier| earlier.workloads.clone()).unwrap_or_default(),
            management_cluster: earlier.and_then(|earlier| earlier.management_cluster.clone()),
            held_by: earlier.and_then(Self::holding_attempt).cloned().map(Box::new),
        }
    }

    /// Sets the private fields. Only for the store, which reads back a state that [`Self::transition`] has produced.
    pub fn restored(self, state: UpgradeState, last_attempt: Option<Attempt>, is_failure_accepted: bool) -> Self {
        Self { state, last_attempt: last_attempt.map(Box::new), is_failure_accepted, ..self }
    }

    pub fn report(&mut self, report: AttemptReport, now: Timestamp) {
        self.transition(UpgradeEvent::Reported(report), now);
    }

    /// Adds a version to those that `rollback --to` accepts.
    pub fn remember_version(&mut self, version: &Version) {
        self.earlier_versions.retain(|known| known != version);
        self.earlier_versions.push(version.clone());
        if self.earlier_versions.len() > MAX_EARLIER_VERSIONS {
            self.earlier_versions.remove(0);
        }
    }

    pub fn state(&self) -> &UpgradeState {
        &self.state
    }

    pub fn phase(&self) -> Phase {
        self.state.phase()
    }

    /// For display: the fault, if there is one, followed by everything that the upgrade waits for.
    pub fn waits(&self) -> impl Iterator<Item = &Wait> {
        self.state.cause().into_iter().chain(self.state.current_waits())
    }

    /// For display: the reason of the first of [`Self::waits`].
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
        if let UpgradeState::InFlight(active) = &self.state { Some(active) } else { None }
    }

    pub fn on_version(&self) -> Option<&OnVersion> {
        if let UpgradeState::OnVersion(on_version) = &self.state { Some(on_version) } else { None }
    }

    pub fn failure(&self) -> Option<&UpgradeFailure> {
        if let UpgradeState::Failed(failure) = &self.state { Some(failure) } else { None }
    }

    pub fn omission(&self) -> Option<Omission> {
        if let UpgradeState::Omitted { reason, .. } = self.state { Some(reason) } else { None }
    }

    /// The rollback that is waiting or in flight.
    pub fn rollback(&self) -> Option<&RollbackRequest> {
        match &self.state {
            UpgradeState::RollbackWaiting { rollback, .. } => Some(rollback),
            UpgradeState::InFlight(active) => match &active.origin {
                AttemptOrigin::Rollback(rollback) => Some(rollback),
                AttemptOrigin::Upgrade(_) | AttemptOrigin::Failure { .. } => None,
            },
            _ => None,
        }
    }

    pub fn retry(&self) -> Option<Retry> {
        match &self.state {
            UpgradeState::Waiting(waiting) => waiting.retry,
            UpgradeState::InFlight(active) => match active.origin {
                AttemptOrigin::Upgrade(retry) => retry,
                AttemptOrigin::Rollback(_) | AttemptOrigin::Failure { .. } => None,
            },
            _ => None,
        }
    }

    pub fn incident(&self) -> Option<&Incident> {
        self.on_version()?.health.incident.as_ref()
    }

    /// The attempt in flight.
    pub fn in_flight(&self) -> Option<&Attempt> {
        self.active_attempt().map(|active| &active.attempt)
    }

    /// The latest attempt of the current hop, whether in flight or ended.
    pub fn attempt(&self) -> Option<&Attempt> {
        self.in_flight().or(self.last_attempt.as_deref())
    }

    /// The version that the current hop ends on.
    pub fn hop_version(&self) -> &Version {
        self.path.remaining.first().unwrap_or(&self.to)
    }

    /// The version that the next attempt is for: that of the rollback, if there is one, or else that of the current
    /// hop.
    pub fn next_version(&self) -> &Version {
        self.rollback().map_or(self.hop_version(), |rollback| &rollback.to)
    }

    /// The stream of the current hop.
    pub fn stream(&self) -> Stream {
        self.from.as_ref().map_or(Stream::Unknown, |from| from.stream_to(self.hop_version()))
    }

    /// The kind of the next attempt, which decides how much of the schedule applies.
    pub fn operation(&self) -> Operation {
        match self.rollback() {
            None => Operation::Upgrade,
            Some(rollback) if rollback.ignores_schedule => Operation::UrgentRollback,
            Some(_) => Operation::ManualRollback,
        }
    }

    /// The attempt whose saved plan can undo the change in `held`.
    pub fn holding_attempt(&self) -> Option<&Attempt> {
        self.held.as_ref()?;
        self.last_attempt.as_deref().filter(|attempt| attempt.kind == AttemptKind::Upgrade).or(self.held_by.as_deref())
    }

    /// For display: `warnings`, and the problems with hooks that have not failed the upgrade.
    pub fn all_warnings(&self) -> impl Iterator<Item = String> {
        let of_attempt = self.attempt().into_iter().flat_map(|attempt| attempt.hooks.warnings());
        let of_withdrawal = self.hook_withdrawal.iter().flat_map(|withdrawal| withdrawal.warnings());
        self.warnings.iter().cloned().chain(of_attempt).chain(of_withdrawal)
    }

    fn hop_wait(&self) -> Wait {
        Wait::new(
            Reason::Soaking,
            format!("the target waits at the hop {} until its wave has soaked on that version", self.hop_version()),
        )
    }
}
