//! The `stableFor` clock of an attempt. Churn neither restarts this clock nor counts towards the deadline.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::{
    health::{Instance, InstanceState, InstanceTracker},
    schedule::time_after,
    spec::rollout::AttemptPolicy,
};

/// The state of the `stableFor` clock.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stability {
    /// The instances that have to become ready before the clock starts. `None` while an instance is missing.
    awaited: Option<BTreeSet<String>>,
    /// How much of `stableFor` has passed. `None` until the clock starts.
    #[serde(rename = "held")]
    stable_time: Option<Duration>,
    /// For how long most instances have been unready. That time does not count towards `stableFor`.
    mostly_down: Option<Duration>,
    /// Whether an instance has been starting or missing for `failAfter`.
    is_stuck: bool,
    /// The attempt's observed time at the last observation.
    read_at: Option<Duration>,
    #[serde(rename = "parts")]
    instances: InstanceTracker,
}

/// The state of the `stableFor` clock after one observation of the instances.
pub enum StabilityStatus {
    /// The clock has not started. The message names the instance that the clock waits for.
    NotYet(String),
    /// The clock ends after `left`, unless `paused` says why it is paused. Observe again after `within`.
    Counting { remaining: Duration, paused: Option<String>, within: Duration },
    /// The clock has to start again.
    Broken(String),
}

impl Stability {
    pub fn has_begun(&self) -> bool {
        self.stable_time.is_some()
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    pub fn add_time(&mut self, gap: Duration) {
        if let Some(clock) = self.mostly_down.as_mut().or(self.stable_time.as_mut()) {
            *clock += gap;
        }
    }

    /// Stops the clock. If the clock was running, returns the time that is lost.
    pub fn reset(&mut self) -> Option<Duration> {
        self.awaited = None;
        let down = self.mostly_down.take().unwrap_or_default();
        self.stable_time.take().map(|stable_time| stable_time + down)
    }

    /// Records an observation in which no instance is failing. `observed` is the attempt's observed time.
    pub fn observe(&mut self, instances: &[Instance], policy: &AttemptPolicy, observed: Duration) -> StabilityStatus {
        let elapsed = self.read_at.replace(observed).map_or(Duration::ZERO, |then| observed.saturating_sub(then));
        let tolerated = policy.restart_tolerance.resolve(instances.len());
        let restarts =
            self.instances.observe_restarts(instances, tolerated, time_after(Timestamp::UNIX_EPOCH, observed));
        let slowest = self.instances.observe_unready(instances, elapsed);
        let unready_reason = slowest.and_then(|(instance, _)| instance.unready_reason()).unwrap_or_default();
        let unready_for = slowest.map(|(_, lasted)| lasted);
        self.is_stuck = unready_for.is_some_and(|lasted| lasted >= policy.fail_after());

        if !self.has_begun() {
            if let Some(reason) = self.await_instances(instances) {
                return StabilityStatus::NotYet(reason);
            }
        } else if let Some(restarts) = restarts {
            return StabilityStatus::Broken(restarts);
        } else if self.is_stuck || self.mostly_down.is_some_and(|lasted| lasted >= policy.fail_after()) {
            return StabilityStatus::Broken(unready_reason.to_owned());
        }

        let remaining = policy.stable_for.saturating_sub(*self.stable_time.get_or_insert_default());
        let unready = instances.iter().filter(|instance| !instance.is_ready()).count();
        let until_stuck = unready_for.map_or(Duration::MAX, |lasted| policy.fail_after().saturating_sub(lasted));
        if unready * 2 > instances.len() {
            self.mostly_down.get_or_insert_default();
            StabilityStatus::Counting { remaining, paused: Some(unready_reason.to_owned()), within: until_stuck }
        } else {
            self.mostly_down = None;
            StabilityStatus::Counting { remaining, paused: None, within: remaining.min(until_stuck) }
        }
    }

    /// The unready reason of an instance that existed when the last old instance went away, and has not been ready
    /// since.
    fn await_instances(&mut self, instances: &[Instance]) -> Option<String> {
        // If an awaited instance was replaced before it became ready, wait for its replacement instead.
        self.awaited.take_if(|awaited| awaited.iter().any(|id| instances.iter().all(|instance| instance.id != *id)));
        let unready = || instances.iter().filter(|instance| !instance.is_ready());
        if self.awaited.is_none()
            && let Some(missing) = unready().find(|instance| matches!(instance.state, InstanceState::Missing(_)))
        {
            return missing.unready_reason().map(String::from);
        }
        let is_awaited =
            |instance: &&Instance| self.awaited.as_ref().is_none_or(|awaited| awaited.contains(&instance.id));
        let remaining: Vec<_> = unready().filter(is_awaited).collect();
        self.awaited = Some(remaining.iter().map(|instance| instance.id.clone()).collect());
        remaining.first()?.unready_reason().map(String::from)
    }
}
