//! A proxy in front of one cluster. It shows every write to the judge, and makes the API server misbehave.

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

use super::{judge::InvariantChecker, plot::Fault};
use crate::support::{Task, server};

type Answer = Response<UnsyncBoxBody<Bytes, kube::Error>>;

pub struct FaultInjector {
    /// The `cluster` entry of a kubeconfig.
    pub cluster: Value,
    shared: Arc<Shared>,
    _server: Task,
}

struct Shared {
    index: usize,
    judge: Arc<InvariantChecker>,
    requests: watch::Sender<u64>,
    fault: watch::Sender<Option<Fault>>,
    /// A token is its owner's name, and this.
    generation: Mutex<u32>,
    dice: Mutex<Rng>,
}

fn status(code: u16) -> Value {
    json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": "Injected", "message": "injected"})
}

fn refusal(code: u16) -> Answer {
    Response::builder().status(code).body(Body::from(status(code).to_string().into_bytes()).boxed_unsync()).unwrap()
}

impl FaultInjector {
    pub async fn start(index: usize, judge: Arc<InvariantChecker>, requests: watch::Sender<u64>, dice: Rng) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, (tls, authority)) =
            (format!("https://{}", listener.local_addr().unwrap()), server::self_signed_tls());
        let cluster = json!({"server": url, "certificate-authority-data": STANDARD.encode(authority)});
        let shared = Arc::new(Shared {
            index,
            judge,
            requests,
            fault: Default::default(),
            generation: 0.into(),
            dice: dice.into(),
        });
        let state = shared.clone();
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                socket.set_nodelay(true).unwrap();
                let state = state.clone();
                // On a task of its own: as on a real server, a write goes on when its client has died.
                let service = service_fn(move |request| {
                    let answer = tokio::spawn(state.clone().answer(request));
                    async { answer.await.map_err(io::Error::other)? }
                });
                let accepted = tls.accept(socket);
                connections.spawn(async move {
                    http1::Builder::new().serve_connection(TokioIo::new(accepted.await.ok()?), service).await.ok()
                });
            }
        });
        Self { cluster, shared, _server: server }
    }

    pub async fn inject(&self, fault: Fault, lasts: Duration) {
        self.shared.fault.send_replace(Some(fault));
        tokio::time::sleep(lasts).await;
        self.shared.fault.send_replace(None);
    }

    /// Returns what the new tokens end in.
    pub fn expire_tokens(&self) -> u32 {
        let mut generation = self.shared.generation.lock().unwrap();
        *generation += 1;
        *generation
    }
}

impl Shared {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> io::Result<Answer> {
        self.requests.send_modify(|count| *count += 1);
        let (mut head, body) = request.into_parts();
        let (body, cut) = (body.collect().await.map_err(io::Error::other)?.to_bytes(), || io::Error::other("cut"));
        let token = head.headers.remove("authorization").unwrap();
        let (who, generation) = token.to_str().unwrap().trim_start_matches("Bearer ").split_once('.').unwrap();
        if generation != self.generation.lock().unwrap().to_string() {
            self.judge.count_fault(Fault::ExpiredToken);
            return Ok(refusal(401));
        }
        let is_dry_run = head.uri.query().is_some_and(|query| query.contains("dryRun=All"));
        let (path, is_write) = (head.uri.path().to_owned(), head.method != Method::GET && !is_dry_run);
        let is_delete = head.method == Method::DELETE;
        let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
        let (fault, die) = (*self.fault.borrow(), self.dice.lock().unwrap().usize(..4));
        let code = match fault {
            Some(Fault::ServerRestart) => return Err(cut()),
            _ if die == 3 => None,
            Some(Fault::Answer401) => Some(401),
            Some(Fault::Answer409) if is_write => Some(409),
            Some(Fault::Answer410) if !is_write && die == 0 => Some(410),
            Some(Fault::Answer429) => Some(429),
            Some(Fault::Answer5xx) => Some([500, 503, 504][die]),
            _ => None,
        };
        if let Some((fault, code)) = fault.zip(code) {
            self.judge.count_fault(fault);
            return Ok(refusal(code));
        }
        if is_write && (head.method == Method::PATCH || path.ends_with("/eviction")) {
            self.judge.check_write(self.index, who, &serde_json::from_slice(&body).unwrap()).await;
        }
        // The request waits in the server, and takes effect long after its client has given up.
        if fault == Some(Fault::ServerHang) {
            self.judge.count_fault(Fault::ServerHang);
            self.fault.subscribe().wait_for(|fault| *fault != Some(Fault::ServerHang)).await.ok();
        }
        head.headers.remove("host");
        let upstream = self.judge.members[self.index].client.send(Request::from_parts(head, Body::from(body)));
        let answer = upstream.await.map_err(io::Error::other)?;
        if is_write && answer.status().is_success() && path.contains("/leases") {
            self.judge.state().lease_holders.insert(self.index, if is_delete { "nobody" } else { who }.into());
        }
        if is_write
            && answer.status().is_success()
            && fault == Some(Fault::LostAnswer)
            && !path.ends_with("reviews")
            && die < 3
        {
            self.judge.count_fault(Fault::LostAnswer);
            return Err(cut());
        }
        Ok(answer.map(|body| if is_watch { self.watch(body) } else { body.boxed_unsync() }))
    }

    fn watch(self: Arc<Self>, body: Body) -> UnsyncBoxBody<Bytes, kube::Error> {
        let upsets =
            |fault: &Option<Fault>| matches!(fault, Some(Fault::ServerRestart | Fault::SilentWatch | Fault::Answer410));
        let frames = stream::unfold(Some((self, BodyStream::new(body))), move |state| async move {
            let (shared, mut frames) = state?;
            let mut faults = shared.fault.subscribe();
            let upset = async { faults.wait_for(upsets).await.ok().and_then(|fault| *fault) };
            let fault = tokio::select! {
                frame = frames.next() => return Some((frame?, Some((shared, frames)))),
                fault = upset => fault?,
            };
            shared.judge.count_fault(fault);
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
