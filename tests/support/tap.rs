//! A proxy between the daemon and an API server. It notes requests, and can stop one at a chosen moment.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use fleetup::sim::{kinds, remote::JsonApi, standins::nodes};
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intercept {
    /// The server never gets the request.
    DropRequest,
    /// The server acts on it, and the daemon never gets the answer.
    DropResponse,
    /// The request waits for [`ApiProxy::release_request`], and is then answered.
    HoldRequest,
}

struct Interception {
    /// The start of `METHOD path`, and a part of the path.
    pattern: (&'static str, &'static str),
    moment: Intercept,
    sprung: oneshot::Sender<()>,
}

#[derive(Default)]
struct Shared {
    requests: Mutex<Vec<String>>,
    trap: Mutex<Option<Interception>>,
    cut: watch::Sender<bool>,
    let_go: Notify,
    delay: Mutex<Duration>,
}

pub struct ApiProxy {
    pub url: String,
    shared: Arc<Shared>,
    _server: Task,
}

impl ApiProxy {
    pub async fn start(upstream: Client) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Shared>::default());
        let state = shared.clone();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let (state, upstream) = (state.clone(), upstream.clone());
                let service = service_fn(move |request| {
                    let (state, upstream) = (state.clone(), upstream.clone());
                    async move {
                        let mut cut = state.cut.subscribe();
                        let is_cut = async move { drop(cut.wait_for(|cut| *cut).await) };
                        let answer = state.forward(&upstream, request).await?;
                        Ok::<_, io::Error>(answer.map(|body| StreamBody::new(BodyStream::new(body).take_until(is_cut))))
                    }
                });
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { url, shared, _server: server }
    }

    /// Stops the next request that matches. The future ends once it has.
    pub fn intercept(
        &self,
        pattern: (&'static str, &'static str),
        moment: Intercept,
    ) -> impl Future<Output = ()> + use<> {
        let (sprung, signal) = oneshot::channel();
        *self.shared.trap.lock().unwrap() = Some(Interception { pattern, moment, sprung });
        async move { tokio::time::timeout(WAIT_TIMEOUT, signal).await.expect("the request should come").unwrap() }
    }

    pub fn release_request(&self) {
        self.shared.let_go.notify_one();
    }

    /// From now on every request takes this much longer.
    pub fn set_delay(&self, delay: Duration) {
        *self.shared.delay.lock().unwrap() = delay;
    }

    /// While cut, every request and watch ends with no answer.
    pub fn set_disconnected(&self, cut: bool) {
        self.shared.cut.send_replace(cut);
    }

    /// As `METHOD path` or `DRY-RUN path`, including those that were cut off.
    pub fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// Requests that could change something. A review is a question.
    pub fn writes(&self) -> Vec<String> {
        self.requests()
            .into_iter()
            .filter(|request| {
                !(request.starts_with("GET") || request.starts_with("DRY-RUN") || request.ends_with("reviews"))
            })
            .collect()
    }
}

impl Shared {
    async fn forward(&self, upstream: &Client, request: Request<Incoming>) -> io::Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let is_dry_run = head.uri.query().is_some_and(|query| query.contains("dryRun=All"));
        let line = format!("{} {}", if is_dry_run { "DRY-RUN" } else { head.method.as_str() }, head.uri.path());
        self.requests.lock().unwrap().push(line.clone());
        let (mut cut, hang_up) = (self.cut.subscribe(), io::Error::from(io::ErrorKind::ConnectionAborted));
        if *cut.borrow() {
            return Err(hang_up);
        }
        let delay = *self.delay.lock().unwrap();
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        // A real server's version cannot be changed, so a node's stands in for it, as in the simulator.
        if line == "GET /version" {
            let node = JsonApi::new(upstream, kinds::NODE, "").get(nodes::SERVER).await.map_err(io::Error::other)?;
            if !node.is_null() {
                let body = serde_json::json!({"gitVersion": nodes::version(&node)}).to_string();
                return Ok(Response::new(Body::from(body.into_bytes())));
            }
        }
        head.headers.remove("host");
        let request = Request::from_parts(head, Body::from(body.collect().await.map_err(io::Error::other)?.to_bytes()));
        let matches = |trap: &mut Interception| line.starts_with(trap.pattern.0) && line.contains(trap.pattern.1);
        let Some(trap) = self.trap.lock().unwrap().take_if(matches) else {
            return upstream.send(request).await.map_err(io::Error::other);
        };
        if trap.moment == Intercept::HoldRequest {
            trap.sprung.send(()).ok();
            self.let_go.notified().await;
            return upstream.send(request).await.map_err(io::Error::other);
        }
        if trap.moment == Intercept::DropResponse {
            let status = upstream.send(request).await.map_err(io::Error::other)?.status();
            if !status.is_success() {
                // It did not land, so the moment has not come.
                *self.trap.lock().unwrap() = Some(trap);
                return Err(hang_up);
            }
        }
        trap.sprung.send(()).ok();
        drop(cut.wait_for(|cut| *cut).await);
        Err(hang_up)
    }
}
