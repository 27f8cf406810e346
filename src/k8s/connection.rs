//! The way to one cluster: it hands out a client, and builds a new one when that has gone stale.

use std::sync::Arc;

use kube::config::Kubeconfig;

use super::{
    client::{CALL_DEADLINE, Client, Pass},
    credentials,
    error::{ApiError, root_cause},
    kubeconfig::{Endpoint, Kubeconfigs},
    limit,
};
use crate::{
    config::stamp::Stamp,
    domain::names::{is_local, short_hash},
    metrics::daemon::DaemonMetrics,
};

#[derive(Clone)]
pub struct Connection {
    endpoint: Endpoint,
    metrics: DaemonMetrics,
    pass: Option<Arc<Pass>>,
    kube: Option<kube::Client>,
}

impl Connection {
    pub fn new(endpoint: Endpoint, metrics: DaemonMetrics) -> Self {
        Self { endpoint, metrics, pass: None, kube: None }
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub async fn client(&mut self) -> Result<Client, ApiError> {
        let valid = self.pass.take().filter(|pass| pass.is_valid());
        let (pass, kube) = match (valid, self.kube.take()) {
            (Some(pass), Some(kube)) => (pass, kube),
            (valid, _) => Box::pin(self.connect(valid)).await.map_err(|cause| {
                ApiError::unavailable(&format!("connect with context {}", self.endpoint.context), cause)
            })?,
        };
        Ok(Client::new(self.kube.insert(kube).clone(), self.pass.insert(pass).clone()))
    }

    /// Lets go of the client and its sockets, and keeps the credentials.
    pub fn rest(&mut self) {
        let Some(pass) = &self.pass else { return };
        pass.peer().iter_mut().for_each(Self::rest);
        // An OIDC client has the only copy of a refresh token that may be good for one use.
        self.kube.take_if(|_| pass.config.auth_info.auth_provider.is_none());
    }

    /// Connects anew next time if the kubeconfig now names another server or CA. A hub's Secret is read only `in_doubt`.
    pub async fn follow_kubeconfig(&mut self, in_doubt: bool) {
        let Some(pass) = self.pass.clone() else { return };
        let stamps = stamps(&self.endpoint).await;
        let is_unchanged = if self.endpoint.secret.is_some() { !in_doubt } else { stamps == *pass.stamps() };
        if is_unchanged {
            return;
        }
        let current = Box::pin(kubeconfig(&self.endpoint, &self.metrics)).await;
        if current.is_ok_and(|current| destination(&current) == pass.destination) {
            *pass.stamps() = stamps;
        } else {
            // An attempt in flight keeps its own hold on the pass, and with it the cluster that it began in.
            self.pass = None;
            self.kube = None;
        }
    }

    async fn connect(&self, valid: Option<Arc<Pass>>) -> Result<(Arc<Pass>, kube::Client), String> {
        let pass = match valid {
            Some(pass) => pass,
            None => Arc::new(self.fetch_pass().await?),
        };
        let (config, user) = (pass.config.clone(), &pass.config.auth_info);
        let reads_files = config.root_cert.is_none()
            || user.client_certificate.is_some()
            || user.client_key.is_some()
            || user.auth_provider.is_some();
        let build = move || limit::client(config).map_err(|error| root_cause(&error));
        let kube = if reads_files { blocking(build).await } else { build() }?;
        Ok((pass, kube))
    }

    async fn fetch_pass(&self) -> Result<Pass, String> {
        let stamps = stamps(&self.endpoint).await;
        let kubeconfig = kubeconfig(&self.endpoint, &self.metrics).await?;
        let destination = destination(&kubeconfig);
        let mut config = blocking(move || {
            let names_proxy =
                kubeconfig.clusters.iter().filter_map(|it| it.cluster.as_ref()).any(|it| it.proxy_url.is_some());
            let mut config = kube::Config::try_from(kubeconfig).map_err(|error| error.to_string())?;
            // As in kubectl, HTTPS_PROXY does not apply to this machine.
            if !names_proxy && config.cluster_url.host().is_some_and(is_local) {
                config.proxy_url = None;
            }
            Ok(config)
        })
        .await?;
        let expires_at = credentials::resolve(&mut config.auth_info).await?;
        // kube would retry a 429 for minutes, and that is how a disruption budget says no.
        config.default_retry = false;
        config.connect_timeout = Some(CALL_DEADLINE);
        let pass = Pass::new(config, self.endpoint.clone(), destination, expires_at, self.metrics.clone());
        *pass.stamps() = stamps;
        Ok(pass)
    }
}

/// On another thread, since a dead mount must hold up no other cluster.
async fn stamps(endpoint: &Endpoint) -> Vec<Stamp> {
    let files = endpoint.kubeconfigs.clone();
    blocking(move || Ok(files.iter().map(|file| Stamp::of(file)).collect())).await.unwrap_or_default()
}

/// A hash of the server, the CA and the proxy that a kubeconfig names.
pub(super) fn destination(kubeconfig: &Kubeconfig) -> String {
    let context = kubeconfig.contexts.iter().find(|it| Some(&it.name) == kubeconfig.current_context.as_ref());
    let name = context.and_then(|it| it.context.as_ref()).map(|it| &it.cluster);
    let cluster = kubeconfig.clusters.iter().find(|it| Some(&it.name) == name).and_then(|it| it.cluster.as_ref());
    let parts =
        cluster.map(|it| [&it.server, &it.certificate_authority, &it.certificate_authority_data, &it.proxy_url]);
    short_hash(&format!("{parts:?}"))
}

/// A kubeconfig for this cluster alone.
pub(super) async fn kubeconfig(endpoint: &Endpoint, metrics: &DaemonMetrics) -> Result<Kubeconfig, String> {
    let own = Endpoint::new(endpoint.kubeconfigs.clone(), &endpoint.context);
    let Some(secret) = &endpoint.secret else {
        return blocking(move || Kubeconfigs::read(&own.kubeconfigs)?.select(&own.context)).await;
    };
    let hub = Box::pin(Connection::new(own, metrics.clone()).client()).await;
    secret.read(hub.map_err(|error| error.to_string())?).await
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, String> + Send + 'static) -> Result<T, String> {
    match tokio::time::timeout(3 * CALL_DEADLINE, tokio::task::spawn_blocking(work)).await {
        Ok(finished) => finished.map_err(|error| error.to_string())?,
        Err(_) => Err("reading the kubeconfig and its credentials takes too long".to_owned()),
    }
}
