//! Exponential backoff for loops that retry for ever and start again after a success.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Delays that double from a minimum to a maximum.
#[derive(Debug)]
pub struct Backoff {
    policy: ExponentialBuilder,
    /// `None` until the first delay after a reset.
    delays: Option<ExponentialBackoff>,
}

impl Backoff {
    pub const fn new(min_delay: Duration, max_delay: Duration) -> Self {
        let min_delay = if min_delay.as_nanos() < max_delay.as_nanos() { min_delay } else { max_delay };
        let policy = ExponentialBuilder::new().with_min_delay(min_delay).with_max_delay(max_delay).without_max_times();
        Self { policy, delays: None }
    }

    /// The next delay. `jitter`, from 0 to 1, takes up to half off, so that clusters do not retry together.
    /// backon's own jitter adds to a delay, and so would exceed the maximum.
    pub fn next(&mut self, jitter: f64) -> Duration {
        let delay = self.delays.get_or_insert_with(|| self.policy.build()).next().unwrap_or_default();
        delay.mul_f64(1.0 - jitter / 2.0)
    }

    pub fn reset(&mut self) {
        self.delays = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_maximum() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(6));
        let delays: Vec<_> = (0..50).map(|_| backoff.next(0.0).as_secs()).collect();
        assert_eq!(delays[..4], [1, 2, 4, 6]);
        assert_eq!(backoff.next(1.0).as_secs(), 3);
        backoff.reset();
        assert_eq!(backoff.next(0.0).as_secs(), 1);
    }

    #[test]
    fn the_first_delay_is_no_longer_than_the_maximum() {
        assert_eq!(Backoff::new(Duration::from_secs(5), Duration::from_secs(1)).next(0.0).as_secs(), 1);
    }
}
