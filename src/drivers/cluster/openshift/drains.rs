//! Detects node drains that stall, and removes the pods that block them if `forceDrainAfter` is set.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{OpenShiftDriver, api::DrainingNode};
use crate::{
    domain::types::condition_timers::ConditionTimers,
    drivers::common::disruption_budgets::DisruptionBudgets,
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        resources::pods,
        write::Write,
    },
    schema::scalars::Parsed,
};

const DEFAULT_STALLED_AFTER: Duration = Duration::from_mins(45);
const CONTROL_PLANE_LABELS: [&str; 3] =
    ["node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/arbiter"];

pub fn permissions() -> Vec<Permission> {
    let pods = Permission::for_verbs(&["list", "watch", "delete", "patch"], "", "pods", "");
    [pods, Permission::for_verbs(&["list", "watch"], "policy", "poddisruptionbudgets", "")].concat()
}

/// The drains that the machine-config operator is running.
#[derive(Default)]
pub struct Drains {
    /// The names of the nodes that are being drained.
    pub nodes: Vec<String>,
    /// The names of the nodes whose drain has lasted for `drainStalledAfter`.
    pub stalled: Vec<String>,
    /// The next write that removes a pod from a worker whose drain has lasted for `forceDrainAfter`.
    pub forced_removal: Option<Write>,
}

impl DrainingNode {
    /// A node that a user cordoned does not count, because it has no new config. A node whose drain has failed is
    /// `Degraded`, and does count.
    fn is_draining(&self) -> bool {
        let annotation =
            |key: &str| self.annotations().get(&format!("machineconfiguration.openshift.io/{key}")).map(String::as_str);
        let is_drained =
            annotation("desiredDrain").is_some() && annotation("desiredDrain") == annotation("lastAppliedDrain");
        let is_updating = matches!(annotation("state"), Some("Working" | "Degraded"))
            && annotation("currentConfig") != annotation("desiredConfig");
        self.spec.unschedulable && is_updating && !is_drained
    }

    fn is_worker(&self) -> bool {
        CONTROL_PLANE_LABELS.iter().all(|label| !self.labels().contains_key(*label))
    }
}

impl Drains {
    /// A drain's duration is the time that fleetup has watched it: a node may have been cordoned long before its turn.
    pub async fn read(
        reader: &mut Reader,
        settings: &OpenShiftDriver,
        timers: &ConditionTimers,
    ) -> Result<Self, ApiError> {
        let mut draining = reader.list::<DrainingNode>("", Filter::All).await?;
        draining.retain(|node| node.is_draining());
        let stalled_after = settings.drain_stalled_after.map_or(DEFAULT_STALLED_AFTER, |Parsed(after)| after);
        let mut drains = Self::default();
        for node in &draining {
            let name = node.name_any();
            let duration = timers.duration_of(&name);
            if duration >= stalled_after {
                drains.stalled.push(name.clone());
            }
            // Only workers are forced: on the control plane, a disruption budget protects etcd's quorum.
            if settings.force_drain_after.is_some_and(|Parsed(after)| duration >= after) && node.is_worker() {
                let pods = reader.list::<Pod>("", Filter::Node(name.clone())).await?;
                let budgets = DisruptionBudgets(reader.list("", Filter::All).await?);
                if drains.forced_removal.is_none() {
                    let mut removable = pods.iter().filter(|pod| !is_exempt(pod, settings));
                    drains.forced_removal = removable.find_map(|pod| force_removal(pod, &budgets, &name));
                }
            }
            drains.nodes.push(name);
        }
        Ok(drains)
    }
}

/// Whether a forced drain leaves the pod alone: the pod does not block a drain, or `forceDrainExcept` protects it.
fn is_exempt(pod: &Pod, settings: &OpenShiftDriver) -> bool {
    let namespace = pod.namespace().unwrap_or_default();
    // An invalid pattern protects every namespace.
    let protects = |pattern: &str| glob::Pattern::new(pattern).map_or(true, |pattern| pattern.matches(&namespace));
    (pods::has_ended(pod) && !pods::is_terminating(pod))
        || pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet")
        || pod.annotations().contains_key("kubernetes.io/config.mirror")
        || settings.force_drain_except.iter().any(|pattern| protects(pattern))
}

/// The write that removes a pod which blocks a drain.
/// `None` for a pod that the drain can evict by itself, or that is still within its grace period.
fn force_removal(pod: &Pod, budgets: &DisruptionBudgets, node: &str) -> Option<Write> {
    let name = format!("pod {}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
    let Some(grace_ends_at) = &pod.metadata.deletion_timestamp else {
        let refusal = budgets.current_blocker(pod)?.message;
        return Some(Write::delete(pod, format!("delete {name}, which blocks the drain of {node}: {refusal}")));
    };
    if grace_ends_at.0 > Timestamp::now() {
        return None;
    }
    if pod.finalizers().is_empty() {
        let description = format!("delete {name} at once, since it does not terminate and blocks the drain of {node}");
        return Some(Write::delete_now(pod, description));
    }
    let description = format!("clear the finalizers of {name}, which blocks the drain of {node}");
    Some(Write::merge(pod, json!({"metadata": {"finalizers": null}}), description))
}
