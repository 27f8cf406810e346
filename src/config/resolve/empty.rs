//! Guards that guard nothing. A typo in a selector must not leave production unguarded.

use std::sync::Arc;

use super::{Findings, Place};
use crate::{
    config::fleet::Cluster,
    domain::{spec::edit::FleetSpecSummary, types::selector::Selector},
};

/// Tells a guard that a mistake has left empty from one whose clusters discovery has yet to bring, or has taken away.
pub(super) struct EmptyGuards<'a> {
    pub clusters: &'a [Arc<Cluster>],
    /// Set only for a fleet with `discovery`.
    pub in_force: Option<&'a FleetSpecSummary>,
    /// Some discovery has never been listed, or the fleet has no cluster at all.
    pub is_undiscovered: bool,
}

impl EmptyGuards<'_> {
    fn report(&self, place: &Place<'_>, message: String, is_in_force: bool, findings: &mut Findings) {
        if self.is_undiscovered {
            return;
        }
        if is_in_force {
            findings.warn(place, message);
        } else {
            findings.refuse(place, format!("{message}; correct it, or add `allowEmpty: true`"));
        }
    }

    /// For a freeze or a limit.
    pub fn check_selector(&self, place: &Place<'_>, noun: &str, selector: &Selector, findings: &mut Findings) {
        if self.clusters.iter().any(|cluster| selector.matches(&cluster.labels)) {
            return;
        }
        let is_in_force = self.in_force.is_some_and(|fleet| {
            let mut scopes = fleet.freezes.iter().map(|it| &it.scope).chain(fleet.limits.iter().map(|it| &it.scope));
            scopes.any(|scope| scope.selector == *selector)
        });
        let message = format!("`{selector}` selects no cluster, so this {noun} would hold nothing");
        self.report(&place.at("selector"), message, is_in_force, findings);
    }

    /// `selectors` are those of a rollout's waves, up to the one to check.
    pub fn check_wave(
        &self,
        place: &Place<'_>,
        selectors: &[Selector],
        selected: &[&Arc<Cluster>],
        findings: &mut Findings,
    ) {
        let Some((own, earlier)) = selectors.split_last() else { return };
        let mut candidates = selected.iter().filter(|cluster| own.matches(&cluster.labels)).peekable();
        if candidates.peek().is_none() {
            if !selected.is_empty() && !self.is_undiscovered {
                findings.warn(place, "no cluster is in this wave, so it will wait as NoCanary");
            }
            return;
        }
        if !candidates.all(|cluster| earlier.iter().any(|selector| selector.matches(&cluster.labels))) {
            return;
        }
        let is_in_force = self
            .in_force
            .into_iter()
            .flat_map(|fleet| fleet.rollouts.values())
            .any(|rollout| rollout.waves.iter().map(|wave| &wave.selector).take(selectors.len()).eq(selectors));
        let message = "this wave is empty, because the selectors of earlier waves take all its clusters";
        self.report(place, message.into(), is_in_force, findings);
    }
}
