//! The clocks of an attempt: its deadline, `stableFor` and `faultyFor`, on observed time only.

use std::time::Duration;

use super::{
    rollout::Terms,
    upgrade::attempt::Progress,
    wait::{Reason, Wait},
};

const MOST_DISREGARDED: u8 = 3;

/// How a target stands, by its driver and its checks.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Working(Wait),
    /// Its status is older than its spec, and so says nothing.
    Stale(String),
    /// It looks broken, which one reading does not prove.
    Faulty(Wait),
    /// At the goal. A new `proof` means that something restarted, perhaps unseen.
    Done {
        proof: String,
    },
    /// Someone else has changed the target.
    Lost(Wait),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ruling {
    /// Look again when something changes, and after `within` at the latest.
    Continue {
        wait: Wait,
        within: Duration,
    },
    /// A verdict is due, but only a fresh read may give it.
    Confirm,
    Reached,
    Fault(Wait),
    Lost(Wait),
}

/// Lease renewals are closer together than this, so a longer gap means that the process stood still.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(30);

/// Every write leaves a status stale for a moment, which is no news.
const USUAL_LAG: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Referee {
    terms: Terms,
    /// When the cluster was last heard from, unless sight was lost since.
    heard_at: Option<Duration>,
    most_done: u32,
    stalled: Duration,
    /// Time since the first sign of a fault; a crashing container also shows as running.
    suspected: Option<Duration>,
    stable: Option<(String, Duration)>,
    stale_since: Option<Duration>,
    /// Whether success has failed to hold before.
    has_relapsed: bool,
    disregarded: u8,
    /// For how long the parts that once crashed have stayed as they are.
    probation: Option<(String, Duration)>,
    lap: Option<String>,
}

impl Referee {
    pub fn new(terms: Terms) -> Self {
        Self {
            terms,
            heard_at: None,
            most_done: 0,
            stalled: Duration::ZERO,
            suspected: None,
            stable: None,
            stale_since: None,
            has_relapsed: false,
            disregarded: 0,
            probation: None,
            lap: None,
        }
    }

    /// The time from the last reading to the next will not count.
    pub fn suspend(&mut self) {
        self.heard_at = None;
    }

    /// On a new lap, progress counts from nothing again.
    pub fn track(&mut self, lap: Option<&str>) {
        if lap.is_some() && self.lap.as_deref() != lap {
            (self.lap, self.most_done) = (lap.map(String::from), 0);
        }
    }

    /// A new part of the attempt has a deadline of its own.
    pub fn begin_segment(&mut self, deadline: Duration) {
        (self.terms.progress_deadline, self.stalled) = (deadline, Duration::ZERO);
        self.suspend();
    }

    /// A watch turns out to have been dead for up to this long, so that time was not observed after all.
    pub fn disregard(&mut self, unseen: Duration) {
        // Watches that never work must not put the deadline off for ever.
        if unseen > USUAL_LAG && self.disregarded < MOST_DISREGARDED {
            (self.stalled, self.disregarded) = (self.stalled.saturating_sub(unseen), self.disregarded + 1);
        }
    }

    /// How much longer `proof` has to hold before more may be moved.
    pub fn probation(&mut self, proof: String, now: Duration) -> Duration {
        self.credit(now);
        let held = self.probation.take().filter(|(seen, _)| *seen == proof).map_or(Duration::ZERO, |(_, held)| held);
        self.probation = Some((proof, held));
        self.terms.faulty_for.saturating_sub(held)
    }

    /// Takes a reading. `now` is on any steady clock, and the cluster must just have answered.
    pub fn rule(&mut self, standing: Standing, progress: Progress, fresh: bool, now: Duration) -> Ruling {
        self.credit(now);
        // Only a new high is progress, or a flapping pod would put the deadline off for ever.
        if progress.done > self.most_done {
            (self.most_done, self.stalled, self.suspected, self.disregarded) = (progress.done, Duration::ZERO, None, 0);
        }
        match self.judge(standing, now) {
            ruling @ Ruling::Continue { .. } => ruling,
            verdict if fresh => verdict,
            _ => Ruling::Confirm,
        }
    }

    fn credit(&mut self, now: Duration) {
        let gap = self.heard_at.replace(now).map(|then| now.saturating_sub(then));
        let Some(gap) = gap.filter(|gap| *gap <= LONGEST_GAP) else { return };
        match &mut self.stable {
            Some((_, held)) => *held += gap,
            None => self.stalled += gap,
        }
        for clock in self.suspected.iter_mut().chain(self.probation.as_mut().map(|(_, held)| held)) {
            *clock += gap;
        }
    }

    fn judge(&mut self, standing: Standing, now: Duration) -> Ruling {
        let holds = |seen: &String| matches!(&standing, Standing::Done { proof } if proof == seen);
        let broken = self.stable.take_if(|(seen, _)| !holds(seen));
        // One relapse is forgiven, since `stableFor` may be longer than the deadline. More would never end.
        if let Some((_, wasted)) = broken.as_ref().filter(|_| std::mem::replace(&mut self.has_relapsed, true)) {
            self.stalled += *wasted;
        }
        let until_deadline = self.terms.progress_deadline.saturating_sub(self.stalled);
        let standing = match standing {
            Standing::Done { .. } if broken.is_some() && until_deadline.is_zero() => {
                Standing::Working(Wait::new(Reason::Stabilizing, "it keeps restarting before stableFor is over"))
            }
            other => other,
        };
        let stale_since = self.stale_since.take();
        match standing {
            Standing::Stale(message) => {
                self.suspend();
                let lag = now.saturating_sub(*self.stale_since.insert(stale_since.unwrap_or(now)));
                let (reason, within) = match USUAL_LAG.saturating_sub(lag) {
                    Duration::ZERO => (Reason::StaleStatus, LONGEST_GAP),
                    within => (Reason::InProgress, within),
                };
                Ruling::Continue { wait: Wait::new(reason, message), within }
            }
            Standing::Lost(wait) => Ruling::Lost(wait),
            Standing::Done { proof } => {
                self.suspected = None;
                let held = self.stable.get_or_insert((proof, Duration::ZERO)).1;
                match self.terms.stable_for.saturating_sub(held) {
                    Duration::ZERO => Ruling::Reached,
                    within => {
                        let stable_for = humantime::format_duration(self.terms.stable_for);
                        let wait = Wait::new(
                            Reason::Stabilizing,
                            format!("all is in place, and must stay so for {stable_for}"),
                        );
                        Ruling::Continue { wait, within }
                    }
                }
            }
            Standing::Faulty(wait) => {
                let suspected = *self.suspected.get_or_insert(Duration::ZERO);
                match self.terms.faulty_for.saturating_sub(suspected).min(until_deadline) {
                    Duration::ZERO => Ruling::Fault(wait),
                    within => Ruling::Continue { wait, within },
                }
            }
            Standing::Working(wait) if until_deadline.is_zero() => {
                let deadline = humantime::format_duration(self.terms.progress_deadline);
                Ruling::Fault(Wait::new(
                    Reason::ProgressDeadlineExceeded,
                    format!("no progress for {deadline}: {}", wait.message),
                ))
            }
            Standing::Working(wait) => Ruling::Continue { wait, within: until_deadline },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{fault, rules};

    /// A deadline of 60 s, `stableFor` 30 s and `faultyFor` 20 s.
    fn referee() -> Referee {
        Referee::new(rules("2.0").terms)
    }

    fn read(referee: &mut Referee, standing: Standing, done: u32, second: u64) -> Ruling {
        referee.rule(standing, Progress { done, total: 3 }, true, Duration::from_secs(second))
    }

    fn working() -> Standing {
        Standing::Working(Wait::new(Reason::InProgress, "pod is starting"))
    }

    fn done(proof: &str) -> Standing {
        Standing::Done { proof: proof.into() }
    }

    fn left(ruling: Ruling) -> u64 {
        match ruling {
            Ruling::Continue { within, .. } => within.as_secs(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn success_that_never_holds_runs_into_the_deadline() {
        let mut referee = referee();
        let done = |life: u64| Standing::Done { proof: life.to_string() };
        let verdict = (0..20)
            .map(|life| read(&mut referee, done(life), 3, life * 20))
            .position(|it| matches!(it, Ruling::Fault(_)));
        assert_eq!(verdict, Some(4));
    }

    #[test]
    fn a_new_lap_makes_progress_from_nothing() {
        let mut referee = referee();
        for (lap, done, second) in [("a", 2, 0), ("b", 0, 25), ("b", 1, 50), ("b", 2, 75)] {
            referee.track(Some(lap));
            assert!(matches!(read(&mut referee, Standing::Working(fault()), done, second), Ruling::Continue { .. }));
        }
    }

    #[test]
    fn unobserved_time_does_not_count() {
        let mut referee = referee();
        read(&mut referee, working(), 0, 0);
        assert_eq!(left(read(&mut referee, working(), 0, 20)), 40);
        referee.suspend();
        assert_eq!(left(read(&mut referee, working(), 0, 45)), 40);
        assert_eq!(left(read(&mut referee, working(), 0, 4000)), 40, "the process stood still");
    }

    #[test]
    fn time_behind_a_dead_watch_is_given_back_but_not_for_ever() {
        let mut referee = referee();
        read(&mut referee, working(), 0, 0);
        let mut round = |round: u64| {
            read(&mut referee, working(), 0, round * 20);
            referee.disregard(Duration::from_secs(20));
            left(read(&mut referee, working(), 0, round * 20))
        };
        assert_eq!([1, 2, 3, 4].map(&mut round), [60, 60, 60, 40]);
    }

    #[test]
    fn a_flapping_pod_does_not_put_the_deadline_off() {
        let mut referee = referee();
        for (done, second) in [(1, 0), (0, 20), (1, 40)] {
            read(&mut referee, working(), done, second);
        }
        let ruling = read(&mut referee, working(), 0, 60);
        assert!(matches!(ruling, Ruling::Fault(wait) if wait.reason == Reason::ProgressDeadlineExceeded));
    }

    #[test]
    fn success_must_hold_without_a_restart() {
        let mut referee = referee();
        read(&mut referee, done("a"), 3, 0);
        assert_eq!(left(read(&mut referee, done("b"), 3, 25)), 30);
        read(&mut referee, working(), 2, 30);
        assert_eq!(left(read(&mut referee, done("b"), 3, 31)), 30);
        assert_eq!(read(&mut referee, done("b"), 3, 61), Ruling::Reached);
    }

    #[test]
    fn a_crash_loop_is_a_fault_but_one_crash_is_not() {
        let mut referee = referee();
        assert_eq!(left(read(&mut referee, Standing::Faulty(fault()), 0, 0)), 20);
        assert_eq!(left(read(&mut referee, working(), 0, 25)), 35);
        assert_eq!(read(&mut referee, Standing::Faulty(fault()), 0, 26), Ruling::Fault(fault()));
    }

    #[test]
    fn a_verdict_needs_a_fresh_read() {
        let mut referee = referee();
        read(&mut referee, done("a"), 3, 0);
        let progress = Progress { done: 3, total: 3 };
        assert_eq!(referee.rule(done("a"), progress, false, Duration::from_secs(30)), Ruling::Confirm);
    }
}
