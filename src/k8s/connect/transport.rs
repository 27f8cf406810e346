//! Sends a client's requests. Where the server offers HTTP/2, all requests and watches share one connection.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::FutureExt;
use http::{
    HeaderValue, Method, Request, Response, StatusCode, Uri,
    header::{CONTENT_TYPE, USER_AGENT},
};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy,
    rt::{TokioExecutor, TokioTimer},
};
use kube::client::Body;
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Service, service_fn};

use super::{
    ClientSettings,
    limit::{self, LimitedBody},
    proxy,
};
use crate::{k8s::client::CALL_DEADLINE, util::http::retry_after};

const USER_AGENT_VALUE: &str = concat!("fleetup/", env!("CARGO_PKG_VERSION"));
/// How many bytes an unread watch can buffer. The connection's window is far larger, so that such a watch blocks no
/// other request.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;
/// Without HTTP/2, each concurrent request opens a connection, whose buffers take about 40 KB.
const MAX_IDLE_CONNECTIONS: usize = 4;
/// client-go's times for noticing a dead connection.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a read may wait for a throttled server. A write never waits, because its gates were checked just before.
const MAX_READ_DELAY: Duration = Duration::from_secs(5);
const MAX_THROTTLE: Duration = Duration::from_mins(5);

/// Until when an API server has asked, with `Retry-After`, to get no request.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

/// A request was not sent, because the API server has asked for a pause.
#[derive(Debug, thiserror::Error)]
#[error("the API server is overloaded, and has asked for a pause with Retry-After")]
pub struct Throttled;

impl Throttle {
    fn remaining(&self) -> Duration {
        let until = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    /// Records the pause that a response asks for. Returns whether there is one.
    fn record(&self, path: &str, response: &Response<Incoming>) -> bool {
        // A disruption budget also refuses with 429, in JSON. The server's own limits answer in plain text.
        let is_from_budget = path.ends_with("/eviction")
            && response.headers().get(CONTENT_TYPE).is_some_and(|value| value == "application/json");
        let is_overloaded = response.status() == StatusCode::TOO_MANY_REQUESTS || response.status().is_server_error();
        if !is_overloaded || is_from_budget {
            return false;
        }
        let Some(pause) = retry_after(response.headers()) else { return false };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now() + pause.min(MAX_THROTTLE));
        !pause.is_zero()
    }
}

/// Builds a kube client that sends its requests with these settings.
pub fn client(settings: Arc<ClientSettings>, throttle: Arc<Throttle>) -> kube::Client {
    let proxy = settings.proxy.clone();
    let tls = settings.tls.clone();
    let tcp = service_fn(move |server: Uri| proxy::dial(server, proxy.clone(), tls.clone()).boxed());
    let mut secure = settings.tls.wrap(tcp, true);
    let connector = service_fn(move |server: Uri| {
        Box::pin(
            timeout(CALL_DEADLINE, secure.call(server)).map(|opened| opened.unwrap_or_else(|late| Err(late.into()))),
        )
    });
    let http = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
        .http2_initial_stream_window_size(STREAM_WINDOW)
        .http2_initial_connection_window_size(CONNECTION_WINDOW)
        .http2_keep_alive_interval(PING_AFTER)
        .http2_keep_alive_timeout(PING_TIMEOUT)
        .build::<_, Body>(connector);
    let http = Arc::new(http);
    let service = service_fn(move |request| {
        let (http, settings, throttle) = (http.clone(), settings.clone(), throttle.clone());
        async move { send(|request| http.request(request), &settings, &throttle, request).await }.boxed()
    });
    kube::Client::new(service, "default")
}

async fn send(
    http: impl Fn(Request<Body>) -> legacy::ResponseFuture,
    settings: &ClientSettings,
    throttle: &Throttle,
    request: Request<Body>,
) -> Result<Response<LimitedBody>, BoxError> {
    let (mut head, mut body) = request.into_parts();
    head.uri = format!("{}{}", settings.server, head.uri).parse()?;
    head.headers.try_insert(USER_AGENT, HeaderValue::from_static(USER_AGENT_VALUE))?;
    for (name, value) in &settings.headers {
        head.headers.try_append(name, value.clone())?;
    }
    let mut allowed_delay = if head.method == Method::GET { MAX_READ_DELAY } else { Duration::ZERO };
    loop {
        let pause = throttle.remaining();
        allowed_delay = allowed_delay.checked_sub(pause).ok_or(Throttled)?;
        if !pause.is_zero() {
            sleep(pause).await;
        }
        // Only a GET is sent again, and it has no body.
        let response = http(Request::from_parts(head.clone(), std::mem::replace(&mut body, Body::empty()))).await?;
        if !throttle.record(head.uri.path(), &response) || throttle.remaining() >= allowed_delay {
            return Ok(limit::limited(&head, response));
        }
    }
}
