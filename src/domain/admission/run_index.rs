//! An index of one run's members by wave and by state, so that no event needs a pass over the fleet.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{
    cluster_order::ClusterOrder,
    hops::HopMembers,
    incidents::WaveIncidents,
    queue::{QueueKey, StartQueue},
    soak::SoakClocks,
};
use crate::domain::{
    run::{Direction, Run},
    schedule::Schedule,
    spec::{
        fleet::RolloutMembers,
        rollout::{Member, RolloutSpec},
    },
    types::{
        names::{ClusterName, RunNumber, UpgradeId},
        version::Version,
        wait::{Reason, Wait},
    },
    upgrade::{Omission, Phase, SoakRole, Upgrade},
};

/// A set of members, each known by its position in [`RunIndex::members`].
pub type MemberSet = BTreeSet<usize>;

/// The members of a rollout's current run.
#[derive(Debug)]
pub struct RunIndex {
    pub spec: Arc<RolloutSpec>,
    pub run: RunNumber,
    pub members: Arc<[Member]>,
    /// The position of each member in `members`.
    pub positions: HashMap<UpgradeId, usize>,
    /// One entry for each wave, and a last entry for the members that are in no wave.
    pub waves: Vec<WaveIndex>,
    /// The queue of each member that is ready to start.
    pub queue_keys: HashMap<usize, QueueKey>,
    /// The members that have not been probed in this run.
    pub unprobed: MemberSet,
    /// The members that this run has begun to change.
    pub started: MemberSet,
    /// See [`Upgrade::awaits_image`].
    pub awaiting_image: MemberSet,
    pub rollback_failed: BTreeSet<UpgradeId>,
    /// See [`super::waves::ReviewContext::may_lack_members`].
    pub may_lack_members: bool,
    /// Set while incidents of upgraded targets hold the run.
    pub incident_block: Option<Wait>,
    pub order: ClusterOrder,
    /// A `follow` has chosen another version or other hops than `spec` has, so nothing starts until the next load.
    pub has_new_choice: bool,
}

/// The members of one wave by their state, and the wave's gates as of the last review.
#[derive(Debug, Default)]
pub struct WaveIndex {
    /// The number of targets. A selector's placeholder is no target, because its cluster may have no match.
    pub size: usize,
    /// See [`crate::domain::run::WaveState::size_at_halt`].
    pub size_at_halt: Option<usize>,
    /// The members whose upgrade has not ended and is not deferred.
    pub unfinished: MemberSet,
    /// The members of `unfinished` that wait for an earlier rollout in their own cluster.
    pub waiting_for_rollout: MemberSet,
    /// The members that are on the final version, whether or not their health counts.
    pub on_version: MemberSet,
    /// The members that have ended on another version, although the run applies to them.
    pub missed: MemberSet,
    /// The upgrades that count against `maxFailures`, including those that the fleet file no longer lists.
    pub failed: BTreeSet<UpgradeId>,
    /// See [`Upgrade::has_open_problem`]. This too includes upgrades that are no longer members of the wave.
    pub open_problems: BTreeSet<UpgradeId>,
    /// The members with a problem that may yet clear: the cluster reports a failure during the attempt, has stopped
    /// answering while the target was unhealthy, or the target waits for another attempt and is unhealthy on the version.
    pub failing_or_unhealthy: MemberSet,
    pub incidents: WaveIncidents,
    /// The members that a person has retried, and that have not been read since. No other member overtakes them.
    pub unread_retries: MemberSet,

    /// Since when each stuck member has been unreachable, or unhealthy before its start.
    pub stuck_since: BTreeMap<usize, Timestamp>,
    /// The members that were unreachable at their last probe.
    pub unreachable: MemberSet,
    /// The members that count against `maxDeferred`, whether or not their clusters have stored the deferral yet.
    pub deferred: MemberSet,
    /// The members of `deferred` that are not upgraded, and whose phase is `Deferred`.
    pub to_catch_up: MemberSet,
    /// The members of `deferred` that are upgraded, and that the soak goes on without.
    pub out_of_soak: MemberSet,

    /// The members that a rollback of the run would still have to bring back.
    pub to_roll_back: MemberSet,
    /// The members that fleetup has upgraded, and that a rollback of the run would leave on the version.
    pub kept_by_rollback: MemberSet,
    /// The members whose rollback waits or is in flight.
    pub rolling_back: MemberSet,

    /// One entry for each hop of `via`.
    pub hops: Vec<HopMembers>,
    /// See [`crate::domain::run::WaveState::hop_index`].
    pub current_hop: usize,
    pub passed_hop_count: usize,
    /// The soak clocks of the members of `on_version` whose health counts.
    pub final_clocks: SoakClocks,
    pub is_soaking: bool,

    /// The members that wait only for admission and the schedule.
    pub queues: BTreeMap<QueueKey, StartQueue>,
    /// The gates that block the start of every upgrade in the wave.
    pub gates: Vec<Wait>,
    /// The gate of each hop of `via`, and then the gate of the final version.
    pub hop_gates: Vec<Option<Wait>>,
    /// The gate of the final version of each of [`RolloutSpec::variants`].
    pub version_gates: Vec<Option<Wait>>,
    /// The gate that blocks the start of every manual rollback in the wave.
    pub rollback_gate: Option<Wait>,
}

/// A member's upgrade, with the facts that several steps of [`RunIndex::record`] need.
struct MemberUpdate<'a> {
    upgrade: &'a Upgrade,
    position: usize,
    /// The upgrade is listed, and was seen in this run with the driver's current identity. A member whose upgrade is
    /// not up to date counts as not probed.
    is_record_current: bool,
    has_ended: bool,
    must_catch_up: bool,
    /// Set if the upgrade is up to date, and its target has reached a hop or the final version.
    soak_role: Option<SoakRole>,
}

pub(super) fn set_membership<T: Ord + Clone>(set: &mut BTreeSet<T>, item: &T, is_member: bool) {
    if is_member {
        set.insert(item.clone());
    } else {
        set.remove(item);
    }
}

impl RunIndex {
    pub fn new(rollout: RolloutMembers, run: RunNumber) -> Self {
        let RolloutMembers { spec, members } = rollout;
        let mut index = Self {
            positions: members.iter().enumerate().map(|(position, member)| (member.id.clone(), position)).collect(),
            waves: std::iter::repeat_with(WaveIndex::default).take(spec.waves.len() + 1).collect(),
            queue_keys: HashMap::new(),
            unprobed: (0..members.len()).collect(),
            started: MemberSet::new(),
            awaiting_image: MemberSet::new(),
            rollback_failed: BTreeSet::new(),
            may_lack_members: false,
            incident_block: None,
            order: ClusterOrder::default(),
            has_new_choice: false,
            spec,
            run,
            members,
        };
        for wave in &mut index.waves {
            wave.hops.resize_with(index.spec.via.len(), HopMembers::default);
        }
        for position in 0..index.members.len() {
            let wave = index.wave_of(position);
            let is_target = !index.members[position].id.target.is_selector_placeholder();
            let wave = &mut index.waves[wave];
            wave.size += usize::from(is_target);
            wave.unfinished.insert(position);
            if let Some(first_hop) = wave.hops.first_mut() {
                first_hop.approaching.insert(position);
            }
        }
        index
    }

    /// The member's entry in [`Self::waves`].
    pub fn wave_of(&self, position: usize) -> usize {
        self.members[position].wave.unwrap_or(self.spec.waves.len())
    }

    pub fn schedule_of(&self, position: usize) -> &Schedule {
        &self.spec.schedules[self.members[position].schedule]
    }

    pub fn max_failures(&self, wave: usize) -> usize {
        let WaveIndex { size, size_at_halt, .. } = self.waves[wave];
        self.spec.waves[wave].max_failures.resolve(size_at_halt.unwrap_or(size))
    }

    pub fn cluster_names<'a>(
        &'a self,
        positions: impl Iterator<Item = &'a usize>,
    ) -> impl Iterator<Item = ClusterName> {
        // A cluster's members are next to each other, and the cluster is named once.
        let mut previous = None;
        let names = positions.map(|position| &self.members[*position].id.cluster);
        names.filter(move |name| previous.replace(*name) != Some(*name)).cloned()
    }

    /// Updates every set for an upgrade's new state. `queue_key` is given for an upgrade that is ready to start.
    /// `soaked` is the time that the target's soak clock starts from, if the target needs a new clock.
    pub fn record(
        &mut self,
        upgrade: &Upgrade,
        run: &Run,
        queue_key: Option<QueueKey>,
        soaked: Duration,
        now: Timestamp,
    ) {
        let position = self.positions.get(&upgrade.id).copied();
        let is_current_run = upgrade.run == self.run;
        self.record_failure(upgrade, position, is_current_run);
        let Some(position) = position else { return };

        // A result that was seen with another driver identity may be about another target, so it has to be seen again.
        let is_outdated = (upgrade.is_on_final_version() || upgrade.omission() == Some(Omission::NoMatch))
            && !self.spec.has_identity(&upgrade.settings_hash);
        let is_record_current = is_current_run && upgrade.listed && !is_outdated;
        let is_in_flight = upgrade.in_flight().is_some();
        let update = MemberUpdate {
            upgrade,
            position,
            is_record_current,
            has_ended: is_record_current && (upgrade.is_overdue() || (!upgrade.is_waiting() && !is_in_flight)),
            must_catch_up: is_record_current && upgrade.phase() == Phase::Deferred,
            soak_role: if is_record_current {
                upgrade.on_version().map(|on_version| on_version.soak_role)
            } else {
                None
            },
        };
        let is_unprobed = !is_in_flight && (!is_record_current || upgrade.phase() == Phase::New);
        set_membership(&mut self.unprobed, &position, is_unprobed);
        let has_started = is_in_flight || upgrade.has_changed_version() || upgrade.has_failure();
        set_membership(&mut self.started, &position, is_current_run && has_started);
        set_membership(&mut self.awaiting_image, &position, is_record_current && upgrade.awaits_image());

        let wave = self.wave_of(position);
        let wave = &mut self.waves[wave];
        wave.record_progress(&update, run);
        wave.record_rollback(&update, run, is_current_run);
        wave.record_health(&update);
        wave.record_hop_and_soak(&update, &self.spec.via, soaked);
        wave.record_deferral(&update, now);
        self.set_queue(position, if is_record_current { queue_key } else { None });
    }

    /// A failure or an open problem counts in the wave that it arose in, even after its cluster has left that wave.
    fn record_failure(&mut self, upgrade: &Upgrade, position: Option<usize>, is_current_run: bool) {
        let id = &upgrade.id;
        let stored_wave = self.spec.waves.iter().position(|wave| wave.name == upgrade.wave);
        let own_wave = stored_wave.or_else(|| self.members[position?].wave).unwrap_or(0);
        for (wave, wave_index) in self.waves.iter_mut().enumerate() {
            let counts_here = is_current_run && wave == own_wave;
            set_membership(&mut wave_index.failed, id, counts_here && upgrade.counts_as_failure());
            set_membership(&mut wave_index.open_problems, id, counts_here && upgrade.has_open_problem());
        }
        set_membership(&mut self.rollback_failed, id, is_current_run && upgrade.phase() == Phase::RollbackFailed);
    }
}

impl WaveIndex {
    /// The clocks of the wave's current soak: at a hop, or at the final version.
    pub fn clocks(&self) -> &SoakClocks {
        self.clocks_at(self.current_hop)
    }

    pub fn clocks_at(&self, hop: usize) -> &SoakClocks {
        self.hops.get(hop).map_or(&self.final_clocks, |members| &members.clocks)
    }

    pub fn clocks_mut(&mut self) -> &mut SoakClocks {
        self.hops.get_mut(self.current_hop).map_or(&mut self.final_clocks, |members| &mut members.clocks)
    }

    /// The gate of an upgrade to this hop, for the members of this variant.
    pub fn hop_gate(&self, hop: usize, variant: usize) -> Option<&Wait> {
        self.hop_gates.get(hop)?.as_ref().or_else(|| self.version_gate(hop, variant))
    }

    pub fn version_gate(&self, hop: usize, variant: usize) -> Option<&Wait> {
        let is_final = hop == self.hops.len();
        self.version_gates.get(variant)?.as_ref().filter(|_| is_final)
    }

    /// Whether some member has yet to be upgraded.
    pub fn has_work(&self) -> bool {
        !self.unfinished.is_empty() || !self.to_catch_up.is_empty()
    }

    fn record_progress(&mut self, update: &MemberUpdate<'_>, run: &Run) {
        let &MemberUpdate { upgrade, position, is_record_current, has_ended, must_catch_up, .. } = update;
        // A later version is no excuse if fleetup put it there in a run that never completed.
        let is_ahead_from_unfinished_run = upgrade.omission() == Some(Omission::OnLaterVersion)
            && upgrade.last_change.as_ref().is_some_and(|last| {
                upgrade.running.as_ref() == Some(&last.to) && run.earlier.unfinished.contains(&last.run)
            });
        let is_out_of_scope = upgrade.is_out_of_scope() && !is_ahead_from_unfinished_run;
        let is_unread_retry =
            upgrade.is_waiting() && upgrade.retry().is_some() && upgrade.waits_for(Reason::InProgress);
        set_membership(&mut self.unread_retries, &position, is_record_current && is_unread_retry);
        set_membership(&mut self.unfinished, &position, !has_ended && !must_catch_up);
        set_membership(&mut self.on_version, &position, is_record_current && upgrade.is_on_final_version());
        set_membership(&mut self.missed, &position, has_ended && !upgrade.is_on_final_version() && !is_out_of_scope);
    }

    fn record_rollback(&mut self, update: &MemberUpdate<'_>, run: &Run, is_current_run: bool) {
        let &MemberUpdate { upgrade, position, is_record_current, .. } = update;
        let rollback_to = if let Direction::RollingBack(rollback) = run.direction() { rollback.to } else { None };
        let needs_rollback = is_record_current && upgrade.needs_rollback(rollback_to.as_ref());
        let is_moving = is_current_run && upgrade.in_flight().is_some();
        let is_kept = is_record_current && upgrade.has_changed_version() && !needs_rollback;
        set_membership(&mut self.to_roll_back, &position, needs_rollback || is_moving);
        set_membership(&mut self.kept_by_rollback, &position, is_kept);
        set_membership(&mut self.rolling_back, &position, is_record_current && upgrade.rollback().is_some());
    }

    fn record_health(&mut self, update: &MemberUpdate<'_>) {
        let &MemberUpdate { upgrade, position, is_record_current, soak_role, .. } = update;
        let has_problem = upgrade.waits_for(Reason::ClusterFailing) || upgrade.is_unreachable_after_problem();
        let is_failing = upgrade.in_flight().is_some() && !upgrade.has_failure() && has_problem;
        let is_unhealthy = is_record_current && upgrade.is_unhealthy_on_version();
        set_membership(&mut self.failing_or_unhealthy, &position, is_failing || is_unhealthy);

        let is_watched = match soak_role {
            Some(SoakRole::Counted) => true,
            Some(SoakRole::Deferred) => upgrade.incident().is_some() || !upgrade.is_upgraded_and_unreachable(),
            Some(SoakRole::Excused) | None => false,
        };
        let is_recent = upgrade.on_version().is_some_and(|on_version| !on_version.health.has_passed_probation());
        set_membership(&mut self.incidents.watched, &position, is_watched);
        set_membership(&mut self.incidents.recent, &position, is_watched && is_recent);
        set_membership(&mut self.incidents.open, &position, is_watched && upgrade.incident().is_some());
    }

    /// A member has a soak clock only at the version that it is on, and only while its health counts.
    fn record_hop_and_soak(&mut self, update: &MemberUpdate<'_>, via: &[Version], soaked: Duration) {
        let &MemberUpdate { upgrade, position, is_record_current, has_ended, must_catch_up, soak_role } = update;
        let id = &upgrade.id;
        let incident = upgrade.incident().map(|incident| incident.since);
        let counts_in_soak = soak_role == Some(SoakRole::Counted);
        let own_hop = if is_record_current { upgrade.path.hop_index(via) } else { 0 };
        let is_at_hop =
            is_record_current && upgrade.is_waiting_at_hop() && via.get(own_hop) == Some(upgrade.hop_version());
        let next_hop = if is_at_hop { own_hop + 1 } else { own_hop };
        let waits_to_start = is_record_current && !is_at_hop && upgrade.is_waiting() && upgrade.from.is_some();
        for (hop, members) in self.hops.iter_mut().enumerate() {
            set_membership(&mut members.approaching, &position, !has_ended && !must_catch_up && hop == next_hop);
            set_membership(&mut members.waiting, &position, waits_to_start && hop == own_hop);
            if is_at_hop && hop == own_hop && counts_in_soak {
                members.clocks.track(id, soaked, incident);
            } else {
                members.clocks.remove(id);
            }
        }
        if upgrade.is_on_final_version() && counts_in_soak {
            self.final_clocks.track(id, soaked, incident);
        } else {
            self.final_clocks.remove(id);
        }
    }

    fn record_deferral(&mut self, update: &MemberUpdate<'_>, now: Timestamp) {
        let &MemberUpdate { upgrade, position, is_record_current, must_catch_up, soak_role, .. } = update;
        let is_out_of_soak = soak_role == Some(SoakRole::Deferred);
        set_membership(&mut self.to_catch_up, &position, must_catch_up);
        set_membership(&mut self.out_of_soak, &position, is_out_of_soak);
        set_membership(&mut self.unreachable, &position, upgrade.waits_for(Reason::Unreachable));

        let is_stuck = is_record_current && upgrade.is_stuck() && !must_catch_up && !upgrade.is_unhealthy_on_version();
        let is_unreachable_in_soak = soak_role == Some(SoakRole::Counted) && upgrade.is_upgraded_and_unreachable();
        // The version itself may have taken the cluster down, so deferral must not hide a problem that was seen.
        if (is_stuck || is_unreachable_in_soak) && !upgrade.is_unreachable_after_problem() {
            self.stuck_since.entry(position).or_insert(now.checked_sub(upgrade.stuck_for).unwrap_or(now));
        } else {
            self.stuck_since.remove(&position);
            set_membership(&mut self.deferred, &position, must_catch_up || is_out_of_soak);
        }
    }
}
