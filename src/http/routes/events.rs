//! The event log: in pages, and as it grows.

use std::time::Duration;

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::StatusCode,
    web::{Bytes, Data, Json, Query},
};
use serde::Deserialize;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep},
};

use crate::{
    api::history::{EventPage, EventQuery},
    http::{Backend, Problem, backend::MAX_STREAMS, limits::Answering, problem},
};

const POLL_EVERY: Duration = Duration::from_millis(250);
/// Keeps proxies from closing a quiet stream.
const HEARTBEAT: Duration = Duration::from_secs(15);
const MAX_BURST: i64 = 1000;

/// Events, the newest first.
#[utoipa::path(
    get, path = "/events", operation_id = "events",
    params(EventQuery),
    responses((status = OK, body = EventPage), (status = "default", body = Problem))
)]
pub async fn page(
    backend: Data<Backend>,
    request: HttpRequest,
    Query(query): Query<EventQuery>,
) -> Result<Json<EventPage>, Error> {
    backend.access.viewer(&request)?;
    backend.read(async |store| store.events(&query).await).await.map(Json)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StreamQuery {
    cluster: Option<String>,
    rollout: Option<String>,
    kind: Option<String>,
    /// The `seq` to go on from; the header `Last-Event-ID` wins. Default: only what is new.
    after: Option<i64>,
}

/// Server-sent events. Each has its `seq` as the id, and an event as JSON.
#[utoipa::path(
    get, path = "/events/stream", operation_id = "event_stream",
    params(StreamQuery),
    responses((status = OK, content_type = "text/event-stream", body = String), (status = "default", body = Problem))
)]
pub async fn stream(
    backend: Data<Backend>,
    request: HttpRequest,
    Query(query): Query<StreamQuery>,
) -> Result<HttpResponse, Error> {
    backend.access.viewer(&request)?;
    let StreamQuery { cluster, rollout, kind, after } = query;
    let resumed = request.headers().get("last-event-id").map(|id| id.to_str().ok().and_then(|id| id.parse().ok()));
    let resumed = resumed
        .map(|seq| seq.ok_or_else(|| problem(StatusCode::BAD_REQUEST, "Last-Event-ID is not a number")))
        .transpose()?;
    let crowded = |_| {
        problem(StatusCode::TOO_MANY_REQUESTS, format!("{MAX_STREAMS} streams are open already; poll /api/v1/events"))
    };
    let place = backend.streams.clone().try_acquire_owned().map_err(crowded)?;
    let last = backend.read(async |store| store.last_event_seq().await).await?;
    let filter = EventQuery { cluster, rollout, kind, ..EventQuery::default() };
    let tail = Tail {
        backend,
        answering: Answering::of(&request),
        _place: place,
        filter,
        after: resumed.or(after).unwrap_or(last).clamp(0, last),
        speak_at: Instant::now(),
    };
    let chunks = futures::stream::try_unfold(tail, async |mut tail| Ok::<_, Error>(Some((tail.next().await?, tail))));
    Ok(HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header(("X-Accel-Buffering", "no"))
        .streaming(chunks))
}

/// It reads the store, so a slow client misses nothing and costs no memory.
struct Tail {
    backend: Data<Backend>,
    answering: Option<Answering>,
    _place: OwnedSemaphorePermit,
    filter: EventQuery,
    after: i64,
    speak_at: Instant,
}

impl Tail {
    async fn next(&mut self) -> Result<Bytes, Error> {
        if let Some(answering) = &self.answering {
            answering.note_activity();
        }
        loop {
            let read = self.backend.read(async |store| {
                let until = store.last_event_seq().await?.clamp(self.after, self.after + MAX_BURST);
                Ok((until, store.events_between(&self.filter, self.after, until).await?))
            });
            let ((until, events), mut text) = (read.await?, String::new());
            for numbered in events {
                text += &format!("id: {}\ndata: {}\n\n", numbered.seq, serde_json::to_string(&numbered)?);
            }
            let is_idle = std::mem::replace(&mut self.after, until) == until;
            if !text.is_empty() || Instant::now() >= self.speak_at {
                self.speak_at = Instant::now() + HEARTBEAT;
                return Ok(if text.is_empty() { ":\n\n".into() } else { text.into() });
            }
            if is_idle {
                sleep(POLL_EVERY).await;
            }
        }
    }
}
