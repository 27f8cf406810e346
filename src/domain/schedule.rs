//! When an upgrade may start, by the clock alone.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    rollout::Rules,
    wait::{Reason, Wait},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timing {
    pub waits: Vec<Wait>,
    /// Set once it is too late to start.
    pub breach: Option<Wait>,
    /// The next moment at which this answer can change.
    pub changes_at: Option<Timestamp>,
}

pub fn later(time: Timestamp, by: Duration) -> Timestamp {
    time.checked_add(by).unwrap_or(Timestamp::MAX)
}

pub fn timing(rules: &Rules, run_created_at: Timestamp, now: Timestamp) -> Timing {
    if let Some(at) = rules.upgrade_at.filter(|at| now < *at) {
        let wait = Wait::new(Reason::NotBefore, format!("upgradeAt is {at:.0}"));
        return Timing { waits: vec![wait], breach: None, changes_at: Some(at) };
    }
    let latest = rules.start_within.map(|within| later(rules.upgrade_at.unwrap_or(run_created_at), within));
    match latest {
        Some(latest) if now >= latest => {
            let message = format!("it did not start by {latest:.0} (startWithin); nothing was changed");
            Timing { breach: Some(Wait::new(Reason::WindowBreached, message)), ..Timing::default() }
        }
        changes_at => Timing { changes_at, ..Timing::default() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{at, rules};

    #[test]
    fn a_start_is_allowed_from_upgrade_at_until_start_within() {
        let rules = Rules { upgrade_at: Some(at(100)), start_within: Some(Duration::from_secs(50)), ..rules("2.0") };
        let early = timing(&rules, at(0), at(99));
        assert_eq!((early.waits[0].reason, early.changes_at), (Reason::NotBefore, Some(at(100))));
        assert_eq!(timing(&rules, at(0), at(100)), Timing { changes_at: Some(at(150)), ..Timing::default() });
        assert!(timing(&rules, at(0), at(150)).breach.is_some());
    }

    #[test]
    fn without_upgrade_at_time_counts_from_the_run() {
        let rules = Rules { start_within: Some(Duration::from_secs(50)), ..rules("2.0") };
        assert!(timing(&rules, at(10), at(59)).breach.is_none());
        assert!(timing(&rules, at(10), at(60)).breach.is_some());
    }
}
