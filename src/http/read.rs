//! The routes that read the fleet.

use std::{
    sync::PoisonError,
    time::{Duration, Instant},
};

use actix_web::{
    Error, HttpRequest,
    http::StatusCode,
    web::{self, Data, Json, Query},
};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::{Backend, Problem, access::Identity, problem, unavailable};
use crate::{
    actors::supervisor::Overview,
    domain::{
        calendar::Calendar,
        forecast::forecast,
        history::{History, HistoryQuery},
        status::Status,
    },
};

const NEGLIGIBLE: Duration = Duration::from_millis(20);
const LONGEST_CALENDAR: SignedDuration = SignedDuration::from_hours(62 * 24);

/// Every cluster, rollout and upgrade, with the forecast.
#[utoipa::path(
    get, path = "/status",
    responses((status = OK, body = Status), (status = "default", body = Problem))
)]
pub async fn status(backend: Data<Backend>, request: HttpRequest) -> Result<Json<Status>, Error> {
    backend.access.viewer(&request)?;
    let Overview { state, fleet_error, agenda, results } = backend.overview().await?;
    let status = web::block(move || {
        let status = Status { fleet_error, ..Status::of(&state) };
        // A large fleet's forecast is kept for a while, so that polling cannot take much of a core.
        let mut kept = backend.forecast.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(until, _)| Instant::now() >= *until);
        let (_, expected) = kept.get_or_insert_with(|| {
            let began = Instant::now();
            let (expected, _) = forecast(state, &agenda, &results.durations, Timestamp::now());
            (began + began.elapsed().saturating_sub(NEGLIGIBLE) * 20, expected)
        });
        status.expecting(expected)
    });
    Ok(Json(status.await?))
}

/// Attempts, versions seen and events.
#[utoipa::path(
    get, path = "/history",
    params(HistoryQuery),
    responses((status = OK, body = History), (status = "default", body = Problem))
)]
pub async fn history(
    backend: Data<Backend>,
    request: HttpRequest,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<History>, Error> {
    backend.access.viewer(&request)?;
    if query.before.is_some() && query.only.is_none() {
        return Err(problem(StatusCode::BAD_REQUEST, "each list has pages of its own, so `before` needs `only`"));
    }
    backend.store().await?.history(&query).await.map(Json).map_err(unavailable)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Stretch {
    from: Timestamp,
    /// At most 62 days later.
    to: Timestamp,
}

/// The windows and freezes between two times, and whom each applies to.
#[utoipa::path(
    get, path = "/calendar",
    params(Stretch),
    responses((status = OK, body = Calendar), (status = "default", body = Problem))
)]
pub async fn calendar(
    backend: Data<Backend>,
    request: HttpRequest,
    Query(Stretch { from, to }): Query<Stretch>,
) -> Result<Json<Calendar>, Error> {
    backend.access.viewer(&request)?;
    if to <= from || to.duration_since(from) > LONGEST_CALENDAR {
        return Err(problem(StatusCode::BAD_REQUEST, "`to` has to be after `from`, by at most 62 days"));
    }
    let agenda = backend.overview().await?.agenda;
    Ok(Json(web::block(move || Calendar::of(&agenda, from, to)).await?))
}

/// The name and the role of the request's token.
#[utoipa::path(
    get, path = "/whoami",
    security(("token" = [])),
    responses((status = OK, body = Identity), (status = "default", body = Problem))
)]
pub async fn whoami(backend: Data<Backend>, request: HttpRequest) -> Result<Json<Identity>, Error> {
    backend.access.identity(&request).map(Json)
}
