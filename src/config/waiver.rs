//! Waivers: the concerns of the Kubernetes preflight that the fleet file accepts.

use crate::domain::types::{names::Labels, selector::Selector, version::Version};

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

impl Waiver {
    /// Whether the waiver covers an upgrade to `to` of a cluster with these labels.
    pub fn applies_to(&self, labels: &Labels, to: &Version) -> bool {
        self.version.as_ref().is_none_or(|version| version.matches_build(to)) && self.selector.matches(labels)
    }
}
