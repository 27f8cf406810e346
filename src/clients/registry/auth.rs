//! Authorizations for a registry: a password, or a token from the registry's token service.

use reqwest::{Method, RequestBuilder, StatusCode, Url};
use secrecy::{ExposeSecret, SecretString};
use serde_json::Value;

use super::{
    credentials::{LoginSecret, RegistryLogin},
    error::RegistryError,
    session::{send, server_name},
};
use crate::clients::HttpResponse;

/// The answer to a server's challenge. `source` says where the credentials came from, if there were any.
pub enum RegistryAuthorization {
    Basic { secret: LoginSecret, source: String },
    Bearer { token: SecretString, source: Option<String> },
}

impl RegistryAuthorization {
    pub fn add_to(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::Basic { secret, .. } => with_password(request, secret),
            Self::Bearer { token, .. } => request.bearer_auth(token.expose_secret()),
        }
    }

    pub fn source(&self) -> Option<&str> {
        match self {
            Self::Basic { source, .. } => Some(source),
            Self::Bearer { source, .. } => source.as_deref(),
        }
    }
}

fn with_password(request: RequestBuilder, secret: &LoginSecret) -> RequestBuilder {
    match secret {
        LoginSecret::Password { username, password } => request.basic_auth(username, Some(password.expose_secret())),
        // Only a token service takes an identity token.
        LoginSecret::IdentityToken(_) => request,
    }
}

/// Asks the token service at `realm` for a token. Without a login, the token is an anonymous one.
pub async fn fetch_token(
    realm: &Url,
    service: Option<&str>,
    scope: &str,
    login: Option<RegistryLogin>,
) -> Result<RegistryAuthorization, RegistryError> {
    let mut parameters = vec![("scope", scope)];
    parameters.extend(service.map(|service| ("service", service)));
    let response = match login.as_ref().map(|login| &login.secret) {
        Some(LoginSecret::IdentityToken(token)) => {
            parameters.push(("grant_type", "refresh_token"));
            parameters.push(("refresh_token", token.expose_secret()));
            parameters.push(("client_id", "fleetup"));
            send(Method::POST, realm, |request| request.form(&parameters)).await?
        }
        Some(password) => {
            send(Method::GET, realm, |request| with_password(request.query(&parameters), password)).await?
        }
        None => send(Method::GET, realm, |request| request.query(&parameters)).await?,
    };
    let source = login.map(|login| login.source);
    if !response.status.is_success() {
        return Err(rejection(realm, &response, source.as_deref()));
    }
    let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    let mut tokens = ["token", "access_token"].into_iter().filter_map(|key| body[key].as_str());
    let token = tokens.find(|token| !token.is_empty());
    let token = token.ok_or_else(|| RegistryError::NoToken { server: server_name(realm) })?;
    Ok(RegistryAuthorization::Bearer { token: token.into(), source })
}

/// The error for an unsuccessful response. `source` says where the credentials of the request came from.
pub fn rejection(url: &Url, response: &HttpResponse, source: Option<&str>) -> RegistryError {
    let server = server_name(url);
    let status = response.status;
    if !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        return RegistryError::Status { server, status, retry_after: response.retry_after };
    }
    let credentials = source.map_or("no credentials".into(), |source| format!("the credentials from {source}"));
    RegistryError::Refused { server, status, credentials }
}
