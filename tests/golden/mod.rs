//! The data that a release wrote still works, and none of the release's public names is gone. See README.md.

mod clusters;
mod fleet_files;
mod in_flight;
mod names;
mod pin;
mod stores;

use std::{
    fs,
    path::{Path, PathBuf},
};

use fleetup::sim::remote::items;
use serde_json::Value;

use crate::support::{
    programs::ROOT,
    test_env::{Daemon, phase_and_reason},
    wait_until,
};

/// The pinned release. Its data is in the folder of this name, beside this file.
const RELEASE: Release = Release("96d788c");

/// Stands for the webhook's address in the pinned fleet file.
const WEBHOOK: &str = "http://webhook.invalid/";

#[derive(Clone, Copy)]
struct Release(&'static str);

impl Release {
    fn path(self, name: &str) -> PathBuf {
        Path::new(ROOT).join("tests/golden").join(self.0).join(name)
    }

    fn read(self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name} of {}: {error}", self.0))
    }

    fn json(self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }
}

/// The upgrade of a cluster, in whichever rollout has it.
fn upgrade_of(status: &Value, cluster: &str) -> Value {
    let mut upgrades = items(&status["rollouts"]).flat_map(|rollout| items(&rollout["upgrades"]));
    upgrades.find(|upgrade| upgrade["cluster"] == cluster).cloned().unwrap_or_default()
}

/// Waits until the cluster's phase and reason start with `expected`.
async fn wait_for_upgrade(daemon: &Daemon<'_>, cluster: &str, expected: &str) {
    let observe = async || (cluster, expected, upgrade_of(&daemon.status().await, cluster));
    wait_until(observe, |(.., upgrade)| phase_and_reason(upgrade).starts_with(expected)).await;
}

/// Asserts that every pinned field has its pinned value. Fields may be added.
#[track_caller]
fn assert_keeps_pinned_values(found: &Value, pinned: &Value, path: &str) {
    match (found, pinned) {
        (Value::Object(found), Value::Object(pinned)) => {
            for (key, value) in pinned {
                assert!(found.contains_key(key), "{path}.{key} is gone");
                assert_keeps_pinned_values(&found[key], value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(found), Value::Array(pinned)) => {
            assert_eq!(found.len(), pinned.len(), "the length of {path}");
            for (index, (found, pinned)) in found.iter().zip(pinned).enumerate() {
                let name = pinned["name"].as_str().or(pinned["cluster"].as_str()).unwrap_or_default();
                assert_keeps_pinned_values(found, pinned, &format!("{path}[{index} {name}]"));
            }
        }
        _ => assert_eq!(found, pinned, "{path}"),
    }
}
