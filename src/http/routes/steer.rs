//! The steering routes.
//!
//! `{verb}` is parsed as a [`Verb`]. To add a verb, follow the list in `src/domain/steering/mod.rs`.

use actix_web::{
    Error,
    http::StatusCode,
    web::{Json, Path, Payload},
};
use jiff::Timestamp;

use crate::{
    domain::steering::{Command, Flags, Receipt, Refusal, Verb},
    http::{
        auth::{Authenticated, CallerCredential},
        error::{ErrorBody, json_error, unavailable},
        limits,
    },
};

/// Steers one rollout. Needs the role operator for that rollout, verb and clusters. The response is sent once the command is stored.
///
/// - `retry`, `skip` and `rollback` take one of `cluster`, `wave` and `allClusters`. `approve` takes `wave`.
/// - `resume` lifts only a pause. To lift a halt, add `acceptFailures`.
/// - `approve` does not let a wave pass `NoCanary`, unless you add `withoutCanary`.
/// - `skip` of an upgraded target excuses that target from its wave's soak.
/// - `retry` also starts a run that is halted with `FailedBefore`.
/// - A stored `rollback` may still wait for a slot, a window or the end of a freeze. `now` ignores windows and freezes.
#[utoipa::path(
    post, path = "/rollouts/{name}/{verb}", operation_id = "steer",
    params(("name" = String, Path), ("verb" = inline(Verb), Path)),
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = ErrorBody))
)]
pub async fn rollout(
    path: Path<(String, Verb)>,
    operator: Authenticated,
    body: Payload,
) -> Result<Json<Receipt>, Error> {
    let (name, verb) = path.into_inner();
    steer(&operator, verb, Some(&name), body).await
}

/// Pauses every rollout, and automatic rollbacks too (the kill switch).
#[utoipa::path(
    post, path = "/pause",
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = ErrorBody))
)]
pub async fn pause(operator: Authenticated, body: Payload) -> Result<Json<Receipt>, Error> {
    steer(&operator, Verb::Pause, None, body).await
}

/// Lifts the pause of the whole fleet. A rollout that was paused separately stays paused.
#[utoipa::path(
    post, path = "/resume",
    request_body = Option<Flags>,
    security(("token" = [])),
    responses((status = OK, body = Receipt), (status = "default", body = ErrorBody))
)]
pub async fn resume(operator: Authenticated, body: Payload) -> Result<Json<Receipt>, Error> {
    steer(&operator, Verb::Resume, None, body).await
}

async fn steer(
    operator: &Authenticated,
    verb: Verb,
    rollout: Option<&str>,
    body: Payload,
) -> Result<Json<Receipt>, Error> {
    let flags = parse_flags(&limits::read_body(body).await?)?;
    let caller = &operator.caller;
    // The caller comes first, so that a long `by` from the client cannot push it out of the stored note.
    let by = match flags.by.as_ref().filter(|_| !matches!(caller.credential, CallerCredential::SignIn { .. })) {
        Some(user) => format!("{} for {user}", caller.title()),
        None => caller.title(),
    };
    let command =
        Command { person: caller.person().cloned(), ..Command::new(verb, rollout, flags, &by, Timestamp::now()) };
    match operator.steer(command).await? {
        Some(Ok(receipt)) => Ok(Json(receipt)),
        Some(Err(refusal)) => Err(json_error(refusal_status(&refusal), refusal)),
        None => Err(unavailable("the command may not have been stored; check the status, and repeat the command")),
    }
}

/// An empty body means no flags.
fn parse_flags(body: &[u8]) -> Result<Flags, Error> {
    if body.trim_ascii().is_empty() {
        return Ok(Flags::default());
    }
    serde_json::from_slice(body).map_err(|error| {
        json_error(StatusCode::BAD_REQUEST, format!("the request body must be the command's flags as JSON: {error}"))
    })
}

fn refusal_status(refusal: &Refusal) -> StatusCode {
    match refusal {
        Refusal::Usage(_) => StatusCode::BAD_REQUEST,
        Refusal::Unknown(_) => StatusCode::NOT_FOUND,
        Refusal::Forbidden(_) => StatusCode::FORBIDDEN,
        Refusal::Conflict(_) => StatusCode::CONFLICT,
    }
}
