//! The stored form of an upgrade: its phase, and a field for the data of each state.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{attempt::AttemptRecord, is_default};
use crate::domain::{
    health::{Incident, InstanceTracker, TargetHealth},
    hooks::withdrawal::HookWithdrawal,
    reconcile::target_status::WorkloadUids,
    spec::upgrade_path::UpgradePath,
    steering::Note,
    types::{
        cluster_identity::ManagementCluster,
        image_digests::UnconfirmedImage,
        names::{RunNumber, UpgradeId, WaveName},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{
        ActiveAttempt, AttemptOrigin, FailureKind, FollowUp, LastResult, Omission, OnVersion, OnVersionCause, Phase,
        Retry, RollbackRequest, SlotState, SoakRole, Upgrade, UpgradeFailure, UpgradeState, VersionChange, Waiting,
        WaitingStage,
        attempt::{Attempt, AttemptOutcome, AttemptStage},
        orphan::OrphanState,
    },
};

/// The `body` of a row in the table `upgrades`.
#[derive(Serialize, Deserialize)]
pub struct UpgradeRecord {
    id: UpgradeId,
    run: RunNumber,
    revision: u32,
    listed: bool,
    wave: WaveName,
    phase: Phase,
    /// If the attempt has a fault or the rollback has a cause, that wait comes first.
    waits: Vec<Wait>,
    from: Option<Version>,
    to: Version,
    #[serde(rename = "ladder", default)]
    path: UpgradePathRecord,
    running: Option<Version>,
    held: Option<String>,
    #[serde(rename = "state", default)]
    driver_state: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unconfirmed_image: Option<UnconfirmedImage>,
    #[serde(default)]
    warnings: Vec<String>,
    #[serde(default)]
    was_delayed: bool,
    fingerprint: String,
    #[serde(rename = "settings")]
    settings_hash: String,
    retry: Option<RetryRecord>,
    #[serde(default, skip_serializing_if = "is_default")]
    rerun: bool,
    #[serde(rename = "recalled")]
    rollback: Option<RollbackRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    next_rollback: Option<RollbackRecord>,
    /// The stage at which a failed attempt resumes, to mark its target as failed or to roll the target back.
    #[serde(rename = "owed")]
    follow_up_stage: Option<AttemptStage>,
    #[serde(default, skip_serializing_if = "is_default")]
    failure_accepted: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    stuck_for: Duration,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    released_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    health: Option<HealthRecord>,
    #[serde(rename = "legacy", default, skip_serializing_if = "Option::is_none")]
    orphan: Option<OrphanState>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    hook_withdrawal: Option<Box<HookWithdrawal>>,
    attempt: Option<AttemptRecord>,
    #[serde(rename = "last_move")]
    last_change: Option<VersionChangeRecord>,
    last_result: Option<LastResultRecord>,
    rollback_failed: bool,
    /// Missing in a record of format 4.
    #[serde(default)]
    earlier_versions: Option<Vec<Version>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unlisted_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    target_uid: Option<Arc<str>>,
    #[serde(default, skip_serializing_if = "WorkloadUids::is_empty")]
    workloads: WorkloadUids,
    #[serde(rename = "manager", default, skip_serializing_if = "Option::is_none")]
    management_cluster: Option<Box<ManagementCluster>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    held_by: Option<AttemptRecord>,
}

#[derive(Default, Serialize, Deserialize)]
struct UpgradePathRecord {
    origin: Option<Version>,
    passed: Vec<Version>,
    #[serde(rename = "ahead")]
    remaining: Vec<Version>,
    #[serde(rename = "is_at_stop")]
    is_at_hop: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum RetryRecord {
    Plain,
    Repair,
}

#[derive(Serialize, Deserialize)]
struct RollbackRecord {
    note: Note,
    /// Missing in a record of format 4, whose rollback undoes the last version change.
    #[serde(default)]
    from: Option<Version>,
    to: Version,
    #[serde(rename = "is_rescue")]
    ignores_schedule: bool,
    #[serde(default)]
    cause: Option<Wait>,
}

#[derive(Serialize, Deserialize)]
struct HealthRecord {
    how: OnVersionCause,
    #[serde(rename = "weight", default, skip_serializing_if = "is_default")]
    soak_role: SoakRole,
    #[serde(rename = "parts")]
    instances: InstanceTracker,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    incident: Option<IncidentRecord>,
    #[serde(rename = "incidents", default, skip_serializing_if = "is_default")]
    incident_count: u32,
    #[serde(rename = "well_for", default, skip_serializing_if = "is_default")]
    healthy_for: Duration,
}

#[derive(Serialize, Deserialize)]
struct IncidentRecord {
    since: Timestamp,
    cause: String,
    lasted: Duration,
    recovering_for: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct VersionChangeRecord {
    run: RunNumber,
    from: Version,
    to: Version,
    #[serde(rename = "saved")]
    saved_plan: Arc<Value>,
}

#[derive(Serialize, Deserialize)]
struct LastResultRecord {
    from: Version,
    to: Version,
    succeeded: bool,
    alerts: Option<Vec<String>>,
    started_at: Timestamp,
    completed_at: Timestamp,
}

impl From<&RollbackRequest> for RollbackRecord {
    fn from(rollback: &RollbackRequest) -> Self {
        let RollbackRequest { note, from, to, ignores_schedule, cause } = rollback.clone();
        Self { note, from: Some(from), to, ignores_schedule, cause }
    }
}

impl From<&OnVersion> for HealthRecord {
    fn from(on_version: &OnVersion) -> Self {
        let TargetHealth { instances, incident, incident_count, healthy_for } = on_version.health.clone();
        let incident = incident.map(|Incident { since, cause, lasted, recovering_for }| IncidentRecord {
            since,
            cause,
            lasted,
            recovering_for,
        });
        Self { how: on_version.how, soak_role: on_version.soak_role, instances, incident, incident_count, healthy_for }
    }
}

impl From<&Upgrade> for UpgradeRecord {
    fn from(upgrade: &Upgrade) -> Self {
        let UpgradePath { origin, passed, remaining } = upgrade.path.clone();
        let retry = upgrade.retry();
        Self {
            id: upgrade.id.clone(),
            run: upgrade.run,
            revision: upgrade.revision,
            listed: upgrade.listed,
            wave: upgrade.wave.clone(),
            phase: upgrade.phase(),
            waits: upgrade.waits().cloned().collect(),
            from: upgrade.from.clone(),
            to: upgrade.to.clone(),
            path: UpgradePathRecord { origin, passed, remaining, is_at_hop: upgrade.is_waiting_at_hop() },
            running: upgrade.running.clone(),
            held: upgrade.held.clone(),
            driver_state: upgrade.driver_state.clone(),
            unconfirmed_image: upgrade.unconfirmed_image,
            warnings: upgrade.warnings.clone(),
            was_delayed: upgrade.was_delayed,
            fingerprint: upgrade.fingerprint.clone(),
            settings_hash: upgrade.settings_hash.clone(),
            retry: retry.map(|retry| if retry.repair { RetryRecord::Repair } else { RetryRecord::Plain }),
            rerun: retry.is_some_and(|retry| retry.rerun),
            rollback: upgrade.rollback().map(RollbackRecord::from),
            next_rollback: upgrade
                .active_attempt()
                .and_then(|active| active.next_rollback.as_ref())
                .map(RollbackRecord::from),
            follow_up_stage: upgrade.failure().and_then(|failure| failure.follow_up).map(|follow_up| match follow_up {
                FollowUp::MarkFailed => AttemptStage::CleaningUp(AttemptOutcome::Failed),
                FollowUp::RollBack => AttemptStage::RollingBack,
            }),
            failure_accepted: upgrade.is_failure_accepted(),
            stuck_for: upgrade.stuck_for,
            released_at: upgrade.released_at,
            health: upgrade.on_version().map(HealthRecord::from),
            orphan: upgrade.orphan,
            hook_withdrawal: upgrade.hook_withdrawal.clone(),
            attempt: upgrade.attempt().map(|attempt| AttemptRecord::new(attempt.clone(), upgrade.has_released_slots())),
            last_change: upgrade
                .last_change
                .clone()
                .map(|VersionChange { run, from, to, saved_plan }| VersionChangeRecord { run, from, to, saved_plan }),
            last_result: upgrade.last_result.clone().map(|result| {
                let LastResult { from, to, succeeded, alerts, started_at, completed_at } = result;
                LastResultRecord { from, to, succeeded, alerts, started_at, completed_at }
            }),
            rollback_failed: upgrade.rollback_failed,
            earlier_versions: Some(upgrade.earlier_versions.clone()),
            unlisted_at: upgrade.unlisted_at,
            target_uid: upgrade.target_uid.clone(),
            workloads: upgrade.workloads.clone(),
            management_cluster: upgrade.management_cluster.clone(),
            held_by: upgrade.held_by.clone().map(|attempt| AttemptRecord::new(*attempt, false)),
        }
    }
}

impl From<UpgradeRecord> for Upgrade {
    fn from(mut record: UpgradeRecord) -> Self {
        let active = record.attempt.take_if(|attempt| attempt.stage != AttemptStage::Ended);
        let state = match active {
            Some(attempt) => record.take_in_flight_state(attempt),
            None => record.take_idle_state(),
        };
        let mut upgrade = Self::new(record.id, record.run, record.wave, record.to, None);
        upgrade.revision = record.revision;
        upgrade.listed = record.listed;
        upgrade.stuck_for = record.stuck_for;
        upgrade.released_at = record.released_at;
        upgrade.from = record.from;
        upgrade.path =
            UpgradePath { origin: record.path.origin, passed: record.path.passed, remaining: record.path.remaining };
        upgrade.running = record.running;
        upgrade.held = record.held;
        upgrade.driver_state = record.driver_state;
        upgrade.unconfirmed_image = record.unconfirmed_image;
        upgrade.warnings = record.warnings;
        upgrade.was_delayed = record.was_delayed;
        upgrade.fingerprint = record.fingerprint;
        upgrade.settings_hash = record.settings_hash;
        upgrade.orphan = record.orphan;
        upgrade.hook_withdrawal = record.hook_withdrawal;
        upgrade.last_change = record
            .last_change
            .map(|VersionChangeRecord { run, from, to, saved_plan }| VersionChange { run, from, to, saved_plan });
        upgrade.last_result = record.last_result.map(|result| {
            let LastResultRecord { from, to, succeeded, alerts, started_at, completed_at } = result;
            LastResult { from, to, succeeded, alerts, started_at, completed_at }
        });
        upgrade.rollback_failed = record.rollback_failed;
        upgrade.unlisted_at = record.unlisted_at;
        upgrade.target_uid = record.target_uid;
        upgrade.workloads = record.workloads;
        upgrade.management_cluster = record.management_cluster;
        upgrade.held_by = record.held_by.map(|attempt| Box::new(attempt.into()));
        let last_from = upgrade.last_change.iter().map(|last| last.from.clone());
        upgrade.earlier_versions = record.earlier_versions.unwrap_or_else(|| last_from.collect());
        upgrade.restored(state, record.attempt.map(Attempt::from), record.failure_accepted)
    }
}

impl UpgradeRecord {
    fn retry(&self) -> Option<Retry> {
        self.retry.map(|retry| Retry { repair: retry == RetryRecord::Repair, rerun: self.rerun })
    }

    fn rollback_request(&self, record: RollbackRecord) -> RollbackRequest {
        let last_to = || self.last_change.as_ref().map_or(&self.to, |last| &last.to).clone();
        let RollbackRecord { note, from, to, ignores_schedule, cause } = record;
        RollbackRequest { note, from: from.unwrap_or_else(last_to), to, ignores_schedule, cause }
    }

    fn failure_kind(&self) -> Option<FailureKind> {
        match self.phase {
            Phase::Failed => Some(FailureKind::Failed),
            Phase::RolledBack => Some(FailureKind::RolledBack),
            Phase::RollbackFailed => Some(FailureKind::RollbackFailed),
            _ => None,
        }
    }

    /// Takes the record's waits, without `fault`, which the state holds in a field of its own.
    fn take_waits(&mut self, fault: Option<&Wait>) -> Vec<Wait> {
        let mut waits = std::mem::take(&mut self.waits);
        if fault.is_some() && waits.first() == fault {
            waits.remove(0);
        }
        waits
    }

    fn take_in_flight_state(&mut self, attempt: AttemptRecord) -> UpgradeState {
        let slot = match (self.phase, attempt.parked) {
            (Phase::Deferred, _) => SlotState::Deferred,
            (_, true) => SlotState::WaveSlotOnly,
            (_, false) => SlotState::AllSlots,
        };
        let origin = match (self.failure_kind(), self.rollback.take()) {
            (Some(kind), _) => AttemptOrigin::Failure { kind, is_seen_moving: false },
            (None, Some(rollback)) => AttemptOrigin::Rollback(self.rollback_request(rollback)),
            (None, None) => AttemptOrigin::Upgrade(self.retry()),
        };
        let attempt = Attempt::from(attempt);
        let wait = self.take_waits(attempt.fault.as_ref()).pop();
        let next_rollback = self.next_rollback.take().map(|rollback| self.rollback_request(rollback));
        UpgradeState::InFlight(Box::new(ActiveAttempt { attempt, origin, slot, wait, next_rollback }))
    }

    /// The state of an upgrade that has no attempt in flight.
    fn take_idle_state(&mut self) -> UpgradeState {
        if self.phase == Phase::RollingBack
            && let Some(rollback) = self.rollback.take()
        {
            let rollback = Box::new(self.rollback_request(rollback));
            return UpgradeState::RollbackWaiting { waits: self.take_waits(rollback.cause.as_ref()), rollback };
        }
        let waits = self.take_waits(None);
        let omission = |reason, waits| UpgradeState::Omitted { reason, waits };
        let waiting = |stage, waits| UpgradeState::Waiting(Waiting { stage, waits, retry: self.retry() });
        match (self.phase, waits.first().map(|wait| wait.reason)) {
            (Phase::Pending, _) if self.path.is_at_hop => self.take_on_version_state(OnVersionCause::Upgraded, waits),
            (Phase::New, _) => waiting(WaitingStage::New, waits),
            (Phase::Pending | Phase::Upgrading | Phase::RollingBack, _) => waiting(WaitingStage::Pending, waits),
            (Phase::Deferred, _) => waiting(WaitingStage::Deferred, waits),
            (Phase::Upgraded, _) => self.take_on_version_state(OnVersionCause::Upgraded, waits),
            (Phase::UpToDate, _) => self.take_on_version_state(OnVersionCause::UpToDate, waits),
            (Phase::Skipped, Some(Reason::AheadOfTarget)) => omission(Omission::OnLaterVersion, waits),
            (Phase::Skipped, Some(Reason::NotFrom)) => omission(Omission::NotFrom, waits),
            (Phase::Skipped, Some(Reason::NoMatch)) => omission(Omission::NoMatch, waits),
            (Phase::Skipped, _) => omission(Omission::Skipped, waits),
            (Phase::Cancelled, Some(Reason::Removed)) => omission(Omission::Removed, waits),
            (Phase::Cancelled, _) => omission(Omission::Cancelled, waits),
            (Phase::Failed, Some(Reason::WindowBreached)) => omission(Omission::MissedWindow, waits),
            (Phase::Failed | Phase::RolledBack | Phase::RollbackFailed, _) => {
                UpgradeState::Failed(Box::new(UpgradeFailure {
                    kind: self.failure_kind().unwrap_or(FailureKind::Failed),
                    cause: waits
                        .into_iter()
                        .next()
                        .unwrap_or_else(|| Wait::new(Reason::Recalled, "the target was rolled back")),
                    follow_up: self.follow_up_stage.map(|stage| {
                        if stage == AttemptStage::RollingBack { FollowUp::RollBack } else { FollowUp::MarkFailed }
                    }),
                }))
            }
        }
    }

    /// `how` is used only for a record of format 4, which has no `health`.
    fn take_on_version_state(&mut self, how: OnVersionCause, waits: Vec<Wait>) -> UpgradeState {
        let mut on_version = OnVersion {
            how,
            is_at_hop: self.phase == Phase::Pending,
            health: TargetHealth::default(),
            soak_role: SoakRole::Counted,
            waits,
        };
        if let Some(HealthRecord { how, soak_role, instances, incident, incident_count, healthy_for }) =
            self.health.take()
        {
            let incident = incident.map(|IncidentRecord { since, cause, lasted, recovering_for }| Incident {
                since,
                cause,
                lasted,
                recovering_for,
            });
            on_version.how = how;
            on_version.soak_role = soak_role;
            on_version.health = TargetHealth { instances, incident, incident_count, healthy_for };
        }
        UpgradeState::OnVersion(Box::new(on_version))
    }
}
