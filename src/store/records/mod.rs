//! Upgrades and runs as they are stored. These types are separate so that the domain's states can be restructured.
//!
//! The records embed some domain types, such as `AttemptKind`, `AttemptStage`, `StartWrite`, `Phase`,
//! `OnVersionCause` and `SoakRole`, so the rule below applies to those types too.
//!
//! The serialized names are the store's format. Give each new field a default, and never change a serialized name.

mod attempt;
mod run;
mod upgrade;

pub(super) use self::{run::RunRecord, upgrade::UpgradeRecord};

/// For `skip_serializing_if`, which keeps rows short.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
