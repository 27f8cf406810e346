//! The pods or nodes of a target, and the rules that tell churn from a fault.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{schedule::time_after, types::names::short_list};

/// For how long a restart counts towards `restartTolerance`.
const RESTART_WINDOW: Duration = Duration::from_hours(24);

/// One pod or node of a target. Drivers leave out instances that are terminating.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    /// Stays the same for as long as the instance exists, as a pod's UID does.
    pub id: String,
    /// Such as `pod cart-0`, for messages.
    pub name: String,
    /// The sum over all containers. A container that has crashed and is about to restart is counted already.
    pub restarts: u32,
    pub state: InstanceState,
}

/// The readiness of an instance. Each message names the instance and quotes the cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InstanceState {
    Ready,
    /// Not ready for an ordinary reason: the instance is new, has just restarted, or is on a node that is going away.
    Starting(String),
    /// The instance should exist, but has not been created yet.
    Missing(String),
    /// The instance is in a crash loop, or was ready and no longer is.
    Failing(String),
}

impl Instance {
    /// An instance without containers, identified by its name: a node, or an entry in an operator's status.
    pub fn named(name: impl Into<String>, state: InstanceState) -> Self {
        let name = name.into();
        Self { id: name.clone(), name, restarts: 0, state }
    }

    pub fn is_ready(&self) -> bool {
        self.state == InstanceState::Ready
    }

    /// Why the instance is not ready. `None` if it is ready.
    pub fn unready_reason(&self) -> Option<&str> {
        match &self.state {
            InstanceState::Ready => None,
            InstanceState::Starting(message) | InstanceState::Missing(message) | InstanceState::Failing(message) => {
                Some(message)
            }
        }
    }
}

/// The restarts and the unready time of a target's instances, kept between observations. The tracker is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InstanceTracker {
    /// The instances that have restarted, by id. `None` until the first observation, whose counts are the baseline.
    restarts: Option<BTreeMap<String, Restarts>>,
    /// For how long each instance has been observed starting or missing, by id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    unready: BTreeMap<String, Duration>,
}

/// The restart count of one instance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Restarts {
    count: u32,
    /// When the count was last seen to rise.
    seen_at: Option<Timestamp>,
}

impl Restarts {
    fn is_recent(&self, now: Timestamp) -> bool {
        self.seen_at.is_some_and(|at| now < time_after(at, RESTART_WINDOW))
    }
}

impl InstanceTracker {
    /// Records the restart counts, and describes the new restarts unless they are tolerated. Restarts are tolerated
    /// while no instance has restarted twice within 24 hours, and at most `tolerated` instances have restarted once.
    pub fn observe_restarts(&mut self, instances: &[Instance], tolerated: usize, now: Timestamp) -> Option<String> {
        let is_first = self.restarts.is_none();
        let known = self.restarts.get_or_insert_default();
        let mut restarted = Vec::new();
        let mut repeated = Vec::new();
        for instance in instances.iter().filter(|instance| instance.restarts > 0) {
            let record = known.entry(instance.id.clone()).or_insert(Restarts { count: 0, seen_at: None });
            let added = instance.restarts.saturating_sub(record.count);
            record.count = record.count.max(instance.restarts);
            if added == 0 || is_first {
                continue;
            }
            if added > 1 || record.is_recent(now) {
                repeated.push(instance.name.as_str());
            }
            restarted.push(instance.name.as_str());
            record.seen_at = Some(now);
        }
        let with_restarts: Vec<_> =
            instances.iter().filter(|instance| instance.restarts > 0).map(|instance| &instance.id).collect();
        known.retain(|id, record| record.is_recent(now) || with_restarts.contains(&id));

        let recently_restarted = known.values().filter(|record| record.is_recent(now)).count();
        if !repeated.is_empty() {
            Some(format!("{} restarted more than once", short_list(repeated)))
        } else if !restarted.is_empty() && recently_restarted > tolerated {
            let names = short_list(restarted);
            Some(format!(
                "{names} restarted; that makes {recently_restarted} of {} pods in 24 hours, and restartTolerance allows {tolerated}",
                instances.len()
            ))
        } else {
            None
        }
    }

    /// Records which instances are starting or missing, `elapsed` after the previous observation. Returns the instance
    /// that has been in such a state for longest, and for how long.
    pub fn observe_unready<'a>(
        &mut self,
        instances: &'a [Instance],
        elapsed: Duration,
    ) -> Option<(&'a Instance, Duration)> {
        let earlier = std::mem::take(&mut self.unready);
        let mut longest: Option<(&Instance, Duration)> = None;
        for instance in instances {
            if !matches!(instance.state, InstanceState::Starting(_) | InstanceState::Missing(_)) {
                continue;
            }
            let lasted = earlier.get(&instance.id).map_or(Duration::ZERO, |lasted| *lasted + elapsed);
            self.unready.insert(instance.id.clone(), lasted);
            if longest.is_none_or(|(_, most)| lasted > most) {
                longest = Some((instance, lasted));
            }
        }
        longest
    }

    pub fn has_unready(&self) -> bool {
        !self.unready.is_empty()
    }

    /// Makes the next observation the new baseline for restart counts, as is needed after a drain of the cluster.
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

    /// For each observation, whether it shows restarts beyond a tolerance of one pod.
    fn untolerated_restarts(observations: &[(i64, [u32; 3])]) -> Vec<bool> {
        let mut tracker = InstanceTracker::default();
        observations
            .iter()
            .map(|(second, counts)| tracker.observe_restarts(&pods(counts), 1, at(*second)).is_some())
            .collect()
    }

    #[test]
    fn one_restart_is_tolerated_and_a_second_within_a_day_is_not() {
        assert_eq!(
            untolerated_restarts(&[(0, [7, 0, 0]), (1, [8, 0, 0]), (2, [9, 0, 0]), (3, [9, 0, 0])]),
            [false, false, true, false]
        );
        assert_eq!(untolerated_restarts(&[(0, [0, 0, 0]), (1, [1, 0, 0]), (2, [1, 1, 0])]), [false, false, true]);
        assert_eq!(untolerated_restarts(&[(0, [0, 0, 0]), (1, [0, 2, 0])]), [false, true]);
        assert_eq!(untolerated_restarts(&[(0, [0, 0, 0]), (1, [1, 0, 0]), (90_000, [2, 0, 0])]), [false, false, false]);
    }

    #[test]
    fn unready_time_is_counted_separately_for_each_pod() {
        let starting = |id: &str| {
            [Instance { id: id.into(), state: InstanceState::Starting(String::new()), ..pods(&[0])[0].clone() }]
        };
        let mut tracker = InstanceTracker::default();
        let lasted = ["a", "a", "a", "b"]
            .map(|id| tracker.observe_unready(&starting(id), Duration::from_secs(10)).unwrap().1.as_secs());
        assert_eq!(lasted, [0, 10, 20, 0]);
    }
}
