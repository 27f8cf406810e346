//! All that the fleet file says about who moves when, with no word of how.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    edit::FleetSpecSummary,
    rollout::{Member, RolloutSpec},
};
use crate::domain::{
    run::Run,
    schedule::{Operation, Schedule, ScheduleStatus, check_schedule},
    types::{
        int_or_percent::IntOrPercent,
        names::{ClusterName, Labels, RolloutName, RunNumber, UpgradeId, WaveName},
        selector::Selector,
        version::Stream,
    },
};

#[derive(Debug, Default, PartialEq)]
pub struct FleetSpec {
    /// In the order in which they get slots.
    pub rollouts: Vec<RolloutMembers>,
    pub limits: Vec<Limit>,
    /// Filled only when there are limits.
    pub labels: BTreeMap<ClusterName, Labels>,
    /// What the next edit is compared with.
    pub summary: Option<Arc<FleetSpecSummary>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RolloutMembers {
    pub spec: Arc<RolloutSpec>,
    pub members: Arc<[Member]>,
}

/// What a window, a freeze or a limit applies to. An empty list means all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardScope {
    pub selector: Selector,
    pub rollouts: Vec<RolloutName>,
    pub streams: Vec<Stream>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub name: String,
    pub scope: GuardScope,
    /// The upgrades that count against it, and that it does not hold.
    pub exempt: BTreeSet<(RolloutName, ClusterName)>,
    /// Each value of this label has the limit to itself. Clusters without the label share one.
    pub per: Option<String>,
    pub max_concurrent: IntOrPercent,
}

/// An upgrade that the fleet file asks for.
#[derive(Clone, Debug)]
pub struct UpgradeSpec {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub wave: WaveName,
    pub rollout: Arc<RolloutSpec>,
    schedule: Arc<Schedule>,
}

impl GuardScope {
    pub fn selects(&self, rollout: &RolloutName, labels: &Labels) -> bool {
        (self.rollouts.is_empty() || self.rollouts.contains(rollout)) && self.selector.matches(labels)
    }

    pub fn covers(&self, stream: Stream) -> bool {
        self.streams.is_empty() || self.streams.contains(&stream)
    }

    /// For what forbids: an unknown stream could be any.
    pub fn may_cover(&self, stream: Stream) -> bool {
        stream == Stream::Unknown || self.covers(stream)
    }
}

impl FleetSpec {
    pub fn upgrade_specs<'a>(&'a self, runs: &'a BTreeMap<RolloutName, Run>) -> impl Iterator<Item = UpgradeSpec> + 'a {
        let rosters = self.rollouts.iter().filter_map(|roster| Some((roster, runs.get(&roster.spec.name)?.number)));
        rosters.flat_map(|(RolloutMembers { spec: rules, members }, run)| {
            members.iter().map(move |member| UpgradeSpec {
                id: member.id.clone(),
                run,
                wave: member.wave.map_or("".into(), |wave| rules.waves[wave].name.clone()),
                rollout: rules.for_member(member).clone(),
                schedule: rules.schedules[member.schedule].clone(),
            })
        })
    }
}

impl UpgradeSpec {
    pub(super) fn with_id(&self, id: UpgradeId) -> Self {
        Self { id, ..self.clone() }
    }

    pub fn timing(
        &self,
        errand: Operation,
        stream: Stream,
        opened_at: Option<Timestamp>,
        now: Timestamp,
    ) -> ScheduleStatus {
        check_schedule(&self.rollout, &self.schedule, errand, stream, opened_at, now)
    }
}
