//! The status of a whole run, derived from its waves: halted, paused, progressing, complete or rolled back.

use super::run_index::{MemberSet, RunIndex, WaveIndex};
use crate::domain::{
    run::{ForwardStatus, RollbackStatus, Run, RunState, WavePhase},
    types::{
        names::{UpgradeId, short_list},
        wait::{Reason, Wait},
    },
};

impl RunIndex {
    /// Set if the version has failed in an earlier run, or if a wave is over its `maxFailures`.
    pub(super) fn halt(&self, run: &Run) -> Option<Wait> {
        if let RunState::FailedBefore(wait) = run.state() {
            return Some(Wait::new(Reason::Halted, &wait.message));
        }
        (0..run.waves.len()).find_map(|wave| self.max_failures_halt(wave))
    }

    /// Updates [`crate::domain::run::WaveState::size_at_halt`]. A wave that may lack members seems smaller than it is,
    /// so its size is not recorded yet.
    pub(super) fn record_sizes_at_halt(&mut self, run: &mut Run, may_lack_members: bool) {
        for (wave, state) in run.waves.iter_mut().enumerate() {
            self.waves[wave].size_at_halt = state.size_at_halt;
            if self.waves[wave].failed.len() <= self.max_failures(wave) {
                state.size_at_halt = None;
            } else if !may_lack_members && self.unprobed.is_empty() {
                state.size_at_halt.get_or_insert(self.waves[wave].size);
            }
            self.waves[wave].size_at_halt = state.size_at_halt;
        }
    }

    /// The member's cluster, with its target if the cluster may have several.
    pub(super) fn display_name(&self, id: &UpgradeId) -> String {
        if self.spec.has_target_selector { format!("{} ({})", id.cluster, id.target) } else { id.cluster.to_string() }
    }

    pub(super) fn max_failures_halt(&self, wave: usize) -> Option<Wait> {
        let failed = &self.waves[wave].failed;
        let max_failures = self.max_failures(wave);
        if failed.len() <= max_failures {
            return None;
        }
        let name = |id: &UpgradeId| {
            let note = if self.positions.contains_key(id) { "" } else { " (removed, so skip or accept it)" };
            format!("{}{note}", self.display_name(id))
        };
        let failed = short_list(failed.iter().map(name));
        let WaveIndex { size, size_at_halt, .. } = self.waves[wave];
        let mut limit = max_failures.to_string();
        if let Some(size_at_halt) = size_at_halt
            && self.spec.waves[wave].max_failures.resolve(size) != max_failures
        {
            limit += &format!(", of the {size_at_halt} targets that the wave had when it halted");
        }
        let message = format!(
            "failures in wave {} are over maxFailures ({limit}): {failed}; see `fleetup why CLUSTER`, then `retry`, `skip`, `rollback` or `resume --accept-failures`",
            self.spec.waves[wave].name
        );
        Some(Wait::new(Reason::Halted, message))
    }

    /// Blocks new starts while the wave has problems that would halt the run if they turned into failures.
    pub(super) fn failing_or_unhealthy_gate(&self, wave: usize) -> Option<Wait> {
        let WaveIndex { failed, failing_or_unhealthy, .. } = &self.waves[wave];
        if failing_or_unhealthy.is_empty() || failed.len() + failing_or_unhealthy.len() <= self.max_failures(wave) {
            return None;
        }
        let clusters = short_list(self.cluster_names(failing_or_unhealthy.iter()));
        let message = format!(
            "nothing more starts while these clusters are failing, or were last seen unhealthy on the new version: {clusters}; see `fleetup why CLUSTER`, then wait, or go on without a cluster with `fleetup skip`"
        );
        Some(Wait::new(Reason::WaitingForRecovery, message))
    }

    pub(super) fn forward_status(&self, run: &Run, pause: Option<Wait>, halt: Option<Wait>) -> ForwardStatus {
        if let Some(halt) = halt {
            return ForwardStatus::Halted(halt);
        }
        let guard_pause = run.current_pause().filter(|pause| pause.reason == Reason::GuardRemoved);
        if self.members.is_empty() {
            let wait = guard_pause
                .or_else(|| self.version_gate(run))
                .or_else(|| self.spec.pending_discovery.clone())
                .unwrap_or_else(|| Wait::new(Reason::NoCanary, "the rollout selects no cluster; check its selector"));
            return ForwardStatus::Progressing(Some(wait));
        }
        let current_wave = run.waves.iter().find(|wave| wave.phase != WavePhase::Completed);
        if current_wave.is_none() && !self.waves.iter().any(WaveIndex::has_work) {
            return self.final_status(guard_pause);
        }
        if let Some(pause) = pause {
            return ForwardStatus::Paused(pause);
        }
        let wait = self
            .incident_block
            .clone()
            .or_else(|| self.version_gate(run))
            .or_else(|| self.image_gate())
            .or_else(|| current_wave?.wait.clone())
            .or_else(|| self.remaining_members_wait());
        ForwardStatus::Progressing(wait)
    }

    /// The status of a run whose waves are all complete, and whose members have all ended.
    fn final_status(&self, guard_pause: Option<Wait>) -> ForwardStatus {
        if let Some(discovery) = &self.spec.pending_discovery {
            return ForwardStatus::Progressing(Some(guard_pause.unwrap_or_else(|| discovery.clone())));
        }
        let hold = guard_pause.or_else(|| self.incident_block.clone());
        if self.has_any(|wave| &wave.missed) {
            return ForwardStatus::Incomplete(hold);
        }
        if self.has_any(|wave| &wave.on_version) {
            return ForwardStatus::Completed(hold);
        }
        let wait = if self.members.iter().all(|member| member.id.target.is_selector_placeholder()) {
            Wait::new(Reason::NoMatch, "the driver's selector matches nothing in any cluster")
        } else {
            Wait::new(Reason::NoCanary, "no target is on the version: each is ahead of it, not on `from`, or unmatched")
        };
        ForwardStatus::Incomplete(Some(wait))
    }

    /// Names the members that keep the run open although they hold no wave back: the members that are in no wave, or
    /// else the deferred members.
    fn remaining_members_wait(&self) -> Option<Wait> {
        let in_no_wave = &self.waves.last()?.unfinished;
        if !in_no_wave.is_empty() {
            let clusters = short_list(self.cluster_names(in_no_wave.iter()));
            return Some(Wait::new(Reason::NoWave, format!("these clusters are selected, but in no wave: {clusters}")));
        }
        if !self.has_any(|wave| &wave.to_catch_up) {
            return None;
        }
        let clusters = short_list(self.cluster_names(self.waves.iter().flat_map(|wave| &wave.to_catch_up)));
        Some(Wait::new(
            Reason::Deferred,
            format!("these clusters are deferred, and will be upgraded later: {clusters}"),
        ))
    }

    pub(super) fn rollback_status(&self) -> RollbackStatus {
        if let Some(halt) = self.rollback_halt() {
            RollbackStatus::Halted(halt)
        } else if self.has_any(|wave| &wave.to_roll_back) {
            RollbackStatus::Running
        } else if self.has_any(|wave| &wave.kept_by_rollback) {
            RollbackStatus::Partial
        } else {
            RollbackStatus::Done
        }
    }

    pub(super) fn rollback_halt(&self) -> Option<Wait> {
        if self.rollback_failed.is_empty() {
            return None;
        }
        let clusters = short_list(self.rollback_failed.iter().map(|id| &id.cluster));
        Some(Wait::new(Reason::Halted, format!("the rollback has failed on {clusters}")))
    }

    /// Whether any wave has a member in the set that `members` picks.
    fn has_any(&self, members: fn(&WaveIndex) -> &MemberSet) -> bool {
        self.waves.iter().any(|wave| !members(wave).is_empty())
    }
}
