//! Putting back what an attempt changed on its way, and naming what is left.

use kube::ResourceExt;
use serde_json::json;

use super::{api::MachineConfigPool, observation::OpenShiftObservation, request::RequestState};
use crate::{
    domain::{
        reconcile::target_status::HeldChange,
        types::{
            names::short_list,
            wait::{Reason, Wait},
        },
    },
    drivers::{AttemptContext, CleanupAction},
    k8s::write::Write,
};

/// What a failed version is recorded under.
pub const PART: &str = "release";

pub fn tidy(view: &OpenShiftObservation, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
    if view.cluster.metadata.uid.as_deref() != Some(goal.target_uid) {
        return None;
    }
    let is_at_work = match view.request_state() {
        Some(RequestState::Unanswered | RequestState::Loading(_)) => true,
        // A backup that has outlasted the deadline is stuck.
        Some(RequestState::BackingUp(_)) => !failed,
        Some(RequestState::Overdue | RequestState::Refused(_)) | None => false,
    };
    if is_at_work {
        let message = format!("the cluster may be at work on {}, so the request is followed to its answer", view.to);
        return Some(CleanupAction::Await(Wait::new(Reason::InProgress, message)));
    }
    let pool = || {
        view.pools
            .iter()
            .find(|pool| pool.has_pause_annotation() && may_unpause(view, pool))
            .map(MachineConfigPool::unpause)
    };
    let silence = || view.silences.as_ref()?.remove().map(CleanupAction::write);
    let spare = || view.capacity.as_ref()?.release();
    let write = withdraw(view, goal, failed)
        .map(CleanupAction::write)
        .or_else(silence)
        .or_else(|| pool().or_else(spare).map(CleanupAction::write));
    let wait = || view.capacity.as_ref().and_then(|it| it.lingering()).or_else(|| view.silences.as_ref()?.unreadable());
    write.or_else(|| wait().map(CleanupAction::Await))
}

/// A request that stayed in the spec could be accepted later, at any hour.
fn withdraw(view: &OpenShiftObservation, goal: &AttemptContext<'_>, failed: bool) -> Option<Write> {
    let (mut marks, is_standing) = (view.annotations.clone(), view.is_requested() && !view.is_accepted());
    // An accepted release is in the cluster's own history, and is never asked for twice.
    if (failed && is_standing) || (!failed && view.is_accepted()) {
        marks.set_failed(PART, goal, failed);
    }
    let mut body = json!({"metadata": {"annotations": marks.merge_patch()}});
    if is_standing {
        body["spec"] = json!({"desiredUpdate": null});
        return Some(Write::merge(view.cluster.as_ref(), body, format!("withdraw the request for {}", view.to)));
    }
    (marks != view.annotations).then(|| Write::merge(view.cluster.as_ref(), body, "remove fleetup's marks".into()))
}

/// Whether that moves no node, now or as an upgrade goes on.
fn may_unpause(view: &OpenShiftObservation, pool: &MachineConfigPool) -> bool {
    let is_meant = view.keeps_pools_paused() && view.is_accepted();
    !pool.spec.paused || (view.is_steady() && !pool.is_outdated() && !pool.is_stale() && !is_meant)
}

pub fn held(view: &OpenShiftObservation) -> Option<HeldChange> {
    let pools: Vec<_> = view.pools.iter().filter(|pool| pool.held_version().is_some()).collect();
    let paused = (!pools.is_empty()).then(|| {
        format!(
            "fleetup keeps these pools paused until the last hop: {}",
            short_list(pools.iter().map(|pool| pool.name_any()))
        )
    });
    let spares = view
        .capacity
        .as_ref()
        .and_then(|it| it.release())
        .map(|_| "fleetup's spare workers are still there".to_owned());
    let silences =
        view.silences.as_ref().and_then(|it| it.remove()).map(|_| "fleetup's silences are still active".to_owned());
    let releasable = spares.is_some() || silences.is_some() || pools.iter().any(|pool| may_unpause(view, pool));
    let all: Vec<_> = [paused, spares, silences].into_iter().flatten().collect();
    (!all.is_empty()).then(|| HeldChange { message: all.join("; "), releasable })
}
