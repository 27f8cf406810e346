//! Types for resources that k8s-openapi lacks. They have only the fields that are read, and none is required.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::schema::scalars::or_empty;

/// Declares a resource. Its kind is the name of the type, unless `kind` is given.
/// A cluster-scoped resource is read with an empty namespace.
macro_rules! custom_resource {
    ($(#[$doc:meta])* $name:ident($group:literal, $version:literal, $plural:literal $(, kind = $kind:literal)?) { $($field:ident: $type:ty),* $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[serde(default)]
        pub struct $name {
            pub metadata: kube::api::ObjectMeta,
            $(#[serde(deserialize_with = "crate::schema::scalars::or_empty")] pub $field: $type,)*
        }

        impl kube::Resource for $name {
            type DynamicType = ();
            type Scope = k8s_openapi::NamespaceResourceScope;

            fn kind((): &()) -> std::borrow::Cow<'_, str> {
                [$($kind,)? stringify!($name)][0].into()
            }

            fn group((): &()) -> std::borrow::Cow<'_, str> {
                $group.into()
            }

            fn version((): &()) -> std::borrow::Cow<'_, str> {
                $version.into()
            }

            fn plural((): &()) -> std::borrow::Cow<'_, str> {
                $plural.into()
            }

            fn meta(&self) -> &kube::api::ObjectMeta {
                &self.metadata
            }

            fn meta_mut(&mut self) -> &mut kube::api::ObjectMeta {
                &mut self.metadata
            }
        }
    };
}
pub(crate) use custom_resource;

/// Declares nested objects of resources, whose fields may each be absent or null.
macro_rules! nested_objects {
    ($($(#[$doc:meta])* $name:ident { $($(#[$note:meta])* $field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        pub struct $name {
            $($(#[$note])* #[serde(deserialize_with = "crate::schema::scalars::or_empty")] pub $field: $type,)*
        }
    )*};
}
pub(crate) use nested_objects;

nested_objects! {
    /// One entry of `status.conditions`.
    ResourceCondition { r#type: String, status: String, reason: String, message: String, last_transition_time: LenientTime, observed_generation: Option<i64> }
}

/// A time that may be missing: some operators write an empty string where they have no time.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct LenientTime(pub Option<Timestamp>);

impl From<String> for LenientTime {
    fn from(text: String) -> Self {
        Self(text.parse().ok())
    }
}

/// A resource's `status.conditions`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Conditions(#[serde(deserialize_with = "or_empty")] Vec<ResourceCondition>);

impl Conditions {
    pub fn get(&self, kind: &str) -> Option<&ResourceCondition> {
        self.0.iter().find(|condition| condition.r#type == kind)
    }

    pub fn if_true(&self, kind: &str) -> Option<&ResourceCondition> {
        self.get(kind).filter(|condition| condition.status == "True")
    }

    pub fn if_false(&self, kind: &str) -> Option<&ResourceCondition> {
        self.get(kind).filter(|condition| condition.status == "False")
    }

    pub fn is_true(&self, kind: &str) -> bool {
        self.if_true(kind).is_some()
    }

    pub fn since(&self, kind: &str) -> Option<Timestamp> {
        self.get(kind)?.last_transition_time.0
    }
}

impl std::fmt::Display for ResourceCondition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={}", self.r#type, self.status)?;
        for text in [&self.reason, &self.message] {
            if !text.is_empty() {
                write!(f, ": {text}")?;
            }
        }
        Ok(())
    }
}
