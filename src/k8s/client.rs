//! A kube client with a deadline on every call.

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use secrecy::{ExposeSecret, SecretString};

use super::{
    connection::{self, Connection},
    error::{ApiError, ErrorKind},
    kubeconfig::Endpoint,
};
use crate::metrics::daemon::DaemonMetrics;

/// Short enough that a Lease renewal can fail and be tried again before the Lease runs out.
pub const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// They are megabytes, and one look often follows another at once.
const METRICS_HOLD: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    pass: Arc<Pass>,
}

/// All that it takes to build a client again with no exec plugin, and all that one has learnt. It holds no connection.
pub(super) struct Pass {
    pub config: kube::Config,
    endpoint: Endpoint,
    metrics: DaemonMetrics,
    expires_at: Option<Timestamp>,
    rejected: AtomicBool,
    /// The last other cluster that was reached for this one.
    peer: Mutex<Option<Connection>>,
    /// Answers that outlast a look, by what was asked.
    kept: Mutex<HashMap<String, Box<dyn Any + Send>>>,
}

impl Pass {
    pub fn new(
        config: kube::Config,
        endpoint: Endpoint,
        expires_at: Option<Timestamp>,
        metrics: DaemonMetrics,
    ) -> Self {
        let (rejected, peer, kept) = Default::default();
        Self { config, endpoint, metrics, expires_at, rejected, peer, kept }
    }

    /// False once its credentials have expired, or a call has gone wrong in a way that new ones may mend.
    pub fn is_valid(&self) -> bool {
        !self.rejected.load(Ordering::Relaxed) && self.expires_at.is_none_or(|at| Timestamp::now() < at)
    }

    pub fn peer(&self) -> MutexGuard<'_, Option<Connection>> {
        self.peer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Client {
    pub(super) fn new(kube: kube::Client, pass: Arc<Pass>) -> Self {
        Self { kube, pass }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.pass.endpoint
    }

    /// False once its connection would build a new one.
    pub fn is_valid(&self) -> bool {
        self.pass.is_valid()
    }

    /// A client for another cluster, such as the one that manages this.
    pub async fn peer(&self, endpoint: &Endpoint) -> Result<Self, ApiError> {
        let known = self.pass.peer().clone().filter(|peer| peer.endpoint() == endpoint);
        let mut peer = known.unwrap_or_else(|| Connection::new(endpoint.clone(), self.pass.metrics.clone()));
        peer.client().await.inspect(|_| *self.pass.peer() = Some(peer))
    }

    /// For a program: a kubeconfig of this cluster alone, with its secrets.
    pub async fn kubeconfig(&self) -> Result<String, String> {
        let mut config = connection::kubeconfig(self.endpoint(), &self.pass.metrics).await?;
        (config.api_version, config.kind) = (Some("v1".into()), Some("Config".into()));
        serde_json::to_string(&config).map_err(|error| error.to_string())
    }

    /// The lines of the API server's own /metrics that start with one of these names.
    pub async fn server_metrics(&self, names: &[&str]) -> Result<String, ApiError> {
        let question = format!("/metrics {names:?}");
        if let Some((_, lines)) =
            self.kept::<(Instant, String)>(&question).filter(|(at, _)| at.elapsed() < METRICS_HOLD)
        {
            return Ok(lines);
        }
        let request = http::Request::get("/metrics").body(Vec::new()).map_err(kube::Error::HttpError);
        let text = self.call("get", "the server's /metrics", async { self.kube.request_text(request?).await }).await?;
        let lines: String =
            text.split_inclusive('\n').filter(|line| names.iter().any(|name| line.starts_with(name))).collect();
        self.keep(&question, (Instant::now(), lines.clone()));
        Ok(lines)
    }

    /// For services in the cluster that take its tokens.
    pub fn token(&self) -> Option<&SecretString> {
        self.pass.config.auth_info.token.as_ref()
    }

    /// For building requests; send them through [`Self::call`].
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    /// Runs one request. `verb` and `object` name it in errors, and `verb` in metrics too.
    pub async fn call<T>(
        &self,
        verb: &'static str,
        object: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        let doing = format!("{verb} {object}");
        self.within(CALL_DEADLINE, verb, &doing, async { request.await.map_err(|error| ApiError::new(&doing, &error)) })
            .await
    }

    pub(super) async fn within<T>(
        &self,
        deadline: Duration,
        verb: &'static str,
        doing: &str,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let start = Instant::now();
        let result = tokio::time::timeout(deadline, request).await.unwrap_or_else(|_| {
            Err(ApiError::unavailable(doing, format!("no answer within {} s", deadline.as_secs())))
        });
        let outcome = match result.as_ref().map_err(|error| error.kind) {
            Ok(_) => "ok",
            Err(ErrorKind::Unavailable) => "unavailable",
            Err(_) => "refused",
        };
        self.pass.metrics.api_request(verb, outcome, start.elapsed());
        result.map_err(|error| self.note(error))
    }

    /// After a failure the kubeconfig is read again: its address, CA or credentials may have changed.
    pub(super) fn note(&self, error: ApiError) -> ApiError {
        if matches!(error.kind, ErrorKind::Unauthorized | ErrorKind::Unavailable) {
            self.pass.rejected.store(true, Ordering::Relaxed);
        }
        error.without(self.token().map(ExposeSecret::expose_secret))
    }

    pub fn keep<T: Any + Send>(&self, question: &str, answer: T) {
        self.pass.kept.lock().unwrap_or_else(PoisonError::into_inner).insert(question.into(), Box::new(answer));
    }

    pub fn kept<T: Any + Clone>(&self, question: &str) -> Option<T> {
        self.pass.kept.lock().unwrap_or_else(PoisonError::into_inner).get(question)?.downcast_ref().cloned()
    }

    pub async fn server_version(&self) -> Result<String, ApiError> {
        let version = self.call("get", "the server's version", self.kube.apiserver_version()).await?.git_version;
        self.keep("/version", version.clone());
        Ok(version)
    }

    /// As the probe that began this look has found it.
    pub async fn probed_version(&self) -> Result<String, ApiError> {
        match self.kept("/version") {
            Some(version) => Ok(version),
            None => self.server_version().await,
        }
    }
}
