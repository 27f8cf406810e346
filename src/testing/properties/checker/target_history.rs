//! What one target has shown of its true health, by the rules as the documentation gives them.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{schedule::time_after, spec::rollout::RolloutSpec},
    testing::properties::workload::Workload,
};

const DAY: Duration = Duration::from_hours(24);
const HOUR: Duration = Duration::from_hours(1);

/// What a probe could find out beside the pods.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown {
    Unreachable,
    CheckRunning,
    CheckFails,
    CheckPasses,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Well,
    Faulty,
    Unknown,
}

/// Where the rules leave room, each figure takes the side on which the daemon is right.
#[derive(Default)]
pub struct Record {
    pub is_upgraded: bool,
    /// Anything at all that could be held against it, in its attempt or else since its success.
    pub has_shown_fault: bool,
    /// The most that it can have soaked.
    pub credit: Duration,
    has_been_well_for_an_hour: bool,
    /// Every probe since then has found it well, and the daemon has run throughout.
    pub well_since: Option<Timestamp>,
    /// The same for a fault.
    pub faulty_since: Option<Timestamp>,
    /// It is in an incident for certain, and was last seen at fault then.
    pub last_fault: Option<Timestamp>,
    unreachable_since: Option<Timestamp>,
    /// It has been unreachable for `deferAfter`.
    pub may_be_left_out: bool,
    last: Option<(Timestamp, Health)>,
    /// By pod. `None` until it is first seen.
    restart_counts: Option<BTreeMap<u32, u32>>,
    /// The pod of each restart within 24 h, and when that was seen.
    restarts: Vec<(u32, Timestamp)>,
}

impl Record {
    /// The restarts so far are not held against it.
    pub fn starting_from(workload: &Workload) -> Self {
        let counts = workload.pods.iter().map(|pod| (pod.id, pod.restarts)).collect();
        Self { restart_counts: Some(counts), ..Self::default() }
    }

    pub fn upgraded(self) -> Self {
        Self { is_upgraded: true, ..self }
    }

    pub fn is_in_incident(&self) -> bool {
        self.last_fault.is_some() && !(self.may_be_left_out && self.unreachable_since.is_some())
    }

    /// So long as its wave is open and has not passed.
    pub fn is_on_probation(&self, has_wave_begun_soak: bool) -> bool {
        has_wave_begun_soak || !self.has_been_well_for_an_hour
    }

    pub fn daemon_restarted(&mut self) {
        self.last = None;
        self.well_since = None;
        self.faulty_since = None;
    }

    pub fn observe(&mut self, workload: &Workload, shown: Shown, rules: &RolloutSpec, now: Timestamp) {
        if shown == Shown::Unreachable {
            let since = *self.unreachable_since.get_or_insert(now);
            self.may_be_left_out |= time_after(since, rules.defer_after) <= now;
            return self.take(Health::Unknown, rules, now);
        }
        self.unreachable_since = None;
        let pods = &workload.pods;
        let is_faulty = self.has_too_many_restarts(workload, now)
            || shown == Shown::CheckFails
            || pods.iter().any(|pod| workload.is_crash_looping(pod, now))
            || pods.iter().all(|pod| !workload.is_ready(pod, now));
        let health = match shown {
            _ if is_faulty => Health::Faulty,
            Shown::CheckRunning => Health::Unknown,
            _ => Health::Well,
        };
        self.take(health, rules, now);

        // The daemon may have seen less of that time, so this allows an incident and demands none.
        let fail_after = rules.policy.progress_deadline.min(Duration::from_mins(10));
        if pods.iter().any(|pod| now < pod.unready.end && time_after(pod.unready.start, fail_after) <= now) {
            self.has_shown_fault = true;
            self.well_since = None;
        }
    }

    fn take(&mut self, health: Health, rules: &RolloutSpec, now: Timestamp) {
        let earlier = self.last.replace((now, health));
        if health != Health::Well {
            self.well_since = None;
        }
        if health != Health::Faulty {
            self.faulty_since = None;
        }
        match health {
            Health::Faulty => {
                self.has_shown_fault = true;
                self.last_fault = Some(now);
                self.faulty_since.get_or_insert(now);
                // No soak here is as long as the 24 h that an incident can take back.
                self.credit = Duration::ZERO;
            }
            Health::Well => {
                self.well_since.get_or_insert(now);
                self.last_fault.take_if(|at| time_after(*at, rules.policy.stable_for) <= now);
                if let Some((then, Health::Well)) = earlier {
                    self.credit += now.duration_since(then).unsigned_abs();
                }
                self.has_been_well_for_an_hour |= self.credit >= HOUR;
            }
            Health::Unknown => {}
        }
    }

    /// New restarts are none while, within 24 h, no pod has restarted twice and they touch at most a tenth of the
    /// pods, or one.
    fn has_too_many_restarts(&mut self, workload: &Workload, now: Timestamp) -> bool {
        let restarted = workload.pods.iter().filter(|pod| pod.restarts > 0);
        let counts = restarted.clone().map(|pod| (pod.id, pod.restarts)).collect();
        let Some(earlier) = self.restart_counts.replace(counts) else { return false };
        self.restarts.retain(|(_, at)| now < time_after(*at, DAY));
        let mut has_news = false;
        let mut has_repeated = false;
        for pod in restarted {
            let added = pod.restarts - earlier.get(&pod.id).copied().unwrap_or(0);
            if added > 0 {
                has_news = true;
                has_repeated |= added > 1 || self.restarts.iter().any(|(id, _)| *id == pod.id);
                self.restarts.retain(|(id, _)| *id != pod.id);
                self.restarts.push((pod.id, now));
            }
        }
        has_repeated || (has_news && self.restarts.len() > (workload.pods.len() / 10).max(1))
    }
}
