//! Cleanup after an attempt on an OpenShift cluster: the request, the silences, the paused pools and the spare workers.

use kube::ResourceExt;
use serde_json::json;

use super::{
    FAILURE_KEY, api::MachineConfigPool, capacity::SpareCapacity, observation::OpenShiftObservation,
    request::RequestState, silences::Silences,
};
use crate::{
    domain::{
        reconcile::target_status::HeldChange,
        types::{
            names::short_list,
            wait::{Reason, Wait},
        },
    },
    drivers::{AttemptContext, CleanupAction, common::annotations::REMOVE_ANNOTATIONS},
    k8s::write::Write,
};

impl OpenShiftObservation {
    /// The next cleanup action, or `None` when cleanup is complete.
    pub fn next_cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        if self.cluster.metadata.uid.as_deref() != Some(context.target_uid) {
            return None;
        }
        let may_be_processing = match self.request_state() {
            Some(RequestState::Unanswered | RequestState::Loading(_)) => true,
            // A backup that has outlasted the deadline is stuck.
            Some(RequestState::BackingUp(_)) => !failed,
            Some(RequestState::Overdue | RequestState::Refused(_)) | None => false,
        };
        if may_be_processing {
            let message =
                format!("the cluster may be processing the request for {}, so fleetup waits for its answer", self.to);
            return Some(CleanupAction::Await(Wait::new(Reason::InProgress, message)));
        }
        if let Some(write) = self.clean_cluster_version(context, failed) {
            return Some(CleanupAction::write(write));
        }
        if let Some(effect) = self.silences.as_ref().and_then(Silences::remove_next) {
            return Some(CleanupAction::write(effect));
        }
        if let Some(pool) = self.pools.iter().find(|pool| pool.has_pause_annotation() && self.may_unpause(pool)) {
            return Some(CleanupAction::write(pool.unpause()));
        }
        if let Some(write) = self.capacity.as_ref().and_then(SpareCapacity::delete_spare) {
            return Some(CleanupAction::write(write));
        }
        let removal = self.capacity.as_ref().and_then(SpareCapacity::removal_wait);
        removal.or_else(|| self.silences.as_ref()?.read_failure()).map(CleanupAction::Await)
    }

    /// Updates the annotations, and withdraws a request that was not accepted. A request that stayed in the spec could
    /// be accepted later, outside any window.
    fn clean_cluster_version(&self, context: &AttemptContext<'_>, failed: bool) -> Option<Write> {
        let is_pending = self.is_requested() && !self.is_accepted();
        let mut annotations = self.annotations.clone();
        // An accepted release is not marked as failed: it is in the cluster's own history, and is never
        // requested twice.
        if (failed && is_pending) || (!failed && self.is_accepted()) {
            annotations.set_failed(FAILURE_KEY, context, failed);
        }
        let mut body = json!({"metadata": {"annotations": annotations.merge_patch()}});
        if is_pending {
            body["spec"] = json!({"desiredUpdate": null});
            return Some(Write::merge(self.cluster.as_ref(), body, format!("withdraw the request for {}", self.to)));
        }
        (annotations != self.annotations).then(|| Write::merge(self.cluster.as_ref(), body, REMOVE_ANNOTATIONS.into()))
    }

    /// Whether unpausing the pool would update no node, now or as a running upgrade continues.
    fn may_unpause(&self, pool: &MachineConfigPool) -> bool {
        let must_stay_paused = self.keeps_pools_paused() && self.is_accepted();
        !pool.spec.paused || (self.is_steady() && !pool.is_outdated() && !pool.is_stale() && !must_stay_paused)
    }

    /// Describes the paused pools, spare workers and silences that fleetup has left, for the target's status.
    pub fn held_change(&self) -> Option<HeldChange> {
        let paused_pools: Vec<_> = self.pools.iter().filter(|pool| pool.held_version().is_some()).collect();
        let has_spares = self.capacity.as_ref().is_some_and(SpareCapacity::has_spares);
        let has_silences = self.silences.as_ref().and_then(Silences::remove_next).is_some();
        let mut messages = Vec::new();
        if !paused_pools.is_empty() {
            let names = short_list(paused_pools.iter().map(|pool| pool.name_any()));
            messages.push(format!("fleetup keeps these pools paused until the last hop: {names}"));
        }
        if has_spares {
            messages.push("fleetup's spare workers are still there".to_owned());
        }
        if has_silences {
            messages.push("fleetup's silences are still active".to_owned());
        }
        let releasable = has_spares || has_silences || paused_pools.iter().any(|pool| self.may_unpause(pool));
        (!messages.is_empty()).then(|| HeldChange { message: messages.join("; "), releasable })
    }
}
