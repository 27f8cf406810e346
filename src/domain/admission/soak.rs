//! A wave's soak. Each upgraded target has a clock, which runs only between two probes that both found it well.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use jiff::Timestamp;

use crate::domain::types::names::UpgradeId;

/// The most credit that one incident takes back, so that a soak of a week can end in spite of one.
const TAKEN_BACK: Duration = Duration::from_hours(24);

/// What a probe of an upgraded target found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SoakSample {
    /// With the time for which it has been well since the last probe.
    Healthy(Duration),
    InIncident,
    Unknown,
}

/// One target's soak, while its wave's is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SoakClock {
    pub soak: Duration,
    pub remaining: Duration,
    /// The time since the last probe counts, if this one finds the target well too.
    pub is_running: bool,
}

#[derive(Debug, Default)]
struct Clock {
    soaked: Duration,
    last: Option<SoakSample>,
    /// When the incident began that has last taken credit back.
    charged_for: Option<Timestamp>,
}

/// The clocks of one wave, at one stop or at the end.
#[derive(Debug, Default)]
pub struct Clocks {
    each: HashMap<UpgradeId, Clock>,
    /// These three sum the clocks up, so that a review needs no pass over the wave.
    by_soaked: BTreeMap<Duration, usize>,
    well: usize,
    unknown: BTreeSet<UpgradeId>,
}

impl Clock {
    fn is_well(&self) -> bool {
        matches!(self.last, Some(SoakSample::Healthy(_)))
    }
}

impl Clocks {
    fn put(&mut self, id: UpgradeId, clock: Clock) {
        *self.by_soaked.entry(clock.soaked).or_default() += 1;
        self.well += usize::from(clock.is_well());
        if clock.last == Some(SoakSample::Unknown) {
            self.unknown.insert(id.clone());
        }
        self.each.insert(id, clock);
    }

    fn take(&mut self, id: &UpgradeId) -> Option<Clock> {
        let clock = self.each.remove(id)?;
        let others = self.by_soaked.remove(&clock.soaked).map_or(0, |count| count - 1);
        if others > 0 {
            self.by_soaked.insert(clock.soaked, others);
        }
        self.well -= usize::from(clock.is_well());
        self.unknown.remove(id);
        Some(clock)
    }

    /// `soaked` is what a new clock starts from. `incident` is when the target's present incident began.
    pub fn keep(&mut self, id: &UpgradeId, soaked: Duration, incident: Option<Timestamp>) {
        let mut clock = self.take(id).unwrap_or(Clock { soaked, last: None, charged_for: incident });
        if incident.is_some() && clock.charged_for != incident {
            clock.soaked = clock.soaked.saturating_sub(TAKEN_BACK);
            clock.charged_for = incident;
            clock.last = Some(SoakSample::InIncident);
        }
        self.put(id.clone(), clock);
    }

    pub fn remove(&mut self, id: &UpgradeId) {
        self.take(id);
    }

    pub fn retain(&mut self, keep: impl Fn(&UpgradeId) -> bool) {
        for (id, clock) in std::mem::take(self).each {
            if keep(&id) {
                self.put(id, clock);
            }
        }
    }

    pub fn ids(&self) -> impl ExactSizeIterator<Item = &UpgradeId> {
        self.each.keys()
    }

    /// The time until each target's next probe will not count.
    pub fn stop(&mut self) {
        for clock in self.each.values_mut() {
            clock.last = None;
        }
        self.well = 0;
        self.unknown.clear();
    }

    pub fn least(&self) -> Duration {
        self.by_soaked.keys().next().copied().unwrap_or_default()
    }

    /// Every target has soaked, and was well when last seen.
    pub fn are_done(&self, soak: Duration) -> bool {
        soak.is_zero() || self.each.is_empty() || (self.well == self.each.len() && self.least() >= soak)
    }

    pub fn read(&self, id: &UpgradeId, soak: Duration) -> Option<SoakClock> {
        let clock = self.each.get(id)?;
        Some(SoakClock { soak, remaining: soak.saturating_sub(clock.soaked), is_running: clock.is_well() })
    }

    /// The targets whose health was unknown at their last probe.
    pub fn unknown(&self) -> impl Iterator<Item = &UpgradeId> {
        self.unknown.iter()
    }

    pub fn add(&mut self, id: &UpgradeId, sample: SoakSample, soak: Duration) {
        let Some(mut clock) = self.take(id) else { return };
        if let (true, SoakSample::Healthy(elapsed)) = (clock.is_well(), sample) {
            clock.soaked = (clock.soaked + elapsed).min(soak.max(clock.soaked));
        }
        clock.last = Some(sample);
        self.put(id.clone(), clock);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{at, upgrade_id};

    const WEEK: Duration = Duration::from_hours(7 * 24);

    fn well(hours: u64) -> SoakSample {
        SoakSample::Healthy(Duration::from_hours(hours))
    }

    fn after(samples: &[SoakSample]) -> Clocks {
        let mut clocks = Clocks::default();
        clocks.keep(&upgrade_id("a"), Duration::ZERO, None);
        for sample in samples {
            clocks.add(&upgrade_id("a"), *sample, WEEK);
        }
        clocks
    }

    #[test]
    fn only_time_between_two_good_probes_counts() {
        assert_eq!(after(&[well(5), well(1), well(1)]).least(), Duration::from_hours(2));
        for other in [SoakSample::Unknown, SoakSample::InIncident] {
            assert_eq!(after(&[well(0), other, well(1)]).least(), Duration::ZERO);
        }
    }

    #[test]
    fn each_incident_takes_back_a_day_at_most() {
        let mut clocks = after(&[well(0), well(30)]);
        let left = [Some(at(1)), Some(at(1)), None, Some(at(2))].map(|incident| {
            clocks.keep(&upgrade_id("a"), Duration::ZERO, incident);
            clocks.least().as_secs() / 3600
        });
        assert_eq!(left, [6, 6, 6, 0]);
    }

    #[test]
    fn the_sums_agree_with_the_clocks() {
        let (mut clocks, mut rng) = (Clocks::default(), fastrand::Rng::with_seed(1));
        for second in 0..5000 {
            let one = upgrade_id(["a", "b", "c"][rng.usize(..3)]);
            match rng.u8(..40) {
                0 => clocks.remove(&one),
                1 => clocks.retain(|id| *id != one),
                2 => clocks.stop(),
                3..8 => clocks.keep(&one, Duration::ZERO, None),
                8..11 => clocks.add(&one, SoakSample::Unknown, WEEK),
                11..13 => clocks.keep(&one, Duration::ZERO, Some(at(second))),
                _ => clocks.add(&one, well(1), WEEK),
            }
            let (each, soak) = (|| clocks.each.values(), Duration::from_hours(3));
            assert_eq!(clocks.least(), each().map(|it| it.soaked).min().unwrap_or_default());
            assert_eq!(clocks.are_done(soak), each().all(|it| it.soaked >= soak && it.is_well()));
            assert_eq!(clocks.unknown().count(), each().filter(|it| it.last == Some(SoakSample::Unknown)).count());
        }
    }
}
