//! Code that several drivers share.

pub mod annotations;
pub mod container;
pub mod disruption_budgets;
pub mod error;
pub mod image;
pub mod managed_workloads;
pub mod nodes;
pub mod owners;
pub mod pod_creation;
pub mod program;
pub mod target_ref;
mod target_selector;
pub mod workload_pods;
