//! Freezes: periods in which no upgrade starts, even inside a window.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{ScheduleStatus, window::Span};
use crate::domain::{
    spec::fleet::GuardScope,
    types::{
        version::Stream,
        wait::{Reason, Wait},
    },
};

/// One freeze of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub struct Freeze {
    pub name: String,
    pub scope: GuardScope,
    pub span: Span,
}

/// Adds a wait to `status` for each freeze of this stream that is in force, or will be within `sync_delay`.
pub(super) fn check_freezes(
    freezes: &[Arc<Freeze>],
    sync_delay: Duration,
    stream: Stream,
    now: Timestamp,
    status: &mut ScheduleStatus,
) {
    for freeze in freezes {
        let Span { start, end } = freeze.span;
        if end <= now || !freeze.scope.may_cover(stream) {
            continue;
        }
        let last_start = start.checked_sub(sync_delay).unwrap_or(Timestamp::MIN);
        if start <= now {
            status.waits.push(Wait::new(Reason::Frozen, format!("freeze {} lasts until {end:.0}", freeze.name)));
            status.expire_at(end);
        } else if last_start <= now {
            let message =
                format!("freeze {} begins at {start:.0}, within syncDelay, and lasts until {end:.0}", freeze.name);
            status.waits.push(Wait::new(Reason::Frozen, message));
            status.expire_at(end);
        } else {
            status.expire_at(last_start);
        }
    }
}
