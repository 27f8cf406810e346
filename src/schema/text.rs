//! Templated text and selectors in the settings of drivers and checks, and errors in those settings.

use std::{borrow::Cow, collections::BTreeMap, fmt, ops::Deref};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::{
    paths::PathResolver,
    scalars::{FromText, Parsed},
};
use crate::domain::types::{
    names::is_object_name,
    selector::{Selector, SelectorError},
    template::{self, TemplateError},
};

/// An invalid value in the settings of a driver, a check or another entry of the fleet file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FieldError {
    /// The key with the invalid value. `None` if the rollout's version is invalid for these settings.
    pub key: Option<&'static str>,
    pub message: String,
}

impl FieldError {
    pub fn at(key: &'static str, message: impl Into<String>) -> Self {
        Self { key: Some(key), message: message.into() }
    }

    /// An error in the rollout's `version`.
    pub fn in_version(message: String) -> Self {
        Self { key: None, message }
    }
}

/// How the templates under one key of a driver's or a check's settings are filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplateMode {
    /// Every variable is filled in as it is.
    Text,
    /// The `+` of a version is percent-encoded.
    Url,
    /// `{{ from }}` and `{{ to }}` are left for the driver to fill in.
    KeepVersions,
}

/// Text that may use `{{ cluster.name }}`, `{{ cluster.labels.KEY }}`, `{{ from }}` and `{{ to }}`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Parsed<Text>")]
#[schemars(with = "String", inline)]
pub struct Text(String);

impl Text {
    /// The text with a placeholder for each variable, so that it can be validated without a cluster.
    pub fn sample(&self) -> String {
        self.sample_with("x")
    }

    /// Like [`Self::sample`], with `value` as the placeholder.
    pub fn sample_with(&self, value: &str) -> String {
        template::render_with_placeholder(&self.0, value).unwrap_or_default()
    }

    /// Treats the text as a path, and makes that path absolute.
    pub fn resolve_path(&mut self, resolve: &PathResolver<'_>) {
        self.0 = resolve(self.0.as_ref()).to_string_lossy().into_owned();
    }

    /// Checks that the text, which is the value of `key`, is the name of a Kubernetes object.
    pub fn validate_name(&self, key: &'static str) -> Result<(), FieldError> {
        if is_object_name(&self.sample()) {
            return Ok(());
        }
        Err(FieldError::at(
            key,
            format!("{self:?} is not a Kubernetes name, which has lower-case letters, digits, `-` and `.`"),
        ))
    }
}

impl FromText for Text {
    const NAME: &'static str = "text";

    type Error = TemplateError;

    fn from_text(text: &str) -> Result<Self, Self::Error> {
        template::render_with_placeholder(text, "x")?;
        Ok(Self(text.to_owned()))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string"})
    }
}

impl From<Parsed<Text>> for Text {
    fn from(parsed: Parsed<Text>) -> Self {
        parsed.0
    }
}

impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A label selector, written as a string or a map. Deserializing checks its syntax, with placeholders for templates.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct SelectorText(String);

impl SelectorText {
    /// Parses the text as it is. This is for selectors of clusters, which have no templates.
    pub fn selector(&self) -> Result<Selector, SelectorError> {
        self.0.parse()
    }
}

impl fmt::Display for SelectorText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for SelectorText {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(SelectorVisitor)
    }
}

struct SelectorVisitor;

impl<'de> Visitor<'de> for SelectorVisitor {
    type Value = SelectorText;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a selector such as `env=prod` or `{env: prod}`")
    }

    fn visit_unit<E: de::Error>(self) -> Result<SelectorText, E> {
        Err(E::custom("the selector is blank; write a selector, or remove the key to select everything"))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<SelectorText, E> {
        if text.trim().is_empty() {
            return self.visit_unit();
        }
        let sample = template::render_with_placeholder(text, "x").map_err(E::custom)?;
        sample.parse::<Selector>().map_err(E::custom)?;
        Ok(SelectorText(text.to_owned()))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<SelectorText, A::Error> {
        let labels = BTreeMap::<String, String>::deserialize(MapAccessDeserializer::new(map))?;
        if let Some((key, value)) = labels.iter().find(|(key, value)| key.contains(',') || value.contains(',')) {
            return Err(de::Error::custom(format!(
                "bad selector: for several values, write `{key} in ({value})` as a string"
            )));
        }
        let requirements: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        self.visit_str(&requirements.join(","))
    }
}

impl JsonSchema for SelectorText {
    fn schema_name() -> Cow<'static, str> {
        "Selector".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": ["string", "object"],
            "additionalProperties": {"type": ["string", "number", "boolean"]},
            "examples": ["env in (dev, prod)", {"env": "prod"}],
        })
    }
}
