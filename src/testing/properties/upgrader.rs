//! A model of the Upgrader actor. It replaces pods one at a time, and the daemon's own [`ProgressTracker`] decides
//! whether the attempt succeeds.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    checker::ProbeOutcome,
    runner::{RunnerTask, WorldRunner},
    workload::ModelWorkload,
    world::start_time,
};
use crate::domain::{
    admission::{Activity, Decision},
    health::{InstanceState, InstanceTracker},
    schedule::{time_after, window::Span},
    spec::rollout::AttemptPolicy,
    types::{
        names::UpgradeId,
        wait::{Reason, Wait},
    },
    upgrade::{
        SlotState, Upgrade, UpgradeEvent,
        attempt::{AttemptEnd, AttemptReport, AttemptStage, Checkpoint, Progress},
        progress::{PodsByRevision, ProgressDecision, ProgressTracker, TargetState},
    },
};

/// How long each upgrade of a faultless world takes.
pub const FAULTLESS_UPGRADE_DURATION: Duration = Duration::from_mins(25);
const READ_INTERVAL: Duration = Duration::from_secs(20);
/// How often an attempt that is held asks admission again.
const HOLD_RETRY_INTERVAL: Duration = Duration::from_mins(47);

/// The state that the Upgrader keeps for one attempt.
pub struct ModelUpgrader {
    policy: AttemptPolicy,
    tracker: ProgressTracker,
}

impl ModelUpgrader {
    fn new(policy: &AttemptPolicy) -> Self {
        Self { policy: policy.clone(), tracker: ProgressTracker::new(policy.clone()) }
    }

    pub fn restart(&mut self) {
        self.tracker = ProgressTracker::resume(self.policy.clone(), self.tracker.clocks());
    }

    fn observe(&mut self, workload: &ModelWorkload, fails_check: bool, now: jiff::Timestamp) -> ProgressDecision {
        let updated = workload.pods.iter().filter(|pod| workload.is_updated(pod));
        let updated: Vec<_> = updated.map(|pod| workload.instance(pod, now)).collect();
        let done = updated.iter().filter(|instance| instance.is_ready()).count();
        let progress = Progress { done: done as u32, total: workload.pods.len() as u32 };
        let old = workload.old_pods();
        let state = if updated.iter().any(|instance| matches!(instance.state, InstanceState::Failing(_))) {
            TargetState::Faulty(Wait::new(Reason::PodFaulty, "crash loop"))
        } else if old > 0 || fails_check {
            TargetState::Working(Wait { reason: Reason::InProgress, message: "working".into() })
        } else {
            TargetState::Done { instances: updated.clone() }
        };
        self.tracker.track_pods(Some(PodsByRevision { updated, old }));
        self.tracker.observe(state, progress, true, now.duration_since(start_time()).unsigned_abs())
    }
}

impl WorldRunner<'_> {
    fn report(&mut self, id: &UpgradeId, report: AttemptReport) {
        self.daemon.report(id, report, self.now);
    }

    fn step_after(&mut self, id: &UpgradeId, delay: Duration) {
        self.tasks.insert((time_after(self.now, delay), RunnerTask::Step(id.clone())));
    }

    /// Begins to follow an attempt that a probe has started.
    pub fn begin(&mut self, upgrade: &Upgrade) {
        let id = &upgrade.id;
        let now = self.now;
        let attempt = upgrade.in_flight().unwrap();
        self.upgraders.insert(id.clone(), ModelUpgrader::new(&attempt.policy));
        if attempt.is_starting() && upgrade.rollback().is_none() {
            self.checker.started(&self.world, self.daemon.admission.state(), upgrade, now);
            let earlier_start =
                self.starts.insert(id.clone(), Span { start: now, end: time_after(now, FAULTLESS_UPGRADE_DURATION) });
            assert!(earlier_start.is_none(), "{id:?} has started twice");
            self.fault_counts.add("starts");
            self.fault_counts
                .add_if("starts in a cluster of several targets", self.daemon.upgrades_in(&id.cluster).count() > 2);
            if let Some(at) = self.world.schedule_faults_after_start(id, now, self.fault_counts) {
                self.tasks.insert((at, RunnerTask::Restart));
            }
            self.set_version(id, true);
        } else if upgrade.rollback().is_some() {
            self.checker.rollback_started(&self.world, self.daemon.admission.state(), upgrade);
            self.fault_counts.add("rollbacks after a failure on probation");
            self.set_version(id, false);
        }
        self.step_after(
            id,
            if self.world.is_faultless() { FAULTLESS_UPGRADE_DURATION } else { Duration::from_secs(1) },
        );
    }

    fn set_version(&mut self, id: &UpgradeId, is_new: bool) {
        self.world.targets.get_mut(id).unwrap().set_version(is_new);
        self.report(id, AttemptReport::WriteApplied);
    }

    /// Takes one step of an attempt. Returns whether Admission has anything new to review.
    pub fn step(&mut self, id: &UpgradeId) -> bool {
        let before = self.state().upgrades[id].clone();
        if self.may_continue(&before) {
            self.drive(&before);
        }
        self.state().upgrades[id].revision != before.revision
    }

    fn may_continue(&mut self, upgrade: &Upgrade) -> bool {
        let id = &upgrade.id;
        let now = self.now;
        if let Some(until) = self.world.clusters[&id.cluster].down_until(now) {
            self.fault_counts.add("attempts cut off by an outage");
            let tracker = &mut self.upgraders.get_mut(id).unwrap().tracker;
            tracker.suspend();
            let checkpoint = Checkpoint { at: now, clocks: tracker.clocks(), timed: BTreeMap::new() };
            self.report(id, AttemptReport::Checkpointed(Arc::new(checkpoint)));
            self.report(id, AttemptReport::Waiting(Wait::new(Reason::Unreachable, "")));
            self.request_probe(&id.cluster, now);
            self.tasks.insert((until, RunnerTask::Step(id.clone())));
            return false;
        }
        match self.daemon.admission.decide_activity(upgrade, Activity::Write, now) {
            Decision::Hold(wait) => {
                // No person steers a simulation, so a halt lasts for ever.
                if wait.reason != Reason::Halted {
                    self.step_after(id, HOLD_RETRY_INTERVAL);
                }
                self.report(id, AttemptReport::Waiting(wait));
                return false;
            }
            Decision::Resume => {
                self.fault_counts.add("attempts that go on after being left behind");
                self.daemon.transition(id, UpgradeEvent::SlotChanged(SlotState::AllSlots), now);
                self.checker.started(&self.world, self.daemon.admission.state(), upgrade, now);
            }
            other => assert_eq!(other, Decision::Proceed),
        }
        if !upgrade.waits_for(Reason::InProgress) {
            self.report(id, AttemptReport::Waiting(Wait::new(Reason::InProgress, "working")));
        }
        true
    }

    fn drive(&mut self, upgrade: &Upgrade) {
        let id = &upgrade.id;
        let now = self.now;
        let stage = upgrade.in_flight().unwrap().stage;
        let cluster = &self.world.clusters[&id.cluster];
        let delay = READ_INTERVAL + 3 * cluster.request_duration;
        let is_faultless = self.world.is_faultless();
        let workload = self.world.targets.get_mut(id).unwrap();
        workload.advance(now, self.fault_counts);
        if matches!(stage, AttemptStage::CleaningUp(_)) {
            return self.end(id);
        }
        if is_faultless {
            workload.finish();
            self.report(id, AttemptReport::Succeeded);
            return self.end(id);
        }

        let fails_check =
            stage != AttemptStage::RollingBack && (cluster.fails_checks(now) || workload.fails_check(now));
        let decision = self.upgraders.get_mut(id).unwrap().observe(workload, fails_check, now);
        self.checker.read_in_flight(
            &self.world,
            id,
            if fails_check { ProbeOutcome::CheckFails } else { ProbeOutcome::CheckPasses },
            now,
        );
        match decision {
            ProgressDecision::Continue { within, .. } => {
                if !fails_check {
                    self.world.targets.get_mut(id).unwrap().replace_next_pod(now);
                }
                self.step_after(id, within.clamp(Duration::from_secs(1), delay));
            }
            ProgressDecision::Succeeded => {
                self.report(id, AttemptReport::Succeeded);
                self.end(id);
            }
            ProgressDecision::Fault(fault) => {
                self.report(id, AttemptReport::Fault(fault));
                let failed = self.state().upgrades[id].clone();
                self.checker.check_failure(&self.world, &failed, self.fault_counts);
                let attempt = failed.in_flight().unwrap();
                if attempt.stage == AttemptStage::RollingBack {
                    self.fault_counts.add("rollbacks after a failure in flight");
                    self.upgraders.insert(id.clone(), ModelUpgrader::new(&attempt.policy));
                    self.set_version(id, false);
                }
                self.step_after(id, delay);
            }
            ProgressDecision::Confirm | ProgressDecision::ChangedExternally(_) => {
                unreachable!("each reading is fresh, and nobody else writes")
            }
        }
    }

    fn end(&mut self, id: &UpgradeId) {
        let mut instances = InstanceTracker::default();
        instances.observe_restarts(&self.world.targets[id].instances(self.now), 0, self.now);
        self.report(id, AttemptReport::Ended(AttemptEnd { instances, ..AttemptEnd::default() }));
        let upgrade = &self.daemon.admission.state().upgrades[id];
        if upgrade.on_version().is_some() {
            self.fault_counts.add_if(
                "late finishes after a missed deadline",
                upgrade.attempt().is_some_and(|attempt| attempt.fault.is_some()),
            );
            self.checker.succeeded(&self.world, id, self.now);
        }
        self.upgraders.remove(id);
        self.checks.remove(id);
        self.request_probe(&id.cluster, self.now);
    }
}
