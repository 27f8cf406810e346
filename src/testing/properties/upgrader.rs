//! The Upgrader's part in a play: it replaces pods one at a time, and the daemon's own referee gives the verdict.

use std::time::Duration;

use super::{
    judge::Shown,
    runner::{Play, Task},
    workload::Workload,
    world::beginning,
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
        attempt::{AttemptEnd, AttemptReport, AttemptStage, Progress},
        progress::{PodsByRevision, ProgressDecision, ProgressTracker, TargetState},
    },
};

/// How long each upgrade of a tidy world takes.
pub const TAKES: Duration = Duration::from_mins(25);
const READ_EVERY: Duration = Duration::from_secs(20);
const ASK_AGAIN: Duration = Duration::from_mins(47);

pub struct Upgrader {
    terms: AttemptPolicy,
    referee: ProgressTracker,
}

impl Upgrader {
    fn new(terms: &AttemptPolicy) -> Self {
        Self { terms: terms.clone(), referee: ProgressTracker::new(terms.clone()) }
    }

    pub fn restart(&mut self) {
        self.referee = ProgressTracker::resume(self.terms.clone(), self.referee.clocks());
    }

    fn rule(&mut self, workload: &Workload, fails_check: bool, now: jiff::Timestamp) -> ProgressDecision {
        let updated = workload.pods.iter().filter(|pod| workload.is_updated(pod));
        let updated: Vec<_> = updated.map(|pod| workload.part(pod, now)).collect();
        let done = updated.iter().filter(|part| part.is_ready()).count();
        let progress = Progress { done: done as u32, total: workload.pods.len() as u32 };
        let old = workload.old_pods();
        let standing = if updated.iter().any(|part| matches!(part.state, InstanceState::Failing(_))) {
            TargetState::Faulty(Wait::new(Reason::PodFaulty, "crash loop"))
        } else if old > 0 || fails_check {
            TargetState::Working(Wait { reason: Reason::InProgress, message: "working".into() })
        } else {
            TargetState::Done { instances: updated.clone() }
        };
        self.referee.track_pods(Some(PodsByRevision { updated, old }));
        self.referee.observe(standing, progress, true, now.duration_since(beginning()).unsigned_abs())
    }
}

impl Play<'_> {
    fn report(&mut self, id: &UpgradeId, report: AttemptReport) {
        self.fleet.report(id, report, self.now);
    }

    fn step_after(&mut self, id: &UpgradeId, pause: Duration) {
        self.tasks.insert((time_after(self.now, pause), Task::Step(id.clone())));
    }

    /// Takes an attempt that a probe has led to.
    pub fn begin(&mut self, upgrade: &Upgrade) {
        let (id, now) = (&upgrade.id, self.now);
        let attempt = upgrade.in_flight().unwrap();
        self.upgraders.insert(id.clone(), Upgrader::new(&attempt.policy));
        if attempt.is_starting() && upgrade.rollback().is_none() {
            self.judge.started(&self.world, self.fleet.admission.state(), upgrade, now);
            assert!(
                self.starts.insert(id.clone(), Span { start: now, end: time_after(now, TAKES) }).is_none(),
                "started twice"
            );
            self.fired.add("starts");
            self.fired
                .add_if("starts in a cluster of several targets", self.fleet.upgrades_in(&id.cluster).count() > 2);
            self.tasks.extend(self.world.follow_start(id, now, self.fired).map(|at| (at, Task::Restart)));
            self.set_version(id, true);
        } else if upgrade.rollback().is_some() {
            self.judge.started_back(&self.world, self.fleet.admission.state(), upgrade);
            self.fired.add("rollbacks after a failure on probation");
            self.set_version(id, false);
        }
        self.step_after(id, if self.world.is_tidy() { TAKES } else { Duration::from_secs(1) });
    }

    fn set_version(&mut self, id: &UpgradeId, is_new: bool) {
        self.world.targets.get_mut(id).unwrap().set_version(is_new);
        self.report(id, AttemptReport::WriteLanded);
    }

    /// Returns whether Admission has anything new to review.
    pub fn step(&mut self, id: &UpgradeId) -> bool {
        let before = self.state().upgrades[id].clone();
        if self.may_go_on(&before) {
            self.drive(&before);
        }
        self.state().upgrades[id].revision != before.revision
    }

    fn may_go_on(&mut self, upgrade: &Upgrade) -> bool {
        let (id, now) = (&upgrade.id, self.now);
        if let Some(until) = self.world.clusters[&id.cluster].down_until(now) {
            self.fired.add("attempts cut off by an outage");
            self.upgraders.get_mut(id).unwrap().referee.suspend();
            self.report(id, AttemptReport::Waiting(Wait::new(Reason::Unreachable, "")));
            self.request_probe(&id.cluster, now);
            self.tasks.insert((until, Task::Step(id.clone())));
            return false;
        }
        match self.fleet.admission.decide_activity(upgrade, Activity::Write, now) {
            Decision::Hold(wait) => {
                // Nobody is here to lift a halt.
                if wait.reason != Reason::Halted {
                    self.step_after(id, ASK_AGAIN);
                }
                self.report(id, AttemptReport::Waiting(wait));
                return false;
            }
            Decision::Resume => {
                self.fired.add("attempts that go on after being left behind");
                self.fleet.transition(id, UpgradeEvent::SlotChanged(SlotState::Held), now);
                self.judge.started(&self.world, self.fleet.admission.state(), upgrade, now);
            }
            other => assert_eq!(other, Decision::Proceed),
        }
        if !upgrade.waits_for(Reason::InProgress) {
            self.report(id, AttemptReport::Waiting(Wait::new(Reason::InProgress, "working")));
        }
        true
    }

    fn drive(&mut self, upgrade: &Upgrade) {
        let (id, now) = (&upgrade.id, self.now);
        let stage = upgrade.in_flight().unwrap().stage;
        let cluster = &self.world.clusters[&id.cluster];
        let pause = READ_EVERY + 3 * cluster.request_takes;
        let is_tidy = self.world.is_tidy();
        let workload = self.world.targets.get_mut(id).unwrap();
        workload.advance(now, self.fired);
        if matches!(stage, AttemptStage::Tidying(_)) {
            return self.end(id);
        }
        if is_tidy {
            workload.finish();
            self.report(id, AttemptReport::Succeeded);
            return self.end(id);
        }

        let fails_check = stage != AttemptStage::Back && (cluster.is_sick(now) || workload.fails_check(now));
        let ruling = self.upgraders.get_mut(id).unwrap().rule(workload, fails_check, now);
        self.judge.read(&self.world, id, if fails_check { Shown::CheckFails } else { Shown::CheckPasses }, now);
        match ruling {
            ProgressDecision::Continue { within, .. } => {
                if !fails_check {
                    self.world.targets.get_mut(id).unwrap().roll(now);
                }
                self.step_after(id, within.clamp(Duration::from_secs(1), pause));
            }
            ProgressDecision::Succeeded => {
                self.report(id, AttemptReport::Succeeded);
                self.end(id);
            }
            ProgressDecision::Fault(fault) => {
                self.report(id, AttemptReport::Fault(fault));
                let failed = self.state().upgrades[id].clone();
                self.judge.check_failure(&self.world, &failed, self.fired);
                let attempt = failed.in_flight().unwrap();
                if attempt.stage == AttemptStage::Back {
                    self.fired.add("rollbacks after a failure in flight");
                    self.upgraders.insert(id.clone(), Upgrader::new(&attempt.policy));
                    self.set_version(id, false);
                }
                self.step_after(id, pause);
            }
            ProgressDecision::Confirm | ProgressDecision::ChangedExternally(_) => {
                unreachable!("each reading is fresh, and nobody else writes")
            }
        }
    }

    fn end(&mut self, id: &UpgradeId) {
        let mut parts = InstanceTracker::default();
        parts.observe_restarts(&self.world.targets[id].parts(self.now), 0, self.now);
        self.report(id, AttemptReport::Ended(AttemptEnd { instances: parts, ..AttemptEnd::default() }));
        let upgrade = &self.fleet.admission.state().upgrades[id];
        if upgrade.arrived().is_some() {
            self.fired.add_if(
                "late finishes after a missed deadline",
                upgrade.attempt().is_some_and(|it| it.fault.is_some()),
            );
            self.judge.succeeded(&self.world, id, self.now);
        }
        self.upgraders.remove(id);
        self.checks.remove(id);
        self.request_probe(&id.cluster, self.now);
    }
}
