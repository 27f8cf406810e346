//! Drains that do not end, and the pods that hold them up.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;

use super::{OpenShiftDriver, api::Node};
use crate::{
    domain::types::stopwatch::ConditionTimers,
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

const STALLED_AFTER: Duration = Duration::from_mins(45);
const CONTROL_PLANE: [&str; 3] =
    ["node-role.kubernetes.io/master", "node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/arbiter"];

pub fn permissions() -> Vec<Permission> {
    let pods = Permission::for_verbs(&["list", "watch", "delete", "patch"], "", "pods", "");
    [pods, Permission::for_verbs(&["list", "watch"], "policy", "poddisruptionbudgets", "")].concat()
}

#[derive(Default)]
pub struct Drains {
    /// Those that the machine-config operator is draining.
    pub nodes: Vec<String>,
    pub stalled: Vec<String>,
    removal: Option<Write>,
}

impl Node {
    /// A node that was cordoned by hand has no new config to go to. One whose drain has failed is `Degraded`.
    fn is_draining(&self) -> bool {
        let note =
            |key: &str| self.annotations().get(&format!("machineconfiguration.openshift.io/{key}")).map(String::as_str);
        let is_drained = note("desiredDrain").is_some() && note("desiredDrain") == note("lastAppliedDrain");
        let is_worked_on =
            matches!(note("state"), Some("Working" | "Degraded")) && note("currentConfig") != note("desiredConfig");
        self.spec.unschedulable && is_worked_on && !is_drained
    }
}

impl Drains {
    /// The times are those that fleetup has watched: a node may have been cordoned long before its turn.
    pub async fn read(
        reader: &mut Reader,
        settings: &OpenShiftDriver,
        stopwatches: &ConditionTimers,
    ) -> Result<Self, ApiError> {
        let mut draining = reader.list::<Node>("", Filter::All).await?;
        draining.retain(|node| node.is_draining());
        let past =
            |limit: Duration| draining.iter().filter(move |node| stopwatches.duration_of(&node.name_any()) >= limit);
        let stalled =
            past(settings.drain_stalled_after.map_or(STALLED_AFTER, |Parsed(after)| after)).map(|node| node.name_any());
        let mut drains = Self {
            nodes: draining.iter().map(|node| node.name_any()).collect(),
            stalled: stalled.collect(),
            removal: None,
        };
        // On the control plane, a budget is what keeps etcd's quorum.
        let is_worker = |node: &&Arc<Node>| CONTROL_PLANE.iter().all(|label| !node.labels().contains_key(*label));
        for node in settings.force_drain_after.into_iter().flat_map(|Parsed(after)| past(after)).filter(is_worker) {
            let pods = reader.list::<Pod>("", Filter::Node(node.name_any())).await?;
            let budgets = DisruptionBudgets(reader.list("", Filter::All).await?);
            let mut movable = pods.iter().filter(|pod| !is_exempt(pod, settings));
            drains.removal =
                drains.removal.or_else(|| movable.find_map(|pod| removal(pod, &budgets, &node.name_any())));
        }
        Ok(drains)
    }

    pub fn force(&self) -> Option<Write> {
        self.removal.clone()
    }
}

fn is_exempt(pod: &Pod, settings: &OpenShiftDriver) -> bool {
    let namespace = pod.namespace().unwrap_or_default();
    let is_excepted = |pattern: &str| glob::Pattern::new(pattern).map_or(true, |pattern| pattern.matches(&namespace));
    (pods::has_ended(pod) && !pods::is_terminating(pod))
        || pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet")
        || pod.annotations().contains_key("kubernetes.io/config.mirror")
        || settings.force_drain_except.iter().any(|pattern| is_excepted(pattern))
}

/// `None` for a pod that the drain can evict by itself, or that is still within its grace period.
fn removal(pod: &Pod, budgets: &DisruptionBudgets, node: &str) -> Option<Write> {
    let name = format!("pod {}/{}", pod.namespace().unwrap_or_default(), pod.name_any());
    let Some(due) = &pod.metadata.deletion_timestamp else {
        let why = budgets.current_blocker(pod)?.message;
        return Some(Write::delete(pod, format!("delete {name}, which blocks the drain of {node}: {why}")));
    };
    (due.0 <= Timestamp::now()).then(|| match pod.finalizers() {
        [] => Write::delete_now(
            pod,
            format!("delete {name} at once, since it does not end and blocks the drain of {node}"),
        ),
        _ => {
            let description = format!("clear the finalizers of {name}, which blocks the drain of {node}");
            Write::merge(pod, json!({"metadata": {"finalizers": null}}), description)
        }
    })
}
