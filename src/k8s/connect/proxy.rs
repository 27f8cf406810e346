//! Chooses the proxy for a server, and opens a TCP connection with or without a proxy.

use std::{sync::Arc, time::Duration};

use http::Uri;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::{
    client::{
        legacy::connect::{
            HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioIo,
};
use reqwest::Url;
use tokio::net::TcpStream;
use tower::{BoxError, ServiceExt};

use super::{error::KubeconfigError, tls::ClientTls};
use crate::domain::types::names::is_loopback_host;

const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

/// A connection towards an API server. A connection to an `https` proxy has its own TLS.
pub type ServerStream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// An HTTP, HTTPS or SOCKS5 proxy.
pub struct Proxy(Intercept);

/// Reads a proxy variable. As in Go, the name in capitals wins.
fn variable(name: &str) -> String {
    let mut values = [name.to_uppercase(), name.to_lowercase()].into_iter().filter_map(|name| std::env::var(name).ok());
    values.find(|value| !value.is_empty()).unwrap_or_default()
}

/// The entries of `NO_PROXY` that can apply to this server, without Go's ports and wildcards, which hyper lacks.
fn exceptions(list: &str, server: &Url) -> String {
    let host = server.host_str().unwrap_or_default();
    let port = format!(":{}", server.port_or_known_default().unwrap_or_default());
    let mut kept = Vec::new();
    for entry in list.split(',').map(str::trim) {
        if entry == "*" {
            return host.trim_matches(['[', ']']).to_owned();
        }
        let entry = entry.strip_suffix(&port).unwrap_or(entry).trim_start_matches('*').trim_matches(['[', ']']);
        // A leading dot stands for the subdomains alone.
        if entry.strip_prefix('.') != Some(host) {
            kept.push(entry);
        }
    }
    kept.join(",")
}

impl Proxy {
    /// `proxy_url` is the kubeconfig's `proxy-url`, to which neither `NO_PROXY` nor the exception for loopback applies.
    pub fn choose(proxy_url: &str, server: &Url) -> Result<Option<Self>, KubeconfigError> {
        let host = server.host_str().unwrap_or_default();
        let target: Uri = format!("{}://{host}", server.scheme()).parse().map_err(|_| KubeconfigError::ServerHost)?;
        if !proxy_url.is_empty() {
            let proxy = Matcher::builder().all(proxy_url).build().intercept(&target);
            let is_known =
                |proxy: &Intercept| matches!(proxy.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h"));
            return match proxy.filter(|proxy| proxy_url.contains("://") && is_known(proxy)) {
                Some(proxy) => Ok(Some(Self(proxy))),
                None => Err(KubeconfigError::ProxyUrl),
            };
        }
        if is_loopback_host(host) {
            return Ok(None);
        }
        let proxy = variable(&format!("{}_proxy", server.scheme()));
        let matcher = Matcher::builder().all(proxy).no(exceptions(&variable("no_proxy"), server)).build();
        Ok(matcher.intercept(&target).map(Self))
    }
}

pub async fn dial(server: Uri, proxy: Option<Arc<Proxy>>, tls: ClientTls) -> Result<ServerStream, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(TCP_KEEPALIVE));
    let Some(Proxy(proxy)) = proxy.as_deref() else { return Ok(ServerStream::Http(tcp.oneshot(server).await?)) };
    let port = server.port_u16().unwrap_or(if server.scheme_str() == Some("http") { 80 } else { 443 });
    let server: Uri = format!("https://{}:{port}", server.host().unwrap_or_default()).parse()?;
    if matches!(proxy.uri().scheme_str(), Some("http" | "https")) {
        // As in kubectl, a proxy with `https` is verified with the cluster's settings.
        let mut tunnel = Tunnel::new(proxy.uri().clone(), tls.wrap(tcp, false));
        if let Some(authorization) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(authorization.clone());
        }
        return Ok(tunnel.oneshot(server).await?);
    }
    let address =
        format!("socks5://{}:{}", proxy.uri().host().unwrap_or_default(), proxy.uri().port_u16().unwrap_or(1080));
    let mut socks = SocksV5::new(address.parse()?, tcp);
    if let Some((user, password)) = proxy.raw_auth() {
        socks = socks.with_auth(user.to_owned(), password.to_owned());
    }
    Ok(ServerStream::Http(socks.oneshot(server).await?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (list, server, is_direct) in [
            ("example.com", "https://api.example.com", true),
            ("*.example.com", "https://api.example.com", true),
            (".example.com", "https://example.com", false),
            ("other, api.example.com:6443", "https://api.example.com:6443", true),
            ("api.example.com:443", "https://api.example.com:6443", false),
            ("10.0.0.0/8", "https://10.1.2.3:6443", true),
            ("*", "https://10.1.2.3", true),
            (",", "https://10.1.2.3", false),
        ] {
            let matcher = Matcher::builder().all("proxy:3128").no(exceptions(list, &server.parse().unwrap())).build();
            assert_eq!(matcher.intercept(&server.parse().unwrap()).is_none(), is_direct, "{list} {server}");
        }
    }
}
