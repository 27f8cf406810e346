//! Reads one YAML or JSON file within stated limits, and finds the line of a key.

use std::{
    cell::OnceCell,
    fmt,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::{Error, Spanned, UserMessageFormatter};

use super::diagnostic::{Diagnostic, suggest};

/// Room for more than 50,000 clusters with ten labels each, written out or through aliases.
const MAX_BYTES: u64 = 32 << 20;
const MAX_NODES: usize = 2_000_000;

const BLANK: &str = "this is blank; give it a value, or take it out";

fn options() -> serde_saphyr::Options {
    let mut budget = serde_saphyr::Budget::default();
    budget.max_nodes = MAX_NODES;
    budget.max_events = 2 * MAX_NODES;
    budget.max_aliases = MAX_NODES;
    budget.max_anchors = MAX_NODES;
    budget.max_merge_keys = MAX_NODES;
    // One anchor for all clusters is what a large fleet file looks like.
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = MAX_NODES;
    options.with_snippet = false;
    options
}

/// For reading with no types at hand, where a hash such as `11e4567` would be refused as too large a number.
pub fn untyped_options() -> serde_saphyr::Options {
    let mut options = options();
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    options
}

pub struct YamlFile {
    pub path: PathBuf,
    text: String,
    /// Built only when there is a mistake to locate.
    outline: OnceCell<Vec<Outline>>,
}

impl YamlFile {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn read(path: &Path) -> Result<Self, Diagnostic> {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| Diagnostic::in_file(path, format!("cannot read the fleet file: {error}")))?;
        if bytes.len() as u64 > MAX_BYTES {
            return Err(Diagnostic::in_file(
                path,
                format!("it is over the limit of {} MiB; split it into a folder of files", MAX_BYTES >> 20),
            ));
        }
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        if let Some(at) = text.find(['\0', char::REPLACEMENT_CHARACTER]).filter(|_| malformed || text.contains('\0')) {
            let line = Some(text[..at].matches('\n').count() as u64 + 1);
            return Err(Diagnostic {
                line,
                ..Diagnostic::in_file(path, "this is not UTF-8, nor UTF-16 with a byte order mark; save it as UTF-8")
            });
        }
        Ok(Self { path: path.to_owned(), text: text.into_owned(), outline: OnceCell::new() })
    }

    /// One value for each document that is not empty.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<Vec<T>, Diagnostic> {
        // First the syntax and the limits alone, so that an alias bomb is called by its name.
        serde_saphyr::from_multiple_with_options::<IgnoredAny>(&self.text, untyped_options())
            .map_err(|error| self.explain(&error, false))?;
        serde_saphyr::from_multiple_with_options(&self.text, options()).map_err(|error| self.explain(&error, true))
    }

    fn explain(&self, error: &Error, well_formed: bool) -> Diagnostic {
        let place = error
            .locations()
            .map(|places| places.defined_location)
            .or(error.location())
            .filter(|place| place.line() > 0);
        let mut cause = error.without_snippet();
        while let Error::AliasError { error, .. } = cause {
            cause = error.without_snippet();
        }
        let message = match cause {
            Error::SerdeUnknownField { field, expected, .. } => {
                format!("unknown key `{field}`; {}", suggest(field, expected))
            }
            Error::SerdeUnknownVariant { variant, expected, .. } => {
                format!("`{variant}` is not known here; {}", suggest(variant, expected))
            }
            Error::SerdeMissingField { field, .. } => format!("the key `{field}` is missing; add it"),
            Error::NullIntoString { .. } => BLANK.to_owned(),
            Error::Budget { .. }
            | Error::AliasReplayLimitExceeded { .. }
            | Error::AliasReplayStackDepthExceeded { .. } => {
                format!(
                    "with its aliases expanded, the file is over the limit of {MAX_NODES} values, 64 MiB or 64 levels"
                )
            }
            other => {
                let text = other.render_with_formatter(&UserMessageFormatter);
                let text = text.rsplit_once(" at line ").map_or(text.as_str(), |(text, _)| text);
                let first = place.map_or(0, |place| place.line() as usize - 1);
                let line = self.text.lines().nth(first).unwrap_or_default();
                // The parser may blame the line before the tab.
                let tabbed =
                    self.text.lines().skip(first).take(2).position(|it| it.trim_start_matches(' ').starts_with('\t'));
                if let Some(offset) = tabbed.filter(|_| !well_formed) {
                    let problem = Diagnostic::in_file(&self.path, "YAML cannot be indented with tabs; use spaces");
                    return Diagnostic { line: Some((first + offset) as u64 + 1), ..problem };
                }
                let pasted = self
                    .text
                    .lines()
                    .take(first + 2)
                    .position(|it| it.split('#').next().is_some_and(|it| it.contains('\u{a0}')));
                if let Some(index) = pasted.filter(|_| !well_formed) {
                    let problem =
                        Diagnostic::in_file(&self.path, "this line has a no-break space (U+00A0); use a plain one");
                    return Diagnostic { line: Some(index as u64 + 1), ..problem };
                }
                match () {
                    () if well_formed
                        && line.trim_end().ends_with(':')
                        && ["bool", "sequence"].iter().any(|kind| text.contains(kind)) =>
                    {
                        BLANK.to_owned()
                    }
                    () if well_formed && line.trim() == "-" => BLANK.to_owned(),
                    () if text.contains("expected sequence") => {
                        "this has to be a list; write it in brackets, as in [a, b]".to_owned()
                    }
                    () if text.contains("expected ':'") => format!("{text}; a colon needs a space after it"),
                    () if line.starts_with("```") => "this is a Markdown fence; take it out".to_owned(),
                    () if line.contains(": {{") => format!("{text}; a value that starts with `{{{{` needs quotes"),
                    () => text.to_owned(),
                }
            }
        };
        let position = place.filter(|_| well_formed).map(|place| (place.line(), place.column()));
        let key =
            position.and_then(|position| self.outline().iter().rev().find_map(|outline| outline.key_at(position)));
        let mut key = key.unwrap_or_default();
        if let Error::SerdeMissingField { field, .. } = cause {
            // The place is that of a key beside the missing one.
            key = format!(
                "{}.{field}",
                key.rsplit_once('.').filter(|_| !key.ends_with(']')).map_or(key.as_str(), |(parent, _)| parent)
            );
        }
        Diagnostic {
            file: self.path.clone(),
            line: place.map(|place| place.line()),
            key: key.trim_start_matches('.').to_owned(),
            message,
        }
    }

    fn outline(&self) -> &[Outline] {
        self.outline
            .get_or_init(|| serde_saphyr::from_multiple_with_options(&self.text, untyped_options()).unwrap_or_default())
    }

    /// A problem at `key`, such as `clusters[2].name`, or at as much of it as the document has.
    pub fn diagnostic(&self, document: usize, key: &str, message: impl ToString) -> Diagnostic {
        let mut steps =
            key.split_inclusive(']').flat_map(|part| part.split(['.', '['])).filter(|step| !step.is_empty());
        let (mut outline, mut line) = (self.outline().get(document), None);
        while let Some(entry) = steps.next().and_then(|step| outline?.0.iter().find(|entry| entry.step[1..] == *step)) {
            (outline, line) = (Some(&entry.inner), Some(entry.position.0));
        }
        Diagnostic { file: self.path.clone(), line, key: key.to_owned(), message: message.to_string() }
    }
}

/// A document's keys and items, each with its line and column.
#[derive(Default)]
struct Outline(Vec<Entry>);

struct Entry {
    /// `.key` or `[index]`.
    step: String,
    position: (u64, u64),
    inner: Outline,
}

impl Outline {
    fn key_at(&self, position: (u64, u64)) -> Option<String> {
        let entry = self.0.iter().filter(|entry| entry.position <= position).max_by_key(|entry| entry.position)?;
        Some(format!("{}{}", entry.step, entry.inner.key_at(position).unwrap_or_default()))
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OutlineVisitor)
    }
}

struct OutlineVisitor;

macro_rules! leaves {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self $(, _: $kind)?) -> Result<Outline, E> {
            Ok(Outline::default())
        })*
    };
}

impl<'de> Visitor<'de> for OutlineVisitor {
    type Value = Outline;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    leaves!(
        visit_unit(),
        visit_none(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Outline, A::Error> {
        let mut entries = Vec::new();
        while let Some(item) = items.next_element::<Spanned<Outline>>()? {
            let position = (item.referenced.line(), item.referenced.column());
            entries.push(Entry { step: format!("[{}]", entries.len()), position, inner: item.value });
        }
        Ok(Outline(entries))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Outline, A::Error> {
        let mut entries = Vec::new();
        while let Some((key, inner)) = map.next_entry::<Spanned<String>, Outline>()? {
            entries.push(Entry {
                step: format!(".{}", key.value),
                position: (key.defined.line(), key.defined.column()),
                inner,
            });
        }
        Ok(Outline(entries))
    }
}
