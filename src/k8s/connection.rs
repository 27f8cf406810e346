//! The way to one cluster: it hands out a client, and builds a new one when that has gone stale.

use std::sync::Arc;

use super::{
    client::{Client, Pass, ServerState},
    connect::{
        self, ClientSettings, blocking,
        kubeconfig::{Context, Endpoint, Kubeconfigs},
    },
    error::ApiError,
};
use crate::{metrics::daemon::DaemonMetrics, util::file_stamp::Stamp};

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
        let pass = match self.pass.take().filter(|pass| pass.is_valid()) {
            Some(pass) => pass,
            None => {
                self.kube = None;
                let doing = || format!("connect with context {}", self.endpoint.context);
                Arc::new(Box::pin(self.fetch_pass()).await.map_err(|cause| ApiError::unavailable(&doing(), cause))?)
            }
        };
        let build = || connect::client(pass.settings.clone(), self.server.throttle.clone());
        Ok(Client::new(self.kube.get_or_insert_with(build).clone(), self.pass.insert(pass).clone()))
    }

    /// Lets go of the client and its sockets, and keeps the credentials.
    pub fn rest(&mut self) {
        self.kube = None;
        if let Some(pass) = &self.pass {
            pass.peer().iter_mut().for_each(Self::rest);
        }
    }

    /// Connects anew next time if the kubeconfig now names another server or CA. A hub's Secret is read only `in_doubt`.
    pub async fn follow_kubeconfig(&mut self, in_doubt: bool) {
        let Some(pass) = self.pass.clone() else { return };
        let stamps = stamps(&self.endpoint).await;
        let is_unchanged = if self.endpoint.secret.is_some() { !in_doubt } else { stamps == *pass.stamps() };
        if is_unchanged {
            return;
        }
        let current = Box::pin(context(&self.endpoint, &self.metrics)).await;
        if current.is_ok_and(|current| current.destination() == pass.destination) {
            *pass.stamps() = stamps;
        } else {
            // An attempt in flight keeps its own hold on the pass, and with it the cluster that it began in.
            self.pass = None;
            self.kube = None;
        }
    }

    async fn fetch_pass(&self) -> Result<Pass, String> {
        let stamps = stamps(&self.endpoint).await;
        let context = context(&self.endpoint, &self.metrics).await?;
        let settings = ClientSettings::resolve(&context).await?;
        let (endpoint, metrics) = (self.endpoint.clone(), self.metrics.clone());
        let pass = Pass::new(settings, endpoint, context.destination(), self.server.clone(), metrics);
        *pass.stamps() = stamps;
        Ok(pass)
    }
}

async fn stamps(endpoint: &Endpoint) -> Vec<Stamp> {
    let files = endpoint.kubeconfigs.clone();
    blocking(move || Ok(files.iter().map(|file| Stamp::of(file)).collect())).await.unwrap_or_default()
}

pub(super) async fn context(endpoint: &Endpoint, metrics: &DaemonMetrics) -> Result<Context, String> {
    let own = Endpoint::new(endpoint.kubeconfigs.clone(), &endpoint.context);
    let Some(secret) = &endpoint.secret else {
        return blocking(move || Kubeconfigs::read(&own.kubeconfigs)?.select(&own.context)).await;
    };
    let hub = Box::pin(Connection::new(own, metrics.clone()).client()).await;
    secret.read(hub.map_err(|error| error.to_string())?).await
}
