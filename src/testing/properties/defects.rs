//! Deliberate defects, which show that the invariant checker can fail.
//!
//! A defect gives the daemon a looser spec than the checker has, or alters the daemon's inputs. The daemon's own code
//! is the same as in a release.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::domain::{
    admission::{GateQuery, SoakSample},
    forecast::simulation::Simulation,
    health::InstanceState,
    reconcile::preflight_result::PreflightResult,
    schedule::Schedule,
    spec::{
        fleet::{FleetSpec, RolloutMembers},
        rollout::RolloutSpec,
    },
    types::{int_or_percent::IntOrPercent, names::ClusterName},
    upgrade::{OnVersionCause, Upgrade, UpgradeEvent},
};

const UNLIMITED: IntOrPercent = IntOrPercent::Percent(100);

/// One way in which the simulated daemon misbehaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    // The daemon's spec lacks one guard.
    NoWindows,
    NoFreezes,
    NoUpgradeAt,
    NoAfter,
    NoSoak,
    NoMaxConcurrent,
    NoLimits,
    /// Neither failures nor incidents on probation hold a run.
    NoMaxFailures,
    NoMaxDeferred,
    WavesInReverse,

    /// Once a target has to roll back, the daemon's spec has no `maxConcurrent` and no limits.
    RollbackNeedsNoSlot,
    /// A target gets back the soak time that an incident has taken.
    IncidentKeepsSoak,
    /// The failure of an attempt that missed its deadline is accepted when the target finishes late.
    LateFinishIsForgiven,
    /// A pod of an upgraded target is reported as failing while the pod starts.
    StartingPodIsFailing,
    /// The checks of an upgraded target are reported as passing.
    ChecksAfterSuccessAreIgnored,
    /// Every probe is reported to have taken no time, so the time after a slow probe counts as unobserved.
    ProbeDurationIsIgnored,
}

/// One upgrade, as it was just before a probe.
pub struct BeforeProbe {
    upgrade: Arc<Upgrade>,
    soaked: Duration,
}

impl Defect {
    /// The spec that the daemon gets in place of `spec`.
    pub fn daemon_spec(self, spec: &FleetSpec) -> Arc<FleetSpec> {
        Arc::new(FleetSpec {
            rollouts: spec.rollouts.iter().map(|rollout| self.daemon_rollout(rollout)).collect(),
            limits: if self == Self::NoLimits { Vec::new() } else { spec.limits.clone() },
            labels: spec.labels.clone(),
            summary: None,
            commit: None,
        })
    }

    fn daemon_rollout(self, rollout: &RolloutMembers) -> RolloutMembers {
        let mut spec = RolloutSpec::clone(&rollout.spec);
        let mut members = rollout.members.to_vec();
        for schedule in &mut spec.schedules {
            let Schedule { windows, freezes, .. } = Arc::make_mut(schedule);
            match self {
                Self::NoWindows => *windows = None,
                Self::NoFreezes => freezes.clear(),
                _ => {}
            }
        }
        for wave in &mut spec.waves {
            match self {
                Self::NoSoak => wave.soak = Duration::ZERO,
                Self::NoMaxConcurrent => wave.max_concurrent = UNLIMITED,
                Self::NoMaxFailures => wave.max_failures = UNLIMITED,
                Self::NoMaxDeferred => wave.max_deferred = UNLIMITED,
                _ => {}
            }
        }
        match self {
            Self::NoUpgradeAt => spec.upgrade_at = None,
            Self::NoAfter => spec.after.clear(),
            Self::WavesInReverse => {
                spec.waves.reverse();
                for member in &mut members {
                    member.wave = member.wave.map(|wave| spec.waves.len() - 1 - wave);
                }
            }
            _ => {}
        }
        RolloutMembers { spec: Arc::new(spec), members: members.into() }
    }

    /// The duration that the daemon is given for a probe that took `actual`.
    pub fn reported_probe_duration(self, actual: Duration) -> Duration {
        if self == Self::ProbeDurationIsIgnored { Duration::ZERO } else { actual }
    }

    pub fn alter_preflight(self, upgrade: &Upgrade, preflight: &mut PreflightResult) {
        if upgrade.on_version().is_none() {
            return;
        }
        if self == Self::ChecksAfterSuccessAreIgnored {
            preflight.unhealthy.clear();
        }
        if self == Self::StartingPodIsFailing
            && let Some(instances) = preflight.status.as_mut().and_then(|status| status.instances.as_mut())
        {
            for instance in instances {
                if let InstanceState::Starting(reason) = &instance.state {
                    instance.state = InstanceState::Failing(reason.clone());
                }
            }
        }
    }

    /// The upgrades of a cluster that is about to be probed, for [`Self::after_probe`].
    pub fn snapshot(daemon: &Simulation, cluster: &ClusterName) -> Vec<BeforeProbe> {
        let snapshot = |upgrade: &Arc<Upgrade>| {
            let query = GateQuery { id: upgrade.id.clone(), run: upgrade.run, operation: upgrade.operation() };
            let clock = daemon.admission.query_gates(query).soak;
            let soaked = clock.map_or(Duration::ZERO, |clock| clock.soak - clock.remaining);
            BeforeProbe { upgrade: upgrade.clone(), soaked }
        };
        daemon.upgrades_in(cluster).map(snapshot).collect()
    }

    /// Gives the daemon the further inputs that the defect calls for after a probe.
    pub fn after_probe(self, daemon: &mut Simulation, spec: &FleetSpec, before: &[BeforeProbe], now: Timestamp) {
        for BeforeProbe { upgrade: old, soaked } in before {
            let id = &old.id;
            let new = daemon.admission.state().upgrades[id].clone();
            let has_finished_late = new.on_version().is_some_and(|on_version| on_version.how == OnVersionCause::Late);
            match self {
                Self::RollbackNeedsNoSlot if old.rollback().is_none() && new.rollback().is_some() => {
                    let unlimited = Self::NoLimits.daemon_spec(&Self::NoMaxConcurrent.daemon_spec(spec));
                    daemon.admission.load_spec(unlimited, now);
                }
                Self::IncidentKeepsSoak if old.incident().is_none() && new.incident().is_some() => {
                    // A clock counts only the time between two healthy samples.
                    for sample in
                        [SoakSample::Healthy(Duration::ZERO), SoakSample::Healthy(*soaked), SoakSample::InIncident]
                    {
                        daemon.admission.add_soak_sample(id, sample);
                    }
                }
                Self::LateFinishIsForgiven if has_finished_late && new.counts_as_failure() => {
                    daemon.transition(id, UpgradeEvent::FailureAccepted, now);
                }
                _ => {}
            }
        }
    }
}
