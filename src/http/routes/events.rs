//! The routes of the event log: paged, and as a live stream.

use std::time::Duration;

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::StatusCode,
    web::{Bytes, Json, Query},
};
use serde::Deserialize;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};

use crate::{
    api::history::{EventPage, EventQuery},
    http::{
        auth::Viewer,
        backend::MAX_STREAMS,
        error::{ErrorBody, json_error},
        limits::ActiveRequest,
    },
    store::history::LogEntry,
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Keeps proxies from closing a quiet stream.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
const MAX_EVENTS_PER_READ: i64 = 1000;

/// Lists events, newest first.
#[utoipa::path(
    get, path = "/events", operation_id = "events",
    params(EventQuery),
    responses((status = OK, body = EventPage), (status = "default", body = ErrorBody))
)]
pub async fn page(Query(query): Query<EventQuery>, viewer: Viewer) -> Result<Json<EventPage>, Error> {
    let scope = viewer.scope().await?;
    Ok(Json(viewer.with_store(async |store| store.events(&query, &|entry| scope.sees(entry)).await).await?))
}

/// The filters and the starting point of an event stream.
#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    cluster: Option<String>,
    rollout: Option<String>,
    kind: Option<String>,
    /// Sends the events after this `seq`. The header `Last-Event-ID` takes precedence. Default: only new events.
    after: Option<i64>,
}

/// Streams events as server-sent events. Each message has the event's `seq` as its id, and the event as JSON.
#[utoipa::path(
    get, path = "/events/stream", operation_id = "event_stream",
    params(StreamQuery),
    responses((status = OK, content_type = "text/event-stream", body = String), (status = "default", body = ErrorBody))
)]
pub async fn stream(
    request: HttpRequest,
    Query(query): Query<StreamQuery>,
    viewer: Viewer,
) -> Result<HttpResponse, Error> {
    let StreamQuery { cluster, rollout, kind, after } = query;
    let last_event_id = last_event_id(&request)?;
    let Ok(permit) = viewer.stream_permits.clone().try_acquire_owned() else {
        let message = format!("{MAX_STREAMS} streams are open already; poll /api/v1/events");
        return Err(json_error(StatusCode::TOO_MANY_REQUESTS, message));
    };
    let last_seq = viewer.with_store(async |store| store.last_event_seq().await).await?;
    let filter = EventQuery { cluster, rollout, kind, ..EventQuery::default() };
    let tail = EventTail {
        viewer,
        active_request: ActiveRequest::begin(&request),
        _permit: permit,
        filter,
        after: last_event_id.or(after).unwrap_or(last_seq).clamp(0, last_seq),
        heartbeat_at: Instant::now(),
    };
    let chunks = futures::stream::try_unfold(tail, async |mut tail| {
        Ok::<_, Error>(tail.next_chunk().await?.map(|chunk| (chunk, tail)))
    });
    Ok(HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header(("X-Accel-Buffering", "no"))
        .streaming(chunks))
}

/// The `seq` in the header that a client sends when it reconnects.
fn last_event_id(request: &HttpRequest) -> Result<Option<i64>, Error> {
    let Some(header) = request.headers().get("last-event-id") else { return Ok(None) };
    match header.to_str().ok().and_then(|id| id.parse().ok()) {
        Some(seq) => Ok(Some(seq)),
        None => Err(json_error(StatusCode::BAD_REQUEST, "Last-Event-ID is not a number")),
    }
}

/// One open event stream. It polls the store, so a slow client misses no event and needs no buffer.
struct EventTail {
    viewer: Viewer,
    active_request: Option<ActiveRequest>,
    _permit: OwnedSemaphorePermit,
    filter: EventQuery,
    after: i64,
    heartbeat_at: Instant,
}

impl EventTail {
    /// Waits for new events, or until a heartbeat is due. `None` once the credential has expired or been revoked.
    async fn next_chunk(&mut self) -> Result<Option<Bytes>, Error> {
        if let Some(active_request) = &self.active_request {
            active_request.record_activity();
        }
        loop {
            let read = self.viewer.with_store(async |store| {
                let until = store.last_event_seq().await?.clamp(self.after, self.after + MAX_EVENTS_PER_READ);
                Ok((until, store.events_between(&self.filter, self.after, until).await?))
            });
            let (until, mut events) = read.await?;
            if !events.is_empty() {
                let scope = self.viewer.scope().await?;
                events.retain(|numbered| scope.sees(numbered.event.subject()));
            }
            let mut text = String::new();
            for numbered in events {
                text += &format!("id: {}\ndata: {}\n\n", numbered.seq, serde_json::to_string(&numbered)?);
            }
            let is_idle = until == self.after;
            self.after = until;
            if !text.is_empty() || Instant::now() >= self.heartbeat_at {
                self.heartbeat_at = Instant::now() + HEARTBEAT_INTERVAL;
                if self.viewer.has_lost_access().await? {
                    return Ok(None);
                }
                return Ok(Some(if text.is_empty() { ":\n\n".into() } else { text.into() }));
            }
            if is_idle {
                sleep(POLL_INTERVAL).await;
            }
        }
    }
}
