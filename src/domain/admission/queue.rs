//! Whose turn it is to start, and who is left behind.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    AdmissionState,
    run_index::{Lane, Tally},
    slots::Seat,
};
use crate::domain::{
    schedule::{Operation, check_schedule, time_after},
    types::{names::UpgradeId, wait::Reason},
};

/// A slot is kept for as long as its cluster's preflight takes. This often, it is checked that it can still be used.
const RECHECK_CALL: Duration = Duration::from_secs(1);

impl AdmissionState {
    /// Gives every free slot to the first member that can use it.
    pub(super) fn call(&mut self, now: Timestamp) {
        for id in self.slots.called_before(now.checked_sub(RECHECK_CALL).unwrap_or(now)) {
            if self.can_use_slot(&id, now) {
                self.slots.keep_call(&id, now);
                continue;
            }
            self.slots.release(&id);
            if let Some(upgrade) = self.state.upgrades.get(&id).cloned() {
                self.enter(&upgrade, false, now);
            }
        }
        self.census_ends =
            self.census_ends.filter(|end| now < *end && self.books.iter().any(|book| !book.unseen.is_empty()));
        if self.census_ends.is_some() || self.starts_blocked {
            return;
        }
        for book in 0..self.books.len() {
            for wave in 0..self.books[book].tallies.len() {
                let lanes = self.open_lanes(book, wave, now);
                while let Some(id) = self.next_in(book, wave, &lanes) {
                    self.slots.claim(&id, self.seats(&self.state.upgrades[&id]), Some(now));
                    self.wake.to_reconcile.insert(id.cluster);
                }
            }
        }
    }

    fn can_use_slot(&self, id: &UpgradeId, now: Timestamp) -> bool {
        let Some(upgrade) = self.state.upgrades.get(id).filter(|upgrade| upgrade.is_ready()) else { return false };
        let Some(book) = self.book(&id.rollout).map(|index| &self.books[index]) else { return false };
        let Some(position) = book.positions.get(id) else { return false };
        let hours = &book.rules.schedules[book.members[*position].schedule];
        let is_open =
            check_schedule(&book.rules, hours, upgrade.operation(), upgrade.stream(), None, now).waits.is_empty();
        is_open && !self.starts_blocked && self.start_gates(upgrade).is_empty()
    }

    fn open_lanes(&mut self, book: usize, wave: usize, now: Timestamp) -> Vec<Lane> {
        let book = &mut self.books[book];
        let (rules, tally) = (&book.rules, &mut book.tallies[wave]);
        let (forward, recall) = (tally.gates.is_empty(), tally.recall_gate.is_none());
        let mut lanes = Vec::new();
        for (lane, queue) in tally.queues.iter_mut().filter(|(_, queue)| !queue.members.is_empty()) {
            let forward = forward && tally.stop_gates.get(lane.leg).is_none_or(Option::is_none);
            if (lane.errand == Operation::Upgrade && !forward) || (lane.errand == Operation::ManualRollback && !recall)
            {
                queue.is_open = None;
                continue;
            }
            queue.is_open.take_if(|(_, from, until)| now < *from || until.is_some_and(|until| now >= until));
            let (is_open, ..) = queue.is_open.get_or_insert_with(|| {
                let timing = check_schedule(rules, &rules.schedules[lane.hours], lane.errand, lane.stream, None, now);
                (timing.waits.is_empty(), now, timing.changes_at)
            });
            lanes.extend(is_open.then(|| lane.clone()));
        }
        lanes
    }

    fn next_in(&self, book: usize, wave: usize, lanes: &[Lane]) -> Option<UpgradeId> {
        let book = &self.books[book];
        let seat = Seat::Wave(book.rules.name.clone(), (wave < book.rules.waves.len()).then_some(wave));
        let is_free = |position: &&usize| {
            let id = &book.members[**position].id;
            !self.slots.is_full(&Seat::Cluster(id.cluster.clone()), None, Operation::Upgrade)
                && self.own_gate(book, &self.state.upgrades[id]).is_none()
        };
        let has_room =
            |lane: &&Lane| lane.limits.iter().chain([&seat]).all(|it| !self.slots.is_full(it, None, lane.errand));
        let first_of = |lane: &Lane| {
            let position = book.tallies[wave].queues.get(lane)?.members.iter().find(is_free)?;
            // Rollbacks go first.
            Some((lane.errand == Operation::Upgrade, *position))
        };
        let (_, first) = lanes.iter().filter(has_room).filter_map(first_of).min()?;
        Some(book.members[first].id.clone())
    }

    /// Each stuck member that may be left behind: its book, its wave, its position, and when that is due.
    fn deferrals(&self) -> Vec<(usize, usize, usize, Timestamp)> {
        let mut deferrals = Vec::new();
        for (index, book) in self.books.iter().enumerate() {
            for (wave, state) in self.state.runs[&book.rules.name].waves.iter().enumerate() {
                let tally = &book.tallies[wave];
                let is_open = tally.gates.iter().all(|gate| gate.reason == Reason::UpgradedUnhealthy);
                if !is_open || tally.deferred.len() >= book.rules.waves[wave].max_deferred.resolve(tally.size) {
                    continue;
                }
                for (position, since) in tally.stuck.iter().filter(|(position, _)| tally.may_defer(**position)) {
                    let since = state.opened_at.map_or(*since, |opened_at| opened_at.max(*since));
                    deferrals.push((index, wave, *position, time_after(since, book.rules.defer_after)));
                }
            }
        }
        deferrals
    }

    pub(super) fn leave_behind(&mut self, now: Timestamp) {
        for (book, wave, position, due) in self.deferrals() {
            let book = &mut self.books[book];
            let tally = &mut book.tallies[wave];
            let has_room = tally.deferred.len() < book.rules.waves[wave].max_deferred.resolve(tally.size);
            if due <= now && has_room && tally.may_defer(position) {
                tally.deferred.insert(position);
                self.wake.to_reconcile.insert(book.members[position].id.cluster.clone());
            }
        }
    }

    /// Whether some cluster is yet to be left behind, which may let its wave pass.
    pub fn will_defer(&self) -> bool {
        let mut tallies = self.books.iter().flat_map(|book| &book.tallies);
        let has_yet_to_hear = |tally: &Tally| tally.deferred.len() > tally.left_behind.len() + tally.out_of_soak.len();
        !self.deferrals().is_empty() || tallies.any(has_yet_to_hear)
    }

    /// The next time at which a review will find something new, if nothing else happens.
    pub fn next_change(&self) -> Option<Timestamp> {
        let queues = self.books.iter().flat_map(|book| &book.tallies).flat_map(|tally| tally.queues.values());
        let openings = queues.filter(|queue| !queue.members.is_empty()).filter_map(|queue| match queue.is_open? {
            (false, _, until) => until,
            (true, ..) => None,
        });
        openings.chain(self.deferrals().into_iter().map(|(.., due)| due)).chain(self.census_ends).min()
    }
}
