//! The headers that a check adds to its requests. A secret header comes from a file or a variable.

use std::{collections::BTreeMap, fmt};

use reqwest::header::{HeaderMap, HeaderName, InvalidHeaderName, InvalidHeaderValue, MaxSizeReached};
use schemars::JsonSchema;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{self, IntoDeserializer, MapAccess, Visitor, value::MapAccessDeserializer},
};

use crate::schema::{
    secret,
    text::{FieldError, Text},
};

/// The fleet file is stored with each attempt, so these headers may not be written out in it.
const CREDENTIALS: [&str; 3] = ["authorization", "proxy-authorization", "cookie"];

/// Header values by name.
pub type Headers = BTreeMap<String, HeaderValue>;

/// A header's value: text, or where to read a secret.
#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum HeaderValue {
    Text(Text),
    Secret(HeaderSecret),
}

/// Where to read a secret header's value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HeaderSecret {
    /// A file that holds the value.
    pub file: Option<Text>,
    /// A variable that holds the value.
    pub env: Option<Text>,
}

impl<'de> Deserialize<'de> for HeaderValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(HeaderVisitor)
    }
}

struct HeaderVisitor;

impl<'de> Visitor<'de> for HeaderVisitor {
    type Value = HeaderValue;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text (put a number in quotes), `{file: PATH}` or `{env: NAME}`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<HeaderValue, E> {
        Text::deserialize(text.into_deserializer()).map(HeaderValue::Text)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<HeaderValue, A::Error> {
        HeaderSecret::deserialize(MapAccessDeserializer::new(map)).map(HeaderValue::Secret)
    }
}

pub fn validate(headers: &[(String, HeaderValue)]) -> Result<(), FieldError> {
    for (name, value) in headers {
        let Ok(known) = HeaderName::try_from(name) else {
            return Err(FieldError::at("headers", format!("{name:?} is not the name of a header")));
        };
        let problem = match value {
            HeaderValue::Text(_) if CREDENTIALS.contains(&known.as_str()) => {
                "is a credential, which does not belong in the fleet file; use `{file: PATH}` or `{env: NAME}`"
            }
            HeaderValue::Text(text) if text.chars().any(char::is_control) => "has a control character",
            HeaderValue::Secret(secret) if secret.file.is_some() == secret.env.is_some() => {
                "needs either `file` or `env`"
            }
            HeaderValue::Text(_) | HeaderValue::Secret(_) => continue,
        };
        return Err(FieldError::at("headers", format!("the header {name} {problem}")));
    }
    Ok(())
}

/// Why a header cannot be sent.
#[derive(Debug, thiserror::Error)]
pub enum HeaderError {
    #[error(transparent)]
    Secret(#[from] secret::SecretError),
    #[error(transparent)]
    Name(#[from] InvalidHeaderName),
    #[error(transparent)]
    Value(#[from] InvalidHeaderValue),
    #[error(transparent)]
    TooMany(#[from] MaxSizeReached),
}

/// Builds the headers. Blocks while it reads the secret ones.
pub fn read(headers: &[(String, HeaderValue)]) -> Result<HeaderMap, HeaderError> {
    let mut map = HeaderMap::new();
    for (name, value) in headers {
        let text = match value {
            HeaderValue::Text(text) => text.to_string(),
            HeaderValue::Secret(HeaderSecret { file, env }) => {
                secret::line_from_file_or_env(file.as_deref(), env.as_deref())?.unwrap_or_default()
            }
        };
        let mut value = reqwest::header::HeaderValue::try_from(text)?;
        value.set_sensitive(true);
        map.try_insert(HeaderName::try_from(name)?, value)?;
    }
    Ok(map)
}
