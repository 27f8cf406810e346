//! The fleet spec: which targets are upgraded and when. How a driver upgrades a target is not part of the spec.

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
    follow::{Choices, FollowSpec},
    run::Run,
    schedule::{Operation, Schedule, ScheduleStatus, check_schedule},
    types::{
        int_or_percent::IntOrPercent,
        names::{ClusterName, Labels, RolloutName, RunNumber, UpgradeId, WaveName},
        selector::Selector,
        version::Stream,
    },
};

/// The rollouts and limits of the fleet file, resolved against the fleet's clusters.
#[derive(Debug, Default, PartialEq)]
pub struct FleetSpec {
    /// In the order in which the rollouts get slots.
    pub rollouts: Vec<RolloutMembers>,
    pub limits: Vec<Limit>,
    /// The labels of each cluster. Empty if there are no limits, because only limits use them.
    pub labels: BTreeMap<ClusterName, Arc<Labels>>,
    /// The summary that the next edit is compared with.
    pub summary: Option<Arc<FleetSpecSummary>>,
    /// The commit of the fleet's files, if they are in a checkout and unchanged.
    pub commit: Option<String>,
}

/// A rollout and the targets that it selects.
#[derive(Clone, Debug, PartialEq)]
pub struct RolloutMembers {
    pub spec: Arc<RolloutSpec>,
    pub members: Arc<[Member]>,
}

/// The clusters, rollouts and streams that a window, a freeze or a limit applies to. An empty list means all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GuardScope {
    pub selector: Selector,
    pub rollouts: Vec<RolloutName>,
    pub streams: Vec<Stream>,
}

/// A cap on concurrent upgrades across rollouts.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub name: String,
    pub scope: GuardScope,
    /// The upgrades that count against the limit, but never wait for it.
    pub exempt: BTreeSet<(RolloutName, ClusterName)>,
    /// The limit applies separately to each value of this label. Clusters without the label form one group.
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
    pub schedule: Arc<Schedule>,
}

impl GuardScope {
    pub fn selects(&self, rollout: &RolloutName, labels: &Labels) -> bool {
        (self.rollouts.is_empty() || self.rollouts.contains(rollout)) && self.selector.matches(labels)
    }

    pub fn covers(&self, stream: Stream) -> bool {
        self.streams.is_empty() || self.streams.contains(&stream)
    }

    /// Like [`Self::covers`], for guards that forbid upgrades. An unknown stream could be any stream, so it is covered.
    pub fn may_cover(&self, stream: Stream) -> bool {
        stream == Stream::Unknown || self.covers(stream)
    }
}

impl FleetSpec {
    /// Each `follow` in the fleet file, with its rollout.
    pub fn follows(&self) -> impl Iterator<Item = (&RolloutSpec, &FollowSpec)> {
        self.rollouts.iter().flat_map(|rollout| rollout.spec.follows.iter().map(|follow| (&*rollout.spec, follow)))
    }

    /// The choices that this spec was built with.
    pub fn choices(&self) -> Choices {
        let choice = |(rollout, follow): (&RolloutSpec, &FollowSpec)| {
            Some(((rollout.name.clone(), follow.selector.clone()), follow.in_force.clone()?))
        };
        self.follows().filter_map(choice).collect()
    }

    /// The spec of each member of each rollout that has a run.
    pub fn upgrade_specs<'a>(&'a self, runs: &'a BTreeMap<RolloutName, Run>) -> impl Iterator<Item = UpgradeSpec> + 'a {
        let with_runs =
            self.rollouts.iter().filter_map(|rollout| Some((rollout, runs.get(&rollout.spec.name)?.number)));
        with_runs.flat_map(|(RolloutMembers { spec, members }, run)| {
            members.iter().map(move |member| UpgradeSpec {
                id: member.id.clone(),
                run,
                wave: member.wave.map_or("".into(), |wave| spec.waves[wave].name.clone()),
                rollout: spec.for_member(member).clone(),
                schedule: spec.schedules[member.schedule].clone(),
            })
        })
    }
}

impl UpgradeSpec {
    pub(super) fn with_id(&self, id: UpgradeId) -> Self {
        Self { id, ..self.clone() }
    }

    /// Whether the schedule allows this upgrade to start at `now`.
    pub fn timing(
        &self,
        operation: Operation,
        stream: Stream,
        opened_at: Option<Timestamp>,
        now: Timestamp,
    ) -> ScheduleStatus {
        check_schedule(&self.rollout, &self.schedule, operation, stream, opened_at, now)
    }
}
