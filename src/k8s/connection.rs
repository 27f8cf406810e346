//! The connection to one cluster.

use std::sync::Arc;

use super::{
    client::{Client, Pass, ServerState},
    connect::{
        self, ClientSettings, ConnectError, blocking,
        kubeconfig::{Context, Endpoint, Kubeconfigs},
    },
    error::ApiError,
};
use crate::{metrics::daemon::DaemonMetrics, util::file_stamp::Stamp};

/// Hands out a client for one cluster, and builds a new client when the credentials or the kubeconfig have changed.
#[derive(Clone)]
pub struct Connection {
    endpoint: Endpoint,
    metrics: DaemonMetrics,
    pass: Option<Arc<Pass>>,
    kube: Option<kube::Client>,
    server: Arc<ServerState>,
}

impl Connection {
    pub fn new(endpoint: Endpoint, metrics: DaemonMetrics) -> Self {
        Self { endpoint, metrics, pass: None, kube: None, server: Arc::default() }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn client(&mut self) -> Result<Client, ApiError> {
        let state = match self.pass.take().filter(|state| state.is_valid()) {
            Some(state) => state,
            None => {
                self.kube = None;
                let operation = || format!("connect with context {}", self.endpoint.context);
                Arc::new(Box::pin(self.fetch_pass()).await.map_err(|cause| ApiError::unavailable(&operation(), cause))?)
            }
        };
        let build = || connect::client(state.settings.clone(), self.server.throttle.clone());
        Ok(Client::new(self.kube.get_or_insert_with(build).clone(), self.pass.insert(state).clone()))
    }

    /// Drops the client and its sockets, and keeps the credentials.
    pub fn rest(&mut self) {
        self.kube = None;
        if let Some(state) = &self.pass
            && let Some(peer) = state.peer().as_mut()
        {
            peer.rest();
        }
    }

    /// Makes the next call connect again if the kubeconfig now names another server or CA.
    /// A hub's Secret costs a request, so it is read only with `read_hub_secret`.
    pub async fn follow_kubeconfig(&mut self, read_hub_secret: bool) {
        let Some(state) = self.pass.clone() else { return };
        let stamps = stamps(&self.endpoint).await;
        let is_unchanged = if self.endpoint.secret.is_some() { !read_hub_secret } else { stamps == *state.stamps() };
        if is_unchanged {
            return;
        }
        let current = Box::pin(context(&self.endpoint, &self.metrics)).await;
        if current.is_ok_and(|current| current.destination() == state.destination) {
            *state.stamps() = stamps;
        } else {
            // An attempt in flight keeps its own copy of the client, and so stays with the cluster that it began in.
            self.pass = None;
            self.kube = None;
        }
    }

    async fn fetch_pass(&self) -> Result<Pass, ConnectError> {
        let stamps = stamps(&self.endpoint).await;
        let context = context(&self.endpoint, &self.metrics).await?;
        let settings = ClientSettings::resolve(&context).await?;
        let (endpoint, metrics) = (self.endpoint.clone(), self.metrics.clone());
        let state = Pass::new(settings, endpoint, context.destination(), self.server.clone(), metrics);
        *state.stamps() = stamps;
        Ok(state)
    }
}

async fn stamps(endpoint: &Endpoint) -> Vec<Stamp> {
    let files = endpoint.kubeconfigs.clone();
    blocking(move || Ok(files.iter().map(|file| Stamp::of(file)).collect())).await.unwrap_or_default()
}

pub(super) async fn context(endpoint: &Endpoint, metrics: &DaemonMetrics) -> Result<Context, ConnectError> {
    let own = Endpoint::new(endpoint.kubeconfigs.clone(), &endpoint.context);
    let Some(secret) = &endpoint.secret else {
        return blocking(move || Ok(Kubeconfigs::read(&own.kubeconfigs)?.select(&own.context)?)).await;
    };
    let hub = Box::pin(Connection::new(own, metrics.clone()).client()).await;
    secret.read(hub?).await
}
