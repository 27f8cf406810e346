//! A wave's soak. Each proven cluster has a clock, which runs only between two looks that both found it well.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use crate::domain::{names::UpgradeId, wait::Wait};

/// What a look at a proven upgrade found.
#[derive(Clone, Debug, PartialEq)]
pub enum Sighting {
    /// The text changes when a part of the target restarts.
    Well(String),
    Degraded(Wait),
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Soak {
    #[default]
    Off,
    /// Look again within this time.
    Watch(Duration),
    /// It has stayed degraded past the deadline.
    Failed(Wait),
}

/// A look may take this long on top of the pause before it, and the time still counts.
const SLACK: Duration = Duration::from_secs(2);

/// A look that comes later than this follows a daemon that stood still.
const TOO_LATE: Duration = Duration::from_secs(30);

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
struct Clock {
    soaked: Duration,
    degraded: Duration,
    /// The last sighting, its time, and the pause that was asked for after it.
    last: Option<(Sighting, Timestamp, Duration)>,
}

#[derive(Debug, Default)]
pub struct Clocks(HashMap<UpgradeId, Clock>);

pub struct Pace {
    pub soak: Duration,
    pub deadline: Duration,
    pub pause: Duration,
}

impl Clocks {
    pub fn keep(&mut self, id: &UpgradeId, soaked: Duration) {
        if !self.0.contains_key(id) {
            self.0.insert(id.clone(), Clock { soaked, ..Clock::default() });
        }
    }

    pub fn remove(&mut self, id: &UpgradeId) {
        self.0.remove(id);
    }

    pub fn retain(&mut self, keep: impl Fn(&UpgradeId) -> bool) {
        self.0.retain(|id, _| keep(id));
    }

    pub fn ids(&self) -> impl Iterator<Item = &UpgradeId> {
        self.0.keys()
    }

    /// The time until each cluster's next look will not count.
    pub fn stop(&mut self) {
        self.0.values_mut().for_each(|clock| clock.last = None);
    }

    pub fn least(&self) -> Duration {
        self.0.values().map(|clock| clock.soaked).min().unwrap_or_default()
    }

    /// Every cluster has soaked, and was well when last seen.
    pub fn are_done(&self, soak: Duration) -> bool {
        let is_done = |clock: &Clock| clock.soaked >= soak && matches!(clock.last, Some((Sighting::Well(_), ..)));
        soak.is_zero() || self.0.values().all(is_done)
    }

    pub fn is_ripening(&self, id: &UpgradeId, soak: Duration) -> bool {
        self.0.get(id).is_some_and(|clock| clock.soaked < soak && matches!(clock.last, Some((Sighting::Well(_), ..))))
    }

    /// The clusters that were not in sight at their last look.
    pub fn blind(&self) -> impl Iterator<Item = &UpgradeId> {
        self.0.iter().filter(|(_, clock)| matches!(clock.last, Some((Sighting::Unknown, ..)))).map(|(id, _)| id)
    }

    pub fn see(&mut self, id: &UpgradeId, sighting: Sighting, pace: &Pace, now: Timestamp) -> Soak {
        let Some(clock) = self.0.get_mut(id) else { return Soak::Off };
        let since_last = clock.last.take().and_then(|(last, at, pause)| {
            let gap = Duration::try_from(now.duration_since(at)).ok().filter(|gap| *gap <= pause + TOO_LATE)?;
            Some((last, gap.min(pause + SLACK)))
        });
        match (since_last, &sighting) {
            (Some((last @ Sighting::Well(_), gap)), now) if last == *now => clock.soaked += gap,
            (Some((Sighting::Degraded(_), gap)), Sighting::Degraded(_)) => clock.degraded += gap,
            _ => {}
        }
        let left = match &sighting {
            Sighting::Degraded(wait) if clock.degraded >= pace.deadline => return Soak::Failed(wait.clone()),
            Sighting::Degraded(_) => pace.deadline - clock.degraded,
            Sighting::Well(_) => {
                clock.degraded = Duration::ZERO;
                pace.soak.saturating_sub(clock.soaked)
            }
            Sighting::Unknown => Duration::ZERO,
        };
        let usual = pace.pause.max(SHORTEST_PAUSE);
        let pause = if left.is_zero() { usual } else { left.min(usual) };
        clock.last = Some((sighting, now, pause));
        Soak::Watch(pause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::{at, fault, id};

    const PACE: Pace =
        Pace { soak: Duration::from_secs(100), deadline: Duration::from_secs(20), pause: Duration::from_secs(10) };

    fn after(sightings: &[(i64, Sighting)]) -> (u64, Soak) {
        let mut clocks = Clocks::default();
        clocks.keep(&id("a"), Duration::ZERO);
        let last =
            sightings.iter().fold(Soak::Off, |_, (second, it)| clocks.see(&id("a"), it.clone(), &PACE, at(*second)));
        (clocks.least().as_secs(), last)
    }

    #[test]
    fn only_time_between_two_good_looks_counts() {
        let well = || Sighting::Well("same".into());
        assert_eq!(after(&[(0, well()), (10, well()), (20, well())]).0, 20);
        for other in [Sighting::Unknown, Sighting::Degraded(fault()), Sighting::Well("restarted".into())] {
            assert_eq!(after(&[(0, well()), (10, other), (20, well())]).0, 0);
        }
        assert_eq!(
            after(&[(0, well()), (3600, well()), (0, well())]).0,
            0,
            "a daemon that slept, and a clock set back"
        );
    }

    #[test]
    fn only_a_cluster_that_is_seen_to_stay_degraded_fails() {
        let bad = || Sighting::Degraded(fault());
        assert_eq!(after(&[(0, bad()), (10, bad()), (20, bad())]).1, Soak::Failed(fault()));
        for other in [Sighting::Unknown, Sighting::Well(String::new())] {
            assert!(matches!(after(&[(0, bad()), (10, other), (20, bad()), (30, bad())]).1, Soak::Watch(_)));
        }
    }
}
