//! Yes-or-no questions about an upgrade, which Admission, the reconciler and the status ask.

use super::{
    ActiveAttempt, AttemptOrigin, Omission, OnVersionCause, SoakRole, Upgrade, UpgradeState, attempt::AttemptStage,
};
use crate::domain::{spec::rollout::RolloutSpec, types::wait::Reason};

impl ActiveAttempt {
    fn has_problem(&self) -> bool {
        let checkpoint = self.attempt.checkpoint.as_ref();
        !self.attempt.is_starting() && checkpoint.is_some_and(|stored| stored.clocks.has_problem())
    }

    fn is_stuck(&self) -> bool {
        let is_forward =
            self.attempt.stage == AttemptStage::Forward && matches!(self.origin, AttemptOrigin::Upgrade(_));
        let is_unreachable = self.wait.as_ref().is_some_and(|wait| wait.reason == Reason::Unreachable);
        is_forward && !self.attempt.is_in_before_hooks() && is_unreachable
    }

    /// Whether the attempt can neither go on nor be deferred, so that only `skip` gets the run past it.
    pub fn is_stuck_after_problem(&self) -> bool {
        self.has_problem() && self.is_stuck()
    }
}

impl Upgrade {
    /// Whether the target is in an incident that no person has excused.
    pub fn has_counted_incident(&self) -> bool {
        self.on_version()
            .is_some_and(|on_version| on_version.health.incident.is_some() && on_version.soak_role != SoakRole::Excused)
    }

    /// Whether the upgrade appears in the status.
    pub fn is_shown(&self) -> bool {
        self.listed || self.active_attempt().is_some() || self.is_held_unlisted()
    }

    /// Whether the fleet file no longer selects the target while a temporary change by fleetup is still in place.
    /// `skip` abandons that change.
    pub fn is_held_unlisted(&self) -> bool {
        !self.listed
            && self.held.is_some()
            && self.active_attempt().is_none()
            && self.omission() != Some(Omission::Skipped)
    }

    /// Whether an attempt is in flight and has given up some or all of its slots.
    pub fn has_released_slots(&self) -> bool {
        self.active_attempt().is_some_and(ActiveAttempt::has_released_slots)
    }

    /// Whether an attempt is upgrading the cluster itself.
    pub fn is_upgrading_cluster(&self) -> bool {
        self.in_flight().is_some_and(|attempt| attempt.policy.capabilities.whole_cluster)
    }

    /// How many attempts the cluster may have while this upgrade has one. `spec` is that of its rollout, if the fleet
    /// file has the rollout.
    pub fn max_concurrent_in_cluster(&self, spec: Option<&RolloutSpec>) -> usize {
        spec.filter(|_| !self.is_upgrading_cluster()).map_or(1, |spec| spec.max_concurrent_per_cluster)
    }

    /// Whether the target has reached a hop of `via`, and waits there for its wave.
    pub fn is_waiting_at_hop(&self) -> bool {
        self.on_version().is_some_and(|on_version| on_version.is_at_hop)
    }

    /// Whether the target is on the run's version.
    pub fn is_on_final_version(&self) -> bool {
        self.on_version().is_some_and(|on_version| !on_version.is_at_hop)
    }

    /// Whether the attempt has failed while the target is still changing.
    pub fn is_overdue(&self) -> bool {
        self.in_flight().is_some_and(|attempt| attempt.stage == AttemptStage::Overdue)
    }

    /// Whether the upgrade waits to start, to continue from a hop, or to start its rollback.
    pub fn is_waiting(&self) -> bool {
        self.is_waiting_at_hop()
            || matches!(self.state, UpgradeState::Waiting(_) | UpgradeState::RollbackWaiting { .. })
    }

    /// Whether the upgrade waits only for Admission and the schedule.
    pub fn is_ready(&self) -> bool {
        let waits = self.current_waits();
        let has_only_gates = !waits.is_empty() && waits.iter().all(|wait| wait.reason.is_gate());
        self.is_waiting() && !self.is_waiting_at_hop() && has_only_gates
    }

    /// Whether the target is unreachable, or was unhealthy before fleetup wrote to it. After `deferAfter` such an
    /// upgrade may be deferred.
    pub fn is_stuck(&self) -> bool {
        match &self.state {
            UpgradeState::Waiting(waiting) => waiting.waits.first().is_some_and(|wait| wait.reason.is_deferrable()),
            UpgradeState::InFlight(active) => active.is_stuck(),
            _ => false,
        }
    }

    /// Whether the upgrade waits for another attempt at a version that the target was set to before, and the target is
    /// not known to be healthy on that version. This counts against the version, so the upgrade is not deferred as it
    /// would be for an unrelated problem of the cluster.
    pub fn is_unhealthy_on_version(&self) -> bool {
        let UpgradeState::Waiting(waiting) = &self.state else { return false };
        let Some(reason) = waiting.waits.first().map(|wait| wait.reason) else { return false };
        let is_unproven = waiting.retry.is_some() && (reason.is_unknown() || reason == Reason::InProgress);
        let has_version = self.last_change.as_ref().is_some_and(|last| last.to == *self.hop_version());
        let has_failed =
            self.last_result.as_ref().is_some_and(|last| !last.succeeded && last.to == *self.hop_version());
        let cannot_be_retried = waiting.retry.is_some() && has_failed && reason.is_unknown();
        (has_version && (reason == Reason::Unhealthy || is_unproven))
            || cannot_be_retried
            || self.waits_for(Reason::ClusterFailing)
    }

    /// Whether the target is upgraded, its run needs to know its health, and its cluster does not answer.
    pub fn is_upgraded_and_unreachable(&self) -> bool {
        self.on_version().is_some() && self.waits_for(Reason::Unreachable)
    }

    fn has_problem_in_flight(&self) -> bool {
        self.active_attempt().is_some_and(ActiveAttempt::has_problem)
    }

    /// Whether the target was unhealthy on the version when it was last seen, and has neither failed nor been excused.
    pub fn has_open_problem(&self) -> bool {
        self.is_unhealthy_on_version()
            || (self.has_counted_incident() && !self.counts_as_failure())
            || (self.has_problem_in_flight() && !self.has_failure())
    }

    /// Whether the cluster does not answer, and the target was unhealthy on the version when it was last seen.
    pub fn is_unreachable_after_problem(&self) -> bool {
        (self.incident().is_some() || self.has_problem_in_flight()) && self.waits_for(Reason::Unreachable)
    }

    /// Whether the next step depends only on fleetup, and needs nothing but another probe.
    pub fn needs_prompt_probe(&self) -> bool {
        let has_follow_up = self.failure().is_some_and(|failure| failure.follow_up.is_some());
        has_follow_up || (self.rollback().is_some() && self.is_waiting() && self.waits_for(Reason::InProgress))
    }

    /// Whether the upgrade cannot start because its image does not exist, or is still being looked up.
    pub fn awaits_image(&self) -> bool {
        self.unconfirmed_image.is_some() && matches!(self.state, UpgradeState::Waiting(_))
    }

    /// Whether the run does not apply to the target in its current state.
    pub fn is_out_of_scope(&self) -> bool {
        self.omission().is_some_and(Omission::is_out_of_scope)
    }

    /// Whether this upgrade lets later rollouts start in its cluster: the run does not apply to the target, or the
    /// target is on the run's version and is known to be healthy, or a person has excused it.
    pub fn is_done_for_later_rollouts(&self) -> bool {
        let Some(on_version) = self.on_version() else { return self.is_out_of_scope() };
        let is_healthy = on_version.health.incident.is_none() && on_version.waits.is_empty();
        !on_version.is_at_hop && !self.counts_as_failure() && (is_healthy || on_version.soak_role == SoakRole::Excused)
    }

    /// Whether fleetup has changed the target's version in this run, and has not rolled that change back.
    pub fn has_changed_version(&self) -> bool {
        self.last_change.as_ref().is_some_and(|last| last.run == self.run)
    }

    /// True from the moment a fault is confirmed or a rollback is requested, so that no other upgrade starts meanwhile.
    pub fn has_failure(&self) -> bool {
        match &self.state {
            UpgradeState::Failed(_) | UpgradeState::RollbackWaiting { .. } => true,
            UpgradeState::InFlight(active) => {
                active.attempt.fault.is_some() || active.next_rollback.is_some() || self.rollback().is_some()
            }
            UpgradeState::OnVersion(on_version) => on_version.how == OnVersionCause::Late,
            UpgradeState::Waiting(_) | UpgradeState::Omitted { .. } => false,
        }
    }

    pub fn is_failure_accepted(&self) -> bool {
        self.is_failure_accepted
    }

    /// Whether the upgrade counts against `maxFailures`.
    pub fn counts_as_failure(&self) -> bool {
        self.has_failure() && !self.is_failure_accepted
    }
}
