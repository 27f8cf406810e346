//! Whose turn it is to start, and who is left behind.

use std::time::Duration;

use jiff::Timestamp;

use super::{Ledger, book::Lane, slots::Seat};
use crate::domain::{
    names::UpgradeId,
    schedule::{Errand, later, timing},
};

/// How long a slot is kept for the member whose turn it is, while it takes a fresh look.
const TURN: Duration = Duration::from_secs(600);

/// The same while others who were called keep answering: it is probably in line behind them.
const TURN_IN_A_CROWD: Duration = Duration::from_secs(600);

impl Ledger {
    /// Gives every free slot to the first member that can use it.
    pub(super) fn call(&mut self, now: Timestamp) {
        let is_crowded = self.answered_at.is_some_and(|at| at <= now && now < later(at, TURN));
        for id in
            self.slots.called_before(now.checked_sub(if is_crowded { TURN_IN_A_CROWD } else { TURN }).unwrap_or(now))
        {
            self.pass_over(&id, now);
        }
        self.census_ends =
            self.census_ends.filter(|end| now < *end && self.books.iter().any(|book| !book.unseen.is_empty()));
        if self.census_ends.is_some() || self.is_closed {
            return;
        }
        for book in 0..self.books.len() {
            for wave in 0..self.books[book].tallies.len() {
                let lanes = self.open_lanes(book, wave, now);
                while let Some(id) = self.next_in(book, wave, &lanes) {
                    self.slots.claim(&id, self.seats(&self.state.upgrades[&id]), Some(now));
                    self.wake.called.insert(id.cluster);
                }
            }
        }
    }

    /// It is out of the queue until it is heard from.
    fn pass_over(&mut self, id: &UpgradeId, now: Timestamp) {
        self.slots.release(id);
        if let Some(upgrade) = self.state.upgrades.get(id).cloned() {
            self.enter(&upgrade, false, now);
        }
        let Some(book) = self.book(&id.rollout).map(|index| &mut self.books[index]) else { return };
        if let Some(position) = book.positions.get(id).copied() {
            book.queue(position, None);
        }
    }

    fn open_lanes(&mut self, book: usize, wave: usize, now: Timestamp) -> Vec<Lane> {
        let book = &mut self.books[book];
        let (rules, tally) = (&book.rules, &mut book.tallies[wave]);
        let (forward, recall) = (tally.gates.is_empty(), tally.recall_gate.is_none());
        let mut lanes = Vec::new();
        for (lane, queue) in tally.queues.iter_mut().filter(|(_, queue)| !queue.members.is_empty()) {
            let forward = forward && tally.stop_gates.get(lane.leg).is_none_or(Option::is_none);
            if (lane.errand == Errand::Forward && !forward) || (lane.errand == Errand::Recall && !recall) {
                queue.is_open = None;
                continue;
            }
            queue.is_open.take_if(|(_, from, until)| now < *from || until.is_some_and(|until| now >= until));
            let (is_open, ..) = queue.is_open.get_or_insert_with(|| {
                let timing = timing(rules, &rules.hours[lane.hours], lane.errand, lane.stream, None, now);
                (timing.waits.is_empty(), now, timing.changes_at)
            });
            lanes.extend(is_open.then(|| lane.clone()));
        }
        lanes
    }

    fn next_in(&self, book: usize, wave: usize, lanes: &[Lane]) -> Option<UpgradeId> {
        let book = &self.books[book];
        let seat = Seat::Wave(book.rules.name.clone(), (wave < book.rules.waves.len()).then_some(wave));
        if lanes.is_empty() || self.slots.is_full(&seat, None) {
            return None;
        }
        let is_free = |position: &&usize| {
            let id = &book.members[**position].id;
            !self.slots.is_full(&Seat::Cluster(id.cluster.clone()), None)
                && self.own_gate(book, &self.state.upgrades[id]).is_none()
        };
        let usable = lanes.iter().filter(|lane| lane.limits.iter().all(|seat| !self.slots.is_full(seat, None)));
        let first =
            usable.filter_map(|lane| book.tallies[wave].queues.get(lane)?.members.iter().find(is_free)).min()?;
        Some(book.members[*first].id.clone())
    }

    /// For each open wave that has room, its stuck members and when each is due to be left behind.
    fn deferrals(&self) -> impl Iterator<Item = (usize, usize, usize, Timestamp)> {
        self.books.iter().enumerate().flat_map(move |(index, book)| {
            let waves =
                book.rules.waves.iter().zip(&book.tallies).zip(&self.state.runs[&book.rules.name].waves).enumerate();
            let with_room = waves.filter(|(_, ((wave, tally), _))| {
                tally.gates.is_empty() && tally.deferred.len() < wave.max_deferred.of(tally.size)
            });
            with_room.flat_map(move |(wave, ((_, tally), state))| {
                let due = |since: &Timestamp| {
                    later(state.opened_at.map_or(*since, |at| at.max(*since)), book.rules.defer_after)
                };
                let stuck = tally.stuck.iter().filter(|(position, _)| !tally.deferred.contains(position));
                stuck.map(move |(position, since)| (index, wave, *position, due(since)))
            })
        })
    }

    pub(super) fn leave_behind(&mut self, now: Timestamp) {
        let due: Vec<_> = self.deferrals().filter(|(.., due)| *due <= now).collect();
        for (book, wave, position, _) in due {
            let book = &mut self.books[book];
            let tally = &mut book.tallies[wave];
            if tally.deferred.len() < book.rules.waves[wave].max_deferred.of(tally.size) {
                tally.deferred.insert(position);
                self.wake.called.insert(book.members[position].id.cluster.clone());
            }
        }
    }

    /// Whether some cluster is yet to be left behind, which may let its wave pass.
    pub fn will_defer(&self) -> bool {
        let mut tallies = self.books.iter().flat_map(|book| &book.tallies);
        self.deferrals().next().is_some() || tallies.any(|tally| tally.deferred.len() > tally.left_behind.len())
    }

    /// The next time at which a review will find something new, if nothing else happens.
    pub fn next_change(&self) -> Option<Timestamp> {
        let queues = self.books.iter().flat_map(|book| &book.tallies).flat_map(|tally| tally.queues.values());
        let openings = queues.filter(|queue| !queue.members.is_empty()).filter_map(|queue| match queue.is_open? {
            (false, _, until) => until,
            (true, ..) => None,
        });
        openings.chain(self.deferrals().map(|(.., due)| due)).chain(self.census_ends).min()
    }
}
