//! The next step of an attempt on an OpenShift cluster: prepare, request, control plane, workers.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{api::ClusterOperator, observation::OpenShiftObservation, request::RequestState, status::not_upgradeable};
use crate::{
    domain::{
        types::{
            names::short_list,
            step::{Step, StepProgress},
            wait::{Reason, Wait},
        },
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, common::annotations::field_manager},
    k8s::write::Write,
};

pub fn next(view: &OpenShiftObservation, goal: &AttemptContext<'_>) -> Action {
    if view.cluster.metadata.uid.as_deref() != Some(goal.target_uid) {
        return Action::TargetGone(Wait::new(Reason::Invalid, "the kubeconfig now leads to another cluster"));
    }
    if view.is_accepted() {
        return follow(view, goal);
    }
    if let Some(answer) = view.request_state() {
        return requested(view, answer);
    }
    if !goal.has_started {
        return prepare(view);
    }
    let who = field_manager(&view.cluster.metadata, &["f:spec", "f:desiredUpdate"]).unwrap_or("someone".into());
    let what = match &view.cluster.spec.desired_update {
        Some(asked) => format!("{who} has asked for {} instead", asked.name()),
        None => "someone has withdrawn the request".into(),
    };
    Action::Report(TargetState::ChangedExternally(Wait::new(
        Reason::Reverted,
        format!("{what}; fleetup does not fight over it"),
    )))
}

/// What is cheap and may yet stop the upgrade comes first.
fn prepare(view: &OpenShiftObservation) -> Action {
    let preparing = |wait: Wait| Action::AwaitPreparation(Wait::new(Reason::InProgress, wait.message));
    if let Some(write) = view.change_channel() {
        return Action::prepare(write);
    }
    let image = match view.image() {
        Ok(image) => image,
        Err(wait) => return preparing(wait),
    };
    if view.may_list_late {
        return Action::AwaitPreparation(Wait::new(
            Reason::InProgress,
            format!("the channel may yet list {} with risks", view.to),
        ));
    }
    if let Some(write) = view.gates.acknowledge() {
        return Action::prepare(write);
    }
    if let Some(wait) = not_upgradeable(view) {
        return preparing(wait);
    }
    if let Some(step) =
        view.capacity.as_ref().filter(|_| !view.keeps_pools_paused()).and_then(|capacity| capacity.reserve())
    {
        return step;
    }
    let mut workers = view.pools.iter().filter(|pool| view.keeps_pools_paused() && !pool.is_control_plane());
    let pause = workers.find(|pool| !pool.spec.paused).map(|pool| pool.pause(&view.current_version()));
    if let Some(pause) = pause {
        return Action::prepare(pause);
    }
    view.silence().map_or_else(|| Action::start(request(view, image)), Action::prepare)
}

/// All four keys are sent, as `oc` does, so that no earlier `force` or `architecture` is left.
fn request(view: &OpenShiftObservation, image: &str) -> Write {
    let update = json!({"version": view.to, "image": image, "force": false, "architecture": ""});
    Write::merge(view.cluster.as_ref(), json!({"spec": {"desiredUpdate": update}}), format!("request {}", view.to))
}

/// Only what is `Unheard` is taken back when the window closes.
fn requested(view: &OpenShiftObservation, answer: RequestState<'_>) -> Action {
    let (to, status) = (&view.to, &view.cluster.status);
    let is_stale = status.observed_generation < view.cluster.metadata.generation.unwrap_or_default();
    match answer {
        RequestState::Unanswered if is_stale => Action::Report(TargetState::Stale(format!(
            "the cluster-version operator may be pulling {to}, and says nothing for up to 4 minutes meanwhile"
        ))),
        RequestState::Unanswered => Action::working(format!("{to} is requested, and not accepted yet")),
        RequestState::Overdue if is_stale => {
            Action::AwaitPickup(TargetState::Stale("the cluster-version operator has not seen the request".into()))
        }
        RequestState::Overdue => Action::AwaitPickup(TargetState::Working(Wait::new(
            Reason::InProgress,
            format!("{to} is requested, and not accepted yet"),
        ))),
        RequestState::Loading(condition) => Action::working(format!("the cluster is taking {to} up: {condition}")),
        RequestState::BackingUp(condition) => {
            Action::working(format!("the cluster backs etcd up before it takes {to}: {condition}"))
        }
        RequestState::Refused(refusal) => Action::AwaitPickup(TargetState::Faulty(Wait::new(
            Reason::Refused,
            format!("the cluster refuses {to}: {refusal}"),
        ))),
    }
}

fn follow(view: &OpenShiftObservation, goal: &AttemptContext<'_>) -> Action {
    let held = view.pools_to_upgrade().find(|pool| pool.held_version().is_some());
    if let Some(pool) = held.filter(|_| view.is_control_plane_done()) {
        let other = view.pending_request().map(|asked| format!("someone has asked it for {}", asked.name()));
        return match view.reported_problem().or(other) {
            Some(why) => Action::Report(TargetState::Working(Wait::new(
                Reason::ClusterFailing,
                format!("{why}; its workers stay paused"),
            ))),
            None => Action::advance(pool.unpause()),
        };
    }
    let standing = standing(view);
    let is_helped = !goal.is_watch_only && segment(view) != Step::Verification;
    if is_helped {
        if let Some(removal) = view.drains.force() {
            return Action::write(removal);
        }
        if let Some(silence) = view.silence() {
            return Action::write(silence);
        }
    }
    Action::Report(standing)
}

fn standing(view: &OpenShiftObservation) -> TargetState {
    let unsettled =
        || view.outdated_pools().chain(view.pools_to_upgrade().filter(|pool| !pool.spec.paused && !pool.is_settled()));
    let (reason, mut message) = if !view.is_control_plane_done() {
        let slow = view.cluster.status.conditions.get("Failing").filter(|it| it.status == "Unknown");
        let behind: Vec<_> = view.operators.iter().filter(|it| !is_updated(it, view)).map(|it| it.name_any()).collect();
        let behind = if behind.is_empty() { "its nodes".into() } else { short_list(behind) };
        let slow = slow.map(|condition| format!("; {condition}")).unwrap_or_default();
        (Reason::InProgress, format!("the control plane is moving, and waits for {behind}{slow}"))
    } else if let Some(pool) = unsettled().find(|pool| !pool.spec.paused) {
        if pool.is_stale() {
            return TargetState::Stale(format!(
                "the machine-config operator has not seen a change to pool {}",
                pool.name_any()
            ));
        }
        // With the release on every node, a pool is unsettled only because nodes come and go.
        let has_release = view.outdated_pools().next().is_none() && !view.pools.any_rolling();
        if has_release && view.reported_problem().is_none() && !unsettled().any(|pool| pool.is_stale()) {
            return TargetState::Done { instances: view.instances() };
        }
        (Reason::InProgress, format!("{}, on {}", pool.summary(), pool.status.configuration.name))
    } else if let Some(pool) = unsettled().next() {
        (Reason::PoolPaused, format!("pool {} is paused, and not by fleetup; unpause it to finish", pool.name_any()))
    } else if let Some(trouble) = view.reported_problem() {
        return TargetState::Working(Wait::new(Reason::ClusterFailing, trouble));
    } else {
        return TargetState::Done { instances: view.instances() };
    };
    if !view.drains.stalled.is_empty() {
        message = format!("{message}; the drain has stalled on {}", short_list(&view.drains.stalled));
    }
    // Trouble often clears by itself, so it fails nothing before the deadline.
    TargetState::Working(match view.reported_problem() {
        Some(trouble) => Wait::new(Reason::ClusterFailing, format!("{trouble}; {message}")),
        None => Wait::new(reason, message),
    })
}

fn is_updated(operator: &ClusterOperator, view: &OpenShiftObservation) -> bool {
    operator.status.versions.iter().any(|operand| operand.name == "operator" && operand.version == view.to.as_str())
}

/// Operators and nodes.
pub fn progress(view: &OpenShiftObservation) -> Progress {
    let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
    let operators = count(view.operators.iter().filter(|operator| is_updated(operator, view)).count());
    let nodes =
        view.pools_to_upgrade().filter(|_| view.is_accepted()).map(|pool| view.pools.nodes_done(pool, &view.to));
    let total = view
        .pools_to_upgrade()
        .map(|pool| pool.status.machine_count)
        .fold(count(view.operators.len()), u32::saturating_add);
    Progress { done: nodes.fold(operators, u32::saturating_add).min(total), total }
}

fn segment(view: &OpenShiftObservation) -> Step {
    if !view.is_accepted() {
        if view.is_requested() { Step::Request } else { Step::Preparation }
    } else if !view.is_control_plane_done() {
        Step::ControlPlane
    } else if view.outdated_pools().next().is_some() {
        Step::Workers
    } else {
        Step::Verification
    }
}

/// The times are the cluster's, so they are right even if nobody was watching.
pub fn detail(view: &OpenShiftObservation) -> StepProgress {
    let between = |start: Option<Timestamp>, end: Option<Timestamp>| {
        Some(Duration::try_from(end?.duration_since(start?)).unwrap_or_default())
    };
    let (segment, entry) = (segment(view), view.history_entry().filter(|entry| entry.is_completed()));
    let (start, middle) = entry.map_or((None, None), |entry| (entry.started_time.0, entry.completion_time.0));
    let end = view.pools_to_upgrade().filter_map(|pool| pool.status.conditions.since("Updated")).max();
    let workers = between(middle, end).filter(|_| segment == Step::Verification && !view.keeps_pools_paused());
    let durations = [(Step::ControlPlane, between(start, middle)), (Step::Workers, workers)];
    StepProgress {
        segment: Some(segment),
        durations: durations.into_iter().filter_map(|(segment, took)| Some((segment, took?))).collect(),
        stalled_drains: view.drains.stalled.clone(),
    }
}
