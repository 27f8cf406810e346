//! The fleet file's values that are written as text. YAML's own typing is bypassed, so `1.30` keeps its zero.

use std::{borrow::Cow, fmt, marker::PhantomData, time::Duration};

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, Visitor},
};

use crate::domain::types::{int_or_percent::IntOrPercent, version::Version};

pub trait FromText: Sized {
    const NAME: &'static str;

    fn from_text(text: &str) -> Result<Self, String>;

    fn schema() -> Schema;
}

/// A `T` that is parsed while the parser still knows its line.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Parsed<T>(pub T);

impl<'de, T: FromText> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Parser<T>(PhantomData<T>);

        impl<T: FromText> Visitor<'_> for Parser<T> {
            type Value = T;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "a {}", T::NAME)
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
                T::from_text(text).map_err(E::custom)
            }
        }

        deserializer.deserialize_string(Parser(PhantomData)).map(Self)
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

/// Reads an enum from the name of a variant, in any letter case.
macro_rules! choice {
    ($choice:ident, $name:literal) => {
        impl $crate::schema::scalars::FromText for $choice {
            const NAME: &'static str = $name;

            fn from_text(text: &str) -> Result<Self, String> {
                let names = <Self as strum::VariantNames>::VARIANTS;
                let fix = || $crate::schema::diagnostic::suggest(text, names);
                text.trim().parse().map_err(|_| format!("`{text}` is not known here; {}", fix()))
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

/// For lists and maps, which are left blank when their last item is commented out.
pub fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// For keys where a value that was lost, say by a template, must not read as "everywhere" or "now".
pub fn not_blank<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// Longer is a slip, and could overflow a clock.
const LONGEST: Duration = Duration::from_hours(10 * 366 * 24);

impl FromText for Duration {
    const NAME: &'static str = "duration";

    fn from_text(text: &str) -> Result<Self, String> {
        // In lower case, or `10M` would be ten months.
        humantime::parse_duration(&text.to_lowercase()).ok().filter(|duration| *duration <= LONGEST).ok_or_else(|| {
            format!("{text:?} is not a duration of up to ten years; write it with a unit, as in 90s, 10m, 1h30m or 2d")
        })
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["90s", "10m", "1h30m", "2d"]})
    }
}

impl FromText for Timestamp {
    const NAME: &'static str = "time";

    fn from_text(text: &str) -> Result<Self, String> {
        text.trim().parse().map_err(|_| {
            format!("{text:?} is not a time with a zone; write 2027-01-12T22:00:00Z or 2027-01-12T23:00:00+01:00")
        })
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

impl FromText for IntOrPercent {
    const NAME: &'static str = "count or percentage";

    fn from_text(text: &str) -> Result<Self, String> {
        text.parse()
    }

    fn schema() -> Schema {
        json_schema!({"type": ["integer", "string"], "minimum": 0, "pattern": "^[0-9]+ ?%?$"})
    }
}

impl FromText for Version {
    const NAME: &'static str = "version";

    fn from_text(text: &str) -> Result<Self, String> {
        let version = Version::from(text);
        let is_sha256 = |hash: &str| hash.len() == 64 && hash.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'));
        if !version.without_digest().is_safe_to_interpolate() {
            return Err(format!(
                "{text:?} is not a version; write it alone, as in 4.17.1, with letters, digits, `.`, `_`, `-` and `+`"
            ));
        }
        if version.is_wildcard() {
            return Err(format!("{text:?} stands for several versions; write the one to install"));
        }
        if version.digest().is_some_and(|digest| !digest.strip_prefix("sha256:").is_some_and(is_sha256)) {
            return Err(format!("{text:?} does not end in a digest, which is `@sha256:` and 64 hexadecimal digits"));
        }
        Ok(version)
    }

    fn schema() -> Schema {
        json_schema!({"type": ["string", "number"]})
    }
}
