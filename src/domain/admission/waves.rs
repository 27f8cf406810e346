//! How a run and its waves stand: which are open, which soak, which have passed, and what the rest wait for.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::run_index::{Book, Tally};
use crate::domain::{
    run::{Direction, ForwardStatus, RollbackStatus, Run, RunEvent, RunState, WavePhase, WaveState},
    types::{
        names::{ClusterName, UpgradeId, short_list},
        wait::{Reason, Wait},
    },
};

/// A gate's words can change with every failure. A wave with more waiting than this hears of that at its next probes.
const FEW: usize = 100;

/// What holds a run from outside.
pub struct Outside {
    pub fleet_hold: Option<Wait>,
    pub earlier_rollout: Option<Wait>,
    /// Another rollout comes `after` this one.
    pub is_awaited: bool,
    /// A selector has found targets that the books do not have yet, or a hub is being asked for the first time, so no
    /// wave can be known to be done.
    pub is_incomplete: bool,
}

/// Clusters to wake. Those that are `told` only have a reason to bring up to date.
#[derive(Debug, Default)]
pub struct ClustersToWake {
    pub to_reconcile: BTreeSet<ClusterName>,
    pub to_refresh: BTreeSet<ClusterName>,
}

impl Book {
    pub(super) fn clusters<'a>(
        &'a self,
        positions: impl Iterator<Item = &'a usize>,
    ) -> impl Iterator<Item = ClusterName> {
        positions.map(|position| self.members[*position].id.cluster.clone())
    }

    fn overspent(&self, index: usize) -> Option<Wait> {
        let (wave, Tally { failed, size, .. }) = (&self.rules.waves[index], &self.tallies[index]);
        let budget = wave.max_failures.resolve(*size);
        (failed.len() > budget).then(|| {
            let name = |id: &UpgradeId| {
                if self.rules.has_target_selector { format!("{} ({})", id.cluster, id.target) } else { id.cluster.to_string() }
            };
            let failed = short_list(failed.iter().map(name));
            let message = format!(
                "failures in wave {} are over maxFailures ({budget}): {failed}; see `fleetup why CLUSTER`, then `retry`, `skip`, `rollback` or `resume --accept-failures`",
                wave.name
            );
            Wait::new(Reason::Halted, message)
        })
    }

    /// Trouble that would halt the run if it lasted holds new starts meanwhile.
    fn troubled(&self, index: usize) -> Option<Wait> {
        let Tally { failed, troubled, size, .. } = &self.tallies[index];
        (!troubled.is_empty() && failed.len() + troubled.len() > self.rules.waves[index].max_failures.resolve(*size))
            .then(|| {
                let clusters = short_list(self.clusters(troubled.iter()));
                Wait::new(
                    Reason::WaitingForRecovery,
                    format!("nothing more starts while these report trouble: {clusters}"),
                )
            })
    }

    /// Moves the waves on, and writes how things stand into `run`.
    pub fn review(&mut self, run: &mut Run, outside: Outside, now: Timestamp, wake: &mut ClustersToWake) {
        let pause = outside.fleet_hold.or_else(|| run.pause_since(Timestamp::MIN));
        let halt = match run.state() {
            RunState::FailedBefore(wait) => Some(Wait::new(Reason::Halted, &wait.message)),
            _ => (0..run.waves.len()).find_map(|index| self.overspent(index)),
        };
        let trouble = (0..run.waves.len()).find_map(|index| self.troubled(index));
        let mut holds: Vec<_> =
            [run.direction().stop_reason(), pause.clone(), halt.clone().or(trouble)].into_iter().flatten().collect();
        // An incident stops its own target's soak, and no other's.
        let may_soak = holds.is_empty();
        self.incident_hold = run.waves.iter().enumerate().find_map(|(index, wave)| self.held_by_incidents(index, wave));
        if halt.is_none() {
            holds.extend(self.incident_hold.clone());
        }
        let mut closed = outside.earlier_rollout;
        self.is_incomplete = outside.is_incomplete;
        for index in 0..run.waves.len() {
            let gate = self.advance(index, &mut run.waves[index], closed.clone(), outside.is_awaited, now);
            let untried = self.guard_stops(index, &run.waves, wake).filter(|_| gate.is_none());
            let state = &mut run.waves[index];
            if let Some(stop) = untried.as_ref().filter(|_| state.phase != WavePhase::Halted) {
                (state.phase, state.wait) = (WavePhase::WaitingForApproval, Some(self.untried_wait(state, stop)));
            }
            state.hops.untried = untried;
            let is_through = state.passed || state.phase == WavePhase::Completed;
            if !is_through && closed.as_ref().is_none_or(|wait| wait.reason == Reason::WaitingForWave) {
                closed = Some(Wait::new(Reason::WaitingForWave, format!("wave {} has to pass first", state.name)));
            }
            let is_soaking = state.phase == WavePhase::Soaking && may_soak;
            self.publish(index, holds.iter().cloned().chain(gate).collect(), is_soaking, wake);
        }
        let no_wave = Wait::new(
            Reason::NoWave,
            "the rollout selects this cluster, but none of its waves does; add a wave with no selector",
        );
        self.publish(run.waves.len(), holds.into_iter().chain([no_wave]).collect(), false, wake);
        self.order_recalls(run, wake);
        run.transition(RunEvent::Reviewed(self.forward_status(run, pause, halt), self.rollback_status()));
    }

    /// Returns what keeps the wave's members from starting.
    fn advance(
        &self,
        index: usize,
        state: &mut WaveState,
        closed: Option<Wait>,
        is_awaited: bool,
        now: Timestamp,
    ) -> Option<Wait> {
        let (tally, name) = (&self.tallies[index], &self.rules.name);
        let approve = format!("fleetup approve {name} --wave {}", state.name);
        let has_work = |tally: &Tally| !tally.open.is_empty() || !tally.left_behind.is_empty();
        let has_followers = self.tallies[index + 1..].iter().any(has_work);
        let unapproved = state.needs_approval && !state.approved && (has_work(tally) || has_followers);
        let gate = closed.or_else(|| {
            unapproved
                .then(|| Wait::new(Reason::WaitingForApproval, format!("wave {} waits for `{approve}`", state.name)))
        });
        let needs_canary = has_followers || (is_awaited && !(tally.missed.is_empty() && tally.left_behind.is_empty()));
        if gate.is_none() {
            state.opened_at.get_or_insert(now);
        }
        self.climb(index, state, gate.is_none(), now);
        let leg = state.leg(&self.rules.via);
        let (stop, has_gathered) = (self.rules.via.get(leg), self.has_gathered(index, leg));
        let clocks = tally.rungs.get(leg).map_or(&tally.proven, |rung| &rung.resting);
        if !state.passed && !self.is_incomplete {
            state.soaked =
                if has_gathered && !state.soak.is_zero() { clocks.least().min(state.soak) } else { Default::default() };
        }
        let is_proven = tally.proven.ids().next().is_some();
        let incidents = if state.passed { None } else { self.incidents_on_probation(index, state) };
        state.lacks_canary = gate.is_none() && has_gathered && stop.is_none() && !is_proven && !state.passed;
        (state.phase, state.wait) = match (self.overspent(index), &gate) {
            (Some(halt), _) => (WavePhase::Halted, Some(halt)),
            (_, Some(gate)) if gate.reason == Reason::WaitingForApproval => {
                (WavePhase::WaitingForApproval, Some(gate.clone()))
            }
            _ if state.passed && tally.open.is_empty() => (WavePhase::Completed, None),
            (_, Some(gate)) => (WavePhase::Pending, Some(gate.clone())),
            // It stays as it is, so that a soak is not interrupted.
            _ if self.is_incomplete && state.phase == WavePhase::Soaking => (state.phase, state.wait.clone()),
            _ if !has_gathered => (WavePhase::Progressing, None),
            _ if state.lacks_canary && !state.waived && needs_canary => {
                let message = format!(
                    "no cluster in wave {} is proven on the version; to go on without one: `{approve} --without-canary`",
                    state.name
                );
                (WavePhase::WaitingForApproval, Some(Wait::new(Reason::NoCanary, message)))
            }
            _ if !clocks.are_done(state.soak) => {
                state.has_begun_soak = true;
                let soak = humantime::format_duration(state.soak);
                let at = stop.map(|stop| format!(" at the stop {stop}")).unwrap_or_default();
                let blind: BTreeSet<_> = clocks.unknown().map(|id| &id.cluster).collect();
                let unseen =
                    if blind.is_empty() { String::new() } else { format!("; health unknown: {}", short_list(blind)) };
                (
                    WavePhase::Soaking,
                    Some(Wait::new(
                        Reason::Soaking,
                        format!("wave {} must be seen healthy{at} for {soak}{unseen}", state.name),
                    )),
                )
            }
            // To pass would end their probation, and with it the hold.
            _ if incidents.is_some() => (WavePhase::Progressing, incidents),
            _ => {
                // With no canary it is not passed for good: a cluster may yet join a later wave.
                state.passed = is_proven || state.waived;
                (WavePhase::Completed, None)
            }
        };
        gate
    }

    fn publish(&mut self, index: usize, gates: Vec<Wait>, is_soaking: bool, wake: &mut ClustersToWake) {
        let tally = &self.tallies[index];
        let is_news = !tally.gates.iter().map(|it| it.reason).eq(gates.iter().map(|it| it.reason));
        if is_news || (tally.open.len() <= FEW && tally.gates != gates) {
            wake.to_refresh.extend(self.clusters(tally.open.iter().chain(&tally.left_behind)));
        }
        if tally.is_soaking != is_soaking {
            let woken = if is_soaking { &mut wake.to_reconcile } else { &mut wake.to_refresh };
            woken.extend(tally.clocks().ids().map(|id| id.cluster.clone()));
            self.tallies[index].clocks_mut().stop();
        }
        (self.tallies[index].gates, self.tallies[index].is_soaking) = (gates, is_soaking);
    }

    /// A run goes back through its waves in reverse, and no further once a rollback has failed.
    fn order_recalls(&mut self, run: &Run, wake: &mut ClustersToWake) {
        let mut gate = self.rollback_halt();
        for index in (0..self.tallies.len()).rev() {
            let own = gate.clone().filter(|_| matches!(run.direction(), Direction::RollingBack(_)));
            let tally = &self.tallies[index];
            if tally.recall_gate != own {
                wake.to_refresh.extend(self.clusters(tally.going_back.iter()));
            }
            if let Some(wave) = run.waves.get(index).filter(|_| gate.is_none() && !tally.moved.is_empty()) {
                gate = Some(Wait::new(
                    Reason::WaitingForWave,
                    format!("wave {} has to go back first; `fleetup skip` leaves a cluster as it is", wave.name),
                ));
            }
            self.tallies[index].recall_gate = own;
        }
    }

    fn any(&self, members: fn(&Tally) -> &BTreeSet<usize>) -> bool {
        self.tallies.iter().any(|tally| !members(tally).is_empty())
    }

    fn rollback_status(&self) -> RollbackStatus {
        if let Some(halt) = self.rollback_halt() {
            RollbackStatus::Halted(halt)
        } else if self.any(|tally| &tally.moved) {
            RollbackStatus::Running
        } else if self.any(|tally| &tally.kept) {
            RollbackStatus::Partial
        } else {
            RollbackStatus::Done
        }
    }

    fn rollback_halt(&self) -> Option<Wait> {
        self.rollback_failed.first()?;
        let failed = short_list(self.rollback_failed.iter().map(|id| &id.cluster));
        Some(Wait::new(Reason::Halted, format!("the rollback has failed on {failed}")))
    }

    fn forward_status(&self, run: &Run, pause: Option<Wait>, halt: Option<Wait>) -> ForwardStatus {
        if let Some(halt) = halt {
            return ForwardStatus::Halted(halt);
        }
        let removed_guards = run.pause_since(Timestamp::MIN).filter(|pause| pause.reason == Reason::GuardRemoved);
        if self.members.is_empty() {
            let wait = Wait::new(Reason::NoCanary, "the rollout selects no cluster; check its selector");
            return ForwardStatus::Progressing(removed_guards.or(self.rules.pending_discovery.clone()).or(Some(wait)));
        }
        let unfinished = run.waves.iter().find(|wave| wave.phase != WavePhase::Completed);
        if unfinished.is_none() && !self.any(|tally| &tally.open) && !self.any(|tally| &tally.left_behind) {
            return self.final_status(removed_guards);
        }
        if let Some(pause) = pause {
            return ForwardStatus::Paused(pause);
        }
        let of_wave = || unfinished.and_then(|wave| wave.wait.clone());
        ForwardStatus::Progressing(self.incident_hold.clone().or_else(of_wave).or_else(|| self.stragglers()))
    }

    fn final_status(&self, removed_guards: Option<Wait>) -> ForwardStatus {
        if let Some(wait) = &self.rules.pending_discovery {
            return ForwardStatus::Progressing(removed_guards.or(Some(wait.clone())));
        }
        let hold = removed_guards.or(self.incident_hold.clone());
        if self.any(|tally| &tally.missed) {
            return ForwardStatus::Incomplete(hold);
        }
        if self.any(|tally| &tally.on_version) {
            return ForwardStatus::Completed(hold);
        }
        let wait = if self.members.iter().all(|member| member.id.target.is_selector_placeholder()) {
            Wait::new(Reason::NoMatch, "the driver's selector matches nothing in any cluster")
        } else {
            Wait::new(Reason::NoCanary, "no target is on the version: each is ahead of it, not on `from`, or unmatched")
        };
        ForwardStatus::Incomplete(Some(wait))
    }

    fn stragglers(&self) -> Option<Wait> {
        let strays = &self.tallies.last()?.open;
        let left: Vec<_> = self.clusters(self.tallies.iter().flat_map(|tally| &tally.left_behind)).collect();
        if strays.is_empty() {
            (!left.is_empty())
                .then(|| Wait::new(Reason::Deferred, format!("left behind, to catch up later: {}", short_list(left))))
        } else {
            Some(Wait::new(
                Reason::NoWave,
                format!("selected, but in no wave: {}", short_list(self.clusters(strays.iter()))),
            ))
        }
    }
}
