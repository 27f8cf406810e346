//! Resolves a rollout's hooks: validates them, and makes their paths absolute.

use std::{path::PathBuf, time::Duration};

use super::{
    diagnostics::{DiagnosticCollector, FieldPath, UniqueNames},
    rollouts::value_or,
};
use crate::{
    config::file::hooks::{HookEntry, HookLists},
    drivers::DriverSpec,
    hooks::{DEFAULT_TIMEOUT, HookAction, HookSpec},
    schema::paths::resolve_path,
};

/// Returns the hooks in the order in which they run. `parent` is the rollout or the override that has the `hooks`, and
/// `drivers` are those that the hooks are used with.
pub(super) fn resolve(
    parent: &FieldPath<'_>,
    lists: Option<&HookLists>,
    drivers: &[&DriverSpec],
    diagnostics: &mut DiagnosticCollector,
) -> Vec<HookSpec<PathBuf>> {
    // A Job needs a namespace of its own if any target has none, and the empty text sorts first.
    let namespace = drivers.iter().map(|driver| driver.driver().target().namespace).min().unwrap_or_default();
    let mut names = UniqueNames::new("hook");
    let mut hooks = Vec::new();
    for (moment, entries) in lists.into_iter().flat_map(HookLists::by_moment) {
        for (index, entry) in entries.unwrap_or_default().iter().enumerate() {
            let field = parent.child("hooks").item(&moment.to_string(), index);
            names.insert(&entry.name, &field, diagnostics);
            let timeout = value_or(entry.timeout, DEFAULT_TIMEOUT);
            if timeout == Duration::ZERO {
                diagnostics.error(&field.child("timeout"), "a timeout of 0 leaves the hook no time to run");
            }
            let Some(action) = resolve_action(&field, entry, diagnostics) else { continue };
            let hook = HookSpec { name: entry.name.clone(), moment, timeout, action };
            if diagnostics.is_offline && matches!(hook.action, HookAction::Job(_)) {
                hooks.push(hook);
                continue;
            }
            match (hook.load(&hooks, &namespace), &hook.action) {
                (Ok(_), _) => {}
                (Err(error), HookAction::Program { .. }) => diagnostics.error(&field.child("run"), error),
                // Preflight reads the manifest again, so in the daemon a bad one blocks only its own rollout.
                (Err(error), HookAction::Job(_)) => diagnostics.error_if_strict(&field.child("job"), error),
            }
            hooks.push(hook);
        }
    }
    hooks
}

fn resolve_action(
    field: &FieldPath<'_>,
    entry: &HookEntry,
    diagnostics: &mut DiagnosticCollector,
) -> Option<HookAction<PathBuf>> {
    let folder = &field.document.folder;
    match (&entry.run, &entry.job) {
        (Some(argv), None) if argv.first().is_some_and(|program| !program.is_empty()) => {
            return Some(HookAction::Program { argv: argv.clone(), folder: folder.clone() });
        }
        (None, Some(path)) => return Some(HookAction::Job(resolve_path(folder, path))),
        (Some(_), None) => {
            diagnostics.error(&field.child("run"), "list the program and its arguments, as in [./smoke, \"{{ to }}\"]");
        }
        (None, None) | (Some(_), Some(_)) => {
            diagnostics.error(field, format!("hook {} needs exactly one of `run` and `job`", entry.name));
        }
    }
    None
}
