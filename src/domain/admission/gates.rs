//! The ledger's answers to one upgrade: may it start, and may it go on.

use jiff::Timestamp;

use super::{
    AdmissionState,
    run_index::Book,
    soak::{SoakClock, SoakSample},
};
use crate::domain::{
    run::{Direction, Probation, RunPhase},
    schedule::{Operation, time_after},
    spec::rollout::DEFAULT_DEFER_AFTER,
    types::{
        names::{RunNumber, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{
        Upgrade,
        attempt::{AttemptKind, AttemptStage},
        orphan::{OrphanState, StoreTrust},
    },
};

#[derive(Clone, Debug)]
pub struct GateQuery {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub operation: Operation,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GateStatus {
    /// What holds a start back.
    pub gates: Vec<Wait>,
    pub opened_at: Option<Timestamp>,
    pub direction: Direction,
    /// It is to be left behind, if it is still stuck.
    pub defer: bool,
    /// Its wave is done with the stop that it is at.
    pub may_leave_hop: bool,
    pub probation: Probation,
    /// Set while its wave soaks, and it is a part of that.
    pub soak: Option<SoakClock>,
    /// More clusters are to take the version, so news of this one is urgent.
    pub has_queued_upgrades: bool,
    /// A person has skipped this target under another name.
    pub inherited_skip: Option<Wait>,
}

/// What an attempt in flight is about to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    Watch,
    Write,
    /// A write that sets more of the target moving, and so keeps to windows and freezes.
    Advance,
    /// The first write after a restart or an outage. It keeps to freezes, and after a long gap to windows too.
    Continue {
        after_long_gap: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Proceed,
    /// A parked attempt has its slots again.
    Resume,
    Hold(Wait),
    /// Hold, and let other targets of the cluster move meanwhile.
    Park(Wait),
    /// A parked attempt will not be resumed.
    Abandon(Wait),
}

impl AdmissionState {
    fn place(&self, id: &UpgradeId, run: RunNumber) -> Option<(usize, usize)> {
        let index = self.book(&id.rollout).filter(|index| self.books[*index].run == run)?;
        Some((index, *self.books[index].positions.get(id)?))
    }

    /// What holds this member alone, beside its wave.
    pub(super) fn own_gate(&self, book: &Book, upgrade: &Upgrade) -> Option<Wait> {
        if upgrade.rollback().is_some() {
            let run = self.state.runs.get(&upgrade.id.rollout)?;
            return run
                .direction()
                .stop_reason_for(upgrade)
                .or_else(|| self.state.kill_switch())
                .or_else(|| run.pause_for(upgrade));
        }
        if let Some(conflict) = self.conflict(upgrade) {
            return Some(conflict);
        }
        let is_done = |it: &Upgrade| it.is_out_of_scope() || (it.is_on_final_version() && !it.has_counted_incident());
        let earlier = book.rules.after.iter().flat_map(|name| self.state.upgrades_in(name, &upgrade.id.cluster));
        let Some(undone) = earlier.into_iter().find(|it| it.listed && !is_done(it)) else {
            let tally = &book.tallies[book.wave_of(*book.positions.get(&upgrade.id)?)];
            let is_aimed = upgrade.from.is_some() && !upgrade.is_waiting_at_hop();
            return tally.stop_gate(upgrade.path.hop_index(&book.rules.via)).filter(|_| is_aimed).cloned();
        };
        Some(Wait::new(Reason::WaitingForRollout, format!("rollout {} is not done in this cluster", undone.id.rollout)))
    }

    pub fn may_leave_hop(&self, upgrade: &Upgrade) -> bool {
        self.place(&upgrade.id, upgrade.run).is_some_and(|(index, position)| {
            let book = &self.books[index];
            self.state.runs[&upgrade.id.rollout]
                .waves
                .get(book.wave_of(position))
                .is_some_and(|wave| wave.has_passed(upgrade.hop_version()))
        })
    }

    /// What another store left half done has had its turn already, so only a person holds it.
    fn holds_on_legacy(&self, upgrade: &Upgrade) -> Option<Vec<Wait>> {
        let is_spared =
            upgrade.orphan == Some(OrphanState::Finishing) && matches!(self.state.trust, StoreTrust::Withheld(_));
        let run = self.state.runs.get(&upgrade.id.rollout).filter(|_| is_spared)?;
        let holds =
            [run.direction().stop_reason_for(upgrade), self.state.kill_switch(), run.pause_since(Timestamp::MIN)];
        Some(holds.into_iter().flatten().collect())
    }

    /// Every gate but the slot. `None` if the fleet file does not ask for the upgrade.
    pub fn holds(&self, id: &UpgradeId, run: RunNumber, errand: Operation) -> Option<Vec<Wait>> {
        let Some((index, position)) = self.place(id, run) else {
            let is_rollback =
                self.state.upgrades.get(id).is_some_and(|it| it.is_held_unlisted() && it.rollback().is_some());
            return is_rollback.then(|| self.state.kill_switch().into_iter().collect());
        };
        if let Some(holds) = self.state.upgrades.get(id).and_then(|upgrade| self.holds_on_legacy(upgrade)) {
            return Some(holds);
        }
        let book = &self.books[index];
        let tally = &book.tallies[book.wave_of(position)];
        let mut holds = match errand {
            Operation::Upgrade => tally.gates.clone(),
            Operation::ManualRollback => tally.recall_gate.iter().cloned().collect(),
            Operation::UrgentRollback => Vec::new(),
        };
        let own = self.state.upgrades.get(id).and_then(|upgrade| self.own_gate(book, upgrade));
        match own {
            Some(own) if own.reason == Reason::Conflict => holds.insert(0, own),
            Some(own) if holds.iter().all(|wait| wait.reason != own.reason) => holds.push(own),
            Some(_) | None => {}
        }
        Some(holds)
    }

    /// What holds back the start of this attempt, which has been called or is stored already.
    pub fn start_gates(&self, upgrade: &Upgrade) -> Vec<Wait> {
        let id = &upgrade.id;
        let Some(mut gates) = self.holds(id, upgrade.run, upgrade.operation()) else {
            return vec![Wait::not_in_fleet_file()];
        };
        if self.holds_on_legacy(upgrade).is_some() {
            return gates;
        }
        // Nobody calls an upgrade that the fleet file does not have.
        let has_turn = !upgrade.listed
            || self.slots.is_called(id)
            || self.state.upgrades.get(id).is_some_and(|it| it.in_flight().is_some());
        let in_line = || Wait::new(Reason::WaitingForSlot, "it is ready, and waits its turn");
        gates.extend(
            self.slots.obstacle(&self.seats(upgrade), id, upgrade.operation()).or_else(|| (!has_turn).then(in_line)),
        );
        gates
    }

    /// Counts what a probe of an upgraded target has found towards its wave's soak.
    pub fn add_soak_sample(&mut self, id: &UpgradeId, sample: SoakSample) {
        let Some(book) = self.book(&id.rollout).map(|index| &mut self.books[index]) else { return };
        let Some(wave) = book.positions.get(id).and_then(|position| book.members[*position].wave) else { return };
        if book.tallies[wave].is_soaking {
            book.tallies[wave].clocks_mut().add(id, sample, book.rules.waves[wave].soak);
        }
    }

    pub fn query_gates(&self, GateQuery { id, run, operation: errand }: GateQuery) -> GateStatus {
        let Some((index, position)) = self.place(&id, run) else {
            let is_new = self
                .book(&id.rollout)
                .is_some_and(|index| self.books[index].run == run && self.books[index].rules.has_target_selector);
            let gate = if is_new {
                Wait::new(Reason::InProgress, "the selector has just found it")
            } else {
                Wait::not_in_fleet_file()
            };
            return GateStatus { gates: vec![gate], ..GateStatus::default() };
        };
        let known = self.state.upgrades.get(&id).filter(|it| it.run == run && it.operation() == errand);
        let unknown = || {
            self.holds(&id, run, errand)
                .into_iter()
                .flatten()
                .chain([Wait::new(Reason::WaitingForSlot, "it is ready, and waits its turn")])
        };
        let may_leave_stop =
            known.as_ref().is_some_and(|upgrade| upgrade.is_waiting_at_hop() && self.may_leave_hop(upgrade));
        let leg = known
            .as_ref()
            .map_or(0, |it| it.path.hop_index(&self.books[index].rules.via) + usize::from(it.is_waiting_at_hop()));
        let gates = known.map_or_else(|| unknown().collect(), |upgrade| self.start_gates(upgrade));

        let (book, state) = (&self.books[index], &self.state.runs[&id.rollout]);
        let wave = book.wave_of(position);
        // A wave with nothing before it has always been open, so a daemon that comes too late is too late.
        let is_first = wave == 0 && book.rules.after.is_empty() && !book.rules.waves[0].approval;
        let (tally, wave) = (&book.tallies[wave], state.waves.get(wave));
        let opened_at = book.rules.upgrade_at.filter(|_| is_first).or(wave.and_then(|wave| wave.opened_at));
        GateStatus {
            gates,
            may_leave_hop: may_leave_stop,
            opened_at: wave.and_then(|wave| wave.hops.left_at).or(opened_at).filter(|_| leg <= tally.leg),
            inherited_skip: known.and_then(|upgrade| self.inherited_skip(upgrade)),
            direction: state.direction(),
            defer: tally.deferred.contains(&position),
            probation: wave.map(|wave| wave.probation()).unwrap_or_default(),
            soak: wave.filter(|_| tally.is_soaking).and_then(|wave| tally.clocks().read(&id, wave.soak)),
            has_queued_upgrades: state.phase() == RunPhase::Progressing && !book.lanes.is_empty(),
        }
    }

    /// The pause that holds an attempt in flight.
    pub fn pause_for(&self, upgrade: &Upgrade) -> Option<Wait> {
        let own = || self.state.runs.get(&upgrade.id.rollout)?.pause_for(upgrade);
        match upgrade.in_flight()?.stage {
            AttemptStage::Forward => self.state.kill_switch().or_else(own),
            AttemptStage::Back => self.state.kill_switch(),
            AttemptStage::Overdue
            | AttemptStage::Recheck
            | AttemptStage::Tidying(_)
            | AttemptStage::Withdrawing
            | AttemptStage::Ended => None,
        }
    }

    /// An attempt that nobody wants any more cannot be deferred, and must not hold its slot for ever on a dead cluster.
    fn given_up(&mut self, upgrade: &Upgrade, unwanted: Option<Wait>, now: Timestamp) -> Option<Wait> {
        let (id, is_lost) =
            (&upgrade.id, upgrade.waits_for(Reason::Unreachable) || upgrade.waits_for(Reason::IdentityChanged));
        let Some(why) = unwanted.filter(|_| is_lost) else {
            self.lost_since.remove(id);
            return None;
        };
        let patience = self.book(&id.rollout).map_or(DEFAULT_DEFER_AFTER, |index| self.books[index].rules.defer_after);
        let is_due = time_after(*self.lost_since.entry(id.clone()).or_insert(now), patience) <= now;
        is_due.then_some(why)
    }

    /// The windows and freezes that are closed to an attempt now. It keeps to those of whichever run is the present one.
    fn closed_hours(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Vec<Wait>> {
        let book = &self.books[self.book(&upgrade.id.rollout)?];
        let hours = &book.rules.schedules[book.members[*book.positions.get(&upgrade.id)?].schedule];
        Some(if upgrade.operation() == Operation::UrgentRollback {
            Vec::new()
        } else {
            hours.check(upgrade.stream(), now).waits
        })
    }

    /// Why an attempt may set nothing more moving now.
    fn closure(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Wait> {
        let id = &upgrade.id;
        let Some(mut closed) = self.closed_hours(upgrade, now) else { return Some(Wait::removed()) };
        // What someone else began has passed no gate, so fleetup adds nothing to it out of turn.
        if upgrade.in_flight().is_some_and(|attempt| attempt.adopted)
            && upgrade.operation() != Operation::UrgentRollback
        {
            let unwanted =
                || vec![Wait::new(Reason::Removed, "a later run has taken the place of the one that adopted it")];
            closed.extend(self.holds(id, upgrade.run, upgrade.operation()).unwrap_or_else(unwanted));
        }
        self.state.runs[&id.rollout].direction().stop_reason_for(upgrade).or(closed.into_iter().next())
    }

    /// Why an attempt that fleetup moves pod by pod has to end where it stands.
    fn reason_to_stop(&self, upgrade: &Upgrade, activity: Activity) -> Option<Wait> {
        let flight = upgrade.active_attempt()?;
        let attempt = &flight.attempt;
        if !attempt.policy.nature.pausable || attempt.stage != AttemptStage::Forward || attempt.is_starting() {
            return None;
        }
        if let Some(rollback) = &flight.next_rollback {
            return Some(Wait::new(Reason::Aborted, format!("it was stopped for a rollback {}", rollback.note)));
        }
        let run = self.state.runs.get(&upgrade.id.rollout)?;
        // The pod that has moved still gets its verdict, unless it is about to go back anyway.
        let is_due = activity != Activity::Watch || flight.is_parked();
        if run.number != upgrade.run {
            let is_stopped = is_due && (attempt.kind != AttemptKind::Recall || flight.is_parked());
            return is_stopped.then(|| Wait::superseded(run.number, &run.version));
        }
        let course = run.direction();
        course.stop_reason_for(upgrade).filter(|_| is_due || matches!(course, Direction::RollingBack(_)))
    }

    /// Whether an attempt that has begun may go on. One that is resumed has its slots from now on.
    pub fn decide_activity(&mut self, upgrade: &Upgrade, activity: Activity, now: Timestamp) -> Decision {
        let leave = self.preview_decision(upgrade, activity, now);
        if leave == Decision::Resume {
            self.slots.claim(&upgrade.id, self.seats(upgrade), Some(now));
        }
        leave
    }

    /// What [`Self::decide_activity`] would answer. It claims nothing.
    pub fn preview_decision(&mut self, upgrade: &Upgrade, activity: Activity, now: Timestamp) -> Decision {
        let (id, Some(attempt)) = (&upgrade.id, upgrade.in_flight()) else { return Decision::Proceed };
        let is_listed = self.place(id, upgrade.run).is_some();
        let run = self.state.runs.get(&id.rollout);
        let superseded =
            run.filter(|run| run.number != upgrade.run).map(|run| Wait::superseded(run.number, &run.version));
        let renamed = run.and_then(|run| run.renamed_to.as_ref()).map(|_| Wait::removed());
        let stop = superseded.or_else(|| run?.direction().stop_reason_for(upgrade)).or(renamed);
        let unwanted = stop.clone().or_else(|| (!is_listed).then(Wait::removed));
        let stop = self.reason_to_stop(upgrade, activity).or(stop.filter(|_| upgrade.is_parked()));
        if let Some(why) = self.given_up(upgrade, unwanted, now).or(stop) {
            return Decision::Abandon(why);
        }

        let is_pausable = attempt.policy.nature.pausable;
        let can_park =
            is_pausable && !upgrade.is_parked() && attempt.stage == AttemptStage::Forward && !attempt.is_starting();
        if let Some(wait) = self.pause_for(upgrade) {
            // A target that goes on by itself keeps its slots, and is followed to its end.
            if !is_pausable && activity == Activity::Watch && !attempt.is_starting() {
                return Decision::Proceed;
            }
            return if can_park { Decision::Park(wait) } else { Decision::Hold(wait) };
        }
        match activity {
            Activity::Watch => Decision::Proceed,
            _ if upgrade.is_parked() && !is_listed => Decision::Abandon(Wait::removed()),
            _ if upgrade.is_parked() => self.resume(upgrade, now),
            Activity::Advance => self.closure(upgrade, now).map_or(Decision::Proceed, Decision::Hold),
            Activity::Continue { after_long_gap } if can_park => {
                let mut closed = self.closed_hours(upgrade, now).into_iter().flatten();
                closed
                    .find(|wait| after_long_gap || wait.reason == Reason::Frozen)
                    .map_or(Decision::Proceed, Decision::Park)
            }
            Activity::Write | Activity::Continue { .. } => Decision::Proceed,
        }
    }

    /// Going on sets the target moving again, so it is a start in all but name.
    fn resume(&self, upgrade: &Upgrade, now: Timestamp) -> Decision {
        let (id, seats) = (&upgrade.id, self.seats(upgrade));
        let holds = self.holds(id, upgrade.run, upgrade.operation()).into_iter().flatten();
        let mut obstacles =
            holds.chain(self.closure(upgrade, now)).chain(self.slots.obstacle(&seats, id, upgrade.operation()));
        obstacles.next().map_or(Decision::Resume, Decision::Hold)
    }
}
