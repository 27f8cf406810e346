//! A stand-in for OpenShift's router: TLS with a certificate of its own, a bearer token, and paths under `/api`.

use std::io;

use http::{Request, Response, header::AUTHORIZATION};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::watch, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::{Task, control_plane::DAEMON_TOKEN, test_env::http_client};

/// Exposes HTTP servers as OpenShift routes do.
pub struct Router {
    /// The router's certificate, in PEM.
    pub ca_pem: String,
    /// While this is set, every request gets this status and body.
    pub outage: watch::Sender<Option<(u16, &'static str)>>,
    tls: TlsAcceptor,
    tasks: Vec<Task>,
}

impl Router {
    pub fn new() -> Self {
        let (tls, ca_pem) = super::http_server::self_signed_tls();
        Self { ca_pem, outage: watch::Sender::default(), tls, tasks: Vec::new() }
    }

    /// Returns the host at which `upstream` can be reached.
    pub async fn expose(&mut self, upstream: &str) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let host = listener.local_addr().unwrap().to_string();
        let tls = self.tls.clone();
        let outage = self.outage.subscribe();
        let upstream = upstream.to_owned();
        self.tasks.push(Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let tls = tls.clone();
                let outage = outage.clone();
                let upstream = upstream.clone();
                connections.spawn(async move {
                    let service = service_fn(|request| forward(&upstream, *outage.borrow(), request));
                    http1::Builder::new()
                        .serve_connection(TokioIo::new(tls.accept(socket).await.ok()?), service)
                        .await
                        .ok()
                });
            }
        }));
        host
    }
}

async fn forward(
    upstream: &str,
    outage: Option<(u16, &'static str)>,
    request: Request<Incoming>,
) -> io::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let is_known = head.headers.get(AUTHORIZATION).is_some_and(|value| *value == format!("Bearer {DAEMON_TOKEN}"));
    let (status, body) = match outage {
        Some((status, text)) => (status, Bytes::from(text)),
        None if !is_known || !head.uri.path().starts_with("/api") => (403, Bytes::new()),
        None => {
            let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
            let request =
                http_client().request(head.method, format!("{upstream}{}", head.uri)).headers(head.headers).body(body);
            let response = request.send().await.map_err(io::Error::other)?;
            (response.status().as_u16(), response.bytes().await.map_err(io::Error::other)?)
        }
    };
    Ok(Response::builder().status(status).body(Full::new(body)).unwrap())
}
