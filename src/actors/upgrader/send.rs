//! Sending one write: its intent is stored, and the guards are asked once more.

use std::time::Duration;

use tokio::time::Instant;

use super::attempt_loop::{Drive, Flow, Interruption, Sending, Sight};
use crate::{
    clients::Clients,
    domain::{
        admission::Activity,
        types::wait::{Reason, Wait},
        upgrade::{attempt::Report, progress::Standing},
    },
    drivers::Effect,
    k8s::{client::CALL_DEADLINE, error::ErrorKind},
};

/// No write rests on an observation that is older than this, plus the time that a read takes.
pub const STALE_AFTER: Duration = Duration::from_secs(2);
/// By then a watch has shown a write that landed, unless the watch is dead.
const AFTER_SUCCESS: Duration = Duration::from_secs(10);
const AFTER_CONFLICT: Duration = Duration::from_millis(250);
pub const AFTER_REFUSAL: Duration = Duration::from_secs(2);

/// What a write means for its attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Prepares,
    Opens,
    Releases,
    /// It is among the last, so its outcome is read and not watched for.
    Tidies,
    Plain,
}

pub enum Sent {
    /// How the target stands for it, and when to try again.
    Answered(Standing, Duration),
    Instead(Flow),
}

impl Drive<'_> {
    pub async fn send(
        &mut self,
        write: Box<dyn Effect>,
        purpose: Purpose,
        sight: &mut Sight,
    ) -> Result<Sent, Interruption> {
        let idempotency_key = write.idempotency_key();
        if let Some(sent) = sight.sent.as_ref().filter(|sent| sent.idempotency_key == idempotency_key) {
            return Ok(match sent.patience.saturating_sub(sent.at.elapsed()) {
                Duration::ZERO => Sent::Instead(Flow::Reread),
                within => Sent::Answered(sent.standing.clone(), within),
            });
        }
        let client = sight.reader.client().clone();
        if purpose == Purpose::Prepares {
            self.reporter.note(Report::Preparing);
        }
        self.reporter.record(Report::Intent(write.description().to_owned())).await?;
        fail::fail_point!("upgrader");
        // Time has passed on the disk, so Lease, gates and observation are all checked once more.
        self.hold_lease(&client).await?;
        if let Some(flow) =
            self.gate(if purpose == Purpose::Releases { Activity::Move } else { Activity::Write }).await?
        {
            return Ok(Sent::Instead(flow));
        }
        // Where reading is slow, reading again would give nothing newer.
        let max_age = STALE_AFTER + sight.read_took.min(CALL_DEADLINE);
        if sight.seen_at.elapsed() > max_age || !self.lease.covers_a_write() {
            return Ok(Sent::Instead(Flow::Reread));
        }
        self.ensure_lead()?;
        let working = Standing::Working(Wait::new(Reason::InProgress, write.description()));
        let answer = write.send(&Clients { kubernetes: &mut sight.reader }).await;
        let kubernetes_write = write.as_kubernetes_write();
        let (standing, patience) = match &answer {
            Ok(value) => {
                sight.fresh = false;
                // This comes first, so that an attempt that is stored as started also has the result.
                if let Some(key) = write.result_key() {
                    self.reporter.record(Report::EffectResult { key: key.to_owned(), value: value.clone() }).await?;
                }
                if purpose == Purpose::Opens {
                    self.reporter.record(Report::Landed).await?;
                }
                (working, AFTER_SUCCESS)
            }
            Err(error) => match error.kind {
                // Preflight repeats it as a dry run, and holds the next start until the webhook answers.
                ErrorKind::WebhookDown if purpose == Purpose::Opens && self.reporter.attempt.is_starting() => {
                    if let Some(write) = kubernetes_write {
                        client.blocked_writes().insert(self.reporter.upgrade.id.target.clone(), write.clone());
                    }
                    return Ok(Sent::Instead(self.withdraw(error.wait())));
                }
                ErrorKind::Unavailable | ErrorKind::Unauthorized | ErrorKind::WebhookDown => {
                    return Err(error.clone().into());
                }
                ErrorKind::Conflict | ErrorKind::NotFound => (working, AFTER_CONFLICT),
                ErrorKind::Refused | ErrorKind::Forbidden if matches!(purpose, Purpose::Prepares | Purpose::Opens) => {
                    (Standing::Faulty(Wait::new(Reason::Refused, error.to_string())), AFTER_REFUSAL)
                }
                ErrorKind::Refused | ErrorKind::Forbidden | ErrorKind::DisruptionBudget => {
                    (Standing::Working(error.wait()), AFTER_REFUSAL)
                }
            },
        };
        if kubernetes_write.is_none() {
            sight.reader.forget();
        }
        let has_news = answer.as_ref().err().is_none_or(|error| error.kind == ErrorKind::Conflict);
        let changed = match kubernetes_write {
            Some(write) if purpose == Purpose::Tidies && has_news => Some(write.list_path(&client)),
            _ => None,
        };
        if let Some(path) = &changed
            && !answer.as_ref().is_ok_and(|object| sight.reader.update(path, object))
        {
            sight.reader.relist(path);
        }
        let is_known = changed.is_some() || (answer.is_ok() && kubernetes_write.is_none());
        let within = if is_known { Duration::ZERO } else { patience };
        sight.sent = Some(Sending { idempotency_key, standing: standing.clone(), at: Instant::now(), patience });
        Ok(Sent::Answered(standing, within))
    }
}
