//! Drivers. Each knows one API: it reads, and says what should happen next.
//!
//! Deadlines, storing, retries, the Lease, `stableFor`, Events and metrics are the Upgrader's.

mod budgets;
mod image;
mod marks;
mod openshift;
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
        rollout::Nature,
        segment::{Detail, Segment},
        stopwatch::Stopwatches,
        survey::Survey,
        upgrade::Move,
        version::Version,
        wait::{Reason, Wait},
    },
    k8s::{SYSTEM_NAMESPACE, access::Permission, error::ApiError, lease::TargetLease, reader::Reader, write::Write},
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
    /// Upgrades an OpenShift cluster, through its ClusterVersion.
    Openshift(openshift::OpenShiftDriver),
}

/// A driver is its settings from the fleet file.
#[async_trait(?Send)]
pub trait Driver {
    /// Finds what is wrong without a cluster. Templates may or may not have been filled in.
    fn validate(&self, to: &Version) -> Result<(), Mistake>;

    fn target(&self) -> Target;

    fn permissions(&self) -> Vec<Permission>;

    fn default_deadline(&self) -> Duration;

    /// The longest time without progress in one part of an attempt. `usual` is the rollout's.
    fn deadline(&self, _: Segment, usual: Duration) -> Duration {
        usual
    }

    fn nature(&self) -> Nature {
        Nature::default()
    }

    async fn observe(&self, reader: &mut Reader, focus: &Focus<'_>) -> Result<Box<dyn Observation>, ApiError>;
}

/// What a read is for, so that a driver reads no more than it needs.
pub struct Focus<'a> {
    /// The version that this hop ends on, and the one that the last hop does.
    pub to: &'a Version,
    pub end: &'a Version,
    /// Set while an attempt is followed: the times of what [`Observation::to_time`] has named.
    pub flight: Option<&'a Stopwatches>,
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

    fn detail(&self, _: &Goal<'_>) -> Detail {
        Detail::default()
    }

    /// Conditions for which it matters how long they have been seen to last.
    fn to_time(&self) -> Vec<String> {
        Vec::new()
    }

    /// The next step in putting back what the attempt changed on its way, and in marking a failure. `None` when done.
    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore>;
}

/// The target is not there, or is one that cannot be driven.
struct Unfit(String);

impl Observation for Unfit {
    fn survey(&self, _: &Version, _: Option<&Move>) -> Result<Survey, Wait> {
        Err(Wait::new(Reason::Invalid, &self.0))
    }

    fn next(&self, _: &Goal<'_>) -> (Step, Progress) {
        (Step::Gone(Wait::new(Reason::Invalid, &self.0)), Progress::default())
    }

    fn tidy(&self, _: &Goal<'_>, _: bool) -> Option<Chore> {
        None
    }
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
    /// It has failed, and is only watched now.
    pub hands_off: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A write ahead of the opening one. It is put back if that never comes.
    Prepare(Write),
    /// A wait for such writes to take effect.
    Preparing(Wait),
    /// The write that sets the target moving.
    Open(Write),
    /// The target's controller has not picked that write up. `tidy` takes it back if the window closes first.
    Unheard(String),
    /// A later write that sets more of the target moving, and so waits for the window again.
    Release(Write),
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

impl Step {
    /// Whether it means that the opening write has landed.
    pub fn shows_opening(&self) -> bool {
        !matches!(self, Self::Prepare(_) | Self::Preparing(_) | Self::Open(_) | Self::Gone(_))
    }

    fn working(why: impl AsRef<str>) -> Self {
        Self::Stand(Standing::Working(Wait::new(Reason::InProgress, why)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    Write(Write),
    Await(Wait),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// Empty for an object of the whole cluster.
    pub namespace: String,
    pub name: String,
}

impl Target {
    pub fn id(&self) -> TargetName {
        let parts = [&self.kind.to_lowercase(), &self.namespace, &self.name].map(String::clone);
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("/").as_str().into()
    }

    pub fn lease(&self) -> TargetLease {
        let prefix = format!("fleetup-{}", self.kind.to_lowercase());
        let name = Some(format!("{prefix}-{}", self.name)).filter(|name| is_object_name(name));
        let namespace = if self.namespace.is_empty() { SYSTEM_NAMESPACE } else { &self.namespace };
        TargetLease::new(namespace, name.unwrap_or_else(|| format!("{prefix}-{}", short_hash(&self.name))))
    }

    pub fn reference(&self, uid: &str) -> ObjectReference {
        ObjectReference {
            api_version: Some(self.api_version.into()),
            kind: Some(self.kind.into()),
            namespace: Some(self.namespace.clone()).filter(|namespace| !namespace.is_empty()),
            name: Some(self.name.clone()),
            uid: Some(uid.to_owned()),
            ..ObjectReference::default()
        }
    }
}
