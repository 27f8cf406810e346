//! The status of a k3s or RKE2 cluster outside an attempt, and what blocks an upgrade.

use kube::ResourceExt;

use super::{
    distribution,
    observation::SystemUpgradeObservation,
    plan::{NodeRole, Plan},
};
use crate::{
    domain::{
        reconcile::target_status::{HeldChange, TargetStatus, VersionPosition},
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::common::nodes::{self, Node, oldest},
};

impl SystemUpgradeObservation {
    pub fn target_status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let servers = self.nodes_with_role(NodeRole::Server);
        let control_plane = oldest(servers.versions()).ok_or_else(|| {
            Wait::new(Reason::Invalid, "no node is labelled as a server, so a Plan would select none")
        })?;
        let since = self.own_plans().filter_map(|plan| plan.creation_timestamp()).min().map(|time| time.0);
        let has_plan = NodeRole::UPGRADE_ORDER.iter().any(|role| self.plan_for(*role, to).is_some());
        let position = if has_plan && self.has_running_job() {
            VersionPosition::Moving { since }
        } else if self.nodes.all_run_version(to) {
            VersionPosition::OnVersion
        } else if has_plan || servers.all_run_version(to) {
            VersionPosition::Partway { since }
        } else {
            VersionPosition::OtherVersion
        };
        let mut status = self.nodes.target_status(position, &control_plane, to, last_change);
        status.saved_plan = nodes::saved_plan(self.action_towards(to).as_ref());
        if position != VersionPosition::OnVersion {
            status.blockers.extend(self.blocker(to));
        } else if status.unhealthy.is_none() {
            // A Job that fails after it has upgraded its node leaves the node cordoned.
            let cordoned = self.nodes.all.iter().find(|node| node.spec.unschedulable);
            status.unhealthy =
                cordoned.map(|node| Wait::new(Reason::Unhealthy, format!("node {} is cordoned", node.name_any())));
        }
        if has_plan {
            let names: Vec<_> = self.own_plans().map(|plan| plan.name_any()).collect();
            let message = format!("these Plans stay while one of their Jobs runs: {}", names.join(", "));
            status.held = Some(HeldChange { message, releasable: !self.has_running_job() });
        }
        Ok(status)
    }

    fn blocker(&self, to: &Version) -> Option<Wait> {
        if let Some(plan) = self.plans.iter().find(|plan| self.is_conflicting(plan, to)) {
            let message = format!(
                "Plan {} also sets the version of the nodes; delete that Plan once it has finished",
                plan.name_any()
            );
            return Some(Wait::new(Reason::Invalid, message));
        }
        if let Some(message) = self.nodes.all.iter().find_map(|node| not_upgradable_reason(node, to)) {
            return Some(Wait::new(Reason::Invalid, message));
        }
        if self.may_delete_jobs {
            return None;
        }
        let message = format!(
            "the failed Job {} would fail the next Plan, and fleetup may not delete it; delete it, or wait 15 minutes",
            self.leftover_job(to)?.name_any()
        );
        Some(Wait::new(Reason::Unhealthy, message))
    }

    /// Whether the Plan is fleetup's Plan for another version, or someone else's Plan that upgrades k3s or RKE2.
    fn is_conflicting(&self, plan: &Plan, to: &Version) -> bool {
        if self.own_plans().any(|own| own.name_any() == plan.name_any()) {
            !to.is_same(&plan.spec.version)
        } else {
            ["k3s-upgrade", "rke2-upgrade"].iter().any(|image| plan.spec.upgrade.image.contains(image))
        }
    }
}

/// Why a Plan cannot upgrade the node to `to`.
fn not_upgradable_reason(node: &Node, to: &Version) -> Option<String> {
    let name = node.name_any();
    if distribution(&node.version()) != distribution(to) {
        return Some(format!("node {name} runs {:?}, which is not the distribution of {to}", node.version().as_str()));
    }
    let key = format!("plan.upgrade.cattle.io/{}", NodeRole::of(node).plan_name());
    let is_disabled = node.labels().get(&key).is_some_and(|value| value == "disabled");
    is_disabled.then(|| format!("node {name} has {key}=disabled, so the Plan would skip it; remove the label"))
}
