//! The next action of an attempt on an app: follow the workloads that are written, and then write the next one.

use super::{
    observation::AppObservation,
    plan::{AppPlan, PlanPurpose},
    status::NO_PODS,
    turns::{Turn, TurnState},
    writes::WorkloadEffect,
};
use crate::{
    domain::{
        health::{Instance, InstanceState},
        types::wait::{Reason, Wait},
        upgrade::{attempt::Progress, progress::TargetState},
    },
    drivers::{Action, AttemptContext, Effect, common::container::PlanDirection},
};

/// What the workloads want next, sorted by what that means for the app. Each `Option` keeps the first workload's.
#[derive(Default)]
struct TurnSummary<'a> {
    /// Someone else has changed a workload.
    changed: Option<Action>,
    fault: Option<Action>,
    stale: Option<Action>,
    /// A write that continues a workload's rollout, such as an eviction.
    write: Option<Action>,
    working: Option<Action>,
    /// The workloads whose images have yet to be written, each with that write.
    pending: Vec<(&'a Turn<'a>, Box<dyn Effect>)>,
    /// The pods of the workloads that have no old pod left.
    instances: Vec<Instance>,
    /// Why the workload that was written last is not ready. Pods that start in earlier workloads are churn.
    unready: Option<String>,
    /// The new pods that have restarted.
    restarted: Vec<Instance>,
    progress: Progress,
}

impl<'a> TurnSummary<'a> {
    fn new(turns: &'a [Turn<'a>], context: &AttemptContext<'_>) -> Self {
        let mut summary = Self::default();
        for turn in turns {
            let (action, progress) = turn.next(context);
            summary.progress.done += progress.done;
            summary.progress.total = summary.progress.total.saturating_add(progress.total);
            summary.add(turn, action);
        }
        summary
    }

    fn add(&mut self, turn: &'a Turn<'a>, action: Action) {
        let named = |effect| Box::new(WorkloadEffect::new(turn.workload, effect));
        let (slot, action) = match action {
            Action::Start(effect) => return self.pending.push((turn, effect)),
            Action::Report(TargetState::Done { instances }) => return self.add_rolled_out(turn, instances),
            Action::Write(effect) => (&mut self.write, Action::Write(named(effect))),
            Action::WriteWhenStable { write, fingerprint, wait } => {
                (&mut self.write, Action::WriteWhenStable { write: named(write), fingerprint, wait })
            }
            Action::TargetGone(_) | Action::Report(TargetState::ChangedExternally(_)) => (&mut self.changed, action),
            Action::Report(TargetState::Faulty(_)) => (&mut self.fault, action),
            Action::Report(TargetState::Stale(_)) => (&mut self.stale, action),
            other => (&mut self.working, other),
        };
        slot.get_or_insert(action);
    }

    fn add_rolled_out(&mut self, turn: &Turn<'_>, instances: Vec<Instance>) {
        let title = &turn.workload.title;
        for instance in &instances {
            if let InstanceState::Failing(reason) = &instance.state {
                self.fault.get_or_insert_with(|| Action::faulty(Reason::PodFaulty, format!("{title}: {reason}")));
            }
        }
        if turn.state == TurnState::Written {
            self.unready = instances.iter().find_map(Instance::unready_reason).map(String::from);
            self.restarted.extend(instances.iter().filter(|instance| instance.restarts > 0).cloned());
        }
        self.instances.extend(instances);
    }

    /// What the written workloads still need before the next workload's turn, or before the app is done.
    fn take_unfinished(&mut self) -> Option<Action> {
        self.stale.take().or(self.write.take()).or(self.working.take())
    }

    /// The next workload, and the write that sets its images.
    fn take_pending(&mut self, context: &AttemptContext<'_>) -> Option<(&'a Turn<'a>, WorkloadEffect)> {
        if self.pending.is_empty() {
            return None;
        }
        let (turn, effect) = self.pending.remove(0);
        Some((turn, WorkloadEffect::recorded(turn.workload, effect, PlanDirection::of(context))))
    }
}

impl AppObservation {
    pub fn next_action(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let plan = match AppPlan::of(context) {
            Ok(plan) => plan,
            Err(error) => return (Action::gone(error), Progress::default()),
        };
        let turns = match self.turns(&plan, context) {
            Ok(turns) => turns,
            Err(wait) => return (Action::TargetGone(wait), Progress::default()),
        };
        let mut summary = TurnSummary::new(&turns, context);
        let progress = summary.progress;

        // Any other action would tell the Upgrader that the attempt has started.
        if !context.has_started && turns.iter().all(|turn| turn.state != TurnState::Written) {
            if let Some((_, write)) = summary.take_pending(context) {
                return (Action::start(write), progress);
            }
            if !context.is_rollback && plan.workloads.iter().any(|entry| entry.needs_write) {
                return (Action::gone("the workloads to upgrade have changed since preflight"), progress);
            }
        }
        let is_recovery = context.is_rollback || (context.is_repair && plan.purpose != PlanPurpose::Upgrade);
        let action = if is_recovery { go_back(summary, &turns, context) } else { self.go_on(summary, &turns, context) };
        (action, progress)
    }

    /// In an upgrade, any doubt about the version keeps it from the next workload.
    fn go_on(&self, mut summary: TurnSummary<'_>, turns: &[Turn<'_>], context: &AttemptContext<'_>) -> Action {
        if let Some(action) = summary.changed.take().or(summary.fault.take()).or_else(|| summary.take_unfinished()) {
            return action;
        }
        // A workload that is gone may be about to be created again.
        if let Some(wait) = &self.unused_repository {
            return Action::Report(TargetState::Working(wait.clone()));
        }
        if !self.has_pods() {
            return Action::working(NO_PODS);
        }
        let Some((turn, write)) = summary.take_pending(context) else { return Action::done(summary.instances) };
        if let Some(reason) = &summary.unready {
            return wait_for_turn(turn, reason);
        }
        if let Some(action) = finishing_write(turns) {
            return action;
        }
        if let Some(blocker) = turn.start_blocker(context) {
            if blocker.reason.is_unknown() {
                return Action::Report(TargetState::Stale(blocker.message));
            }
            return Action::Report(TargetState::Working(blocker));
        }
        // The workloads that have the new version may be what breaks a workload that does not.
        if !context.is_repair
            && let Some(reason) = summary.pending.iter().find_map(|(later, _)| later.outage(context))
        {
            return wait_for_turn(turn, &reason);
        }
        advance(turn, write, &summary.restarted)
    }
}

/// Without a readiness probe, a crashing container is reported as ready between its crashes.
fn advance(turn: &Turn<'_>, write: WorkloadEffect, restarted: &[Instance]) -> Action {
    let Some(first) = restarted.first() else { return Action::advance(write) };
    let message =
        format!("{} is next, but {} has restarted, and must stay ready for faultyFor", turn.workload.title, first.name);
    Action::AdvanceWhenStable {
        write: Box::new(write),
        fingerprint: restarted.iter().map(|pod| format!("{} {} ", pod.id, pod.restarts)).collect(),
        wait: Wait::new(Reason::InProgress, message),
    }
}

/// A rollback keeps its order, but does not wait while a workload is broken: the workloads that went back first may be
/// unable to turn ready until the broken one has gone back too.
fn go_back(mut summary: TurnSummary<'_>, turns: &[Turn<'_>], context: &AttemptContext<'_>) -> Action {
    let is_urgent = summary.fault.is_some() || summary.pending.iter().any(|(turn, _)| turn.outage(context).is_some());
    let unfinished = summary.write.take().or(summary.fault.take()).or_else(|| summary.take_unfinished());
    let Some((turn, write)) = summary.take_pending(context) else {
        // A workload that someone else has changed fails the rollback, but only once the others are back.
        return unfinished.or(summary.changed).unwrap_or(Action::done(summary.instances));
    };
    if !is_urgent {
        let unready = summary.unready.map(|reason| wait_for_turn(turn, &reason));
        if let Some(action) = unfinished.or(unready).or_else(|| finishing_write(turns)) {
            return action;
        }
    }
    // An automatic rollback waits for no window.
    if context.is_rollback { Action::write(write) } else { Action::advance(write) }
}

fn wait_for_turn(turn: &Turn<'_>, reason: &str) -> Action {
    Action::working(format!("{} is next, but {reason}", turn.workload.title))
}

/// The wait for the next workload's window can be long, and the attempt may be aborted in it. So a workload that is
/// rolled out gets its own update strategy back first.
fn finishing_write(turns: &[Turn<'_>]) -> Option<Action> {
    turns.iter().filter(|turn| turn.state == TurnState::Written).find_map(|turn| {
        let write = turn.workload.observation.finishing_write()?;
        Some(Action::write(WorkloadEffect::new(turn.workload, Box::new(write))))
    })
}
