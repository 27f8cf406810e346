//! How far an OpenShift upgrade has got: its step, its updated operators and nodes, and how long each step took.

use std::time::Duration;

use jiff::Timestamp;

use super::{api::ClusterOperator, observation::OpenShiftObservation};
use crate::domain::{
    types::step::{Step, StepProgress},
    upgrade::attempt::Progress,
};

/// `None` if either time is unknown.
fn duration_between(start: Option<Timestamp>, end: Option<Timestamp>) -> Option<Duration> {
    Some(Duration::try_from(end?.duration_since(start?)).unwrap_or_default())
}

impl OpenShiftObservation {
    pub fn is_operator_updated(&self, operator: &ClusterOperator) -> bool {
        operator.status.versions.iter().any(|operand| operand.name == "operator" && operand.version == self.to.as_str())
    }

    /// Counts the updated operators and nodes together.
    pub fn progress(&self) -> Progress {
        let count = |number: usize| u32::try_from(number).unwrap_or(u32::MAX);
        let mut done = count(self.operators.iter().filter(|operator| self.is_operator_updated(operator)).count());
        let mut total = count(self.operators.len());
        for pool in self.pools_to_upgrade() {
            total = total.saturating_add(pool.status.machine_count);
            if self.is_accepted() {
                done = done.saturating_add(self.pools.updated_node_count(pool, &self.to));
            }
        }
        Progress { done: done.min(total), total }
    }

    pub fn current_step(&self) -> Step {
        if !self.is_accepted() {
            if self.is_requested() { Step::Request } else { Step::Preparation }
        } else if !self.is_control_plane_done() {
            Step::ControlPlane
        } else if self.outdated_pools().next().is_some() {
            Step::Workers
        } else {
            Step::Verification
        }
    }

    /// The durations come from the cluster's own timestamps, so they are right even if fleetup was not watching.
    pub fn step_with_durations(&self) -> StepProgress {
        let step = self.current_step();
        let entry = self.history_entry().filter(|entry| entry.is_completed());
        let started_at = entry.and_then(|entry| entry.started_time.0);
        let control_plane_done_at = entry.and_then(|entry| entry.completion_time.0);
        let workers_done_at = self.pools_to_upgrade().filter_map(|pool| pool.status.conditions.since("Updated")).max();
        let mut durations = Vec::new();
        if let Some(duration) = duration_between(started_at, control_plane_done_at) {
            durations.push((Step::ControlPlane, duration));
        }
        if step == Step::Verification
            && !self.keeps_pools_paused()
            && let Some(duration) = duration_between(control_plane_done_at, workers_done_at)
        {
            durations.push((Step::Workers, duration));
        }
        StepProgress {
            step: Some(step),
            durations: durations.into_iter().collect(),
            stalled_drains: self.drains.stalled.clone(),
        }
    }
}
