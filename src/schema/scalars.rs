//! Values of the fleet file that are parsed from text. YAML's own typing is bypassed, so `1.30` keeps its zero.

use std::{borrow::Cow, fmt, marker::PhantomData, time::Duration};

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

use super::diagnostic::suggest;
use crate::domain::types::{
    int_or_percent::{IntOrPercent, IntOrPercentError},
    version::{RangeError, Version, VersionRange},
};

/// The longest accepted duration. A longer duration is a typo, and could overflow a clock.
const MAX_DURATION: Duration = Duration::from_hours(10 * 366 * 24);

/// A value that is written as one YAML scalar.
pub trait FromText: Sized {
    /// The value's kind as messages name it, such as "duration".
    const NAME: &'static str;

    type Error: fmt::Display;

    fn from_text(text: &str) -> Result<Self, Self::Error>;

    /// The JSON Schema of the written form.
    fn schema() -> Schema;
}

/// A text that is not a valid duration, time, version or choice. Each variant holds the text.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ScalarError {
    #[error("unknown {kind} `{text}`; {}", suggest(text, choices))]
    UnknownChoice { kind: &'static str, text: String, choices: &'static [&'static str] },
    #[error("{0:?} is not a duration of up to ten years; write it with a unit, as in 90s, 10m, 1h30m or 2d")]
    Duration(String),
    #[error("{0:?} is not a time with a zone; write 2027-01-12T22:00:00Z or 2027-01-12T23:00:00+01:00")]
    Timestamp(String),
    #[error("{0:?} is not a version; write it alone, as in 4.17.1, with letters, digits, `.`, `_`, `-` and `+`")]
    Version(String),
    #[error("{0:?} stands for several versions; write the exact version to install")]
    WildcardVersion(String),
    #[error("{0:?} does not end in a digest, which is `@sha256:` and 64 hexadecimal digits")]
    Digest(String),
}

/// A `T` that is parsed during deserialization, so that an error has the value's line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ScalarVisitor<T>(PhantomData<T>);

        impl<T: FromText> Visitor<'_> for ScalarVisitor<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a {}", T::NAME)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                T::from_text(text).map_err(E::custom)
            }
        }

        deserializer.deserialize_string(ScalarVisitor(PhantomData)).map(Self)
    }
}

impl serde::Serialize for Parsed<Duration> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}ms", self.0.as_millis()))
    }
}

impl<T: FromText> JsonSchema for Parsed<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::NAME.into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        T::schema()
    }
}

/// Implements [`FromText`] for a strum enum, which is written as the name of a variant in any letter case.
macro_rules! choice {
    ($choice:ident, $name:literal) => {
        impl $crate::schema::scalars::FromText for $choice {
            const NAME: &'static str = $name;

            type Error = $crate::schema::scalars::ScalarError;

            fn from_text(text: &str) -> Result<Self, Self::Error> {
                text.trim().parse().map_err(|_| $crate::schema::scalars::ScalarError::UnknownChoice {
                    kind: $name,
                    text: text.to_owned(),
                    choices: <Self as strum::VariantNames>::VARIANTS,
                })
            }

            fn schema() -> schemars::Schema {
                schemars::json_schema!({"enum": <Self as strum::VariantNames>::VARIANTS})
            }
        }

        impl From<$crate::schema::scalars::Parsed<Self>> for $choice {
            fn from(parsed: $crate::schema::scalars::Parsed<Self>) -> Self {
                parsed.0
            }
        }
    };
}
pub(crate) use choice;

/// Reads a blank value as the default. A list or a map is left blank when its last item is commented out.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Refuses a blank value, for keys where a value that a template lost must not mean "everywhere" or "now".
pub fn not_blank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

impl FromText for Duration {
    const NAME: &'static str = "duration";
    type Error = ScalarError;

    fn from_text(text: &str) -> Result<Self, ScalarError> {
        // The text is lower-cased, because humantime would read `10M` as ten months.
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration <= MAX_DURATION => Ok(duration),
            _ => Err(ScalarError::Duration(text.to_owned())),
        }
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["90s", "10m", "1h30m", "2d"]})
    }
}

impl FromText for Timestamp {
    const NAME: &'static str = "time";
    type Error = ScalarError;

    fn from_text(text: &str) -> Result<Self, ScalarError> {
        text.trim().parse().map_err(|_| ScalarError::Timestamp(text.to_owned()))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

impl FromText for IntOrPercent {
    const NAME: &'static str = "count or percentage";
    type Error = IntOrPercentError;

    fn from_text(text: &str) -> Result<Self, Self::Error> {
        text.parse()
    }

    fn schema() -> Schema {
        json_schema!({"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+ ?%?$"})
    }
}

impl FromText for Version {
    const NAME: &'static str = "version";
    type Error = ScalarError;

    fn from_text(text: &str) -> Result<Self, ScalarError> {
        let version = Version::from(text);
        if !version.without_digest().is_safe_to_interpolate() {
            return Err(ScalarError::Version(text.to_owned()));
        }
        if version.is_wildcard() {
            return Err(ScalarError::WildcardVersion(text.to_owned()));
        }
        if version.digest().is_some_and(|digest| !is_sha256_digest(digest)) {
            return Err(ScalarError::Digest(text.to_owned()));
        }
        Ok(version)
    }

    fn schema() -> Schema {
        json_schema!({"type": ["string", "number"]})
    }
}

impl FromText for VersionRange {
    const NAME: &'static str = "version or range";
    type Error = RangeError;

    fn from_text(text: &str) -> Result<Self, RangeError> {
        text.parse()
    }

    fn schema() -> Schema {
        json_schema!({"type": ["string", "number"], "examples": ["~1.17", ">=1.17.5 <1.18", "*"]})
    }
}

fn is_sha256_digest(digest: &str) -> bool {
    let Some(hash) = digest.strip_prefix("sha256:") else { return false };
    hash.len() == 64 && hash.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
}
