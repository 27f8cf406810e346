//! The status of an OpenShift cluster outside an attempt, and what blocks an upgrade.

use kube::ResourceExt;

use super::{FAILURE_KEY, capacity::SpareCapacity, observation::OpenShiftObservation, silences::Silences};
use crate::domain::{
    reconcile::target_status::{TargetStatus, VersionPosition},
    types::wait::{Reason, Wait},
};

/// How many minor versions the kubelets may lag behind, and that only from one even minor version to the next.
const MAX_KUBELET_SKEW: u64 = 2;

impl OpenShiftObservation {
    pub fn target_status(&self) -> TargetStatus {
        let position = self.position();
        let from = if position == VersionPosition::OnVersion { self.to.clone() } else { self.previous_version() };
        let held_version = self.pools.iter().find_map(|pool| pool.held_version());
        let is_stale = self.pools_to_upgrade().any(|pool| pool.is_stale());
        TargetStatus {
            uid: self.cluster.uid().unwrap_or_default(),
            running: held_version.unwrap_or(from.clone()),
            instances: (!is_stale).then(|| self.instances()),
            set_to: self.cluster.status.desired.version.as_str().into(),
            set_by: self.request_manager(),
            blockers: if position == VersionPosition::OtherVersion { self.blockers() } else { Vec::new() },
            unhealthy: self.unhealthy(position),
            failure_annotation: self.annotations.failed.get(FAILURE_KEY).cloned(),
            held: self.held_change(),
            ..TargetStatus::healthy(position, &from)
        }
    }

    fn position(&self) -> VersionPosition {
        let since = self.history_entry().and_then(|entry| entry.started_time.0);
        if !self.is_accepted() {
            let is_pending = self.is_requested() && self.refusal().is_none();
            return if is_pending { VersionPosition::Moving { since } } else { VersionPosition::OtherVersion };
        }
        if !self.is_control_plane_done() || self.outdated_pools().any(|pool| pool.held_version().is_none()) {
            VersionPosition::Moving { since }
        } else if self.outdated_pools().next().is_some() {
            VersionPosition::Partway { since: None }
        } else {
            VersionPosition::OnVersion
        }
    }

    fn unhealthy(&self, position: VersionPosition) -> Option<Wait> {
        if let Some(message) = self.unhealthy_reason() {
            return Some(Wait::new(Reason::Unhealthy, message));
        }
        // A node that is down uses up its pool's maxUnavailable, and would stall the upgrade.
        // fleetup's own spare workers also unsettle their pool, but they are only joining.
        let has_spares = self.capacity.as_ref().is_some_and(SpareCapacity::has_spares);
        let unsettled = self.pools_to_upgrade().filter(|pool| !pool.spec.paused).find(|pool| match position {
            VersionPosition::OtherVersion if has_spares && !pool.is_control_plane() => pool.is_outdated(),
            VersionPosition::OtherVersion | VersionPosition::OnVersion => !pool.is_settled(),
            VersionPosition::Moving { .. } | VersionPosition::Partway { .. } => false,
        })?;
        let reason = if unsettled.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy };
        Some(Wait::new(reason, unsettled.summary()))
    }

    fn blockers(&self) -> Vec<Wait> {
        let status = &self.cluster.status;
        if let Some(requested) = self.pending_request() {
            let refusal =
                self.refusal().map(|refusal| format!(", which the cluster refuses ({refusal})")).unwrap_or_default();
            let message =
                format!("someone has requested {}{refusal}; wait, or run `oc adm upgrade --clear`", requested.name());
            return vec![Wait::new(Reason::Unhealthy, message)];
        }
        if !status.history.first().is_some_and(|entry| entry.is_completed()) || status.conditions.is_true("Progressing")
        {
            return vec![Wait::new(
                Reason::Unhealthy,
                format!("an upgrade to {} is in progress", status.desired.name()),
            )];
        }
        if self.current_version() == self.to {
            let message = format!("the cluster runs {} from another image: {}", self.to, status.desired.image);
            return vec![Wait::new(Reason::Invalid, message)];
        }
        let mut blockers: Vec<_> = self.update_blockers().chain(self.gates.blockers()).collect();
        blockers.extend(self.upgradeable_blocker());
        blockers.extend(self.skew_blocker());
        if let Some(pool) = self.pools.iter().find(|pool| pool.is_control_plane() && pool.spec.paused) {
            let message = format!("pool {} is paused, so no upgrade could finish; unpause it", pool.name_any());
            blockers.push(Wait::new(Reason::Unhealthy, message));
        }
        blockers.extend(self.capacity.as_ref().and_then(SpareCapacity::blocker));
        blockers.extend(self.silences.as_ref().and_then(Silences::read_failure));
        blockers
    }

    /// `Upgradeable=False` forbids leaving the minor version. An absent or `Unknown` condition allows that.
    pub fn not_upgradeable(&self) -> Option<Wait> {
        if self.is_patch_upgrade() {
            return None;
        }
        let condition = self.cluster.status.conditions.if_false("Upgradeable")?;
        Some(Wait::new(Reason::Unhealthy, format!("the cluster takes only patch upgrades while it has {condition}")))
    }

    /// `Upgradeable=False` is no blocker if its only known cause is an admin gate that the attempt will acknowledge.
    fn upgradeable_blocker(&self) -> Option<Wait> {
        let has_other_cause = self.cluster.spec.overrides.iter().any(|component| component.unmanaged)
            || self.operators.iter().any(|operator| operator.status.conditions.if_false("Upgradeable").is_some());
        if has_other_cause || self.gates.acknowledge().is_none() { self.not_upgradeable() } else { None }
    }

    /// Blocks a `controlPlaneOnly` upgrade that would leave the workers too many minor versions behind.
    fn skew_blocker(&self) -> Option<Wait> {
        let worker_version = match self.pools.iter().find_map(|pool| pool.held_version()) {
            Some(held) => held,
            None if self.keeps_pools_paused() => self.current_version(),
            None => return None,
        };
        let (major, minor) = worker_version.major_minor()?;
        let furthest = (major, minor.saturating_add(MAX_KUBELET_SKEW - minor % 2));
        if self.final_version.major_minor()? <= furthest || !worker_version.skips_minor_to(&self.final_version) {
            return None;
        }
        let message = format!(
            "controlPlaneOnly cannot keep workers on {worker_version} until {}: it reaches only as far as the next even minor",
            self.final_version
        );
        Some(Wait::new(Reason::Invalid, message))
    }
}
