//! Collects errors and warnings while a fleet is resolved, each at the field that caused it.

use std::{collections::HashMap, fmt};

use super::FleetDocument;
use crate::{
    domain::types::names::is_label_value,
    schema::diagnostic::{Diagnostic, MAX_DIAGNOSTICS},
};

/// The syntax of names and of label values, worded for messages.
pub(super) const LABEL_SYNTAX: &str = "up to 63 letters, digits, `-`, `_` and `.`, with a letter or digit at each end";

/// A field in one document of the fleet, such as `rollouts[0].selector`.
#[derive(Clone)]
pub(super) struct FieldPath<'a> {
    pub document: &'a FleetDocument<'a>,
    pub path: String,
}

impl FieldPath<'_> {
    pub fn child(&self, key: impl fmt::Display) -> Self {
        Self { document: self.document, path: format!("{}.{key}", self.path) }
    }

    /// The item at `index` of the list under `key`.
    pub fn item(&self, key: &str, index: usize) -> Self {
        self.child(format_args!("{key}[{index}]"))
    }

    fn diagnostic(&self, message: impl ToString) -> Diagnostic {
        self.document.file.diagnostic(self.document.index, &self.path, message)
    }

    /// `file:line`, for a message about another field that refers to this field.
    pub fn file_and_line(&self) -> String {
        let diagnostic = self.diagnostic("");
        format!("{}:{}", diagnostic.file.display(), diagnostic.line.unwrap_or(1))
    }
}

/// The errors and warnings found so far. Any error keeps the fleet from loading.
#[derive(Default)]
pub(super) struct DiagnosticCollector {
    /// Set for `fleetup check`. See [`Self::error_if_strict`].
    pub is_strict: bool,
    /// Set for files under review, which must not make fleetup read a path or a variable.
    pub is_offline: bool,
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<String>,
}

impl DiagnosticCollector {
    pub fn is_full(&self) -> bool {
        self.errors.len() >= MAX_DIAGNOSTICS
    }

    pub fn error(&mut self, field: &FieldPath<'_>, message: impl ToString) {
        if !self.is_full() {
            self.errors.push(field.diagnostic(message));
        }
    }

    /// An error in `fleetup check`, and otherwise a warning.
    ///
    /// This is for a missing kubeconfig or context, which should block only its own clusters in the daemon.
    pub fn error_if_strict(&mut self, field: &FieldPath<'_>, message: impl ToString) {
        if self.is_strict {
            self.error(field, message);
        } else if self.warnings.len() < MAX_DIAGNOSTICS {
            self.warn(field, message);
        }
    }

    pub fn warn(&mut self, field: &FieldPath<'_>, message: impl ToString) {
        self.warnings.push(field.diagnostic(message).to_string());
    }
}

/// Validates the names of one kind of entry, such as windows, and reports duplicates.
pub(super) struct UniqueNames<'a> {
    kind: &'static str,
    seen: HashMap<String, FieldPath<'a>>,
}

impl<'a> UniqueNames<'a> {
    pub fn new(kind: &'static str) -> Self {
        Self { kind, seen: HashMap::new() }
    }

    pub fn insert(&mut self, name: &str, entry: &FieldPath<'a>, diagnostics: &mut DiagnosticCollector) {
        let field = entry.child("name");
        if name.is_empty() || !is_label_value(name) {
            diagnostics.error(&field, format!("invalid {} name {name:?}; use {LABEL_SYNTAX}", self.kind));
        }
        if let Some(other) = self.seen.insert(name.to_owned(), field.clone()) {
            diagnostics.error(&field, duplicate_name_message(self.kind, name, &other));
        }
    }
}

pub(super) fn duplicate_name_message(kind: &str, name: &str, other: &FieldPath<'_>) -> String {
    format!("duplicate {kind} name {name:?}, also used at {}; rename one of them", other.file_and_line())
}
