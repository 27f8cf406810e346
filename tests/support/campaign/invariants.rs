//! Checks the safety invariants by observing the clusters. The checker shares no code with the daemon.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs,
    path::PathBuf,
    sync::{Mutex, MutexGuard},
    time::{Duration, Instant},
};

use fleetup::sim::remote::{items, text};
use serde_json::Value;

use super::{
    driver::Driver,
    programs::KILL_LOG,
    scenario::{CLUSTERS, MAX_CONCURRENT, Scenario},
};
use crate::support::{
    member::{Member, STATEFUL_SET_PATH},
    test_env::upgrade,
};

/// The longest time from the daemon's last read of the fleet file to the arrival of its write, on a busy machine.
const MAX_WRITE_DELAY: Duration = Duration::from_millis(1500);
/// The same for a commit, which takes several processes to make and to push.
const MAX_COMMIT_DELAY: Duration = Duration::from_secs(4);

/// What the checker has recorded in one scenario.
#[derive(Default)]
pub struct CheckerState {
    pub violations: Vec<String>,
    /// How often each fault has hit something.
    pub fired: BTreeMap<String, u32>,
    pub frozen_since: Option<Instant>,
    pub paused_since: Option<Instant>,
    pub has_second_daemon: bool,
    /// Whether the second person has begun to approve.
    pub has_second_approval: bool,
    /// Whether a person has raised `maxFailures`.
    pub allows_a_failure: bool,
    /// Once the rollout's result has been checked, no more writes are.
    pub is_finished: bool,
    /// The indexes of the clusters in which a fault has hit a program's request or its launch.
    pub interrupted: BTreeSet<usize>,
    /// The indexes of the clusters whose Lease was taken after the attempt in the crashing cluster had ended.
    pub leased_after_failure: BTreeSet<usize>,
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
    pub scenario: Scenario,
    pub members: Vec<Member>,
    /// The folder with the logs of the scenario's programs.
    pub folder: PathBuf,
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

    pub fn max_write_delay(&self) -> Duration {
        if self.scenario.driver.is_git() { MAX_COMMIT_DELAY } else { MAX_WRITE_DELAY }
    }

    fn has_taken_effect(&self, since: Option<Instant>) -> bool {
        since.is_some_and(|since| since.elapsed() > self.max_write_delay())
    }

    /// Whether a program for this cluster was killed, or got an error. Its upgrade may then fail, until it is retried.
    pub fn is_interrupted(&self, index: usize) -> bool {
        let killed = fs::read_to_string(self.folder.join(KILL_LOG)).unwrap_or_default();
        killed.lines().any(|cluster| cluster == CLUSTERS[index]) || self.state().interrupted.contains(&index)
    }

    /// Whether the upgrade in this cluster has a cause to fail.
    pub fn may_fail(&self, index: usize) -> bool {
        self.scenario.crashing_cluster == Some(CLUSTERS[index]) || self.is_interrupted(index)
    }

    /// Records that `writer` has created or renewed the cluster's Lease.
    pub fn record_lease(&self, index: usize, writer: &str) {
        let mut state = self.state();
        let has_failed = |other: &usize| {
            self.scenario.crashing_cluster == Some(CLUSTERS[*other]) && !state.lease_holders.contains_key(other)
        };
        // Only with a rollback is the failure certain to be stored before its Lease is released.
        if self.scenario.driver.rolls_back()
            && state.started.iter().any(has_failed)
            && !state.lease_holders.contains_key(&index)
        {
            state.leased_after_failure.insert(index);
        }
        state.lease_holders.insert(index, writer.into());
    }

    /// `pause --all` holds only the daemons of the first store.
    pub(super) fn is_paused(&self, writer: &str) -> bool {
        writer == "ours" && self.has_taken_effect(self.state().paused_since)
    }

    async fn is_upgraded(&self, index: usize) -> bool {
        self.scenario.driver.is_on(&self.members[index], self.scenario.driver.new_version()).await
    }

    /// Checks a write before the request is forwarded.
    pub async fn check_write(&self, write: &TargetWrite<'_>) {
        let &TargetWrite { index, writer, is_patch, may_start, ref body } = write;
        let name = CLUSTERS[index];
        if self.state().is_finished {
            return;
        }
        self.state().last_written_cluster = index;
        let resource_version = &body["metadata"]["resourceVersion"];
        let has_test = items(body).any(|operation| operation["op"] == "test");
        let has_precondition = resource_version.is_string() || has_test;
        self.require(!is_patch || has_precondition, format!("{name}: a patch has no precondition: {body}"));
        if self.scenario.driver == Driver::StatefulSet {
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
        if may_start && !self.is_interrupted(index) && !self.state().started.contains(&index) {
            self.check_start(index, writer).await;
        }
    }

    /// Checks the commit that has started a cluster's upgrade. A commit does not show which store it came from.
    pub async fn check_commit(&self, index: usize) {
        let name = CLUSTERS[index];
        self.state().last_written_cluster = index;
        self.require(name != "frozen", "frozen: the cluster was written to under a freeze");
        let holder = self.state().lease_holders.get(&index).cloned();
        self.require(holder.is_some(), format!("{name}: a commit was made without the Lease"));
        self.check_start(index, &holder.unwrap_or_default()).await;
    }

    async fn check_start(&self, index: usize, writer: &str) {
        let (is_frozen, is_approved, is_halted, others, stores) = {
            let mut state = self.state();
            state.starting.insert(index);
            let is_approved = index == 0 || !self.scenario.has_sign_in || state.has_second_approval;
            let is_halted =
                state.leased_after_failure.contains(&index) && !state.allows_a_failure && !state.has_second_daemon;
            let others: Vec<_> =
                state.started.union(&state.starting).copied().filter(|other| *other != index).collect();
            (
                self.has_taken_effect(state.frozen_since),
                is_approved,
                is_halted,
                others,
                1 + usize::from(state.has_second_daemon),
            )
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
            (is_approved, "before two people had approved"),
            (!is_halted, "after the version had failed"),
            (index == 0 || self.is_upgraded(0).await, "ahead of the canary"),
            (moving < MAX_CONCURRENT * stores, "with no slot free"),
        ] {
            self.require(holds, format!("{}: the upgrade was started {violation}", CLUSTERS[index]));
        }
    }

    /// Whether the clusters show no more work to be done.
    pub fn is_rollout_over(&self) -> bool {
        let CheckerState { lease_holders, started, .. } = &*self.state();
        let has_failed = started.iter().any(|index| Some(CLUSTERS[*index]) == self.scenario.crashing_cluster);
        lease_holders.is_empty() && (has_failed || started.len() == CLUSTERS.len() - 1)
    }

    /// Checks that every wait has a reason, that no upgrade is shown as done before it is, and that none fails with no
    /// cause.
    pub async fn check_status(&self, status: &Value) {
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let upgrade = upgrade(status, name);
            self.excuse_lost_launch(index, &upgrade);
            match text(&upgrade["phase"]) {
                "Pending" => self.require(
                    !text(&upgrade["reason"]).is_empty() && !text(&upgrade["message"]).is_empty(),
                    format!("{name}: the upgrade is pending with no reason"),
                ),
                "Upgraded" | "UpToDate" => self.require(
                    self.is_upgraded(index).await,
                    format!("{name}: the status shows a success, and the target is not on the version"),
                ),
                "Failed" | "RollingBack" | "RolledBack" | "RollbackFailed" => {
                    self.require(self.may_fail(index), format!("{name}: a good version has failed: {upgrade}"));
                }
                _ => {}
            }
        }
    }

    /// Checks the clusters after the rollout has ended. `attempts` and `counted` are the totals of all stores.
    pub async fn check_final_state(&self, status: &Value, attempts: &[Value], counted: f64) {
        let started = self.state().started.clone();
        let (old, new) = (self.scenario.driver.old_version(), self.scenario.driver.new_version());
        let mut recorded = 0;
        for (index, member) in self.members.iter().enumerate() {
            let name = member.name.as_str();
            let was_moved = started.contains(&index);
            let (version, expected_results, phases): (_, &[&str], _) = if !was_moved {
                (Some(old), &[], ["Pending"; 2])
            } else if self.scenario.crashing_cluster != Some(name) {
                (Some(new), &["succeeded"], ["Upgraded", "UpToDate"])
            } else if self.scenario.driver.rolls_back() {
                (Some(old), &["rolled_back"], ["RolledBack", "Failed"])
            } else {
                (None, &["failed"], ["Failed"; 2])
            };
            let own_attempts = attempts.iter().filter(|attempt| attempt["cluster"] == name);
            let mut results: Vec<_> = own_attempts.map(|attempt| text(&attempt["result"])).collect();
            recorded += results.len();
            if self.is_interrupted(index) {
                results.retain(|result| !["failed", "rolled_back", "rollback_failed"].contains(result));
            }
            let reported = upgrade(status, name);
            let may_stay = name == "frozen" || self.scenario.crashing_cluster.is_some();
            self.require(was_moved || may_stay, format!("{name}: the cluster was never upgraded"));
            self.require(results == expected_results, format!("{name}: the results of its attempts are {results:?}"));
            self.require(phases.contains(&text(&reported["phase"])), format!("{name}: the status says {reported}"));
            if let Some(version) = version {
                let is_on_version = self.scenario.driver.is_on(member, version).await;
                self.require(is_on_version, format!("{name}: the target is not on {version}"));
            }
            if version == Some(new) && !self.is_interrupted(index) {
                let is_once = self.scenario.driver.was_requested_once(member).await;
                self.require(is_once, format!("{name}: the upgrade was not requested exactly once"));
            }
        }
        self.require(counted == recorded as f64, format!("{recorded} results were recorded, and {counted} counted"));
    }
}
