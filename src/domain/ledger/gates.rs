//! The ledger's answers to one upgrade: may it start, and may it go on.

use jiff::Timestamp;

use super::{
    Ledger,
    book::Book,
    soak::{Pace, Sighting, Soak},
};
use crate::domain::{
    attempt::Stage,
    legacy::{Legacy, Trust},
    names::{RunNumber, UpgradeId},
    rollout::DEFER_AFTER,
    run::Course,
    schedule::{Errand, later},
    upgrade::Upgrade,
    wait::{Reason, Wait},
};

/// A soak is looked at about this many times, unless that is rarer than the probe.
const LOOKS_PER_SOAK: u32 = 20;

#[derive(Clone, Debug)]
pub struct Question {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub errand: Errand,
    /// For an upgrade that is proven.
    pub sighting: Option<Sighting>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    /// What holds a start back.
    pub gates: Vec<Wait>,
    pub opened_at: Option<Timestamp>,
    pub course: Course,
    /// It is to be left behind, if it is still stuck.
    pub defer: bool,
    /// Its wave is done with the stop that it is at.
    pub may_leave_stop: bool,
    pub soak: Soak,
}

/// What an attempt in flight is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Watch,
    Write,
    /// A write that sets more of the target moving, and so keeps to windows and freezes.
    Move,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Leave {
    Go,
    /// A parked attempt has its slots again.
    Resume,
    Hold(Wait),
    /// Hold, and let other targets of the cluster move meanwhile.
    Park(Wait),
    /// A parked attempt will not be resumed.
    Abandon(Wait),
}

impl Ledger {
    fn place(&self, id: &UpgradeId, run: RunNumber) -> Option<(usize, usize)> {
        let index = self.book(&id.rollout).filter(|index| self.books[*index].run == run)?;
        Some((index, *self.books[index].positions.get(id)?))
    }

    /// What holds this member alone, beside its wave.
    pub(super) fn own_gate(&self, book: &Book, upgrade: &Upgrade) -> Option<Wait> {
        if let Some(recall) = &upgrade.recalled {
            // People pause first and roll back then, so only a later pause is meant for the rollback.
            let run = self.state.runs.get(&upgrade.id.rollout)?;
            return run
                .course
                .stop_for(upgrade)
                .or_else(|| self.state.kill_switch())
                .or_else(|| run.pause(recall.note.at));
        }
        let earlier = book.rules.after.iter().flat_map(|name| self.state.upgrades_in(name, &upgrade.id.cluster));
        let Some(undone) = earlier.into_iter().find(|it| it.listed && !it.is_proven() && !it.is_excused()) else {
            let tally = &book.tallies[book.wave_of(*book.positions.get(&upgrade.id)?)];
            let is_aimed = upgrade.from.is_some() && !upgrade.is_resting();
            return tally.stop_gate(upgrade.ladder.leg(&book.rules.via)).filter(|_| is_aimed).cloned();
        };
        Some(Wait::new(Reason::WaitingForRollout, format!("rollout {} is not done in this cluster", undone.id.rollout)))
    }

    pub fn may_leave_stop(&self, upgrade: &Upgrade) -> bool {
        self.place(&upgrade.id, upgrade.run).is_some_and(|(index, position)| {
            let book = &self.books[index];
            self.state.runs[&upgrade.id.rollout]
                .waves
                .get(book.wave_of(position))
                .is_some_and(|wave| wave.has_passed(upgrade.hop()))
        })
    }

    /// What another store left half done has had its turn already, so only a person holds it.
    fn holds_on_legacy(&self, upgrade: &Upgrade) -> Option<Vec<Wait>> {
        let is_spared = upgrade.legacy == Some(Legacy::Finishing) && matches!(self.state.trust, Trust::Withheld(_));
        let run = self.state.runs.get(&upgrade.id.rollout).filter(|_| is_spared)?;
        let holds = [run.course.stop_for(upgrade), self.state.kill_switch(), run.pause(Timestamp::MIN)];
        Some(holds.into_iter().flatten().collect())
    }

    /// Every gate but the slot. `None` if the fleet file does not ask for the upgrade.
    pub fn holds(&self, id: &UpgradeId, run: RunNumber, errand: Errand) -> Option<Vec<Wait>> {
        let (index, position) = self.place(id, run)?;
        if let Some(holds) = self.state.upgrades.get(id).and_then(|upgrade| self.holds_on_legacy(upgrade)) {
            return Some(holds);
        }
        let book = &self.books[index];
        let tally = &book.tallies[book.wave_of(position)];
        let mut holds = match errand {
            Errand::Forward => tally.gates.clone(),
            Errand::Recall => tally.recall_gate.iter().cloned().collect(),
            Errand::Rescue => Vec::new(),
        };
        let own = self.state.upgrades.get(id).and_then(|upgrade| self.own_gate(book, upgrade));
        holds.extend(
            own.filter(|own| holds.iter().all(|wait| wait.reason != own.reason)).into_iter().collect::<Vec<_>>(),
        );
        Some(holds)
    }

    /// What holds back the start of this attempt, which has been called or is stored already.
    pub fn gates(&self, upgrade: &Upgrade) -> Vec<Wait> {
        let id = &upgrade.id;
        let Some(mut gates) = self.holds(id, upgrade.run, upgrade.errand()) else { return vec![Wait::unasked()] };
        if self.holds_on_legacy(upgrade).is_some() {
            return gates;
        }
        let has_turn =
            self.slots.is_called(id) || self.state.upgrades.get(id).is_some_and(|it| it.in_flight().is_some());
        let in_line = || Wait::new(Reason::WaitingForSlot, "it is ready, and waits its turn");
        gates.extend(self.slots.obstacle(&self.seats(upgrade), id).or_else(|| (!has_turn).then(in_line)));
        gates
    }

    /// Takes what a look has found, and answers it.
    pub fn consult(&mut self, Question { id, run, errand, sighting }: Question, now: Timestamp) -> Answer {
        let Some((index, position)) = self.place(&id, run) else {
            let is_new = self
                .book(&id.rollout)
                .is_some_and(|index| self.books[index].run == run && self.books[index].rules.selects);
            let gate =
                if is_new { Wait::new(Reason::InProgress, "the selector has just found it") } else { Wait::unasked() };
            return Answer { gates: vec![gate], ..Answer::default() };
        };
        self.answered_at = self.slots.is_called(&id).then_some(now).or(self.answered_at);
        let known = self.state.upgrades.get(&id).filter(|it| it.run == run && it.errand() == errand).cloned();
        if let Some(upgrade) =
            known.as_ref().filter(|it| it.is_ready() && !self.books[index].lanes.contains_key(&position))
        {
            self.enter(upgrade, false, now);
            self.call(now);
        }
        let unknown = || {
            self.holds(&id, run, errand)
                .into_iter()
                .flatten()
                .chain([Wait::new(Reason::WaitingForSlot, "it is ready, and waits its turn")])
        };
        let may_leave_stop = known.as_ref().is_some_and(|upgrade| upgrade.is_resting() && self.may_leave_stop(upgrade));
        let leg =
            known.as_ref().map_or(0, |it| it.ladder.leg(&self.books[index].rules.via) + usize::from(it.is_resting()));
        let gates = known.map_or_else(|| unknown().collect(), |upgrade| self.gates(&upgrade));

        let (book, state) = (&mut self.books[index], &self.state.runs[&id.rollout]);
        let wave = book.wave_of(position);
        // A wave with nothing before it has always been open, so a daemon that comes too late is too late.
        let is_first = wave == 0 && book.rules.after.is_empty() && !book.rules.waves[0].approval;
        let (tally, wave) = (&mut book.tallies[wave], state.waves.get(wave));
        let soak = sighting.zip(wave).filter(|_| tally.is_soaking).map(|(sighting, wave)| {
            let pause = self.probe_interval.map_or(wave.soak, |longest| longest.min(wave.soak / LOOKS_PER_SOAK));
            tally.clocks_mut().see(
                &id,
                sighting,
                &Pace { soak: wave.soak, deadline: book.rules.terms.progress_deadline, pause },
                now,
            )
        });
        let opened_at = book.rules.upgrade_at.filter(|_| is_first).or(wave.and_then(|wave| wave.opened_at));
        Answer {
            gates,
            may_leave_stop,
            opened_at: wave.and_then(|wave| wave.stops.left_at).or(opened_at).filter(|_| leg <= tally.leg),
            course: state.course.clone(),
            defer: tally.deferred.contains(&position),
            soak: soak.unwrap_or_default(),
        }
    }

    /// The pause that holds an attempt in flight.
    pub fn pause(&self, upgrade: &Upgrade) -> Option<Wait> {
        let own = || {
            self.state
                .runs
                .get(&upgrade.id.rollout)?
                .pause(upgrade.recalled.as_ref().map_or(Timestamp::MIN, |it| it.note.at))
        };
        match upgrade.in_flight()?.stage {
            Stage::Forward => self.state.kill_switch().or_else(own),
            Stage::Back => self.state.kill_switch(),
            Stage::Overdue | Stage::Recheck | Stage::Tidying(_) | Stage::Withdrawing | Stage::Ended => None,
        }
    }

    /// An attempt that nobody wants any more cannot be deferred, and must not hold its slot for ever on a dead cluster.
    fn given_up(&mut self, upgrade: &Upgrade, unwanted: Option<Wait>, now: Timestamp) -> Option<Wait> {
        let (id, is_lost) = (&upgrade.id, upgrade.waits.last().is_some_and(|wait| wait.reason == Reason::Unreachable));
        let Some(why) = unwanted.filter(|_| is_lost) else {
            self.lost_since.remove(id);
            return None;
        };
        let patience = self.book(&id.rollout).map_or(DEFER_AFTER, |index| self.books[index].rules.defer_after);
        let is_due = later(*self.lost_since.entry(id.clone()).or_insert(now), patience) <= now;
        is_due.then(|| self.lost_since.remove(id)).map(|_| why)
    }

    /// Why an attempt may set nothing more moving now. It keeps to the hours of whichever run is the present one.
    fn closure(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Wait> {
        let (id, book) = (&upgrade.id, self.book(&upgrade.id.rollout).map(|index| &self.books[index]));
        let Some((book, position)) = book.and_then(|book| Some((book, *book.positions.get(id)?))) else {
            return Some(Wait::removed());
        };
        let closed = book.rules.hours[book.members[position].hours].timing(upgrade.stream(), now).waits;
        let stop = self.state.runs[&id.rollout].course.stop_for(upgrade);
        // What someone else began has passed no gate, so fleetup adds nothing to it out of turn.
        let is_adopted = upgrade.in_flight().is_some_and(|attempt| attempt.adopted);
        let unwanted =
            || vec![Wait::new(Reason::Removed, "a later run has taken the place of the one that adopted it")];
        let turn = if is_adopted {
            self.holds(id, upgrade.run, upgrade.errand()).unwrap_or_else(unwanted)
        } else {
            Vec::new()
        };
        stop.or(closed.into_iter().chain(turn).find(|_| upgrade.errand() != Errand::Rescue))
    }

    /// Whether an attempt that has begun may go on.
    pub fn leave(&mut self, upgrade: &Upgrade, activity: Activity, now: Timestamp) -> Leave {
        let (id, Some(attempt)) = (&upgrade.id, upgrade.in_flight()) else { return Leave::Go };
        let (pause, place) = (self.pause(upgrade), self.place(id, upgrade.run));
        let run = self.state.runs.get(&id.rollout);
        let superseded =
            run.filter(|run| run.number != upgrade.run).map(|run| Wait::superseded(run.number, &run.version));
        let stop = superseded.or_else(|| run?.course.stop_for(upgrade));
        let unwanted = stop.clone().or_else(|| place.is_none().then(Wait::removed));
        if let Some(why) = self.given_up(upgrade, unwanted, now).or(stop.filter(|_| attempt.parked)) {
            return Leave::Abandon(why);
        }
        match pause {
            // A target that goes on by itself keeps its slots, and is followed to its end.
            Some(_) if !attempt.terms.nature.pausable && activity == Activity::Watch && !attempt.is_starting() => {
                return Leave::Go;
            }
            Some(wait)
                if attempt.terms.nature.pausable
                    && !attempt.parked
                    && attempt.stage == Stage::Forward
                    && !attempt.is_starting() =>
            {
                return Leave::Park(wait);
            }
            Some(wait) => return Leave::Hold(wait),
            None if !attempt.parked && activity == Activity::Move => {
                return self.closure(upgrade, now).map_or(Leave::Go, Leave::Hold);
            }
            None if !attempt.parked || activity == Activity::Watch => return Leave::Go,
            None => {}
        }

        // Going on sets the target moving again, so it is a start in all but name.
        if place.is_none() {
            return Leave::Abandon(Wait::removed());
        }
        let (seats, closed) = (self.seats(upgrade), self.closure(upgrade, now));
        let holds = self.holds(id, upgrade.run, upgrade.errand());
        if let Some(wait) = holds.into_iter().flatten().chain(closed).chain(self.slots.obstacle(&seats, id)).next() {
            return Leave::Hold(wait);
        }
        self.slots.claim(id, seats, Some(now));
        Leave::Resume
    }
}
