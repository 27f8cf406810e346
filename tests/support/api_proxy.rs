//! A proxy between the daemon and an API server. The proxy records requests, and can intercept a chosen request.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetup::sim::{
    kinds,
    remote::{JsonApi, items, text},
    standins::nodes,
};
use futures::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use tokio::{
    net::TcpListener,
    sync::{Notify, oneshot, watch},
    task::JoinSet,
};

use super::{Task, WAIT_TIMEOUT};

/// What the proxy does with an intercepted request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intercept {
    /// The server never gets the request.
    DropRequest,
    /// The server acts on the request, and the daemon never gets the response.
    DropResponse,
    /// The request waits for [`ApiProxy::release_request`], and is then forwarded.
    HoldRequest,
}

struct Interception {
    /// The start of `METHOD path`, and a part of the path.
    pattern: (&'static str, &'static str),
    mode: Intercept,
    intercepted: oneshot::Sender<()>,
}

#[derive(Default)]
struct ProxyState {
    requests: Mutex<Vec<String>>,
    interception: Mutex<Option<Interception>>,
    disconnected: watch::Sender<bool>,
    released: Notify,
    delay: Mutex<Duration>,
}

/// A running proxy in front of one API server.
pub struct ApiProxy {
    pub url: String,
    shared: Arc<ProxyState>,
    _server: Task,
}

impl ApiProxy {
    pub async fn start(upstream: Client) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let shared = Arc::<ProxyState>::default();
        let state = shared.clone();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let state = state.clone();
                let upstream = upstream.clone();
                let service = service_fn(move |request| {
                    let state = state.clone();
                    let upstream = upstream.clone();
                    async move {
                        let mut disconnected = state.disconnected.subscribe();
                        let until_disconnected =
                            async move { drop(disconnected.wait_for(|disconnected| *disconnected).await) };
                        let response = state.forward(&upstream, request).await?;
                        Ok::<_, io::Error>(
                            response.map(|body| StreamBody::new(BodyStream::new(body).take_until(until_disconnected))),
                        )
                    }
                });
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { url, shared, _server: server }
    }

    /// Intercepts the next request that matches. The future completes once the request has been intercepted.
    pub fn intercept(
        &self,
        pattern: (&'static str, &'static str),
        mode: Intercept,
    ) -> impl Future<Output = ()> + use<> {
        let (intercepted, signal) = oneshot::channel();
        *self.shared.interception.lock().unwrap() = Some(Interception { pattern, mode, intercepted });
        async move {
            tokio::time::timeout(WAIT_TIMEOUT, signal)
                .await
                .expect("the daemon should send the request that the test intercepts")
                .unwrap()
        }
    }

    pub fn release_request(&self) {
        self.shared.released.notify_one();
    }

    /// Delays every later request by this time.
    pub fn set_delay(&self, delay: Duration) {
        *self.shared.delay.lock().unwrap() = delay;
    }

    /// While disconnected, every request and watch ends with no response.
    pub fn set_disconnected(&self, disconnected: bool) {
        self.shared.disconnected.send_replace(disconnected);
    }

    /// Every request as `METHOD path` or `DRY-RUN path`, including requests that got no response.
    pub fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// The requests that could change something. An access review changes nothing.
    pub fn writes(&self) -> Vec<String> {
        self.requests()
            .into_iter()
            .filter(|request| {
                !(request.starts_with("GET") || request.starts_with("DRY-RUN") || request.ends_with("reviews"))
            })
            .collect()
    }
}

impl ProxyState {
    async fn forward(&self, upstream: &Client, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let is_dry_run = head.uri.query().is_some_and(|query| query.contains("dryRun=All"));
        let line = format!("{} {}", if is_dry_run { "DRY-RUN" } else { head.method.as_str() }, head.uri.path());
        self.requests.lock().unwrap().push(line.clone());
        let mut disconnected = self.disconnected.subscribe();
        let hang_up = io::Error::from(io::ErrorKind::ConnectionAborted);
        if *disconnected.borrow() {
            return Err(hang_up);
        }
        let delay = *self.delay.lock().unwrap();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        // A real server's version cannot be changed, so a node's version stands in for it, as in the simulator.
        if line == "GET /version" {
            let node = JsonApi::new(upstream, kinds::NODE, "").get(nodes::SERVER).await.map_err(io::Error::other)?;
            if !node.is_null() {
                let body = serde_json::json!({"gitVersion": nodes::version(&node)}).to_string();
                return Ok(Response::new(Body::from(body.into_bytes())));
            }
        }
        // No container runs, so a pod's log is what `echo` would print for the arguments of its first container.
        if let Some(pod) = head.uri.path().strip_suffix("/log") {
            let request = Request::get(pod).body(Vec::new()).unwrap();
            let pod: serde_json::Value = upstream.request(request).await.map_err(io::Error::other)?;
            let args: Vec<_> = items(&pod["spec"]["containers"][0]["args"]).map(text).collect();
            return Ok(Response::new(Body::from(format!("{}\n", args.join(" ")).into_bytes())));
        }
        head.headers.remove("host");
        let request = Request::from_parts(head, Body::from(body.collect().await.map_err(io::Error::other)?.to_bytes()));
        let matches = |interception: &mut Interception| {
            line.starts_with(interception.pattern.0) && line.contains(interception.pattern.1)
        };
        let Some(interception) = self.interception.lock().unwrap().take_if(matches) else {
            return upstream.send(request).await.map_err(io::Error::other);
        };
        if interception.mode == Intercept::HoldRequest {
            interception.intercepted.send(()).ok();
            self.released.notified().await;
            return upstream.send(request).await.map_err(io::Error::other);
        }
        if interception.mode == Intercept::DropResponse {
            let status = upstream.send(request).await.map_err(io::Error::other)?.status();
            if !status.is_success() {
                // The server refused the write, so the interception waits for the next matching request.
                *self.interception.lock().unwrap() = Some(interception);
                return Err(hang_up);
            }
        }
        interception.intercepted.send(()).ok();
        drop(disconnected.wait_for(|disconnected| *disconnected).await);
        Err(hang_up)
    }
}
