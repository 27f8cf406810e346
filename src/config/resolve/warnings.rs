//! Warnings about a rollout that is valid, but probably does not do what its author intended.

use std::{collections::HashMap, sync::Arc};

use super::diagnostics::{DiagnosticCollector, FieldPath};
use crate::{
    config::{
        attempt_spec::{render_check, render_driver},
        fleet::{Cluster, Rollout},
    },
    domain::{
        spec::rollout::{Member, RolloutSpec},
        types::{
            names::{ClusterName, TargetName, short_list},
            wait::Wait,
        },
    },
};

/// Warns of a rollout or an override that applies to no cluster, and of clusters whose upgrade can never start.
pub(super) fn warn_of_unused_or_blocked(
    field: &FieldPath<'_>,
    rollout: &Rollout,
    selected: &[&Arc<Cluster>],
    diagnostics: &mut DiagnosticCollector,
) {
    if rollout.spec.pending_discovery.is_some() {
        return;
    }
    if selected.is_empty() {
        diagnostics.warn(&field.child("selector"), "this rollout selects no cluster");
        return;
    }
    for index in 0..rollout.overrides.len() {
        let members = rollout.members.iter().filter(|member| member.variant == index);
        let message = match members.map(|member| member.wave).min() {
            None => "no cluster takes this override",
            Some(Some(1..)) => "no cluster of the first wave takes this override, so no canary tries it",
            Some(_) => continue,
        };
        diagnostics.warn(&field.item("overrides", index), message);
    }
    let has_no_window =
        |member: &Member| rollout.spec.schedules[member.schedule].windows.as_ref().is_some_and(Vec::is_empty);
    warn_of_members_without("wave", |member| member.wave.is_none(), field, rollout, diagnostics);
    warn_of_members_without("window", has_no_window, field, rollout, diagnostics);
    for cluster in selected {
        if let Err(wait) = validate_templates(rollout, cluster) {
            diagnostics.warn(field, format!("cluster {} will wait as {wait}", cluster.name));
            break;
        }
    }
}

fn warn_of_members_without(
    guard: &str,
    is_without: impl Fn(&Member) -> bool,
    field: &FieldPath<'_>,
    rollout: &Rollout,
    diagnostics: &mut DiagnosticCollector,
) {
    let members = rollout.members.iter().filter(|member| is_without(member));
    let clusters: Vec<_> = members.map(|member| &member.id.cluster).collect();
    if !clusters.is_empty() {
        let message = format!("these clusters are in no {guard}, and will never start: {}", short_list(clusters));
        diagnostics.warn(field, message);
    }
}

/// Checks that the driver and the checks are valid once their templates are filled in for `cluster`.
fn validate_templates(rollout: &Rollout, cluster: &Cluster) -> Result<(), Wait> {
    let method = rollout.method(cluster);
    if method.spec.version.is_unchosen() {
        return Ok(());
    }
    let values = cluster.template_values(Some(&method.spec.version), &method.spec.version);
    let driver = render_driver(&method.driver, values)?;
    method.management_cluster(&driver)?;
    for check in &method.checks {
        render_check(check, values)?;
    }
    Ok(())
}

/// Warns if an earlier rollout has one of this rollout's targets, and neither rollout has `after` or `from`.
///
/// Adds this rollout's targets to `rollout_by_target`.
pub(super) fn warn_of_shared_targets(
    field: &FieldPath<'_>,
    rollout: &Rollout,
    rollout_by_target: &mut HashMap<(ClusterName, TargetName), Arc<RolloutSpec>>,
    diagnostics: &mut DiagnosticCollector,
) {
    // The targets of a selector are not known until the clusters are probed.
    if rollout.spec.has_target_selector {
        return;
    }
    let is_ordered = |spec: &RolloutSpec| spec.from.is_some() || !spec.after.is_empty();
    let mut has_warned = false;
    for Member { id, .. } in rollout.members.iter() {
        let other = rollout_by_target.insert((id.cluster.clone(), id.target.clone()), rollout.spec.clone());
        if let Some(other) = other
            && !has_warned
            && !is_ordered(&other)
            && !is_ordered(&rollout.spec)
        {
            let message = format!(
                "rollout {} also upgrades {} in cluster {}, so both will wait as Conflict; order them with `after`",
                other.name, id.target, id.cluster
            );
            diagnostics.warn(&field.child("driver"), message);
            has_warned = true;
        }
    }
}
