//! Sends one effect: stores the intent, checks the gates once more, sends, and handles the response.

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::{
    reporter::AttemptStopped,
    task::{AttemptTask, Flow, Interruption, SentEffect, WatchSession},
};
use crate::{
    actors::cluster::AttemptDecision,
    clients::Clients,
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{attempt::AttemptReport, progress::TargetState},
    },
    drivers::Effect,
    k8s::{
        client::CALL_DEADLINE,
        error::{ApiError, ErrorKind},
        read::Reader,
    },
};

/// No write relies on an observation that is older than this, plus the time that a read takes.
pub const MAX_OBSERVATION_AGE: Duration = Duration::from_secs(2);
/// Within this time a watch shows a write that has landed, unless the watch is dead.
const RETRY_AFTER_SUCCESS: Duration = Duration::from_secs(10);
const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(250);
pub const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// The role of an effect in its attempt. Each matches a variant of the driver's action.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EffectPurpose {
    Prepare,
    Start,
    Advance,
    Release,
    Restrict,
    /// One of the attempt's last writes. Its result is read directly, which is cheaper than opening watches.
    Cleanup,
    Other,
}

/// The result of performing a driver's action.
pub enum ActionOutcome {
    /// The target's state, for the progress tracker, and the longest time to wait before the next iteration.
    State(TargetState, Duration),
    /// The action has no state to report, and the loop does this instead.
    Instead(Flow),
}

impl AttemptTask<'_> {
    /// Sends an effect, unless it was just sent or a gate holds it back.
    pub async fn send(
        &mut self,
        effect: Box<dyn Effect>,
        purpose: EffectPurpose,
        session: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let effect = effect.as_ref();
        let idempotency_key = effect.idempotency_key();
        if let Some(sent) = &session.last_sent
            && sent.idempotency_key == idempotency_key
        {
            return Ok(match sent.retry_after.saturating_sub(sent.at.elapsed()) {
                Duration::ZERO => ActionOutcome::Instead(Flow::Reread),
                remaining => ActionOutcome::State(sent.state.clone(), remaining),
            });
        }
        if purpose == EffectPurpose::Prepare {
            self.reporter.report_later(AttemptReport::Preparing);
        }
        self.reporter.report_and_commit(AttemptReport::WriteIntended(effect.description().to_owned())).await?;
        fail::fail_point!("upgrader");
        if let Some(flow) = self.recheck_gates(purpose, session).await? {
            return Ok(ActionOutcome::Instead(flow));
        }

        let response = send_in_time(effect, &Clients { kubernetes: &mut session.reader }).await;
        let working = TargetState::Working(Wait::new(Reason::InProgress, effect.description()));
        let (state, retry_after) = match &response {
            Ok(value) => {
                session.is_fresh = false;
                self.record_success(effect, purpose, value).await?;
                (working, RETRY_AFTER_SUCCESS)
            }
            Err(error) => match error.kind {
                // Preflight repeats the write as a dry run, and holds the next start until the webhook answers.
                ErrorKind::WebhookDown if purpose == EffectPurpose::Start && self.reporter.attempt.is_starting() => {
                    if let Some(write) = effect.as_kubernetes_write() {
                        let target = self.reporter.upgrade.id.target.clone();
                        session.reader.client().blocked_writes().insert(target, write.clone());
                    }
                    return Ok(ActionOutcome::Instead(self.withdraw(error.wait())));
                }
                ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::WebhookDown => {
                    return Err(error.clone().into());
                }
                ErrorKind::Conflict | ErrorKind::NotFound => (working, RETRY_AFTER_CONFLICT),
                ErrorKind::Refused | ErrorKind::Forbidden
                    if matches!(purpose, EffectPurpose::Prepare | EffectPurpose::Start) =>
                {
                    (TargetState::Faulty(Wait::new(Reason::Refused, error.to_string())), RETRY_AFTER_REFUSAL)
                }
                ErrorKind::Refused | ErrorKind::Forbidden | ErrorKind::DisruptionBudget => {
                    (TargetState::Working(error.wait()), RETRY_AFTER_REFUSAL)
                }
            },
        };
        let can_observe_now = refresh_reader(&mut session.reader, effect, purpose, &response);
        session.last_sent = Some(SentEffect { idempotency_key, state: state.clone(), at: Instant::now(), retry_after });
        Ok(ActionOutcome::State(state, if can_observe_now { Duration::ZERO } else { retry_after }))
    }

    /// Storing the intent took time, so the Lease, the gates, the observation's age and the leadership are checked
    /// again. Returns what to do instead of sending.
    async fn recheck_gates(
        &mut self,
        purpose: EffectPurpose,
        session: &WatchSession,
    ) -> Result<Option<Flow>, Interruption> {
        self.ensure_lease(session.reader.client()).await?;
        let activity = if purpose == EffectPurpose::Advance { Activity::Advance } else { Activity::Write };
        let instead = match purpose {
            EffectPurpose::Restrict => None,
            EffectPurpose::Release => {
                let is_allowed = self.reporter.request_decision(activity).await? == AttemptDecision::Proceed;
                (!is_allowed).then_some(Flow::Proceed)
            }
            _ => self.gate(activity).await?,
        };
        if instead.is_some() {
            return Ok(instead);
        }
        // Where reading is slow, reading again would give nothing newer.
        let max_age = MAX_OBSERVATION_AGE + session.read_took.min(CALL_DEADLINE);
        if session.seen_at.elapsed() > max_age || !self.lease.is_safe_to_write() {
            return Ok(Some(Flow::Reread));
        }
        self.ensure_leader()?;
        Ok(None)
    }

    async fn record_success(
        &mut self,
        effect: &dyn Effect,
        purpose: EffectPurpose,
        value: &Value,
    ) -> Result<(), AttemptStopped> {
        // The result comes first, so that an attempt that is stored as started also has the result.
        if let Some(key) = effect.result_key() {
            self.reporter
                .report_and_commit(AttemptReport::EffectResult { key: key.to_owned(), value: value.clone() })
                .await?;
        }
        if purpose == EffectPurpose::Start {
            self.reporter.report_and_commit(AttemptReport::WriteApplied).await?;
        }
        Ok(())
    }
}

/// The Lease covers a write for only so long, so every effect gets the deadline that a Kubernetes call already has.
async fn send_in_time(effect: &dyn Effect, clients: &Clients<'_>) -> Result<Value, ApiError> {
    if effect.as_kubernetes_write().is_some() {
        return effect.send(clients).await;
    }
    timeout(CALL_DEADLINE, effect.send(clients)).await.unwrap_or_else(|_| {
        Err(ApiError::unavailable(effect.description(), format!("no answer within {} s", CALL_DEADLINE.as_secs())))
    })
}

/// Updates the reader after an effect that no watch will show: an effect outside Kubernetes, or a cleanup write.
/// Returns whether it is worth observing again at once.
fn refresh_reader(
    reader: &mut Reader,
    effect: &dyn Effect,
    purpose: EffectPurpose,
    response: &Result<Value, ApiError>,
) -> bool {
    let Some(write) = effect.as_kubernetes_write() else {
        reader.clear_external();
        return response.is_ok();
    };
    let has_object_changed = match response {
        Ok(_) => true,
        Err(error) => error.kind == ErrorKind::Conflict,
    };
    if purpose != EffectPurpose::Cleanup || !has_object_changed {
        return false;
    }
    let path = write.list_path(reader.client());
    if !response.as_ref().is_ok_and(|object| reader.update(&path, object)) {
        reader.relist(&path);
    }
    true
}
