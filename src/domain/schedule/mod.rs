//! When an upgrade may start, by the clock alone: `upgradeAt`, `startWithin`, maintenance windows and freezes.
//!
//! [`check_schedule`] applies all four. [`window::check_windows`] decides whether a window is open, and
//! [`freeze::check_freezes`] whether a freeze is in force.

mod freeze;
pub mod window;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

pub use self::freeze::Freeze;
use self::window::Window;
use super::{
    spec::rollout::RolloutSpec,
    types::{
        version::Stream,
        wait::{Reason, Wait},
    },
};

/// The windows and freezes that select one cluster in one rollout.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Schedule {
    /// `None` in a fleet with no windows, which is always open.
    pub windows: Option<Vec<Arc<Window>>>,
    pub freezes: Vec<Arc<Freeze>>,
    /// How long after a start the target may begin to change, as with a commit that a controller has yet to apply.
    /// No upgrade starts this close to the end of a window, or to the beginning of a freeze.
    pub sync_delay: Duration,
}

/// The kind of change to a target, which decides how much of the schedule applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Operation {
    /// The whole schedule applies.
    Upgrade,
    /// A manual rollback of a healthy target. Only windows and freezes apply.
    ManualRollback,
    /// An automatic rollback, a manual rollback of a failed or unhealthy target, or `rollback --now`. Nothing applies.
    UrgentRollback,
}

/// Whether the schedule allows a start at one moment, and when that changes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScheduleStatus {
    /// The reasons why a start has to wait.
    pub waits: Vec<Wait>,
    /// Set once the `startWithin` deadline has passed.
    pub missed_deadline: Option<Wait>,
    /// The `startWithin` deadline, until it has passed.
    pub deadline: Option<Timestamp>,
    /// This status is valid at least until this time.
    pub changes_at: Option<Timestamp>,
    /// The name of a window that allows a start, and its opening unless it is always open.
    pub open_window: Option<(String, Option<window::Span>)>,
}

/// Adds a duration to a time. The result saturates at [`Timestamp::MAX`].
pub fn time_after(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

impl ScheduleStatus {
    /// The first reason why the upgrade may not start now.
    pub fn blocker(&self) -> Option<&Wait> {
        self.waits.first().or(self.missed_deadline.as_ref())
    }

    /// Brings `changes_at` forward to `at`, unless the status changes earlier.
    fn expire_at(&mut self, at: Timestamp) {
        if at < self.changes_at.unwrap_or(Timestamp::MAX) {
            self.changes_at = Some(at);
        }
    }
}

impl Schedule {
    /// Checks the freezes and the windows for an upgrade in this stream.
    pub fn check(&self, stream: Stream, now: Timestamp) -> ScheduleStatus {
        let mut status = ScheduleStatus::default();
        freeze::check_freezes(&self.freezes, self.sync_delay, stream, now, &mut status);
        if let Some(windows) = &self.windows {
            window::check_windows(windows, self.sync_delay, stream, now, &mut status);
        }
        status
    }

    /// Whether windows will open, and none of them will allow starts for as long as `duration`.
    pub fn are_windows_shorter_than(&self, duration: Duration, stream: Stream, now: Timestamp) -> bool {
        let Some(windows) = &self.windows else { return false };
        let will_open = |windows: &[Arc<Window>]| {
            let mut status = ScheduleStatus::default();
            window::check_windows(windows, self.sync_delay, stream, now, &mut status);
            status.waits.iter().all(|wait| wait.reason != Reason::NoWindow)
        };
        let shorten = |window: &Arc<Window>| {
            Arc::new(Window { min_remaining: window.min_remaining.saturating_add(duration), ..Window::clone(window) })
        };
        will_open(windows) && !will_open(&windows.iter().map(shorten).collect::<Vec<_>>())
    }
}

/// Checks the parts of the schedule that apply to `operation`. `opened_at` is when the upgrade's wave opened; without
/// that time there is no `startWithin` deadline.
pub fn check_schedule(
    spec: &RolloutSpec,
    schedule: &Schedule,
    operation: Operation,
    stream: Stream,
    opened_at: Option<Timestamp>,
    now: Timestamp,
) -> ScheduleStatus {
    let mut status = match operation {
        Operation::Upgrade => schedule.check(stream, now),
        Operation::ManualRollback => return schedule.check(stream, now),
        Operation::UrgentRollback => return ScheduleStatus::default(),
    };
    if let Some(at) = spec.upgrade_at.filter(|at| now < *at) {
        status.waits.insert(0, Wait::new(Reason::NotBefore, format!("upgradeAt is {at:.0}")));
        status.expire_at(at);
    }
    match start_deadline(spec, opened_at) {
        Some(deadline) if now >= deadline => {
            let message = format!("the upgrade did not start by {deadline:.0} (startWithin); nothing was changed");
            status.missed_deadline = Some(Wait::new(Reason::WindowBreached, message));
        }
        Some(deadline) => {
            status.deadline = Some(deadline);
            status.expire_at(deadline);
        }
        None => {}
    }
    status
}

/// `startWithin` counts from the opening of the wave or from `upgradeAt`, whichever is later.
fn start_deadline(spec: &RolloutSpec, opened_at: Option<Timestamp>) -> Option<Timestamp> {
    let opened_at = opened_at?;
    let counted_from = spec.upgrade_at.map_or(opened_at, |upgrade_at| upgrade_at.max(opened_at));
    Some(time_after(counted_from, spec.start_within?))
}

#[cfg(test)]
mod tests {
    use super::{window::Span, *};
    use crate::{
        domain::spec::fleet::GuardScope,
        testing::fixtures::{at, daily_window, rollout_spec},
    };

    /// The reasons to wait at this time of January 12, and the day and time at which the status changes.
    fn check_at(schedule: &Schedule, stream: Stream, time: &str) -> (Vec<Reason>, String) {
        let status = schedule.check(stream, format!("2027-01-12T{time}:00Z").parse().unwrap());
        let changes_at = status.changes_at.map(|at| at.strftime("%d %H:%M").to_string()).unwrap_or_default();
        (status.waits.iter().map(|wait| wait.reason).collect(), changes_at)
    }

    #[test]
    fn start_within_counts_from_upgrade_at_or_the_opening_of_the_wave() {
        let spec = RolloutSpec {
            upgrade_at: Some(at(100)),
            start_within: Some(Duration::from_secs(50)),
            ..rollout_spec("2.0")
        };
        let status_at = |opened: Option<i64>, now| {
            check_schedule(&spec, &Schedule::default(), Operation::Upgrade, Stream::Y, opened.map(at), at(now))
        };
        assert_eq!(
            (status_at(Some(0), 99).waits[0].reason, status_at(Some(0), 99).changes_at),
            (Reason::NotBefore, Some(at(100)))
        );
        assert_eq!(
            status_at(Some(0), 100),
            ScheduleStatus { changes_at: Some(at(150)), deadline: Some(at(150)), ..ScheduleStatus::default() }
        );
        let statuses =
            [status_at(Some(0), 150), status_at(Some(120), 150), status_at(Some(120), 170), status_at(None, 999)];
        assert_eq!(statuses.map(|status| status.missed_deadline.is_some()), [true, false, true, false]);
    }

    #[test]
    fn min_remaining_counts_to_the_end_of_windows_that_touch() {
        let needing_an_hour = |window| Arc::new(Window { min_remaining: Duration::from_hours(1), ..window });
        let one_window =
            Schedule { windows: Some(vec![needing_an_hour(daily_window("01:00", "03:00"))]), ..Schedule::default() };
        assert_eq!(check_at(&one_window, Stream::Y, "01:59"), (vec![], "12 02:00".into()));
        assert_eq!(check_at(&one_window, Stream::Y, "02:00"), (vec![Reason::OutsideWindow], "13 01:00".into()));
        let windows = Some(vec![
            needing_an_hour(daily_window("01:00", "03:00")),
            needing_an_hour(daily_window("03:00", "03:30")),
        ]);
        assert_eq!(
            check_at(&Schedule { windows, ..Schedule::default() }, Stream::Y, "02:00"),
            (vec![], "12 02:30".into())
        );
    }

    #[test]
    fn a_sync_delay_ends_starts_before_a_window_closes_and_before_a_freeze_begins() {
        let windows = Some(vec![Arc::new(daily_window("01:00", "03:00"))]);
        let mut schedule = Schedule { windows, freezes: Vec::new(), sync_delay: Duration::from_mins(5) };
        assert_eq!(check_at(&schedule, Stream::Y, "02:54"), (vec![], "12 02:55".into()));
        assert_eq!(check_at(&schedule, Stream::Y, "02:55"), (vec![Reason::OutsideWindow], "13 01:00".into()));

        let [start, end] = ["02:00", "02:30"].map(|time| format!("2027-01-12T{time}:00Z").parse().unwrap());
        let span = Span { start, end };
        schedule.freezes.push(Arc::new(Freeze { name: "sale".into(), scope: GuardScope::default(), span }));
        assert_eq!(check_at(&schedule, Stream::Y, "01:54"), (vec![], "12 01:55".into()));
        assert_eq!(check_at(&schedule, Stream::Y, "01:55").0, [Reason::Frozen]);
        assert_eq!(check_at(&schedule, Stream::Y, "02:30").0, []);
    }

    #[test]
    fn a_freeze_beats_a_window_and_holds_an_unknown_stream() {
        let scope = GuardScope { streams: vec![Stream::Y], ..GuardScope::default() };
        let span = Span { start: Timestamp::UNIX_EPOCH, end: "2027-01-12T02:00:00Z".parse().unwrap() };
        let freezes = vec![Arc::new(Freeze { name: "sale".into(), scope: scope.clone(), span })];
        let schedule =
            Schedule { windows: Some(vec![Arc::new(daily_window("01:00", "03:00"))]), freezes, ..Schedule::default() };
        let reasons = [Stream::Y, Stream::Unknown, Stream::Z].map(|stream| check_at(&schedule, stream, "01:30").0);
        assert_eq!(reasons, [vec![Reason::Frozen], vec![Reason::Frozen], vec![]]);
        assert_eq!(check_at(&schedule, Stream::Y, "02:00").0, []);

        let window_for_minors = Schedule {
            windows: Some(vec![Arc::new(Window { scope, ..daily_window("01:00", "03:00") })]),
            ..Schedule::default()
        };
        assert_eq!(check_at(&window_for_minors, Stream::Unknown, "01:30").0, [Reason::NoWindow]);
    }
}
