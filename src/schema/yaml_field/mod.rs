//! Reads one value of a YAML file, or replaces it and changes no other byte.

mod path;
#[cfg(test)]
mod tests;
mod tree;

use std::{ops::Range, sync::LazyLock};

use regex::Regex;
use serde_saphyr::granit_parser::ScalarStyle;

pub use self::path::{DocumentChoice, YamlPath};
use self::{
    path::PathStep,
    tree::{NodeContent, YamlNode, YamlTree},
};
use crate::domain::types::names::short_list;

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Why a path leads to no single value that can be replaced.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum YamlFieldError {
    #[error("the file is not UTF-8")]
    Encoding,
    #[error("the file is not valid YAML, at line {line}")]
    Syntax { line: usize },
    #[error("none of the file's {count} documents is the one that `document` names")]
    NoDocument { count: usize },
    #[error("the path matches nothing; where it ends, the keys are: {keys}")]
    NoMatch { keys: String },
    #[error("the path matches {count} values; make it more exact, or set `document`")]
    SeveralMatches { count: usize },
    #[error("an anchor or an alias shares the value with other places, so it cannot be changed alone")]
    Shared,
    #[error("the value is a map, a list, a block of text or empty, and not a version")]
    NotOneLine,
    #[error("the value cannot be replaced without changing something else")]
    SideEffect,
}

/// One value in a YAML file.
#[derive(Clone, Debug, PartialEq)]
pub struct YamlField {
    pub path: YamlPath,
    /// Without this, the path must match in exactly one document.
    pub document: Option<DocumentChoice>,
}

/// The scalar that a [`YamlField`] has matched.
struct FoundScalar<'a> {
    text: &'a str,
    style: ScalarStyle,
    bytes: Range<usize>,
}

/// The file's byte order mark, if it has one, and the text after it.
fn split_text(file: &[u8]) -> Result<(&str, &str), YamlFieldError> {
    let text = str::from_utf8(file).map_err(|_| YamlFieldError::Encoding)?;
    Ok(text.split_at(if text.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 }))
}

impl YamlField {
    pub fn read(&self, file: &[u8]) -> Result<String, YamlFieldError> {
        Ok(self.find(&YamlTree::parse(split_text(file)?.1)?)?.text.to_owned())
    }

    /// The file with `value` in place of the field's value, in the same style of quotes where that keeps it a string.
    pub fn replace(&self, file: &[u8], value: &str) -> Result<Vec<u8>, YamlFieldError> {
        let (mark, text) = split_text(file)?;
        let before = YamlTree::parse(text)?;
        let found = self.find(&before)?;
        let (head, tail) =
            text.get(..found.bytes.start).zip(text.get(found.bytes.end..)).ok_or(YamlFieldError::SideEffect)?;
        let edited = format!("{head}{}{tail}", write_scalar(value, &found));

        let after = YamlTree::parse(&edited).map_err(|_| YamlFieldError::SideEffect)?;
        let [old_texts, new_texts] = [&before, &after].map(|tree| {
            let mut texts = Vec::new();
            tree.documents.iter().for_each(|document| document.collect_texts(&mut texts));
            texts
        });
        let changed = old_texts.iter().zip(&new_texts).filter(|(old, new)| old != new).count();
        if old_texts.len() != new_texts.len() || changed > 1 || self.find(&after)?.text != value {
            return Err(YamlFieldError::SideEffect);
        }
        Ok([mark, &edited].concat().into_bytes())
    }

    fn is_chosen(&self, position: usize, document: &YamlNode) -> bool {
        match &self.document {
            None => true,
            Some(DocumentChoice::Position(wanted)) => position == *wanted,
            Some(DocumentChoice::Manifest { kind, name }) => {
                let own_kind = document.child("kind").and_then(YamlNode::text);
                let own_name = document.child("metadata").and_then(|metadata| metadata.child("name")?.text());
                (kind.is_none() || kind.as_deref() == own_kind) && (name.is_none() || name.as_deref() == own_name)
            }
        }
    }

    fn find<'a>(&self, tree: &'a YamlTree) -> Result<FoundScalar<'a>, YamlFieldError> {
        let documents =
            tree.documents.iter().enumerate().filter(|(position, document)| self.is_chosen(*position, document));
        let mut nodes: Vec<_> = documents.map(|(_, document)| document).collect();
        if nodes.is_empty() && self.document.is_some() {
            return Err(YamlFieldError::NoDocument { count: tree.documents.len() });
        }
        let is_shared =
            |node: &&YamlNode| matches!(node.content, NodeContent::Alias) || tree.used_anchors.contains(&node.anchor);
        for step in &self.path.0 {
            let next: Vec<_> = nodes.iter().flat_map(|node| step_into(node, step)).collect();
            if next.iter().any(is_shared) {
                return Err(YamlFieldError::Shared);
            }
            if next.is_empty() {
                let keys = short_list(nodes.iter().flat_map(|node| node.entries()).map(|(key, _)| key));
                return Err(YamlFieldError::NoMatch { keys });
            }
            nodes = next;
        }
        let [node] = nodes[..] else { return Err(YamlFieldError::SeveralMatches { count: nodes.len() }) };
        match &node.content {
            NodeContent::Scalar { text, style, bytes }
                if !matches!(style, ScalarStyle::Literal | ScalarStyle::Folded)
                    && !text.is_empty()
                    && !bytes.is_empty() =>
            {
                Ok(FoundScalar { text, style: *style, bytes: bytes.clone() })
            }
            _ => Err(YamlFieldError::NotOneLine),
        }
    }
}

fn step_into<'a>(node: &'a YamlNode, step: &PathStep) -> Vec<&'a YamlNode> {
    match step {
        PathStep::Key(key) => node.entries().filter(|(own, _)| own == key).map(|(_, value)| value).collect(),
        PathStep::Index(index) => node.items().get(*index).into_iter().collect(),
        PathStep::Where { key, value } => {
            node.items().iter().filter(|item| item.child(key).and_then(YamlNode::text) == Some(value)).collect()
        }
    }
}

fn write_scalar(value: &str, old: &FoundScalar<'_>) -> String {
    static WORD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[A-Za-z0-9]([A-Za-z0-9._+/@:-]*[A-Za-z0-9])?$").expect("the pattern is a constant")
    });
    // Kubernetes reads YAML 1.1, in which all of these are not strings.
    static OTHER_TYPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)^(y|n|yes|no|on|off|true|false|null|0[xob][0-9a-f_]+|[0-9_:]+(\.[0-9_]*)?(e[-+]?[0-9]+)?|\d{4}-\d\d?-\d\d?(T.*)?)$")
            .expect("the pattern is a constant")
    });
    let is_integer = |text: &str| !text.starts_with('0') && text.parse::<u32>().is_ok();
    match old.style {
        // A field such as `postgresVersion: 16` has to stay a number.
        ScalarStyle::Plain if is_integer(old.text) && is_integer(value) => value.to_owned(),
        ScalarStyle::Plain if WORD.is_match(value) && !OTHER_TYPE.is_match(value) => value.to_owned(),
        ScalarStyle::SingleQuoted => format!("'{}'", value.replace('\'', "''")),
        _ => serde_json::Value::from(value).to_string(),
    }
}
