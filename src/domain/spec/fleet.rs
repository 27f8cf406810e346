//! All that the fleet file says about who moves when, with no word of how.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    edit::FleetSummary,
    rollout::{Member, Rules},
};
use crate::domain::{
    run::Run,
    schedule::{Errand, Hours, Timing, timing},
    types::{
        int_or_percent::Quota,
        names::{ClusterName, Labels, RolloutName, RunNumber, UpgradeId, WaveName},
        selector::Selector,
        version::Stream,
    },
};

#[derive(Debug, Default, PartialEq)]
pub struct Agenda {
    /// In the order in which they get slots.
    pub rosters: Vec<Roster>,
    pub limits: Vec<Limit>,
    /// Filled only when there are limits.
    pub labels: BTreeMap<ClusterName, Labels>,
    /// What the next edit is compared with.
    pub summary: Option<Arc<FleetSummary>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Roster {
    pub rules: Arc<Rules>,
    pub members: Arc<[Member]>,
}

/// What a window, a freeze or a limit applies to. An empty list means all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    pub selector: Selector,
    pub rollouts: Vec<RolloutName>,
    pub streams: Vec<Stream>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Limit {
    pub name: String,
    pub scope: Scope,
    /// The upgrades that count against it, and that it does not hold.
    pub exempt: BTreeSet<(RolloutName, ClusterName)>,
    /// Each value of this label has the limit to itself. Clusters without the label share one.
    pub per: Option<String>,
    pub max_concurrent: Quota,
}

/// An upgrade that the fleet file asks for.
#[derive(Clone, Debug)]
pub struct Entry {
    pub id: UpgradeId,
    pub run: RunNumber,
    pub wave: WaveName,
    pub rules: Arc<Rules>,
    hours: Arc<Hours>,
}

impl Scope {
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

impl Agenda {
    pub fn entries<'a>(&'a self, runs: &'a BTreeMap<RolloutName, Run>) -> impl Iterator<Item = Entry> + 'a {
        let rosters = self.rosters.iter().filter_map(|roster| Some((roster, runs.get(&roster.rules.name)?.number)));
        rosters.flat_map(|(Roster { rules, members }, run)| {
            members.iter().map(move |member| Entry {
                id: member.id.clone(),
                run,
                wave: member.wave.map_or("".into(), |wave| rules.waves[wave].name.clone()),
                rules: rules.of(member).clone(),
                hours: rules.hours[member.hours].clone(),
            })
        })
    }
}

impl Entry {
    pub(super) fn with_id(&self, id: UpgradeId) -> Self {
        Self { id, ..self.clone() }
    }

    pub fn timing(&self, errand: Errand, stream: Stream, opened_at: Option<Timestamp>, now: Timestamp) -> Timing {
        timing(&self.rules, &self.hours, errand, stream, opened_at, now)
    }
}
