//! The Available, Progressing and Degraded conditions of a component, derived from the readings of its checks.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::types::wait::{Reason, Wait, one_line};

/// The result of running a component's check once. A reading that lists no problem is healthy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckReading {
    pub progressing: Vec<String>,
    pub failing: Vec<String>,
    /// The entries of `progressing` whose workload has a status older than its spec. Such a status proves nothing.
    pub stale: Vec<String>,
    /// Why the check could not be read.
    pub unknown: Option<Wait>,
}

impl CheckReading {
    pub fn unknown(cause: Wait) -> Self {
        Self { unknown: Some(cause), ..Self::default() }
    }

    pub fn failing_if(is_failing: bool, message: String) -> Self {
        if is_failing { Self { failing: vec![message], ..Self::default() } } else { Self::default() }
    }

    /// Keeps the worst of both readings, because several rollouts may check the same component.
    pub fn merge(&mut self, other: Self) {
        let lists = [
            (&mut self.progressing, other.progressing),
            (&mut self.failing, other.failing),
            (&mut self.stale, other.stale),
        ];
        // Many targets may have the same check.
        for (own, mut added) in lists {
            added.retain(|item| !own.contains(item));
            own.extend(added);
        }
        self.unknown = self.unknown.take().or(other.unknown);
    }

    /// The wait that this reading causes for an upgrade. `None` if the component is healthy.
    pub fn wait_for_component(&self, component: &str) -> Option<Wait> {
        if let Some(wait) = &self.unknown {
            return Some(Wait::new(wait.reason, format!("check {component}: {}", wait.message)));
        }
        let problems = if self.failing.is_empty() { &self.progressing } else { &self.failing };
        if problems.is_empty() {
            return None;
        }
        let is_only_stale = self.failing.is_empty() && problems.iter().all(|problem| self.stale.contains(problem));
        let reason = if is_only_stale { Reason::StaleStatus } else { Reason::Unhealthy };
        Some(Wait::new(reason, format!("check {component}: {}", join_problems(problems))))
    }
}

/// The three conditions that every component has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum ConditionType {
    Available,
    Progressing,
    Degraded,
}

/// The status of a condition, as in Kubernetes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

/// One condition of a component, in the form that Kubernetes uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: ConditionType,
    pub status: ConditionStatus,
    pub reason: String,
    pub message: String,
    pub last_transition_time: Timestamp,
}

/// Joins the problems in sorted order, so that the same problems always give the same text.
fn join_problems(problems: &[String]) -> String {
    let mut sorted = problems.to_vec();
    sorted.sort();
    sorted.dedup();
    one_line(&sorted.join("; "))
}

/// A component's three conditions. A condition keeps its transition time for as long as its status stays the same.
pub fn component_conditions(
    reading: &CheckReading,
    failed_upgrades: &[String],
    previous: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    use ConditionType::{Available, Degraded, Progressing};

    let cause = if !reading.failing.is_empty() {
        Some((Degraded, "Failing", join_problems(&reading.failing)))
    } else if !failed_upgrades.is_empty() {
        Some((Degraded, "UpgradeFailed", join_problems(failed_upgrades)))
    } else if !reading.progressing.is_empty() {
        Some((Progressing, "NotReady", join_problems(&reading.progressing)))
    } else {
        None
    };
    let (true_condition, reason, message) = cause.unwrap_or((Available, "Passing", "the check passes".into()));
    let condition = |kind| {
        let (status, reason, message) = match &reading.unknown {
            _ if kind == true_condition && kind == Degraded => {
                (ConditionStatus::True, reason.to_owned(), message.clone())
            }
            Some(wait) => (ConditionStatus::Unknown, wait.reason.to_string(), wait.message.clone()),
            None if kind == true_condition => (ConditionStatus::True, reason.to_owned(), message.clone()),
            None => (ConditionStatus::False, reason.to_owned(), String::new()),
        };
        let unchanged = previous.iter().find(|old| old.kind == kind && old.status == status);
        Condition {
            kind,
            status,
            reason,
            message,
            last_transition_time: unchanged.map_or(now, |old| old.last_transition_time),
        }
    };
    [Available, Progressing, Degraded].map(condition).into()
}

#[cfg(test)]
mod tests {
    use super::{ConditionStatus::*, *};
    use crate::testing::fixtures::at;

    fn statuses(reading: &CheckReading, failed: &[String]) -> Vec<ConditionStatus> {
        component_conditions(reading, failed, &[], at(0)).iter().map(|condition| condition.status).collect()
    }

    #[test]
    fn a_failed_read_makes_every_condition_unknown() {
        let reading = CheckReading::unknown(Wait::new(Reason::Unreachable, "refused"));
        assert_eq!(statuses(&reading, &[]), [Unknown, Unknown, Unknown]);
        assert!(reading.wait_for_component("calico").is_some());
    }

    #[test]
    fn a_failed_upgrade_degrades_healthy_workloads() {
        assert_eq!(statuses(&CheckReading::default(), &[]), [True, False, False]);
        assert_eq!(statuses(&CheckReading::default(), &["it failed".into()]), [False, False, True]);
    }

    #[test]
    fn only_a_new_status_moves_the_transition_time() {
        let progressing = |problems: &[&str]| CheckReading {
            progressing: problems.iter().map(|problem| problem.to_string()).collect(),
            ..CheckReading::default()
        };
        let first = component_conditions(&progressing(&["a", "b"]), &[], &[], at(0));
        assert_eq!(component_conditions(&progressing(&["b", "a"]), &[], &first, at(5)), first);
        assert_eq!(component_conditions(&progressing(&["c"]), &[], &first, at(5))[1].last_transition_time, at(0));
        let times: Vec<_> = component_conditions(&CheckReading::default(), &[], &first, at(9))
            .iter()
            .map(|condition| condition.last_transition_time)
            .collect();
        assert_eq!(times, [at(9), at(9), at(0)]);
    }
}
