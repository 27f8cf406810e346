//! The faults and delays that can be injected into a simulated cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use serde::{Deserialize, Serialize};

/// The faults of one cluster. The default is a healthy cluster whose pods start and stop immediately.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Faults {
    /// Requests and watches over the network are disconnected without a response.
    pub down: bool,
    /// Requests over the network are accepted, and get no response while this is set.
    pub hung: bool,
    /// Watches over the network end, and requests get a plain-text 404, as from a proxy that has lost its route.
    pub proxy_not_found: bool,
    pub latency_ms: u32,
    /// The fraction of requests, from 0 to 1, that get a 503 and have no effect.
    pub error_rate: f64,
    /// The fraction of requests that take effect, but whose response is lost.
    pub lost_reply_rate: f64,
    /// The workload controllers stop, so statuses become stale.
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
    /// By image tag: pods with that tag are ready for this long, crash, restart, and are ready again.
    pub crash_every_ms: BTreeMap<String, u32>,
    /// By image tag: pods with that tag enter a crash loop at this age, even though they were ready.
    pub crashing_after_ms: BTreeMap<String, u32>,
    /// By pod name: the pod restarts until its restart count reaches this value, and is ready afterwards.
    pub pod_restarts: BTreeMap<String, u32>,
    /// Pods, by name, that lose readiness and do not restart.
    pub unready_pods: BTreeSet<String>,
    /// Each Deployment and StatefulSet is scaled this often, by one pod: up, up, down, down. 0 disables scaling.
    pub autoscale_every_ms: u32,
    /// A node for DaemonSet pods is added or removed this often: add, add, remove, remove. 0 disables node churn.
    pub node_churn_every_ms: u32,
}

/// Why a JSON description of faults was rejected.
#[derive(Debug, thiserror::Error)]
pub enum ParseFaultsError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("errorRate and lostReplyRate must be from 0 to 1")]
    RateOutOfRange,
}

impl FromStr for Faults {
    type Err = ParseFaultsError;

    fn from_str(json: &str) -> Result<Self, ParseFaultsError> {
        let faults: Self = serde_json::from_str(json)?;
        let rates = [faults.error_rate, faults.lost_reply_rate];
        if rates.iter().all(|rate| (0.0..=1.0).contains(rate)) {
            Ok(faults)
        } else {
            Err(ParseFaultsError::RateOutOfRange)
        }
    }
}
