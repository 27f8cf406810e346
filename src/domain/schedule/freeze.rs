//! Freezes: periods in which no upgrade starts, even inside a window.

use std::sync::Arc;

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

/// Adds a wait to `status` for each freeze that is in force for this stream.
pub(super) fn check_freezes(freezes: &[Arc<Freeze>], stream: Stream, now: Timestamp, status: &mut ScheduleStatus) {
    for freeze in freezes {
        let Span { start, end } = freeze.span;
        if end <= now || !freeze.scope.may_cover(stream) {
            continue;
        }
        if start <= now {
            status.waits.push(Wait::new(Reason::Frozen, format!("freeze {} lasts until {end:.0}", freeze.name)));
            status.expire_at(end);
        } else {
            status.expire_at(start);
        }
    }
}
