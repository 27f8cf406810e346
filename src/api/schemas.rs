//! OpenAPI schemas of the domain types that appear in the public JSON.
//!
//! They are here so that the domain does not depend on utoipa. The schema names are public, so each is written out.

use std::borrow::Cow;

use jiff::Timestamp;
use serde::Serialize;
use strum::IntoEnumIterator;
use utoipa::{
    PartialSchema, ToSchema,
    openapi::{ObjectBuilder, RefOr, Schema, Type},
};

use crate::domain::{
    events::change::{Event, VersionSeen},
    health::{Condition, ConditionStatus, ConditionType},
    run::{RunPhase, WavePhase},
    schedule::window::Span,
    steering::{Flags, Note, Receipt, Verb},
    types::{
        names::{AttemptId, ClusterName, RolloutName, RunNumber, TargetName, UpgradeId, WaveName},
        step::Step,
        version::{Stream, Version},
        wait::{Reason, Wait},
    },
    upgrade::{
        Phase,
        attempt::{AttemptOutcome, Progress},
        grounds::StartTiming,
    },
};

/// Gives a type a named schema that refers to no other schema.
macro_rules! scalar_schema {
    ($type:ty, $name:literal, $schema:expr) => {
        impl PartialSchema for $type {
            fn schema() -> RefOr<Schema> {
                $schema
            }
        }

        impl ToSchema for $type {
            fn name() -> Cow<'static, str> {
                $name.into()
            }
        }
    };
}

/// Gives a struct a named schema. The build fails if the fields listed are not exactly the struct's.
macro_rules! object_schema {
    ($(#[$attribute:meta])* $type:ident as $name:literal { $($(#[$($field_attribute:tt)*])* $field:ident: $field_type:ty,)* }) => {
        const _: () = {
            #[derive(Serialize, ToSchema)]
            $(#[$attribute])*
            struct Fields {
                $($(#[$($field_attribute)*])* $field: $field_type,)*
            }

            impl From<$type> for Fields {
                fn from(value: $type) -> Self {
                    let $type { $($field),* } = value;
                    Self { $($field),* }
                }
            }

            impl PartialSchema for $type {
                fn schema() -> RefOr<Schema> {
                    Fields::schema()
                }
            }

            impl ToSchema for $type {
                fn name() -> Cow<'static, str> {
                    $name.into()
                }

                fn schemas(schemas: &mut Vec<(String, RefOr<Schema>)>) {
                    Fields::schemas(schemas);
                }
            }
        };
    };
}

/// The schema of a string that is one of an enum's variants, as serde writes them.
fn variants_of<E: IntoEnumIterator + Serialize>(description: &str) -> RefOr<Schema> {
    let variants = E::iter().map(|variant| serde_json::json!(variant));
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(variants)).description(Some(description)).into()
}

fn string(description: &str) -> RefOr<Schema> {
    ObjectBuilder::new().schema_type(Type::String).description(Some(description)).into()
}

scalar_schema!(AttemptId, "AttemptId", string("The unique ID of an attempt."));
scalar_schema!(ClusterName, "ClusterName", string("A cluster's name in the fleet."));
scalar_schema!(RolloutName, "RolloutName", string("A rollout's name in the fleet file."));
scalar_schema!(TargetName, "TargetName", string("What is upgraded inside a cluster, such as `statefulset/shop/cart`."));
scalar_schema!(WaveName, "WaveName", string("A wave's name in its rollout."));
scalar_schema!(Version, "Version", string("A version, exactly as it was written."));
scalar_schema!(RunNumber, "RunNumber", u32::schema());

scalar_schema!(ConditionType, "ConditionType", variants_of::<Self>("The type of a condition."));
scalar_schema!(ConditionStatus, "Truth", variants_of::<Self>("The status of a condition."));
scalar_schema!(AttemptOutcome, "Outcome", variants_of::<Self>("The result of an attempt."));
scalar_schema!(Phase, "Phase", variants_of::<Self>("The phase of an upgrade."));
scalar_schema!(RunPhase, "RunPhase", variants_of::<Self>("The phase of a run."));
scalar_schema!(WavePhase, "WavePhase", variants_of::<Self>("The phase of a wave."));
scalar_schema!(Reason, "Reason", variants_of::<Self>("Why an upgrade waits, or how it ended."));
scalar_schema!(Step, "Segment", variants_of::<Self>("The step that an attempt is at."));
scalar_schema!(Stream, "Stream", variants_of::<Self>("The size of an upgrade: major (x), minor (y) or patch (z)."));
scalar_schema!(StartTiming, "StartTiming", variants_of::<Self>("How a start relates to the windows and freezes."));
scalar_schema!(Verb, "Verb", variants_of::<Self>("A steering command."));

object_schema! {
    /// A reason to wait.
    Wait as "Wait" {
        reason: Reason,
        /// Names the object, the cause and what to try.
        message: String,
    }
}

object_schema! {
    /// One rollout's target in one cluster.
    UpgradeId as "UpgradeId" {
        rollout: RolloutName,
        cluster: ClusterName,
        target: TargetName,
    }
}

object_schema! {
    /// The flags of a steering command.
    #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
    #[derive(Default)]
    Flags as "Flags" {
        reason: Option<String>,
        version: Option<String>,
        wave: Option<String>,
        cluster: Option<String>,
        target: Option<String>,
        all_clusters: bool,
        allow_unhealthy: bool,
        /// For `resume`: the run's failures so far no longer count against `maxFailures`.
        accept_failures: bool,
        /// For `approve`: lets a wave start although it waits with the reason `NoCanary`.
        without_canary: bool,
        /// For `rollback`: healthy targets also roll back at once, outside windows and during freezes.
        now: bool,
        /// For `rollback`: a version that the target ran before.
        to: Option<String>,
        /// The name that the caller gives for themselves. The token's name is recorded beside it.
        by: Option<String>,
    }
}

object_schema! {
    /// Who gave a steering command, when and why.
    Note as "Note" {
        by: String,
        at: Timestamp,
        reason: Option<String>,
    }
}

object_schema! {
    /// The answer to a steering command.
    Receipt as "Receipt" {
        message: String,
        upgrades: Vec<UpgradeId>,
    }
}

object_schema! {
    /// A version that a target was seen to run.
    VersionSeen as "VersionSeen" {
        at: Timestamp,
        #[serde(flatten)]
        id: UpgradeId,
        version: Version,
    }
}

object_schema! {
    /// An entry of the event log.
    Event as "Event" {
        at: Timestamp,
        rollout: Option<RolloutName>,
        run: Option<RunNumber>,
        cluster: Option<ClusterName>,
        target: Option<TargetName>,
        /// The phase entered, a steering command, `Edit`, `Discovery`, `Identity`, `Incident`, `IncidentEnded`,
        /// `Write`, `Output`, `State`, `Warning`, `Wave`, `Exempt`, `Pinned`, `Hook`, `Chosen`, `Source`, `Reachable`,
        /// `Unreachable` or `Health`.
        kind: String,
        reason: String,
        message: String,
        /// Who gave the steering command.
        by: Option<String>,
        /// The commit of the fleet file, if it is known: for an edit, and for the first event of a run.
        #[serde(skip_serializing_if = "Option::is_none")]
        commit: Option<String>,
    }
}

object_schema! {
    /// A condition of a component, in the form that Kubernetes uses.
    #[serde(rename_all = "camelCase")]
    Condition as "Condition" {
        #[serde(rename = "type")]
        kind: ConditionType,
        status: ConditionStatus,
        reason: String,
        message: String,
        last_transition_time: Timestamp,
    }
}

object_schema! {
    /// The time from `start`, up to but not including `end`.
    Span as "Span" {
        start: Timestamp,
        end: Timestamp,
    }
}

object_schema! {
    /// How many of a target's pods or nodes have been upgraded.
    Progress as "Progress" {
        done: u32,
        total: u32,
    }
}
