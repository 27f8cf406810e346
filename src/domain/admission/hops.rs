//! A wave's way through the stops of `via`. It soaks at each, and enters none that no earlier wave has tried.

use jiff::Timestamp;

use super::{
    run_index::{Book, Members},
    soak::Clocks,
    waves::ClustersToWake,
};
use crate::domain::{
    run::WaveState,
    types::{
        version::Version,
        wait::{Reason, Wait},
    },
};

/// A wave's members at one stop, and on their way there.
#[derive(Debug, Default)]
pub struct Rung {
    /// Those for which it is the next stop to reach.
    pub climbing: Members,
    /// Those of them that have been read, and wait to start.
    pub waiting: Members,
    pub resting: Clocks,
}

impl WaveState {
    /// The index of the stop that it is at or on its way to. Past the last, it is on its way to the end.
    pub(super) fn leg(&self, via: &[Version]) -> usize {
        via.iter().position(|stop| self.hops.current.as_ref() == Some(stop)).unwrap_or(via.len())
    }

    pub(super) fn has_passed(&self, stop: &Version) -> bool {
        self.passed || self.hops.passed.contains(stop)
    }
}

impl Book {
    /// Whether no member is still on its way to the wave's present stop, or to the end.
    pub(super) fn has_gathered(&self, index: usize, leg: usize) -> bool {
        let tally = &self.tallies[index];
        !self.is_incomplete
            && tally
                .rungs
                .get(..=leg)
                .map_or(tally.open.is_empty(), |rungs| rungs.iter().all(|rung| rung.climbing.is_empty()))
    }

    /// Finds the first stop that a member needs and the wave has not soaked at. Only a soak passes one for good, so a
    /// canary that has failed or was away still has to soak when it comes back.
    pub(super) fn climb(&self, index: usize, state: &mut WaveState, is_open: bool, now: Timestamp) {
        let tally = &self.tallies[index];
        state.hops.current = None;
        for (leg, (stop, rung)) in self.rules.via.iter().zip(&tally.rungs).enumerate() {
            let has_guests = rung.resting.ids().next().is_some();
            if state.has_passed(stop) || (rung.climbing.is_empty() && !has_guests) {
                continue;
            }
            if !is_open || !self.has_gathered(index, leg) || !rung.resting.are_done(state.soak) {
                state.hops.current = Some(stop.clone());
                return;
            }
            state.hops.passed.push(stop.clone());
            state.hops.left_at = (!tally.moved.is_empty()).then_some(now);
        }
    }

    pub(super) fn untried_wait(&self, state: &WaveState, stop: &Version) -> Wait {
        let (rollout, wave) = (&self.rules.name, &state.name);
        let approve = format!("`fleetup approve {rollout} --wave {wave} --without-canary`");
        Wait::new(
            Reason::NoCanary,
            format!("no earlier wave has soaked at the stop {stop}; to enter it all the same: {approve}"),
        )
    }

    /// Says what keeps members from each stop and from the end, and returns the first untried stop that one waits for.
    pub(super) fn guard_stops(
        &mut self,
        index: usize,
        waves: &[WaveState],
        wake: &mut ClustersToWake,
    ) -> Option<Version> {
        let (state, via) = (&waves[index], &self.rules.via);
        let (leg, is_open) = (state.leg(via), state.opened_at.is_some());
        let is_tried = |stop: &Version| {
            index == 0
                || waves[..index].iter().any(|wave| wave.waived)
                || waves[..=index].iter().any(|wave| wave.hops.passed.contains(stop) || wave.hops.waived.contains(stop))
        };
        let gate = |place: usize| match via.get(place) {
            _ if !is_open => None,
            _ if place > leg => Some(Wait::new(
                Reason::WaitingForWave,
                format!("wave {} has to pass the stop {} first", state.name, via[leg]),
            )),
            stop => stop.filter(|stop| !is_tried(stop)).map(|stop| self.untried_wait(state, stop)),
        };
        let gates: Vec<_> = (0..=via.len()).map(gate).collect();
        let tally = &self.tallies[index];
        let mut reachable = via.iter().zip(&tally.rungs).take(leg + 1).filter(|_| is_open);
        let untried =
            reachable.find(|(stop, rung)| !rung.waiting.is_empty() && !is_tried(stop)).map(|(stop, _)| stop.clone());
        if !via.is_empty()
            && (tally.leg, tally.stops_passed, &tally.stop_gates) != (leg, state.hops.passed.len(), &gates)
        {
            wake.to_reconcile.extend(self.clusters(tally.open.iter().chain(&tally.left_behind)));
        }
        let tally = &mut self.tallies[index];
        // The soak at the next stop is another one.
        tally.is_soaking &= tally.leg == leg;
        (tally.leg, tally.stops_passed, tally.stop_gates) = (leg, state.hops.passed.len(), gates);
        untried
    }
}
