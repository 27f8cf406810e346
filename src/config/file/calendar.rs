//! Windows, freezes and limits as they are written.

use std::{borrow::Cow, fmt, time::Duration};

use croner::{
    Cron,
    parser::{CronParser, Seconds, Year},
};
use jiff::{
    Timestamp,
    civil::{Date, DateTime, Time, Weekday},
    tz::TimeZone,
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor, value::SeqAccessDeserializer},
};

use crate::{
    domain::types::{int_or_percent::IntOrPercent, version::Stream},
    schema::{
        scalars::{FromText, Parsed, choice, not_blank, or_empty},
        text::SelectorText,
    },
};

/// `serde(flatten)` would lose unknown keys and their lines.
macro_rules! scoped {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Debug, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {
            $($fields)*
            /// Which clusters. Default: all.
            #[serde(default, deserialize_with = "not_blank")]
            pub selector: Option<SelectorText>,
            /// Which rollouts. Default: all.
            #[serde(default, deserialize_with = "not_blank")]
            pub rollouts: Option<Vec<String>>,
            /// Which kinds of upgrade. Default: all.
            #[serde(default, deserialize_with = "not_blank")]
            pub streams: Option<Vec<Parsed<Stream>>>,
        }

        impl $name {
            pub fn scope(&self) -> ScopeEntry<'_> {
                ScopeEntry { selector: self.selector.as_ref(), rollouts: self.rollouts.as_deref(), streams: self.streams.as_deref() }
            }
        }
    };
}

pub struct ScopeEntry<'a> {
    pub selector: Option<&'a SelectorText>,
    pub rollouts: Option<&'a [String]>,
    pub streams: Option<&'a [Parsed<Stream>]>,
}

scoped! {
    /// When upgrades may start. Give `always`, or `from` and `to`, or `cron` and `duration`.
    pub struct WindowEntry {
        pub name: String,
        pub always: Option<bool>,
        /// The days on which it opens. Default: all.
        #[serde(default, deserialize_with = "not_blank")]
        pub days: Option<Vec<Parsed<Weekday>>>,
        pub from: Option<Parsed<Time>>,
        /// On the next day, unless it is after `from`.
        pub to: Option<Parsed<Time>>,
        /// Five fields: minute, hour, day, month, weekday.
        pub cron: Option<Parsed<Cron>>,
        pub duration: Option<Parsed<Duration>>,
        /// An IANA zone. Default: UTC.
        #[serde(default, deserialize_with = "not_blank")]
        pub timezone: Option<Parsed<TimeZone>>,
        /// Nothing starts with less than this left.
        #[serde(default, deserialize_with = "not_blank")]
        pub min_remaining: Option<Parsed<Duration>>,
    }
}

scoped! {
    /// When nothing may start, whatever the windows say.
    pub struct FreezeEntry {
        pub name: String,
        pub from: Parsed<Moment>,
        /// Whether it may select no cluster. Default: false.
        #[serde(default, deserialize_with = "or_empty")]
        pub allow_empty: bool,
        /// A bare date includes that day.
        pub to: Parsed<Moment>,
        /// An IANA zone. Default: UTC.
        #[serde(default, deserialize_with = "not_blank")]
        pub timezone: Option<Parsed<TimeZone>>,
    }
}

scoped! {
    /// How many upgrades may be in flight at once, across rollouts.
    pub struct LimitEntry {
        /// For `exempt` and `removed`. Default: its `per`, or else `fleet`.
        pub name: Option<String>,
        /// Whether it may select no cluster. Default: false.
        #[serde(default, deserialize_with = "or_empty")]
        pub allow_empty: bool,
        /// A label: each of its values has the limit to itself. Default: one limit for all.
        #[serde(default, deserialize_with = "not_blank")]
        pub per: Option<String>,
        pub max_concurrent: Parsed<IntOrPercent>,
    }
}

/// A list of names, or the word `all`.
#[derive(Debug)]
pub enum Names {
    All,
    Listed(Vec<String>),
}

impl<'de> Deserialize<'de> for Names {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NamesVisitor)
    }
}

struct NamesVisitor;

impl<'de> Visitor<'de> for NamesVisitor {
    type Value = Names;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of names, or `all`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Names, E> {
        if text.eq_ignore_ascii_case("all") {
            Ok(Names::All)
        } else {
            Err(E::custom(format!("write a list in brackets, as in [{text}], or `all`")))
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Names, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(names)).map(Names::Listed)
    }
}

impl JsonSchema for Names {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Names".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": ["array", "string"], "items": {"type": "string"}, "pattern": "^all$"})
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Moment {
    Day(Date),
    Local(DateTime),
    Exact(Timestamp),
}

choice!(Stream, "stream");

impl FromText for Moment {
    const NAME: &'static str = "date";

    fn from_text(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let local =
            || if text.contains(['T', 't', ' ']) { text.parse().map(Self::Local) } else { text.parse().map(Self::Day) };
        if text.contains('[') && text.parse::<Timestamp>().is_err() {
            return Err(format!("{text:?} has its zone in brackets; give that under `timezone`"));
        }
        let moment = text.parse().map(Self::Exact).or_else(|_| local());
        moment.map_err(|_| format!("{text:?} is not a date; write 2026-12-20, or 2026-12-20T18:00"))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["2026-12-20", "2026-12-20T18:00"]})
    }
}

impl FromText for Time {
    const NAME: &'static str = "time of day";

    fn from_text(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let time = if text == "24:00" {
            Ok(END_OF_DAY)
        } else {
            Self::strptime("%H:%M", text).or_else(|_| Self::strptime("%H:%M:%S", text))
        };
        time.map_err(|_| format!("{text:?} is not a time of day; write it on the 24-hour clock, as in \"22:00\""))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["22:00"]})
    }
}

/// Stands for 24:00.
pub const END_OF_DAY: Time = Time::MAX;

const DAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

impl FromText for Weekday {
    const NAME: &'static str = "day";

    fn from_text(text: &str) -> Result<Self, String> {
        let written = text.trim().to_lowercase();
        let is_meant = |day: &Self| written.len() >= 3 && format!("{day:?}").to_lowercase().starts_with(&written);
        let day = Self::Monday.cycle_forward().take(DAYS.len()).find(is_meant);
        day.ok_or_else(|| format!("{text:?} is not a day; list each, from: {}", DAYS.join(", ")))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": DAYS})
    }
}

impl FromText for TimeZone {
    const NAME: &'static str = "time zone";

    fn from_text(text: &str) -> Result<Self, String> {
        let zone = Self::get(text.trim()).ok().filter(|zone| !zone.is_unknown());
        zone.ok_or_else(|| format!("{text:?} is not an IANA time zone, such as Europe/Berlin, America/New_York or UTC"))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["UTC", "Europe/Berlin"]})
    }
}

impl FromText for Cron {
    const NAME: &'static str = "cron expression";

    fn from_text(text: &str) -> Result<Self, String> {
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
        let cron = parser.parse(text).map_err(|error| {
            format!("{text:?} is not a cron expression of five fields, such as \"0 2 * * SAT\": {error}")
        })?;
        // Cron would open on either, and `8-14 * SAT` reads as if it took both.
        if let [_, _, day, _, weekday] = text.split_whitespace().collect::<Vec<_>>()[..]
            && [day, weekday].iter().all(|field| !["*", "?"].contains(field))
            && !weekday.starts_with('+')
        {
            return Err(format!(
                "{text:?} gives both a day and a weekday; write SAT#2 for a second Saturday, or +SAT to need both"
            ));
        }
        let ever = cron.find_next_occurrence(&DateTime::constant(2000, 1, 1, 0, 0, 0, 0), true);
        ever.map(|_| cron).map_err(|_| format!("{text:?} names a day that never comes"))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["0 2 * * SAT#2"]})
    }
}
