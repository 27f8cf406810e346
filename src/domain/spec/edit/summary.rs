//! A resolved fleet, reduced to what two fleets are compared by. The store keeps that of the fleet in force.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    spec::fleet::GuardScope,
    types::{
        int_or_percent::IntOrPercent,
        names::{ClusterName, Labels, RolloutName, WaveName},
        selector::Selector,
        version::Version,
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FleetSpecSummary {
    /// Of the files' text. Discovery changes a fleet, and not this.
    pub digest: String,
    pub clusters: BTreeMap<ClusterName, ClusterSpecSummary>,
    /// Each entry's kind, with the keys that narrow it.
    pub discovery: Vec<(String, Value)>,
    pub windows: Vec<WindowSpecSummary>,
    pub freezes: Vec<FreezeSpecSummary>,
    pub limits: Vec<LimitSpecSummary>,
    pub rollouts: BTreeMap<RolloutName, RolloutSpecSummary>,
    /// A hash of each receiver's settings.
    pub receivers: BTreeMap<String, String>,
    /// The items of `removed`, and the kind of each list that is written as `[]`. A rollout's own start with `NAME:`.
    pub removed: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterSpecSummary {
    /// Equal for two entries with the same kubeconfig and context.
    pub address: String,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    /// The keys that say when it is open, as text.
    pub keys: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FreezeSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    pub start: Timestamp,
    pub end: Timestamp,
    pub has_timezone: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    pub per: Option<String>,
    pub max_concurrent: IntOrPercent,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutSpecSummary {
    pub selector: Selector,
    pub from: Option<Version>,
    pub after: Vec<RolloutName>,
    pub upgrade_at: Option<Timestamp>,
    pub exempt: Option<String>,
    pub waivers: Vec<Value>,
    pub settings: BTreeMap<String, SettingSummary>,
    /// Empty if the file lists none.
    pub waves: Vec<WaveSpecSummary>,
    pub own: MethodSpecSummary,
    pub overrides: Vec<(Selector, MethodSpecSummary)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaveSpecSummary {
    pub name: WaveName,
    pub selector: Selector,
    pub settings: BTreeMap<String, SettingSummary>,
}

/// How some of a rollout's clusters are moved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MethodSpecSummary {
    pub version: Version,
    pub via: Vec<Version>,
    /// With its templates.
    pub target: String,
    pub driver: Value,
    pub checks: Vec<CheckSpecSummary>,
    /// Its checks are written as `[]`.
    pub says_no_checks: bool,
    /// For an override: which of `version` and `driver` it has itself.
    pub own_keys: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckSpecSummary {
    pub name: String,
    /// Those that say what it requires, and when.
    pub settings: Value,
}

/// A key with a single value, written or by default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingSummary {
    /// As it would be written. Empty if only leaving the key out gives this value.
    pub text: String,
    /// Of two values of one key, the higher holds a rollout back more.
    pub strictness: i64,
    pub is_written: bool,
}

impl RolloutSpecSummary {
    /// The index of a cluster's wave.
    pub fn wave_of(&self, labels: &Labels) -> Option<usize> {
        self.waves.iter().position(|wave| wave.selector.matches(labels))
    }

    /// The index of a cluster's override.
    pub(super) fn override_of(&self, labels: &Labels) -> Option<usize> {
        self.overrides.iter().position(|(selector, _)| selector.matches(labels))
    }

    pub(super) fn method(&self, of_override: Option<usize>) -> &MethodSpecSummary {
        of_override.map_or(&self.own, |index| &self.overrides[index].1)
    }
}

impl LimitSpecSummary {
    pub(super) fn text(&self) -> String {
        let per = self.per.as_ref().map(|key| format!(" per {key}")).unwrap_or_default();
        format!("{} at a time{per}", self.max_concurrent)
    }
}

/// Whether `new` is `old` with some keys or items left out, and nothing else changed.
pub(super) fn has_lost_part(old: &Value, new: &Value) -> bool {
    old != new && is_part_of(new, old)
}

fn is_part_of(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Null, _) => true,
        (Value::Object(part), Value::Object(whole)) => part.iter().all(|(key, value)| {
            let other = whole.get(key).unwrap_or(&Value::Null);
            match (key.as_str(), value.as_str(), other.as_str()) {
                ("selector", Some(part), Some(whole)) => {
                    part.split(',').all(|it| whole.split(',').any(|own| own == it))
                }
                _ => is_part_of(value, other),
            }
        }),
        (Value::Array(part), Value::Array(whole)) => {
            let mut rest = whole.iter();
            part.iter().all(|item| rest.any(|other| is_part_of(item, other)))
        }
        _ => part == whole,
    }
}
