//! The pods or nodes of a target, and the rules that tell churn from a fault.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{schedule::time_after, types::names::short_list};

/// For how long a restart counts towards `restartTolerance`.
const RESTART_MEMORY: Duration = Duration::from_hours(24);

/// One pod or node of a target. Drivers leave out those that are terminating.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    /// Stays the same for as long as the part lives, as a pod's UID does.
    pub id: String,
    /// Such as `pod cart-0`, for messages.
    pub name: String,
    /// Of all its containers. A container that has crashed, and is about to restart, counts already.
    pub restarts: u32,
    pub state: InstanceState,
}

/// How a part stands. Each text names the part, and quotes the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstanceState {
    Ready,
    /// Not ready for an ordinary reason: it is new, has just restarted, or its node is leaving.
    Starting(String),
    /// It should exist, and has not been created yet.
    Missing(String),
    /// It is in a crash loop, or was ready and no longer is.
    Failing(String),
}

impl Instance {
    /// A part that has no containers, and that its name identifies: a node, or an operator's report.
    pub fn named(name: impl Into<String>, state: InstanceState) -> Self {
        let name = name.into();
        Self { id: name.clone(), name, restarts: 0, state }
    }

    pub fn is_ready(&self) -> bool {
        self.state == InstanceState::Ready
    }

    /// Why it is not ready.
    pub fn unready_reason(&self) -> Option<&str> {
        match &self.state {
            InstanceState::Ready => None,
            InstanceState::Starting(why) | InstanceState::Missing(why) | InstanceState::Failing(why) => Some(why),
        }
    }
}

/// What has to be remembered about a target's parts between two observations. It is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstanceTracker {
    /// By id, for the parts that have restarted. `None` until the first observation, whose counts are no news.
    restarts: Option<BTreeMap<String, Restarts>>,
    /// By id, for how long each part has been seen starting or missing.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    unready: BTreeMap<String, Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Restarts {
    count: u32,
    /// When the count was last seen to rise.
    seen_at: Option<Timestamp>,
}

impl Restarts {
    fn is_recent(&self, now: Timestamp) -> bool {
        self.seen_at.is_some_and(|at| now < time_after(at, RESTART_MEMORY))
    }
}

impl InstanceTracker {
    /// Takes an observation, and describes the restarts since the last one unless they are tolerated.
    /// They are while no part has restarted twice within 24 hours, and at most `tolerated` parts have once.
    pub fn observe_restarts(&mut self, parts: &[Instance], tolerated: usize, now: Timestamp) -> Option<String> {
        let is_first = self.restarts.is_none();
        let known = self.restarts.get_or_insert_default();
        let mut restarted = Vec::new();
        let mut repeated = Vec::new();
        for part in parts.iter().filter(|part| part.restarts > 0) {
            let record = known.entry(part.id.clone()).or_insert(Restarts { count: 0, seen_at: None });
            let added = part.restarts.saturating_sub(record.count);
            record.count = record.count.max(part.restarts);
            if added == 0 || is_first {
                continue;
            }
            if added > 1 || record.is_recent(now) {
                repeated.push(part.name.as_str());
            }
            restarted.push(part.name.as_str());
            record.seen_at = Some(now);
        }
        let with_restarts: Vec<_> = parts.iter().filter(|part| part.restarts > 0).map(|part| &part.id).collect();
        known.retain(|id, record| record.is_recent(now) || with_restarts.contains(&id));

        let touched = known.values().filter(|record| record.is_recent(now)).count();
        if !repeated.is_empty() {
            Some(format!("{} restarted more than once", short_list(repeated)))
        } else if !restarted.is_empty() && touched > tolerated {
            let names = short_list(restarted);
            Some(format!(
                "{names} restarted; that makes {touched} of {} pods in 24 hours, and restartTolerance allows {tolerated}",
                parts.len()
            ))
        } else {
            None
        }
    }

    /// Takes an observation that comes `elapsed` after the last, and returns the part that has been starting or
    /// missing for longest, with that time.
    pub fn observe_unready<'a>(
        &mut self,
        parts: &'a [Instance],
        elapsed: Duration,
    ) -> Option<(&'a Instance, Duration)> {
        let earlier = std::mem::take(&mut self.unready);
        let mut longest: Option<(&Instance, Duration)> = None;
        for part in parts {
            if !matches!(part.state, InstanceState::Starting(_) | InstanceState::Missing(_)) {
                continue;
            }
            let lasted = earlier.get(&part.id).map_or(Duration::ZERO, |lasted| *lasted + elapsed);
            self.unready.insert(part.id.clone(), lasted);
            if longest.is_none_or(|(_, most)| lasted > most) {
                longest = Some((part, lasted));
            }
        }
        longest
    }

    pub fn has_unready(&self) -> bool {
        !self.unready.is_empty()
    }

    /// The restart counts of the next observation will be no news, as after a drain of the cluster.
    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::at;

    fn pods(restarts: &[u32]) -> Vec<Instance> {
        let pod = |(index, restarts): (usize, &u32)| Instance {
            id: index.to_string(),
            name: format!("pod cart-{index}"),
            restarts: *restarts,
            state: InstanceState::Ready,
        };
        restarts.iter().enumerate().map(pod).collect()
    }

    /// Whether each observation shows restarts that are not tolerated, where one pod may restart.
    fn news(observations: &[(i64, [u32; 3])]) -> Vec<bool> {
        let mut tracker = InstanceTracker::default();
        observations
            .iter()
            .map(|(second, counts)| tracker.observe_restarts(&pods(counts), 1, at(*second)).is_some())
            .collect()
    }

    #[test]
    fn one_restart_is_tolerated_and_a_second_within_a_day_is_not() {
        assert_eq!(
            news(&[(0, [7, 0, 0]), (1, [8, 0, 0]), (2, [9, 0, 0]), (3, [9, 0, 0])]),
            [false, false, true, false]
        );
        assert_eq!(news(&[(0, [0, 0, 0]), (1, [1, 0, 0]), (2, [1, 1, 0])]), [false, false, true]);
        assert_eq!(news(&[(0, [0, 0, 0]), (1, [0, 2, 0])]), [false, true]);
        assert_eq!(news(&[(0, [0, 0, 0]), (1, [1, 0, 0]), (90_000, [2, 0, 0])]), [false, false, false]);
    }

    #[test]
    fn each_starting_pod_has_a_clock_of_its_own() {
        let starting = |id: &str| {
            [Instance { id: id.into(), state: InstanceState::Starting(String::new()), ..pods(&[0])[0].clone() }]
        };
        let mut tracker = InstanceTracker::default();
        let lasted = ["a", "a", "a", "b"]
            .map(|id| tracker.observe_unready(&starting(id), Duration::from_secs(10)).unwrap().1.as_secs());
        assert_eq!(lasted, [0, 10, 20, 0]);
    }
}
