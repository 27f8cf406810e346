//! How a run and its waves stand: which are open, which soak, which have passed, and what the rest wait for.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::book::{Book, Tally};
use crate::domain::{
    names::{ClusterName, UpgradeId, some_of},
    run::{Course, Run, RunPhase, WavePhase, WaveState},
    wait::{Reason, Wait},
};

/// A gate's words can change with every failure. A wave with more waiting than this hears of that at its next probes.
const FEW: usize = 100;

/// What holds a run from outside.
pub struct Outside {
    pub fleet_hold: Option<Wait>,
    pub earlier_rollout: Option<Wait>,
    /// Another rollout comes `after` this one.
    pub is_awaited: bool,
    /// A selector has found targets that the books do not have yet, so no wave can be known to be done.
    pub is_incomplete: bool,
}

/// Clusters to wake. Those that are `told` only have a reason to bring up to date.
#[derive(Debug, Default)]
pub struct Wake {
    pub called: BTreeSet<ClusterName>,
    pub told: BTreeSet<ClusterName>,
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
        let budget = wave.max_failures.of(*size);
        (failed.len() > budget).then(|| {
            let name = |id: &UpgradeId| {
                if self.rules.selects { format!("{} ({})", id.cluster, id.target) } else { id.cluster.to_string() }
            };
            let failed = some_of(failed.iter().map(name));
            let message = format!(
                "failures in wave {} are over maxFailures ({budget}): {failed}; see `fleetup why CLUSTER`",
                wave.name
            );
            Wait::new(Reason::Halted, message)
        })
    }

    /// Trouble that would halt the run if it lasted holds new starts meanwhile.
    fn troubled(&self, index: usize) -> Option<Wait> {
        let Tally { failed, troubled, size, .. } = &self.tallies[index];
        (!troubled.is_empty() && failed.len() + troubled.len() > self.rules.waves[index].max_failures.of(*size)).then(
            || {
                let clusters = some_of(self.clusters(troubled.iter()));
                Wait::new(
                    Reason::WaitingForRecovery,
                    format!("nothing more starts while these report trouble: {clusters}"),
                )
            },
        )
    }

    /// Moves the waves on, and writes how things stand into `run`.
    pub fn review(&mut self, run: &mut Run, outside: Outside, now: Timestamp, wake: &mut Wake) {
        let pause = outside.fleet_hold.or_else(|| run.pause(Timestamp::MIN));
        let halt = (0..run.waves.len()).find_map(|index| self.overspent(index));
        let trouble = (0..run.waves.len()).find_map(|index| self.troubled(index));
        let holds: Vec<_> =
            [run.course.stop(), pause.clone(), halt.clone().or(trouble)].into_iter().flatten().collect();
        let mut closed = outside.earlier_rollout;
        self.is_incomplete = outside.is_incomplete;
        for index in 0..run.waves.len() {
            let gate = self.advance(index, &mut run.waves[index], closed.clone(), outside.is_awaited, now);
            let untried = self.guard_stops(index, &run.waves, wake).filter(|_| gate.is_none());
            let state = &mut run.waves[index];
            if let Some(stop) = untried.as_ref().filter(|_| state.phase != WavePhase::Halted) {
                (state.phase, state.wait) = (WavePhase::WaitingForApproval, Some(self.untried_wait(state, stop)));
            }
            state.stops.untried = untried;
            let is_through = state.passed || state.phase == WavePhase::Completed;
            if !is_through
                && crate::guard_is_on("waves")
                && closed.as_ref().is_none_or(|wait| wait.reason == Reason::WaitingForWave)
            {
                closed = Some(Wait::new(Reason::WaitingForWave, format!("wave {} has to pass first", state.name)));
            }
            let is_soaking = state.phase == WavePhase::Soaking && holds.is_empty();
            self.publish(index, holds.iter().cloned().chain(gate).collect(), is_soaking, wake);
        }
        let no_wave = Wait::new(
            Reason::NoWave,
            "the rollout selects this cluster, but none of its waves does; add a wave with no selector",
        );
        self.publish(run.waves.len(), holds.into_iter().chain([no_wave]).collect(), false, wake);
        self.order_recalls(run, wake);
        (run.phase, run.wait) = self.standing(run, pause, halt);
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
        let approve = format!("`fleetup approve {name} --wave {}`", state.name);
        let has_work = |tally: &Tally| !tally.open.is_empty() || !tally.left_behind.is_empty();
        let has_followers = self.tallies[index + 1..].iter().any(has_work);
        let unapproved = state.needs_approval && !state.approved && (has_work(tally) || has_followers);
        let gate = closed.or_else(|| {
            unapproved
                .then(|| Wait::new(Reason::WaitingForApproval, format!("wave {} waits for {approve}", state.name)))
        });
        // A rollout that found nothing to do vouches for no version, and need not hold the next up.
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
            _ if stop.is_none() && !is_proven && !state.waived && needs_canary => {
                let message = format!(
                    "no cluster in wave {} is proven on the version; to go on without one: {approve}",
                    state.name
                );
                (WavePhase::WaitingForApproval, Some(Wait::new(Reason::NoCanary, message)))
            }
            _ if !clocks.are_done(state.soak) => {
                let soak = humantime::format_duration(state.soak);
                let at = stop.map(|stop| format!(" at the stop {stop}")).unwrap_or_default();
                let blind: BTreeSet<_> = clocks.blind().map(|id| &id.cluster).collect();
                let unseen =
                    if blind.is_empty() { String::new() } else { format!("; out of sight: {}", some_of(blind)) };
                (
                    WavePhase::Soaking,
                    Some(Wait::new(
                        Reason::Soaking,
                        format!("wave {} must be seen healthy{at} for {soak}{unseen}", state.name),
                    )),
                )
            }
            _ => {
                // With no canary it is not passed for good: a cluster may yet join a later wave.
                state.passed = is_proven || state.waived;
                (WavePhase::Completed, None)
            }
        };
        gate
    }

    fn publish(&mut self, index: usize, gates: Vec<Wait>, is_soaking: bool, wake: &mut Wake) {
        let tally = &self.tallies[index];
        let is_news = !tally.gates.iter().map(|it| it.reason).eq(gates.iter().map(|it| it.reason));
        if is_news || (tally.open.len() <= FEW && tally.gates != gates) {
            wake.told.extend(self.clusters(tally.open.iter().chain(&tally.left_behind)));
        }
        if tally.is_soaking != is_soaking {
            let woken = if is_soaking { &mut wake.called } else { &mut wake.told };
            woken.extend(tally.clocks().ids().map(|id| id.cluster.clone()));
            self.tallies[index].clocks_mut().stop();
        }
        (self.tallies[index].gates, self.tallies[index].is_soaking) = (gates, is_soaking);
    }

    /// A run goes back through its waves in reverse, and no further once a rollback has failed.
    fn order_recalls(&mut self, run: &Run, wake: &mut Wake) {
        let failed = some_of(self.rollback_failed.iter().map(|id| &id.cluster));
        let mut gate = (!self.rollback_failed.is_empty())
            .then(|| Wait::new(Reason::Halted, format!("the rollback has failed on {failed}")));
        for index in (0..self.tallies.len()).rev() {
            let own = gate.clone().filter(|_| matches!(run.course, Course::Back(_)));
            let tally = &self.tallies[index];
            if tally.recall_gate != own {
                wake.told.extend(self.clusters(tally.recalled.iter()));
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

    fn standing(&self, run: &Run, pause: Option<Wait>, halt: Option<Wait>) -> (RunPhase, Option<Wait>) {
        let any = |members: fn(&Tally) -> &BTreeSet<usize>| self.tallies.iter().any(|tally| !members(tally).is_empty());
        let unfinished = run.waves.iter().find(|wave| wave.phase != WavePhase::Completed);
        let is_open = any(|tally| &tally.open) || any(|tally| &tally.left_behind) || unfinished.is_some();
        match &run.course {
            Course::Aborted(_) => (RunPhase::Aborted, run.course.stop()),
            Course::Back(_) if !self.rollback_failed.is_empty() => {
                (RunPhase::Halted, self.tallies[0].recall_gate.clone())
            }
            Course::Back(_) if any(|tally| &tally.moved) => (RunPhase::RollingBack, run.course.stop()),
            Course::Back(_) if any(|tally| &tally.kept) => (RunPhase::Incomplete, run.course.stop()),
            Course::Back(_) => (RunPhase::RolledBack, run.course.stop()),
            Course::Forward if halt.is_some() => (RunPhase::Halted, halt),
            Course::Forward if self.members.is_empty() => (
                RunPhase::Progressing,
                Some(Wait::new(Reason::NoCanary, "the rollout selects no cluster; check its selector")),
            ),
            Course::Forward if !is_open && any(|tally| &tally.missed) => (RunPhase::Incomplete, None),
            Course::Forward if !is_open => {
                let is_vain = self.members.iter().all(|member| member.id.target.stands_for_selector());
                (
                    RunPhase::Completed,
                    is_vain.then(|| Wait::new(Reason::NoMatch, "the driver's selector matches nothing in any cluster")),
                )
            }
            Course::Forward if pause.is_some() => (RunPhase::Paused, pause),
            Course::Forward => {
                (RunPhase::Progressing, unfinished.and_then(|wave| wave.wait.clone()).or_else(|| self.stragglers()))
            }
        }
    }

    fn stragglers(&self) -> Option<Wait> {
        let strays = &self.tallies.last()?.open;
        let left: Vec<_> = self.clusters(self.tallies.iter().flat_map(|tally| &tally.left_behind)).collect();
        if strays.is_empty() {
            (!left.is_empty())
                .then(|| Wait::new(Reason::Deferred, format!("left behind, to catch up later: {}", some_of(left))))
        } else {
            Some(Wait::new(
                Reason::NoWave,
                format!("selected, but in no wave: {}", some_of(self.clusters(strays.iter()))),
            ))
        }
    }
}
