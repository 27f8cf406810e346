//! Checks the safety invariants by observing the clusters. The checker shares no code with the daemon.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use fleetup::sim::remote::{items, text};
use serde_json::Value;

use super::{
    driver::Driver,
    scenario::{CLUSTERS, MAX_CONCURRENT},
};
use crate::support::{
    member::{Member, STATEFUL_SET_PATH},
    test_env::upgrade,
};

/// The longest time from the daemon's last read of the fleet file to the arrival of its write, on a busy machine.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(1500);

/// What the checker has recorded in one scenario.
#[derive(Default)]
pub struct CheckerState {
    pub violations: Vec<String>,
    /// How often each fault has hit something.
    pub fired: BTreeMap<String, u32>,
    pub frozen_since: Option<Instant>,
    pub paused_since: Option<Instant>,
    pub has_second_daemon: bool,
    /// For each cluster whose Lease is held, the daemon that last wrote the Lease.
    pub lease_holders: HashMap<usize, String>,
    /// The indexes of the clusters that have accepted a start write.
    pub started: BTreeSet<usize>,
    /// The indexes of the clusters whose start write has been checked, and has no answer yet.
    pub starting: BTreeSet<usize>,
    /// The index of the cluster that was last written to.
    pub last_written_cluster: usize,
}

/// Checks each write of a scenario, and the final state of its clusters.
pub struct InvariantChecker {
    pub driver: Driver,
    pub members: Vec<Member>,
    pub crashing_cluster: Option<&'static str>,
    pub state: Mutex<CheckerState>,
}

/// A request that changes a target.
pub struct TargetWrite<'a> {
    /// The index of the cluster.
    pub index: usize,
    /// The daemon that has sent the request.
    pub writer: &'a str,
    pub is_patch: bool,
    /// See [`Driver::is_start_write`].
    pub may_start: bool,
    pub body: Value,
}

fn has_taken_effect(since: Option<Instant>) -> bool {
    since.is_some_and(|since| since.elapsed() > MAX_WRITE_DELAY)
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

    /// `pause --all` holds only the daemons of the first store.
    pub(super) fn is_paused(&self, writer: &str) -> bool {
        writer == "ours" && has_taken_effect(self.state().paused_since)
    }

    async fn is_upgraded(&self, index: usize) -> bool {
        self.driver.is_on(&self.members[index], self.driver.new_version()).await
    }

    /// Checks a write before the request is forwarded.
    pub async fn check_write(&self, write: &TargetWrite<'_>) {
        let &TargetWrite { index, writer, is_patch, may_start, ref body } = write;
        let name = CLUSTERS[index];
        self.state().last_written_cluster = index;
        let resource_version = &body["metadata"]["resourceVersion"];
        let has_test = items(body).any(|operation| operation["op"] == "test");
        let has_precondition = resource_version.is_string() || has_test;
        self.require(!is_patch || has_precondition, format!("{name}: a patch has no precondition: {body}"));
        if self.driver == Driver::StatefulSet {
            let set = self.members[index].get(STATEFUL_SET_PATH).await;
            if is_patch && *resource_version != set["metadata"]["resourceVersion"] {
                // The API server will refuse this patch with a conflict.
                return;
            }
            self.check_stateful_set_write(write, &set).await;
        }
        self.require(name != "frozen", "frozen: the cluster was written to under a freeze");
        let holds_lease = self.state().lease_holders.get(&index).is_some_and(|holder| holder == writer);
        self.require(holds_lease, format!("{name}: {writer} wrote without the Lease: {body}"));
        if may_start && !self.state().started.contains(&index) {
            self.check_start(index, writer).await;
        }
    }

    async fn check_start(&self, index: usize, writer: &str) {
        let (is_frozen, others, stores) = {
            let mut state = self.state();
            state.starting.insert(index);
            let others: Vec<_> =
                state.started.union(&state.starting).copied().filter(|other| *other != index).collect();
            (has_taken_effect(state.frozen_since), others, 1 + usize::from(state.has_second_daemon))
        };
        let is_paused = self.is_paused(writer);
        let mut moving = 0;
        for other in others {
            let is_leased = self.state().lease_holders.contains_key(&other);
            moving += usize::from(is_leased && !self.is_upgraded(other).await);
        }
        for (holds, violation) in [
            (!is_frozen, "under a freeze"),
            (!is_paused, "while everything was paused"),
            (index == 0 || self.is_upgraded(0).await, "ahead of the canary"),
            (moving < MAX_CONCURRENT * stores, "with no slot free"),
        ] {
            self.require(holds, format!("{}: the upgrade was started {violation}", CLUSTERS[index]));
        }
    }

    /// Whether the clusters show no more work to be done.
    pub fn is_rollout_over(&self) -> bool {
        let CheckerState { lease_holders, started, .. } = &*self.state();
        let has_failed = started.iter().any(|index| Some(CLUSTERS[*index]) == self.crashing_cluster);
        lease_holders.is_empty() && (has_failed || started.len() == CLUSTERS.len() - 1)
    }

    /// Checks that every wait has a reason, and that the status shows no upgrade as done before it is.
    pub async fn check_status(&self, status: &Value) {
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let upgrade = upgrade(status, name);
            match text(&upgrade["phase"]) {
                "Pending" => self.require(
                    upgrade["reason"] != "" && upgrade["message"] != "",
                    format!("{name}: the upgrade is pending with no reason"),
                ),
                "Upgraded" | "UpToDate" => self.require(
                    self.is_upgraded(index).await,
                    format!("{name}: the status shows a success, and the target is not on the version"),
                ),
                _ => {}
            }
        }
    }

    /// Checks the clusters after the rollout has ended. `attempts` and `counted` are the totals of all stores.
    pub async fn check_final_state(&self, status: &Value, attempts: &[Value], counted: f64) {
        let started = self.state().started.clone();
        let (old, new) = (self.driver.old_version(), self.driver.new_version());
        for (index, member) in self.members.iter().enumerate() {
            let name = member.name.as_str();
            let was_moved = started.contains(&index);
            let (version, expected_results, phases): (_, &[&str], _) = if !was_moved {
                (Some(old), &[], ["Pending"; 2])
            } else if self.crashing_cluster != Some(name) {
                (Some(new), &["succeeded"], ["Upgraded", "UpToDate"])
            } else if self.driver.rolls_back() {
                (Some(old), &["rolled_back"], ["RolledBack", "Failed"])
            } else {
                (None, &["failed"], ["Failed"; 2])
            };
            let own_attempts = attempts.iter().filter(|attempt| attempt["cluster"] == name);
            let results: Vec<_> = own_attempts.map(|attempt| text(&attempt["result"])).collect();
            let reported = upgrade(status, name);
            let may_stay = name == "frozen" || self.crashing_cluster.is_some();
            self.require(was_moved || may_stay, format!("{name}: the cluster was never upgraded"));
            self.require(results == expected_results, format!("{name}: the results of its attempts are {results:?}"));
            self.require(phases.contains(&text(&reported["phase"])), format!("{name}: the status says {reported}"));
            if let Some(version) = version {
                let is_on_version = self.driver.is_on(member, version).await;
                self.require(is_on_version, format!("{name}: the target is not on {version}"));
            }
            if version == Some(new) {
                let is_once = self.driver.was_requested_once(member).await;
                self.require(is_once, format!("{name}: the upgrade was not requested exactly once"));
            }
        }
        let moved = started.len() as f64;
        self.require(counted == moved, format!("{moved} clusters were moved, and {counted} results counted"));
    }

    /// Checks the lines `CLUSTER MOMENT` that the hooks have written.
    pub fn check_hooks(&self, log: &str) {
        let started = self.state().started.clone();
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let moments: Vec<_> = log.lines().filter_map(|line| line.strip_prefix(&format!("{name} "))).collect();
            let attempt: &[&str] = match started.contains(&index) {
                false => &[],
                true if self.crashing_cluster == Some(name) => &["before", "finally"],
                true => &["before", "after", "finally"],
            };
            // Each attempt that was withdrawn before its start has run `before` and `finally`.
            let withdrawn = moments.strip_suffix(attempt);
            let is_right = withdrawn.is_some_and(|all| all.chunks(2).all(|pair| pair == ["before", "finally"]));
            self.require(is_right, format!("{name}: the hooks ran as {moments:?}"));
        }
    }
}
