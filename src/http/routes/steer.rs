//! The steering routes.

use actix_web::{
    Error, HttpRequest,
    http::StatusCode,
    web::{Data, Json, Path, Payload},
};
use jiff::Timestamp;

use crate::{
    domain::steering::{Command, Flags, Receipt, Refusal, Verb},
    http::{Backend, Problem, limits, problem, unavailable},
};

/// Steers one rollout. It needs an operator's token, and is answered once it is stored.
///
/// `retry`, `skip` and `rollback` take one of `cluster`, `wave` and `allClusters`, and `approve` takes `wave`.
/// A plain `resume` lifts only a pause: a halt needs `acceptFailures`. A plain `approve` does not pass `NoCanary`: that
/// needs `withoutCanary`. `skip` of an upgraded target excuses it, and `retry` also starts a run that is `FailedBefore`.
/// A `rollback` that is stored may still wait for its slot, window or freeze; `now` lifts the last two.
#[utoipa::path(
    post, path = "/rollouts/{name}/{verb}", operation_id = "steer",
    params(("name" = String, Path), ("verb" = inline(Verb), Path)),
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = Problem))
)]
pub async fn rollout(
    backend: Data<Backend>,
    request: HttpRequest,
    path: Path<(String, Verb)>,
    body: Payload,
) -> Result<Json<Receipt>, Error> {
    steer(&backend, &request, path.1, Some(&path.0), body).await
}

/// The kill switch.
#[utoipa::path(
    post, path = "/pause",
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = Problem))
)]
pub async fn pause(backend: Data<Backend>, request: HttpRequest, body: Payload) -> Result<Json<Receipt>, Error> {
    steer(&backend, &request, Verb::Pause, None, body).await
}

/// Lifts the kill switch.
#[utoipa::path(
    post, path = "/resume",
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = Problem))
)]
pub async fn resume(backend: Data<Backend>, request: HttpRequest, body: Payload) -> Result<Json<Receipt>, Error> {
    steer(&backend, &request, Verb::Resume, None, body).await
}

async fn steer(
    backend: &Backend,
    request: &HttpRequest,
    verb: Verb,
    rollout: Option<&str>,
    body: Payload,
) -> Result<Json<Receipt>, Error> {
    let token = backend.access.operator(request)?;
    let body = limits::body(body).await?;
    let flags = if body.trim_ascii().is_empty() { Ok(Flags::default()) } else { serde_json::from_slice(&body) };
    let flags = flags.map_err(|error| {
        problem(StatusCode::BAD_REQUEST, format!("the body is not the command's flags in JSON: {error}"))
    })?;
    // The token comes first, so that no claim can push it out of the record.
    let by = flags.by.as_ref().map_or_else(|| format!("token {token}"), |by| format!("token {token} for {by}"));
    let command = Command::new(verb, rollout, flags, &by, Timestamp::now());
    backend
        .steer(command)
        .await?
        .ok_or_else(|| unavailable("the command may not have been stored; look at the status, and give it again"))?
        .map(Json)
        .map_err(|refusal| {
            let status = match refusal {
                Refusal::Usage(_) => StatusCode::BAD_REQUEST,
                Refusal::Unknown(_) => StatusCode::NOT_FOUND,
                Refusal::Conflict(_) => StatusCode::CONFLICT,
            };
            problem(status, refusal)
        })
}
