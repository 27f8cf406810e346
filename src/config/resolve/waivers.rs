//! Resolves a rollout's `waive`.

use std::sync::Arc;

use super::{
    diagnostics::{DiagnosticCollector, FieldPath},
    follow::RolloutVersions,
    parse_selector, reject_empty_list,
};
use crate::{
    config::{file::rollout::RolloutEntry, fleet::Cluster, waiver::Waiver},
    schema::scalars::Parsed,
};

pub(super) fn resolve(
    rollout: &FieldPath<'_>,
    entry: &RolloutEntry,
    versions: &RolloutVersions,
    selected: &[&Arc<Cluster>],
    diagnostics: &mut DiagnosticCollector,
) -> Vec<Waiver> {
    let override_drivers = entry.overrides.iter().flatten().filter_map(|written| written.driver.as_ref());
    let upgrades_kubernetes =
        override_drivers.chain([&entry.driver]).any(|spec| spec.driver().capabilities().whole_cluster);
    if !entry.waive.is_empty() && !upgrades_kubernetes {
        let message = "only an upgrade of Kubernetes itself has findings to waive; remove `waive`";
        diagnostics.error(&rollout.child("waive"), message);
    }
    let mut waivers = Vec::new();
    for (index, written) in entry.waive.iter().enumerate() {
        let field = rollout.item("waive", index);
        let selector = parse_selector(&field, written.selector.as_ref(), diagnostics);
        if written.reason.trim().is_empty() {
            diagnostics
                .error(&field.child("reason"), "the waiver's reason is empty; say why the finding is acceptable");
        }
        reject_empty_list(&field, "only", written.only.as_deref(), diagnostics);
        if !selected.iter().any(|cluster| selector.matches(&cluster.labels)) {
            diagnostics.warn(&field.child("selector"), "the waiver selects none of the rollout's clusters");
        }
        let version = written.version.as_ref().map(|Parsed(version)| version.clone());
        if version.is_none() && written.only.is_none() {
            let message = format!(
                "the waiver would cover every such finding in every later release; add `version: {}`, or `only`",
                versions.own.for_validation()
            );
            diagnostics.error(&field, message);
        }
        if version.as_ref().is_some_and(|version| !versions.has(version)) && versions.follows.is_empty() {
            diagnostics.warn(&field, "the waiver is for another version, and does not apply; remove it");
        }
        waivers.push(Waiver {
            concern: written.finding.0,
            selector,
            only: written.only.clone(),
            version,
            reason: written.reason.clone(),
        });
    }
    waivers
}
