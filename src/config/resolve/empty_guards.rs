//! Reports freezes, limits and waves that have no clusters. A typo in a selector must not leave production unguarded.

use std::sync::Arc;

use super::diagnostics::{DiagnosticCollector, FieldPath};
use crate::{
    config::fleet::Cluster,
    domain::{spec::edit::FleetSpecSummary, types::selector::Selector},
};

/// Tells a guard that is empty by mistake from a guard whose clusters discovery has not found yet, or has removed.
pub(super) struct EmptyGuardCheck<'a> {
    pub clusters: &'a [Arc<Cluster>],
    /// The fleet in force. It is set only if the new fleet has `discovery`.
    pub in_force: Option<&'a FleetSpecSummary>,
    /// Whether a discovery entry has never listed its clusters, or the fleet has no cluster at all.
    pub is_discovery_pending: bool,
}

impl EmptyGuardCheck<'_> {
    /// A guard that is already in force was emptied by discovery and not by this edit, so it gets only a warning.
    fn report(&self, field: &FieldPath<'_>, message: &str, is_in_force: bool, diagnostics: &mut DiagnosticCollector) {
        if self.is_discovery_pending {
            return;
        }
        if is_in_force {
            diagnostics.warn(field, message);
        } else {
            diagnostics.error(field, format!("{message}; correct the selector, or add `allowEmpty: true`"));
        }
    }

    /// Checks that the selector of a freeze or a limit selects a cluster.
    pub fn check_selector(
        &self,
        field: &FieldPath<'_>,
        kind: &str,
        selector: &Selector,
        diagnostics: &mut DiagnosticCollector,
    ) {
        if self.clusters.iter().any(|cluster| selector.matches(&cluster.labels)) {
            return;
        }
        let is_in_force = self.in_force.is_some_and(|fleet| {
            fleet.freezes.iter().any(|freeze| freeze.scope.selector == *selector)
                || fleet.limits.iter().any(|limit| limit.scope.selector == *selector)
        });
        let message = format!("`{selector}` selects no cluster, so this {kind} would have no effect");
        self.report(&field.child("selector"), &message, is_in_force, diagnostics);
    }

    /// Checks that a wave has a cluster. `wave_selectors` are those of the earlier waves, followed by the wave's own.
    pub fn check_wave(
        &self,
        field: &FieldPath<'_>,
        wave_selectors: &[Selector],
        rollout_clusters: &[&Arc<Cluster>],
        diagnostics: &mut DiagnosticCollector,
    ) {
        let Some((own, earlier)) = wave_selectors.split_last() else { return };
        let mut candidates = rollout_clusters.iter().filter(|cluster| own.matches(&cluster.labels)).peekable();
        if candidates.peek().is_none() {
            if !rollout_clusters.is_empty() && !self.is_discovery_pending {
                diagnostics.warn(field, "no cluster is in this wave, so it will wait as NoCanary");
            }
            return;
        }
        if !candidates.all(|cluster| earlier.iter().any(|selector| selector.matches(&cluster.labels))) {
            return;
        }
        let is_in_force = self.in_force.is_some_and(|fleet| {
            fleet.rollouts.values().any(|rollout| {
                rollout.waves.iter().map(|wave| &wave.selector).take(wave_selectors.len()).eq(wave_selectors)
            })
        });
        let message = "this wave is empty, because the selectors of earlier waves take all its clusters";
        self.report(field, message, is_in_force, diagnostics);
    }
}
