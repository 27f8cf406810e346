//! The daemon's HTTP side: metrics, probes and the API.

pub mod access;
mod steer;

use std::{
    io,
    net::TcpListener,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use actix_web::{
    App, Error, HttpRequest, HttpResponse, HttpServer,
    dev::Server,
    error::{ErrorServiceUnavailable, InternalError},
    http::StatusCode,
    middleware::DefaultHeaders,
    web::{self, Data, Json, Query},
};
use jiff::Timestamp;
use prometheus::TextEncoder;
use serde_json::json;

use self::access::Access;
use crate::{
    actors::{
        Link,
        supervisor::{IsReady, Oversee, Overview, Supervisor},
    },
    domain::{
        forecast::{Forecast, forecast},
        status::{History, HistoryQuery, Status},
    },
    metrics::{daemon::DaemonMetrics, fleet},
    store::journal::Journal,
};

/// Actors answer from memory, so this is only ever reached while one is being rebuilt.
const PATIENCE: Duration = Duration::from_secs(5);

const NEGLIGIBLE: Duration = Duration::from_millis(20);

pub struct Backend {
    pub supervisor: Link<Supervisor>,
    pub journal: Journal,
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

    async fn is_ready(&self) -> Option<bool> {
        tokio::time::timeout(PATIENCE, self.supervisor.ask(IsReady)).await.ok()?.ok()
    }
}

fn problem(status: StatusCode, message: impl ToString) -> Error {
    let message = message.to_string();
    let response = HttpResponse::build(status).json(json!({"error": message}));
    InternalError::from_response(message, response).into()
}

fn unavailable(message: impl ToString) -> Error {
    problem(StatusCode::SERVICE_UNAVAILABLE, message)
}

pub fn serve(listener: TcpListener, backend: Backend) -> io::Result<Server> {
    let backend = Data::new(backend);
    let app = move || {
        let api = web::scope("/api/v1")
            .app_data(web::QueryConfig::default().error_handler(|error, _| problem(StatusCode::BAD_REQUEST, error)))
            .service(web::resource("/status").get(status))
            .app_data(web::PathConfig::default().error_handler(|error, _| problem(StatusCode::NOT_FOUND, error)))
            .service(web::resource("/history").get(history))
            .service(web::resource("/rollouts/{name}/{verb}").post(steer::rollout))
            .service(web::resource("/{verb:pause|resume}").post(steer::fleet));
        App::new()
            .app_data(backend.clone())
            .wrap(DefaultHeaders::new().add(("X-Content-Type-Options", "nosniff")).add(("Cache-Control", "no-store")))
            .service(web::resource("/metrics").get(metrics))
            .service(web::resource("/healthz").get(healthz))
            .service(web::resource("/readyz").get(readyz))
            .service(api)
            .default_service(web::to(|| async {
                let message =
                    "no such route; there are /metrics, /healthz, /readyz, /api/v1/status, /api/v1/history and those for steering";
                problem(StatusCode::NOT_FOUND, message).error_response()
            }))
    };
    Ok(HttpServer::new(app).workers(1).disable_signals().listen(listener)?.run())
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

async fn status(backend: Data<Backend>, request: HttpRequest) -> Result<Json<Status>, Error> {
    backend.access.viewer(&request)?;
    let Overview { state, fleet_error, agenda, results } = backend.overview().await?;
    let status = web::block(move || {
        let status = Status { fleet_error, ..Status::of(&state) };
        // A large fleet's forecast is kept for a while, so that polling cannot take much of a core.
        let mut kept = backend.forecast.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(until, _)| Instant::now() >= *until);
        let (_, expected) = kept.get_or_insert_with(|| {
            let began = Instant::now();
            let (expected, _) = forecast(state, &agenda, &results.durations, Timestamp::now());
            (began + began.elapsed().saturating_sub(NEGLIGIBLE) * 20, expected)
        });
        status.expecting(expected)
    });
    Ok(Json(status.await?))
}

async fn history(
    backend: Data<Backend>,
    request: HttpRequest,
    Query(query): Query<HistoryQuery>,
) -> Result<Json<History>, Error> {
    backend.access.viewer(&request)?;
    backend.journal.history(query).await.map(Json).map_err(unavailable)
}
