//! `windows`, `freezes` and `limits` in the fleet file.

use std::{borrow::Cow, fmt, time::Duration};

use croner::{
    Cron,
    errors::CronError,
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

/// Defines an entry that also has the keys `selector`, `rollouts` and `streams`.
///
/// `serde(flatten)` would lose the errors for unknown keys, and their lines.
macro_rules! scoped_entry {
    ($(#[$doc:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$doc])*
        #[derive(Debug, Deserialize, JsonSchema)]
        #[serde(deny_unknown_fields, rename_all = "camelCase")]
        pub struct $name {
            $($fields)*
            /// The clusters that this entry applies to. Default: all clusters.
            #[serde(default, deserialize_with = "not_blank")]
            pub selector: Option<SelectorText>,
            /// The rollouts that this entry applies to. Default: all rollouts.
            #[serde(default, deserialize_with = "not_blank")]
            pub rollouts: Option<Vec<String>>,
            /// The kinds of upgrade that this entry applies to: x (major), y (minor) or z (patch). Default: all.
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

/// The keys that say which upgrades a window, a freeze or a limit applies to.
pub struct ScopeEntry<'a> {
    pub selector: Option<&'a SelectorText>,
    pub rollouts: Option<&'a [String]>,
    pub streams: Option<&'a [Parsed<Stream>]>,
}

scoped_entry! {
    /// A recurring period in which upgrades may start. Give `always`, or `from` and `to`, or `cron` and `duration`.
    pub struct WindowEntry {
        /// The window's name, which must be unique among the windows.
        pub name: String,
        /// If true, the window is always open.
        pub always: Option<bool>,
        /// The days of the week on which the window opens. Default: every day.
        #[serde(default, deserialize_with = "not_blank")]
        pub days: Option<Vec<Parsed<Weekday>>>,
        /// The time of day at which the window opens.
        pub from: Option<Parsed<Time>>,
        /// The time of day at which the window closes. If it is not after `from`, the window closes on the next day.
        pub to: Option<Parsed<Time>>,
        /// When the window opens, as a cron expression of five fields: minute, hour, day, month, weekday.
        pub cron: Option<Parsed<Cron>>,
        /// How long the window stays open after each match of `cron`.
        pub duration: Option<Parsed<Duration>>,
        /// The IANA time zone of this entry's times, such as Europe/Berlin. Default: UTC.
        #[serde(default, deserialize_with = "not_blank")]
        pub timezone: Option<Parsed<TimeZone>>,
        /// No upgrade starts when the window has less than this time left.
        #[serde(default, deserialize_with = "not_blank")]
        pub min_remaining: Option<Parsed<Duration>>,
    }
}

scoped_entry! {
    /// A period in which no upgrade may start, even in an open window.
    pub struct FreezeEntry {
        /// The freeze's name, which must be unique among the freezes.
        pub name: String,
        /// When the freeze begins: a date, or a date and a time.
        pub from: Parsed<FreezeTime>,
        /// Whether `selector` is allowed to match no cluster. Default: false.
        #[serde(default, deserialize_with = "or_empty")]
        pub allow_empty: bool,
        /// When the freeze ends. A date without a time includes that whole day.
        pub to: Parsed<FreezeTime>,
        /// The IANA time zone of this entry's times, such as Europe/Berlin. Default: UTC.
        #[serde(default, deserialize_with = "not_blank")]
        pub timezone: Option<Parsed<TimeZone>>,
    }
}

scoped_entry! {
    /// A limit on how many upgrades may be in flight at once, across all rollouts.
    pub struct LimitEntry {
        /// The name by which `exempt` and `removed` refer to the limit. Default: the value of `per`, or else `fleet`.
        pub name: Option<String>,
        /// Whether `selector` is allowed to match no cluster. Default: false.
        #[serde(default, deserialize_with = "or_empty")]
        pub allow_empty: bool,
        /// A label key. The limit applies separately to each value of this label. Default: one limit for all clusters.
        #[serde(default, deserialize_with = "not_blank")]
        pub per: Option<String>,
        /// How many upgrades may be in flight at once, as a count or a percentage.
        pub max_concurrent: Parsed<IntOrPercent>,
    }
}

/// A list of names, or the word `all`.
#[derive(Debug)]
pub enum NamesOrAll {
    All,
    Listed(Vec<String>),
}

impl<'de> Deserialize<'de> for NamesOrAll {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NamesOrAllVisitor)
    }
}

struct NamesOrAllVisitor;

impl<'de> Visitor<'de> for NamesOrAllVisitor {
    type Value = NamesOrAll;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of names, or `all`")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<NamesOrAll, E> {
        if text.eq_ignore_ascii_case("all") {
            Ok(NamesOrAll::All)
        } else {
            Err(E::custom(format!("write a list in brackets, as in [{text}], or `all`")))
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<NamesOrAll, A::Error> {
        Vec::deserialize(SeqAccessDeserializer::new(names)).map(NamesOrAll::Listed)
    }
}

impl JsonSchema for NamesOrAll {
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

/// The start or the end of a freeze.
#[derive(Clone, Copy, Debug)]
pub enum FreezeTime {
    /// A date in the freeze's time zone.
    Day(Date),
    /// A date and a time in the freeze's time zone.
    Local(DateTime),
    /// A time with its own offset from UTC.
    Exact(Timestamp),
}

/// Stands for 24:00, which `Time` cannot represent.
pub const END_OF_DAY: Time = Time::MAX;

const WEEKDAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

/// A text that is not a valid date, time, weekday, time zone or cron expression. Each variant holds the text.
#[derive(Debug, thiserror::Error)]
pub enum CalendarValueError {
    #[error("{0:?} has its time zone in brackets; give the zone under `timezone`")]
    ZoneInBrackets(String),
    #[error("{0:?} is not a date; write 2026-12-20, or 2026-12-20T18:00")]
    Date(String),
    #[error("{0:?} is not a time of day; write it on the 24-hour clock, as in \"22:00\"")]
    TimeOfDay(String),
    #[error("{0:?} is not a day of the week; list each day separately, from: {days}", days = WEEKDAYS.join(", "))]
    Weekday(String),
    #[error("{0:?} is not an IANA time zone, such as Europe/Berlin, America/New_York or UTC")]
    TimeZone(String),
    #[error("{text:?} is not a cron expression of five fields, such as \"0 2 * * SAT\": {cause}")]
    CronSyntax { text: String, cause: CronError },
    #[error("{0:?} gives both a day and a weekday; write SAT#2 for a second Saturday, or +SAT to require both")]
    CronDayAndWeekday(String),
    #[error("{0:?} names a day that never comes")]
    CronNeverMatches(String),
}

choice!(Stream, "stream");

impl FromText for FreezeTime {
    const NAME: &'static str = "date";
    type Error = CalendarValueError;

    fn from_text(text: &str) -> Result<Self, CalendarValueError> {
        let text = text.trim();
        if let Ok(timestamp) = text.parse() {
            return Ok(Self::Exact(timestamp));
        }
        // Parsing a local time would ignore the zone.
        if text.contains('[') {
            return Err(CalendarValueError::ZoneInBrackets(text.to_owned()));
        }
        let has_time = text.contains(['T', 't', ' ']);
        let local = if has_time { text.parse().map(Self::Local) } else { text.parse().map(Self::Day) };
        local.map_err(|_| CalendarValueError::Date(text.to_owned()))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["2026-12-20", "2026-12-20T18:00"]})
    }
}

impl FromText for Time {
    const NAME: &'static str = "time of day";
    type Error = CalendarValueError;

    fn from_text(text: &str) -> Result<Self, CalendarValueError> {
        let text = text.trim();
        if text == "24:00" {
            return Ok(END_OF_DAY);
        }
        Self::strptime("%H:%M", text)
            .or_else(|_| Self::strptime("%H:%M:%S", text))
            .map_err(|_| CalendarValueError::TimeOfDay(text.to_owned()))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["22:00"]})
    }
}

impl FromText for Weekday {
    const NAME: &'static str = "day";
    type Error = CalendarValueError;

    /// Accepts the first three or more letters of a day's name, in any letter case.
    fn from_text(text: &str) -> Result<Self, CalendarValueError> {
        let prefix = text.trim().to_lowercase();
        let has_prefix = |day: &Self| prefix.len() >= 3 && format!("{day:?}").to_lowercase().starts_with(&prefix);
        let day = Self::Monday.cycle_forward().take(WEEKDAYS.len()).find(has_prefix);
        day.ok_or_else(|| CalendarValueError::Weekday(text.to_owned()))
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": WEEKDAYS})
    }
}

impl FromText for TimeZone {
    const NAME: &'static str = "time zone";
    type Error = CalendarValueError;

    fn from_text(text: &str) -> Result<Self, CalendarValueError> {
        match Self::get(text.trim()) {
            Ok(zone) if !zone.is_unknown() => Ok(zone),
            _ => Err(CalendarValueError::TimeZone(text.to_owned())),
        }
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["UTC", "Europe/Berlin"]})
    }
}

impl FromText for Cron {
    const NAME: &'static str = "cron expression";
    type Error = CalendarValueError;

    fn from_text(text: &str) -> Result<Self, CalendarValueError> {
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).build();
        let cron =
            parser.parse(text).map_err(|cause| CalendarValueError::CronSyntax { text: text.to_owned(), cause })?;
        // Cron matches when either the day or the weekday does, though `8-14 * SAT` reads as if both must match.
        if let [_, _, day, _, weekday] = text.split_whitespace().collect::<Vec<_>>()[..]
            && [day, weekday].iter().all(|field| !["*", "?"].contains(field))
            && !weekday.starts_with('+')
        {
            return Err(CalendarValueError::CronDayAndWeekday(text.to_owned()));
        }
        if cron.find_next_occurrence(&DateTime::constant(2000, 1, 1, 0, 0, 0, 0), true).is_err() {
            return Err(CalendarValueError::CronNeverMatches(text.to_owned()));
        }
        Ok(cron)
    }

    fn schema() -> Schema {
        json_schema!({"type": "string", "examples": ["0 2 * * SAT#2"]})
    }
}
