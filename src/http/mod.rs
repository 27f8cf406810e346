//! The daemon's HTTP side: metrics, probes, the API and the page.

pub mod access;
mod events;
mod openapi;
mod page;
mod read;
mod steer;
pub mod tls;

use std::{
    io,
    net::TcpListener,
    path::PathBuf,
    sync::Mutex,
    time::{Duration, Instant},
};

use actix_web::{
    App, Error, HttpResponse, HttpServer,
    dev::Server,
    error::{ErrorServiceUnavailable, InternalError},
    http::StatusCode,
    middleware::DefaultHeaders,
    web::{self, Data},
};
use prometheus::TextEncoder;

use self::access::Access;
use crate::{
    actors::{
        Link,
        supervisor::{IsReady, Oversee, Overview, Supervisor},
    },
    domain::forecast::Forecast,
    metrics::{daemon::DaemonMetrics, fleet},
    store::{Store, journal::Journal},
};

/// Actors answer from memory, so this is only ever reached while one is being rebuilt.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Backend {
    pub supervisor: Link<Supervisor>,
    pub journal: Journal,
    pub database: PathBuf,
    pub metrics: DaemonMetrics,
    pub access: Access,
    /// The last forecast, and until when it will do.
    pub forecast: Mutex<Option<(Instant, Forecast)>>,
}

impl Backend {
    async fn overview(&self) -> Result<Overview, Error> {
        let answer = tokio::time::timeout(PATIENCE, self.supervisor.ask(Oversee)).await;
        answer.ok().and_then(|answer| answer.flatten().ok()).ok_or_else(|| unavailable("an actor is being rebuilt"))
    }

    /// A connection of its own, so that no query keeps a commit waiting.
    async fn store(&self) -> Result<Store, Error> {
        Store::open_to_read(&self.database).await.map_err(unavailable)
    }

    async fn is_ready(&self) -> Option<bool> {
        tokio::time::timeout(PATIENCE, self.supervisor.ask(IsReady)).await.ok()?.ok()
    }
}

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
    Ok(match tls {
        Some(tls) => server.listen_rustls_0_23(listener, tls),
        None => server.listen(listener),
    }?
    .run())
}

async fn metrics(backend: Data<Backend>) -> Result<HttpResponse, Error> {
    let Overview { state, results, .. } = backend.overview().await?;
    let families = [results.families(), fleet::families(&state), backend.metrics.gather()].into_iter().flatten();
    let text = TextEncoder::new().encode_to_string(&families.collect::<Vec<_>>()).map_err(unavailable)?;
    Ok(HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(text))
}

async fn healthz(backend: Data<Backend>) -> Result<&'static str, Error> {
    backend.is_ready().await.map(|_| "ok\n").ok_or_else(|| ErrorServiceUnavailable("the supervisor does not answer\n"))
}

async fn readyz(backend: Data<Backend>) -> Result<&'static str, Error> {
    match backend.is_ready().await {
        Some(true) if backend.journal.is_healthy() => Ok("ok\n"),
        Some(true) => Err(ErrorServiceUnavailable("the last commit to the store failed\n")),
        _ => Err(ErrorServiceUnavailable("the fleet is not loaded\n")),
    }
}
