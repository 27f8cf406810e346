//! Compares `blocked` and `follow` before and after an edit.

use super::{
    Consent, GuardCollector, MethodSpecSummary, RolloutSpecSummary, describe::describe_settings,
    rollout_guards::compare_settings, summary::is_truncated,
};
use crate::domain::types::names::short_list;

/// An item of `blocked` that a wider item replaces is no loss.
pub(super) fn compare_blocked(old: &RolloutSpecSummary, new: &RolloutSpecSummary, guards: &mut GuardCollector<'_>) {
    let rollout = guards.rollout;
    for range in old.blocked.iter().filter(|range| !new.blocked.iter().any(|other| other.covers(range))) {
        let text = format!("rollout {rollout} no longer blocks {range}");
        guards.add(format!("blocked/{rollout}"), text, Consent::NeedsRemoved);
    }
}

pub(super) fn compare(old: &MethodSpecSummary, new: &MethodSpecSummary, guards: &mut GuardCollector<'_>) {
    let (Some(before), Some(after)) = (&old.follow, &new.follow) else { return };
    let rollout = guards.rollout;
    let id = format!("follow/{rollout}");
    compare_settings(&before.settings, &after.settings, rollout.as_str(), &format!("rollout {rollout}"), guards);
    if is_truncated(&before.affixes, &after.affixes) {
        let text = format!("`follow` of rollout {rollout} has lost its prefix or suffix");
        guards.add(id.clone(), text, Consent::NeedsRemoved);
    }
    if !before.range.covers(&after.range) && after.range.covers(&before.range) {
        let may_be_cut = after.ends_file && before.range.to_string().starts_with(&after.range.to_string());
        let text = format!("rollout {rollout}: range widens from {} to {}", before.range, after.range);
        guards.add(id, text, if may_be_cut { Consent::NeedsRemoved } else { Consent::Given });
    }
}

pub(super) fn describe_blocked(
    old: &RolloutSpecSummary,
    new: &RolloutSpecSummary,
    title: &str,
    lines: &mut Vec<String>,
) {
    let added: Vec<_> = new.blocked.iter().filter(|range| !old.blocked.contains(range)).collect();
    if !added.is_empty() {
        lines.push(format!("{title} blocks {}", short_list(added)));
    }
}

/// Describes a change of the version, or of where the versions come from.
pub(super) fn describe(old: &MethodSpecSummary, new: &MethodSpecSummary, title: &str, lines: &mut Vec<String>) {
    if old.follow.is_none() && new.follow.is_none() && old.version != new.version {
        lines.push(format!("{title}: version changes from {} to {}", old.version, new.version));
    } else if old.version_text() != new.version_text() {
        lines.push(format!("{title} takes {} in place of {}", new.version_text(), old.version_text()));
    }
    let (Some(before), Some(after)) = (&old.follow, &new.follow) else { return };
    describe_settings(&before.settings, &after.settings, title, lines);
    if before.affixes != after.affixes {
        lines.push(format!("{title}: the prefix or suffix of `follow` has changed"));
    }
}
