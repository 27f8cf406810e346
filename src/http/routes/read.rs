//! The routes that read the fleet.

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::{StatusCode, Version, header::ContentType},
    web::{self, Bytes, Data, Json, Query},
};
use futures::{TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::status_body;
use crate::{
    api::{
        calendar::Calendar,
        history::{History, HistoryQuery},
        status::{Status, StatusOutline},
    },
    http::{Backend, Problem, auth::Identity, problem, unavailable},
};

const LONGEST_CALENDAR: SignedDuration = SignedDuration::from_hours(62 * 24);

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// With over 500 upgrades the forecast is the last one made, or none, unless this is set.
    #[serde(default)]
    await_forecast: bool,
}

/// Every cluster, rollout and upgrade, with the forecast.
///
/// An upgrade with an `incident` is unhealthy, although its phase stays `Upgraded` or `UpToDate` and its run may be
/// `Completed`. One in the phase `RollingBack` with no `progress` has not started back; `blockers` says why.
#[utoipa::path(
    get, path = "/status",
    params(StatusQuery),
    responses((status = OK, body = Status), (status = "default", body = Problem))
)]
pub async fn status(
    backend: Data<Backend>,
    request: HttpRequest,
    query: Query<StatusQuery>,
) -> Result<HttpResponse, Error> {
    backend.access.viewer(&request)?;
    let overview = backend.overview().await?;
    // A file that is not the one in force foretells nothing.
    let forecast = if overview.is_behind { None } else { backend.forecaster.of(&overview, query.await_forecast).await };
    let mut outline = StatusOutline::of(&overview.state);
    outline.frame.fleet_error = overview.fleet_error;
    let pieces = status_body::pieces(outline, forecast.unwrap_or_default()).map_err(unavailable)?;
    let mut answer = HttpResponse::Ok();
    answer.content_type(ContentType::json());
    // actix would send chunks even to a client that does not know them.
    if request.version() < Version::HTTP_11 {
        return Ok(answer.body(pieces.collect::<Result<Vec<_>, _>>().map_err(unavailable)?.concat()));
    }
    Ok(answer.streaming(stream::iter(pieces).map_ok(Bytes::from)))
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
    backend.read(async |store| store.history(&query).await).await.map(Json)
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
    let agenda = backend.overview().await?.fleet.spec.clone();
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
