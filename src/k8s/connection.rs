//! The connection to one cluster.

use std::sync::Arc;

use super::{
    client::{Client, ClientState, ServerState},
    connect::{
        self, ClientSettings, ConnectError, blocking,
        kubeconfig::{Endpoint, KubeContext, Kubeconfigs},
    },
    error::ApiError,
};
use crate::{metrics::daemon::DaemonMetrics, util::file_stamp::FileStamp};

/// Hands out a client for one cluster, and builds a new client when the credentials or the kubeconfig have changed.
#[derive(Clone)]
pub struct Connection {
    endpoint: Endpoint,
    metrics: DaemonMetrics,
    state: Option<Arc<ClientState>>,
    kube: Option<kube::Client>,
    server: Arc<ServerState>,
}

impl Connection {
    pub fn new(endpoint: Endpoint, metrics: DaemonMetrics) -> Self {
        Self { endpoint, metrics, state: None, kube: None, server: Arc::default() }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn client(&mut self) -> Result<Client, ApiError> {
        let state = match self.state.take().filter(|state| state.is_valid()) {
            Some(state) => state,
            None => {
                self.kube = None;
                let operation = || format!("connect with context {}", self.endpoint.context);
                Arc::new(Box::pin(self.connect()).await.map_err(|cause| ApiError::unavailable(&operation(), cause))?)
            }
        };
        let build = || connect::client(state.settings.clone(), self.server.throttle.clone());
        Ok(Client::new(self.kube.get_or_insert_with(build).clone(), self.state.insert(state).clone()))
    }

    /// Drops the client and its sockets, and keeps the credentials.
    pub fn close_sockets(&mut self) {
        self.kube = None;
        if let Some(state) = &self.state {
            state.peers().iter_mut().for_each(Self::close_sockets);
        }
    }

    /// Makes the next call connect again if the kubeconfig now names another server or CA.
    /// A hub's Secret costs a request, so it is read only with `read_hub_secret`.
    pub async fn reload_kubeconfig_if_changed(&mut self, read_hub_secret: bool) {
        let Some(state) = self.state.clone() else { return };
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
            self.state = None;
            self.kube = None;
        }
    }

    async fn connect(&self) -> Result<ClientState, ConnectError> {
        let stamps = stamps(&self.endpoint).await;
        let context = context(&self.endpoint, &self.metrics).await?;
        let settings = ClientSettings::resolve(&context).await?;
        let endpoint = self.endpoint.clone();
        let metrics = self.metrics.clone();
        let state = ClientState::new(settings, endpoint, context.destination(), self.server.clone(), metrics);
        *state.stamps() = stamps;
        Ok(state)
    }
}

async fn stamps(endpoint: &Endpoint) -> Vec<FileStamp> {
    let files = endpoint.kubeconfigs.clone();
    blocking(move || Ok(files.iter().map(|file| FileStamp::of(file)).collect())).await.unwrap_or_default()
}

pub(super) async fn context(endpoint: &Endpoint, metrics: &DaemonMetrics) -> Result<KubeContext, ConnectError> {
    let own = Endpoint::new(endpoint.kubeconfigs.clone(), &endpoint.context);
    let Some(secret) = &endpoint.secret else {
        return blocking(move || Ok(Kubeconfigs::read(&own.kubeconfigs)?.select(&own.context)?)).await;
    };
    let hub = Box::pin(Connection::new(own, metrics.clone()).client()).await;
    secret.read(hub?).await
}
