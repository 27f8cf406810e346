//! The next action of an attempt on a Cluster API Cluster: the control plane first, then one group of
//! workers at a time.

use super::{object::ClusterApiObject, observation::ClusterApiObservation};
use crate::{
    domain::{
        types::{version::Version, wait::Reason},
        upgrade::progress::TargetState,
    },
    drivers::{
        Action, AttemptContext,
        common::nodes::{self, Node},
    },
};

impl ClusterApiObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        if self.cluster.object.metadata.uid.as_deref() != Some(context.target_uid) {
            return Action::gone(format!("{} was deleted and created again", self.cluster.title()));
        }
        match self.action_towards(context.to) {
            // The watch may lag behind the start write. The Upgrader accepts this state only after a fresh read.
            Action::Start(_) if context.has_started && !self.first_object().is_set_to(context.to) => {
                Action::reverted(None, "another version", &self.first_object().title())
            }
            Action::Start(write) => nodes::start_or_advance(write, context),
            action => action,
        }
    }

    /// The action that brings the cluster closer to `to`, with every write as `Action::Start`.
    /// A Cluster's own conditions can report success before its children have finished, so each child is checked.
    pub fn action_towards(&self, to: &Version) -> Action {
        if !self.first_object().is_set_to(to) {
            return self.set_version(self.first_object(), to);
        }
        let mut unseen = self.stale_objects().filter(|object| object.incomplete_reconcile().is_none());
        if let Some(message) = unseen.find_map(ClusterApiObject::stale_reason) {
            return Action::Report(TargetState::Stale(message));
        }
        if let Some(message) = self.stale_objects().find_map(ClusterApiObject::incomplete_reconcile) {
            return self.report_working(message);
        }
        if let Some(failure) = self.failure(to) {
            return Action::faulty(Reason::OperatorFailed, failure);
        }
        // Once nothing old is left, machines that join or leave affect only the instances' health.
        let is_replaced = |child: &ClusterApiObject| {
            child.is_set_to(to) && !child.has_old_machines() && self.outdated_machine_reason(child, to).is_none()
        };
        let is_all_replaced = self.nodes.outdated_reason(to).is_none() && self.children().all(is_replaced);
        if !is_all_replaced && let Some(message) = self.unfinished_reason(to) {
            return self.report_working(message);
        }
        if let Some(child) = self.children().find(|child| !child.is_set_to(to)) {
            return self.upgrade_child(child, to);
        }
        let wait = self
            .topology_wait()
            .or_else(|| self.nodes.outdated_reason(to).map(pinned_image_message))
            .or_else(|| self.wrong_cluster_reason());
        match wait {
            Some(message) => self.report_working(message),
            None => Action::done(self.instances()),
        }
    }

    /// The action for the first child that is not yet set to `to`.
    fn upgrade_child(&self, child: &ClusterApiObject, to: &Version) -> Action {
        // If the version were set now, the child would roll whenever someone lifts the pause, outside any window.
        if self.is_paused(child) {
            return self.report_working(format!("{} waits for the pause to end", child.title()));
        }
        if self.has_topology() {
            let message = format!("{} waits for the topology controller to upgrade it", child.title());
            return self.report_working(self.topology_wait().unwrap_or(message));
        }
        let mut upgraded_workers = self.workers.iter().filter(|worker| worker.is_set_to(to));
        let not_upgraded = self
            .nodes
            .filtered(Node::is_control_plane)
            .not_upgraded_reason(to)
            .or_else(|| upgraded_workers.find_map(|worker| self.outdated_nodes_reason(worker, to)));
        match not_upgraded {
            Some(reason) => self.report_working(pinned_image_message(reason)),
            None => self.set_version(child, to),
        }
    }

    fn set_version(&self, object: &ClusterApiObject, to: &Version) -> Action {
        Action::start(object.set_version(to).in_cluster(&self.management))
    }

    /// Reports `message`, preceded by any pause or drain that may explain the wait.
    fn report_working(&self, message: String) -> Action {
        let drain =
            self.drains().next().map(|drain| format!("node {} is being drained: {}", drain.node, drain.message));
        let messages: Vec<_> = [self.paused_reason(), drain, Some(message)].into_iter().flatten().collect();
        Action::working(messages.join("; "))
    }
}

/// A machine template that pins its image gives new machines the old kubelet.
fn pinned_image_message(not_upgraded: String) -> String {
    format!("Cluster API has finished, but {not_upgraded}; is a machine image pinned?")
}
