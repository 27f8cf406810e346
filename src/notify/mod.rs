//! Takes notices from the outbox to one receiver, in order and at least once.

mod slack;
mod webhook;

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::{sync::watch, time::sleep};

use crate::{
    clients::{Answer, Web},
    config::file::notifications::Receiver,
    domain::{events::notification::Notice, schedule::later},
    metrics::daemon::DaemonMetrics,
    schema::{scalars::Parsed, secret},
    store::{StoreError, writer::Journal},
    util::backoff::Backoff,
};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(5));
/// What a receiver has not taken by then is dropped, so that the outbox does not grow for ever.
const GIVE_UP_AFTER: Duration = Duration::from_hours(72);
const LONGEST_RETRY_AFTER: Duration = Duration::from_hours(1);
/// The most that one message sums up.
const MAX_DIGEST: u32 = 20_000;
const PAGE: u32 = 100;

pub struct Courier {
    pub receiver: Receiver,
    pub journal: Journal,
    pub metrics: DaemonMetrics,
    /// Marked when the outbox has grown.
    pub news: watch::Receiver<()>,
    /// True once the daemon is about to end, so nothing waits for company.
    pub hurry: watch::Receiver<bool>,
}

enum Round {
    Sent,
    /// Nothing is due, for this long or until there is news.
    Idle(Duration),
    Failed(Undelivered),
}

/// Why a receiver has not taken a message.
struct Undelivered {
    why: String,
    retry_after: Duration,
    /// It has answered 410, and so wants no other try.
    is_gone: bool,
}

impl From<String> for Undelivered {
    fn from(why: String) -> Self {
        Self { why, retry_after: Duration::ZERO, is_gone: false }
    }
}

impl Courier {
    /// It ends only if the store fails.
    pub async fn run(mut self) -> StoreError {
        let (mut retries, mut told) = (RETRIES, BTreeSet::new());
        loop {
            self.news.mark_unchanged();
            match self.round(&mut told).await {
                Ok(Round::Sent) => retries.reset(),
                Ok(Round::Idle(pause)) => tokio::select! {
                    () = sleep(pause) => {}
                    Ok(()) = self.hurry.changed() => {}
                    // Each round reads all that waits, so a burst must not mean a round for each notice.
                    Ok(()) = self.news.changed() => sleep(pause.min(Duration::from_millis(200))).await,
                },
                Ok(Round::Failed(Undelivered { why, retry_after, .. })) => {
                    tracing::warn!(
                        receiver = self.receiver.name,
                        "a notification was not delivered, and will be tried again: {why}"
                    );
                    self.metrics.notified(&self.receiver.name, "failed", 1);
                    sleep(retries.next(fastrand::f64()).max(retry_after)).await;
                }
                Err(error) => return error,
            }
        }
    }

    fn wants(&self, notice: &Notice) -> bool {
        let Receiver { rollouts, events, .. } = &self.receiver;
        rollouts.as_ref().is_none_or(|names| names.iter().any(|name| name == notice.rollout.as_str()))
            && events.as_ref().is_none_or(|events| events.contains(&Parsed(notice.event)))
    }

    async fn advance(&self, seq: i64, outcome: &str, count: usize) -> Result<Round, StoreError> {
        let name = self.receiver.name.clone();
        self.journal.with(move |store| Box::pin(async move { store.delivered(&name, seq).await })).await?;
        self.metrics.notified(&self.receiver.name, outcome, count);
        Ok(Round::Sent)
    }

    /// `told` is what chat has heard of each rollout's latest run.
    async fn round(&self, told: &mut BTreeSet<slack::Subject>) -> Result<Round, StoreError> {
        let (name, limit) = (self.receiver.name.clone(), if self.receiver.slack.is_some() { MAX_DIGEST } else { PAGE });
        let waiting =
            self.journal.with(move |store| Box::pin(async move { store.undelivered(&name, limit).await })).await?;
        let Some((last, _)) = waiting.last() else { return Ok(Round::Idle(Duration::from_hours(1))) };
        let (wanted, now): (Vec<_>, _) =
            (waiting.iter().filter(|(_, notice)| self.wants(notice)).collect(), Timestamp::now());
        let expired: Vec<_> = wanted.iter().take_while(|(_, notice)| later(notice.at, GIVE_UP_AFTER) < now).collect();
        if let Some((seq, _)) = expired.last() {
            tracing::error!(
                receiver = self.receiver.name,
                count = expired.len(),
                "notifications were dropped, after three days"
            );
            return self.advance(*seq, "dropped", expired.len()).await;
        }
        let (sent, seq, count) = match (wanted.first(), &self.receiver.webhook, &self.receiver.slack) {
            (Some((seq, notice)), Some(hook), _) => {
                (webhook::send(hook, &format!("{}-{seq}", self.journal.id()), notice).await, *seq, 1)
            }
            (Some(_), _, Some(chat)) => {
                let notices: Vec<_> = wanted.iter().map(|(_, notice)| notice).collect();
                let is_full = u32::try_from(waiting.len()) == Ok(limit);
                match slack::time_left(chat, &notices, told, now).filter(|_| !is_full && !*self.hurry.borrow()) {
                    Some(left) => return Ok(Round::Idle(left)),
                    None => {
                        let sent = slack::send(chat, &notices).await;
                        for notice in notices.iter().filter(|it| sent.is_ok() && !it.is_routine()) {
                            told.retain(|(_, rollout, run, ..)| *rollout != notice.rollout || *run == notice.run);
                            told.insert(slack::subject(notice));
                        }
                        (sent, *last, notices.len())
                    }
                }
            }
            _ => (Ok(()), *last, 0),
        };
        match sent {
            Ok(()) => self.advance(seq, "delivered", count).await,
            Err(Undelivered { why, is_gone: true, .. }) => {
                tracing::error!(receiver = self.receiver.name, count, "notifications were dropped: {why}");
                self.advance(seq, "dropped", count).await
            }
            Err(undelivered) => Ok(Round::Failed(undelivered)),
        }
    }
}

/// It is read for each message, so that it can be replaced.
async fn read_secret(file: Option<String>, variable: Option<String>) -> Result<String, String> {
    let read = tokio::task::spawn_blocking(move || secret::from_either(file.as_deref(), variable.as_deref())).await;
    read.map_err(|error| error.to_string())?.map_err(|error| format!("{error:#}"))?.ok_or("no secret is set".into())
}

async fn post(web: &Web<'_>, body: &Value) -> Result<(), Undelivered> {
    let Answer { status, retry_after, .. } = web.send(Method::POST, &[], |request| request.json(body)).await?;
    if status.is_success() {
        return Ok(());
    }
    Err(Undelivered {
        why: format!("{} answers {status}", web.shown()),
        retry_after: retry_after.unwrap_or_default().min(LONGEST_RETRY_AFTER),
        is_gone: status == StatusCode::GONE,
    })
}
