//! A kube client with a deadline on every call.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use secrecy::SecretString;

use super::{
    error::{ApiError, ErrorKind},
    kubeconfig::Endpoint,
};
use crate::metrics::daemon::DaemonMetrics;

/// Short enough that a Lease renewal can fail and be tried again before the Lease runs out.
pub const CALL_DEADLINE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    endpoint: Arc<Endpoint>,
    metrics: DaemonMetrics,
    token: Option<SecretString>,
    expires_at: Option<Timestamp>,
    rejected: Arc<AtomicBool>,
}

impl Client {
    pub fn new(
        kube: kube::Client,
        endpoint: Endpoint,
        token: Option<SecretString>,
        expires_at: Option<Timestamp>,
        metrics: DaemonMetrics,
    ) -> Self {
        Self { kube, endpoint: Arc::new(endpoint), metrics, token, expires_at, rejected: Arc::default() }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// For services in the cluster that take its tokens.
    pub fn token(&self) -> Option<&SecretString> {
        self.token.as_ref()
    }

    /// For building requests; send them through [`Self::call`].
    pub fn kube(&self) -> kube::Client {
        self.kube.clone()
    }

    /// False once its credentials have expired, or a call has gone wrong in a way that a new client may mend.
    pub fn is_usable(&self) -> bool {
        !self.rejected.load(Ordering::Relaxed) && self.expires_at.is_none_or(|at| Timestamp::now() < at)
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
        self.metrics.api_request(verb, outcome, start.elapsed());
        result.inspect_err(|error| self.note(error))
    }

    /// After a failure the kubeconfig is read again: its address, CA or credentials may have changed.
    pub(super) fn note(&self, error: &ApiError) {
        if matches!(error.kind, ErrorKind::Unauthorized | ErrorKind::Unavailable) {
            self.rejected.store(true, Ordering::Relaxed);
        }
    }

    pub async fn server_version(&self) -> Result<String, ApiError> {
        Ok(self.call("get", "the server's version", self.kube.apiserver_version()).await?.git_version)
    }
}
