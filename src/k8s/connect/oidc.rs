//! The auth-provider `oidc`: an ID token, and a refresh token for the next one. The kubeconfig is never written.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock, Mutex, PoisonError},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use reqwest::{Certificate, Client, RequestBuilder, Url};
use serde_json::Value;

use super::{
    blocking,
    entries::data_or_file,
    error::{ConnectError, OidcError},
};
use crate::{
    domain::types::names::is_loopback_host,
    util::http::{self, HttpResponse, RequestError},
};

/// As in kubectl, a token with less time left counts as expired.
const MIN_TIME_LEFT: SignedDuration = SignedDuration::from_secs(10);

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

type OidcConfig = BTreeMap<String, String>;
/// The issuer, the client and the refresh token, as in the kubeconfig.
type OidcAccount = [String; 3];

/// A refresh token may be good for one use, so all clusters with the same sign-in share the issuer's latest tokens.
static ISSUED: LazyLock<Mutex<HashMap<OidcAccount, Arc<tokio::sync::Mutex<Tokens>>>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Tokens {
    id: String,
    refresh: String,
}

fn setting<'a>(config: &'a OidcConfig, key: &str) -> &'a str {
    config.get(key).map_or("", String::as_str)
}

fn expiry(token: &str) -> Option<Timestamp> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    Timestamp::from_second(seconds as i64).ok()
}

fn if_current(token: &str) -> Option<(String, Timestamp)> {
    let expiry = expiry(token).filter(|at| at.duration_since(Timestamp::now()) > MIN_TIME_LEFT)?;
    Some((token.to_owned(), expiry))
}

/// A current ID token, with its expiry.
pub async fn id_token(config: &OidcConfig) -> Result<(String, Timestamp), ConnectError> {
    if let Some(current) = if_current(setting(config, "id-token")) {
        return Ok(current);
    }
    let sign_in = ["idp-issuer-url", "client-id", "refresh-token"].map(|key| setting(config, key).to_owned());
    if sign_in.iter().any(String::is_empty) {
        return Err(OidcError::CannotRefresh.into());
    }
    let shared = ISSUED.lock().unwrap_or_else(PoisonError::into_inner).entry(sign_in).or_default().clone();
    let config = config.clone();
    // In a task of its own, so that a probe which is cancelled does not lose the next refresh token.
    let refreshed = tokio::spawn(async move {
        let mut tokens = shared.lock().await;
        if if_current(&tokens.id).is_none() {
            refresh(config, &mut tokens).await?;
        }
        Ok((tokens.id.clone(), expiry(&tokens.id).ok_or(OidcError::NoExpiry)?))
    });
    refreshed.await?
}

/// The URL with no query, which may hold a secret.
fn without_query(url: &str) -> String {
    url.split('?').next().unwrap_or_default().to_owned()
}

fn request_failed(url: &str, cause: impl Into<RequestError>) -> OidcError {
    OidcError::Request { url: without_query(url), cause: cause.into() }
}

/// A client for requests to `url`. `authority` is the issuer's CA, in PEM.
async fn client_for(url: &Url, authority: Option<&[u8]>) -> Result<Client, ConnectError> {
    let mut builder = http::client_builder(url.host_str().is_some_and(is_loopback_host));
    if let Some(pem) = authority {
        let certificates = Certificate::from_pem_bundle(pem).map_err(|error| request_failed(url.as_str(), error))?;
        builder = builder.tls_certs_only(certificates);
    } else if url.scheme() == "http" {
        builder = builder.tls_certs_only([]);
    }
    // Building a client may load the system's CAs from disk.
    let client = blocking(move || Ok(builder.build())).await?;
    Ok(client.map_err(|error| request_failed(url.as_str(), error))?)
}

async fn send(url: &Url, request: RequestBuilder) -> Result<HttpResponse, OidcError> {
    let response = tokio::time::timeout(REQUEST_TIMEOUT, http::send(request)).await;
    response.unwrap_or(Err(RequestError::Timeout(REQUEST_TIMEOUT))).map_err(|error| request_failed(url.as_str(), error))
}

fn parse_url(url: &str) -> Result<Url, OidcError> {
    Url::parse(url).map_err(|cause| OidcError::Url { url: without_query(url), cause })
}

async fn refresh(config: OidcConfig, tokens: &mut Tokens) -> Result<(), ConnectError> {
    const AUTHORITY: &str = "idp-certificate-authority";
    let data = setting(&config, "idp-certificate-authority-data").to_owned();
    let file = if data.is_empty() { setting(&config, AUTHORITY).to_owned() } else { String::new() };
    let authority = blocking(move || Ok(data_or_file(AUTHORITY, &data, &file)?)).await?;
    let authority = authority.as_deref();

    let issuer = setting(&config, "idp-issuer-url");
    let mut discovery_url = parse_url(issuer)?;
    discovery_url.set_path(&format!("{}/.well-known/openid-configuration", discovery_url.path().trim_end_matches('/')));
    let request = client_for(&discovery_url, authority).await?.get(discovery_url.clone());
    let discovery = send(&discovery_url, request).await?;
    let metadata: Value = serde_json::from_slice(&discovery.body).unwrap_or_default();
    let Some(endpoint) = metadata["token_endpoint"].as_str() else {
        return Err(OidcError::NoTokenEndpoint { url: without_query(issuer), status: discovery.status }.into());
    };
    let endpoint = parse_url(endpoint)?;
    let http = client_for(&endpoint, authority).await?;
    if tokens.refresh.is_empty() {
        setting(&config, "refresh-token").clone_into(&mut tokens.refresh);
    }
    let client = setting(&config, "client-id");
    let secret = setting(&config, "client-secret");
    let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", &tokens.refresh)];
    let [user, password] =
        [client, secret].map(|text| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>());
    let mut response =
        send(&endpoint, http.post(endpoint.clone()).basic_auth(user, Some(password)).form(&form)).await?;
    // Issuers take the client's name in the header or in the form, and kubectl tries both too.
    if !response.status.is_success() {
        form.push(("client_id", client));
        if !secret.is_empty() {
            form.push(("client_secret", secret));
        }
        response = send(&endpoint, http.post(endpoint.clone()).form(&form)).await?;
    }
    let issued: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    if !response.status.is_success() {
        let code = issued["error"].as_str().unwrap_or("no reason");
        return Err(OidcError::Refused { status: response.status, code: code.to_owned() }.into());
    }
    issued["id_token"].as_str().unwrap_or_default().clone_into(&mut tokens.id);
    if let Some(next) = issued["refresh_token"].as_str() {
        next.clone_into(&mut tokens.refresh);
    }
    Ok(())
}
