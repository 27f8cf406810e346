//! Sending one write: its intent is stored, and the guards are asked once more.

use std::time::Duration;

use tokio::time::Instant;

use super::attempt_loop::{AttemptTask, Flow, Interruption, SentEffect, WatchSession};
use crate::{
    clients::Clients,
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{attempt::AttemptReport, progress::TargetState},
    },
    drivers::Effect,
    k8s::{client::CALL_DEADLINE, error::ErrorKind},
};

/// No write rests on an observation that is older than this, plus the time that a read takes.
pub const MAX_OBSERVATION_AGE: Duration = Duration::from_secs(2);
/// By then a watch has shown a write that landed, unless the watch is dead.
const RETRY_AFTER_SUCCESS: Duration = Duration::from_secs(10);
const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(250);
pub const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// What a write means for its attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EffectPurpose {
    Prepare,
    Start,
    Advance,
    /// It is among the last, so its outcome is read and not watched for.
    Cleanup,
    Other,
}

pub enum ActionOutcome {
    /// How the target stands for it, and when to try again.
    State(TargetState, Duration),
    Instead(Flow),
}

impl AttemptTask<'_> {
    pub async fn send(
        &mut self,
        write: Box<dyn Effect>,
        purpose: EffectPurpose,
        sight: &mut WatchSession,
    ) -> Result<ActionOutcome, Interruption> {
        let idempotency_key = write.idempotency_key();
        if let Some(sent) = sight.last_sent.as_ref().filter(|sent| sent.idempotency_key == idempotency_key) {
            return Ok(match sent.retry_after.saturating_sub(sent.at.elapsed()) {
                Duration::ZERO => ActionOutcome::Instead(Flow::Reread),
                within => ActionOutcome::State(sent.state.clone(), within),
            });
        }
        let client = sight.reader.client().clone();
        if purpose == EffectPurpose::Prepare {
            self.reporter.note(AttemptReport::Preparing);
        }
        self.reporter.record(AttemptReport::WriteIntended(write.description().to_owned())).await?;
        fail::fail_point!("upgrader");
        // Time has passed on the disk, so Lease, gates and observation are all checked once more.
        self.hold_lease(&client).await?;
        if let Some(flow) =
            self.gate(if purpose == EffectPurpose::Advance { Activity::Advance } else { Activity::Write }).await?
        {
            return Ok(ActionOutcome::Instead(flow));
        }
        // Where reading is slow, reading again would give nothing newer.
        let max_age = MAX_OBSERVATION_AGE + sight.read_took.min(CALL_DEADLINE);
        if sight.seen_at.elapsed() > max_age || !self.lease.covers_a_write() {
            return Ok(ActionOutcome::Instead(Flow::Reread));
        }
        self.ensure_leader()?;
        let working = TargetState::Working(Wait::new(Reason::InProgress, write.description()));
        let answer = write.send(&Clients { kubernetes: &mut sight.reader }).await;
        let kubernetes_write = write.as_kubernetes_write();
        let (standing, patience) = match &answer {
            Ok(value) => {
                sight.is_fresh = false;
                // This comes first, so that an attempt that is stored as started also has the result.
                if let Some(key) = write.result_key() {
                    self.reporter
                        .record(AttemptReport::EffectResult { key: key.to_owned(), value: value.clone() })
                        .await?;
                }
                if purpose == EffectPurpose::Start {
                    self.reporter.record(AttemptReport::WriteLanded).await?;
                }
                (working, RETRY_AFTER_SUCCESS)
            }
            Err(error) => match error.kind {
                // Preflight repeats it as a dry run, and holds the next start until the webhook answers.
                ErrorKind::WebhookDown if purpose == EffectPurpose::Start && self.reporter.attempt.is_starting() => {
                    if let Some(write) = kubernetes_write {
                        client.blocked_writes().insert(self.reporter.upgrade.id.target.clone(), write.clone());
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
        if kubernetes_write.is_none() {
            sight.reader.clear_external();
        }
        let has_news = answer.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Conflict);
        let changed = match kubernetes_write {
            Some(write) if purpose == EffectPurpose::Cleanup && has_news => Some(write.list_path(&client)),
            _ => None,
        };
        if let Some(path) = &changed
            && !answer.as_ref().is_ok_and(|object| sight.reader.update(path, object))
        {
            sight.reader.relist(path);
        }
        let is_known = changed.is_some() || (answer.is_ok() && kubernetes_write.is_none());
        let within = if is_known { Duration::ZERO } else { patience };
        sight.last_sent =
            Some(SentEffect { idempotency_key, state: standing.clone(), at: Instant::now(), retry_after: patience });
        Ok(ActionOutcome::State(standing, within))
    }
}
