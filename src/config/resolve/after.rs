//! Resolves and validates a rollout's `after`.

use std::collections::HashSet;

use super::{
    diagnostics::{DiagnosticCollector, FieldPath},
    validate_rollout_names,
};
use crate::{config::file::rollout::RolloutEntry, domain::spec::after::EarlierRollout};

pub(super) fn resolve(entry: &RolloutEntry) -> Vec<EarlierRollout> {
    let items = entry.after.iter().flatten();
    items.map(|item| EarlierRollout { name: item.rollout.as_str().into(), scope: item.scope }).collect()
}

fn names(entry: &RolloutEntry) -> Vec<String> {
    entry.after.iter().flatten().map(|item| item.rollout.clone()).collect()
}

/// Checks that `after` names existing rollouts, gives each one scope, and does not lead back to this rollout.
pub(super) fn validate(
    field: &FieldPath<'_>,
    entry: &RolloutEntry,
    all_entries: &[(FieldPath<'_>, &RolloutEntry)],
    diagnostics: &mut DiagnosticCollector,
) {
    let field = field.child("after");
    let known: Vec<_> = all_entries.iter().map(|(_, entry)| entry.name.as_str()).collect();
    validate_rollout_names(&field, &names(entry), &known, diagnostics);

    let items = entry.after.as_deref().unwrap_or_default();
    for (index, item) in items.iter().enumerate() {
        if items[..index].iter().any(|other| other.rollout == item.rollout && other.scope != item.scope) {
            diagnostics.error(&field, format!("rollout {} is listed with two scopes; keep one", item.rollout));
        }
    }

    let mut predecessors = HashSet::new();
    let mut to_visit = names(entry);
    while let Some(name) = to_visit.pop() {
        if !predecessors.insert(name.clone()) {
            continue;
        }
        for (_, other) in all_entries.iter().filter(|(_, other)| other.name == name) {
            to_visit.extend(names(other));
        }
    }
    if predecessors.contains(&entry.name) {
        diagnostics
            .error(&field, format!("rollout {} would come after itself; break the cycle in `after`", entry.name));
    }
}
