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

use futures::{AsyncBufReadExt, TryStreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use secrecy::SecretString;
use serde_json::Value;

use super::{
    SYSTEM_NAMESPACE,
    connect::{ClientSettings, ReadByLine, Throttle, kubeconfig::Endpoint},
    connection::{self, Connection},
    error::{ApiError, ErrorKind, root_cause},
    write::Write,
};
use crate::{
    domain::types::{cluster_identity::Identity, names::TargetName, wait::one_line},
    metrics::daemon::DaemonMetrics,
    util::file_stamp::Stamp,
};

/// Short enough that a Lease renewal can fail and be tried again before the Lease runs out.
pub const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// They are megabytes, and one look often follows another at once.
const METRICS_HOLD: Duration = Duration::from_secs(5);
/// Of the lines that are kept.
const MAX_METRICS: usize = 1 << 20;

#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    pass: Arc<Pass>,
}

/// What is known about a server, whichever credentials are in use.
#[derive(Default)]
pub(super) struct ServerState {
    pub throttle: Arc<Throttle>,
    /// For each target, the opening write that failed because an admission webhook was down.
    blocked_writes: Mutex<HashMap<TargetName, Write>>,
}

/// All that it takes to build a client again with no exec plugin, and all that one has learnt. It holds no connection.
pub(super) struct Pass {
    pub settings: Arc<ClientSettings>,
    endpoint: Endpoint,
    /// See [`super::connect::kubeconfig::Context::destination`].
    pub destination: String,
    /// Of the kubeconfig files, when they were last seen to have that destination.
    stamps: Mutex<Vec<Stamp>>,
    identity: Mutex<Option<(Identity, Instant)>>,
    metrics: DaemonMetrics,
    server: Arc<ServerState>,
    rejected: AtomicBool,
    /// The last other cluster that was reached for this one.
    peer: Mutex<Option<Connection>>,
    /// Answers that outlast a look, by what was asked.
    kept: Mutex<HashMap<String, Box<dyn Any + Send>>>,
}

impl Pass {
    pub fn new(
        settings: ClientSettings,
        endpoint: Endpoint,
        destination: String,
        server: Arc<ServerState>,
        metrics: DaemonMetrics,
    ) -> Self {
        let (stamps, identity, rejected, peer, kept) = Default::default();
        Self {
            settings: settings.into(),
            endpoint,
            destination,
            stamps,
            identity,
            metrics,
            server,
            rejected,
            peer,
            kept,
        }
    }

    pub fn stamps(&self) -> MutexGuard<'_, Vec<Stamp>> {
        self.stamps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn identity(&self) -> MutexGuard<'_, Option<(Identity, Instant)>> {
        self.identity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False once its credentials have expired, or a call has gone wrong in a way that new ones may mend.
    pub fn is_valid(&self) -> bool {
        !self.rejected.load(Ordering::Relaxed) && self.settings.expires_at.is_none_or(|at| Timestamp::now() < at)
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

    /// The next [`Self::peer`] reads its kubeconfig again.
    pub fn forget_peer(&self) {
        *self.pass.peer() = None;
    }

    /// For a program: a kubeconfig of this cluster alone, with its secrets. It fails if that would lead elsewhere.
    pub async fn kubeconfig(&self) -> Result<Value, String> {
        let context = connection::context(self.endpoint(), &self.pass.metrics).await?;
        if context.destination() != self.pass.destination {
            self.pass.rejected.store(true, Ordering::Relaxed);
            return Err(format!("context {} has just been pointed at another server", self.endpoint().context));
        }
        Ok(context.kubeconfig())
    }

    /// Which cluster this is. It asks only if that has not been read within `max_age`.
    pub async fn identity(&self, max_age: Duration) -> Result<Identity, ApiError> {
        if let Some((identity, _)) = self.pass.identity().clone().filter(|(_, at)| at.elapsed() < max_age) {
            return Ok(identity);
        }
        let namespaces = Api::<Namespace>::all(self.kube());
        let read = async {
            match namespaces.get(SYSTEM_NAMESPACE).await {
                Ok(namespace) => Ok(namespace.metadata.uid),
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(None),
                Err(error) => Err(error),
            }
        };
        let uid = self.call("get", "the namespace kube-system", read).await?;
        let ClientSettings { server, authority, .. } = &*self.pass.settings;
        let identity =
            Identity { uid: uid.as_deref().map(one_line), server: one_line(server), authority: authority.clone() };
        *self.pass.identity() = Some((identity.clone(), Instant::now()));
        Ok(identity)
    }

    /// As the probe has found it.
    pub fn known_identity(&self) -> Option<Identity> {
        self.pass.identity().clone().map(|(identity, _)| identity)
    }

    /// The lines of the API server's own /metrics that start with one of these names.
    pub async fn server_metrics(&self, names: &[&str]) -> Result<String, ApiError> {
        let question = format!("/metrics {names:?}");
        if let Some((_, lines)) =
            self.kept::<(Instant, String)>(&question).filter(|(at, _)| at.elapsed() < METRICS_HOLD)
        {
            return Ok(lines);
        }
        let doing = "get the server's /metrics";
        let read = async {
            let request = http::Request::get("/metrics").extension(ReadByLine).body(Vec::new());
            let request = request.map_err(|error| ApiError::unavailable(doing, error))?;
            let body = self.kube.request_stream(request).await.map_err(|error| ApiError::new(doing, &error))?;
            let (mut all, mut lines) = (std::pin::pin!(body.lines()), String::new());
            while let Some(line) =
                all.try_next().await.map_err(|error| ApiError::unavailable(doing, root_cause(&error)))?
            {
                if names.iter().any(|name| line.starts_with(name)) {
                    lines.extend([&line, "\n"]);
                }
                if lines.len() > MAX_METRICS {
                    return Err(ApiError::unavailable(doing, format!("{names:?} are over the limit of 1 MiB")));
                }
            }
            Ok(lines)
        };
        let lines = self.within(CALL_DEADLINE, "get", doing, read).await?;
        self.keep(&question, (Instant::now(), lines.clone()));
        Ok(lines)
    }

    /// For services in the cluster that take its tokens.
    pub fn token(&self) -> Option<&SecretString> {
        self.pass.settings.token.as_ref()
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
        self.call_as(verb, &format!("{verb} {object}"), request).await
    }

    /// `verb` is for metrics, and `doing` for the error.
    pub(super) async fn call_as<T>(
        &self,
        verb: &'static str,
        doing: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        self.within(CALL_DEADLINE, verb, doing, async { request.await.map_err(|error| ApiError::new(doing, &error)) })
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
            Err(ErrorKind::Unavailable | ErrorKind::WebhookDown) => "unavailable",
            Err(_) => "refused",
        };
        self.pass.metrics.api_request(verb, outcome, start.elapsed());
        result.map_err(|error| self.note(error))
    }

    /// After a failure the kubeconfig is read again: its address, CA or credentials may have changed.
    pub(super) fn note(&self, error: ApiError) -> ApiError {
        if error.kind == ErrorKind::Unauthorized || (error.kind == ErrorKind::Unavailable && !error.is_overloaded) {
            self.pass.rejected.store(true, Ordering::Relaxed);
        }
        error.without(self.pass.settings.secret())
    }

    pub fn blocked_writes(&self) -> MutexGuard<'_, HashMap<TargetName, Write>> {
        self.pass.server.blocked_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn keep<T: Any + Send>(&self, question: &str, answer: T) {
        self.pass.kept.lock().unwrap_or_else(PoisonError::into_inner).insert(question.into(), Box::new(answer));
    }

    pub fn kept<T: Any + Clone>(&self, question: &str) -> Option<T> {
        self.pass.kept.lock().unwrap_or_else(PoisonError::into_inner).get(question)?.downcast_ref().cloned()
    }

    pub async fn server_version(&self) -> Result<String, ApiError> {
        let version = self.call("get", "the server's version", self.kube.apiserver_version()).await?;
        let version = one_line(&version.git_version);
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
