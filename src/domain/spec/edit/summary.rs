//! A resolved fleet, reduced to the values by which two fleets are compared. The store keeps the summary of the fleet
//! in force.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::domain::{
    hooks::HookMoment,
    spec::{
        after::{AfterScope, EarlierRollout},
        fleet::GuardScope,
    },
    types::{
        int_or_percent::IntOrPercent,
        names::{ClusterName, Labels, RolloutName, WaveName},
        selector::Selector,
        version::{Version, VersionRange},
    },
};

/// The values of a fleet that an edit is compared with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FleetSpecSummary {
    /// The digest of the fleet files' text. Discovery can change the fleet without changing this digest.
    pub digest: String,
    pub clusters: BTreeMap<ClusterName, ClusterSpecSummary>,
    /// The kind of each discovery entry, with the keys that narrow its search.
    pub discovery: Vec<(String, Value)>,
    pub windows: Vec<WindowSpecSummary>,
    pub freezes: Vec<FreezeSpecSummary>,
    pub limits: Vec<LimitSpecSummary>,
    pub rollouts: BTreeMap<RolloutName, RolloutSpecSummary>,
    /// A hash of each receiver's settings.
    pub receivers: BTreeMap<String, String>,
    /// The items of `removed`, and the kind of each list that is written as `[]`. The items of a single rollout start
    /// with `NAME:`.
    pub removed: BTreeSet<String>,
}

/// The compared values of a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ClusterSpecSummary {
    /// Equal for two entries with the same kubeconfig and context.
    pub address: String,
    pub labels: Arc<Labels>,
}

/// The compared values of a window.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WindowSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    /// The keys that say when the window is open, as text.
    pub keys: BTreeMap<String, String>,
}

/// The compared values of a freeze.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FreezeSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    pub start: Timestamp,
    pub end: Timestamp,
    pub has_timezone: bool,
}

/// The compared values of a limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LimitSpecSummary {
    pub name: String,
    pub scope: GuardScope,
    pub per: Option<String>,
    pub max_concurrent: IntOrPercent,
}

/// The compared values of a rollout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutSpecSummary {
    pub selector: Selector,
    pub from: Option<Version>,
    pub after: Vec<RolloutName>,
    /// The items of `after` whose scope is `cluster`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after_in_cluster: Vec<RolloutName>,
    pub upgrade_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blocked: Vec<VersionRange>,
    pub exempt: Option<String>,
    pub waivers: Vec<Value>,
    pub settings: BTreeMap<String, SettingSummary>,
    /// Empty if the fleet file lists no waves.
    pub waves: Vec<WaveSpecSummary>,
    pub own: MethodSpecSummary,
    pub overrides: Vec<(Selector, MethodSpecSummary)>,
}

/// The compared values of a wave.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaveSpecSummary {
    pub name: WaveName,
    pub selector: Selector,
    pub settings: BTreeMap<String, SettingSummary>,
}

/// How some of a rollout's clusters are upgraded: by the rollout's own version, driver and checks, or by an override's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MethodSpecSummary {
    /// With `follow` this is [`Version::unchosen`], and `via` is as written, because a choice is not an edit.
    pub version: Version,
    pub via: Vec<Version>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follow: Option<FollowSpecSummary>,
    /// The target's name, with its templates unrendered.
    pub target: String,
    pub driver: Value,
    pub checks: Vec<CheckSpecSummary>,
    /// Whether `checks` is written as `[]`.
    pub says_no_checks: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hooks: Vec<HookSpecSummary>,
    /// The lists of hooks that are written as `[]`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub says_no_hooks: BTreeSet<HookMoment>,
    /// For an override: which of the keys `version` and `driver` the override sets itself.
    pub own_keys: BTreeSet<String>,
}

/// The compared values of a `follow`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FollowSpecSummary {
    pub source: String,
    pub range: VersionRange,
    /// The file's text ends in the range, with no line break, as it does if it was cut short there.
    pub ends_file: bool,
    /// `prefix` and `suffix`.
    pub affixes: Value,
    /// `minAge`, `prereleases` and `every`.
    pub settings: BTreeMap<String, SettingSummary>,
}

impl MethodSpecSummary {
    /// Where the version comes from, as in "version 1.2.3".
    pub fn version_text(&self) -> String {
        match &self.follow {
            Some(follow) => format!("the versions {} from {}", follow.range, follow.source),
            None => format!("version {}", self.version),
        }
    }
}

/// The compared values of a check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckSpecSummary {
    pub name: String,
    /// The settings that say what the check requires, and when the check runs.
    pub settings: Value,
}

/// The compared values of a hook.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookSpecSummary {
    pub name: String,
    pub moment: HookMoment,
    /// What the hook runs, as it is written.
    pub settings: Value,
}

/// The value of a scalar key, whether written in the fleet file or a default.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SettingSummary {
    /// The value as it would be written. Empty if the only way to get this value is to leave the key out.
    pub text: String,
    /// Of two values of the same key, the value with the higher strictness restricts a rollout more.
    pub strictness: i64,
    pub is_written: bool,
}

impl RolloutSpecSummary {
    /// The items of `after`, with their scopes.
    pub(super) fn earlier_rollouts(&self) -> Vec<EarlierRollout> {
        let with_scope = |name: &RolloutName| {
            let scope = if self.after_in_cluster.contains(name) { AfterScope::Cluster } else { AfterScope::Fleet };
            EarlierRollout { name: name.clone(), scope }
        };
        self.after.iter().map(with_scope).collect()
    }

    /// The index of a cluster's wave.
    pub fn wave_of(&self, labels: &Labels) -> Option<usize> {
        self.waves.iter().position(|wave| wave.selector.matches(labels))
    }

    /// The index of a cluster's override.
    pub(super) fn override_of(&self, labels: &Labels) -> Option<usize> {
        self.overrides.iter().position(|(selector, _)| selector.matches(labels))
    }

    pub(super) fn method(&self, override_index: Option<usize>) -> &MethodSpecSummary {
        override_index.map_or(&self.own, |index| &self.overrides[index].1)
    }
}

impl LimitSpecSummary {
    pub(super) fn text(&self) -> String {
        let per = self.per.as_ref().map(|key| format!(" per {key}")).unwrap_or_default();
        format!("{} at a time{per}", self.max_concurrent)
    }
}

/// Whether `new` equals `old` except that some keys or items are missing.
pub(super) fn is_truncated(old: &Value, new: &Value) -> bool {
    old != new && is_part_of(new, old)
}

fn is_part_of(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Null, _) => true,
        (Value::Object(part), Value::Object(whole)) => part.iter().all(|(key, value)| {
            let other = whole.get(key).unwrap_or(&Value::Null);
            match (key.as_str(), value.as_str(), other.as_str()) {
                ("selector", Some(part), Some(whole)) => {
                    part.split(',').all(|requirement| whole.split(',').any(|other| other == requirement))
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
