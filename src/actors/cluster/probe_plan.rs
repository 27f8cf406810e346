//! Which targets the next probe covers, in a cluster with many.
//!
//! A *complete* probe covers every target, once in each probe interval. In between, a *partial* probe covers only the
//! targets that are due, so that the work for one upgrade does not grow with the number of targets.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use crate::domain::{reconcile::ProbeTiming, types::names::UpgradeId};

const FIRST_POLL_DELAY: Duration = Duration::from_millis(500);
/// A complete probe that can wait follows the last one after this many times the time which that one took.
const REST_FACTOR: u32 = 10;

/// A rollout's starts lead to about this many complete probes, however many targets it has.
const COMPLETE_PROBES_PER_ROLLOUT: usize = 20;

/// When each target of one cluster is due.
pub struct ProbePlan {
    interval: Duration,
    complete_at: Instant,
    /// See [`REST_FACTOR`].
    rested_at: Instant,
    starts_since_complete: usize,
    /// The upgrades that are due now, and may be about to start.
    requested: BTreeSet<UpgradeId>,
    timers: HashMap<UpgradeId, TargetTimer>,
    /// The last delay of each upgrade that is being polled. It doubles each time.
    poll_delays: HashMap<UpgradeId, Duration>,
    /// The probe that is running, and when it began.
    running: Option<(ProbeScope, Instant)>,
}

struct TargetTimer {
    due_at: Instant,
    /// A routine probe is not enough.
    needs_full_read: bool,
}

/// The targets of one probe.
#[derive(Clone, Debug, PartialEq)]
pub struct ProbeScope {
    /// `None` for a complete probe.
    pub only: Option<BTreeSet<UpgradeId>>,
    pub may_start: BTreeSet<UpgradeId>,
    pub needs_full_read: bool,
}

impl ProbePlan {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            interval,
            complete_at: now,
            rested_at: now,
            starts_since_complete: 0,
            requested: BTreeSet::new(),
            timers: HashMap::new(),
            poll_delays: HashMap::new(),
            running: None,
        }
    }

    pub fn request_complete(&mut self, at: Instant) {
        self.complete_at = self.complete_at.min(at);
    }

    /// For a reason that may come up again with each upgrade, such as a check whose status changes.
    pub fn request_complete_after_rest(&mut self) {
        self.request_complete(self.rested_at);
    }

    /// Call this before a start that relies on the health of other targets. `target_count` is that of its rollout.
    pub fn count_start(&mut self, target_count: usize, now: Instant) {
        self.starts_since_complete += 1;
        if self.starts_since_complete * COMPLETE_PROBES_PER_ROLLOUT >= target_count {
            self.request_complete(now);
        }
    }

    pub fn request(&mut self, id: UpgradeId) {
        self.requested.insert(id);
    }

    pub fn has_requests(&self) -> bool {
        !self.requested.is_empty()
    }

    /// Makes the target due after a delay that doubles with each call, and is at most `max_delay`.
    pub fn poll(&mut self, id: &UpgradeId, max_delay: Option<Duration>, now: Instant) {
        let delay = self.poll_delays.get(id).map_or(FIRST_POLL_DELAY, |last| last.saturating_mul(2));
        let delay = delay.min(max_delay.unwrap_or(self.interval));
        self.poll_delays.insert(id.clone(), delay);
        // The complete probes poll it from here on, and would find thousands of timers running out just before them.
        if delay < self.interval {
            self.timers.insert(id.clone(), TargetTimer { due_at: now + delay, needs_full_read: true });
        }
    }

    /// The upgrades that are being polled.
    pub fn polled(&self) -> impl Iterator<Item = &UpgradeId> {
        self.poll_delays.keys()
    }

    pub fn reset_backoff(&mut self, id: &UpgradeId) {
        self.poll_delays.remove(id);
    }

    /// Replaces the timer of a target that a probe has covered.
    pub fn set_timer(&mut self, id: &UpgradeId, timing: ProbeTiming, now: Instant) {
        self.timers.remove(id);
        if let Some(delay) = timing.delay() {
            let needs_full_read = timing.read_within.is_some();
            self.timers.insert(id.clone(), TargetTimer { due_at: now + delay, needs_full_read });
        }
    }

    /// The time until something is due.
    pub fn delay(&self, now: Instant) -> Duration {
        let due_at = self.timers.values().map(|timer| timer.due_at).fold(self.complete_at, Instant::min);
        if self.has_requests() { Duration::ZERO } else { due_at.saturating_duration_since(now) }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.delay(now).is_zero()
    }

    /// The scope of the probe that begins now. [`Self::finish`] or [`Self::abandon`] has to follow.
    pub fn begin(&mut self, now: Instant) -> ProbeScope {
        let is_complete = self.complete_at <= now;
        let due: Vec<_> = self.timers.iter().filter(|(_, timer)| is_complete || timer.due_at <= now).collect();
        let may_start = std::mem::take(&mut self.requested);
        let scope = ProbeScope {
            only: (!is_complete).then(|| due.iter().map(|(id, _)| *id).chain(&may_start).cloned().collect()),
            needs_full_read: due.iter().any(|(_, timer)| timer.needs_full_read)
                || (!is_complete && !may_start.is_empty()),
            may_start,
        };
        if is_complete {
            self.starts_since_complete = 0;
            self.complete_at = now + self.interval;
        }
        self.running = Some((scope.clone(), now));
        scope
    }

    /// Ends the running probe, and drops the timers that it has served.
    pub fn finish(&mut self, now: Instant) {
        let Some((scope, began_at)) = self.running.take() else { return };
        match scope.only {
            Some(ids) => self.timers.retain(|id, _| !ids.contains(id)),
            None => {
                self.timers.clear();
                self.rested_at = now + (now - began_at) * REST_FACTOR;
                // A probe that takes longer than the interval must still leave turns for partial probes.
                if self.complete_at == began_at + self.interval {
                    self.complete_at = now + self.interval;
                }
            }
        }
    }

    /// Makes the targets of the running probe due again, because its results will not be used.
    pub fn abandon(&mut self) {
        let Some((scope, began_at)) = self.running.take() else { return };
        self.requested.extend(scope.may_start);
        if scope.only.is_none() {
            self.request_complete(began_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::upgrade_id;

    const SECOND: Duration = Duration::from_secs(1);

    /// A plan whose first complete probe has just ended.
    fn probed_plan(now: Instant) -> ProbePlan {
        let mut plan = ProbePlan::new(60 * SECOND, now);
        assert_eq!(plan.begin(now).only, None);
        plan.finish(now);
        plan
    }

    #[test]
    fn partial_probes_cover_what_is_due_and_do_not_put_off_the_complete_probe() {
        let start = Instant::now();
        let mut plan = probed_plan(start);
        let after = |seconds| ProbeTiming { read_within: None, probe_within: Some(seconds * SECOND) };
        plan.set_timer(&upgrade_id("soon"), after(5), start);
        plan.set_timer(&upgrade_id("later"), after(90), start);
        assert_eq!(plan.delay(start), 5 * SECOND);
        plan.request(upgrade_id("next"));
        let scope = plan.begin(start + 5 * SECOND);
        assert_eq!(scope.only, Some([upgrade_id("soon"), upgrade_id("next")].into()));
        assert_eq!(scope.may_start, [upgrade_id("next")].into());
        plan.finish(start + 6 * SECOND);
        assert_eq!(plan.delay(start + 6 * SECOND), 54 * SECOND);
        assert_eq!(plan.begin(start + 60 * SECOND).only, None);
    }

    #[test]
    fn nothing_is_lost_with_an_abandoned_probe_or_while_a_probe_runs() {
        let start = Instant::now();
        let mut plan = probed_plan(start);
        plan.request(upgrade_id("next"));
        plan.request_complete(start);
        let scope = plan.begin(start);
        plan.abandon();
        assert_eq!(plan.begin(start), scope);
        plan.request_complete(start + SECOND);
        plan.finish(start + 2 * SECOND);
        assert!(plan.is_due(start + 2 * SECOND));
    }

    #[test]
    fn at_most_a_twentieth_of_a_rollouts_targets_start_between_two_complete_probes() {
        let now = Instant::now();
        for (target_count, expected) in [(1, 1), (20, 1), (21, 2), (2000, 100)] {
            let mut plan = probed_plan(now);
            let is_due_after_start = |_: &usize| {
                plan.count_start(target_count, now);
                plan.is_due(now)
            };
            assert_eq!((1..).find(is_due_after_start), Some(expected));
        }
    }

    #[test]
    fn polling_backs_off_until_the_complete_probes_take_over() {
        let now = Instant::now();
        let mut plan = probed_plan(now);
        let delays = [(); 8].map(|()| {
            plan.set_timer(&upgrade_id("a"), ProbeTiming::default(), now);
            plan.poll(&upgrade_id("a"), None, now);
            plan.delay(now).as_millis()
        });
        assert_eq!(delays, [500, 1000, 2000, 4000, 8000, 16000, 32000, 60000]);
    }
}
