//! What can be made to go wrong in a cluster, and how fast it works.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// The default is a cluster with nothing wrong, whose pods start and stop at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Faults {
    /// Requests and watches from outside are cut off with no answer.
    pub down: bool,
    /// Requests from outside are taken, and get no answer while this lasts.
    pub hung: bool,
    /// Watches from outside end, and requests get a plain-text 404, as from a proxy that has lost its route.
    pub proxy_not_found: bool,
    pub latency_ms: u32,
    /// The share of requests, from 0 to 1, that get a 503 and have no effect.
    pub error_rate: f64,
    /// The share of requests that take effect, and whose answer is then lost.
    pub lost_reply_rate: f64,
    /// The workload controllers stand still, so statuses go stale.
    pub stalled: bool,
    pub pod_start_ms: u32,
    pub pod_stop_ms: u32,
    /// Image tags whose new pods crash, and releases on which an operator is degraded.
    pub crashing: BTreeSet<String>,
    /// Image tags whose new pods run and never turn ready, and releases whose control plane never finishes.
    pub hanging: BTreeSet<String>,
    /// Releases whose signature cannot be verified, and databases whose OpsRequests are not valid.
    pub unsigned: BTreeSet<String>,
    /// Pods, by name, that crash even though they were ready.
    pub broken_pods: BTreeSet<String>,
    /// By image tag: its pods are ready for this long, crash, restart, and are ready again.
    pub crash_every_ms: BTreeMap<String, u32>,
    /// By image tag: its pods go into a crash loop at this age, even though they were ready.
    pub crashing_after_ms: BTreeMap<String, u32>,
    /// By pod name: it restarts until its restart count is this, and is ready afterwards.
    pub pod_restarts: BTreeMap<String, u32>,
    /// Pods, by name, that lose readiness and do not restart.
    pub unready_pods: BTreeSet<String>,
    /// Each Deployment and StatefulSet is scaled this often, by one pod: up, up, down, down. 0 is never.
    pub autoscale_every_ms: u32,
    /// A node of the DaemonSets joins or leaves this often, in the same order. 0 is never.
    pub node_churn_every_ms: u32,
}

impl FromStr for Faults {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let faults: Self = serde_json::from_str(json).map_err(|error| error.to_string())?;
        let rates = [faults.error_rate, faults.lost_reply_rate];
        if rates.iter().all(|rate| (0.0..=1.0).contains(rate)) {
            Ok(faults)
        } else {
            Err("a rate is from 0 to 1".into())
        }
    }
}
