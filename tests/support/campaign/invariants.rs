//! Checks the safety invariants by observing the clusters. The checker shares no code with the daemon.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use fleetup::sim::remote::{is_true, items, text};
use serde_json::Value;

use super::scenario::{CLUSTERS, MAX_CONCURRENT, NEW, OLD};
use crate::support::{
    member::{Member, STATEFUL_SET_PATH},
    pod_log::PodHistory,
    test_env::upgrade,
};

/// The longest time from the daemon's last read of the fleet file to the arrival of its write, on a busy machine.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(1500);
const UPGRADE_ANNOTATION: &str = "fleetup.io/upgrade";

/// What the checker has recorded in one scenario.
#[derive(Default)]
pub struct CheckerState {
    pub violations: Vec<String>,
    /// How often each fault has hit something.
    pub fired: BTreeMap<String, u32>,
    pub frozen_since: Option<Instant>,
    pub paused_since: Option<Instant>,
    pub has_second_daemon: bool,
    /// For each cluster, the daemon that last wrote the Lease.
    pub lease_holders: HashMap<usize, String>,
    /// The index of the cluster that was last written to.
    pub last_written_cluster: usize,
}

/// Checks each write of a scenario, and the final state of its clusters.
pub struct InvariantChecker {
    pub members: Vec<Member>,
    pub crashing_cluster: Option<&'static str>,
    pub state: Mutex<CheckerState>,
}

fn tag(spec: &Value) -> &str {
    text(&spec["containers"][0]["image"]).rsplit(':').next().unwrap()
}

async fn is_healthy_on(member: &Member, version: &str) -> bool {
    let is_healthy = |pod: &&Value| {
        tag(&pod["spec"]) == version
            && is_true(&pod["status"], "Ready")
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    items(&member.get("api/v1/pods").await["items"]).filter(is_healthy).count() == 3
}

impl InvariantChecker {
    pub fn state(&self) -> MutexGuard<'_, CheckerState> {
        self.state.lock().unwrap()
    }

    pub fn count_fault(&self, fault: impl std::fmt::Debug) {
        *self.state().fired.entry(format!("{fault:?}")).or_default() += 1;
    }

    /// Records the violation unless the invariant holds.
    pub fn require(&self, holds: bool, violation: impl std::fmt::Display) {
        if !holds {
            self.state().violations.push(violation.to_string());
        }
    }

    /// Checks a patch or an eviction from the daemon `writer`, before the request is forwarded.
    pub async fn check_write(&self, index: usize, writer: &str, body: &Value) {
        let member = &self.members[index];
        let name = CLUSTERS[index];
        let (holder, is_frozen, is_paused, stores) = {
            let mut state = self.state();
            state.last_written_cluster = index;
            let is_frozen = state.frozen_since.is_some_and(|since| since.elapsed() > MAX_WRITE_DELAY);
            let is_paused =
                writer == "ours" && state.paused_since.is_some_and(|since| since.elapsed() > MAX_WRITE_DELAY);
            (state.lease_holders.get(&index).cloned(), is_frozen, is_paused, 1 + usize::from(state.has_second_daemon))
        };
        let set = member.get(STATEFUL_SET_PATH).await;
        let is_eviction = body["deleteOptions"].is_object();
        let precondition = if is_eviction {
            &body["deleteOptions"]["preconditions"]["uid"]
        } else {
            &body["metadata"]["resourceVersion"]
        };
        self.require(precondition.is_string(), format!("{name}: a write has no precondition"));
        if !is_eviction && *precondition != set["metadata"]["resourceVersion"] {
            // The API server will refuse this patch with a conflict.

            return;
        }
        self.require(name != "frozen", "frozen: the cluster was written to under a freeze");
        self.require(holder.as_deref() == Some(writer), format!("{name}: {writer} wrote without the Lease"));
        let moves = is_eviction || body["spec"]["template"].is_object();
        self.require(
            !(moves && is_paused),
            format!("{name}: a pod or the template was changed while everything was paused"),
        );
        let current_version = tag(&set["spec"]["template"]["spec"]);
        match tag(&body["spec"]["template"]["spec"]) {
            NEW if current_version == OLD => {
                self.require(!is_frozen, format!("{name}: the upgrade was started under a freeze"));
                self.require(
                    set["metadata"]["generation"] == 1,
                    format!("{name}: the upgrade was started a second time"),
                );
                let is_due = index == 0 || is_healthy_on(&self.members[0], NEW).await;
                self.require(is_due, format!("{name}: the upgrade was started ahead of the canary"));
                let mut moving = 0;
                for other in &self.members {
                    let other_set = other.get(STATEFUL_SET_PATH).await;
                    if other_set["metadata"]["annotations"][UPGRADE_ANNOTATION].is_string() {
                        moving += 1;
                    }
                }
                self.require(
                    moving < MAX_CONCURRENT * stores,
                    format!("{name}: the upgrade was started with no slot free"),
                );
            }
            OLD => self.require(self.crashing_cluster == Some(name), format!("{name}: a good version was rolled back")),
            _ if body["spec"]["updateStrategy"].is_object() => {
                self.require(
                    is_healthy_on(member, current_version).await,
                    format!("{name}: the update strategy was restored before the pods were healthy"),
                );
            }
            _ => {}
        }
    }

    /// Whether the clusters show no more work to be done.
    pub async fn is_rollout_over(&self) -> bool {
        let mut moved = 0;
        let mut has_failed = false;
        for member in &self.members {
            let metadata = member.get(STATEFUL_SET_PATH).await["metadata"].take();
            if metadata["annotations"][UPGRADE_ANNOTATION].is_string() {
                return false;
            }
            moved += usize::from(metadata["generation"] != 1);
            has_failed |= metadata["annotations"]["fleetup.io/failed"].is_string();
        }
        has_failed || moved == CLUSTERS.len() - 1
    }

    pub fn check_waits_have_reasons(&self, status: &Value) {
        for upgrade in items(&status["rollouts"][0]["upgrades"]).filter(|upgrade| upgrade["phase"] == "Pending") {
            self.require(
                upgrade["reason"] != "" && upgrade["message"] != "",
                format!("{}: the upgrade is pending with no reason", upgrade["cluster"]),
            );
        }
    }

    /// Checks the clusters after the rollout has ended. `attempts` and `counted` are the totals of all stores.
    pub async fn check_final_state(&self, pods: &[PodHistory], status: &Value, attempts: &[Value], counted: f64) {
        let mut moved = 0.0;
        for (member, history) in self.members.iter().zip(pods) {
            let name = member.name.as_str();
            let set = member.get(STATEFUL_SET_PATH).await;
            let was_moved = set["metadata"]["generation"] != 1;
            let (version, evicted, expected_results, phases): (_, &[&str], &[&str], _) = if !was_moved {
                (OLD, &[], &[], ["Pending"; 2])
            } else if self.crashing_cluster == Some(name) {
                (OLD, &["cart-2@1.0.0", "cart-2@1.1.0"], &["rolled_back"], ["RolledBack", "Failed"])
            } else {
                (NEW, &["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"], &["succeeded"], ["Upgraded", "UpToDate"])
            };
            moved += f64::from(was_moved);
            let results: Vec<_> = attempts
                .iter()
                .filter(|attempt| attempt["cluster"] == name)
                .map(|attempt| text(&attempt["result"]))
                .collect();
            let reported = upgrade(status, name);
            let strategy = &set["spec"]["updateStrategy"]["type"];
            for (holds, violation) in [
                (
                    was_moved || name == "frozen" || self.crashing_cluster.is_some(),
                    "the cluster was never upgraded".into(),
                ),
                (is_healthy_on(member, version).await, format!("the pods are not healthy on {version}")),
                (history.taken_down == evicted, format!("a needless or missing eviction: {:?}", history.taken_down)),
                (history.max_unavailable <= 1, format!("{} pods were down at once", history.max_unavailable)),
                (
                    strategy == "RollingUpdate" && set["metadata"]["annotations"][UPGRADE_ANNOTATION].is_null(),
                    "the update strategy or the annotation was not cleaned up".into(),
                ),
                (results == expected_results, format!("the results of its attempts are {results:?}")),
                (phases.contains(&text(&reported["phase"])), format!("the status says {reported}")),
            ] {
                self.require(holds, format!("{name}: {violation}"));
            }
        }
        self.require(counted == moved, format!("{moved} clusters were moved, and {counted} results counted"));
    }
}
