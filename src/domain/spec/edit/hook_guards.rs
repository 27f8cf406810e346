//! Compares the hooks of two upgrade methods.

use super::{Consent, GuardCollector, HookSpecSummary, MethodSpecSummary, pairs::counterparts, summary::is_truncated};

/// A hook that has moved to another moment no longer guards the first one, so it has no counterpart.
fn hook_counterparts(old: &MethodSpecSummary, new: &MethodSpecSummary) -> Vec<Option<usize>> {
    let tests: [fn(&HookSpecSummary, &HookSpecSummary) -> bool; 3] = [
        |a, b| a == b,
        |a, b| a.moment == b.moment && a.settings == b.settings,
        |a, b| a.moment == b.moment && a.name == b.name,
    ];
    counterparts(&old.hooks, &new.hooks, &tests)
}

/// Adds to `guards` each hook that is gone, or has lost an argument.
pub(super) fn compare(old: &MethodSpecSummary, new: &MethodSpecSummary, guards: &mut GuardCollector<'_>) {
    let rollout = guards.rollout;
    for (before, counterpart) in old.hooks.iter().zip(hook_counterparts(old, new)) {
        let HookSpecSummary { name, moment, settings } = before;
        let id = format!("hook/{name}");
        match counterpart.map(|index| &new.hooks[index]) {
            None => {
                let consent = if new.says_no_hooks.contains(moment) { Consent::Given } else { Consent::NeedsRemoved };
                guards.add(id, format!("the {moment} hook {name} is gone from rollout {rollout}"), consent);
            }
            Some(after) if is_truncated(settings, &after.settings) => {
                let text = format!("the {moment} hook {name} of rollout {rollout} has lost an argument");
                guards.add(id, text, Consent::NeedsRemoved);
            }
            Some(_) => {}
        }
    }
}

/// Adds a line for each hook that is new or has changed.
pub(super) fn describe(old: &MethodSpecSummary, new: &MethodSpecSummary, title: &str, lines: &mut Vec<String>) {
    let counterparts = hook_counterparts(old, new);
    for (index, hook) in new.hooks.iter().enumerate() {
        let HookSpecSummary { name, moment, .. } = hook;
        match counterparts.iter().position(|counterpart| *counterpart == Some(index)).map(|index| &old.hooks[index]) {
            None => lines.push(format!("{title}: the {moment} hook {name} is added")),
            Some(before) if before.name != *name => {
                lines.push(format!("{title}: the {moment} hook {} is renamed to {name}", before.name));
            }
            Some(before) if before != hook => lines.push(format!("{title}: the {moment} hook {name} has changed")),
            Some(_) => {}
        }
    }
    if !counterparts.iter().flatten().is_sorted() {
        lines.push(format!("{title}: the hooks are in another order"));
    }
}
