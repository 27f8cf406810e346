//! Upgrades and runs as they are stored. The names here are the format: add fields, each with a default, and never
//! rename one. The domain's own types can then change freely.

mod attempt;
mod run;
mod upgrade;

pub(super) use self::{run::RunRecord, upgrade::UpgradeRecord};

/// Keeps rows short.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
