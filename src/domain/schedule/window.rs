//! Maintenance windows: whether a window allows a start now, and when each window opens and closes in its time zone.

use std::{sync::Arc, time::Duration};

use croner::Cron;
use jiff::{
    SignedDuration, Timestamp,
    civil::{Date, DateTime, Time, Weekday},
    tz::{AmbiguousOffset, TimeZone},
};

use super::{ScheduleStatus, time_after};
use crate::domain::{
    spec::fleet::GuardScope,
    types::{
        names::short_list,
        version::Stream,
        wait::{Reason, Wait},
    },
};

/// How many openings are searched, to join openings that overlap or to find an opening that is long enough.
const MAX_OPENINGS_SEARCHED: usize = 1000;

/// No time zone moves its clocks by more than this.
const MAX_CLOCK_CHANGE: SignedDuration = SignedDuration::from_hours(3);

/// One maintenance window of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    pub name: String,
    pub scope: GuardScope,
    pub recurrence: Recurrence,
    pub zone: TimeZone,
    /// No upgrade starts when less than this is left of the window.
    pub min_remaining: Duration,
}

/// When a window opens and closes, in local time.
#[derive(Clone, Debug, PartialEq)]
pub enum Recurrence {
    Always,
    /// The window opens at `from` on each of `days`. It closes on the next day, unless `to` is after `from`.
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

/// The time from `start`, up to but not including `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Span {
    pub start: Timestamp,
    pub end: Timestamp,
}

/// Adds a wait to `status` unless one of the windows allows an upgrade in this stream to start now.
pub(super) fn check_windows(
    windows: &[Arc<Window>],
    sync_delay: Duration,
    stream: Stream,
    now: Timestamp,
    status: &mut ScheduleStatus,
) {
    let windows: Vec<_> = windows.iter().map(Arc::as_ref).filter(|window| window.scope.covers(stream)).collect();
    let periods =
        windows.iter().filter_map(|window| Some((window, window.next_start_period(&windows, sync_delay, now)?)));
    match periods.min_by_key(|(_, period)| period.start) {
        Some((window, period)) if period.start <= now => {
            status.expire_at(period.end);
            let opening = window.next_opening(now).filter(|_| window.recurrence != Recurrence::Always);
            status.open_window = Some((window.name.clone(), opening));
        }
        Some((window, period)) => {
            let local = period.start.to_zoned(window.zone.clone()).strftime("%a %H:%M %Z").to_string();
            let mut message = format!("window {} opens at {:.0} ({local})", window.name, period.start);
            if !sync_delay.is_zero() {
                let delay = humantime::format_duration(sync_delay);
                message += &format!(", and takes no commit in its last {delay} (syncDelay)");
            }
            status.waits.push(Wait::new(Reason::OutsideWindow, message));
            status.expire_at(period.start);
        }
        None if windows.is_empty() => {
            let message = format!("no window selects this cluster, rollout and stream ({stream}); add one");
            status.waits.push(Wait::new(Reason::NoWindow, message));
        }
        None => {
            let names = short_list(windows.iter().map(|window| &window.name));
            let needed = if sync_delay.is_zero() { "minRemaining" } else { "minRemaining and the driver's syncDelay" };
            let message = format!("no future opening of these windows is longer than {needed}: {names}");
            status.waits.push(Wait::new(Reason::NoWindow, message));
        }
    }
}

impl Window {
    /// The first period that has not ended by `now`, and in which this window allows a start: an opening, less
    /// `min_remaining` and `sync_delay` at its end. Openings of `all_windows` that touch or overlap count as one
    /// opening for that.
    fn next_start_period(&self, all_windows: &[&Self], sync_delay: Duration, now: Timestamp) -> Option<Span> {
        let min_remaining = self.min_remaining.saturating_add(sync_delay);
        let mut searches_left = MAX_OPENINGS_SEARCHED;
        let mut search_from = now;
        while searches_left > 0 {
            searches_left -= 1;
            let opening = self.next_opening(search_from)?;
            let needed_until = time_after(opening.end, min_remaining);
            let mut all_closed_at = opening.end;
            while all_closed_at < needed_until && searches_left > 0 {
                searches_left -= 1;
                let Some(end) = all_windows.iter().filter_map(|window| window.open_until(all_closed_at)).max() else {
                    break;
                };
                all_closed_at = end;
            }
            let end = if all_closed_at >= needed_until {
                opening.end
            } else {
                all_closed_at.checked_sub(min_remaining).ok()?
            };
            if end > opening.start.max(now) {
                return Some(Span { start: opening.start, end });
            }
            search_from = all_closed_at;
        }
        None
    }

    /// When the window closes, if the window is open at `at`.
    fn open_until(&self, at: Timestamp) -> Option<Timestamp> {
        let opening = self.next_opening(at)?;
        (opening.start <= at).then_some(opening.end)
    }

    /// The first opening that has not ended by `now`.
    pub fn next_opening(&self, now: Timestamp) -> Option<Span> {
        match &self.recurrence {
            Recurrence::Always => Some(Span { start: Timestamp::MIN, end: Timestamp::MAX }),
            Recurrence::Weekly { days, from, to } => {
                // Yesterday's opening may still last, and the next opening is at most a week away.
                let yesterday = self.zone.to_datetime(now).date().yesterday().ok()?;
                let dates = std::iter::successors(Some(yesterday), |date| date.tomorrow().ok()).take(10);
                let open_dates = dates.filter(|date| days.contains(&date.weekday()));
                open_dates.filter_map(|date| self.opening_on(date, *from, *to)).find(|opening| opening.end > now)
            }
            Recurrence::Cron { cron, duration } => {
                let since = now.checked_sub(*duration).ok()?;
                // Just after the clocks have jumped, an opening may have a local time from before the jump.
                let offset_before = self.zone.to_offset(since.checked_sub(MAX_CLOCK_CHANGE).ok()?);
                let earliest = self.zone.to_offset(since).min(offset_before).to_datetime(since);
                let starts = cron.iter_after(earliest).map_while(|time| resolve_local_time(&self.zone, time));
                starts.map(|start| Span { start, end: time_after(start, *duration) }).find(|opening| opening.end > now)
            }
        }
    }

    /// The opening of a weekly window that begins on `date`.
    fn opening_on(&self, date: Date, from: Time, to: Time) -> Option<Span> {
        let closing_date = if to > from { date } else { date.tomorrow().ok()? };
        let opens = date.to_datetime(from);
        let closes = closing_date.to_datetime(to);
        let start = resolve_local_time(&self.zone, opens)?;
        let mut end = resolve_local_time(&self.zone, closes)?;
        if end <= start {
            // The clocks skip the whole window, so the window opens at the jump, for its usual length.
            end = start.checked_add(closes.duration_since(opens)).ok()?;
        }
        Some(Span { start, end })
    }
}

/// The first moment at which the zone's clocks show this time, or have jumped past this time.
pub fn resolve_local_time(zone: &TimeZone, time: DateTime) -> Option<Timestamp> {
    let ambiguous = zone.to_ambiguous_timestamp(time);
    let earlier = ambiguous.earlier().ok()?;
    match ambiguous.offset() {
        AmbiguousOffset::Gap { .. } => Some(zone.following(earlier).next()?.timestamp()),
        _ => Some(earlier),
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

    /// The next two openings of a window in Berlin, as UTC.
    fn openings(recurrence: Recurrence, now: &str) -> [String; 2] {
        let zone = TimeZone::get("Europe/Berlin").unwrap();
        let window =
            Window { name: "w".into(), scope: GuardScope::default(), recurrence, zone, min_remaining: Duration::ZERO };
        let first = window.next_opening(now.parse().unwrap()).unwrap();
        [first, window.next_opening(first.end).unwrap()]
            .map(|span| format!("{}-{}", span.start.strftime("%m-%d %H:%M"), span.end.strftime("%H:%M")))
    }

    #[test]
    fn a_window_across_midnight_belongs_to_the_day_on_which_it_opens() {
        let tuesday_night = openings(weekly(&[Weekday::Monday], "22:00", "04:00"), "2027-01-12T01:00:00Z");
        assert_eq!(tuesday_night, ["01-11 21:00-03:00", "01-18 21:00-03:00"]);
    }

    #[test]
    fn a_time_that_the_clocks_skip_opens_once() {
        for (recurrence, first) in [
            (weekly(&[Weekday::Sunday], "02:30", "04:00"), "03-28 01:00-02:00"),
            (weekly(&[Weekday::Sunday], "02:15", "02:45"), "03-28 01:00-01:30"),
            (cron("30 2 * * SUN", 20), "03-28 01:00-01:20"),
        ] {
            let [found, next] = openings(recurrence, "2027-03-27T12:00:00Z");
            assert_eq!((found.as_str(), &next[..5]), (first, "04-04"));
        }
    }

    #[test]
    fn a_time_that_the_clocks_repeat_opens_once() {
        for recurrence in [weekly(&[Weekday::Sunday], "02:15", "02:45"), cron("15 2 * * SUN", 30)] {
            assert_eq!(openings(recurrence, "2027-10-30T12:00:00Z"), ["10-31 00:15-00:45", "11-07 01:15-01:45"]);
        }
    }

    #[test]
    fn an_opening_at_a_clock_jump_is_found_while_it_is_open() {
        assert_eq!(openings(cron("30 2 * * SUN", 20), "2027-03-28T01:19:00Z")[0], "03-28 01:00-01:20");
    }

    #[test]
    fn a_cron_window_opens_on_the_second_saturday_for_its_duration() {
        assert_eq!(
            openings(cron("0 2 * * SAT#2", 240), "2027-01-09T04:59:00Z"),
            ["01-09 01:00-05:00", "02-13 01:00-05:00"]
        );
    }
}
