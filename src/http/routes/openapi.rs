//! The OpenAPI document, generated from the handlers and their types.

use actix_web::web::Json;
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};

use super::{events, inventory, plan, read, report, sign_in, steer};

#[derive(OpenApi)]
#[openapi(
    info(description = "Steering needs the role operator. Reading needs a credential too, unless the daemon listens on loopback, nobody has a scope, and the Host header is local."),
    servers((url = "/api/v1")),
    security(("token" = []), ()),
    paths(
        read::status, read::summary, read::history, read::calendar, inventory::inventory, plan::plan, read::whoami, events::page, events::stream,
        read::changes, report::report, sign_in::offer, sign_in::sign_out, sign_in::revoke,
        steer::rollout, steer::pause, steer::resume,
    )
)]
struct ApiDocument;

pub async fn document() -> Json<utoipa::openapi::OpenApi> {
    let mut document = ApiDocument::openapi();
    document
        .components
        .get_or_insert_default()
        .add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
    Json(document)
}
