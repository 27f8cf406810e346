//! Reads one YAML or JSON file within size limits, and turns parser errors into diagnostics with a line and a key.

use std::{
    cell::OnceCell,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde_saphyr::{Error, UserMessageFormatter};

use super::{
    diagnostic::{Diagnostic, suggest},
    key_index::KeyIndex,
};

/// These limits leave room for more than 50,000 clusters with ten labels each, written out or through aliases.
const MAX_BYTES: u64 = 32 << 20;
const MAX_NODES: usize = 2_000_000;

const BLANK_VALUE: &str = "the value is blank; give a value, or remove the line";

fn options() -> serde_saphyr::Options {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_nodes = MAX_NODES;
    budget.max_events = 2 * MAX_NODES;
    budget.max_aliases = MAX_NODES;
    budget.max_anchors = MAX_NODES;
    budget.max_merge_keys = MAX_NODES;
    // A large fleet file typically has one anchor, and an alias of it in every cluster.
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_NODES;
    options.with_snippet = false;
    options
}

/// Options for parsing without a target type, where a hash such as `11e4567` would be refused as too large a number.
pub fn untyped_options() -> serde_saphyr::Options {
    let mut options = options();
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    options
}

/// The text of one file, which may have several YAML documents.
pub struct YamlFile {
    pub path: PathBuf,
    /// The folder in which a relative `path` starts. Empty for the working directory.
    pub base: PathBuf,
    text: String,
    /// The key index of each document. It is built only when a diagnostic needs a line or a key.
    key_indexes: OnceCell<Vec<KeyIndex>>,
}

/// The pass of [`YamlFile::parse`] that failed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ParsePass {
    /// The file is not well-formed YAML, or is over a limit.
    Syntax,
    /// The YAML does not fit the target type.
    Types,
}

impl YamlFile {
    pub fn text(&self) -> &str {
        &self.text
    }

    /// Reads a file in UTF-8, or in UTF-16 with a byte order mark. Blocks.
    pub fn read(path: &Path) -> Result<Self, Diagnostic> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Diagnostic::in_file(path, format!("cannot read the fleet file: {error}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            let message =
                format!("the file is over the limit of {} MiB; split it into a folder of files", MAX_BYTES >> 20);
            return Err(Diagnostic::in_file(path, message));
        }
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        // UTF-16 without a byte order mark decodes as UTF-8 with NUL characters.
        if (is_malformed || text.contains('\0'))
            && let Some(offset) = text.find(['\0', char::REPLACEMENT_CHARACTER])
        {
            let line = text[..offset].matches('\n').count() as u64 + 1;
            let message = "the file is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8";
            return Err(Diagnostic { line: Some(line), ..Diagnostic::in_file(path, message) });
        }
        Ok(Self::from_text(path.to_owned(), Path::new(""), text.into_owned()))
    }

    pub fn from_text(path: PathBuf, base: &Path, text: String) -> Self {
        Self { path, base: base.to_owned(), text, key_indexes: OnceCell::new() }
    }

    /// Returns one value for each document that is not empty.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, Diagnostic> {
        // The first pass checks only syntax and limits, so that an alias bomb is not reported as a type error.
        serde_saphyr::from_multiple_with_options::<IgnoredAny>(&self.text, untyped_options())
            .map_err(|error| self.explain(&error, ParsePass::Syntax))?;
        serde_saphyr::from_multiple_with_options(&self.text, options())
            .map_err(|error| self.explain(&error, ParsePass::Types))
    }

    /// A diagnostic for `key`, such as `clusters[2].name`. If the key is missing, the line is that of its parent.
    pub fn diagnostic(&self, document: usize, key: &str, message: impl ToString) -> Diagnostic {
        let line = self.key_indexes().get(document).and_then(|index| index.line_of(key));
        Diagnostic { file: self.path.clone(), line, key: key.to_owned(), message: message.to_string() }
    }

    fn key_indexes(&self) -> &[KeyIndex] {
        self.key_indexes
            .get_or_init(|| serde_saphyr::from_multiple_with_options(&self.text, untyped_options()).unwrap_or_default())
    }

    /// Rewords a parser's error for users, and adds its line and key.
    fn explain(&self, error: &Error, pass: ParsePass) -> Diagnostic {
        // An error inside an alias is reported where the anchor is defined.
        let location = error.locations().map(|locations| locations.defined_location).or(error.location());
        let position = location.map(|location| (location.line(), location.column())).filter(|(line, _)| *line > 0);
        let mut cause = error.without_snippet();
        while let Error::AliasError { error, .. } = cause {
            cause = error.without_snippet();
        }
        let mut key = match position {
            Some(position) if pass == ParsePass::Types => self.key_at(position),
            _ => String::new(),
        };
        let message = match cause {
            // A driver or a check is chosen by a key, which to the parser is the name of a variant.
            Error::SerdeUnknownVariant { variant, expected, .. } if key.ends_with(&format!(".{variant}")) => {
                format!("unknown key `{variant}`; {}", suggest(variant, expected))
            }
            Error::SerdeUnknownField { field, expected, .. } => {
                format!("unknown key `{field}`; {}", suggest(field, expected))
            }
            Error::SerdeUnknownVariant { variant, expected, .. } => {
                format!("unknown value `{variant}`; {}", suggest(variant, expected))
            }
            Error::SerdeMissingField { field, .. } => format!("the key `{field}` is missing; add it"),
            Error::NullIntoString { .. } => BLANK_VALUE.to_owned(),
            Error::Budget { .. }
            | Error::AliasReplayLimitExceeded { .. }
            | Error::AliasReplayStackDepthExceeded { .. } => {
                format!(
                    "with its aliases expanded, the file is over the limit of {MAX_NODES} values, 64 MiB or 64 levels"
                )
            }
            other => {
                let line_index = position.map_or(0, |(line, _)| line as usize - 1);
                if pass == ParsePass::Syntax
                    && let Some(diagnostic) = self.find_invalid_whitespace(line_index)
                {
                    return diagnostic;
                }
                let message = other.render_with_formatter(&UserMessageFormatter);
                let message = message.rsplit_once(" at line ").map_or(message.as_str(), |(message, _)| message);
                add_hint(message, self.text.lines().nth(line_index).unwrap_or_default(), pass)
            }
        };
        if let Error::SerdeMissingField { field, .. } = cause {
            key = missing_key_path(&key, field);
        }
        Diagnostic {
            file: self.path.clone(),
            line: position.map(|(line, _)| line),
            key: key.trim_start_matches('.').to_owned(),
            message,
        }
    }

    fn key_at(&self, position: (u64, u64)) -> String {
        self.key_indexes().iter().rev().find_map(|index| index.key_at(position)).unwrap_or_default()
    }

    /// Finds a tab or a no-break space that may have caused the syntax error on the line with `line_index`.
    fn find_invalid_whitespace(&self, line_index: usize) -> Option<Diagnostic> {
        let on_line = |index: usize, message: &str| Diagnostic {
            line: Some(index as u64 + 1),
            ..Diagnostic::in_file(&self.path, message)
        };
        // The parser may blame the line before the tab.
        let has_tab = |line: &str| line.trim_start_matches(' ').starts_with('\t');
        if let Some(offset) = self.text.lines().skip(line_index).take(2).position(has_tab) {
            return Some(on_line(line_index + offset, "YAML cannot be indented with tabs; use spaces"));
        }
        let has_no_break_space = |line: &str| line.split('#').next().is_some_and(|code| code.contains('\u{a0}'));
        let index = self.text.lines().take(line_index + 2).position(has_no_break_space)?;
        Some(on_line(index, "this line has a no-break space (U+00A0); use a plain space"))
    }
}

/// Replaces or extends the parser's `message` if `line` shows a common error.
fn add_hint(message: &str, line: &str, pass: ParsePass) -> String {
    let is_blank_key = line.trim_end().ends_with(':') && (message.contains("bool") || message.contains("sequence"));
    let is_blank_item = line.trim() == "-";
    if pass == ParsePass::Types && (is_blank_key || is_blank_item) {
        BLANK_VALUE.to_owned()
    } else if message.contains("expected sequence") {
        "the value has to be a list; write it in brackets, as in [a, b]".to_owned()
    } else if message.contains("after enum variant value") {
        "a driver or a check is a single key; write its other keys inside that one, as in `http: {url: …, when: […]}`"
            .to_owned()
    } else if message.contains("expected ':'") {
        format!("{message}; a colon needs a space after it")
    } else if line.starts_with("```") {
        "this line is a Markdown code fence; remove it".to_owned()
    } else if line.contains(": {{") {
        format!("{message}; a value that starts with `{{{{` needs quotes")
    } else {
        message.to_owned()
    }
}

/// The path of a missing `field`. The parser reports it at a sibling key, or at the list item that lacks it.
fn missing_key_path(reported_key: &str, field: &str) -> String {
    let parent = match reported_key.rsplit_once('.') {
        Some((parent, _)) if !reported_key.ends_with(']') => parent,
        _ => reported_key,
    };
    format!("{parent}.{field}")
}
