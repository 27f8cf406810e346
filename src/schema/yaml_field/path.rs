//! The path to one value in a YAML document, and the choice of that document in a file.

use std::sync::LazyLock;

use regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::schema::text::Text;

/// A text is not a path.
#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a path to a value; write it as in spec.chart.spec.version, sources[0].tag, images[name=cart].newTag \
     or labels[\"app.kubernetes.io/version\"]"
)]
pub struct PathSyntaxError(String);

/// A parsed path such as `images[name=cart].newTag`.
#[derive(Clone, Debug, PartialEq)]
pub struct YamlPath(pub(super) Vec<PathStep>);

/// One step from a map or a list to what it holds.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum PathStep {
    Key(String),
    Index(usize),
    /// The items of a list whose `key` has this value.
    Where {
        key: String,
        value: String,
    },
}

/// One document of a file that has several.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = "a position, counted from 0, or {kind, name}")]
pub enum DocumentChoice {
    /// Its position among the documents that are not empty, counted from 0.
    Position(usize),
    /// The manifest with this `kind`, this `metadata.name`, or both.
    Manifest { kind: Option<Text>, name: Option<Text> },
}

impl YamlPath {
    pub fn parse(text: &str) -> Result<Self, PathSyntaxError> {
        static STEP: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r#"^(?:\.([^.\[\]\s]+)|\["([^"]+)"\]|\[(\d{1,9})\]|\[([^=\]"]+)=([^\]]+)\])"#)
                .expect("the pattern is a constant")
        });
        let dotted = if text.starts_with(['.', '[']) { text.to_owned() } else { format!(".{text}") };
        let mut rest = dotted.as_str();
        let mut steps = Vec::new();
        while !rest.is_empty() {
            let step = STEP.captures(rest).ok_or_else(|| PathSyntaxError(text.to_owned()))?;
            steps.push(if let Some(key) = step.get(1).or(step.get(2)) {
                PathStep::Key(key.as_str().to_owned())
            } else if let Some(index) = step.get(3) {
                PathStep::Index(index.as_str().parse().unwrap_or(usize::MAX))
            } else {
                PathStep::Where { key: step[4].to_owned(), value: step[5].to_owned() }
            });
            rest = &rest[step[0].len()..];
        }
        Ok(Self(steps))
    }

    /// The text at this path in the `spec` of a Kubernetes object.
    pub fn read_in_spec<'a>(&self, object: &'a Value) -> Option<&'a str> {
        let mut node = Some(object).filter(|_| self.0.first() == Some(&PathStep::Key("spec".into())))?;
        for step in &self.0 {
            node = match step {
                PathStep::Key(key) => node.get(key)?,
                PathStep::Index(index) => node.get(index)?,
                PathStep::Where { key, value } => node.as_array()?.iter().find(|item| item[key] == *value)?,
            };
        }
        node.as_str()
    }
}
