//! The times that bound a report or a history, as people write them.

use jiff::{Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Deserializer, de::Error};

/// Why a text is no bound of a period.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a time such as 2027-01-12T22:00:00Z, a date such as 2027-01-12, or an age such as 6h")]
pub struct BoundError(String);

/// Reads RFC 3339, a date as its start in UTC, or a duration as that long ago.
pub fn parse_bound(text: &str) -> Result<Timestamp, BoundError> {
    // A longer text has a time of day, which must not be dropped.
    let date = text.parse::<Date>().ok().filter(|_| text.len() == "2027-01-12".len());
    let start_of_day = date.and_then(|date| date.to_zoned(TimeZone::UTC).ok()).map(|start| start.timestamp());
    let age = humantime::parse_duration(&text.to_lowercase()).ok();
    let ago = age.and_then(|age| Timestamp::now().checked_sub(age).ok());
    text.parse().ok().or(start_of_day).or(ago).ok_or_else(|| BoundError(text.to_owned()))
}

pub(super) fn optional_bound<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Timestamp>, D::Error> {
    bound(deserializer).map(Some)
}

pub(super) fn bound<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    parse_bound(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_its_start_in_utc_and_a_time_needs_its_offset() {
        assert_eq!(parse_bound("2027-01-12").unwrap(), parse_bound("2027-01-12T01:00:00+01:00").unwrap());
        assert!(parse_bound("2027-01-12T10:00").is_err());
        assert!(parse_bound("6h").unwrap() < Timestamp::now());
    }
}
