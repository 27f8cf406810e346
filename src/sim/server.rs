//! Serves simulated clusters over TLS, on one loopback port. A request's token says which cluster it is for.

use std::{collections::HashMap, io, net::Ipv4Addr, sync::Arc, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use futures::StreamExt;
use http::{Method, Request, header::AUTHORIZATION};
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use serde_json::{Value, json};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_rustls::TlsAcceptor;

use super::{
    Cluster, Faults,
    api::{self, Reply, bad_request, reply},
    objects::Refusal,
};

/// What a real server takes.
const MAX_BODY: usize = 3 << 20;

pub struct Server {
    listener: TcpListener,
    tls: TlsAcceptor,
    by_token: Arc<HashMap<String, Cluster>>,
    /// It has a context for each cluster.
    pub kubeconfig: Value,
}

impl Server {
    pub async fn bind(clusters: &[(String, Cluster)]) -> anyhow::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let identity = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
        let tls = ServerConfig::builder_with_provider(crate::cryptography().into());
        let tls = tls.with_safe_default_protocol_versions()?.with_no_client_auth();
        let tls = tls.with_single_cert(vec![identity.cert.der().clone()], key.into())?;

        let (mut by_token, mut users, mut contexts) = (HashMap::new(), Vec::new(), Vec::new());
        for (name, cluster) in clusters {
            let token = uuid::Uuid::new_v4().simple().to_string();
            users.push(json!({"name": name, "user": {"token": token}}));
            contexts.push(json!({"name": name, "context": {"cluster": "simulator", "user": name}}));
            by_token.insert(format!("Bearer {token}"), cluster.clone());
        }
        let (url, ca) = (format!("https://{}", listener.local_addr()?), STANDARD.encode(identity.cert.pem()));
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "simulator", "cluster": {"server": url, "certificate-authority-data": ca}}],
            "users": users,
            "contexts": contexts,
            "current-context": clusters.first().map(|(name, _)| name),
        });
        Ok(Self { listener, tls: Arc::new(tls).into(), by_token: Arc::new(by_token), kubeconfig })
    }

    /// It never returns. Dropping it closes every connection.
    pub async fn run(self) {
        let mut connections = JoinSet::new();
        loop {
            while connections.try_join_next().is_some() {}
            let Ok((socket, _)) = self.listener.accept().await else {
                // Out of file descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (tls, by_token) = (self.tls.clone(), self.by_token.clone());
            connections.spawn(async move {
                socket.set_nodelay(true).ok()?;
                let socket = TokioIo::new(tls.accept(socket).await.ok()?);
                let service = service_fn(|request| serve(&by_token, request));
                http1::Builder::new().serve_connection(socket, service).await.ok()
            });
        }
    }
}

/// An error closes the connection with no answer.
async fn serve(by_token: &HashMap<String, Cluster>, request: Request<Incoming>) -> io::Result<Reply> {
    let (head, body) = request.into_parts();
    let Some(cluster) = head.headers.get(AUTHORIZATION).and_then(|value| by_token.get(value.to_str().ok()?)) else {
        return Ok(reply(Err(Refusal { code: 401, reason: "Unauthorized", message: "Unauthorized".into() })));
    };
    let body = Limited::new(body, MAX_BODY).collect().await.map_err(io::Error::other)?.to_bytes();
    if head.uri.path() == "/faults" {
        return Ok(reply(faults(cluster, &head.method, &body)));
    }

    let mut faults = cluster.faults.subscribe();
    let Faults { down, hung, latency_ms, error_rate, lost_reply_rate, .. } = *faults.borrow();
    let cut = || io::Error::from(io::ErrorKind::ConnectionAborted);
    if down || hung {
        faults.wait_for(|faults| !faults.hung).await.ok();
        return Err(cut());
    }
    if latency_ms > 0 {
        tokio::time::sleep(Duration::from_millis(latency_ms.into())).await;
    }
    if fastrand::f64() < error_rate {
        return Ok(reply(Err(Refusal {
            code: 503,
            reason: "ServiceUnavailable",
            message: "a simulated error".into(),
        })));
    }
    let answer = api::answer(cluster, &head, &body);
    if fastrand::f64() < lost_reply_rate {
        return Err(cut());
    }
    let goes_down = async move { drop(faults.wait_for(|faults| faults.down).await) };
    Ok(answer.map(|body| StreamBody::new(BodyStream::new(body).take_until(goes_down)).boxed_unsync()))
}

/// A `PUT` changes the keys that it gives.
fn faults(cluster: &Cluster, method: &Method, body: &[u8]) -> Result<Value, Refusal> {
    let mut faults = json!(*cluster.faults.borrow());
    if method != Method::GET {
        json_patch::merge(&mut faults, &serde_json::from_slice(body).map_err(bad_request)?);
        cluster.faults.send_replace(faults.to_string().parse().map_err(bad_request)?);
    }
    Ok(json!(*cluster.faults.borrow()))
}
