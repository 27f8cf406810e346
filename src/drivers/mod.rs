//! Drivers. Each knows one API: it reads, and says what should happen next.
//!
//! Deadlines, storing, retries, the Lease, `stableFor`, Events and metrics are the Upgrader's.

mod budgets;
mod image;
mod marks;
mod stateful_set;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ObjectReference;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    config::text::Mistake,
    domain::{
        attempt::Progress,
        names::{AttemptId, RolloutName, RunNumber, StoreId, TargetName, is_object_name, short_hash},
        referee::Standing,
        survey::Survey,
        upgrade::Move,
        version::Version,
        wait::Wait,
    },
    k8s::{access::Permission, error::ApiError, lease::TargetLease, reader::Reader, write::Write},
};

macro_rules! drivers {
    ($($(#[$doc:meta])* $variant:ident($driver:ty)),* $(,)?) => {
        /// What to upgrade, and how.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
        #[serde(rename_all = "camelCase")]
        #[strum(serialize_all = "camelCase")]
        pub enum DriverSpec {
            $($(#[$doc])* $variant($driver)),*
        }

        impl DriverSpec {
            pub fn driver(&self) -> &dyn Driver {
                match self {
                    $(Self::$variant(driver) => driver),*
                }
            }
        }
    };
}

drivers! {
    /// Replaces a StatefulSet's pods one at a time, by eviction.
    StatefulSet(stateful_set::StatefulSetDriver),
}

/// A driver is its settings from the fleet file.
#[async_trait(?Send)]
pub trait Driver {
    /// Finds what is wrong without a cluster. Templates may or may not have been filled in.
    fn validate(&self, to: &Version) -> Result<(), Mistake>;

    fn target(&self) -> Target;

    fn permissions(&self) -> Vec<Permission>;

    fn default_deadline(&self) -> Duration;

    async fn observe(&self, reader: &mut Reader) -> Result<Box<dyn Observation>, ApiError>;
}

/// What a driver read. Everything that follows from it is a pure function.
pub trait Observation {
    /// Where the target stands towards `to`; an error if the settings do not fit it.
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait>;

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress);

    /// Changes when the work begins anew, as after an unrelated edit of a pod template.
    fn lap(&self) -> Option<&str> {
        None
    }

    /// The write that puts back what the attempt changed on its way, and marks a failure. `None` when done.
    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Write>;
}

/// What an attempt is after.
pub struct Goal<'a> {
    pub store: &'a StoreId,
    pub rollout: &'a RolloutName,
    pub run: RunNumber,
    pub attempt: &'a AttemptId,
    pub started_at: jiff::Timestamp,
    pub target_uid: &'a str,
    pub from: &'a Version,
    pub to: &'a Version,
    /// From [`Survey::saved`].
    pub saved: &'a Value,
    /// Back to where the attempt began.
    pub back: bool,
    /// The write that opens this direction is known to have landed.
    pub landed: bool,
    pub repair: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// The write that sets the target moving. Any other step means that it has landed.
    Open(Write),
    Write(Write),
    /// A part that has moved is up, but has crashed before. The write must wait until `proof` has held.
    Wary {
        write: Write,
        proof: String,
        wait: Wait,
    },
    Stand(Standing),
    /// The target is gone, and this tells nothing about the opening write.
    Gone(Wait),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
}

impl Target {
    pub fn id(&self) -> TargetName {
        format!("{}/{}/{}", self.kind.to_lowercase(), self.namespace, self.name).as_str().into()
    }

    pub fn lease(&self) -> TargetLease {
        let prefix = format!("fleetup-{}", self.kind.to_lowercase());
        let name = Some(format!("{prefix}-{}", self.name)).filter(|name| is_object_name(name));
        TargetLease::new(&self.namespace, name.unwrap_or_else(|| format!("{prefix}-{}", short_hash(&self.name))))
    }

    pub fn reference(&self, uid: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.into()),
            kind: Some(self.kind.into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(uid.to_owned()),
            ..ObjectReference::default()
        }
    }
}
