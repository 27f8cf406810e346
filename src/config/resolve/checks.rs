//! Resolves a rollout's checks: validates them, makes their paths absolute, and gives them unique names.

use std::collections::HashMap;

use super::diagnostics::{DiagnosticCollector, FieldPath};
use crate::{checks::CheckSpec, schema::paths::resolve_path};

/// Resolves the checks of all rollouts, and remembers them by name.
///
/// A cluster has one set of conditions for each check name, so different checks must not share a name.
#[derive(Default)]
pub(super) struct CheckResolver<'a> {
    by_name: HashMap<String, (CheckSpec, FieldPath<'a>)>,
}

impl<'a> CheckResolver<'a> {
    /// `parent` is the rollout or the override that has the `checks`.
    pub fn resolve(
        &mut self,
        parent: &FieldPath<'a>,
        checks: &[CheckSpec],
        diagnostics: &mut DiagnosticCollector,
    ) -> Vec<CheckSpec> {
        let mut resolved = Vec::new();
        for (index, spec) in checks.iter().enumerate() {
            let field = parent.item("checks", index).child(<&str>::from(spec));
            let mut spec = spec.clone();
            spec.check_mut().resolve_paths(&|path| resolve_path(&field.document.folder, path));
            if let Err(error) = spec.check().validate() {
                diagnostics.error(&field.child(error.key.unwrap_or_default()), error.message);
            }
            if spec.check().when().is_some_and(<[_]>::is_empty) {
                let message = "`when` is empty, so this check would never apply; add items, or remove the key";
                diagnostics.error(&field.child("when"), message);
            }
            self.make_name_unique(&mut spec, &field, diagnostics);
            resolved.push(spec);
        }
        resolved
    }

    /// If a different check has the same name, numbers a default name, and reports a name that the user chose.
    fn make_name_unique(&mut self, spec: &mut CheckSpec, field: &FieldPath<'a>, diagnostics: &mut DiagnosticCollector) {
        let base_name = spec.check().name().to_owned();
        let has_explicit_name = spec.check_mut().name_mut().is_some();
        for number in 2.. {
            let (other, other_field) =
                self.by_name.entry(spec.check().name().to_owned()).or_insert((spec.clone(), field.clone()));
            if other == spec {
                return;
            }
            if has_explicit_name {
                let message = format!(
                    "duplicate check name {base_name:?}, also used by a different check at {}; set another `name`",
                    other_field.file_and_line()
                );
                diagnostics.error(&field.child("name"), message);
                return;
            }
            *spec.check_mut().name_mut() = Some(format!("{base_name}-{number}").into());
        }
    }
}
