//! Code that several drivers share.

pub mod annotations;
pub mod container;
pub mod disruption_budgets;
pub mod image;
pub mod nodes;
pub mod owners;
pub mod program;
pub mod refused_pods;
pub mod target_ref;
