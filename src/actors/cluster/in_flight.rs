//! Stores the reports of attempts in flight, and decides whether each attempt may continue.

use std::{sync::Arc, time::Duration};

use actix::{
    ActorFutureExt, Context, Handler, MailboxError, Message, MessageResult, ResponseActFuture, WrapFuture, fut,
};
use futures::FutureExt;
use jiff::Timestamp;
use tokio::time::Instant;

use super::ClusterActor;
use crate::{
    actors::{
        admission::DecideActivity,
        scheduler::{DecideFirstWrite, ResetBackoff},
        upgrader::RunAttempt,
    },
    domain::{
        admission::{Activity, Decision},
        events::change::Change,
        health::CheckReading,
        reconcile::preflight_result::StartRequest,
        spec::fleet::UpgradeSpec,
        types::{
            names::{AttemptId, UpgradeId},
            wait::Wait,
        },
        upgrade::{SlotState, Upgrade, UpgradeEvent, attempt::AttemptReport},
    },
    util::limiter::Priority,
};

/// An Upgrader that has just started asks for the attempts in flight.
#[derive(Message)]
#[rtype("Vec<RunAttempt>")]
pub struct ListInFlight;

/// Asks for the upgrade that has this attempt in flight.
#[derive(Message)]
#[rtype("Option<Arc<Upgrade>>")]
pub struct FindInFlight(pub AttemptId);

/// Stores an attempt's report. The reply comes after the commit, and is false if the report comes too late.
#[derive(Message)]
#[rtype("bool")]
pub struct RecordReport(pub AttemptId, pub AttemptReport);

/// Asks whether an attempt may perform an activity.
#[derive(Message)]
#[rtype("Result<AttemptDecision, MailboxError>")]
pub struct RequestDecision(pub AttemptId, pub Activity);

/// Whether an attempt in flight may continue.
#[derive(Clone, PartialEq)]
pub enum AttemptDecision {
    Proceed,
    Hold(Wait),
    /// The attempt has been ended, and must write nothing more.
    Ended,
}

impl ClusterActor {
    fn find_in_flight(&self, attempt: &AttemptId) -> Option<Arc<Upgrade>> {
        self.reconciler
            .in_flight()
            .find(|upgrade| upgrade.in_flight().is_some_and(|current| current.id == *attempt))
            .cloned()
    }

    /// A closing attempt is still in flight, but must leave its target alone.
    fn find_not_closing(&self, attempt: &AttemptId) -> Option<Arc<Upgrade>> {
        self.find_in_flight(attempt).filter(|upgrade| upgrade.in_flight().is_some_and(|attempt| !attempt.is_closing()))
    }

    /// Whether a probe would find nothing new after the fresh read that has just ended this upgrade successfully.
    fn can_skip_probe_after(&self, id: &UpgradeId) -> bool {
        let is_finished = |spec: &UpgradeSpec| {
            self.reconciler.get(&spec.id).is_some_and(|upgrade| {
                let has_read_alerts = upgrade.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
                let is_single_workload =
                    !spec.rollout.has_target_selector && !spec.rollout.policy.capabilities.whole_cluster;
                is_single_workload
                    && upgrade.is_on_final_version()
                    && spec.rollout.has_identity(&upgrade.settings_hash)
                    && has_read_alerts
            })
        };
        let is_healthy = self.reconciler.cluster().reachable == Some(true)
            && self
                .components
                .iter()
                .all(|(_, component)| !component.is_pending && component.reading == CheckReading::default());
        let needs_probe = self.running_probe.is_some() || self.has_timed_probe || self.has_stopped_run;
        let specs = self.reconciler.specs();
        is_healthy && !needs_probe && specs.iter().any(|spec| spec.id == *id) && specs.iter().all(is_finished)
    }

    /// Applies an event to an upgrade in flight. If the event ends the attempt, also schedules the next probe.
    fn transition(&mut self, before: &Upgrade, event: UpgradeEvent, ctx: &mut Context<Self>) -> Vec<Change> {
        let now = Timestamp::now();
        let mut changes = self.reconciler.transition(&before.id, event, now);
        let has_failed = |upgrade: &Upgrade| upgrade.has_failure() && !upgrade.is_on_final_version();
        if !self.components.is_empty()
            && self.reconciler.get(&before.id).is_none_or(|after| has_failed(after) != has_failed(before))
        {
            changes.extend(self.update_health(now));
        }
        let Some(after) = self.reconciler.get(&before.id).filter(|after| after.in_flight().is_none()) else {
            return changes;
        };
        // An attempt that was withdrawn, or only resumed after its result, may restart at once, so probes back off.
        let is_withdrawn = after.run == before.run && after.attempt().is_none();
        let may_repeat = is_withdrawn || before.in_flight().is_some_and(|attempt| attempt.result.is_some());
        changes.extend(self.update_listing(now));
        if self.probe_plan.is_some() {
            self.probe_target_after_attempt(before, may_repeat, ctx);
        } else if self.can_skip_probe_after(&before.id) {
            let first_delay =
                before.in_flight().and_then(|attempt| attempt.policy.probe_delay_after_success(Duration::ZERO));
            self.scheduler.actor_ref.tell(ResetBackoff);
            self.schedule_probe(false, first_delay, ctx);
        } else if may_repeat {
            self.cancel_probe(ctx);
            self.schedule_probe(true, None, ctx);
        } else {
            self.scheduler.actor_ref.tell(ResetBackoff);
            self.restart_probe(Priority::Urgent, ctx);
        }
        changes
    }

    /// In a cluster with many targets, a running probe goes on: attempts may end faster than a complete probe does.
    fn probe_target_after_attempt(&mut self, before: &Upgrade, may_repeat: bool, ctx: &mut Context<Self>) {
        // What the running probe has read while the cluster's nodes were being drained says nothing about health.
        if before.is_upgrading_cluster() {
            self.restart_probe(Priority::Urgent, ctx);
        }
        // The cleanup after a failure is in no queue, and needs the slot that has just become free.
        let polled = self.probe_plan.iter().flat_map(|plan| plan.polled()).filter(|id| **id != before.id);
        let needs_cleanup =
            |id: &&UpgradeId| self.reconciler.get(id).is_some_and(|upgrade| upgrade.needs_prompt_probe());
        for id in polled.filter(needs_cleanup).cloned().collect::<Vec<_>>() {
            self.request_target_probe(id);
        }
        match &mut self.probe_plan {
            Some(plan) if may_repeat && self.running_probe.is_none() => {
                plan.poll(&before.id, None, Instant::now());
                self.plan_next_probe(None, ctx);
            }
            Some(_) | None => self.request_target_probe(before.id.clone()),
        }
    }

    /// Applies Admission's decision to the upgrade. Returns the decision for the attempt, and the changes to store.
    fn apply_decision(
        &mut self,
        attempt: &AttemptId,
        decision: Decision,
        ctx: &mut Context<Self>,
    ) -> (AttemptDecision, Vec<Change>) {
        let Some(upgrade) = self.find_not_closing(attempt) else { return (AttemptDecision::Ended, Vec::new()) };
        match decision {
            Decision::Proceed => (AttemptDecision::Proceed, Vec::new()),
            Decision::Hold(wait) => (AttemptDecision::Hold(wait), Vec::new()),
            Decision::Resume => (
                AttemptDecision::Proceed,
                self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::AllSlots), ctx),
            ),
            Decision::Park(wait) => {
                // An attempt that has released its slots no longer keeps the cluster's other targets from starting.
                self.queue_probe(Priority::Urgent);
                (
                    AttemptDecision::Hold(wait),
                    self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::WaveSlotOnly), ctx),
                )
            }
            Decision::Abandon(reason) => {
                (AttemptDecision::Ended, self.transition(&upgrade, UpgradeEvent::Abandoned(reason), ctx))
            }
        }
    }
}

impl Handler<ListInFlight> for ClusterActor {
    type Result = MessageResult<ListInFlight>;

    fn handle(&mut self, _: ListInFlight, _: &mut Context<Self>) -> Self::Result {
        let run_attempt = |upgrade: &Arc<Upgrade>| RunAttempt {
            upgrade: upgrade.clone(),
            connection: self.connection.clone(),
            lease: None,
            reader: None,
        };
        MessageResult(self.reconciler.in_flight().map(run_attempt).collect())
    }
}

impl Handler<FindInFlight> for ClusterActor {
    type Result = Option<Arc<Upgrade>>;

    fn handle(&mut self, FindInFlight(attempt): FindInFlight, _: &mut Context<Self>) -> Self::Result {
        self.find_in_flight(&attempt)
    }
}

impl Handler<RecordReport> for ClusterActor {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, RecordReport(attempt, report): RecordReport, ctx: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("cluster");
        let accepts = |upgrade: &Arc<Upgrade>| upgrade.in_flight().is_some_and(|attempt| attempt.accepts(&report));
        let Some(before) = self.find_in_flight(&attempt).filter(accepts) else { return Box::pin(fut::ready(false)) };
        let changes = self.transition(&before, UpgradeEvent::Reported(report), ctx);
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.is_ok()))
    }
}

impl Handler<RequestDecision> for ClusterActor {
    type Result = ResponseActFuture<Self, <RequestDecision as Message>::Result>;

    fn handle(&mut self, RequestDecision(attempt, activity): RequestDecision, _: &mut Context<Self>) -> Self::Result {
        let Some(upgrade) = self.find_not_closing(&attempt) else {
            return Box::pin(fut::ready(Ok(AttemptDecision::Ended)));
        };
        let is_first_write =
            activity == Activity::Write && upgrade.in_flight().is_some_and(|attempt| attempt.is_starting());
        let decision = if is_first_write {
            let mut specs = self.reconciler.specs().iter();
            let Some(spec) = specs.find(|spec| spec.id == upgrade.id && spec.run == upgrade.run) else {
                // After a restart there are no specs at first, which says nothing about the fleet file.
                let wait = if self.assignment.is_some() { Wait::removed() } else { Wait::not_in_fleet_file() };
                return Box::pin(fut::ready(Ok(AttemptDecision::Hold(wait))));
            };
            let request = DecideFirstWrite(StartRequest::new(spec, &upgrade, None));
            self.scheduler.actor_ref.ask(request).map(Result::flatten).left_future()
        } else {
            self.admission.ask(DecideActivity(upgrade, activity)).right_future()
        };
        Box::pin(decision.into_actor(self).map(move |decision, this, ctx| {
            let (attempt_decision, changes) = this.apply_decision(&attempt, decision?, ctx);
            this.services.save_later(changes, ctx);
            Ok(attempt_decision)
        }))
    }
}
