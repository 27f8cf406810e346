//! The daemon's HTTP server: metrics, health probes, the API and the web page.

pub mod auth;
mod backend;
mod error;
mod forecaster;
mod limits;
mod page;
mod routes;
pub mod tls;

use std::{io, net::TcpListener, sync::Arc};

use actix_web::{
    App, HttpServer,
    dev::{Server, Service},
    middleware::DefaultHeaders,
    web::{self, Data},
};
use futures::FutureExt;

use self::{
    auth::{AccessControl, ProtectedBackend},
    limits::{ActiveRequest, OpenConnections},
};
pub use self::{backend::Backend, routes::monitoring::Monitoring};

/// Builds the server on `listener`. The server runs once the returned future is polled.
pub fn serve(
    listener: TcpListener,
    tls: Option<rustls::ServerConfig>,
    backend: Backend,
    access: AccessControl,
    monitoring: Monitoring,
) -> io::Result<Server> {
    let backend = ProtectedBackend::new(backend, access);
    let monitoring = Data::new(monitoring);
    let app = move || {
        App::new()
            .configure(|config| backend.register(config))
            .app_data(monitoring.clone())
            .wrap_fn(|request, routes| {
                let active_request = ActiveRequest::begin(request.request());
                routes.call(request).inspect(move |_| drop(active_request))
            })
            .wrap(DefaultHeaders::new().add(("X-Content-Type-Options", "nosniff")).add(("Cache-Control", "no-store")))
            .configure(routes::register)
            .default_service(web::to(routes::not_found))
    };
    let connections = Arc::new(OpenConnections::default());
    actix::spawn(OpenConnections::close_idle(Arc::downgrade(&connections)));
    let server = HttpServer::new(app)
        .workers(1)
        .disable_signals()
        // Without half-closed connections, an event stream ends as soon as its client has gone.
        .h1_allow_half_closed(false)
        .tcp_nodelay(true)
        .on_connect(move |connection, data| connections.add(connection, data))
        .max_connections(limits::MAX_CONNECTIONS)
        .max_connection_rate(limits::MAX_CONNECTIONS);
    let server = match tls {
        Some(tls) => server.listen_rustls_0_23(listener, tls)?,
        None => server.listen(listener)?,
    };
    Ok(server.run())
}
