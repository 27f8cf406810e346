//! The hooks that a plan's upgrades would run.

use std::collections::HashMap;

use crate::{
    api::{
        hooks::HookStatus,
        status::{RolloutStatus, Status},
    },
    cli::render::upgrades_in_order,
    domain::{
        events::state::State,
        hooks::HookOccasion,
        reconcile::preflight_result::PreflightResult,
        schedule::Operation,
        types::names::{UpgradeId, short_list},
    },
};

/// Gives each upgrade that has yet to start the hooks that its preflight has loaded.
pub fn add_planned_hooks<'a>(
    status: &mut Status,
    state: &State,
    preflights: impl Iterator<Item = (&'a UpgradeId, &'a PreflightResult)>,
) {
    let preflights: HashMap<_, _> = preflights.collect();
    for rollout in &mut status.rollouts {
        for shown in &mut rollout.upgrades {
            let id = UpgradeId {
                rollout: rollout.name.clone(),
                cluster: shown.cluster.clone(),
                target: shown.target.clone(),
            };
            let Some((upgrade, preflight)) = state.upgrades.get(&id).zip(preflights.get(&id)) else { continue };
            if !upgrade.is_waiting() {
                continue;
            }
            let is_urgent = upgrade.operation() == Operation::UrgentRollback;
            let occasion = if is_urgent { HookOccasion::UrgentRollback } else { HookOccasion::Upgrade };
            shown.hooks =
                preflight.hooks.iter().filter(|hook| occasion.runs(hook.moment)).map(HookStatus::of).collect();
        }
    }
}

/// A line for each distinct list of hooks that have yet to run, with its clusters.
pub fn hook_lines(rollout: &RolloutStatus) -> Vec<String> {
    let mut groups: Vec<(String, Vec<&str>)> = Vec::new();
    for upgrade in upgrades_in_order(rollout) {
        let has_ended = !upgrade.phase.is_waiting() && upgrade.progress.is_none();
        let pending = upgrade.hooks.iter().filter(|hook| hook.state == "pending");
        let hooks = pending.map(|hook| format!("{} ({})", hook.name, hook.when)).collect::<Vec<_>>().join(", ");
        if has_ended || hooks.is_empty() {
            continue;
        }
        match groups.iter_mut().find(|(known, _)| *known == hooks) {
            Some((_, clusters)) => clusters.push(upgrade.cluster.as_str()),
            None => groups.push((hooks, vec![upgrade.cluster.as_str()])),
        }
    }
    groups.into_iter().map(|(hooks, clusters)| format!("{}: hooks: {hooks}", short_list(clusters))).collect()
}
