//! The end of a scenario: the commands that a person would give until the rollout has ended, and the last checks.

use std::time::Duration;

use fleetup::sim::remote::{items, text};
use kube::ResourceExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{
    guard::Guard,
    runner::{self, ScenarioRunner},
    scenario::{CLUSTERS, HANGING_CLUSTER},
};
use crate::support::{
    WAIT_TIMEOUT,
    test_env::{Daemon, upgrade},
    wait_until,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long to wait for something that a disabled guard prevents.
const WAIT_WITHOUT_GUARD: Duration = Duration::from_secs(20);
const FAILED_PHASES: [&str; 3] = ["Failed", "RolledBack", "RollbackFailed"];

/// The phases of the upgrades that can start.
fn phases(status: &Value) -> Vec<&str> {
    items(&status["rollouts"][0]["upgrades"])
        .filter(|upgrade| upgrade["cluster"] != "frozen" && upgrade["cluster"] != HANGING_CLUSTER)
        .map(|upgrade| text(&upgrade["phase"]))
        .collect()
}

fn is_moving(status: &Value) -> bool {
    phases(status).iter().any(|phase| ["Upgrading", "RollingBack"].contains(phase))
}

async fn status_of(daemon: &Daemon<'_>) -> Value {
    timeout(Duration::from_secs(2), daemon.status()).await.unwrap_or_default()
}

impl ScenarioRunner<'_> {
    async fn leader_status(&self) -> Value {
        status_of(&self.daemons[self.leader().await]).await
    }

    /// Whether the checker has found enough to end the scenario.
    pub fn has_violation(&self) -> bool {
        let expected = self.scenario.disabled_guard.map_or("", Guard::expected_violation);
        self.checker.state().violations.iter().any(|violation| violation.contains(expected))
    }

    /// The deadline for a wait that cannot end without `guard`.
    fn deadline(&self, guard: Guard) -> Instant {
        Instant::now() + if self.scenario.disabled_guard == Some(guard) { WAIT_WITHOUT_GUARD } else { 4 * WAIT_TIMEOUT }
    }

    /// Waits until the rollout has ended, or the checker has found a violation.
    pub async fn wait_for_end(&self) {
        let deadline = self.deadline(Guard::Deferral);
        loop {
            let status = self.leader_status().await;
            self.checker.check_status(&status).await;
            let has_steered = self.steer(&status).await;
            if self.has_violation() || (!has_steered && self.has_ended(&status).await) {
                return;
            }
            if Instant::now() > deadline {
                let is_held_up = status["rollouts"][0]["waves"][0]["phase"] != "Completed"
                    && upgrade(&status, HANGING_CLUSTER)["wave"] == "canary";
                self.checker.require(!is_held_up, "the hanging cluster has held up the other clusters");
                return self.checker.require(false, format!("the rollout does not end: {}", status["rollouts"]));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Gives the commands that a person would give, and returns whether an upgrade waits for its retry.
    async fn steer(&self, status: &Value) -> bool {
        let daemon = &self.daemons[self.leader().await];
        if status["paused"].is_object() {
            // The daemon has found another store's work and paused. A person would inspect the fleet, and then resume.
            runner::send_command(daemon, "resume").await;
        }
        let is_halted_mid_upgrade = items(&status["rollouts"][0]["upgrades"])
            .any(|upgrade| upgrade["phase"] == "Upgrading" && upgrade["reason"] == "Halted");
        if is_halted_mid_upgrade && self.scenario.crashing_cluster.is_some() && !self.allows_a_failure() {
            // The upgrade was paused when another upgrade failed, and only a person can let it continue.
            self.checker.state().allows_a_failure = true;
            self.env.patch_rollout(json!({"maxFailures": 1}));
        }
        let mut is_retrying = false;
        for (index, name) in CLUSTERS.into_iter().enumerate() {
            let phase = upgrade(status, name)["phase"].take();
            if FAILED_PHASES.contains(&text(&phase))
                && self.checker.is_interrupted(index)
                && self.scenario.crashing_cluster != Some(name)
            {
                is_retrying = true;
                let flags = json!({"cluster": name, "allowUnhealthy": phase == "RollbackFailed"});
                if runner::try_command(daemon, "rollouts/cart/retry", &flags).await {
                    self.checker.count_fault(format_args!("Retry after an interrupted program"));
                }
            }
        }
        is_retrying
    }

    fn allows_a_failure(&self) -> bool {
        self.checker.state().allows_a_failure
    }

    async fn has_ended(&self, status: &Value) -> bool {
        let is_final = |phase: &&str| ["Upgraded", "UpToDate"].contains(phase) || FAILED_PHASES.contains(phase);
        let is_halted = status["rollouts"][0]["phase"] == "Halted"
            && self.scenario.crashing_cluster.is_some()
            && !self.allows_a_failure();
        let has_ended = phases(status).into_iter().filter(is_final).count() == 4 || (is_halted && !is_moving(status));
        // An attempt has its result before its last hook has run.
        let is_closing = items(&status["rollouts"][0]["upgrades"]).any(|upgrade| upgrade["progress"].is_object());
        has_ended && !is_closing && self.is_second_daemon_done(status).await
    }

    /// Whether the second daemon, if there is one, has finished, and the first daemon has noticed all its work.
    async fn is_second_daemon_done(&self, first_status: &Value) -> bool {
        let Some(second_daemon) = &self.second_daemon else { return true };
        let status = status_of(second_daemon).await;
        let is_halted = status["rollouts"][0]["phase"] == "Halted" || status["paused"].is_object();
        // The first daemon notices the work of the second daemon only at its next probe.
        let is_unnoticed =
            |(second, first): (&str, &str)| ["Upgraded", "RolledBack"].contains(&second) && first == "Pending";
        !phases(&status).is_empty()
            && !phases(&status).into_iter().zip(phases(first_status)).any(is_unnoticed)
            && !is_moving(&status)
            && (is_halted || self.scenario.crashing_cluster.is_none() || self.allows_a_failure())
    }

    /// Checks the clusters against what all stores have recorded.
    pub async fn check_results(&self) {
        let mut attempts = Vec::new();
        let mut counted = 0.0;
        let total = async |daemon: &Daemon<'_>| daemon.metric("upgrades_total", &[]).await;
        let leader_total = async || total(&self.daemons[self.leader().await]).await;
        counted += wait_until(leader_total, Option::is_some).await.unwrap();
        if let Some(second_daemon) = &self.second_daemon {
            counted += wait_until(async || total(second_daemon).await, Option::is_some).await.unwrap();
        }
        for daemon in [&self.daemons[self.leader().await]].into_iter().chain(&self.second_daemon) {
            let history: Value = serde_json::from_str(&daemon.text("/api/v1/history?only=attempts").await).unwrap();
            attempts.extend(items(&history["attempts"]).cloned());
        }
        let status = wait_until(async || self.leader_status().await, |status| status["rollouts"].is_array()).await;
        self.checker.check_final_state(&status, &attempts, counted).await;
    }

    /// Makes the upgraded canary's pods crash, and checks that the status comes to show that.
    pub async fn check_late_failure(&self) {
        self.checker.state().is_finished = true;
        let canary = &self.checker.members[0];
        let pods = canary.pods().list(&Default::default()).await.unwrap();
        canary.inject(|faults| {
            faults.broken_pods = pods.iter().map(ResourceExt::name_any).collect();
            faults.crashing_after_ms.insert(self.scenario.driver.new_version().into(), 0);
        });
        self.checker.count_fault(format_args!("Pods crash after the rollout"));
        let deadline = self.deadline(Guard::Incidents);
        loop {
            let shown = upgrade(&self.leader_status().await, "canary");
            if shown["incident"].is_object() || shown["reason"] == "SoakFailed" {
                return;
            }
            if Instant::now() > deadline {
                return self
                    .checker
                    .require(false, format!("canary: its pods crash, and the status shows it as healthy: {shown}"));
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
