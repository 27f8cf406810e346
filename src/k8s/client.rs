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
    connect::{ClientSettings, ConnectError, ReadByLine, Throttle, kubeconfig::Endpoint},
    connection::{self, Connection},
    error::{ApiError, ErrorKind},
    write::Write,
};
use crate::{
    domain::types::{cluster_identity::ClusterIdentity, names::TargetName, wait::one_line},
    metrics::daemon::DaemonMetrics,
    util::{file_stamp::FileStamp, http::root_cause},
};

/// Short enough that a Lease renewal can fail and be tried again before the Lease runs out.
pub const CALL_DEADLINE: Duration = Duration::from_secs(10);

/// The API server's metrics are megabytes, and one probe often directly follows another.
const METRICS_CACHE_TTL: Duration = Duration::from_secs(5);
/// The limit for the lines of /metrics that are kept.
const MAX_METRICS_BYTES: usize = 1 << 20;

/// A client for one cluster.
#[derive(Clone)]
pub struct Client {
    kube: kube::Client,
    state: Arc<ClientState>,
}

/// State about an API server that holds whichever credentials are in use.
#[derive(Default)]
pub(super) struct ServerState {
    pub throttle: Arc<Throttle>,
    /// For each target, the start write that failed because an admission webhook was down.
    blocked_writes: Mutex<HashMap<TargetName, Write>>,
}

/// The credentials from which a client can be rebuilt without its exec plugin, and the client's caches. No sockets.
pub(super) struct ClientState {
    pub settings: Arc<ClientSettings>,
    endpoint: Endpoint,
    /// See [`super::connect::kubeconfig::Context::destination`].
    pub destination: String,
    /// The stamps of the kubeconfig files, when they were last seen to have that destination.
    stamps: Mutex<Vec<FileStamp>>,
    identity: Mutex<Option<(ClusterIdentity, Instant)>>,
    metrics: DaemonMetrics,
    server: Arc<ServerState>,
    rejected: AtomicBool,
    /// The connections to this cluster's management clusters, as far as they were needed.
    peers: Mutex<Vec<Connection>>,
    /// Responses that are kept from one probe to the next, by key.
    cache: Mutex<HashMap<String, Box<dyn Any + Send>>>,
}

impl ClientState {
    pub fn new(
        settings: ClientSettings,
        endpoint: Endpoint,
        destination: String,
        server: Arc<ServerState>,
        metrics: DaemonMetrics,
    ) -> Self {
        Self {
            settings: settings.into(),
            endpoint,
            destination,
            stamps: Mutex::default(),
            identity: Mutex::default(),
            metrics,
            server,
            rejected: AtomicBool::new(false),
            peers: Mutex::default(),
            cache: Mutex::default(),
        }
    }

    pub fn stamps(&self) -> MutexGuard<'_, Vec<FileStamp>> {
        self.stamps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn identity(&self) -> MutexGuard<'_, Option<(ClusterIdentity, Instant)>> {
        self.identity.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False once the credentials have expired, or a call has failed in a way that new credentials may fix.
    pub fn is_valid(&self) -> bool {
        !self.rejected.load(Ordering::Relaxed) && self.settings.expires_at.is_none_or(|at| Timestamp::now() < at)
    }

    pub fn peers(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Client {
    pub(super) fn new(kube: kube::Client, state: Arc<ClientState>) -> Self {
        Self { kube, state }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.state.endpoint
    }

    /// False once the [`Connection`] would build a new client.
    pub fn is_valid(&self) -> bool {
        self.state.is_valid()
    }

    /// A client for another cluster, such as the one that manages this cluster.
    pub async fn peer(&self, endpoint: &Endpoint) -> Result<Self, ApiError> {
        let known = self.state.peers().iter().find(|peer| peer.endpoint() == endpoint).cloned();
        let mut peer = known.unwrap_or_else(|| Connection::new(endpoint.clone(), self.state.metrics.clone()));
        let client = peer.client().await?;
        self.forget_peer(endpoint);
        self.state.peers().push(peer);
        Ok(client)
    }

    /// The next [`Self::peer`] for this endpoint reads its kubeconfig again.
    pub fn forget_peer(&self, endpoint: &Endpoint) {
        self.state.peers().retain(|peer| peer.endpoint() != endpoint);
    }

    /// For a program: a kubeconfig of this cluster alone, with its secrets. Fails if it names another server.
    pub async fn kubeconfig(&self) -> Result<Value, ConnectError> {
        let context = connection::context(self.endpoint(), &self.state.metrics).await?;
        if context.destination() != self.state.destination {
            self.state.rejected.store(true, Ordering::Relaxed);
            return Err(ConnectError::ServerChanged { context: self.endpoint().context.clone() });
        }
        Ok(context.kubeconfig())
    }

    /// Which cluster this is. The identity is read again only if it is older than `max_age`.
    pub async fn identity(&self, max_age: Duration) -> Result<ClusterIdentity, ApiError> {
        if let Some((identity, _)) = self.state.identity().clone().filter(|(_, at)| at.elapsed() < max_age) {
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
        let ClientSettings { server, authority, .. } = &*self.state.settings;
        let identity = ClusterIdentity {
            uid: uid.as_deref().map(one_line),
            server: one_line(server),
            authority: authority.clone(),
        };
        *self.state.identity() = Some((identity.clone(), Instant::now()));
        Ok(identity)
    }

    /// Whether this client has the address and the CA of that cluster. This needs no request.
    pub fn has_server_of(&self, identity: &ClusterIdentity) -> bool {
        let ClientSettings { server, authority, .. } = &*self.state.settings;
        identity.server == one_line(server) && identity.authority == *authority
    }

    /// The identity that the latest probe read.
    pub fn known_identity(&self) -> Option<ClusterIdentity> {
        self.state.identity().clone().map(|(identity, _)| identity)
    }

    /// The lines of the API server's own /metrics that start with one of these names.
    pub async fn server_metrics(&self, names: &[&str]) -> Result<String, ApiError> {
        let key = format!("/metrics {names:?}");
        if let Some((_, lines)) =
            self.cached::<(Instant, String)>(&key).filter(|(at, _)| at.elapsed() < METRICS_CACHE_TTL)
        {
            return Ok(lines);
        }
        let operation = "get the server's /metrics";
        let read = async {
            let request = http::Request::get("/metrics").extension(ReadByLine).body(Vec::new());
            let request = request.map_err(|error| ApiError::unavailable(operation, error))?;
            let body = self.kube.request_stream(request).await.map_err(|error| ApiError::new(operation, &error))?;
            let mut all = std::pin::pin!(body.lines());
            let mut lines = String::new();
            while let Some(line) =
                all.try_next().await.map_err(|error| ApiError::unavailable(operation, root_cause(&error)))?
            {
                if names.iter().any(|name| line.starts_with(name)) {
                    lines.extend([&line, "\n"]);
                }
                if lines.len() > MAX_METRICS_BYTES {
                    return Err(ApiError::unavailable(operation, format!("{names:?} are over the limit of 1 MiB")));
                }
            }
            Ok(lines)
        };
        let lines = self.with_deadline(CALL_DEADLINE, "get", operation, read).await?;
        self.cache(&key, (Instant::now(), lines.clone()));
        Ok(lines)
    }

    /// The bearer token, for services that accept the cluster's tokens.
    pub fn token(&self) -> Option<&SecretString> {
        self.state.settings.token.as_ref()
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

    /// `verb` is for metrics, and `operation` for the error.
    pub(super) async fn call_as<T>(
        &self,
        verb: &'static str,
        operation: &str,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        self.with_deadline(CALL_DEADLINE, verb, operation, async {
            request.await.map_err(|error| ApiError::new(operation, &error))
        })
        .await
    }

    pub(super) async fn with_deadline<T>(
        &self,
        deadline: Duration,
        verb: &'static str,
        operation: &str,
        request: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        let start = Instant::now();
        let result = tokio::time::timeout(deadline, request).await.unwrap_or_else(|_| {
            Err(ApiError::unavailable(operation, format!("no answer within {} s", deadline.as_secs())))
        });
        let outcome = match result.as_ref().map_err(|error| error.kind) {
            Ok(_) => "ok",
            Err(ErrorKind::Unavailable | ErrorKind::WebhookDown) => "unavailable",
            Err(_) => "refused",
        };
        self.state.metrics.api_request(verb, outcome, start.elapsed());
        result.map_err(|error| self.record_error(error))
    }

    /// After a failure the kubeconfig is read again: its address, CA or credentials may have changed.
    pub(super) fn record_error(&self, error: ApiError) -> ApiError {
        if error.kind == ErrorKind::Unauthorized || (error.kind == ErrorKind::Unavailable && !error.is_overloaded) {
            self.state.rejected.store(true, Ordering::Relaxed);
        }
        error.hide_secret(self.state.settings.secret())
    }

    pub fn blocked_writes(&self) -> MutexGuard<'_, HashMap<TargetName, Write>> {
        self.state.server.blocked_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cache<T: Any + Send>(&self, key: &str, value: T) {
        self.state.cache.lock().unwrap_or_else(PoisonError::into_inner).insert(key.into(), Box::new(value));
    }

    pub fn cached<T: Any + Clone>(&self, key: &str) -> Option<T> {
        self.state.cache.lock().unwrap_or_else(PoisonError::into_inner).get(key)?.downcast_ref().cloned()
    }

    pub async fn server_version(&self) -> Result<String, ApiError> {
        let version = self.call("get", "the server's version", self.kube.apiserver_version()).await?;
        let version = one_line(&version.git_version);
        self.cache("/version", version.clone());
        Ok(version)
    }

    /// The server version that the current probe has already read.
    pub async fn probed_version(&self) -> Result<String, ApiError> {
        match self.cached("/version") {
            Some(version) => Ok(version),
            None => self.server_version().await,
        }
    }
}
