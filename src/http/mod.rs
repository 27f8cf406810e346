//! The daemon's HTTP side: metrics, probes, the API and the page.

pub mod auth;
mod backend;
mod forecaster;
mod limits;
mod page;
pub mod routes;
pub mod tls;

use std::{io, net::TcpListener, sync::Arc};

use actix_web::{
    App, Error, HttpResponse, HttpServer,
    body::SizedStream,
    dev::{Server, Service},
    error::{ErrorServiceUnavailable, InternalError},
    http::StatusCode,
    middleware::DefaultHeaders,
    web::{self, Data},
};
use futures::{FutureExt, StreamExt, stream};

pub use self::backend::Backend;
use self::{
    backend::PATIENCE,
    limits::{Answering, Connections},
    routes::{events, openapi, read, steer},
};
use crate::{
    actors::{
        leader_state::ReplicaRole,
        supervisor::{FleetSnapshot, IsReady},
    },
    metrics::{daemon, encoder::Exposition, fleet},
};

/// Why a request was refused.
#[derive(serde::Serialize, utoipa::ToSchema)]
struct Problem {
    error: String,
}

fn problem(status: StatusCode, message: impl ToString) -> Error {
    let message = message.to_string();
    let response = HttpResponse::build(status).json(Problem { error: message.clone() });
    InternalError::from_response(message, response).into()
}

fn unavailable(message: impl ToString) -> Error {
    problem(StatusCode::SERVICE_UNAVAILABLE, message)
}

pub fn serve(listener: TcpListener, tls: Option<rustls::ServerConfig>, backend: Backend) -> io::Result<Server> {
    let backend = Data::new(backend);
    let app = move || {
        let api = web::scope("/api/v1")
            .app_data(web::QueryConfig::default().error_handler(|error, _| problem(StatusCode::BAD_REQUEST, error)))
            .service(web::resource("/status").get(read::status))
            .app_data(web::PathConfig::default().error_handler(|error, _| problem(StatusCode::NOT_FOUND, error)))
            .service(web::resource("/history").get(read::history))
            .service(web::resource("/calendar").get(read::calendar))
            .service(web::resource("/whoami").get(read::whoami))
            .service(web::resource("/events").get(events::page))
            .service(web::resource("/events/stream").get(events::stream))
            .service(web::resource("/openapi.json").get(openapi::document))
            .service(web::resource("/rollouts/{name}/{verb}").post(steer::rollout))
            .service(web::resource("/pause").post(steer::pause))
            .service(web::resource("/resume").post(steer::resume));
        App::new()
            .app_data(backend.clone())
            .wrap_fn(|request, routes| {
                let answering = Answering::of(request.request());
                routes.call(request).inspect(move |_| drop(answering))
            })
            .wrap(DefaultHeaders::new().add(("X-Content-Type-Options", "nosniff")).add(("Cache-Control", "no-store")))
            .service(web::resource("/metrics").get(metrics))
            .service(web::resource("/healthz").get(healthz))
            .service(web::resource("/readyz").get(readyz))
            .service(web::resource("/").get(page::index))
            .service(web::resource("/assets/{name}").get(page::asset))
            .service(api)
            .default_service(web::to(|| async {
                let message = "no such route; /api/v1/openapi.json lists those of the API";
                problem(StatusCode::NOT_FOUND, message).error_response()
            }))
    };
    // An event stream's client is noticed to have gone, and not waited for.
    let server = HttpServer::new(app).workers(1).disable_signals().h1_allow_half_closed(false);
    let connections = Arc::new(Connections::default());
    actix::spawn(Connections::close_idle(Arc::downgrade(&connections)));
    let server = server.tcp_nodelay(true).on_connect(move |connection, data| connections.add(connection, data));
    let server = server.max_connections(limits::MAX_CONNECTIONS).max_connection_rate(limits::MAX_CONNECTIONS);
    Ok(match tls {
        Some(tls) => server.listen_rustls_0_23(listener, tls),
        None => server.listen(listener),
    }?
    .run())
}

async fn metrics(backend: Data<Backend>) -> Result<HttpResponse, Error> {
    let overview = match backend.term() {
        Some(term) => Some(Backend::oversee(&term).await?),
        None => None,
    };
    let (has_store, is_behind) = match (&overview, &backend.office.borrow().role) {
        (Some(FleetSnapshot { is_behind, .. }), _) | (None, ReplicaRole::Standby { is_behind }) => (true, *is_behind),
        _ => (false, false),
    };
    let mut exposition = Exposition::default();
    daemon::write_leader_state(&mut exposition, overview.is_some(), has_store, is_behind);
    backend.metrics.write(&mut exposition);
    if let Some(FleetSnapshot { state, results, .. }) = overview {
        fleet::write(&state, &mut exposition);
        results.write(&mut exposition);
    }
    let size = exposition.size_in_bytes() as u64;
    let body = SizedStream::new(size, stream::iter(exposition.into_chunks()).map(|chunk| Ok::<_, Error>(chunk.into())));
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(body))
}

/// `None` if it leads, and its Supervisor does not answer.
async fn is_loaded(backend: &Backend) -> Option<bool> {
    let Some(term) = backend.term() else { return Some(false) };
    let answer = tokio::time::timeout(PATIENCE, term.supervisor.ask(IsReady)).await.ok().and_then(Result::ok);
    answer.or_else(|| (!term.writer.is_leader()).then_some(false))
}

/// A restart would not bring a store back, so that is no concern of this probe.
async fn healthz(backend: Data<Backend>) -> Result<&'static str, Error> {
    is_loaded(&backend).await.map(|_| "ok\n").ok_or_else(|| ErrorServiceUnavailable("the supervisor does not answer\n"))
}

async fn readyz(backend: Data<Backend>) -> Result<&'static str, Error> {
    let role = backend.office.borrow().role.clone();
    match role {
        ReplicaRole::Standby { .. } => Ok("ok\n"),
        // This route is open, and the cause may name hosts and users.
        ReplicaRole::StoreUnavailable(_) => {
            Err(ErrorServiceUnavailable("the store cannot be used; the log says why\n"))
        }
        _ if is_loaded(&backend).await == Some(true) => Ok("ok\n"),
        _ => Err(ErrorServiceUnavailable("the fleet is not loaded\n")),
    }
}
