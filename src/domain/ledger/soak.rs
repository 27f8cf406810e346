//! A wave's soak. Each proven cluster has a clock, which runs only between two looks that both found it well.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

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
pub struct Clocks {
    each: HashMap<UpgradeId, Clock>,
    /// These three sum the clocks up, so that a review needs no pass over the wave.
    by_soaked: BTreeMap<Duration, usize>,
    well: usize,
    blind: BTreeSet<UpgradeId>,
}

pub struct Pace {
    pub soak: Duration,
    pub deadline: Duration,
    pub pause: Duration,
}

impl Clocks {
    fn put(&mut self, id: UpgradeId, clock: Clock) {
        *self.by_soaked.entry(clock.soaked).or_default() += 1;
        self.well += usize::from(clock.is_well());
        self.blind.extend(matches!(clock.last, Some((Sighting::Unknown, ..))).then(|| id.clone()));
        self.each.insert(id, clock);
    }

    fn take(&mut self, id: &UpgradeId) -> Option<Clock> {
        let clock = self.each.remove(id)?;
        let others = self.by_soaked.remove(&clock.soaked).map_or(0, |count| count - 1);
        self.by_soaked.extend((others > 0).then_some((clock.soaked, others)));
        self.well -= usize::from(clock.is_well());
        self.blind.remove(id);
        Some(clock)
    }

    pub fn keep(&mut self, id: &UpgradeId, soaked: Duration) {
        if !self.each.contains_key(id) {
            self.put(id.clone(), Clock { soaked, ..Clock::default() });
        }
    }

    pub fn remove(&mut self, id: &UpgradeId) {
        self.take(id);
    }

    pub fn retain(&mut self, keep: impl Fn(&UpgradeId) -> bool) {
        let kept = std::mem::take(self).each.into_iter().filter(|(id, _)| keep(id));
        kept.for_each(|(id, clock)| self.put(id, clock));
    }

    pub fn ids(&self) -> impl Iterator<Item = &UpgradeId> {
        self.each.keys()
    }

    /// The time until each cluster's next look will not count.
    pub fn stop(&mut self) {
        self.each.values_mut().for_each(|clock| clock.last = None);
        (self.well, self.blind) = Default::default();
    }

    pub fn least(&self) -> Duration {
        self.by_soaked.keys().next().copied().unwrap_or_default()
    }

    /// Every cluster has soaked, and was well when last seen.
    pub fn are_done(&self, soak: Duration) -> bool {
        soak.is_zero() || self.each.is_empty() || (self.well == self.each.len() && self.least() >= soak)
    }

    pub fn is_ripening(&self, id: &UpgradeId, soak: Duration) -> bool {
        self.each.get(id).is_some_and(|clock| clock.soaked < soak && clock.is_well())
    }

    /// The clusters that were not in sight at their last look.
    pub fn blind(&self) -> impl Iterator<Item = &UpgradeId> {
        self.blind.iter()
    }

    pub fn see(&mut self, id: &UpgradeId, sighting: Sighting, pace: &Pace, now: Timestamp) -> Soak {
        let Some(mut clock) = self.take(id) else { return Soak::Off };
        let soak = clock.see(sighting, pace, now);
        self.put(id.clone(), clock);
        soak
    }
}

impl Clock {
    fn is_well(&self) -> bool {
        matches!(self.last, Some((Sighting::Well(_), ..)))
    }

    fn see(&mut self, sighting: Sighting, pace: &Pace, now: Timestamp) -> Soak {
        let since_last = self.last.take().and_then(|(last, at, pause)| {
            let gap = Duration::try_from(now.duration_since(at)).ok().filter(|gap| *gap <= pause + TOO_LATE)?;
            Some((last, gap.min(pause + SLACK)))
        });
        match (since_last, &sighting) {
            (Some((last @ Sighting::Well(_), gap)), now) if last == *now => self.soaked += gap,
            (Some((Sighting::Degraded(_), gap)), Sighting::Degraded(_)) => self.degraded += gap,
            _ => {}
        }
        let left = match &sighting {
            Sighting::Degraded(wait) if self.degraded >= pace.deadline => return Soak::Failed(wait.clone()),
            Sighting::Degraded(_) => pace.deadline - self.degraded,
            Sighting::Well(_) => {
                self.degraded = Duration::ZERO;
                pace.soak.saturating_sub(self.soaked)
            }
            Sighting::Unknown => Duration::ZERO,
        };
        let usual = pace.pause.max(SHORTEST_PAUSE);
        let pause = if left.is_zero() { usual } else { left.min(usual) };
        self.last = Some((sighting, now, pause));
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
    fn the_sums_agree_with_the_clocks() {
        let (mut clocks, mut rng) = (Clocks::default(), fastrand::Rng::with_seed(1));
        for second in 0..5000 {
            let one = id(["a", "b", "c"][rng.usize(..3)]);
            match rng.u8(..40) {
                0 => clocks.remove(&one),
                1 => clocks.retain(|id| *id != one),
                2 => clocks.stop(),
                3..8 => clocks.keep(&one, Duration::ZERO),
                8..11 => drop(clocks.see(&one, Sighting::Unknown, &PACE, at(second))),
                11..14 => drop(clocks.see(&one, Sighting::Degraded(fault()), &PACE, at(second))),
                _ => drop(clocks.see(&one, Sighting::Well(String::new()), &PACE, at(second))),
            }
            let (each, soak) = (|| clocks.each.values(), Duration::from_secs(10));
            assert_eq!(clocks.least(), each().map(|it| it.soaked).min().unwrap_or_default());
            assert_eq!(clocks.are_done(soak), each().all(|it| it.soaked >= soak && it.is_well()));
            assert_eq!(
                clocks.blind().count(),
                each().filter(|it| matches!(it.last, Some((Sighting::Unknown, ..)))).count()
            );
        }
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
