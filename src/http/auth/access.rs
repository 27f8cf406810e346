//! The rules for who may read and who may steer.

use actix_web::{
    HttpRequest, HttpResponse, ResponseError,
    http::{StatusCode, header, uri::Authority},
};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{ApiToken, TokenError};
use crate::{
    config::settings::{Role, Settings},
    domain::types::names::is_loopback_host,
    http::error::ErrorBody,
    store::folder::StateFolder,
};

/// Decides from a request's token, Host header and peer address what the request may do.
pub struct AccessControl {
    listens_on_loopback: bool,
    /// The daemon serves TLS, or a proxy in front of the daemon does.
    is_encrypted: bool,
    tokens: Vec<ApiToken>,
}

/// Why a request is not allowed.
#[derive(Debug, thiserror::Error)]
pub enum AuthError {
    #[error(
        "over plain HTTP, tokens are accepted only from loopback; give the daemon `tls`, or set `behind_tls_proxy` \
         if a proxy in front of the daemon terminates TLS"
    )]
    TokenOverPlainHttp,
    #[error(
        "this request needs a valid token in the header `Authorization: Bearer`; with the CLI, give --token-file, or the daemon's --state"
    )]
    InvalidToken,
    #[error("token {0} has the role viewer; steering needs a token with the role operator")]
    NotOperator(String),
    #[error("the server has no access control for this route; please report this bug")]
    NotConfigured,
}

impl ResponseError for AuthError {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::TokenOverPlainHttp | Self::NotOperator(_) => StatusCode::FORBIDDEN,
            Self::InvalidToken => StatusCode::UNAUTHORIZED,
            Self::NotConfigured => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        if matches!(self, Self::InvalidToken) {
            response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
        }
        response.json(ErrorBody::new(self))
    }
}

fn header_text(request: &HttpRequest, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

impl AccessControl {
    /// If `tokens` is empty and the store is a folder, the token in that folder is used, and generated if necessary.
    pub fn new(
        settings: &Settings,
        mut tokens: Vec<ApiToken>,
        folder: Option<&StateFolder>,
    ) -> Result<Self, TokenError> {
        if tokens.is_empty()
            && let Some(folder) = folder
        {
            tokens.push(ApiToken::read_or_generate(folder)?);
        }
        let is_encrypted = settings.tls.is_some() || settings.behind_tls_proxy;
        Ok(Self { listens_on_loopback: settings.listen.ip().is_loopback(), is_encrypted, tokens })
    }

    /// Returns the token that the request's Authorization header holds.
    pub(super) fn authenticate(&self, request: &HttpRequest) -> Result<&ApiToken, AuthError> {
        let authorization = header_text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let Some((scheme, secret)) = authorization else { return Err(AuthError::InvalidToken) };
        let is_from_loopback = request.peer_addr().is_some_and(|peer| peer.ip().to_canonical().is_loopback());
        if !self.is_encrypted && !is_from_loopback {
            return Err(AuthError::TokenOverPlainHttp);
        }
        if !scheme.eq_ignore_ascii_case("bearer") {
            return Err(AuthError::InvalidToken);
        }
        let digest = Sha256::digest(secret.trim());
        // Every token is compared, so that the response time does not reveal which token matched.
        // The order is reversed so that the first of two equal tokens wins.
        let mut matched = None;
        for token in self.tokens.iter().rev() {
            if bool::from(token.digest.ct_eq(&digest[..])) {
                matched = Some(token);
            }
        }
        matched.ok_or(AuthError::InvalidToken)
    }

    /// Allows reading with any token, or without a token if the daemon listens on loopback.
    ///
    /// Without a token the Host must be local too, or a web page could read the API through DNS rebinding.
    pub(super) fn authorize_viewer(&self, request: &HttpRequest) -> Result<(), AuthError> {
        let host = header_text(request, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        // HTTP/2 has no Host header, and carries the host in the URI.
        let host = host.or_else(|| request.uri().authority().cloned());
        if self.listens_on_loopback && host.is_some_and(|host| is_loopback_host(host.host())) {
            return Ok(());
        }
        self.authenticate(request)?;
        Ok(())
    }

    /// Allows steering only with an operator token, and returns that token.
    pub(super) fn authorize_operator(&self, request: &HttpRequest) -> Result<&ApiToken, AuthError> {
        let token = self.authenticate(request)?;
        match token.info.role {
            Role::Operator => Ok(token),
            Role::Viewer => Err(AuthError::NotOperator(token.info.name.clone())),
        }
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    #[test]
    fn over_plain_http_a_token_is_accepted_only_from_loopback() {
        for (peer, is_encrypted, is_accepted) in [
            ("127.0.0.1:1", false, true),
            ("[::ffff:127.0.0.1]:1", false, true),
            ("192.0.2.1:1", false, false),
            ("192.0.2.1:1", true, true),
        ] {
            let access = AccessControl {
                listens_on_loopback: false,
                is_encrypted,
                tokens: vec![ApiToken::new("a", Role::Operator, "steer")],
            };
            let request = TestRequest::default().peer_addr(peer.parse().unwrap());
            let request = request.insert_header(("authorization", "Bearer steer")).to_http_request();
            assert_eq!(
                [access.authorize_viewer(&request).is_ok(), access.authorize_operator(&request).is_ok()],
                [is_accepted; 2],
                "{peer}"
            );
        }
    }

    #[test]
    fn only_reading_from_a_local_host_on_loopback_needs_no_token() {
        for (listens_on_loopback, host, authorization, allowed) in [
            (true, "localhost:9480", "", (true, false)),
            (true, "[::1]:9480", "", (true, false)),
            (true, "localhost.example.com", "", (false, false)),
            (true, "", "", (false, false)),
            (false, "localhost", "", (false, false)),
            (false, "fleet.example.com", "Bearer look", (true, false)),
            (false, "fleet.example.com", "Bearer steer", (true, true)),
            (false, "fleet.example.com", "Bearer wrong", (false, false)),
            (false, "fleet.example.com", "Basic steer", (false, false)),
        ] {
            let tokens = vec![ApiToken::new("a", Role::Viewer, "look"), ApiToken::new("b", Role::Operator, "steer")];
            let access = AccessControl { listens_on_loopback, is_encrypted: true, tokens };
            let request = TestRequest::default()
                .insert_header(("host", host))
                .insert_header(("authorization", authorization))
                .to_http_request();
            assert_eq!(
                (access.authorize_viewer(&request).is_ok(), access.authorize_operator(&request).is_ok()),
                allowed,
                "{host} {authorization}"
            );
        }
    }
}
