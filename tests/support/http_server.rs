//! A small HTTP server on loopback whose responses come from a test's function.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::Task;

/// An acceptor with a new certificate for 127.0.0.1, and that certificate in PEM.
pub fn self_signed_tls() -> (TlsAcceptor, String) {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into());
    (Arc::new(config.unwrap()).into(), identity.cert.pem())
}

pub fn json_response(status: u16, body: &Value) -> Response<String> {
    Response::builder().status(status).header("content-type", "application/json").body(body.to_string()).unwrap()
}

/// A running HTTP or HTTPS server.
pub struct HttpServer {
    pub url: String,
    /// The server's certificate in PEM, or empty for plain HTTP.
    pub ca_pem: String,
    _task: Task,
}

impl HttpServer {
    pub async fn start<F, B>(has_tls: bool, respond: impl Fn(Request<String>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Into<Bytes> + Send + 'static,
    {
        Self::start_binary(has_tls, move |request| respond(request.map(|body| String::from_utf8_lossy(&body).into())))
            .await
    }

    /// Like [`Self::start`], for requests whose bodies are not text.
    pub async fn start_binary<F, B>(
        has_tls: bool,
        respond: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Into<Bytes> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", if has_tls { "https" } else { "http" }, listener.local_addr().unwrap());
        let (acceptor, authority) = has_tls.then(self_signed_tls).unzip();
        let respond = Arc::new(respond);
        let task = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let acceptor = acceptor.clone();
                let respond = respond.clone();
                let service = service_fn(move |request: Request<Incoming>| {
                    let respond = respond.clone();
                    async move {
                        let (head, body) = request.into_parts();
                        let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                        let response = respond(Request::from_parts(head, body)).await;
                        Ok::<_, Infallible>(response.map(|body| Full::new(body.into())))
                    }
                });
                connections.spawn(async move {
                    let http = http1::Builder::new();
                    match acceptor {
                        Some(tls) => {
                            http.serve_connection(TokioIo::new(tls.accept(socket).await.ok()?), service).await.ok()
                        }
                        None => http.serve_connection(TokioIo::new(socket), service).await.ok(),
                    }
                });
            }
        });
        Self { url, ca_pem: authority.unwrap_or_default(), _task: task }
    }
}
