//! Asks the Scheduler for the cluster's next probe: at once, or after a delay.

use std::{collections::HashMap, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use tokio::time::Instant;

use super::ClusterActor;
use crate::{
    actors::scheduler::{RequestProbe, ScheduleProbe},
    domain::{
        reconcile::ProbeTiming,
        types::{
            names::{RolloutName, UpgradeId},
            wait::Reason,
        },
        upgrade::Upgrade,
    },
    util::limiter::Priority,
};

/// The probe interval while another holder has a target's Lease, which is taken over only after it is seen unchanged.
const LOCKED_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// A connection stays open if the next probe is due within this time.
const KEEP_CONNECTION_FOR: Duration = Duration::from_secs(15);

/// Whether the upgrade waits for something that no event will report.
fn needs_polling(upgrade: &Upgrade) -> bool {
    let has_follow_up = upgrade.failure().is_some_and(|failure| failure.follow_up.is_some());
    has_follow_up || (upgrade.is_waiting() && upgrade.current_waits().iter().any(|wait| wait.reason.needs_polling()))
}

impl ClusterActor {
    pub(super) fn cancel_probe(&mut self, ctx: &mut Context<Self>) {
        if let Some(running_probe) = self.running_probe.take() {
            ctx.cancel_future(running_probe);
        }
        if let Some(plan) = &mut self.probe_plan {
            plan.abandon();
        }
        self.pending_probe = None;
        self.generation += 1;
    }

    /// Cancels a running probe, whose results would be out of date, and requests a new probe.
    pub(super) fn restart_probe(&mut self, priority: Priority, ctx: &mut Context<Self>) {
        self.cancel_probe(ctx);
        self.request_probe(priority);
    }

    fn default_priority(&self) -> Priority {
        if self.reconciler.cluster().reachable == Some(false) { Priority::FailedBefore } else { Priority::Normal }
    }

    /// Requests a probe of every target.
    pub(super) fn request_probe(&mut self, priority: Priority) {
        if let Some(plan) = &mut self.probe_plan {
            plan.request_complete(Instant::now());
        }
        self.queue_probe(priority);
    }

    /// A start relies on the targets that its own selector, or that of an earlier rollout, has upgraded in this
    /// cluster. Only a complete probe reads them all.
    pub(super) fn count_start(&mut self, rollout: &RolloutName) {
        let (Some(plan), Some(assignment)) = (&mut self.probe_plan, &self.assignment) else { return };
        let mut specs = assignment.spec_of(rollout).into_iter().chain(assignment.earlier_specs(rollout));
        if specs.any(|spec| spec.rollout.has_target_selector) {
            let matches = self.reconciler.cluster().matches.get(rollout);
            plan.count_start(matches.map_or(1, |matches| matches.targets.len()), Instant::now());
        }
    }

    /// Requests an urgent probe that covers at least this upgrade, and can start it.
    pub(super) fn request_target_probe(&mut self, id: UpgradeId) {
        if let Some(plan) = &mut self.probe_plan {
            plan.reset_backoff(&id);
            plan.request(id);
        }
        self.queue_probe(Priority::Urgent);
    }

    /// Queues a probe of whatever is due: now, or as soon as the running probe has ended.
    pub(super) fn queue_probe(&mut self, priority: Priority) {
        if self.running_probe.is_some() {
            if self.pending_probe != Some(Priority::Urgent) {
                self.pending_probe = Some(priority);
            }
            return;
        }
        let is_urgent = priority == Priority::Urgent;
        self.scheduler.actor_ref.tell(RequestProbe(if is_urgent { priority } else { self.default_priority() }));
        if self.connection_permit.is_none() && !is_urgent {
            self.close_idle_connection();
        }
    }

    /// Sets the timer for the next probe, and closes the connection unless it is needed again soon.
    pub(super) fn schedule_probe(&mut self, is_blocked: bool, within: Option<Duration>, ctx: &mut Context<Self>) {
        let scheduled =
            self.scheduler.actor_ref.ask(ScheduleProbe { is_blocked, within, priority: self.default_priority() });
        ctx.spawn(scheduled.into_actor(self).map(|delay, this, _| {
            let is_needed_soon =
                delay.is_ok_and(|delay| delay < KEEP_CONNECTION_FOR) || this.reconciler.in_flight().next().is_some();
            if !is_needed_soon {
                this.connection_permit = None;
            } else if this.connection_permit.is_none() {
                this.connection_permit = this.services.kept_connections.clone().try_acquire_owned().ok();
            }
            if this.connection_permit.is_none() {
                this.close_idle_connection();
            }
        }));
    }

    fn close_idle_connection(&mut self) {
        if let Some(connection) = &mut self.connection {
            connection.close_sockets();
        }
    }

    /// Queues or schedules the probe that follows the one which has just ended, or has been left out.
    pub(super) fn plan_next_probe(&mut self, within: Option<Duration>, ctx: &mut Context<Self>) {
        let has_requests = self.probe_plan.as_ref().is_some_and(|plan| plan.has_requests());
        if let Some(priority) = self.pending_probe.take().or(has_requests.then_some(Priority::Urgent)) {
            return self.queue_probe(priority);
        }
        let is_unreachable = self.reconciler.cluster().reachable != Some(true);
        if let Some(plan) = &self.probe_plan {
            return self.schedule_probe(is_unreachable, Some(plan.delay(Instant::now())), ctx);
        }
        let is_blocked = is_unreachable || self.reconciler.listed().any(|upgrade| needs_polling(upgrade));
        let is_locked = self.reconciler.listed().any(|upgrade| upgrade.waits_for(Reason::Locked));
        self.schedule_probe(is_blocked, within.into_iter().chain(is_locked.then_some(LOCKED_POLL_INTERVAL)).min(), ctx);
    }

    /// In a cluster with many targets, sets the timer of each target that a probe has covered.
    pub(super) fn set_target_timers(&mut self, covered: &[UpgradeId], timings: &HashMap<UpgradeId, ProbeTiming>) {
        let Some(plan) = &mut self.probe_plan else { return };
        let now = Instant::now();
        plan.finish(now);
        for upgrade in covered.iter().filter_map(|id| self.reconciler.get(id)) {
            let id = &upgrade.id;
            plan.set_timer(id, timings.get(id).copied().unwrap_or_default(), now);
            if needs_polling(upgrade) {
                plan.poll(id, upgrade.waits_for(Reason::Locked).then_some(LOCKED_POLL_INTERVAL), now);
            } else if upgrade.in_flight().is_none() {
                plan.reset_backoff(id);
            }
        }
    }
}
