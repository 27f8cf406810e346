//! Sends notifications from the outbox to one receiver, in order and at least once.

mod slack;
mod webhook;

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::{sync::watch, time::sleep};
use url::Url;

use crate::{
    clients::{HttpEndpoint, HttpError, HttpResponse},
    config::file::notifications::Receiver,
    domain::{events::notification::Notification, schedule::time_after},
    metrics::daemon::DaemonMetrics,
    schema::{scalars::Parsed, secret},
    store::{StoreError, writer::StoreWriter},
    util::backoff::Backoff,
};

const RETRIES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_mins(5));
/// A notification that is not delivered by then is dropped, so that the outbox does not grow for ever.
const GIVE_UP_AFTER: Duration = Duration::from_hours(72);
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);
/// The most notifications in one Slack message.
const MAX_DIGEST: u32 = 20_000;
const PAGE: u32 = 100;

/// Delivers the outbox to one receiver.
pub struct NotificationSender {
    pub receiver: Receiver,
    pub page_url: Option<Url>,
    pub writer: StoreWriter,
    pub metrics: DaemonMetrics,
    /// Changes when the outbox has grown.
    pub outbox_changed: watch::Receiver<()>,
    /// True once the daemon is about to end, so that batched notifications are sent now.
    pub flush: watch::Receiver<bool>,
}

enum DeliveryOutcome {
    Sent,
    /// Nothing is due, for this long or until the outbox grows.
    Idle(Duration),
    Failed(DeliveryError),
}

/// Why a receiver has not accepted a message.
#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{receiver} answers {status}")]
    Status { receiver: String, status: StatusCode, retry_after: Option<Duration> },
    #[error(transparent)]
    ReadSecret(#[from] secret::SecretError),
    #[error("no secret is set")]
    NoSecret,
    #[error("the secret starts with whsec_, and the rest is not base64")]
    SecretNotBase64,
    #[error(transparent)]
    SigningKey(#[from] hmac::digest::InvalidLength),
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

impl DeliveryError {
    /// A receiver that answers 410 Gone wants no retry.
    fn is_retryable(&self) -> bool {
        !matches!(self, Self::Status { status: StatusCode::GONE, .. })
    }

    /// The delay that the receiver has asked for.
    fn retry_after(&self) -> Duration {
        match self {
            Self::Status { retry_after: Some(delay), .. } => MAX_RETRY_AFTER.min(*delay),
            _ => Duration::ZERO,
        }
    }
}

impl NotificationSender {
    /// Returns only if the store fails.
    pub async fn run(mut self) -> StoreError {
        let mut retries = RETRIES;
        let mut sent_subjects = BTreeSet::new();
        loop {
            self.outbox_changed.mark_unchanged();
            match self.deliver_next(&mut sent_subjects).await {
                Ok(DeliveryOutcome::Sent) => retries.reset(),
                Ok(DeliveryOutcome::Idle(pause)) => tokio::select! {
                    () = sleep(pause) => {}
                    Ok(()) = self.flush.changed() => {}
                    // Each delivery reads all undelivered notifications, so a burst must not cause a read for each.
                    Ok(()) = self.outbox_changed.changed() => sleep(pause.min(Duration::from_millis(200))).await,
                },
                Ok(DeliveryOutcome::Failed(error)) => {
                    tracing::warn!(
                        receiver = self.receiver.name,
                        "a notification was not delivered, and will be tried again: {error}"
                    );
                    self.metrics.notified(&self.receiver.name, "failed", 1);
                    sleep(retries.next(fastrand::f64()).max(error.retry_after())).await;
                }
                Err(error) => return error,
            }
        }
    }

    fn is_subscribed_to(&self, notification: &Notification) -> bool {
        let Receiver { rollouts, events, .. } = &self.receiver;
        rollouts.as_ref().is_none_or(|names| names.iter().any(|name| name == notification.rollout.as_str()))
            && events.as_ref().is_none_or(|events| events.contains(&Parsed(notification.event)))
    }

    /// The page, narrowed to the rollout and the cluster that all the notifications are about.
    fn link_to(&self, notifications: &[&Notification]) -> Option<Url> {
        let (mut url, first) = self.page_url.clone().zip(notifications.first())?;
        let mut view = form_urlencoded::Serializer::new(String::new());
        if notifications.iter().all(|other| other.rollout == first.rollout) {
            view.append_pair("rollout", first.rollout.as_str());
        }
        if let Some(cluster) = &first.cluster
            && notifications.iter().all(|other| other.cluster == first.cluster)
        {
            view.append_pair("cluster", cluster.as_str());
        }
        url.set_fragment(Some(view.finish().as_str()).filter(|view| !view.is_empty()));
        Some(url)
    }

    async fn mark_done(&self, seq: i64, outcome: &str, count: usize) -> Result<DeliveryOutcome, StoreError> {
        let name = self.receiver.name.clone();
        self.writer.with_store(move |store| Box::pin(async move { store.mark_delivered(&name, seq).await })).await?;
        self.metrics.notified(&self.receiver.name, outcome, count);
        Ok(DeliveryOutcome::Sent)
    }

    /// Sends the next message. `sent_subjects` has the subjects already sent to Slack for each rollout's latest run.
    async fn deliver_next(&self, sent_subjects: &mut BTreeSet<slack::Subject>) -> Result<DeliveryOutcome, StoreError> {
        let name = self.receiver.name.clone();
        let limit = if self.receiver.slack.is_some() { MAX_DIGEST } else { PAGE };
        let waiting =
            self.writer.with_store(move |store| Box::pin(async move { store.undelivered(&name, limit).await })).await?;
        let Some((last, _)) = waiting.last() else { return Ok(DeliveryOutcome::Idle(Duration::from_hours(1))) };
        let wanted: Vec<_> = waiting.iter().filter(|(_, notification)| self.is_subscribed_to(notification)).collect();
        let now = Timestamp::now();
        let expired: Vec<_> =
            wanted.iter().take_while(|(_, notification)| time_after(notification.at, GIVE_UP_AFTER) < now).collect();
        if let Some((seq, _)) = expired.last() {
            tracing::error!(
                receiver = self.receiver.name,
                count = expired.len(),
                "notifications were dropped, after three days"
            );
            return self.mark_done(*seq, "dropped", expired.len()).await;
        }
        let (sent, seq, count) = match (wanted.first(), &self.receiver.webhook, &self.receiver.slack) {
            (Some((seq, notification)), Some(hook), _) => {
                let id = format!("{}-{seq}", self.writer.id());
                (webhook::send(hook, &id, notification, self.link_to(&[notification])).await, *seq, 1)
            }
            (Some(_), _, Some(chat)) => {
                let notifications: Vec<_> = wanted.iter().map(|(_, notification)| notification).collect();
                let is_full = u32::try_from(waiting.len()) == Ok(limit);
                let must_send_now = is_full || *self.flush.borrow();
                if !must_send_now && let Some(left) = slack::time_left(chat, &notifications, sent_subjects, now) {
                    return Ok(DeliveryOutcome::Idle(left));
                }
                let sent = slack::send(chat, &notifications, self.link_to(&notifications)).await;
                if sent.is_ok() {
                    for notification in notifications.iter().filter(|notification| !notification.is_routine()) {
                        sent_subjects.retain(|(_, rollout, run, ..)| {
                            *rollout != notification.rollout || *run == notification.run
                        });
                        sent_subjects.insert(slack::subject(notification));
                    }
                }
                (sent, *last, notifications.len())
            }
            _ => (Ok(()), *last, 0),
        };
        match sent {
            Ok(()) => self.mark_done(seq, "delivered", count).await,
            Err(error) if !error.is_retryable() => {
                tracing::error!(receiver = self.receiver.name, count, "notifications were dropped: {error}");
                self.mark_done(seq, "dropped", count).await
            }
            Err(error) => Ok(DeliveryOutcome::Failed(error)),
        }
    }
}

/// A secret is read for each message, so that it can be rotated.
async fn read_secret(file: Option<String>, variable: Option<String>) -> Result<String, DeliveryError> {
    let read =
        tokio::task::spawn_blocking(move || secret::token_from_file_or_env(file.as_deref(), variable.as_deref()))
            .await?;
    read?.ok_or(DeliveryError::NoSecret)
}

async fn post(endpoint: &HttpEndpoint<'_>, body: &Value) -> Result<(), DeliveryError> {
    let HttpResponse { status, retry_after, .. } =
        endpoint.send(Method::POST, &[], |request| request.json(body)).await?;
    if status.is_success() {
        return Ok(());
    }
    Err(DeliveryError::Status { receiver: endpoint.display_name().to_owned(), status, retry_after })
}
