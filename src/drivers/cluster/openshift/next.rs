//! The next step of an attempt on an OpenShift cluster: prepare, request, control plane, workers.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::{api::ClusterOperator, observation::View, request::Answer, status::not_upgradeable};
use crate::{
    domain::{
        types::{
            names::some_of,
            step::{Detail, Segment},
            wait::{Reason, Wait},
        },
        upgrade::{attempt::Progress, progress::Standing},
    },
    drivers::{Goal, Step, common::annotations::manager_of},
    k8s::write::Write,
};

pub fn next(view: &View, goal: &Goal<'_>) -> Step {
    if view.cluster.metadata.uid.as_deref() != Some(goal.target_uid) {
        return Step::Gone(Wait::new(Reason::Invalid, "the kubeconfig now leads to another cluster"));
    }
    if view.is_accepted() {
        return follow(view, goal);
    }
    if let Some(answer) = view.answer() {
        return requested(view, answer);
    }
    if !goal.landed {
        return prepare(view);
    }
    let who = manager_of(&view.cluster.metadata, &["f:spec", "f:desiredUpdate"]).unwrap_or("someone".into());
    let what = match &view.cluster.spec.desired_update {
        Some(asked) => format!("{who} has asked for {} instead", asked.name()),
        None => "someone has withdrawn the request".into(),
    };
    Step::Stand(Standing::Lost(Wait::new(Reason::Reverted, format!("{what}; fleetup does not fight over it"))))
}

/// What is cheap and may yet stop the upgrade comes first.
fn prepare(view: &View) -> Step {
    let preparing = |wait: Wait| Step::Preparing(Wait::new(Reason::InProgress, wait.message));
    if let Some(write) = view.change_channel() {
        return Step::prepare(write);
    }
    let image = match view.image() {
        Ok(image) => image,
        Err(wait) => return preparing(wait),
    };
    if view.may_list_late {
        return Step::Preparing(Wait::new(
            Reason::InProgress,
            format!("the channel may yet list {} with risks", view.to),
        ));
    }
    if let Some(write) = view.gates.acknowledge() {
        return Step::prepare(write);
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
    let pause = workers.find(|pool| !pool.spec.paused).map(|pool| pool.pause(&view.current()));
    if let Some(pause) = pause {
        return Step::prepare(pause);
    }
    view.silence().map_or_else(|| Step::open(request(view, image)), Step::prepare)
}

/// All four keys are sent, as `oc` does, so that no earlier `force` or `architecture` is left.
fn request(view: &View, image: &str) -> Write {
    let update = json!({"version": view.to, "image": image, "force": false, "architecture": ""});
    Write::merge(view.cluster.as_ref(), json!({"spec": {"desiredUpdate": update}}), format!("request {}", view.to))
}

/// Only what is `Unheard` is taken back when the window closes.
fn requested(view: &View, answer: Answer<'_>) -> Step {
    let (to, status) = (&view.to, &view.cluster.status);
    let is_stale = status.observed_generation < view.cluster.metadata.generation.unwrap_or_default();
    match answer {
        Answer::NoneYet if is_stale => Step::Stand(Standing::Stale(format!(
            "the cluster-version operator may be pulling {to}, and says nothing for up to 4 minutes meanwhile"
        ))),
        Answer::NoneYet => Step::working(format!("{to} is requested, and not accepted yet")),
        Answer::Overdue if is_stale => {
            Step::Unheard(Standing::Stale("the cluster-version operator has not seen the request".into()))
        }
        Answer::Overdue => Step::Unheard(Standing::Working(Wait::new(
            Reason::InProgress,
            format!("{to} is requested, and not accepted yet"),
        ))),
        Answer::AtWork(condition) => Step::working(format!("the cluster is taking {to} up: {condition}")),
        Answer::BackingUp(condition) => {
            Step::working(format!("the cluster backs etcd up before it takes {to}: {condition}"))
        }
        Answer::Refused(refusal) => {
            Step::Unheard(Standing::Faulty(Wait::new(Reason::Refused, format!("the cluster refuses {to}: {refusal}"))))
        }
    }
}

fn follow(view: &View, goal: &Goal<'_>) -> Step {
    let held = view.pools_due().find(|pool| pool.held_on().is_some());
    if let Some(pool) = held.filter(|_| view.is_control_plane_done()) {
        let other = view.request().map(|asked| format!("someone has asked it for {}", asked.name()));
        return match view.trouble().or(other) {
            Some(why) => Step::Stand(Standing::Working(Wait::new(
                Reason::ClusterFailing,
                format!("{why}; its workers stay paused"),
            ))),
            None => Step::release(pool.unpause()),
        };
    }
    let standing = standing(view);
    let is_helped = !goal.hands_off && segment(view) != Segment::Verification;
    if is_helped {
        if let Some(removal) = view.drains.force() {
            return Step::write(removal);
        }
        if let Some(silence) = view.silence() {
            return Step::write(silence);
        }
    }
    Step::Stand(standing)
}

fn standing(view: &View) -> Standing {
    let unsettled =
        || view.pools_behind().chain(view.pools_due().filter(|pool| !pool.spec.paused && !pool.is_settled()));
    let (reason, mut message) = if !view.is_control_plane_done() {
        let slow = view.cluster.status.conditions.get("Failing").filter(|it| it.status == "Unknown");
        let behind: Vec<_> = view.operators.iter().filter(|it| !is_updated(it, view)).map(|it| it.name_any()).collect();
        let behind = if behind.is_empty() { "its nodes".into() } else { some_of(behind) };
        let slow = slow.map(|condition| format!("; {condition}")).unwrap_or_default();
        (Reason::InProgress, format!("the control plane is moving, and waits for {behind}{slow}"))
    } else if let Some(pool) = unsettled().find(|pool| !pool.spec.paused) {
        if pool.is_stale() {
            return Standing::Stale(format!(
                "the machine-config operator has not seen a change to pool {}",
                pool.name_any()
            ));
        }
        // With the release on every node, a pool is unsettled only because nodes come and go.
        let has_release = view.pools_behind().next().is_none() && !view.pools.any_rolling();
        if has_release && view.trouble().is_none() && !unsettled().any(|pool| pool.is_stale()) {
            return Standing::Done { parts: view.parts() };
        }
        (Reason::InProgress, format!("{}, on {}", pool.summary(), pool.status.configuration.name))
    } else if let Some(pool) = unsettled().next() {
        (Reason::PoolPaused, format!("pool {} is paused, and not by fleetup; unpause it to finish", pool.name_any()))
    } else if let Some(trouble) = view.trouble() {
        return Standing::Working(Wait::new(Reason::ClusterFailing, trouble));
    } else {
        return Standing::Done { parts: view.parts() };
    };
    if !view.drains.stalled.is_empty() {
        message = format!("{message}; the drain has stalled on {}", some_of(&view.drains.stalled));
    }
    // Trouble often clears by itself, so it fails nothing before the deadline.
    Standing::Working(match view.trouble() {
        Some(trouble) => Wait::new(Reason::ClusterFailing, format!("{trouble}; {message}")),
        None => Wait::new(reason, message),
    })
}

fn is_updated(operator: &ClusterOperator, view: &View) -> bool {
    operator.status.versions.iter().any(|operand| operand.name == "operator" && operand.version == view.to.as_str())
}

/// Operators and nodes.
pub fn progress(view: &View) -> Progress {
    let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
    let operators = count(view.operators.iter().filter(|operator| is_updated(operator, view)).count());
    let nodes = view.pools_due().filter(|_| view.is_accepted()).map(|pool| view.pools.nodes_done(pool, &view.to));
    let total =
        view.pools_due().map(|pool| pool.status.machine_count).fold(count(view.operators.len()), u32::saturating_add);
    Progress { done: nodes.fold(operators, u32::saturating_add).min(total), total }
}

fn segment(view: &View) -> Segment {
    if !view.is_accepted() {
        if view.is_requested() { Segment::Request } else { Segment::Preparation }
    } else if !view.is_control_plane_done() {
        Segment::ControlPlane
    } else if view.pools_behind().next().is_some() {
        Segment::Workers
    } else {
        Segment::Verification
    }
}

/// The times are the cluster's, so they are right even if nobody was watching.
pub fn detail(view: &View) -> Detail {
    let between = |start: Option<Timestamp>, end: Option<Timestamp>| {
        Some(Duration::try_from(end?.duration_since(start?)).unwrap_or_default())
    };
    let (segment, entry) = (segment(view), view.entry().filter(|entry| entry.is_completed()));
    let (start, middle) = entry.map_or((None, None), |entry| (entry.started_time.0, entry.completion_time.0));
    let end = view.pools_due().filter_map(|pool| pool.status.conditions.since("Updated")).max();
    let workers = between(middle, end).filter(|_| segment == Segment::Verification && !view.keeps_pools_paused());
    let durations = [(Segment::ControlPlane, between(start, middle)), (Segment::Workers, workers)];
    Detail {
        segment: Some(segment),
        durations: durations.into_iter().filter_map(|(segment, took)| Some((segment, took?))).collect(),
        stalled_drains: view.drains.stalled.clone(),
    }
}
