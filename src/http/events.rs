//! The event log: in pages, and as it grows.

use std::time::Duration;

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::StatusCode,
    web::{Bytes, Data, Json, Query},
};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::{Backend, Problem, problem, unavailable};
use crate::{
    domain::history::{EventPage, EventQuery},
    store::{Store, StoreError},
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
    backend.store().await?.events(&query).await.map(Json).map_err(unavailable)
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
    let mut store = backend.store().await?;
    let last = store.last_event().await.map_err(unavailable)?;
    let filter = EventQuery { cluster, rollout, kind, ..EventQuery::default() };
    let tail =
        Tail { store, filter, after: resumed.or(after).unwrap_or(last).clamp(0, last), speak_at: Instant::now() };
    let chunks =
        futures::stream::try_unfold(tail, async |mut tail| Ok::<_, StoreError>(Some((tail.next().await?, tail))));
    Ok(HttpResponse::Ok()
        .content_type("text/event-stream")
        .insert_header(("X-Accel-Buffering", "no"))
        .streaming(chunks))
}

/// It reads the store, so a slow client misses nothing and costs no memory.
struct Tail {
    store: Store,
    filter: EventQuery,
    after: i64,
    speak_at: Instant,
}

impl Tail {
    async fn next(&mut self) -> Result<Bytes, StoreError> {
        loop {
            let until = self.store.last_event().await?.min(self.after + MAX_BURST);
            let mut text = String::new();
            for numbered in self.store.events_between(&self.filter, self.after, until).await? {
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
