//! All that the Validator found out about one target.

use std::{collections::HashMap, sync::Arc};

use serde_json::Value;

use super::{StartDecision, target_status::TargetStatus};
use crate::domain::{
    admission::{GateQuery, GateStatus},
    spec::fleet::UpgradeSpec,
    types::{
        cluster_identity::ManagementCluster,
        names::UpgradeId,
        version::{Stream, Version},
        wait::Wait,
    },
    upgrade::{Upgrade, orphan::OrphanEvidence},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PreflightResult {
    /// `None` if the target could not be read; `blockers` then says why.
    pub status: Option<TargetStatus>,
    /// The stops that it has yet to leave. The survey is towards the first, if there is one.
    pub remaining_hops: Vec<Version>,
    /// See [`Upgrade::driver_state`] and [`Upgrade::warnings`].
    pub driver_state: Option<String>,
    pub warnings: Vec<String>,
    /// The upgrade stands for a selector, which matches nothing here.
    pub no_match: Option<Wait>,
    /// Reachability, permissions and settings.
    pub blockers: Vec<Wait>,
    /// Checks that do not pass.
    pub unhealthy: Vec<Wait>,
    /// For an upgraded target: checks whose workloads lack pods or are rolling out, with nothing failing. That is churn.
    pub progressing: Vec<Wait>,
    /// A check is running, and has no result yet that is recent enough for a start or a verdict.
    pub awaited_check: Option<Wait>,
    /// A routine probe found the upgraded target as it last was, so there is no `survey`, and only the checks are news.
    pub is_unchanged: bool,
    /// Another attempt holds the target's Lease.
    pub locked: Option<Wait>,
    pub orphan_evidence: Option<OrphanEvidence>,
    /// See [`Upgrade::target_uid`] and [`Upgrade::management_cluster`].
    pub target_uid: Option<Arc<str>>,
    pub management_cluster: Option<Box<ManagementCluster>>,
    /// See [`crate::domain::upgrade::attempt::Attempt::job`].
    pub job: Value,
    /// Changes when the driver's settings or the connection do.
    pub fingerprint: String,
    /// Those that fired during the last attempt, if they could not be read at its end and now could.
    pub alerts: Option<Vec<String>>,
}

/// What is put to the clock and to Admission about one upgrade, after a look at it.
#[derive(Clone, Debug)]
pub struct StartRequest {
    pub spec: UpgradeSpec,
    pub query: GateQuery,
    stream: Stream,
    /// A person who asks for another try means now, however late that is.
    may_be_late: bool,
}

impl PreflightResult {
    /// Takes the review of permissions, which names all that is missing, in place of the first read that was refused.
    pub fn apply_permission_review(&mut self, review: Option<Wait>) {
        if let Some(wait) = review {
            self.blockers.retain(|blocker| blocker.reason != wait.reason);
            self.blockers.insert(0, wait);
        }
    }
}

impl StartRequest {
    /// `upgrades` has one for each entry.
    pub fn for_all(
        entries: &[UpgradeSpec],
        upgrades: &[Arc<Upgrade>],
        findings: &HashMap<UpgradeId, PreflightResult>,
    ) -> Vec<Self> {
        entries
            .iter()
            .zip(upgrades)
            .map(|(entry, upgrade)| Self::new(entry, upgrade, findings.get(&entry.id)))
            .collect()
    }

    pub fn new(entry: &UpgradeSpec, upgrade: &Upgrade, finding: Option<&PreflightResult>) -> Self {
        let survey = finding.and_then(|finding| finding.status.as_ref()).filter(|_| upgrade.rollback().is_none());
        let hop = finding.and_then(|finding| finding.remaining_hops.first()).unwrap_or(&upgrade.to);
        Self {
            query: GateQuery { id: entry.id.clone(), run: entry.run, operation: upgrade.operation() },
            stream: survey.map_or_else(|| upgrade.stream(), |survey| survey.from.stream_to(hop)),
            may_be_late: upgrade.retry().is_some(),
            spec: entry.clone(),
        }
    }

    pub fn decision(&self, answer: GateStatus, now: jiff::Timestamp) -> StartDecision {
        let opened_at = answer.opened_at.filter(|_| !self.may_be_late);
        StartDecision { timing: self.spec.timing(self.query.operation, self.stream, opened_at, now), admission: answer }
    }
}
