//! The result of preflight for one target, and the request to start that follows from the result.

use std::{collections::HashMap, sync::Arc, time::Duration};

use serde_json::Value;

use super::{StartDecision, target_status::TargetStatus};
use crate::domain::{
    admission::{GateQuery, GateStatus},
    hooks::{Hook, withdrawal},
    schedule::Operation,
    spec::fleet::UpgradeSpec,
    types::{
        cluster_identity::ManagementCluster,
        image_digests::UnconfirmedImage,
        names::UpgradeId,
        version::{Stream, Version},
        wait::Wait,
    },
    upgrade::{Upgrade, orphan::OrphanEvidence},
};

/// Everything that one probe has found out about one target.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PreflightResult {
    /// `None` if the target could not be read; `blockers` then says why.
    pub status: Option<TargetStatus>,
    /// The hops that the target has yet to leave. `status` is relative to the first hop, if there is one.
    pub remaining_hops: Vec<Version>,
    /// See [`Upgrade::driver_state`] and [`Upgrade::warnings`].
    pub driver_state: Option<String>,
    pub warnings: Vec<String>,
    /// The warnings that are about findings which a waiver lets pass.
    pub waived: Vec<String>,
    /// What the upgrade would do, if its driver can tell. Only `fleetup plan` shows this, and it is not stored.
    pub planned_changes: Vec<String>,
    /// Set if the upgrade is the placeholder of a selector that matches nothing in this cluster.
    pub no_match: Option<Wait>,
    /// Problems with reachability, permissions and settings.
    pub blockers: Vec<Wait>,
    /// See [`Upgrade::unconfirmed_image`]. `blockers` has the details.
    pub unconfirmed_image: Option<UnconfirmedImage>,
    /// Checks that do not pass.
    pub unhealthy: Vec<Wait>,
    /// For an upgraded target: checks whose workloads lack pods or are rolling out, with nothing failing. That is
    /// churn, not a fault.
    pub progressing: Vec<Wait>,
    /// Set while a check is running and has no result that is recent enough to start an upgrade or to judge health.
    pub awaited_check: Option<Wait>,
    /// A check has no result at all yet, not even an old one.
    pub lacks_check_result: bool,
    /// A routine probe found the upgraded target unchanged, so `status` is `None` and only the check results are new.
    pub is_unchanged: bool,
    /// The probe has left out what only a start needs, such as the Lease and the permissions, so no attempt may begin.
    pub is_status_only: bool,
    /// Another attempt holds the target's Lease.
    pub locked: Option<Wait>,
    pub orphan_evidence: Option<OrphanEvidence>,
    /// See [`Upgrade::target_uid`] and [`Upgrade::management_cluster`].
    pub target_uid: Option<Arc<str>>,
    pub management_cluster: Option<Box<ManagementCluster>>,
    /// See [`crate::domain::upgrade::attempt::Attempt::job`].
    pub job: Value,
    /// The hooks for the next attempt. Their settings are in `job`.
    pub hooks: Vec<Hook>,
    /// Why a hook could not start. That blocks an upgrade, and never a rollback.
    pub hook_blocker: Option<Wait>,
    /// Changes when the driver's settings or the connection do.
    pub fingerprint: String,
    /// The alerts that fired during the last attempt, if they could not be read when the attempt ended and can be read
    /// now.
    pub alerts: Option<Vec<String>>,
}

/// The request that asks the schedule and Admission whether one upgrade may start, made after its preflight.
#[derive(Clone, Debug)]
pub struct StartRequest {
    pub spec: UpgradeSpec,
    pub query: GateQuery,
    stream: Stream,
    /// `startWithin` does not apply to a retry: a person who retries wants the upgrade now, however late that is.
    may_be_late: bool,
    /// See [`withdrawal::HookWithdrawal::window_overrun`].
    window_overrun: Option<Duration>,
}

impl PreflightResult {
    /// Replaces the first forbidden read with the result of the permission review, which names every missing
    /// permission.
    pub fn apply_permission_review(&mut self, review: Option<Wait>) {
        if let Some(wait) = review {
            self.blockers.retain(|blocker| blocker.reason != wait.reason);
            self.blockers.insert(0, wait);
        }
    }
}

impl StartRequest {
    /// `upgrades` has one upgrade for each spec, in the same order.
    pub fn for_all(
        specs: &[UpgradeSpec],
        upgrades: &[Arc<Upgrade>],
        preflights: &HashMap<UpgradeId, PreflightResult>,
    ) -> Vec<Self> {
        specs.iter().zip(upgrades).map(|(spec, upgrade)| Self::new(spec, upgrade, preflights.get(&spec.id))).collect()
    }

    pub fn new(spec: &UpgradeSpec, upgrade: &Upgrade, preflight: Option<&PreflightResult>) -> Self {
        let status = preflight.and_then(|preflight| preflight.status.as_ref());
        let hop = preflight.and_then(|preflight| preflight.remaining_hops.first()).unwrap_or(&upgrade.to);
        let stream = match status {
            Some(status) if upgrade.rollback().is_none() => status.from.stream_to(hop),
            Some(_) | None => upgrade.stream(),
        };
        Self {
            query: GateQuery { id: spec.id.clone(), run: spec.run, operation: upgrade.operation() },
            stream,
            may_be_late: upgrade.retry().is_some(),
            window_overrun: upgrade.hook_withdrawal.as_ref().and_then(|withdrawal| withdrawal.window_overrun()),
            spec: spec.clone(),
        }
    }

    /// Combines Admission's answer to [`Self::query`] with the schedule.
    pub fn decision(&self, admission: GateStatus, now: jiff::Timestamp) -> StartDecision {
        let opened_at = if self.may_be_late { None } else { admission.opened_at };
        let mut timing = self.spec.timing(self.query.operation, self.stream, opened_at, now);
        if let Some(took) = self.window_overrun
            && self.query.operation == Operation::Upgrade
            && self.spec.schedule.are_windows_shorter_than(took, self.stream, now)
        {
            timing.missed_deadline = Some(withdrawal::window_too_short(took));
        }
        StartDecision { spec: self.spec.clone(), timing, admission }
    }
}
