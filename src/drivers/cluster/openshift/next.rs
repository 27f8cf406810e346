//! The next action of an attempt on an OpenShift cluster: prepare, request the release, then follow the control plane
//! and the workers.

use kube::ResourceExt;
use serde_json::json;

use super::{observation::OpenShiftObservation, request::RequestState};
use crate::{
    domain::{
        types::{
            names::short_list,
            step::Step,
            wait::{Reason, Wait},
        },
        upgrade::progress::TargetState,
    },
    drivers::{Action, AttemptContext},
    k8s::write::Write,
};

impl OpenShiftObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        if self.cluster.metadata.uid.as_deref() != Some(context.target_uid) {
            return Action::gone("the kubeconfig now leads to another cluster");
        }
        if self.is_accepted() {
            return self.follow(context);
        }
        if let Some(state) = self.request_state() {
            return self.report_request(state);
        }
        if !context.has_started {
            return self.prepare_or_start();
        }
        let change = match &self.cluster.spec.desired_update {
            Some(requested) => {
                let manager = self.request_manager().unwrap_or("someone".into());
                format!("{manager} has asked for {} instead", requested.name())
            }
            None => "someone has withdrawn the request".into(),
        };
        let message = format!("{change}; fleetup will not overwrite it");
        Action::Report(TargetState::ChangedExternally(Wait::new(Reason::Reverted, message)))
    }

    /// The next preparation, or the request once all is prepared.
    /// Cheap steps that may still stop the upgrade come first.
    fn prepare_or_start(&self) -> Action {
        let await_preparation = |message: String| Action::AwaitPreparation(Wait::new(Reason::InProgress, message));
        if let Some(write) = self.change_channel() {
            return Action::prepare(write);
        }
        let image = match self.release_image() {
            Ok(image) => image,
            Err(wait) => return await_preparation(wait.message),
        };
        if self.is_awaiting_update_list {
            return await_preparation(format!("the channel may yet list {} with risks", self.to));
        }
        if let Some(write) = self.gates.acknowledge() {
            return Action::prepare(write);
        }
        if let Some(wait) = self.not_upgradeable() {
            return await_preparation(wait.message);
        }
        if self.keeps_pools_paused() {
            if let Some(pool) = self.pools.iter().find(|pool| !pool.is_control_plane() && !pool.spec.paused) {
                return Action::prepare(pool.pause(&self.current_version()));
            }
        } else if let Some(action) = self.capacity.as_ref().and_then(|capacity| capacity.reserve()) {
            return action;
        }
        if let Some(effect) = self.next_silence_change() {
            return Action::prepare(effect);
        }
        Action::start(self.request_release(image))
    }

    /// All four keys are sent, as `oc` does, so that no earlier `force` or `architecture` is left.
    fn request_release(&self, image: &str) -> Write {
        let update = json!({"version": self.to, "image": image, "force": false, "architecture": ""});
        Write::merge(self.cluster.as_ref(), json!({"spec": {"desiredUpdate": update}}), format!("request {}", self.to))
    }

    /// Reports a request that is not accepted yet. Only `AwaitPickup` lets the Upgrader withdraw the request when the
    /// window closes, so it is not used while the operator may be processing the request.
    fn report_request(&self, state: RequestState<'_>) -> Action {
        let to = &self.to;
        let is_stale = self.cluster.status.observed_generation < self.cluster.metadata.generation.unwrap_or_default();
        let not_accepted = format!("{to} is requested, and not accepted yet");
        match state {
            RequestState::Unanswered if is_stale => Action::Report(TargetState::Stale(format!(
                "the cluster-version operator may be pulling {to}, and reports nothing for up to 4 minutes meanwhile"
            ))),
            RequestState::Unanswered => Action::working(not_accepted),
            RequestState::Overdue if is_stale => {
                Action::AwaitPickup(TargetState::Stale("the cluster-version operator has not seen the request".into()))
            }
            RequestState::Overdue => {
                Action::AwaitPickup(TargetState::Working(Wait::new(Reason::InProgress, not_accepted)))
            }
            RequestState::Loading(condition) => Action::working(format!("the cluster is loading {to}: {condition}")),
            RequestState::BackingUp(condition) => {
                Action::working(format!("the cluster is backing up etcd before it accepts {to}: {condition}"))
            }
            RequestState::Refused(refusal) => {
                let wait = Wait::new(Reason::Refused, format!("the cluster refuses {to}: {refusal}"));
                Action::AwaitPickup(TargetState::Faulty(wait))
            }
        }
    }

    /// Follows an accepted release: unpauses fleetup's pools after the control plane, forces drains, and keeps the
    /// silences up to date.
    fn follow(&self, context: &AttemptContext<'_>) -> Action {
        if self.is_control_plane_done()
            && let Some(pool) = self.pools_to_upgrade().find(|pool| pool.held_version().is_some())
        {
            let other_request =
                self.pending_request().map(|requested| format!("someone has requested {}", requested.name()));
            let Some(problem) = self.reported_problem().or(other_request) else {
                return Action::advance(pool.unpause());
            };
            let wait = Wait::new(Reason::ClusterFailing, format!("{problem}; the workers stay paused"));
            return Action::Report(TargetState::Working(wait));
        }
        if !context.is_watch_only && self.current_step() != Step::Verification {
            if let Some(removal) = &self.drains.forced_removal {
                return Action::write(removal.clone());
            }
            if let Some(effect) = self.next_silence_change() {
                return Action::write(effect);
            }
        }
        Action::Report(self.target_state())
    }

    fn target_state(&self) -> TargetState {
        if !self.is_control_plane_done() {
            return self.working_state(Reason::InProgress, self.control_plane_message());
        }
        let unsettled = self.pools_to_upgrade().filter(|pool| !pool.spec.paused && !pool.is_settled());
        let unfinished: Vec<_> = self.outdated_pools().chain(unsettled).collect();
        if let Some(pool) = unfinished.iter().find(|pool| !pool.spec.paused) {
            if pool.is_stale() {
                let message = format!("the machine-config operator has not seen a change to pool {}", pool.name_any());
                return TargetState::Stale(message);
            }
            // With the release on every node, a pool is unsettled only because nodes join or leave.
            let is_on_every_node = self.outdated_pools().next().is_none() && !self.pools.is_any_rolling();
            if is_on_every_node && self.reported_problem().is_none() && !unfinished.iter().any(|pool| pool.is_stale()) {
                return TargetState::Done { instances: self.instances() };
            }
            return self.working_state(
                Reason::InProgress,
                format!("{}, on {}", pool.summary(), pool.status.configuration.name),
            );
        }
        if let Some(pool) = unfinished.first() {
            let message = format!("pool {} is paused, and not by fleetup; unpause it to finish", pool.name_any());
            return self.working_state(Reason::PoolPaused, message);
        }
        match self.reported_problem() {
            Some(problem) => TargetState::Working(Wait::new(Reason::ClusterFailing, problem)),
            None => TargetState::Done { instances: self.instances() },
        }
    }

    fn control_plane_message(&self) -> String {
        let outdated: Vec<_> = self
            .operators
            .iter()
            .filter(|operator| !self.is_operator_updated(operator))
            .map(|operator| operator.name_any())
            .collect();
        let waits_for = if outdated.is_empty() { "its nodes".into() } else { short_list(outdated) };
        // `Failing=Unknown` is how the cluster reports an operator that is slow.
        let slow = self.cluster.status.conditions.get("Failing").filter(|condition| condition.status == "Unknown");
        let detail = slow.map(|condition| format!("; {condition}")).unwrap_or_default();
        format!("the control plane is upgrading, and waits for {waits_for}{detail}")
    }

    /// A `Working` state whose message also names the stalled drains and any problem that the cluster reports.
    fn working_state(&self, reason: Reason, mut message: String) -> TargetState {
        if !self.drains.stalled.is_empty() {
            message = format!("{message}; the drain has stalled on {}", short_list(&self.drains.stalled));
        }
        // A reported problem often clears by itself, so it does not fail the attempt before the deadline.
        TargetState::Working(match self.reported_problem() {
            Some(problem) => Wait::new(Reason::ClusterFailing, format!("{problem}; {message}")),
            None => Wait::new(reason, message),
        })
    }
}
