//! Running totals for one run, wave by wave, so that no event needs a pass over the fleet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{hops::Rung, slots::Seat, soak::Clocks};
use crate::domain::{
    run::{Direction, Run},
    schedule::Operation,
    spec::{
        fleet::RolloutMembers,
        rollout::{Member, RolloutSpec},
    },
    types::{
        names::{RunNumber, UpgradeId},
        version::Stream,
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Phase, SoakRole, Upgrade},
};

/// Members are known by their position in the roster.
pub type Members = BTreeSet<usize>;

/// Members of a wave that the clock and the limits treat alike, so that one answer serves them all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub errand: Operation,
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
    /// Those of them that are upgraded, and that the soak goes on without.
    pub out_of_soak: Members,
    /// Since when each has been unreachable, or unhealthy before its start.
    pub stuck: BTreeMap<usize, Timestamp>,
    /// Those that ended on some other version, with no excuse.
    pub missed: Members,
    /// Those that a rollback of the run has yet to bring back.
    pub moved: Members,
    /// Those that it will leave on the version.
    pub kept: Members,
    pub going_back: Members,
    /// It also holds targets that the file no longer lists.
    pub failed: BTreeSet<UpgradeId>,
    /// Those on the version, whether or not their health counts.
    pub on_version: Members,
    /// Those of them whose health counts.
    pub proven: Clocks,
    pub incidents: Incidents,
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

/// The upgraded targets of a wave, at a stop or at the end, and those of them that are in an incident.
#[derive(Debug, Default)]
pub struct Incidents {
    pub watched: Members,
    /// Those of `watched` that have not been well for an hour yet.
    pub recent: Members,
    pub open: Members,
}

#[derive(Debug)]
pub struct Book {
    pub rules: Arc<RolloutSpec>,
    pub run: RunNumber,
    pub members: Arc<[Member]>,
    pub positions: HashMap<UpgradeId, usize>,
    /// One for each wave, and a last one for members that are in none.
    pub tallies: Vec<Tally>,
    pub lanes: HashMap<usize, Lane>,
    pub unseen: Members,
    pub rollback_failed: BTreeSet<UpgradeId>,
    pub is_incomplete: bool,
    /// Set while incidents of upgraded targets hold the run.
    pub incident_hold: Option<Wait>,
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

    /// An upgraded member is left out only where its health is awaited, and only if another remains.
    pub fn may_defer(&self, position: usize) -> bool {
        if self.deferred.contains(&position) {
            return false;
        }
        if !self.incidents.watched.contains(&position) {
            return true;
        }
        let is_awaited = self.is_soaking || self.incidents.open.contains(&position);
        is_awaited && self.incidents.watched.iter().any(|other| *other != position && !self.deferred.contains(other))
    }

    pub fn stop_gate(&self, leg: usize) -> Option<&Wait> {
        self.stop_gates.get(leg)?.as_ref()
    }
}

impl Book {
    pub fn new(RolloutMembers { spec: rules, members }: RolloutMembers, run: RunNumber) -> Self {
        let mut book = Self {
            positions: members.iter().enumerate().map(|(position, member)| (member.id.clone(), position)).collect(),
            tallies: std::iter::repeat_with(Tally::default).take(rules.waves.len() + 1).collect(),
            unseen: (0..members.len()).collect(),
            lanes: HashMap::new(),
            rollback_failed: BTreeSet::new(),
            is_incomplete: false,
            incident_hold: None,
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
    pub fn record(&mut self, upgrade: &Upgrade, run: &Run, lane: Option<Lane>, soaked: Duration, now: Timestamp) {
        let (id, position) = (&upgrade.id, self.positions.get(&upgrade.id).copied());
        let is_current = upgrade.run == self.run;
        // A failure is not forgiven because its cluster, or its wave, has left the file.
        let stored_wave = || self.rules.waves.iter().position(|wave| wave.name == upgrade.wave);
        let wave = position.and_then(|position| self.members[position].wave).or_else(stored_wave).unwrap_or(0);
        put(&mut self.tallies[wave].failed, id, is_current && upgrade.counts_as_failure());
        put(&mut self.rollback_failed, id, is_current && upgrade.phase() == Phase::RollbackFailed);
        let Some(position) = position else { return };

        let wave = self.wave_of(position);
        let (tally, is_flying) = (&mut self.tallies[wave], upgrade.in_flight().is_some());
        // What was proven through other settings proves nothing until it has been seen through these.
        let is_outdated = (upgrade.is_on_final_version() || upgrade.omission() == Some(Omission::NoMatch))
            && !self.rules.has_identity(&upgrade.settings_hash);
        let counts = is_current && upgrade.listed && !is_outdated;
        let has_ended = counts && (upgrade.is_overdue() || (!upgrade.is_waiting() && !is_flying));
        let is_left = counts && upgrade.phase() == Phase::Deferred;
        // A run that never completed has not earned its version a place in the fleet.
        let is_left_ahead = upgrade.omission() == Some(Omission::AheadOfTarget)
            && upgrade.last_change.as_ref().is_some_and(|last| {
                upgrade.running.as_ref() == Some(&last.to) && run.earlier.unfinished.contains(&last.run)
            });
        let wanted = if let Direction::RollingBack(order) = run.direction() { order.to } else { None };
        let is_to_go_back = counts && upgrade.needs_rollback(wanted.as_ref());
        put(&mut self.unseen, &position, !is_flying && (!counts || upgrade.phase() == Phase::New));
        put(&mut tally.open, &position, !has_ended && !is_left);
        put(&mut tally.left_behind, &position, is_left);
        put(&mut tally.on_version, &position, counts && upgrade.is_on_final_version());
        put(
            &mut tally.missed,
            &position,
            has_ended && !upgrade.is_on_final_version() && (!upgrade.is_out_of_scope() || is_left_ahead),
        );
        put(&mut tally.moved, &position, is_to_go_back || (is_current && is_flying));
        put(&mut tally.kept, &position, counts && upgrade.has_changed_version() && !is_to_go_back);
        put(&mut tally.going_back, &position, counts && upgrade.rollback().is_some());
        let is_failing = is_flying && !upgrade.has_failure() && upgrade.waits_for(Reason::ClusterFailing);
        let is_unwell = counts && upgrade.is_unhealthy_on_version();
        put(&mut tally.troubled, &position, is_failing || is_unwell);

        let arrived = upgrade.arrived().filter(|_| counts);
        let weight = arrived.map(|arrived| arrived.soak_role);
        let is_out_of_soak = weight == Some(SoakRole::Deferred);
        let is_watched =
            weight == Some(SoakRole::Counted) || (is_out_of_soak && !upgrade.is_upgraded_and_unreachable());
        let incident = upgrade.incident().map(|incident| incident.since);
        put(&mut tally.out_of_soak, &position, is_out_of_soak);
        put(&mut tally.incidents.watched, &position, is_watched);
        put(
            &mut tally.incidents.recent,
            &position,
            is_watched && arrived.is_some_and(|it| !it.health.has_passed_probation()),
        );
        put(&mut tally.incidents.open, &position, is_watched && incident.is_some());

        let leg = if counts { upgrade.path.hop_index(&self.rules.via) } else { 0 };
        let is_resting =
            counts && upgrade.is_waiting_at_hop() && self.rules.via.get(leg) == Some(upgrade.hop_version());
        let is_aimed = counts && !is_resting && upgrade.is_waiting() && upgrade.from.is_some();
        for (place, rung) in tally.rungs.iter_mut().enumerate() {
            put(&mut rung.climbing, &position, !has_ended && !is_left && place == leg + usize::from(is_resting));
            put(&mut rung.waiting, &position, is_aimed && place == leg);
            if is_resting && place == leg && weight == Some(SoakRole::Counted) {
                rung.resting.keep(id, soaked, incident);
            } else {
                rung.resting.remove(id);
            }
        }
        if upgrade.is_on_final_version() && weight == Some(SoakRole::Counted) {
            tally.proven.keep(id, soaked, incident);
        } else {
            tally.proven.remove(id);
        }

        let is_out_of_reach = weight == Some(SoakRole::Counted) && upgrade.is_upgraded_and_unreachable();
        if (counts && upgrade.is_stuck() && !is_left && !is_unwell) || is_out_of_reach {
            tally.stuck.entry(position).or_insert(now.checked_sub(upgrade.stuck_for).unwrap_or(now));
        } else {
            tally.stuck.remove(&position);
            put(&mut tally.deferred, &position, is_left || is_out_of_soak);
        }
        self.queue(position, lane.filter(|_| counts));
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
