//! The table of routes, and their handlers. A new API route must also be listed in `openapi.rs`, and
//! every route in the table of rules in `tests/e2e/teams/routes.rs`.

mod events;
mod inventory;
pub mod monitoring;
mod openapi;
mod plan;
mod read;
mod report;
mod sign_in;
mod status_body;
mod steer;

use actix_web::{
    HttpResponse, Resource, Route,
    http::{Method, StatusCode, header::ALLOW},
    web::{self, ServiceConfig},
};

use super::{
    error::{ErrorBody, json_error},
    page,
};

/// Adds every route to an app.
pub fn register(config: &mut ServiceConfig) {
    let api = web::scope("/api/v1")
        .app_data(web::QueryConfig::default().error_handler(|error, _| {
            json_error(StatusCode::BAD_REQUEST, format!("the query string is not valid: {error}"))
        }))
        .app_data(
            web::PathConfig::default()
                .error_handler(|error, _| json_error(StatusCode::NOT_FOUND, format!("no such route: {error}"))),
        )
        .service(api_route("/status", Method::GET, web::to(read::status)))
        .service(api_route("/summary", Method::GET, web::to(read::summary)))
        .service(api_route("/history", Method::GET, web::to(read::history)))
        .service(api_route("/changes", Method::GET, web::to(read::changes)))
        .service(api_route("/report", Method::GET, web::to(report::report)))
        .service(api_route("/sign-in", Method::GET, web::to(sign_in::offer)))
        .service(api_route("/sign-out", Method::POST, web::to(sign_in::sign_out)))
        .service(api_route("/revoke", Method::POST, web::to(sign_in::revoke)))
        .service(api_route("/calendar", Method::GET, web::to(read::calendar)))
        .service(api_route("/inventory", Method::GET, web::to(inventory::inventory)))
        .service(api_route("/plan", Method::POST, web::to(plan::plan)))
        .service(api_route("/whoami", Method::GET, web::to(read::whoami)))
        .service(api_route("/events", Method::GET, web::to(events::page)))
        .service(api_route("/events/stream", Method::GET, web::to(events::stream)))
        .service(api_route("/openapi.json", Method::GET, web::to(openapi::document)))
        .service(api_route("/rollouts/{name}/{verb}", Method::POST, web::to(steer::rollout)))
        .service(api_route("/pause", Method::POST, web::to(steer::pause)))
        .service(api_route("/resume", Method::POST, web::to(steer::resume)));
    config
        .service(web::resource("/metrics").get(monitoring::metrics))
        .service(web::resource("/healthz").get(monitoring::healthz))
        .service(web::resource("/readyz").get(monitoring::readyz))
        .service(web::resource("/auth/login").get(sign_in::login))
        .service(web::resource("/auth/callback").get(sign_in::callback))
        .service(web::resource("/").get(page::index))
        .service(web::resource("/assets/{name}").get(page::asset))
        .service(api);
}

/// A route of the API, which answers any other method with the API's error body.
fn api_route(path: &str, method: Method, handler: Route) -> Resource {
    let route = handler.method(method.clone());
    let wrong_method = move || {
        let body = ErrorBody::new(format!("this route takes only the method {method}"));
        std::future::ready(HttpResponse::MethodNotAllowed().insert_header((ALLOW, method.as_str())).json(body))
    };
    web::resource(path).route(route).default_service(web::to(wrong_method))
}

/// The response to a request that matches no route.
pub async fn not_found() -> HttpResponse {
    json_error(StatusCode::NOT_FOUND, "no such route; /api/v1/openapi.json lists the API's routes").error_response()
}
