//! When an upgrade may start, by the clock alone: `upgradeAt`, `startWithin`, windows and freezes.

pub mod window;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use self::window::{Span, Window};
use super::{
    spec::{fleet::GuardScope, rollout::RolloutSpec},
    types::{
        names::short_list,
        version::Stream,
        wait::{Reason, Wait},
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Freeze {
    pub name: String,
    pub scope: GuardScope,
    pub span: Span,
}

/// The windows and freezes that select one cluster in one rollout.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    /// `None` in a fleet with no windows, which is always open.
    pub windows: Option<Vec<Arc<Window>>>,
    pub freezes: Vec<Arc<Freeze>>,
}

/// How much of the schedule a move has to keep to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    Upgrade,
    /// A person's rollback of a target that is well: windows and freezes only.
    ManualRollback,
    /// A person's rollback of a failure. Like an automatic one, it keeps to none.
    UrgentRollback,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleStatus {
    pub waits: Vec<Wait>,
    /// Set once it is too late to start.
    pub missed_deadline: Option<Wait>,
    /// When it will be too late.
    pub deadline: Option<Timestamp>,
    /// This answer holds at least until then.
    pub changes_at: Option<Timestamp>,
}

/// How many openings are looked through, to join those that overlap or to find one that is long enough.
const MAX_SPANS: usize = 1000;

pub fn time_after(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

impl ScheduleStatus {
    fn until(&mut self, at: Timestamp) {
        if at < self.changes_at.unwrap_or(Timestamp::MAX) {
            self.changes_at = Some(at);
        }
    }

    pub fn blocker(&self) -> Option<&Wait> {
        self.waits.first().or(self.missed_deadline.as_ref())
    }
}

impl Schedule {
    pub fn check(&self, stream: Stream, now: Timestamp) -> ScheduleStatus {
        let mut timing = ScheduleStatus::default();
        let holds = |freeze: &&Arc<Freeze>| freeze.span.end > now && freeze.scope.may_cover(stream);
        for Freeze { name, span, .. } in self.freezes.iter().filter(holds).map(Arc::as_ref) {
            if span.start <= now {
                timing.waits.push(Wait::new(Reason::Frozen, format!("freeze {name} lasts until {:.0}", span.end)));
            }
            timing.until(if span.start <= now { span.end } else { span.start });
        }
        let Some(windows) = &self.windows else { return timing };
        let windows: Vec<_> = windows.iter().map(Arc::as_ref).filter(|window| window.scope.covers(stream)).collect();
        match next_chance(&windows, now) {
            Some((_, chance)) if chance.start <= now => timing.until(chance.end),
            Some((window, chance)) => {
                let local = chance.start.to_zoned(window.zone.clone()).strftime("%a %H:%M %Z").to_string();
                let message = format!("window {} opens at {:.0} ({local})", window.name, chance.start);
                timing.waits.push(Wait::new(Reason::OutsideWindow, message));
                timing.until(chance.start);
            }
            None => timing.waits.push(Wait::new(
                Reason::NoWindow,
                match &windows[..] {
                    [] => format!("no window selects this cluster, rollout and stream ({stream}); add one"),
                    _ => format!(
                        "no opening to come is longer than minRemaining: {}",
                        short_list(windows.iter().map(|it| &it.name))
                    ),
                },
            )),
        }
        timing
    }
}

/// The first stretch, not yet over, in which an upgrade may start. Windows that touch count as one.
fn next_chance<'a>(windows: &[&'a Window], now: Timestamp) -> Option<(&'a Window, Span)> {
    let is_open_until =
        |window: &&Window, at| window.next_opening(at).filter(|span| span.start <= at).map(|span| span.end);
    let chance = |window: &Window| {
        let (mut from, mut steps) = (now, 0..MAX_SPANS);
        loop {
            let span = steps.next().and_then(|_| window.next_opening(from))?;
            let (needed, mut closes) = (time_after(span.end, window.min_remaining), span.end);
            while closes < needed && steps.next().is_some() {
                let Some(end) = windows.iter().filter_map(|other| is_open_until(other, closes)).max() else { break };
                closes = end;
            }
            let end = if closes >= needed { span.end } else { closes.checked_sub(window.min_remaining).ok()? };
            if end > span.start.max(now) {
                return Some(Span { start: span.start, end });
            }
            from = closes;
        }
    };
    windows.iter().filter_map(|window| Some((*window, chance(window)?))).min_by_key(|(_, chance)| chance.start)
}

/// `opened_at` is when the upgrade's wave opened. Without it, `startWithin` does not run.
pub fn check_schedule(
    rules: &RolloutSpec,
    hours: &Schedule,
    errand: Operation,
    stream: Stream,
    opened_at: Option<Timestamp>,
    now: Timestamp,
) -> ScheduleStatus {
    let keeps_hours = errand != Operation::UrgentRollback;
    let mut timing = if keeps_hours { hours.check(stream, now) } else { ScheduleStatus::default() };
    if errand != Operation::Upgrade {
        return timing;
    }
    if let Some(at) = rules.upgrade_at.filter(|at| now < *at) {
        timing.waits.insert(0, Wait::new(Reason::NotBefore, format!("upgradeAt is {at:.0}")));
        timing.until(at);
    }
    let counted_from = opened_at.map(|opened_at| opened_at.max(rules.upgrade_at.unwrap_or(opened_at)));
    match counted_from.zip(rules.start_within).map(|(from, within)| time_after(from, within)) {
        Some(latest) if now >= latest => {
            let message = format!("it did not start by {latest:.0} (startWithin); nothing was changed");
            timing.missed_deadline = Some(Wait::new(Reason::WindowBreached, message));
        }
        Some(latest) => {
            timing.deadline = Some(latest);
            timing.until(latest);
        }
        None => {}
    }
    timing
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{at, daily_window, rollout_spec};

    fn said(hours: &Schedule, stream: Stream, time: &str) -> (Vec<Reason>, String) {
        let timing = hours.check(stream, format!("2027-01-12T{time}:00Z").parse().unwrap());
        let changes_at = timing.changes_at.map(|at| at.strftime("%d %H:%M").to_string()).unwrap_or_default();
        (timing.waits.iter().map(|wait| wait.reason).collect(), changes_at)
    }

    #[test]
    fn start_within_counts_from_upgrade_at_or_the_opening_of_the_wave() {
        let rules = RolloutSpec {
            upgrade_at: Some(at(100)),
            start_within: Some(Duration::from_secs(50)),
            ..rollout_spec("2.0")
        };
        let when = |opened: Option<i64>, now| {
            check_schedule(&rules, &Schedule::default(), Operation::Upgrade, Stream::Y, opened.map(at), at(now))
        };
        assert_eq!(
            (when(Some(0), 99).waits[0].reason, when(Some(0), 99).changes_at),
            (Reason::NotBefore, Some(at(100)))
        );
        assert_eq!(
            when(Some(0), 100),
            ScheduleStatus { changes_at: Some(at(150)), deadline: Some(at(150)), ..ScheduleStatus::default() }
        );
        let breached = [when(Some(0), 150), when(Some(120), 150), when(Some(120), 170), when(None, 999)];
        assert_eq!(breached.map(|timing| timing.missed_deadline.is_some()), [true, false, true, false]);
    }

    #[test]
    fn min_remaining_counts_to_the_end_of_windows_that_touch() {
        let short_of = |window| Arc::new(Window { min_remaining: Duration::from_hours(1), ..window });
        let alone = Schedule { windows: Some(vec![short_of(daily_window("01:00", "03:00"))]), freezes: vec![] };
        assert_eq!(said(&alone, Stream::Y, "01:59"), (vec![], "12 02:00".into()));
        assert_eq!(said(&alone, Stream::Y, "02:00"), (vec![Reason::OutsideWindow], "13 01:00".into()));
        let windows = Some(vec![short_of(daily_window("01:00", "03:00")), short_of(daily_window("03:00", "03:30"))]);
        assert_eq!(said(&Schedule { windows, freezes: vec![] }, Stream::Y, "02:00"), (vec![], "12 02:30".into()));
    }

    #[test]
    fn a_freeze_beats_a_window_and_holds_an_unknown_stream() {
        let scope = GuardScope { streams: vec![Stream::Y], ..GuardScope::default() };
        let span = Span { start: Timestamp::UNIX_EPOCH, end: "2027-01-12T02:00:00Z".parse().unwrap() };
        let freezes = vec![Arc::new(Freeze { name: "sale".into(), scope: scope.clone(), span })];
        let hours = Schedule { windows: Some(vec![Arc::new(daily_window("01:00", "03:00"))]), freezes };
        let reasons = [Stream::Y, Stream::Unknown, Stream::Z].map(|stream| said(&hours, stream, "01:30").0);
        assert_eq!(reasons, [vec![Reason::Frozen], vec![Reason::Frozen], vec![]]);
        assert_eq!(said(&hours, Stream::Y, "02:00").0, []);

        let narrow = Schedule {
            windows: Some(vec![Arc::new(Window { scope, ..daily_window("01:00", "03:00") })]),
            freezes: vec![],
        };
        assert_eq!(said(&narrow, Stream::Unknown, "01:30").0, [Reason::NoWindow]);
    }
}
