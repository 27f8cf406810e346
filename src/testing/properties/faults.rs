//! The churn, faults, outages and restarts that follow the start of an upgrade in a faulty world.

use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use super::{
    FaultCounts,
    workload::{ModelWorkload, PeriodicFault, WorkloadEvent},
    world::{VersionQuality, World, WorldKind, minutes, random_span, seconds},
};
use crate::domain::{
    schedule::{time_after, window::Span},
    types::names::UpgradeId,
};

impl World {
    /// Schedules the faults that follow the start of an upgrade. Returns the time of a restart of the daemon, if any.
    pub fn schedule_faults_after_start(
        &mut self,
        id: &UpgradeId,
        now: Timestamp,
        fault_counts: &mut FaultCounts,
    ) -> Option<Timestamp> {
        let WorldKind::Faulty(quality) = self.kind else { return None };
        let rng = &mut self.rng;
        let workload = self.targets.get_mut(id)?;
        add_churn(rng, workload, now);
        match (quality, rng.u8(..3)) {
            (VersionQuality::Mixed, 0) => fault_counts.add(add_fault(rng, workload, now)),
            (VersionQuality::Mixed, 1) => {
                let within = [15, 90][rng.usize(..2)];
                workload.failing_check = Some(PeriodicFault::steady(random_span(rng, now, within, 9)));
                fault_counts.add("versions whose check fails once, for minutes");
            }
            (VersionQuality::BadLate, _) => {
                let start = time_after(now, Duration::from_secs(3600 - now.as_second().unsigned_abs() % 1800));
                workload.failing_check =
                    Some(PeriodicFault::steady(Span { start, end: time_after(start, Duration::from_mins(25)) }));
                fault_counts.add("versions whose check fails late");
            }
            _ => {}
        }
        let within = [3, 120][rng.usize(..2)];
        if rng.u8(..8) == 0 {
            self.clusters.get_mut(&id.cluster)?.outages.push(random_span(rng, now, within, 120));
        }
        (rng.u8(..12) == 0).then(|| time_after(now, seconds(rng, 1, within * 60)))
    }
}

/// Adds churn that the daemon has to tolerate. Half of the churn falls into the attempt, and half after the attempt.
fn add_churn(rng: &mut Rng, workload: &mut ModelWorkload, now: Timestamp) {
    let random_time = |rng: &mut Rng| {
        let within = [180, 7200][rng.usize(..2)];
        time_after(now, seconds(rng, 1, within))
    };
    if rng.u8(..3) == 0 {
        // An autoscaler, or nodes that join and leave under a DaemonSet. One in four scales without a break.
        let (steps, longest_pause) = if rng.u8(..4) == 0 { (60, 30) } else { (6, 1200) };
        let mut at = random_time(rng);
        for step in 0..steps {
            let event = if step < 2 || step % 2 == 1 {
                WorkloadEvent::ScaleUp { starts_in: seconds(rng, 20, 90) }
            } else {
                WorkloadEvent::ScaleDown
            };
            workload.schedule(at, event);
            at = time_after(at, seconds(rng, 10, longest_pause));
        }
    }
    if rng.u8(..4) == 0 {
        workload.schedule(
            random_time(rng),
            WorkloadEvent::LoseNode { pod_index: rng.usize(..12), starts_in: seconds(rng, 10, 240) },
        );
    }
    if rng.u8(..4) == 0 {
        workload.schedule(random_time(rng), WorkloadEvent::Restart { pod_index: rng.usize(..12) });
    }
}

/// Adds a fault of the new version, and returns its name. Each fault ends by itself, and its end must lift no halt.
fn add_fault(rng: &mut Rng, workload: &mut ModelWorkload, now: Timestamp) -> &'static str {
    let within = [6, 120][rng.usize(..2)];
    let late = random_span(rng, now, within, 45);
    match rng.u8(..6) {
        0 => {
            workload.crash_loop = Some(PeriodicFault::steady(Span { start: now, end: late.end }));
            "versions that crash at once"
        }
        1 => {
            let until = time_after(now, minutes(rng, 60));
            workload.stuck_until = Some(until);
            workload.schedule(until, WorkloadEvent::Finish);
            "versions that are stuck, and finish by themselves"
        }
        2 => {
            workload.crash_loop = Some(PeriodicFault::steady(late));
            "versions that crash late"
        }
        3 => {
            workload.failing_check = Some(PeriodicFault::steady(late));
            "versions whose check fails late"
        }
        4 => {
            let bad_for = seconds(rng, 5, 300);
            workload.failing_check =
                Some(PeriodicFault { span: late, period: bad_for + seconds(rng, 4, 600), bad_for });
            "versions whose check flaps"
        }
        _ => {
            let longest_pause = [20, 300, 1800][rng.usize(..3)];
            let mut at = late.start;
            while at < late.end {
                workload.schedule(at, WorkloadEvent::Crash { pod_index: rng.usize(..12) });
                at = time_after(at, seconds(rng, 4, longest_pause));
            }
            "versions that are ready between crashes"
        }
    }
}
