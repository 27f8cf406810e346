//! Builds a client from a kubeconfig's context, by client-go's rules.
//!
//! kube's own loader refuses files and certificates that kubectl takes, and runs exec plugins with no time limit.

mod credentials;
pub mod entries;
mod error;
mod exec_plugin;
pub mod hub_secret;
pub mod kubeconfig;
mod limit;
mod oidc;
mod proxy;
mod tls;
mod transport;
mod verify;

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use http::HeaderMap;
use jiff::Timestamp;
use reqwest::Url;
use secrecy::SecretString;
use tokio::{
    sync::{Semaphore, SemaphorePermit},
    time::timeout,
};

use self::{credentials::Credentials, kubeconfig::KubeContext, proxy::Proxy, tls::ClientTls};
pub use self::{
    error::{ConnectError, KubeconfigError},
    limit::ReadByLine,
    transport::{Throttle, Throttled, client},
};
use crate::domain::types::names::short_hash;

const FILE_READ_TIMEOUT: Duration = Duration::from_secs(30);
/// Limits the threads that read files, because one thread for each cluster would take 0.1 MiB each.
static READERS: Semaphore = Semaphore::const_new(4);
static RETURNED_PERMITS: AtomicU64 = AtomicU64::new(0);
/// If no permit comes back for this long, the readers may hang on a dead mount, and a read starts a thread anyway.
const WAIT_FOR_READER: Duration = Duration::from_millis(500);

/// Everything needed to build a client, with the credentials fetched.
pub struct ClientSettings {
    /// The server's URL, with no user and no trailing slash.
    pub server: String,
    /// A hash of the certificate authorities.
    pub authority: String,
    pub token: Option<SecretString>,
    /// When the credentials have to be fetched again.
    pub expires_at: Option<Timestamp>,
    headers: HeaderMap,
    tls: ClientTls,
    proxy: Option<Arc<Proxy>>,
}

impl ClientSettings {
    pub async fn resolve(context: &KubeContext) -> Result<Self, ConnectError> {
        let mut cluster = context.cluster()?;
        let user = context.user()?;
        let mut server = server_url(&cluster.server)?;
        let proxy = Proxy::choose(&cluster.proxy_url, &server)?;
        let mut headers = credentials::impersonation(&user)?;
        let mut credentials = Credentials::default();
        let mut authority = None;
        // kubectl sends no credentials over plain HTTP, and takes no TLS settings for it.
        if server.scheme() == "https" {
            (authority, cluster) = blocking(move || Ok((cluster.authority()?, cluster))).await?;
            credentials = Credentials::fetch(user, &cluster, authority.as_deref()).await?;
        } else {
            cluster = entries::KubeconfigCluster::default();
        }
        headers.extend(credentials.authorization(&server)?.map(|value| (http::header::AUTHORIZATION, value)));
        let Credentials { token, certificate, expires_at, .. } = credentials;
        let authorities = authority.as_deref().map(tls::authorities).transpose()?;
        let authority = short_hash(&format!("{:?}", authorities.as_deref().unwrap_or_default()));
        let tls = blocking(move || Ok(ClientTls::new(&cluster, authorities, certificate)?)).await?;
        server.set_username("").and(server.set_password(None)).map_err(|()| KubeconfigError::ServerHost)?;
        let server = server.as_str().trim_end_matches('/').to_owned();
        let token = token.map(Into::into);
        Ok(Self { server, authority, token, expires_at, headers, tls, proxy: proxy.map(Arc::new) })
    }

    /// The credential that each request carries, for hiding it where a proxy quotes the request.
    pub fn secret(&self) -> Option<&str> {
        let (_scheme, secret) = self.headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
        Some(secret)
    }
}

/// As in kubectl, a bare `host:port` means plain HTTP.
fn server_url(server: &str) -> Result<Url, KubeconfigError> {
    if server.is_empty() {
        return Err(KubeconfigError::NoServer);
    }
    let text = if server.contains("://") { server.to_owned() } else { format!("http://{server}") };
    let mut url = Url::parse(&text).map_err(KubeconfigError::ServerUrl)?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(KubeconfigError::ServerScheme);
    }
    url.set_query(None);
    url.set_fragment(None);
    Ok(url)
}

/// Runs file reads on another thread and with a deadline, because a dead mount must hold up no other cluster.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ConnectError> + Send + 'static,
) -> Result<T, ConnectError> {
    let permit = wait_for_reader().await;
    let finished = timeout(FILE_READ_TIMEOUT, tokio::task::spawn_blocking(work)).await;
    if permit.is_some() {
        RETURNED_PERMITS.fetch_add(1, Ordering::Relaxed);
    }
    finished.map_err(|_| ConnectError::Timeout)??
}

/// `None` if the readers make no progress.
async fn wait_for_reader() -> Option<SemaphorePermit<'static>> {
    let mut permit = pin!(READERS.acquire());
    loop {
        let returned = RETURNED_PERMITS.load(Ordering::Relaxed);
        if let Ok(permit) = timeout(WAIT_FOR_READER, &mut permit).await {
            return permit.ok();
        }
        if RETURNED_PERMITS.load(Ordering::Relaxed) == returned {
            return None;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{RwLock, mpsc};

    use super::*;

    #[tokio::test]
    async fn reads_that_hang_hold_up_no_other_read() {
        let mount = Arc::new(RwLock::new(()));
        let (revive, revived) = mpsc::channel::<()>();
        let (died, has_died) = mpsc::channel();
        let dead_mount = mount.clone();
        std::thread::spawn(move || {
            let _dead = dead_mount.write();
            died.send(()).unwrap();
            revived.recv().ok();
        });
        has_died.recv().unwrap();
        for _ in 0..10 {
            let mount = mount.clone();
            tokio::spawn(blocking(move || Ok(mount.read().is_ok())));
        }
        tokio::task::yield_now().await;
        assert_eq!(READERS.available_permits(), 0);

        let healthy = futures::future::try_join_all((0..50).map(|_| blocking(|| Ok(()))));
        timeout(FILE_READ_TIMEOUT / 2, healthy).await.unwrap().unwrap();
        drop(revive);
    }
}
