//! A component's conditions, from what its check read.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::types::wait::{Reason, Wait, one_line};

/// One look at a component. With nothing listed, it is healthy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CheckReading {
    pub progressing: Vec<String>,
    pub failing: Vec<String>,
    /// Those of `progressing` whose status is older than their spec, and so says nothing.
    pub stale: Vec<String>,
    /// Why it could not be read.
    pub unknown: Option<Wait>,
}

impl CheckReading {
    pub fn unknown(why: Wait) -> Self {
        Self { unknown: Some(why), ..Self::default() }
    }

    pub fn failing_if(fails: bool, why: String) -> Self {
        Self { failing: fails.then_some(why).into_iter().collect(), ..Self::default() }
    }

    /// Several rollouts may name one component; it is as bad as their worst reading.
    pub fn merge(&mut self, other: Self) {
        self.progressing.extend(other.progressing);
        self.failing.extend(other.failing);
        self.stale.extend(other.stale);
        self.unknown = self.unknown.take().or(other.unknown);
    }

    /// What a gate on this component waits for.
    pub fn wait_for_component(&self, component: &str) -> Option<Wait> {
        if let Some(why) = &self.unknown {
            return Some(Wait::new(why.reason, format!("check {component}: {}", why.message)));
        }
        let problems = if self.failing.is_empty() { &self.progressing } else { &self.failing };
        let is_only_stale = self.failing.is_empty() && problems.iter().all(|problem| self.stale.contains(problem));
        let reason = if is_only_stale { Reason::StaleStatus } else { Reason::Unhealthy };
        (!problems.is_empty()).then(|| Wait::new(reason, format!("check {component}: {}", lines(problems))))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum ConditionType {
    Available,
    Progressing,
    Degraded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumIter)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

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

/// Sorted, so that the same problems always give the same text.
fn lines(problems: &[String]) -> String {
    let mut sorted = problems.to_vec();
    sorted.sort();
    sorted.dedup();
    one_line(&sorted.join("; "))
}

/// The three conditions. One keeps its transition time for as long as it keeps its status.
pub fn component_conditions(
    reading: &CheckReading,
    failed_upgrades: &[String],
    before: &[Condition],
    now: Timestamp,
) -> Vec<Condition> {
    use ConditionType::{Available, Degraded, Progressing};

    let cause = if !reading.failing.is_empty() {
        Some((Degraded, "Failing", lines(&reading.failing)))
    } else if !failed_upgrades.is_empty() {
        Some((Degraded, "UpgradeFailed", lines(failed_upgrades)))
    } else if !reading.progressing.is_empty() {
        Some((Progressing, "NotReady", lines(&reading.progressing)))
    } else {
        None
    };
    let (holds, reason, message) = cause.unwrap_or((Available, "Passing", "the check passes".into()));
    let condition = |kind| {
        let (status, reason, message) = match &reading.unknown {
            _ if kind == holds && kind == Degraded => (ConditionStatus::True, reason.to_owned(), message.clone()),
            Some(why) => (ConditionStatus::Unknown, why.reason.to_string(), why.message.clone()),
            None if kind == holds => (ConditionStatus::True, reason.to_owned(), message.clone()),
            None => (ConditionStatus::False, reason.to_owned(), String::new()),
        };
        let unchanged = before.iter().find(|old| old.kind == kind && old.status == status);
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
    fn a_failed_read_is_neither_available_nor_degraded() {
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
            progressing: problems.iter().map(|p| p.to_string()).collect(),
            ..CheckReading::default()
        };
        let first = component_conditions(&progressing(&["a", "b"]), &[], &[], at(0));
        assert_eq!(component_conditions(&progressing(&["b", "a"]), &[], &first, at(5)), first);
        assert_eq!(component_conditions(&progressing(&["c"]), &[], &first, at(5))[1].last_transition_time, at(0));
        let times: Vec<_> = component_conditions(&CheckReading::default(), &[], &first, at(9))
            .iter()
            .map(|c| c.last_transition_time)
            .collect();
        assert_eq!(times, [at(9), at(9), at(0)]);
    }
}
