//! Mistakes in the fleet file, worded for the person who has to mend them.

use std::{fmt, path::PathBuf};

use crate::domain::types::{names::short_list, wait::one_line};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<u64>,
    /// Such as `rollouts[0].selector`.
    pub key: String,
    pub message: String,
}

impl Diagnostic {
    pub fn in_file(file: impl Into<PathBuf>, message: impl ToString) -> Self {
        Self { file: file.into(), line: None, key: String::new(), message: message.to_string() }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let key = if self.key.is_empty() { String::new() } else { format!("{}: ", self.key) };
        write!(f, "{}{line}: {}", self.file.display(), one_line(&format!("{key}{}", self.message)))
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub struct Diagnostics(pub Vec<Diagnostic>);

/// More would be the same mistake over again, in a generated file.
pub const MAX_DIAGNOSTICS: usize = 20;

impl From<Diagnostic> for Diagnostics {
    fn from(problem: Diagnostic) -> Self {
        Self(vec![problem])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

/// The likely fix for a name that is not one of `known`.
pub fn suggest(written: &str, known: &[&str]) -> String {
    let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&written.to_lowercase(), &name.to_lowercase());
    match known.iter().map(|name| (likeness(name), name)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((likeness, name)) if likeness >= 0.6 => format!("did you mean `{name}`?"),
        _ if known.len() <= 25 && !known.is_empty() => format!("choose from: {}", known.join(", ")),
        _ => format!("choose from: {}", short_list(known)),
    }
}
