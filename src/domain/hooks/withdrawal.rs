//! What happens when an attempt may not start after its `before` hooks have run.
//!
//! Running the hooks again is costly: another ticket, another backup. So the attempt waits out a passing problem, an
//! attempt that is withdrawn again and again backs off, and hooks that no window is long enough for are not repeated.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{AttemptHooks, HookMoment};
use crate::domain::{
    schedule::time_after,
    types::wait::{Reason, Wait},
};

const MAX_HOLD: Duration = Duration::from_mins(5);
const FIRST_BACKOFF: Duration = Duration::from_mins(1);
const MAX_BACKOFF: Duration = Duration::from_hours(12);
/// A wait is tested every few seconds. After a gap this long, a new wait has begun.
const MAX_GAP_IN_WAIT: Duration = Duration::from_mins(1);

/// For how long an attempt whose `before` hooks have begun keeps its slot and waits for a problem to pass.
pub fn max_hold(defer_after: Duration) -> Duration {
    defer_after.min(MAX_HOLD)
}

/// Whether a person, the schedule or the run has stopped the start. None of these changes its mind within minutes, and
/// none lets the attempt start again at once.
fn is_deliberate(reason: Reason) -> bool {
    use Reason::*;
    let is_over = matches!(reason, Halted | Aborted | Superseded | Removed | Stopping);
    is_over || reason.is_pause() || reason.is_schedule() || matches!(reason, NoWindow | WindowBreached)
}

/// Whether an obstacle to the start is worth waiting for, as an outage, a pod that is starting or an unloaded edit of
/// the fleet file are. `InProgress` means that someone else is changing the target.
pub fn may_pass(reason: Reason) -> bool {
    !is_deliberate(reason) && reason != Reason::InProgress
}

/// Measures how long something has been waited for without a break.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitClock {
    /// The first and the last test of the current wait.
    span: Option<(Duration, Duration)>,
}

impl WaitClock {
    /// Records that the wait goes on, and returns how long it has lasted. `now` is a time on any monotonic clock.
    pub fn tick(&mut self, now: Duration) -> Duration {
        let first = match self.span {
            Some((first, last)) if now.saturating_sub(last) <= MAX_GAP_IN_WAIT => first,
            Some(_) | None => now,
        };
        self.span = Some((first, now));
        now.saturating_sub(first)
    }
}

/// The latest attempt of an upgrade that ran hooks and was then withdrawn. A start or a `retry` drops this record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookWithdrawal {
    at: Timestamp,
    cause: Wait,
    /// How long the `before` hooks ran.
    took: Duration,
    /// How many attempts have been withdrawn for a problem of the cluster or the target.
    problem_count: u32,
    /// See [`AttemptHooks::warnings`].
    hook_warnings: Vec<String>,
}

impl HookWithdrawal {
    pub fn new(earlier: Option<&Self>, hooks: &AttemptHooks, cause: Wait, now: Timestamp) -> Self {
        let earlier_count = earlier.map_or(0, |earlier| earlier.problem_count);
        Self {
            at: now,
            took: Duration::from_secs(hooks.took(HookMoment::Before).as_secs()),
            problem_count: earlier_count.saturating_add((!is_deliberate(cause.reason)).into()),
            cause,
            hook_warnings: hooks.warnings().collect(),
        }
    }

    /// Why the next attempt may not start yet. The first problem costs no delay.
    pub fn backoff(&self, now: Timestamp) -> Option<Wait> {
        if is_deliberate(self.cause.reason) {
            return None;
        }
        let count = self.problem_count;
        let factor = 4_u32.saturating_pow(count.checked_sub(2)?);
        let until = time_after(self.at, FIRST_BACKOFF.saturating_mul(factor).min(MAX_BACKOFF));
        let message = format!(
            "{count} attempts could not start after their hooks had run, so the next one waits until {until:.0}, or for `fleetup retry`; the last cause: {}",
            self.cause.message
        );
        (now < until).then(|| Wait::new(Reason::HookBackOff, message))
    }

    /// How long the `before` hooks ran, if the window closed meanwhile.
    pub fn window_overrun(&self) -> Option<Duration> {
        (self.cause.reason == Reason::OutsideWindow && !self.took.is_zero()).then_some(self.took)
    }

    pub fn overrun_warning(&self) -> Option<String> {
        let took = humantime::format_duration(self.window_overrun()?);
        Some(format!("the window closed while the before hooks ran for {took}, so nothing was changed"))
    }

    /// What the status says about the withdrawn attempt.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.overrun_warning().into_iter().chain(self.hook_warnings.iter().cloned())
    }
}

/// Ends an upgrade whose `before` hooks took longer than any window is open.
pub fn window_too_short(took: Duration) -> Wait {
    let message = format!(
        "the before hooks took {}, and no window allows a start for that long; nothing was changed; widen a window, or shorten the hooks and run `fleetup retry`",
        humantime::format_duration(took)
    );
    Wait::new(Reason::WindowBreached, message)
}
