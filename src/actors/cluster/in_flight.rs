//! The Cluster's side of an attempt in flight: its reports, and its leave to go on.

use std::{sync::Arc, time::Duration};

use actix::{
    ActorFutureExt, Context, Handler, MailboxError, Message, MessageResult, ResponseActFuture, WrapFuture, fut,
};
use futures::FutureExt;
use jiff::Timestamp;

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

/// The answer comes once the report is stored. It is false for an attempt that is no longer in flight.
#[derive(Message)]
#[rtype("bool")]
pub struct RecordReport(pub AttemptId, pub AttemptReport);

/// Asks whether the attempt may take its next step.
#[derive(Message)]
#[rtype("Result<AttemptDecision, MailboxError>")]
pub struct RequestDecision(pub AttemptId, pub Activity);

#[derive(Clone, PartialEq)]
pub enum AttemptDecision {
    Proceed,
    Hold(Wait),
    /// The attempt has been ended, and must write nothing more.
    Ended,
}

impl ClusterActor {
    fn flying(&self, attempt: &AttemptId) -> Option<Arc<Upgrade>> {
        self.reconciler.in_flight().find(|upgrade| upgrade.in_flight().is_some_and(|it| it.id == *attempt)).cloned()
    }

    /// Whether a probe would find no more than the fresh read that has just ended this upgrade well.
    fn is_at_rest_after(&self, id: &UpgradeId) -> bool {
        let is_settled = |entry: &UpgradeSpec| {
            self.reconciler.get(&entry.id).is_some_and(|it| {
                let has_alerts = it.last_result.as_ref().is_none_or(|last| last.alerts.is_some());
                let is_plain = !entry.rollout.has_target_selector && !entry.rollout.policy.nature.whole_cluster;
                is_plain && it.is_on_final_version() && entry.rollout.has_identity(&it.settings_hash) && has_alerts
            })
        };
        let is_well = self.reconciler.cluster().reachable == Some(true)
            && self.components.iter().all(|(_, it)| !it.is_pending && it.reading == CheckReading::default());
        let is_asked = self.probing.is_some() || self.has_timed_probe || self.has_stopped_run;
        let entries = self.reconciler.specs();
        is_well && !is_asked && entries.iter().any(|entry| entry.id == *id) && entries.iter().all(is_settled)
    }

    /// Moves an upgrade in flight on, and does what follows if that ends its attempt.
    fn transition(&mut self, before: &Upgrade, event: UpgradeEvent, ctx: &mut Context<Self>) -> Vec<Change> {
        let now = Timestamp::now();
        let mut changes = self.reconciler.transition(&before.id, event, now);
        if !self.components.is_empty() {
            changes.extend(self.update_health(now));
        }
        let Some(after) = self.reconciler.get(&before.id).filter(|after| after.in_flight().is_none()) else {
            return changes;
        };
        // One that was withdrawn, or only taken up again, may come straight back.
        let is_withdrawn = after.run == before.run && after.attempt().is_none();
        let may_repeat = is_withdrawn || before.in_flight().is_some_and(|attempt| attempt.result.is_some());
        changes.extend(self.record_listing(now));
        if self.is_at_rest_after(&before.id) {
            let first_pause =
                before.in_flight().and_then(|attempt| attempt.policy.probe_delay_after_success(Duration::ZERO));
            self.scheduler.actor_ref.tell(ResetBackoff);
            self.plan_probe(false, first_pause, ctx);
        } else if may_repeat {
            self.cancel_probe(ctx);
            self.plan_probe(true, None, ctx);
        } else {
            self.scheduler.actor_ref.tell(ResetBackoff);
            self.probe_afresh(Priority::Urgent, ctx);
        }
        changes
    }

    fn take_leave(
        &mut self,
        attempt: &AttemptId,
        leave: Decision,
        ctx: &mut Context<Self>,
    ) -> (AttemptDecision, Vec<Change>) {
        let Some(upgrade) = self.flying(attempt) else { return (AttemptDecision::Ended, Vec::new()) };
        match leave {
            Decision::Proceed => (AttemptDecision::Proceed, Vec::new()),
            Decision::Hold(wait) => (AttemptDecision::Hold(wait), Vec::new()),
            Decision::Resume => {
                (AttemptDecision::Proceed, self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::Held), ctx))
            }
            Decision::Park(wait) => {
                // Its other targets are free to move now.
                self.request_probe(Priority::Urgent);
                (
                    AttemptDecision::Hold(wait),
                    self.transition(&upgrade, UpgradeEvent::SlotChanged(SlotState::Parked), ctx),
                )
            }
            Decision::Abandon(why) => {
                (AttemptDecision::Ended, self.transition(&upgrade, UpgradeEvent::Abandoned(why), ctx))
            }
        }
    }
}

impl Handler<ListInFlight> for ClusterActor {
    type Result = MessageResult<ListInFlight>;

    fn handle(&mut self, _: ListInFlight, _: &mut Context<Self>) -> Self::Result {
        let follow = |upgrade: &Arc<Upgrade>| RunAttempt {
            upgrade: upgrade.clone(),
            connection: self.connection.clone(),
            lease: None,
            reader: None,
        };
        MessageResult(self.reconciler.in_flight().map(follow).collect())
    }
}

impl Handler<RecordReport> for ClusterActor {
    type Result = ResponseActFuture<Self, bool>;

    fn handle(&mut self, RecordReport(attempt, report): RecordReport, ctx: &mut Context<Self>) -> Self::Result {
        fail::fail_point!("cluster");
        let Some(before) = self.flying(&attempt) else { return Box::pin(fut::ready(false)) };
        let changes = self.transition(&before, UpgradeEvent::Reported(report), ctx);
        Box::pin(self.services.save(changes).map(|saved, _, _| saved.is_ok()))
    }
}

impl Handler<RequestDecision> for ClusterActor {
    type Result = ResponseActFuture<Self, <RequestDecision as Message>::Result>;

    fn handle(&mut self, RequestDecision(attempt, activity): RequestDecision, _: &mut Context<Self>) -> Self::Result {
        let Some(upgrade) = self.flying(&attempt) else { return Box::pin(fut::ready(Ok(AttemptDecision::Ended))) };
        let is_opening =
            activity == Activity::Write && upgrade.in_flight().is_some_and(|attempt| attempt.is_starting());
        let leave = if is_opening {
            let mut entries = self.reconciler.specs().iter();
            let Some(entry) = entries.find(|entry| entry.id == upgrade.id && entry.run == upgrade.run) else {
                return Box::pin(fut::ready(Ok(AttemptDecision::Hold(Wait::not_in_fleet_file()))));
            };
            self.scheduler
                .actor_ref
                .ask(DecideFirstWrite(StartRequest::new(entry, &upgrade, None)))
                .map(Result::flatten)
                .left_future()
        } else {
            self.admission.ask(DecideActivity(upgrade, activity)).right_future()
        };
        Box::pin(leave.into_actor(self).map(move |leave, this, ctx| {
            let (passage, changes) = this.take_leave(&attempt, leave?, ctx);
            this.services.save_later(changes, ctx);
            Ok(passage)
        }))
    }
}
