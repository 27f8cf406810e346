//! A webhook's receiver, which also stands in for Slack.

use std::{convert::Infallible, future::pending};

use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Empty};
use hyper::{
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

use super::{Task, wait_until};

/// A request that the receiver got.
#[derive(Clone, Debug)]
pub struct Post {
    pub headers: HeaderMap,
    pub body: String,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

/// An HTTP server that records each request.
pub struct Receiver {
    pub url: String,
    /// The status code of the responses. With `None`, the receiver never responds.
    pub status: watch::Sender<Option<u16>>,
    posts: watch::Sender<Vec<Post>>,
    _server: Task,
}

impl Receiver {
    pub async fn start(status: Option<u16>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/hooks/secret-path", listener.local_addr().unwrap());
        let status = watch::Sender::new(status);
        let posts = watch::Sender::default();
        let shared = (status.clone(), posts.clone());
        let server = Task::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((socket, _)) = listener.accept().await {
                let shared = shared.clone();
                let service = service_fn(move |request| record_post(request, *shared.0.borrow(), shared.1.clone()));
                connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
            }
        });
        Self { url, status, posts, _server: server }
    }

    pub fn posts(&self) -> Vec<Post> {
        self.posts.borrow().clone()
    }

    pub async fn wait_for_posts(&self, count: usize) -> Vec<Post> {
        wait_until(async || self.posts(), |posts| posts.len() >= count).await
    }
}

async fn record_post(
    request: Request<Incoming>,
    status: Option<u16>,
    posts: watch::Sender<Vec<Post>>,
) -> Result<Response<Empty<Bytes>>, Infallible> {
    let (head, body) = request.into_parts();
    let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    posts.send_modify(|posts| posts.push(Post { headers: head.headers, body }));
    match status {
        Some(status) => Ok(Response::builder().status(status).body(Empty::new()).unwrap()),
        None => pending().await,
    }
}
