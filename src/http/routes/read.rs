//! The routes that read the fleet.

use actix_web::{
    Error, HttpRequest, HttpResponse,
    http::{StatusCode, Version, header::ContentType},
    web::{self, Bytes, Json, Query},
};
use futures::{TryStreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::status_body;
use crate::{
    actors::supervisor::FleetSnapshot,
    api::{
        calendar::Calendar,
        changes::{ChangesQuery, ClusterChanges},
        history::{History, HistoryQuery},
        status::{Status, StatusOutline},
        status_filter::StatusFilter,
        summary::StatusSummary,
    },
    http::{
        auth::{Authenticated, CallerInfo, Viewer},
        error::{ErrorBody, json_error, unavailable},
    },
};

const MAX_CALENDAR_RANGE: SignedDuration = SignedDuration::from_hours(62 * 24);

/// The options of a status request.
#[derive(Deserialize, utoipa::IntoParams)]
#[serde(rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// Waits for a fresh forecast. Otherwise a fleet with over 500 upgrades gets the last forecast computed, or none.
    #[serde(default)]
    await_forecast: bool,
}

/// What the viewer may see of the snapshot.
fn visible_outline(mut snapshot: FleetSnapshot, viewer: &Viewer) -> StatusOutline {
    let scope = viewer.scope_in(&snapshot.fleet);
    scope.narrow_state(&mut snapshot.state);
    let mut outline = StatusOutline::of(&snapshot.state);
    // The error may quote any team's part of the file.
    let hidden = "it has an error, which only a caller with no scope may see";
    outline.status.fleet_error =
        snapshot.fleet_error.map(|error| if scope.is_restricted() { hidden.into() } else { error });
    outline
}

/// Refuses a filter, so that nobody takes the counts of the whole fleet for filtered counts.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SummaryQuery {}

/// Returns each rollout's run, with counts in place of the clusters and the upgrades.
#[utoipa::path(
    get,
    path = "/summary",
    responses((status = OK, body = StatusSummary), (status = "default", body = ErrorBody))
)]
pub async fn summary(_: Query<SummaryQuery>, viewer: Viewer) -> Result<Json<StatusSummary>, Error> {
    Ok(Json(StatusSummary::of(visible_outline(viewer.snapshot().await?, &viewer))))
}

/// Returns every cluster, rollout and upgrade, or those that the filters select, with the forecast.
///
/// An upgrade with an `incident` is unhealthy, although its phase stays `Upgraded` or `UpToDate` and its run may be
/// `Completed`. An upgrade in the phase `RollingBack` with no `progress` has not started its rollback; `blockers` says
/// why.
#[utoipa::path(
    get, path = "/status",
    params(StatusQuery, StatusFilter),
    responses((status = OK, body = Status), (status = "default", body = ErrorBody))
)]
pub async fn status(
    request: HttpRequest,
    query: Query<StatusQuery>,
    filter: Query<StatusFilter>,
    viewer: Viewer,
) -> Result<HttpResponse, Error> {
    let snapshot = viewer.snapshot().await?;
    // A forecast from a fleet file that is not in force would be wrong.
    let forecast = if snapshot.is_behind { None } else { viewer.forecaster.get(&snapshot, query.await_forecast).await };
    let mut outline = visible_outline(snapshot, &viewer);
    filter.apply(&mut outline);
    let chunks = status_body::chunks(outline, forecast.unwrap_or_default()).map_err(unavailable)?;
    let mut response = HttpResponse::Ok();
    response.content_type(ContentType::json());
    // actix would use chunked encoding even for an HTTP/1.0 client, which does not support it.
    if request.version() < Version::HTTP_11 {
        return Ok(response.body(chunks.collect::<Result<Vec<_>, _>>().map_err(unavailable)?.concat()));
    }
    Ok(response.streaming(stream::iter(chunks).map_ok(Bytes::from)))
}

/// Lists attempts, the versions that targets were seen to run, and events.
#[utoipa::path(
    get, path = "/history",
    params(HistoryQuery),
    responses((status = OK, body = History), (status = "default", body = ErrorBody))
)]
pub async fn history(Query(query): Query<HistoryQuery>, viewer: Viewer) -> Result<Json<History>, Error> {
    if query.before.is_some() && query.only.is_none() {
        return Err(json_error(StatusCode::BAD_REQUEST, "each list is paged separately, so `before` needs `only`"));
    }
    let scope = viewer.scope().await?;
    Ok(Json(viewer.with_store(async |store| store.history(&query, &|entry| scope.sees(entry)).await).await?))
}

/// Lists what fleetup has lately changed in one cluster, each with the command that undoes it.
#[utoipa::path(
    get, path = "/changes",
    params(ChangesQuery),
    responses((status = OK, body = ClusterChanges), (status = "default", body = ErrorBody))
)]
pub async fn changes(Query(query): Query<ChangesQuery>, viewer: Viewer) -> Result<Json<ClusterChanges>, Error> {
    let mut snapshot = viewer.snapshot().await?;
    let scope = viewer.scope_in(&snapshot.fleet);
    scope.narrow_state(&mut snapshot.state);
    let now = Timestamp::now();
    let query = query.history_query(now);
    let history = viewer.with_store(async |store| store.history(&query, &|entry| scope.sees(entry)).await).await?;
    Ok(Json(ClusterChanges::of(&query, history.attempts, &snapshot.state, now)))
}

/// The time range of a calendar request.
#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CalendarQuery {
    from: Timestamp,
    /// At most 62 days after `from`.
    to: Timestamp,
}

/// Returns the windows and freezes between two times, and the clusters that each applies to.
#[utoipa::path(
    get, path = "/calendar",
    params(CalendarQuery),
    responses((status = OK, body = Calendar), (status = "default", body = ErrorBody))
)]
pub async fn calendar(
    Query(CalendarQuery { from, to }): Query<CalendarQuery>,
    viewer: Viewer,
) -> Result<Json<Calendar>, Error> {
    if to <= from || to.duration_since(from) > MAX_CALENDAR_RANGE {
        return Err(json_error(StatusCode::BAD_REQUEST, "`to` has to be after `from`, by at most 62 days"));
    }
    let fleet = viewer.fleet().await?;
    let spec = viewer.scope_in(&fleet).narrow_spec(&fleet.spec);
    Ok(Json(web::block(move || Calendar::of(&spec, from, to)).await?))
}

/// Returns who the caller is, and the caller's grants.
#[utoipa::path(
    get, path = "/whoami",
    security(("token" = [])),
    responses((status = OK, body = CallerInfo), (status = "default", body = ErrorBody))
)]
pub async fn whoami(authenticated: Authenticated) -> Json<CallerInfo> {
    Json(authenticated.caller.info())
}
