//! A proxy in front of one cluster, which injects API server faults and shows every write to the invariant checker.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use fastrand::Rng;
use futures::{StreamExt, stream};
use http::{Method, Request, Response};
use http_body_util::{BodyExt, BodyStream, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Bytes, Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use super::{
    guard::Guard,
    invariants::{InvariantChecker, TargetWrite},
    scenario::Fault,
};
use crate::support::{Task, http_server};

const MAX_LATENCY_MS: u64 = 120;

type ProxyResponse = Response<UnsyncBoxBody<Bytes, kube::Error>>;

/// A running fault-injecting proxy.
pub struct FaultInjector {
    /// The `cluster` entry of a kubeconfig.
    pub cluster: Value,
    shared: Arc<InjectorState>,
    _server: Task,
}

struct InjectorState {
    index: usize,
    checker: Arc<InvariantChecker>,
    requests: watch::Sender<u64>,
    fault: watch::Sender<Option<Fault>>,
    /// A valid token is the daemon's name, a dot, and this number.
    generation: Mutex<u32>,
    rng: Mutex<Rng>,
}

fn status(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": "Injected", "message": "injected"})
}

fn error_response(code: u16) -> ProxyResponse {
    Response::builder().status(code).body(Body::from(status(code).to_string().into_bytes()).boxed_unsync()).unwrap()
}

/// Rewrites the new image in a patch, as a mutating webhook for a registry mirror would.
fn use_mirror(patch: &[u8], version: &str) -> Bytes {
    let [original, mirrored] = ["shop", "mirror.test/shop"].map(|path| format!(r#""{path}/cart:{version}""#));
    String::from_utf8_lossy(patch).replace(&original, &mirrored).into()
}

impl FaultInjector {
    pub async fn start(index: usize, checker: Arc<InvariantChecker>, requests: watch::Sender<u64>, rng: Rng) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let (tls, authority) = http_server::self_signed_tls();
        let cluster = json!({"server": url, "certificate-authority-data": STANDARD.encode(authority)});
        let shared = Arc::new(InjectorState {
            index,
            checker,
            requests,
            fault: Default::default(),
            generation: 0.into(),
            rng: rng.into(),
        });
        let state = shared.clone();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let state = state.clone();
                // Each request runs in its own task, so that a write continues after its client has died, as on a real
                // server.
                let service = service_fn(move |request| {
                    let response = tokio::spawn(state.clone().handle(request));
                    async { response.await.map_err(io::Error::other)? }
                });
                let accepted = tls.accept(socket);
                connections.spawn(async move {
                    http1::Builder::new().serve_connection(TokioIo::new(accepted.await.ok()?), service).await.ok()
                });
            }
        });
        Self { cluster, shared, _server: server }
    }

    pub async fn inject(&self, fault: Fault, duration: Duration) {
        self.shared.fault.send_replace(Some(fault));
        tokio::time::sleep(duration).await;
        self.shared.fault.send_replace(None);
    }

    /// Invalidates all tokens, and returns the number that new tokens must end in.
    pub fn expire_tokens(&self) -> u32 {
        let mut generation = self.shared.generation.lock().unwrap();
        *generation += 1;
        *generation
    }
}

impl InjectorState {
    async fn handle(self: Arc<Self>, request: Request<Incoming>) -> io::Result<ProxyResponse> {
        let (mut head, body) = request.into_parts();
        let scenario = &self.checker.scenario;
        let is_program = !head.headers.get("user-agent").is_none_or(|agent| agent.as_bytes().starts_with(b"fleetup"));
        let is_spared = is_program && !scenario.may_interrupt_programs();
        if !is_program {
            self.requests.send_modify(|count| *count += 1);
        }
        let mut body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let connection_closed = || io::Error::other("cut");
        let token = head.headers.remove("authorization").unwrap();
        let (writer, generation) = token.to_str().unwrap().trim_start_matches("Bearer ").split_once('.').unwrap();
        let has_expired = !is_spared && generation != self.generation.lock().unwrap().to_string();
        let fault = self.fault.borrow().filter(|_| !is_spared);
        if is_program && (has_expired || fault.is_some()) {
            self.checker.state().interrupted.insert(self.index);
        }
        if has_expired {
            self.checker.count_fault(Fault::ExpiredToken);
            return Ok(error_response(401));
        }
        let is_dry_run = head.uri.query().is_some_and(|query| query.contains("dryRun=All"));
        let path = head.uri.path().to_owned();
        let is_write = head.method != Method::GET && !is_dry_run;
        let is_delete = head.method == Method::DELETE;
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let roll = self.rng.lock().unwrap().usize(..4);
        // A quarter of the requests get no error status, so that the daemon makes some progress.
        let code = match fault {
            Some(Fault::ServerRestart) => return Err(connection_closed()),
            _ if roll == 3 => None,
            Some(Fault::Answer401) => Some(401),
            Some(Fault::Answer409) if is_write => Some(409),
            Some(Fault::Answer410) if !is_write && roll == 0 => Some(410),
            Some(Fault::Answer429) => Some(429),
            Some(Fault::Answer5xx) => Some([500, 503, 504][roll]),
            _ => None,
        };
        if let Some((fault, code)) = fault.zip(code) {
            self.checker.count_fault(fault);
            return Ok(error_response(code));
        }
        let may_start = is_write && !is_program && scenario.driver.is_start_write(head.method.as_str(), &path);
        if may_start && scenario.disabled_guard == Some(Guard::OutageIsNoFault) {
            return Ok(error_response(400));
        }
        let changes_target = is_write && !["/leases", "/events", "reviews"].iter().any(|part| path.contains(part));
        if changes_target && !is_program {
            let (is_patch, body) = (head.method == Method::PATCH, serde_json::from_slice(&body).unwrap_or_default());
            self.checker.check_write(&TargetWrite { index: self.index, writer, is_patch, may_start, body }).await;
        }
        // The request waits in the server, and takes effect long after its client has given up.
        if fault == Some(Fault::ServerHang) {
            self.checker.count_fault(Fault::ServerHang);
            self.fault.subscribe().wait_for(|fault| *fault != Some(Fault::ServerHang)).await.ok();
        }
        if scenario.is_untidy {
            let delay = Duration::from_millis(self.rng.lock().unwrap().u64(..MAX_LATENCY_MS));
            tokio::time::sleep(delay).await;
            if head.method == Method::PATCH && !is_program {
                body = use_mirror(&body, scenario.driver.new_version());
                head.headers.remove("content-length");
            }
        }
        head.headers.remove("host");
        let upstream = self.checker.members[self.index].client.send(Request::from_parts(head, Body::from(body)));
        let response = upstream.await;
        if may_start {
            self.checker.state().starting.remove(&self.index);
        }
        let response = response.map_err(io::Error::other)?;
        if is_write && response.status().is_success() {
            // The daemon may still withdraw an attempt after it has announced a program.
            let has_started = if scenario.driver.runs_program() { changes_target && is_program } else { may_start };
            if has_started {
                self.checker.state().started.insert(self.index);
            } else if path.contains("/leases") && is_delete {
                self.checker.state().lease_holders.remove(&self.index);
            } else if path.contains("/leases") {
                self.checker.record_lease(self.index, writer);
            }
        }
        if is_write
            && response.status().is_success()
            && fault == Some(Fault::LostAnswer)
            && !path.ends_with("reviews")
            && roll < 3
        {
            self.checker.count_fault(Fault::LostAnswer);
            return Err(connection_closed());
        }
        Ok(response.map(|body| if is_watch && !is_spared { self.clone().watch(body) } else { body.boxed_unsync() }))
    }

    /// Forwards a watch's events until a fault interrupts the watch.
    fn watch(self: Arc<Self>, body: Body) -> UnsyncBoxBody<Bytes, kube::Error> {
        let affects_watches =
            |fault: &Option<Fault>| matches!(fault, Some(Fault::ServerRestart | Fault::SilentWatch | Fault::Answer410));
        let frames = stream::unfold(Some((self, BodyStream::new(body))), move |state| async move {
            let (shared, mut frames) = state?;
            let mut faults = shared.fault.subscribe();
            let watch_fault = async { faults.wait_for(affects_watches).await.ok().and_then(|fault| *fault) };
            let fault = tokio::select! {
                frame = frames.next() => return Some((frame?, Some((shared, frames)))),
                fault = watch_fault => fault?,
            };
            shared.checker.count_fault(fault);
            match fault {
                Fault::SilentWatch => std::future::pending().await,
                Fault::Answer410 => Some((
                    Ok(Frame::data(format!("{}\n", json!({"type": "ERROR", "object": status(410)})).into())),
                    None,
                )),
                _ => None,
            }
        });
        StreamBody::new(frames).boxed_unsync()
    }
}
