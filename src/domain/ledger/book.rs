//! Running totals for one run, wave by wave, so that no event needs a pass over the fleet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{slots::Seat, soak::Clocks, stops::Rung};
use crate::domain::{
    agenda::Roster,
    names::{RunNumber, UpgradeId},
    rollout::{Member, Rules},
    schedule::Errand,
    upgrade::{Phase, Upgrade},
    version::Stream,
    wait::{Reason, Wait},
};

/// Members are known by their position in the roster.
pub type Members = BTreeSet<usize>;

/// Members of a wave that the clock and the limits treat alike, so that one answer serves them all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub errand: Errand,
    pub hours: usize,
    pub leg: usize,
    pub stream: Stream,
    pub limits: Vec<Seat>,
}

#[derive(Debug, Default)]
pub struct Queue {
    pub members: Members,
    /// Whether the lane's hours are open, from when, and until when.
    pub is_open: Option<(bool, Timestamp, Option<Timestamp>)>,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub size: usize,
    /// Those that have not reached an end, and are not left behind.
    pub open: Members,
    pub left_behind: Members,
    /// Those that count against `maxDeferred`, whether or not they have heard yet.
    pub deferred: Members,
    /// Since when each has been unreachable or unhealthy.
    pub stuck: BTreeMap<usize, Timestamp>,
    /// Those that ended on some other version, with no excuse.
    pub missed: Members,
    /// Those that a rollback of the run has yet to bring back.
    pub moved: Members,
    /// Those that it will leave on the version.
    pub kept: Members,
    pub recalled: Members,
    /// It also holds targets that the file no longer lists.
    pub failed: BTreeSet<UpgradeId>,
    pub proven: Clocks,
    /// Those in flight whose cluster reports trouble, which may yet clear.
    pub troubled: Members,
    /// One for each stop of `via`.
    pub rungs: Vec<Rung>,
    /// See [`crate::domain::run::WaveState::leg`].
    pub leg: usize,
    pub stops_passed: usize,
    /// What holds the hop to each stop, and the last one.
    pub stop_gates: Vec<Option<Wait>>,
    /// Those that wait only for Admission and the clock.
    pub queues: BTreeMap<Lane, Queue>,
    /// The gates of a forward start, as of the last review.
    pub gates: Vec<Wait>,
    /// The same for a person's rollback.
    pub recall_gate: Option<Wait>,
    pub is_soaking: bool,
}

#[derive(Debug)]
pub struct Book {
    pub rules: Arc<Rules>,
    pub run: RunNumber,
    pub members: Arc<[Member]>,
    pub positions: HashMap<UpgradeId, usize>,
    /// One for each wave, and a last one for members that are in none.
    pub tallies: Vec<Tally>,
    pub lanes: HashMap<usize, Lane>,
    pub unseen: Members,
    pub rollback_failed: BTreeSet<UpgradeId>,
    pub is_incomplete: bool,
}

fn put<T: Ord + Clone>(set: &mut BTreeSet<T>, item: &T, present: bool) {
    if present {
        set.insert(item.clone());
    } else {
        set.remove(item);
    }
}

impl Tally {
    /// Those of the present soak: at a stop, or at the end.
    pub fn clocks(&self) -> &Clocks {
        self.rungs.get(self.leg).map_or(&self.proven, |rung| &rung.resting)
    }

    pub fn clocks_mut(&mut self) -> &mut Clocks {
        self.rungs.get_mut(self.leg).map_or(&mut self.proven, |rung| &mut rung.resting)
    }

    pub fn stop_gate(&self, leg: usize) -> Option<&Wait> {
        self.stop_gates.get(leg)?.as_ref()
    }
}

impl Book {
    pub fn new(Roster { rules, members }: Roster, run: RunNumber) -> Self {
        let mut book = Self {
            positions: members.iter().enumerate().map(|(position, member)| (member.id.clone(), position)).collect(),
            tallies: std::iter::repeat_with(Tally::default).take(rules.waves.len() + 1).collect(),
            unseen: (0..members.len()).collect(),
            lanes: HashMap::new(),
            rollback_failed: BTreeSet::new(),
            is_incomplete: false,
            rules,
            run,
            members,
        };
        for tally in &mut book.tallies {
            tally.rungs.resize_with(book.rules.via.len(), Rung::default);
        }
        for position in 0..book.members.len() {
            let wave = book.wave_of(position);
            book.tallies[wave].size += 1;
            book.tallies[wave].open.insert(position);
            book.tallies[wave].rungs.first_mut().into_iter().for_each(|rung| _ = rung.climbing.insert(position));
        }
        book
    }

    pub fn wave_of(&self, position: usize) -> usize {
        self.members[position].wave.unwrap_or(self.rules.waves.len())
    }

    /// `lane` is given for an upgrade that is ready. `soaked` is what a clock starts from, if it needs one.
    pub fn record(&mut self, upgrade: &Upgrade, lane: Option<Lane>, soaked: Duration, now: Timestamp) {
        let (id, position) = (&upgrade.id, self.positions.get(&upgrade.id).copied());
        let is_current = upgrade.run == self.run;
        // A failure is not forgiven because its cluster, or its wave, has left the file.
        let stored_wave = || self.rules.waves.iter().position(|wave| wave.name == upgrade.wave);
        let wave = position.and_then(|position| self.members[position].wave).or_else(stored_wave).unwrap_or(0);
        put(&mut self.tallies[wave].failed, id, is_current && upgrade.spends_budget());
        put(&mut self.rollback_failed, id, is_current && upgrade.phase == Phase::RollbackFailed);
        let Some(position) = position else { return };

        let wave = self.wave_of(position);
        let (tally, is_flying) = (&mut self.tallies[wave], upgrade.in_flight().is_some());
        // What was proven through other settings proves nothing until it has been seen through these.
        let is_outdated = (upgrade.is_proven() || upgrade.reason() == Some(Reason::NoMatch))
            && upgrade.settings != self.rules.settings;
        let current = Some(upgrade).filter(|upgrade| is_current && upgrade.listed && !is_outdated);
        let holds = |test: fn(&Upgrade) -> bool| current.is_some_and(test);
        let has_ended = holds(|it| it.is_overdue() || (!it.is_waiting() && it.in_flight().is_none()));
        let is_left = holds(|it| it.phase == Phase::Deferred);
        put(&mut self.unseen, &position, !is_flying && current.is_none_or(|it| it.phase == Phase::New));
        put(&mut tally.open, &position, !has_ended && !is_left);
        put(&mut tally.left_behind, &position, is_left);
        put(&mut tally.missed, &position, has_ended && !upgrade.is_proven() && !upgrade.is_excused());
        put(&mut tally.moved, &position, holds(Upgrade::is_to_go_back) || (is_current && is_flying));
        put(&mut tally.kept, &position, holds(|it| it.has_moved() && !it.is_to_go_back()));
        put(&mut tally.recalled, &position, holds(|it| it.recalled.is_some()));
        put(&mut tally.troubled, &position, is_flying && upgrade.reason() == Some(Reason::ClusterFailing));
        let leg = current.map_or(0, |it| it.ladder.leg(&self.rules.via));
        let is_resting = holds(Upgrade::is_resting) && self.rules.via.get(leg) == Some(upgrade.hop());
        for (place, rung) in tally.rungs.iter_mut().enumerate() {
            put(&mut rung.climbing, &position, !has_ended && !is_left && place == leg + usize::from(is_resting));
            put(
                &mut rung.waiting,
                &position,
                place == leg && !is_resting && holds(|it| it.is_waiting() && it.from.is_some()),
            );
            if is_resting && place == leg {
                rung.resting.keep(id, soaked);
            } else {
                rung.resting.remove(id);
            }
        }
        if holds(Upgrade::is_stuck) && !is_left {
            tally.stuck.entry(position).or_insert(now);
        } else {
            tally.stuck.remove(&position);
            put(&mut tally.deferred, &position, is_left);
        }
        if has_ended && upgrade.is_proven() {
            tally.proven.keep(id, soaked);
        } else {
            tally.proven.remove(id);
        }
        self.queue(position, lane.filter(|_| current.is_some()));
    }

    pub fn queue(&mut self, position: usize, lane: Option<Lane>) {
        let wave = self.wave_of(position);
        let queues = &mut self.tallies[wave].queues;
        if let Some(queue) = self.lanes.remove(&position).and_then(|old| queues.get_mut(&old)) {
            queue.members.remove(&position);
        }
        if let Some(lane) = lane {
            queues.entry(lane.clone()).or_default().members.insert(position);
            self.lanes.insert(position, lane);
        }
    }
}
