//! Errors and warnings in the fleet file, each with its file, line and key.

use std::{fmt, path::PathBuf};

use crate::domain::types::{names::short_list, wait::one_line};

/// The most diagnostics to report. In a generated file, more would only repeat the same error.
pub const MAX_DIAGNOSTICS: usize = 20;

/// How similar a name must be, from 0 to 1, to be suggested as the intended name.
const MIN_SIMILARITY: f64 = 0.6;

/// The most names to list in full when no name is similar.
const MAX_CHOICES: usize = 25;

/// One error or warning. It is displayed as `file:line: key: message`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<u64>,
    /// The path of the key, such as `rollouts[0].selector`. Empty if the diagnostic is not about one key.
    pub key: String,
    pub message: String,
}

impl Diagnostic {
    /// A diagnostic about a whole file.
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

/// The errors that keep a fleet from loading. They are displayed one to a line.
#[derive(Clone, Debug, thiserror::Error)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl From<Diagnostic> for Diagnostics {
    fn from(diagnostic: Diagnostic) -> Self {
        Self(vec![diagnostic])
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Diagnostic::to_string).collect::<Vec<_>>().join("\n"))
    }
}

/// The fix for a name that is not in `known`: the most similar name, or else a list of the known names.
pub fn suggest(written: &str, known: &[&str]) -> String {
    let similarity = |name: &str| strsim::normalized_damerau_levenshtein(&written.to_lowercase(), &name.to_lowercase());
    match known.iter().map(|name| (similarity(name), name)).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((similarity, name)) if similarity >= MIN_SIMILARITY => format!("did you mean `{name}`?"),
        Some(_) if known.len() <= MAX_CHOICES => format!("choose from: {}", known.join(", ")),
        _ => format!("choose from: {}", short_list(known)),
    }
}
