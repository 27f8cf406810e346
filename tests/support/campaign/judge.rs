//! The promises, as seen from the clusters. It shares no code with the daemon, and asks it only what it claims.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use fleetup::sim::remote::{is_true, items, text};
use serde_json::Value;

use super::plot::{CLUSTERS, MAX_CONCURRENT, NEW, OLD};
use crate::support::{
    lab::upgrade,
    member::{Member, STATEFUL_SET_PATH},
    pod_log::PodHistory,
};

/// From the daemon's last look at the fleet file to its write's arrival, on a busy machine.
const IN_TRANSIT: Duration = Duration::from_millis(1500);
const MARK: &str = "fleetup.io/upgrade";

#[derive(Default)]
pub struct CheckerState {
    pub violations: Vec<String>,
    /// How often each fault has hit something.
    pub fired: BTreeMap<String, u32>,
    pub frozen_since: Option<Instant>,
    pub paused_since: Option<Instant>,
    pub has_second_daemon: bool,
    /// For each cluster, whose write of the Lease was the last to land.
    pub lease_holders: HashMap<usize, String>,
    /// The cluster that was last written to.
    pub last_written_cluster: usize,
}

pub struct InvariantChecker {
    pub members: Vec<Member>,
    pub crashing_cluster: Option<&'static str>,
    pub state: Mutex<CheckerState>,
}

fn tag(spec: &Value) -> &str {
    text(&spec["containers"][0]["image"]).rsplit(':').next().unwrap()
}

async fn is_well_on(member: &Member, version: &str) -> bool {
    let is_well = |pod: &&Value| {
        tag(&pod["spec"]) == version
            && is_true(&pod["status"], "Ready")
            && pod["metadata"]["deletionTimestamp"].is_null()
    };
    items(&member.get("api/v1/pods").await["items"]).filter(is_well).count() == 3
}

impl InvariantChecker {
    pub fn state(&self) -> MutexGuard<'_, CheckerState> {
        self.state.lock().unwrap()
    }

    pub fn count_fault(&self, fault: impl std::fmt::Debug) {
        *self.state().fired.entry(format!("{fault:?}")).or_default() += 1;
    }

    pub fn require(&self, holds: bool, promise: impl std::fmt::Display) {
        self.state().violations.extend((!holds).then(|| promise.to_string()));
    }

    /// A patch or an eviction has come in from `who`, and has not been passed on yet.
    pub async fn check_write(&self, index: usize, who: &str, body: &Value) {
        let (member, name) = (&self.members[index], CLUSTERS[index]);
        let (holder, is_frozen, is_paused, stores) = {
            let mut notes = self.state();
            notes.last_written_cluster = index;
            let is_frozen = notes.frozen_since.is_some_and(|since| since.elapsed() > IN_TRANSIT);
            let is_paused = who == "ours" && notes.paused_since.is_some_and(|since| since.elapsed() > IN_TRANSIT);
            (notes.lease_holders.get(&index).cloned(), is_frozen, is_paused, 1 + usize::from(notes.has_second_daemon))
        };
        let (set, is_eviction) = (member.get(STATEFUL_SET_PATH).await, body["deleteOptions"].is_object());
        let precondition = if is_eviction {
            &body["deleteOptions"]["preconditions"]["uid"]
        } else {
            &body["metadata"]["resourceVersion"]
        };
        self.require(precondition.is_string(), format!("{name}: a write has no precondition"));
        if !is_eviction && *precondition != set["metadata"]["resourceVersion"] {
            return;
        }
        self.require(name != "frozen", "frozen: it was written to under a freeze");
        self.require(holder.as_deref() == Some(who), format!("{name}: {who} wrote without the Lease"));
        let moves = is_eviction || body["spec"]["template"].is_object();
        self.require(!(moves && is_paused), format!("{name}: it was moved while everything was paused"));
        let set_to = tag(&set["spec"]["template"]["spec"]);
        match tag(&body["spec"]["template"]["spec"]) {
            NEW if set_to == OLD => {
                self.require(!is_frozen, format!("{name}: it was started under a freeze"));
                self.require(set["metadata"]["generation"] == 1, format!("{name}: it was started a second time"));
                let is_due = index == 0 || is_well_on(&self.members[0], NEW).await;
                self.require(is_due, format!("{name}: it was started ahead of the canary"));
                let mut moving = 0;
                for other in &self.members {
                    moving +=
                        usize::from(other.get(STATEFUL_SET_PATH).await["metadata"]["annotations"][MARK].is_string());
                }
                self.require(moving < MAX_CONCURRENT * stores, format!("{name}: it was started with no slot free"));
            }
            OLD => self.require(self.crashing_cluster == Some(name), format!("{name}: a good version was rolled back")),
            _ if body["spec"]["updateStrategy"].is_object() => {
                self.require(is_well_on(member, set_to).await, format!("{name}: it was let go before it was well"));
            }
            _ => {}
        }
    }

    /// Whether the clusters show no more work to be done.
    pub async fn is_rollout_over(&self) -> bool {
        let (mut moved, mut has_failed) = (0, false);
        for member in &self.members {
            let metadata = member.get(STATEFUL_SET_PATH).await["metadata"].take();
            if metadata["annotations"][MARK].is_string() {
                return false;
            }
            moved += usize::from(metadata["generation"] != 1);
            has_failed |= metadata["annotations"]["fleetup.io/failed"].is_string();
        }
        has_failed || moved == CLUSTERS.len() - 1
    }

    pub fn check_waits_have_reasons(&self, status: &Value) {
        for it in items(&status["rollouts"][0]["upgrades"]).filter(|it| it["phase"] == "Pending") {
            self.require(
                it["reason"] != "" && it["message"] != "",
                format!("{}: it waits with no reason", it["cluster"]),
            );
        }
    }

    /// When all is at rest. `attempts` and `counted` are what all stores have together.
    pub async fn check_final_state(&self, pods: &[PodHistory], status: &Value, attempts: &[Value], counted: f64) {
        let mut moved = 0.0;
        for (member, seen) in self.members.iter().zip(pods) {
            let (name, set) = (member.name.as_str(), member.get(STATEFUL_SET_PATH).await);
            let was_moved = set["metadata"]["generation"] != 1;
            let (version, evicted, result, phases): (_, &[&str], &[&str], _) = match was_moved {
                false => (OLD, &[], &[], ["Pending"; 2]),
                true if self.crashing_cluster == Some(name) => {
                    (OLD, &["cart-2@1.0.0", "cart-2@1.1.0"], &["rolled_back"], ["RolledBack", "Failed"])
                }
                true => {
                    (NEW, &["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"], &["succeeded"], ["Upgraded", "UpToDate"])
                }
            };
            moved += f64::from(was_moved);
            let results: Vec<_> =
                attempts.iter().filter(|it| it["cluster"] == name).map(|it| text(&it["result"])).collect();
            let (claim, strategy) = (upgrade(status, name), &set["spec"]["updateStrategy"]["type"]);
            for (holds, promise) in [
                (was_moved || name == "frozen" || self.crashing_cluster.is_some(), "it was never upgraded".into()),
                (is_well_on(member, version).await, format!("it is not well on {version}")),
                (seen.taken_down == evicted, format!("a needless or missing eviction: {:?}", seen.taken_down)),
                (seen.max_unavailable <= 1, format!("{} pods were down at once", seen.max_unavailable)),
                (
                    strategy == "RollingUpdate" && set["metadata"]["annotations"][MARK].is_null(),
                    "something was not put back".into(),
                ),
                (results == result, format!("its results are {results:?}")),
                (phases.contains(&text(&claim["phase"])), format!("the status says {claim}")),
            ] {
                self.require(holds, format!("{name}: {promise}"));
            }
        }
        self.require(counted == moved, format!("{moved} clusters were moved, and {counted} results counted"));
    }
}
