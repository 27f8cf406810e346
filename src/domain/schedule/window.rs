//! A maintenance window: when it opens and closes, on the wall clocks of its zone.

use std::time::Duration;

use croner::Cron;
use jiff::{
    SignedDuration, Timestamp,
    civil::{DateTime, Time, Weekday},
    tz::{AmbiguousOffset, TimeZone},
};

use super::time_after;
use crate::domain::spec::fleet::GuardScope;

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub name: String,
    pub scope: GuardScope,
    pub recurrence: Recurrence,
    pub zone: TimeZone,
    /// Nothing starts with less than this left.
    pub min_remaining: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Recurrence {
    Always,
    /// `days` are those on which it opens. It closes the next day unless `to` is after `from`.
    Weekly {
        days: Vec<Weekday>,
        from: Time,
        to: Time,
    },
    Cron {
        cron: Box<Cron>,
        duration: Duration,
    },
}

/// From `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Span {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// No clock change is larger.
const MAX_SHIFT: SignedDuration = SignedDuration::from_hours(3);

/// The first moment at which the zone's clocks show this time, or have jumped past it.
pub fn resolve_local_time(zone: &TimeZone, time: DateTime) -> Option<Timestamp> {
    let ambiguous = zone.to_ambiguous_timestamp(time);
    let earlier = ambiguous.earlier().ok()?;
    match ambiguous.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
    }
}

impl Window {
    /// The first opening that has not ended by `now`.
    pub fn next_opening(&self, now: Timestamp) -> Option<Span> {
        match &self.recurrence {
            Recurrence::Always => Some(Span { start: Timestamp::MIN, end: Timestamp::MAX }),
            Recurrence::Weekly { days, from, to } => {
                let yesterday = self.zone.to_datetime(now).date().yesterday().ok()?;
                let dates = std::iter::successors(Some(yesterday), |date| date.tomorrow().ok()).take(10);
                let spans = dates.filter(|date| days.contains(&date.weekday())).filter_map(|date| {
                    let (opens, closes) = (
                        date.to_datetime(*from),
                        if to > from { date } else { date.tomorrow().ok()? }.to_datetime(*to),
                    );
                    let (start, end) =
                        (resolve_local_time(&self.zone, opens)?, resolve_local_time(&self.zone, closes)?);
                    // One that the clocks skip altogether opens at the jump, for its usual length.
                    let end = if end > start { end } else { start.checked_add(closes.duration_since(opens)).ok()? };
                    Some(Span { start, end })
                });
                spans.into_iter().find(|span| span.end > now)
            }
            Recurrence::Cron { cron, duration } => {
                let since = now.checked_sub(*duration).ok()?;
                // Just after the clocks have jumped, an opening may have a wall time from before the jump.
                let offset = self.zone.to_offset(since).min(self.zone.to_offset(since.checked_sub(MAX_SHIFT).ok()?));
                let earliest = offset.to_datetime(since);
                let starts = cron.iter_after(earliest).map_while(|time| resolve_local_time(&self.zone, time));
                starts.map(|start| Span { start, end: time_after(start, *duration) }).find(|span| span.end > now)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn weekly(days: &[Weekday], from: &str, to: &str) -> Recurrence {
        Recurrence::Weekly { days: days.into(), from: from.parse().unwrap(), to: to.parse().unwrap() }
    }

    fn cron(text: &str, minutes: u64) -> Recurrence {
        Recurrence::Cron { cron: Box::new(text.parse().unwrap()), duration: Duration::from_mins(minutes) }
    }

    /// The next two openings in Berlin, in UTC.
    fn openings(pattern: Recurrence, now: &str) -> [String; 2] {
        let zone = TimeZone::get("Europe/Berlin").unwrap();
        let window = Window {
            name: "w".into(),
            scope: GuardScope::default(),
            recurrence: pattern,
            zone,
            min_remaining: Duration::ZERO,
        };
        let first = window.next_opening(now.parse().unwrap()).unwrap();
        [first, window.next_opening(first.end).unwrap()]
            .map(|it| format!("{}-{}", it.start.strftime("%m-%d %H:%M"), it.end.strftime("%H:%M")))
    }

    #[test]
    fn a_window_across_midnight_belongs_to_the_day_on_which_it_opens() {
        let tuesday_night = openings(weekly(&[Weekday::Monday], "22:00", "04:00"), "2027-01-12T01:00:00Z");
        assert_eq!(tuesday_night, ["01-11 21:00-03:00", "01-18 21:00-03:00"]);
    }

    #[test]
    fn a_time_that_the_clocks_skip_opens_once() {
        for (pattern, first) in [
            (weekly(&[Weekday::Sunday], "02:30", "04:00"), "03-28 01:00-02:00"),
            (weekly(&[Weekday::Sunday], "02:15", "02:45"), "03-28 01:00-01:30"),
            (cron("30 2 * * SUN", 20), "03-28 01:00-01:20"),
        ] {
            let [found, next] = openings(pattern, "2027-03-27T12:00:00Z");
            assert_eq!((found.as_str(), &next[..5]), (first, "04-04"));
        }
    }

    #[test]
    fn a_time_that_the_clocks_repeat_opens_once() {
        for pattern in [weekly(&[Weekday::Sunday], "02:15", "02:45"), cron("15 2 * * SUN", 30)] {
            assert_eq!(openings(pattern, "2027-10-30T12:00:00Z"), ["10-31 00:15-00:45", "11-07 01:15-01:45"]);
        }
    }

    #[test]
    fn an_opening_at_the_jump_is_found_from_inside_it() {
        assert_eq!(openings(cron("30 2 * * SUN", 20), "2027-03-28T01:19:00Z")[0], "03-28 01:00-01:20");
    }

    #[test]
    fn cron_knows_the_second_saturday_and_is_open_for_its_duration() {
        assert_eq!(
            openings(cron("0 2 * * SAT#2", 240), "2027-01-09T04:59:00Z"),
            ["01-09 01:00-05:00", "02-13 01:00-05:00"]
        );
    }
}
