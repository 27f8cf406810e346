//! The stored plan of an attempt on a Helm release.

use serde::{Deserialize, Serialize};

/// What an attempt does to a release, and what it goes back to. It is stored before Helm runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HelmPlan {
    pub operation: HelmOperation,
    /// The release's latest revision before the attempt.
    pub base: u32,
    /// The revision that an automatic rollback goes to.
    pub previous: Option<u32>,
}

/// How an attempt brings a release to its version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum HelmOperation {
    /// `helm upgrade`, after a rollback of fleetup's own pending revision if there is one.
    Upgrade,
    /// `helm rollback` to this revision, which undoes fleetup's own upgrade together with the values that it added.
    Rollback(u32),
    /// The release has the version already, and only its workloads are judged.
    Verify,
}

impl HelmPlan {
    /// The revision that a `helm rollback` of this attempt would name.
    pub fn rollback_target(&self) -> Option<u32> {
        match self.operation {
            HelmOperation::Rollback(target) => Some(target),
            HelmOperation::Upgrade | HelmOperation::Verify => self.previous,
        }
    }
}
