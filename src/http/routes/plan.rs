//! The route that plans a proposed fleet file.

use std::time::Duration;

use actix_web::{
    Error,
    http::StatusCode,
    web::{self, Json, Payload},
};
use jiff::Timestamp;

use crate::{
    api::plan::{PlanRequest, ProposedPlan},
    config::load_context::LoadContext,
    http::{
        auth::Viewer,
        error::{ErrorBody, json_error},
        limits,
    },
    planning::plan_from_observations,
};

const MAX_BODY_BYTES: usize = 8 << 20;
/// A plan of a large fleet takes seconds of a core, so plans are made one after another.
const MAX_QUEUE_TIME: Duration = Duration::from_secs(15);

/// Plans a proposed fleet file from the daemon's state and latest observations, and changes nothing.
///
/// The daemon runs no program, reads no path and asks no server that the proposed file names.
#[utoipa::path(
    post, path = "/plan",
    request_body = PlanRequest,
    responses((status = OK, body = ProposedPlan), (status = "default", body = ErrorBody))
)]
pub async fn plan(viewer: Viewer, body: Payload) -> Result<Json<ProposedPlan>, Error> {
    let permit = tokio::time::timeout(MAX_QUEUE_TIME, viewer.plan_permit.clone().acquire_owned()).await;
    let Ok(Ok(permit)) = permit else {
        return Err(json_error(StatusCode::TOO_MANY_REQUESTS, "the daemon is busy with other plans; try again"));
    };
    let body = limits::read_body_up_to(body, MAX_BODY_BYTES).await?;
    let mut snapshot = viewer.snapshot().await?;
    // The proposed file could name another team's target in one of the caller's own rollouts.
    let scope = viewer.scope_in(&snapshot.fleet);
    scope.narrow_state(&mut snapshot.state);
    let loader = viewer.loader.clone();
    let work = move || {
        let _permit = permit;
        let PlanRequest { files, now, assume_seconds } =
            serde_json::from_slice(&body).map_err(|error| format!("the request body is not valid: {error}"))?;
        let context = LoadContext::from_fleet(&snapshot.fleet);
        let proposed = loader.load_proposed(&files, &context).map_err(|errors| errors.to_string())?;
        let mut durations = snapshot.results.durations;
        durations.assumed = assume_seconds.map(|seconds| Duration::from_secs(seconds.into()));
        let now = now.unwrap_or_else(Timestamp::now);
        let mut plan = plan_from_observations(&snapshot.state, &proposed, &durations, now);
        if scope.is_restricted() {
            scope.narrow_status(&mut plan.status);
            plan.mean_seconds.retain(|name, _| plan.status.rollouts.iter().any(|rollout| rollout.name == *name));
            plan.warnings.clear();
        }
        Ok::<_, String>(plan)
    };
    web::block(work).await?.map(Json).map_err(|message| json_error(StatusCode::BAD_REQUEST, message))
}
