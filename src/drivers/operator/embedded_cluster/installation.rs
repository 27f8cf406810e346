//! Embedded Cluster's Installation resource: its states, its config and its name.

use jiff::{SignedDuration, Timestamp, civil::DateTime, tz::TimeZone};
use kube::ResourceExt;
use serde_json::Value;

use crate::{
    domain::types::version::Version,
    k8s::resources::custom::{custom_resource, nested_objects},
};

const NAME_FORMAT: &str = "%Y%m%d%H%M%S";
/// The states of a successful Installation, in order.
const STAGES: [&str; 6] =
    ["CopyingArtifacts", "Enqueued", "Installing", "KubernetesInstalled", "AddonsInstalling", "Installed"];

custom_resource!(
    /// One release installed on the cluster. The spec is untyped, so that a copy keeps the fields of later releases.
    Installation("embeddedcluster.replicated.com", "v1beta1", "installations") { spec: Value, status: InstallationStatus }
);

nested_objects! {
    /// The `status` of an Installation.
    InstallationStatus { state: String, reason: String }
}

impl Installation {
    pub const STAGE_COUNT: u32 = STAGES.len() as u32;

    pub fn version(&self) -> Version {
        self.spec["config"]["version"].as_str().unwrap_or_default().into()
    }

    /// Whether the operator has seen the Installation.
    pub fn is_picked_up(&self) -> bool {
        !self.status.state.is_empty()
    }

    pub fn is_installed(&self) -> bool {
        self.status.state == "Installed"
    }

    pub fn is_obsolete(&self) -> bool {
        self.status.state == "Obsolete"
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.status.state.as_str(), "Failed" | "HelmChartUpdateFailure")
    }

    pub fn summary(&self) -> String {
        let state = if self.is_picked_up() { &self.status.state } else { "Unknown" };
        format!("Installation {} is {state}", self.name_any())
    }

    pub fn summary_with_reason(&self) -> String {
        if self.status.reason.is_empty() {
            self.summary()
        } else {
            format!("{}: {}", self.summary(), self.status.reason)
        }
    }

    /// The state's number, from 1 to `STAGE_COUNT`, or 0.
    /// States can repeat, so this is only a rough measure of progress.
    pub fn stage(&self) -> u32 {
        (1..).zip(STAGES).find(|(_, state)| self.status.state == *state).map_or(0, |(stage, _)| stage)
    }
}

/// The Kubernetes minor version that a release's suffix, such as `+k8s-1.29`, selects.
pub fn kubernetes_version(release: &Version) -> Option<Version> {
    release.as_str().split_once("+k8s-").map(|(_, minor)| minor.into())
}

/// A name for a new Installation that sorts after `greatest`. The operator takes the greatest name as the current
/// Installation. Names are timestamps, and the existing names may be in a local time that is ahead of UTC.
pub fn name_after(greatest: &str, now: Timestamp) -> String {
    let next_second =
        DateTime::strptime(NAME_FORMAT, greatest).and_then(|time| time.checked_add(SignedDuration::from_secs(1)));
    let by_clock = now.to_zoned(TimeZone::UTC).strftime(NAME_FORMAT).to_string();
    by_clock.max(next_second.map_or(format!("{greatest}0"), |time| time.strftime(NAME_FORMAT).to_string()))
}

/// Removes empty and zero values. Go omits such fields, so a config must compare as equal with and without them.
pub fn without_empty_values(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let kept: serde_json::Map<_, _> = fields
                .iter()
                .map(|(key, field)| (key.clone(), without_empty_values(field)))
                .filter(|(_, field)| !field.is_null())
                .collect();
            if kept.is_empty() { Value::Null } else { kept.into() }
        }
        Value::Array(items) if !items.is_empty() => items.iter().map(without_empty_values).collect(),
        Value::Array(_) => Value::Null,
        other if *other == "" || *other == false || *other == 0 => Value::Null,
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_name_sorts_after_the_greatest_name_even_if_that_is_in_the_future() {
        let now = "2027-01-01T10:00:00Z".parse().unwrap();
        let names = ["20260101000000", "20270101235959", "initial"].map(|greatest| name_after(greatest, now));
        assert_eq!(names, ["20270101100000", "20270102000000", "initial0"]);
    }
}
