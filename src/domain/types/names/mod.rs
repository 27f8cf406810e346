//! Names and ids, each with its own type.

mod short;
mod syntax;

use std::{borrow::Borrow, collections::BTreeMap, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

pub use self::{
    short::{short_hash, short_list},
    syntax::{is_label_key, is_label_value, is_loopback_host, is_object_name, to_label_value},
};

/// The labels of a cluster or a Kubernetes object.
pub type Labels = BTreeMap<String, String>;

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name!(
    /// The name of a cluster in the fleet.
    ClusterName
);
name!(
    /// The name of a rollout.
    RolloutName
);
name!(
    /// The name of a wave within its rollout.
    WaveName
);
name!(
    /// The name of the object that is upgraded inside a cluster, such as `statefulset/shop/cart`.
    TargetName
);
name!(
    /// Generated once for each store, so that Leases and annotations tell two installations of fleetup apart.
    StoreId
);
name!(
    /// A hash of the settings of a release source.
    SourceId
);
name!(
    /// The unique id of an attempt.
    AttemptId
);

impl TargetName {
    /// Whether the last part of the name is `*`, which stands for the targets that a selector will find.
    pub fn is_selector_placeholder(&self) -> bool {
        self.0.ends_with("/*")
    }

    /// Whether this is the name `other`, or the placeholder of a selector that may find `other`.
    pub fn includes(&self, other: &Self) -> bool {
        self.0.split('/').zip(other.0.split('/')).all(|(own, other)| own == other || own == "*")
    }
}

/// The number of a run within its rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunNumber(pub u32);

impl fmt::Display for RunNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One rollout's target in one cluster. Each id has one current upgrade, which may belong to any run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct UpgradeId {
    pub rollout: RolloutName,
    pub cluster: ClusterName,
    pub target: TargetName,
}
