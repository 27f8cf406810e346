//! Admission's rules: who may start, who is next, and how each run stands.
//!
//! Everything here follows from the fleet file and the store, so a restart loses only running clocks.

mod edits;
mod gates;
mod hops;
mod incidents;
mod queue;
mod run_index;
mod slots;
mod soak;
mod targets;
#[cfg(test)]
mod tests;
mod waves;

use std::{collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;

pub use self::{
    gates::{Activity, Decision, GateQuery, GateStatus},
    soak::SoakSample,
    waves::ClustersToWake,
};
use self::{
    run_index::{Book, Lane},
    slots::{Seat, Slots},
    targets::Targets,
    waves::Outside,
};
use super::{
    events::{
        change::{Change, Event, run_changes},
        state::State,
    },
    run::{Direction, Run, RunEvent, RunPhase, WavePhase, WaveState},
    schedule::time_after,
    spec::{
        fleet::{FleetSpec, RolloutMembers},
        rollout::RolloutSpec,
    },
    types::{
        names::{RolloutName, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{SlotState, Upgrade, orphan::StoreTrust},
};

/// How long first starts wait for every member to be looked at, which may bring a failure to light.
const CENSUS: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct AdmissionState {
    state: State,
    /// In the order in which they get slots.
    books: Vec<Book>,
    slots: Slots,
    targets: Targets,
    census_ends: Option<Timestamp>,
    /// Some member has never been seen, so its target may be another's too.
    has_new_members: bool,
    /// Nobody is called while it is set.
    pub starts_blocked: bool,
    wake: ClustersToWake,
    /// Since when each attempt that nobody wants any more has been out of reach.
    lost_since: HashMap<UpgradeId, Timestamp>,
    agenda: Arc<FleetSpec>,
    /// A selector has found other targets than the books have.
    has_new_matches: bool,
    /// For the next review to hand out.
    unsaved: Vec<Change>,
}

/// What Admission has to do after a change.
#[derive(Debug, Default)]
pub struct Review {
    pub changes: Vec<Change>,
    pub wake: ClustersToWake,
}

impl AdmissionState {
    pub fn new(state: State) -> Self {
        let (books, slots, wake, lost_since, agenda) = Default::default();
        Self {
            state,
            books,
            slots,
            targets: Targets::default(),
            census_ends: None,
            has_new_members: false,
            starts_blocked: false,
            wake,
            lost_since,
            agenda,
            has_new_matches: false,
            unsaved: Vec::new(),
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn into_state(self) -> State {
        self.state
    }

    fn book(&self, rollout: &RolloutName) -> Option<usize> {
        self.books.iter().position(|book| book.rules.name == *rollout)
    }

    /// Takes the fleet file. A changed version begins a new run.
    pub fn load_spec(&mut self, agenda: Arc<FleetSpec>, now: Timestamp) -> Vec<Change> {
        let (mut changes, mut earlier_books) = (Vec::new(), std::mem::take(&mut self.books));
        let stored = self.state.runs.clone();
        (self.agenda, self.has_new_matches) = (agenda.clone(), false);
        (self.slots, self.census_ends) = (Slots::new(agenda.clone()), Some(time_after(now, CENSUS)));
        self.state.runs.values_mut().for_each(|run| run.listed = false);
        let mut removed_guards = self.take_edit(&agenda, now, &mut changes);
        let mut renamed = Vec::new();
        for roster in &agenda.rollouts {
            let latest = stored.get(&roster.spec.name);
            let mut run = run_for(&roster.spec, latest, now, &mut changes);
            if latest.is_none_or(|run| run.paused_in_file.is_none()) {
                run.paused_in_file = run.paused_in_file.map(|at| self.state.next_steering_time(&run.rollout, at));
            }
            for earlier in self.predecessors(roster, &agenda, &stored) {
                run.inherit(earlier);
                renamed.push((earlier.rollout.clone(), run.rollout.clone()));
            }
            if let Some(removed) = &mut removed_guards {
                self.pause_for_guards(&mut run, removed.remove(&roster.spec.name), now, &mut changes);
            }
            let earlier =
                earlier_books.iter_mut().find(|book| book.rules.name == run.rollout && book.run == run.number);
            self.open_book(&roster.expand_selectors(&self.state.clusters), &run, earlier);
            self.state.runs.insert(run.rollout.clone(), run);
        }
        self.targets = Targets::default();
        let mut members = self.books.iter().flat_map(|book| book.members.iter());
        self.has_new_members = members.any(|member| !self.state.upgrades.contains_key(&member.id));
        for (old_name, name) in renamed {
            self.state.runs.entry(old_name).and_modify(|run| run.renamed_to = Some(name));
        }
        for upgrade in self.state.upgrades.values().cloned().collect::<Vec<_>>() {
            self.enter(&upgrade, true, now);
        }
        self.advance(now);
        changes.extend(self.state.runs.values().flat_map(|run| run_changes(stored.get(&run.rollout), run, now)));
        changes
    }

    /// Takes in what selectors have found. It is a pass over the fleet, so one call should serve many findings.
    pub fn apply_selector_matches(&mut self, now: Timestamp) -> Vec<Change> {
        if self.has_new_matches { self.load_spec(self.agenda.clone(), now) } else { Vec::new() }
    }

    fn open_book(&mut self, roster: &RolloutMembers, run: &Run, mut earlier: Option<&mut Book>) {
        let mut book = Book::new(roster.clone(), run.number);
        for (index, wave) in roster.spec.waves.iter().enumerate() {
            let seats = wave.max_concurrent.resolve(book.tallies[index].size);
            self.slots.resize(Seat::Wave(run.rollout.clone(), Some(index)), seats);
            // A reload stops no clock.
            let Some(earlier) = earlier.as_deref_mut() else { continue };
            let Some(same) = earlier.rules.waves.iter().position(|known| known.name == wave.name) else { continue };
            // Nobody is woken for a gate that it knows of.
            book.tallies[index].gates.clone_from(&earlier.tallies[same].gates);
            if earlier.rules.via == roster.spec.via {
                let mut clocks = std::mem::take(earlier.tallies[same].clocks_mut());
                clocks.retain(|id| book.positions.get(id).is_some_and(|position| book.wave_of(*position) == index));
                let tally = &mut book.tallies[index];
                (tally.leg, tally.is_soaking) = (earlier.tallies[same].leg, earlier.tallies[same].is_soaking);
                *tally.clocks_mut() = clocks;
            }
            let stuck = earlier.tallies[same].stuck.iter();
            let stuck = stuck
                .filter_map(|(position, since)| Some((*book.positions.get(&earlier.members[*position].id)?, *since)));
            book.tallies[index].stuck = stuck.filter(|(position, _)| book.wave_of(*position) == index).collect();
        }
        self.books.push(book);
    }

    /// Takes what others have committed. Runs are the ledger's own.
    pub fn apply_committed(&mut self, change: &Change, now: Timestamp) {
        match change {
            Change::Upgrade(upgrade) => self.record_upgrade(upgrade.clone(), now),
            Change::Cluster(cluster) => {
                let known = self.state.clusters.get(&cluster.name);
                self.has_new_matches |=
                    known.map_or(!cluster.matches.is_empty(), |known| known.matches != cluster.matches);
                self.state.apply(change);
            }
            Change::ForgetUpgrade(_) | Change::ForgetCluster(_) => self.state.apply(change),
            _ => {}
        }
    }

    /// Takes the changes of a steering command, or others that Admission makes itself.
    pub fn apply_steering(&mut self, changes: &[Change], now: Timestamp) {
        for change in changes {
            self.state.apply(change);
            let Change::Run(run) = change else { continue };
            let Some(index) = self.book(&run.rollout).filter(|_| run.direction() != Direction::Forward) else {
                continue;
            };
            self.wake.to_reconcile.extend(self.books[index].members.iter().map(|member| member.id.cluster.clone()));
            // Who has to go back depends on the version that the rollback names.
            for upgrade in self.state.upgrades_of(&run.rollout).cloned().collect::<Vec<_>>() {
                self.enter(&upgrade, false, now);
            }
        }
        let recalled = self
            .books
            .iter()
            .flat_map(|book| book.tallies.iter().flat_map(|it| &it.going_back).map(|it| &book.members[*it]));
        self.wake.to_refresh.extend(recalled.map(|member| member.id.cluster.clone()));
    }

    /// Takes an upgrade's new state, unless a later one is known.
    pub fn record_upgrade(&mut self, upgrade: Arc<Upgrade>, now: Timestamp) {
        let age = |upgrade: &Upgrade| (upgrade.run, upgrade.revision);
        if self.state.upgrades.get(&upgrade.id).is_none_or(|known| age(known) < age(&upgrade)) {
            self.enter(&upgrade, false, now);
            self.state.upgrades.insert(upgrade.id.clone(), upgrade);
        }
    }

    /// With `from_checkpoint`, a proven upgrade has soaked for as long as its wave has.
    fn enter(&mut self, upgrade: &Upgrade, from_checkpoint: bool, now: Timestamp) {
        let (id, mut keeps_call) = (&upgrade.id, false);
        self.index_target(upgrade);
        if upgrade.in_flight().is_none() {
            self.lost_since.remove(id);
        }
        if upgrade.orphan.is_some() && self.state.is_new() {
            let note = StoreTrust::withheld_note(&id.cluster, now);
            let message = format!("all rollouts, {note}");
            let event = Event { by: Some(note.by.clone()), message, ..Event::new(now, "Pause", None) };
            self.state.trust = StoreTrust::Withheld(note);
            self.unsaved.extend([Change::Trust(self.state.trust.clone()), Change::Event(event)]);
        }
        if let Some(index) = self.book(&id.rollout) {
            let (book, run) = (&self.books[index], &self.state.runs[&id.rollout]);
            let position = book.positions.get(id).copied();
            let lane = position.filter(|_| upgrade.is_ready()).map(|position| Lane {
                errand: upgrade.operation(),
                hours: book.members[position].schedule,
                leg: upgrade.path.hop_index(&book.rules.via),
                stream: upgrade.stream(),
                limits: self
                    .slots
                    .limits(id, upgrade.stream(), None)
                    .into_iter()
                    .filter(|seat| !self.slots.is_exempt(id, seat))
                    .collect(),
            });
            keeps_call = lane.is_some() && position.and_then(|position| book.lanes.get(&position)) == lane.as_ref();
            let wave = position.and_then(|position| run.waves.get(book.wave_of(position)));
            let is_same = |wave: &&WaveState| {
                wave.name == upgrade.wave && wave.leg(&book.rules.via) == upgrade.path.hop_index(&book.rules.via)
            };
            let soaked = wave.filter(|_| from_checkpoint).filter(is_same).map(|wave| wave.soaked);
            let unseen = book.unseen.len();
            self.books[index].record(upgrade, run, lane, soaked.unwrap_or_default(), now);
            // Only the clusters can tell a new store what went before, or show that a new member has another's target. So
            // starts wait for as long as clusters keep answering.
            if self.books[index].unseen.len() < unseen && (self.state.is_new() || self.has_new_members) {
                self.census_ends = self.census_ends.map(|_| time_after(now, CENSUS));
            }
        }
        match upgrade.active_attempt().map(|flight| flight.slot) {
            Some(SlotState::Held) => self.slots.claim(id, self.seats(upgrade), None),
            // It has been given leave to go on, and is about to say so.
            Some(SlotState::Parked | SlotState::Deferred) if self.slots.is_called(id) => {}
            Some(SlotState::Parked) => {
                self.slots.claim(id, vec![Seat::Parked(id.rollout.clone(), self.wave_of(upgrade))], None)
            }
            // Other rollouts need not wait for a check that is not theirs.
            None if keeps_call && upgrade.waits_for(Reason::CheckRunning) => self.slots.give_up_cluster(id),
            None if keeps_call => {}
            Some(SlotState::Deferred) | None => self.slots.release(id),
        }
    }

    fn wave_of(&self, upgrade: &Upgrade) -> Option<usize> {
        let book =
            self.book(&upgrade.id.rollout).map(|index| &self.books[index]).filter(|book| book.run == upgrade.run)?;
        book.members[*book.positions.get(&upgrade.id)?].wave
    }

    fn seats(&self, upgrade: &Upgrade) -> Vec<Seat> {
        let (id, wave) = (&upgrade.id, self.wave_of(upgrade));
        let limits = self.slots.limits(id, upgrade.stream(), self.state.clusters.get(&id.cluster).map(|it| &it.labels));
        [Seat::Wave(id.rollout.clone(), wave), Seat::Cluster(id.cluster.clone())].into_iter().chain(limits).collect()
    }

    /// Moves every run on. One may open the next, so it goes round until nothing changes.
    fn advance(&mut self, now: Timestamp) {
        for _ in 0..=self.books.len() {
            let mut changed = false;
            for index in 0..self.books.len() {
                let rules = self.books[index].rules.clone();
                let outside = Outside {
                    fleet_hold: self.state.fleet_hold(),
                    earlier_rollout: self.unfinished(&rules.after),
                    is_incomplete: (self.has_new_matches && rules.has_target_selector)
                        || rules.pending_discovery.as_ref().is_some_and(|wait| wait.reason == Reason::InProgress),
                    is_awaited: self.is_awaited(&rules.name),
                };
                let Some(run) = self.state.runs.get_mut(&rules.name) else { continue };
                let book = &mut self.books[index];
                // A wave that passes ends its probation, and its incidents then count by another rule.
                let passed = |run: &Run| run.waves.iter().filter(|wave| wave.passed).count();
                let was = (is_through(run), passed(run), book.incident_hold.is_some());
                book.review(run, outside, now, &mut self.wake);
                changed |= was != (is_through(run), passed(run), book.incident_hold.is_some());
            }
            if !changed {
                break;
            }
        }
    }

    fn unfinished(&self, rollouts: &[RolloutName]) -> Option<Wait> {
        for name in rollouts {
            let message = if !self.state.runs.get(name).is_some_and(|run| run.listed && is_through(run)) {
                format!("rollout {name} has to pass its last wave first, with a target on its version")
            } else if self.is_held_by_incidents(name) {
                format!("upgraded targets of rollout {name} are unhealthy")
            } else {
                continue;
            };
            return Some(Wait::new(Reason::WaitingForRollout, message));
        }
        None
    }

    /// Whether another rollout comes `after` this one.
    pub fn is_awaited(&self, rollout: &RolloutName) -> bool {
        self.books.iter().any(|other| other.rules.after.contains(rollout))
    }

    pub fn review(&mut self, now: Timestamp) -> Review {
        let before = self.state.runs.clone();
        self.advance(now);
        self.leave_behind(now);
        self.call(now);
        let mut changes = std::mem::take(&mut self.unsaved);
        changes.extend(self.state.runs.values().flat_map(|run| run_changes(before.get(&run.rollout), run, now)));
        Review { changes, wake: std::mem::take(&mut self.wake) }
    }

    /// The wall clock has been set. No time has passed by that, and every alarm is wrong.
    pub fn handle_clock_jump(&mut self, now: Timestamp) {
        self.census_ends = self.census_ends.map(|_| time_after(now, CENSUS));
        self.lost_since.clear();
        self.slots.call_again(now);
        for book in &mut self.books {
            for tally in &mut book.tallies {
                tally.stuck.values_mut().for_each(|since| *since = now);
                tally.clocks_mut().stop();
            }
            self.wake.to_refresh.extend(book.members.iter().map(|member| member.id.cluster.clone()));
        }
    }

    /// For forecasts. They see every cluster at once, so there is no census either.
    pub fn assume_approvals(&mut self) {
        self.census_ends = None;
        self.state.runs.values_mut().flat_map(|run| &mut run.waves).for_each(|wave| wave.approved = true);
    }

    /// Whether this upgrade was well when last seen, and has some of its soak left.
    pub fn is_ripening(&self, id: &UpgradeId) -> bool {
        let Some(book) = self.book(&id.rollout).map(|index| &self.books[index]) else { return false };
        let Some(wave) = book.positions.get(id).and_then(|position| book.members[*position].wave) else { return false };
        book.tallies[wave]
            .clocks()
            .read(id, book.rules.waves[wave].soak)
            .is_some_and(|it| it.is_running && !it.remaining.is_zero())
    }

    /// Whether a slot is being kept for this upgrade.
    pub fn has_reservation(&self, id: &UpgradeId) -> bool {
        self.slots.is_called(id)
    }

    /// Each wave whose soak is running, with the upgrades in it that are out of sight.
    pub fn soaks(&self) -> impl Iterator<Item = Vec<&UpgradeId>> {
        self.books
            .iter()
            .flat_map(|book| &book.tallies)
            .filter(|it| it.is_soaking)
            .map(|it| it.clocks().unknown().collect())
    }
}

/// Its waves have all passed, so rollouts that come `after` it may begin.
fn is_through(run: &Run) -> bool {
    let has_passed = run.waves.iter().all(|wave| wave.passed || wave.phase == WavePhase::Completed);
    // Only a target on the version, or a person's word, passes a wave for good.
    let has_canary = run.waves.iter().any(|wave| wave.passed);
    has_passed && has_canary && run.direction() == Direction::Forward && run.phase() != RunPhase::Halted
}

fn run_for(rules: &RolloutSpec, latest: Option<&Run>, now: Timestamp, changes: &mut Vec<Change>) -> Run {
    let mut run = latest
        .filter(|run| run.version == rules.version && run.run_key == rules.run_key)
        .cloned()
        .unwrap_or_else(|| {
            if let Some(mut superseded) = latest.cloned() {
                superseded.transition(RunEvent::Superseded);
                changes.extend(run_changes(latest, &superseded, now));
            }
            Run::new(rules, latest, now)
        });
    run.apply_spec(rules, now);
    run
}
