//! The table of routes, and their handlers. A new API route must also be listed in `openapi.rs`.

mod events;
pub mod monitoring;
mod openapi;
mod read;
mod status_body;
mod steer;

use actix_web::{
    HttpResponse,
    http::StatusCode,
    web::{self, ServiceConfig},
};

use super::{error::json_error, page};

/// Adds every route to an app.
pub fn register(config: &mut ServiceConfig) {
    let api = web::scope("/api/v1")
        .app_data(web::QueryConfig::default().error_handler(|error, _| json_error(StatusCode::BAD_REQUEST, error)))
        .app_data(web::PathConfig::default().error_handler(|error, _| json_error(StatusCode::NOT_FOUND, error)))
        .service(web::resource("/status").get(read::status))
        .service(web::resource("/history").get(read::history))
        .service(web::resource("/calendar").get(read::calendar))
        .service(web::resource("/whoami").get(read::whoami))
        .service(web::resource("/events").get(events::page))
        .service(web::resource("/events/stream").get(events::stream))
        .service(web::resource("/openapi.json").get(openapi::document))
        .service(web::resource("/rollouts/{name}/{verb}").post(steer::rollout))
        .service(web::resource("/pause").post(steer::pause))
        .service(web::resource("/resume").post(steer::resume));
    config
        .service(web::resource("/metrics").get(monitoring::metrics))
        .service(web::resource("/healthz").get(monitoring::healthz))
        .service(web::resource("/readyz").get(monitoring::readyz))
        .service(web::resource("/").get(page::index))
        .service(web::resource("/assets/{name}").get(page::asset))
        .service(api);
}

/// The response to a request that matches no route.
pub async fn not_found() -> HttpResponse {
    json_error(StatusCode::NOT_FOUND, "no such route; /api/v1/openapi.json lists the API's routes").error_response()
}
