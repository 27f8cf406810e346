//! Waivers: the concerns of the Kubernetes preflight that the fleet file accepts.

use crate::domain::types::{selector::Selector, version::Version};

/// One thing that preflight checks before an upgrade of Kubernetes itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum Concern {
    KubeletSkew,
    NodeHealth,
    DisruptionBudgets,
    RemovedApis,
}

/// One entry of a rollout's `waive`: a concern that does not block the start in the selected clusters.
#[derive(Debug, PartialEq)]
pub struct Waiver {
    pub concern: Concern,
    pub selector: Selector,
    /// The nodes, budgets or APIs that the waiver covers. `None` covers all.
    pub only: Option<Vec<String>>,
    /// The version that the waiver applies to. `None` applies to any.
    pub version: Option<Version>,
    pub reason: String,
}
