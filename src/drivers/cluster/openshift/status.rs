//! Where an OpenShift cluster stands before an attempt, and what is against one.

use kube::ResourceExt;

use super::{cleanup, observation::View};
use crate::{
    domain::{
        reconcile::target_status::{Position, Survey},
        types::{
            version::Stream,
            wait::{Reason, Wait},
        },
    },
    drivers::common::annotations::manager_of,
};

/// How many minor versions a kubelet may lag, and only from one even minor to the next.
const MAX_SKEW: u64 = 2;

pub fn survey(view: &View) -> Survey {
    let position = position(view);
    let from = if position == Position::Arrived { view.to.clone() } else { view.previous() };
    let held_on = view.pools.iter().find_map(|pool| pool.held_on());
    Survey {
        uid: view.cluster.uid().unwrap_or_default(),
        running: held_on.unwrap_or(from.clone()),
        parts: (!view.pools_due().any(|pool| pool.is_stale())).then(|| view.parts()),
        set_to: view.cluster.status.desired.version.as_str().into(),
        set_by: manager_of(&view.cluster.metadata, &["f:spec", "f:desiredUpdate"]),
        blockers: if position == Position::Elsewhere { blockers(view) } else { Vec::new() },
        unhealthy: unhealthy(view, position),
        failed: view.marks.failed.get(cleanup::PART).cloned(),
        held: cleanup::held(view),
        ..Survey::plain(position, &from)
    }
}

fn position(view: &View) -> Position {
    let since = view.entry().and_then(|entry| entry.started_time.0);
    if !view.is_accepted() {
        return if view.is_requested() && view.refusal().is_none() {
            Position::Moving { since }
        } else {
            Position::Elsewhere
        };
    }
    if !view.is_control_plane_done() || view.pools_behind().any(|pool| pool.held_on().is_none()) {
        Position::Moving { since }
    } else if view.pools_behind().next().is_some() {
        Position::Partway { since: None }
    } else {
        Position::Arrived
    }
}

fn unhealthy(view: &View, position: Position) -> Option<Wait> {
    let invalid =
        view.cluster.status.conditions.if_true("Invalid").map(|invalid| format!("the ClusterVersion has {invalid}"));
    // A node that is down uses up its pool's maxUnavailable, and would stall the upgrade. Our spares only join.
    let has_spares = view.capacity.as_ref().is_some_and(|capacity| capacity.release().is_some());
    let unsettled = view.pools_due().filter(|pool| !pool.spec.paused).find(|pool| match position {
        Position::Elsewhere if has_spares && !pool.is_control_plane() => pool.is_outdated(),
        Position::Elsewhere | Position::Arrived => !pool.is_settled(),
        Position::Moving { .. } | Position::Partway { .. } => false,
    });
    match (view.trouble().or(invalid), unsettled) {
        (Some(trouble), _) => Some(Wait::new(Reason::Unhealthy, trouble)),
        (None, pool) => pool.map(|pool| {
            Wait::new(if pool.is_stale() { Reason::StaleStatus } else { Reason::Unhealthy }, pool.summary())
        }),
    }
}

fn blockers(view: &View) -> Vec<Wait> {
    let status = &view.cluster.status;
    let busy = |message: String| vec![Wait::new(Reason::Unhealthy, message)];
    if let Some(asked) = view.request() {
        let refusal = view.refusal().map(|refusal| format!(", which it refuses ({refusal})")).unwrap_or_default();
        return busy(format!(
            "someone has asked it for {}{refusal}; wait, or run `oc adm upgrade --clear`",
            asked.name()
        ));
    }
    if !status.history.first().is_some_and(|entry| entry.is_completed()) || status.conditions.is_true("Progressing") {
        return busy(format!("an upgrade to {} is in progress", status.desired.name()));
    }
    if view.current() == view.to {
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
pub fn not_upgradeable(view: &View) -> Option<Wait> {
    let condition = view.cluster.status.conditions.if_false("Upgradeable").filter(|_| view.stream() != Stream::Z)?;
    Some(Wait::new(Reason::Unhealthy, format!("it takes only patch upgrades while it has {condition}")))
}

/// The condition is passed over while the only cause in sight is a gate that the attempt will acknowledge.
fn upgradeable(view: &View) -> Option<Wait> {
    let has_other_cause = view.cluster.spec.overrides.iter().any(|it| it.unmanaged)
        || view.operators.iter().any(|operator| operator.status.conditions.if_false("Upgradeable").is_some());
    not_upgradeable(view).filter(|_| has_other_cause || view.gates.acknowledge().is_none())
}

fn skew(view: &View) -> Option<Wait> {
    let workers =
        view.pools.iter().find_map(|pool| pool.held_on()).or(view.keeps_pools_paused().then(|| view.current()))?;
    let ((major, minor), end) = workers.minor().zip(view.end.minor())?;
    let furthest = (major, minor.saturating_add(MAX_SKEW - minor % 2));
    let message = format!(
        "controlPlaneOnly cannot keep workers on {workers} until {}: it reaches only as far as the next even minor",
        view.end
    );
    (end > furthest && workers.jumps_to(&view.end)).then(|| Wait::new(Reason::Invalid, message))
}
