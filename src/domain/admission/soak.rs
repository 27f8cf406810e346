//! A wave's soak: how long its upgraded targets have been seen healthy.
//!
//! Each upgraded target has a clock, which runs only between two probes that both found the target healthy. The wave
//! has soaked for as long as its slowest clock, and that time is stored as the checkpoint [`WaveState::soaked`].
//!
//! A soak **restarts**, or loses time, when:
//! - an incident begins, which takes up to 24 hours off that target's clock ([`SoakClocks::track`]);
//! - the wave goes on to the next hop of `via`, because each hop has a soak of its own (`hops.rs`);
//! - a target joins a wave that has not passed, or has to be upgraded again, because its new clock starts at zero
//!   (`run_index.rs`);
//! - the version changes, which starts a new run, or the driver's identity changes ([`Run::apply_spec`]);
//! - the daemon restarts, after which every clock goes on from the checkpoint (`apply_changes.rs`).
//!
//! A soak **pauses**, and keeps its time, while a target's health is unknown, while the run is paused or halted, and
//! across a jump of the wall clock.
//!
//! [`WaveState::soaked`]: crate::domain::run::WaveState::soaked
//! [`Run::apply_spec`]: crate::domain::run::Run::apply_spec

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use jiff::Timestamp;

use super::AdmissionState;
use crate::domain::types::names::UpgradeId;

/// The most soak time that one incident takes back, so that a soak of a week can end in spite of an incident.
const MAX_LOSS_PER_INCIDENT: Duration = Duration::from_hours(24);

/// An outage of this length slows the probes of the targets that have completed their soak. A health that is unknown
/// only while a check runs must not count, or the probes that follow each outage could cause the next one.
const LONG_OUTAGE: Duration = Duration::from_mins(5);

/// The health of an upgraded target at one probe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SoakSample {
    /// With the time for which the target has been healthy since the last probe.
    Healthy(Duration),
    InIncident,
    Unknown,
}

/// A reading of one target's soak clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SoakClock {
    /// The whole soak that the wave asks for.
    pub soak: Duration,
    pub remaining: Duration,
    /// The last probe found the target healthy, so the time since then counts if the next probe does too.
    pub is_running: bool,
    /// The health of some target of the wave has been unknown for long, so the wave cannot pass for now.
    pub has_long_outage: bool,
}

/// The soak of one target.
#[derive(Debug)]
struct TargetSoak {
    soaked: Duration,
    last_sample: Option<SoakSample>,
    /// The start of the last incident that has taken time off this clock.
    charged_incident: Option<Timestamp>,
}

/// The soak clocks of one wave, at one hop or at the final version.
#[derive(Debug, Default)]
pub struct SoakClocks {
    targets: HashMap<UpgradeId, TargetSoak>,
    /// Every review since this time has found a target whose health is unknown.
    outage_began_at: Option<Timestamp>,
    has_long_outage: bool,
    // The fields below sum `targets` up, so that a review needs no pass over the wave.
    count_by_soaked: BTreeMap<Duration, usize>,
    healthy_count: usize,
    health_unknown: BTreeSet<UpgradeId>,
}

impl TargetSoak {
    fn is_healthy(&self) -> bool {
        matches!(self.last_sample, Some(SoakSample::Healthy(_)))
    }
}

impl SoakClocks {
    fn insert(&mut self, id: UpgradeId, target: TargetSoak) {
        *self.count_by_soaked.entry(target.soaked).or_default() += 1;
        self.healthy_count += usize::from(target.is_healthy());
        if target.last_sample == Some(SoakSample::Unknown) {
            self.health_unknown.insert(id.clone());
        }
        self.targets.insert(id, target);
    }

    fn take(&mut self, id: &UpgradeId) -> Option<TargetSoak> {
        let target = self.targets.remove(id)?;
        let others = self.count_by_soaked.remove(&target.soaked).map_or(0, |count| count - 1);
        if others > 0 {
            self.count_by_soaked.insert(target.soaked, others);
        }
        self.healthy_count -= usize::from(target.is_healthy());
        self.health_unknown.remove(id);
        Some(target)
    }

    /// Gives the target a clock that starts at `initial`, unless the target has a clock. `incident` is the start of the
    /// target's current incident. Each new incident restarts the target's soak, up to [`MAX_LOSS_PER_INCIDENT`].
    pub fn track(&mut self, id: &UpgradeId, initial: Duration, incident: Option<Timestamp>) {
        let mut target =
            self.take(id).unwrap_or(TargetSoak { soaked: initial, last_sample: None, charged_incident: incident });
        if incident.is_some() && target.charged_incident != incident {
            target.soaked = target.soaked.saturating_sub(MAX_LOSS_PER_INCIDENT);
            target.charged_incident = incident;
            target.last_sample = Some(SoakSample::InIncident);
        }
        self.insert(id.clone(), target);
    }

    pub fn add_sample(&mut self, id: &UpgradeId, sample: SoakSample, soak: Duration) {
        let Some(mut target) = self.take(id) else { return };
        if let SoakSample::Healthy(elapsed) = sample
            && target.is_healthy()
        {
            target.soaked = (target.soaked + elapsed).min(soak.max(target.soaked));
        }
        target.last_sample = Some(sample);
        self.insert(id.clone(), target);
    }

    /// Pauses every clock: the time until each target's next probe will not count.
    pub fn pause(&mut self) {
        for target in self.targets.values_mut() {
            target.last_sample = None;
        }
        self.healthy_count = 0;
        self.health_unknown.clear();
    }

    /// Tracks how long some target's health has been unknown. When a long outage ends, the last sample of a target that
    /// has completed its soak may be a whole probe interval old, so it is dropped. Returns the targets to probe again.
    pub fn review_outage(&mut self, soak: Duration, now: Timestamp) -> Vec<UpgradeId> {
        if !self.health_unknown.is_empty() {
            let began_at = *self.outage_began_at.get_or_insert(now);
            self.has_long_outage |= now.duration_since(began_at).unsigned_abs() >= LONG_OUTAGE;
            return Vec::new();
        }
        self.outage_began_at = None;
        if !std::mem::take(&mut self.has_long_outage) {
            return Vec::new();
        }
        let mut to_probe = Vec::new();
        for (id, target) in &mut self.targets {
            if target.is_healthy() && target.soaked >= soak {
                target.last_sample = None;
                to_probe.push(id.clone());
            }
        }
        self.healthy_count -= to_probe.len();
        to_probe
    }

    pub fn remove(&mut self, id: &UpgradeId) {
        self.take(id);
    }

    pub fn retain(&mut self, keep: impl Fn(&UpgradeId) -> bool) {
        let unwanted: Vec<_> = self.ids().filter(|id| !keep(id)).cloned().collect();
        for id in unwanted {
            self.remove(&id);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.targets.is_empty()
    }

    pub fn ids(&self) -> impl Iterator<Item = &UpgradeId> {
        self.targets.keys()
    }

    /// The time on the slowest clock.
    pub fn min_soaked(&self) -> Duration {
        self.count_by_soaked.keys().next().copied().unwrap_or_default()
    }

    /// Whether every target has soaked for `soak`, and was healthy at its last probe.
    pub fn are_done(&self, soak: Duration) -> bool {
        soak.is_zero() || self.is_empty() || (self.healthy_count == self.targets.len() && self.min_soaked() >= soak)
    }

    pub fn read(&self, id: &UpgradeId, soak: Duration) -> Option<SoakClock> {
        let target = self.targets.get(id)?;
        Some(SoakClock {
            soak,
            remaining: soak.saturating_sub(target.soaked),
            is_running: target.is_healthy(),
            has_long_outage: self.has_long_outage,
        })
    }

    /// The targets whose health was unknown at their last probe.
    pub fn health_unknown(&self) -> impl Iterator<Item = &UpgradeId> {
        self.health_unknown.iter()
    }
}

impl AdmissionState {
    /// Counts a probe of an upgraded target towards the soak of the target's wave.
    pub fn add_soak_sample(&mut self, id: &UpgradeId, sample: SoakSample) {
        let Some(index) = self.run_index_mut(&id.rollout) else { return };
        let Some(wave) = index.positions.get(id).and_then(|position| index.members[*position].wave) else { return };
        if index.waves[wave].is_soaking {
            index.waves[wave].clocks_mut().add_sample(id, sample, index.spec.waves[wave].soak);
        }
    }

    /// Whether the target was healthy at its last probe, and has some of its soak left.
    pub fn is_soak_clock_running(&self, id: &UpgradeId) -> bool {
        let Some(index) = self.run_index(&id.rollout) else { return false };
        let Some(wave) = index.positions.get(id).and_then(|position| index.members[*position].wave) else {
            return false;
        };
        let clock = index.waves[wave].clocks().read(id, index.spec.waves[wave].soak);
        clock.is_some_and(|clock| clock.is_running && !clock.remaining.is_zero())
    }

    /// For each wave that is soaking, the targets whose health is unknown.
    pub fn unknown_targets_by_soaking_wave(&self) -> impl Iterator<Item = Vec<&UpgradeId>> {
        let waves = self.indexes.iter().flat_map(|index| &index.waves);
        waves.filter(|wave| wave.is_soaking).map(|wave| wave.clocks().health_unknown().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::{at, upgrade_id};

    const WEEK: Duration = Duration::from_hours(7 * 24);

    fn healthy(hours: u64) -> SoakSample {
        SoakSample::Healthy(Duration::from_hours(hours))
    }

    fn clocks_after(samples: &[SoakSample]) -> SoakClocks {
        let mut clocks = SoakClocks::default();
        clocks.track(&upgrade_id("a"), Duration::ZERO, None);
        for sample in samples {
            clocks.add_sample(&upgrade_id("a"), *sample, WEEK);
        }
        clocks
    }

    #[test]
    fn only_time_between_two_healthy_probes_counts() {
        assert_eq!(clocks_after(&[healthy(5), healthy(1), healthy(1)]).min_soaked(), Duration::from_hours(2));
        for other in [SoakSample::Unknown, SoakSample::InIncident] {
            assert_eq!(clocks_after(&[healthy(0), other, healthy(1)]).min_soaked(), Duration::ZERO);
        }
    }

    #[test]
    fn each_incident_takes_back_a_day_of_soak_at_most() {
        let mut clocks = clocks_after(&[healthy(0), healthy(30)]);
        let soaked_hours = [Some(at(1)), Some(at(1)), None, Some(at(2))].map(|incident| {
            clocks.track(&upgrade_id("a"), Duration::ZERO, incident);
            clocks.min_soaked().as_secs() / 3600
        });
        assert_eq!(soaked_hours, [6, 6, 6, 0]);
    }

    #[test]
    fn the_running_totals_agree_with_the_clocks() {
        let mut clocks = SoakClocks::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let soak = Duration::from_hours(3);
        for second in 0..5000 {
            let id = upgrade_id(["a", "b", "c"][rng.usize(..3)]);
            match rng.u8(..40) {
                0 => clocks.remove(&id),
                1 => clocks.retain(|other| *other != id),
                2 => clocks.pause(),
                3..8 => clocks.track(&id, Duration::ZERO, None),
                8..11 => clocks.add_sample(&id, SoakSample::Unknown, WEEK),
                11..13 => clocks.track(&id, Duration::ZERO, Some(at(second))),
                13..20 => drop(clocks.review_outage(soak, at(second * 100))),
                _ => clocks.add_sample(&id, healthy(1), WEEK),
            }
            let targets = || clocks.targets.values();
            assert_eq!(clocks.min_soaked(), targets().map(|target| target.soaked).min().unwrap_or_default());
            assert_eq!(clocks.are_done(soak), targets().all(|target| target.soaked >= soak && target.is_healthy()));
            let unknown = targets().filter(|target| target.last_sample == Some(SoakSample::Unknown));
            assert_eq!(clocks.health_unknown().count(), unknown.count());
        }
    }
}
