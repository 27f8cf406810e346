//! The next action of an attempt on a k3s or RKE2 cluster, one role at a time, and the cleanup after the attempt.

use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{
    observation::SystemUpgradeObservation,
    plan::{NodeRole, Plan},
};
use crate::{
    domain::{
        types::{names::short_list, version::Version, wait::Reason},
        upgrade::progress::TargetState,
    },
    drivers::{Action, AttemptContext, common::nodes},
    k8s::write::{ObjectAddress, Write},
};

impl SystemUpgradeObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> Action {
        match self.action_towards(context.to) {
            Some(Action::Start(create_plan)) => {
                let action = nodes::start_or_advance(create_plan, context);
                let Some(job) = self.leftover_job(context.to) else { return action };
                let delete = Write::delete(job, format!("delete the failed Job {}", job.name_any()));
                if matches!(action, Action::Start(_)) { Action::prepare(delete) } else { Action::write(delete) }
            }
            Some(action) => action,
            None if self.nodes.all.is_empty() => Action::working("the cluster has no nodes"),
            None => Action::done(self.nodes.instances()),
        }
    }

    /// The action for the first role that is not upgraded, with every write as `Action::Start`.
    pub fn action_towards(&self, to: &Version) -> Option<Action> {
        NodeRole::UPGRADE_ORDER.into_iter().find_map(|role| self.action_for_role(role, to))
    }

    /// `None` once the nodes with this role are upgraded.
    fn action_for_role(&self, role: NodeRole, to: &Version) -> Option<Action> {
        let nodes = self.nodes_with_role(role);
        let name = role.plan_name();
        let Some(plan) = self.plan_for(role, to) else {
            if nodes.all_run_version(to) {
                return self.unfinished_reason(role, to).map(Action::working);
            }
            let address = ObjectAddress::new::<Plan>(self.settings.namespace(), name);
            let body = json!({"spec": self.settings.plan_spec(role, to)});
            return Some(Action::start(Write::create(address, body, format!("create Plan {name} for {to}"))));
        };
        if let Some(failure) = self.failure(plan) {
            return Some(Action::faulty(Reason::OperatorFailed, failure));
        }
        if !plan.is_observed() {
            let stale = TargetState::Stale(format!("system-upgrade-controller has not seen Plan {name}"));
            return Some(Action::AwaitPickup(stale));
        }
        if plan.is_stopped() && !self.has_running_job() {
            let reason = nodes.not_upgraded_reason(to)?;
            return Some(Action::faulty(Reason::OperatorFailed, format!("Plan {name} was stopped, and {reason}")));
        }
        let message = if !plan.status.applying.is_empty() {
            format!("Plan {name} is upgrading {}", short_list(&plan.status.applying))
        } else if !plan.status.conditions.is_true("Complete") {
            format!("Plan {name} is about to start on the next node")
        } else if nodes.all.is_empty() && role == NodeRole::Server {
            format!("Plan {name} selects no node")
        } else {
            format!("Plan {name} is complete, but {}", self.unfinished_reason(role, to)?)
        };
        Some(Action::working(message))
    }

    /// Why the next role has to wait: servers must be Ready before an agent is upgraded. Once every node is upgraded,
    /// a node that is not Ready may just be joining or leaving, and is not waited for.
    fn unfinished_reason(&self, role: NodeRole, to: &Version) -> Option<String> {
        if self.nodes.outdated_reason(to).is_some() { self.nodes_with_role(role).not_upgraded_reason(to) } else { None }
    }

    /// Deletes the Plans. A Plan that stayed would retry outside any window, and upgrade each node that joins.
    /// Deleting a Plan also ends its Jobs, so while a Job is running the Plans are only stopped.
    pub fn next_cleanup(&self, to: &Version) -> Option<Write> {
        let mut plans = NodeRole::UPGRADE_ORDER.into_iter().filter_map(|role| self.plan_for(role, to));
        if self.has_running_job() {
            return plans.find(|plan| !plan.is_stopped()).map(Plan::stop);
        }
        let plan = plans.next()?;
        let description = format!("delete Plan {}", plan.name_any());
        Some(Write::delete_if_unchanged(&ApiResource::erase::<Plan>(&()), plan, description))
    }
}
