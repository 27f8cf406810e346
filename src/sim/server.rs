//! Serves simulated clusters over TLS. Each cluster has its own loopback address, certificate and token.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::Context;
use base64::{Engine, engine::general_purpose::STANDARD};
use futures::StreamExt;
use http::{Method, Request, StatusCode, header::AUTHORIZATION};
use http_body_util::{BodyExt, BodyStream, Full, Limited, StreamBody};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use super::{
    Faults, SimCluster,
    api::{self, SimResponse, bad_request, reply},
    objects::StatusError,
};

/// The largest request body that a real API server accepts.
const MAX_BODY_BYTES: usize = 3 << 20;
const ALPN_HTTP2: &[u8] = b"h2";
const ALPN_HTTP1: &[u8] = b"http/1.1";

/// The HTTPS listeners of a set of simulated clusters.
pub struct Server {
    endpoints: Vec<(TcpListener, Arc<ClusterEndpoint>)>,
    /// A kubeconfig with a context for each cluster.
    pub kubeconfig: Value,
}

struct ClusterEndpoint {
    tls: TlsAcceptor,
    authorization: String,
    cluster: SimCluster,
}

impl Server {
    pub async fn bind(clusters: &[(String, SimCluster)]) -> anyhow::Result<Self> {
        let mut endpoints = Vec::new();
        let mut servers = Vec::new();
        let mut users = Vec::new();
        let mut contexts = Vec::new();
        let mut provider = crate::util::tls::crypto_provider();
        // A real API server accepts the client's first key exchange group, but rustls would insist on the slowest group.
        provider.kx_groups.retain(|group| group.name() != rustls::NamedGroup::secp384r1);
        let provider = Arc::new(provider);
        let mut port = 0;
        for (address, (name, cluster)) in (Ipv4Addr::LOCALHOST.to_bits()..).map(Ipv4Addr::from_bits).zip(clusters) {
            // The listeners share one port number where possible, so that enough ports remain for outgoing connections.
            let listener = match TcpListener::bind((address, port)).await {
                Ok(listener) => listener,
                Err(_) => TcpListener::bind((address, 0))
                    .await
                    .with_context(|| format!("cannot listen on loopback for simulated cluster {name}"))?,
            };
            port = listener.local_addr()?.port();
            // k3s uses the same kind of key.
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let certificate = rcgen::CertificateParams::new([address.to_string()])?.self_signed(&key)?;
            let key = PrivatePkcs8KeyDer::from(key.serialize_der());
            let tls = ServerConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions()?;
            let mut tls = tls.with_no_client_auth().with_single_cert(vec![certificate.der().clone()], key.into())?;
            tls.alpn_protocols = vec![ALPN_HTTP2.into(), ALPN_HTTP1.into()];
            let token = uuid::Uuid::new_v4().simple().to_string();
            let ca = STANDARD.encode(certificate.pem());
            let server = json!({"server": format!("https://{address}:{port}"), "certificate-authority-data": ca});
            servers.push(json!({"name": name, "cluster": server}));
            users.push(json!({"name": name, "user": {"token": token}}));
            contexts.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
            let tls = Arc::new(tls).into();
            let authorization = format!("Bearer {token}");
            endpoints.push((listener, Arc::new(ClusterEndpoint { tls, authorization, cluster: cluster.clone() })));
        }
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": servers,
            "users": users,
            "contexts": contexts,
            "current-context": clusters.first().map(|(name, _)| name),
        });
        Ok(Self { endpoints, kubeconfig })
    }

    /// Serves requests forever. Dropping the future closes every connection.
    pub async fn run(self) {
        self.endpoints
            .into_iter()
            .map(|(listener, endpoint)| accept(listener, endpoint))
            .collect::<JoinSet<_>>()
            .join_all()
            .await;
    }
}

async fn accept(listener: TcpListener, endpoint: Arc<ClusterEndpoint>) {
    let mut connections = JoinSet::new();
    loop {
        let socket = tokio::select! {
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        let Ok((socket, _)) = socket else {
            // The most likely cause is that the process is out of file descriptors.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        connections.spawn(serve_connection(socket, endpoint.clone()));
    }
}

/// Like a real API server, the simulator prefers HTTP/2 and also speaks HTTP/1.1.
async fn serve_connection(socket: TcpStream, endpoint: Arc<ClusterEndpoint>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    let socket = endpoint.tls.accept(socket).await.ok()?;
    let disconnect = Arc::new(Notify::new());
    let service = service_fn(|request| serve(endpoint.clone(), disconnect.clone(), request));
    if socket.get_ref().1.alpn_protocol() != Some(ALPN_HTTP2) {
        return http1::Builder::new().serve_connection(TokioIo::new(socket), service).await.ok();
    }
    tokio::select! {
        biased;
        () = disconnect.notified() => None,
        served = http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service) => served.ok(),
    }
}

/// Handles one request, with the cluster's network faults. An error ends the request without a response, which
/// in HTTP/2 resets only its stream. `disconnect` closes the whole connection.
async fn serve(
    endpoint: Arc<ClusterEndpoint>,
    disconnect: Arc<Notify>,
    request: Request<Incoming>,
) -> io::Result<SimResponse> {
    let ClusterEndpoint { authorization, cluster, .. } = &*endpoint;
    let (head, body) = request.into_parts();
    if head.headers.get(AUTHORIZATION).is_none_or(|offered| offered != authorization) {
        return Ok(reply(Err(StatusError { code: 401, reason: "Unauthorized", message: "Unauthorized".into() })));
    }
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(io::Error::other)?.to_bytes();
    if head.uri.path() == "/faults" {
        return Ok(reply(handle_faults(cluster, &head.method, &body)));
    }

    let mut faults = cluster.faults.subscribe();
    let Faults { down, hung, proxy_not_found, latency_ms, error_rate, lost_reply_rate, .. } = *faults.borrow();
    let no_response = || io::Error::from(io::ErrorKind::ConnectionAborted);
    if down || hung {
        faults.wait_for(|faults| !faults.hung).await.ok();
        disconnect.notify_one();
        return Err(no_response());
    }
    if proxy_not_found {
        let mut response = SimResponse::new(Full::from("404 page not found\n").boxed_unsync());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    }
    if latency_ms > 0 {
        tokio::time::sleep(Duration::from_millis(latency_ms.into())).await;
    }
    if fastrand::f64() < error_rate {
        return Ok(reply(Err(StatusError {
            code: 503,
            reason: "ServiceUnavailable",
            message: "a simulated error".into(),
        })));
    }
    let response = api::handle_request(cluster, &head, &body);
    if fastrand::f64() < lost_reply_rate {
        return Err(no_response());
    }
    let goes_down = async move { drop(faults.wait_for(|faults| faults.down || faults.proxy_not_found).await) };
    Ok(response.map(|body| StreamBody::new(BodyStream::new(body).take_until(goes_down)).boxed_unsync()))
}

/// Handles `/faults`. A `GET` returns the faults, and a `PUT` changes the keys in its body.
fn handle_faults(cluster: &SimCluster, method: &Method, body: &[u8]) -> Result<Value, StatusError> {
    let mut faults = json!(*cluster.faults.borrow());
    if method != Method::GET {
        json_patch::merge(&mut faults, &serde_json::from_slice(body).map_err(bad_request)?);
        cluster.faults.send_replace(faults.to_string().parse().map_err(bad_request)?);
    }
    Ok(json!(*cluster.faults.borrow()))
}
