//! One Installation: its state, its config and its name.

use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use kube::ResourceExt;
use serde_json::Value;

use crate::{
    domain::types::version::Version,
    k8s::resources::custom::{custom_resource, parts},
};

const NAME_FORMAT: &str = "%Y%m%d%H%M%S";

custom_resource!(
    /// The spec is untyped, so that a copy loses no field of a later release.
    Installation("embeddedcluster.replicated.com", "v1beta1", "installations") { spec: Value, status: Status }
);

parts! {
    Status { state: String, reason: String }
}

impl Installation {
    pub fn version(&self) -> Version {
        self.spec["config"]["version"].as_str().unwrap_or_default().into()
    }

    pub fn is(&self, state: &str) -> bool {
        self.status.state == state
    }

    pub fn has_failed(&self) -> bool {
        self.is("Failed") || self.is("HelmChartUpdateFailure")
    }

    pub fn summary(&self) -> String {
        let state = if self.is("") { "Unknown" } else { &self.status.state };
        format!("Installation {} is {state}", self.name_any())
    }

    pub fn explanation(&self) -> String {
        if self.status.reason.is_empty() {
            self.summary()
        } else {
            format!("{}: {}", self.summary(), self.status.reason)
        }
    }

    /// The states come round more than once, so this is only a rough measure.
    pub fn stage(&self) -> u32 {
        let stages =
            ["CopyingArtifacts", "Enqueued", "Installing", "KubernetesInstalled", "AddonsInstalling", "Installed"];
        (1..).zip(stages).find(|(_, state)| self.is(state)).map_or(0, |(stage, _)| stage)
    }
}

pub const STAGES: u32 = 6;

/// The Kubernetes minor that a release's `+k8s-1.29` selects.
pub fn kubernetes(release: &Version) -> Option<Version> {
    release.as_str().split_once("+k8s-").map(|(_, minor)| minor.into())
}

/// The greatest name is the current one, and the others may be in a local time that is ahead of ours.
pub fn name_after(greatest: &str, now: Timestamp) -> String {
    let next =
        DateTime::strptime(NAME_FORMAT, greatest).and_then(|time| time.checked_add(SignedDuration::from_secs(1)));
    let by_clock = now.to_zoned(TimeZone::UTC).strftime(NAME_FORMAT).to_string();
    by_clock.max(next.map_or(format!("{greatest}0"), |time| time.strftime(NAME_FORMAT).to_string()))
}

/// Go writes an empty field as an absent one, so they must compare as equal.
pub fn without_empties(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept: serde_json::Map<_, _> = fields
                .iter()
                .map(|(key, field)| (key.clone(), without_empties(field)))
                .filter(|(_, field)| !field.is_null())
                .collect();
            if kept.is_empty() { Value::Null } else { kept.into() }
        }
        Value::Array(items) if !items.is_empty() => items.iter().map(without_empties).collect(),
        Value::Array(_) => Value::Null,
        other if *other == "" || *other == false || *other == 0 => Value::Null,
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_sorts_after_every_other_whatever_the_clocks_say() {
        let now = "2027-01-01T10:00:00Z".parse().unwrap();
        let names = ["20260101000000", "20270101235959", "initial"].map(|greatest| name_after(greatest, now));
        assert_eq!(names, ["20270101100000", "20270102000000", "initial0"]);
    }
}
