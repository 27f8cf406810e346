//! Growing pauses between tries.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    tries: u32,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, tries: 0 }
    }

    /// Doubles each time. `random`, from 0 to 1, takes up to half off, so that clusters drift apart.
    pub fn next(&mut self, random: f64) -> Duration {
        let pause = self.first.saturating_mul(2u32.saturating_pow(self.tries)).min(self.longest);
        self.tries = self.tries.saturating_add(1);
        pause.mul_f64(1.0 - random / 2.0)
    }

    pub fn reset(&mut self) {
        self.tries = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_longest() {
        let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(6));
        let pauses: Vec<_> = (0..50).map(|_| backoff.next(0.0).as_secs()).collect();
        assert_eq!(pauses[..4], [1, 2, 4, 6]);
        assert_eq!(backoff.next(1.0).as_secs(), 3);
        backoff.reset();
        assert_eq!(backoff.next(0.0).as_secs(), 1);
    }
}
