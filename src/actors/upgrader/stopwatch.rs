//! Times a program or a Job without the wall clock.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// Measures for how long this task has followed a program or a Job. The stored start time cannot tell whether a
/// timeout has passed, because the wall clock may have jumped, and the start time may be from another machine's clock.
#[derive(Default)]
pub struct Stopwatch {
    /// The stored start time of what is followed, and when this task first asked about it.
    following: Option<(Timestamp, Instant)>,
}

impl Stopwatch {
    /// `started_at` only tells one start from the next, for which the stopwatch begins again.
    pub fn elapsed(&mut self, started_at: Timestamp) -> Duration {
        self.following.take_if(|(known, _)| *known != started_at);
        let (_, since) = self.following.get_or_insert((started_at, Instant::now()));
        since.elapsed()
    }
}
