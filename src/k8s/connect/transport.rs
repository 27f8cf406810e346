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
use crate::{clients::retry_after, k8s::client::CALL_DEADLINE};

const AGENT: &str = concat!("fleetup/", env!("CARGO_PKG_VERSION"));
/// What a watch that nobody reads can pile up. The connection's window is far larger, so that it blocks no other request.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;
/// client-go's times for noticing a dead connection.
const PING_AFTER: Duration = Duration::from_secs(30);
const PING_TIMEOUT: Duration = Duration::from_secs(15);
/// A read waits for this long in all. A write never waits, since its gates were checked just before it.
const READ_PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_THROTTLE: Duration = Duration::from_mins(5);

/// Until when an API server has asked, with `Retry-After`, to get no request.
#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

#[derive(Debug, thiserror::Error)]
#[error("the API server is overloaded, and has asked for a pause with Retry-After")]
pub struct Throttled;

impl Throttle {
    fn remaining(&self) -> Duration {
        let until = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    /// True if the answer asks for a pause.
    fn note(&self, path: &str, answer: &Response<Incoming>) -> bool {
        // A disruption budget also says no with 429, in JSON. The server's own limits answer in plain text.
        let is_from_budget = path.ends_with("/eviction")
            && answer.headers().get(CONTENT_TYPE).is_some_and(|it| it == "application/json");
        let is_overloaded = answer.status() == StatusCode::TOO_MANY_REQUESTS || answer.status().is_server_error();
        let Some(pause) = retry_after(answer.headers()).filter(|_| is_overloaded && !is_from_budget) else {
            return false;
        };
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(Instant::now() + pause.min(LONGEST_THROTTLE));
        !pause.is_zero()
    }
}

pub fn client(settings: Arc<ClientSettings>, throttle: Arc<Throttle>) -> kube::Client {
    let (proxy, tls) = (settings.proxy.clone(), settings.tls.clone());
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
    head.headers.try_insert(USER_AGENT, HeaderValue::from_static(AGENT))?;
    for (name, value) in &settings.headers {
        head.headers.try_append(name, value.clone())?;
    }
    let mut patience = if head.method == Method::GET { READ_PATIENCE } else { Duration::ZERO };
    loop {
        let pause = throttle.remaining();
        patience = patience.checked_sub(pause).ok_or(Throttled)?;
        if !pause.is_zero() {
            sleep(pause).await;
        }
        // Only a GET is sent again, and it has no body.
        let answer = http(Request::from_parts(head.clone(), std::mem::replace(&mut body, Body::empty()))).await?;
        if !throttle.note(head.uri.path(), &answer) || throttle.remaining() >= patience {
            return Ok(limit::limited(&head, answer));
        }
    }
}
