//! Where an OpenShift cluster stands before an attempt, and what is against one.

use kube::ResourceExt;

use super::{cleanup, observation::OpenShiftObservation};
use crate::{
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            version::Stream,
            wait::{Reason, Wait},
        },
    },
    drivers::common::annotations::field_manager,
};

/// How many minor versions a kubelet may lag, and only from one even minor to the next.
const MAX_SKEW: u64 = 2;

pub fn survey(view: &OpenShiftObservation) -> TargetStatus {
    let position = position(view);
    let from = if position == VersionPosition::Arrived { view.to.clone() } else { view.previous_version() };
    let held_on = view.pools.iter().find_map(|pool| pool.held_version());
    TargetStatus {
        uid: view.cluster.uid().unwrap_or_default(),
        running: held_on.unwrap_or(from.clone()),
        instances: (!view.pools_to_upgrade().any(|pool| pool.is_stale())).then(|| view.instances()),
        set_to: view.cluster.status.desired.version.as_str().into(),
        set_by: field_manager(&view.cluster.metadata, &["f:spec", "f:desiredUpdate"]),
        blockers: if position == VersionPosition::OtherVersion { blockers(view) } else { Vec::new() },
        unhealthy: unhealthy(view, position),
        failure_annotation: view.annotations.failed.get(cleanup::PART).cloned(),
        held: cleanup::held(view),
        ..TargetStatus::healthy(position, &from)
    }
}

fn position(view: &OpenShiftObservation) -> VersionPosition {
    let since = view.history_entry().and_then(|entry| entry.started_time.0);
    if !view.is_accepted() {
        return if view.is_requested() && view.refusal().is_none() {
            VersionPosition::Moving { since }
        } else {
            VersionPosition::OtherVersion
        };
    }
    if !view.is_control_plane_done() || view.outdated_pools().any(|pool| pool.held_version().is_none()) {
        VersionPosition::Moving { since }
    } else if view.outdated_pools().next().is_some() {
        VersionPosition::Partway { since: None }
    } else {
        VersionPosition::Arrived
    }
}

fn unhealthy(view: &OpenShiftObservation, position: VersionPosition) -> Option<Wait> {
    let invalid =
        view.cluster.status.conditions.if_true("Invalid").map(|invalid| format!("the ClusterVersion has {invalid}"));
    // A node that is down uses up its pool's maxUnavailable, and would stall the upgrade. Our spares only join.
    let has_spares = view.capacity.as_ref().is_some_and(|capacity| capacity.release().is_some());
    let unsettled = view.pools_to_upgrade().filter(|pool| !pool.spec.paused).find(|pool| match position {
        VersionPosition::OtherVersion if has_spares && !pool.is_control_plane() => pool.is_outdated(),
        VersionPosition::OtherVersion | VersionPosition::Arrived => !pool.is_settled(),
        VersionPosition::Moving { .. } | VersionPosition::Partway { .. } => false,
    });
    match (view.reported_problem().or(invalid), unsettled) {
        (Some(trouble), _) => Some(Wait::new(Reason::Unhealthy, trouble)),
        (None, pool) => pool.map(|pool| {
            Wait::new(if pool.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy }, pool.summary())
        }),
    }
}

fn blockers(view: &OpenShiftObservation) -> Vec<Wait> {
    let status = &view.cluster.status;
    let busy = |message: String| vec![Wait::new(Reason::Unhealthy, message)];
    if let Some(asked) = view.pending_request() {
        let refusal = view.refusal().map(|refusal| format!(", which it refuses ({refusal})")).unwrap_or_default();
        return busy(format!(
            "someone has asked it for {}{refusal}; wait, or run `oc adm upgrade --clear`",
            asked.name()
        ));
    }
    if !status.history.first().is_some_and(|entry| entry.is_completed()) || status.conditions.is_true("Progressing") {
        return busy(format!("an upgrade to {} is in progress", status.desired.name()));
    }
    if view.current_version() == view.to {
        return vec![Wait::new(
            Reason::Invalid,
            format!("it runs {} from another image: {}", view.to, status.desired.image),
        )];
    }
    let paused = view.pools.iter().find(|pool| pool.is_control_plane() && pool.spec.paused);
    let paused = paused.map(|pool| {
        Wait::new(Reason::Unhealthy, format!("pool {} is paused, so no upgrade could end", pool.name_any()))
    });
    let capacity = view.capacity.as_ref().and_then(|capacity| capacity.blocker());
    let silences = view.silences.as_ref().and_then(|silences| silences.unreadable());
    let others = [upgradeable(view), skew(view), paused, capacity, silences].into_iter().flatten();
    view.offer_blockers().chain(view.gates.blockers()).chain(others).collect()
}

/// `Upgradeable=False` is about leaving the minor version. Absent and Unknown both allow that.
pub fn not_upgradeable(view: &OpenShiftObservation) -> Option<Wait> {
    let condition = view.cluster.status.conditions.if_false("Upgradeable").filter(|_| view.stream() != Stream::Z)?;
    Some(Wait::new(Reason::Unhealthy, format!("it takes only patch upgrades while it has {condition}")))
}

/// The condition is passed over while the only cause in sight is a gate that the attempt will acknowledge.
fn upgradeable(view: &OpenShiftObservation) -> Option<Wait> {
    let has_other_cause = view.cluster.spec.overrides.iter().any(|it| it.unmanaged)
        || view.operators.iter().any(|operator| operator.status.conditions.if_false("Upgradeable").is_some());
    not_upgradeable(view).filter(|_| has_other_cause || view.gates.acknowledge().is_none())
}

fn skew(view: &OpenShiftObservation) -> Option<Wait> {
    let workers = view
        .pools
        .iter()
        .find_map(|pool| pool.held_version())
        .or(view.keeps_pools_paused().then(|| view.current_version()))?;
    let ((major, minor), end) = workers.major_minor().zip(view.final_version.major_minor())?;
    let furthest = (major, minor.saturating_add(MAX_SKEW - minor % 2));
    let message = format!(
        "controlPlaneOnly cannot keep workers on {workers} until {}: it reaches only as far as the next even minor",
        view.final_version
    );
    (end > furthest && workers.skips_minor_to(&view.final_version)).then(|| Wait::new(Reason::Invalid, message))
}
