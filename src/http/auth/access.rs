//! Finds out who has made a request, and which grants that caller has.

use std::{collections::BTreeSet, sync::Arc};

use actix_web::{
    HttpRequest, HttpResponse, ResponseError,
    http::{Method, StatusCode, header, uri::Authority},
};
use jiff::Timestamp;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{
    ApiToken, Caller, CallerCredential, TokenError,
    sign_in::{CookieKind, SignInProvider, id_of_secret, path_text},
};
use crate::{
    clients::oidc::{Claims, IssuerAddress, IssuerError, TokenIssuer, claimed_issuer},
    config::{
        access::{Grant, GrantSetting, claim_texts},
        settings::Settings,
    },
    domain::types::{
        names::{is_loopback_host, short_list},
        wait::one_line,
    },
    http::{backend::BackendError, error::ErrorBody},
    store::{folder::StateFolder, sign_ins::SignIn},
};

/// Decides from a request's credential, Host header and peer address who has made the request.
#[derive(Default)]
pub struct AccessControl {
    /// The daemon listens on loopback, and nobody's access is limited to a part of the fleet.
    has_open_reads: bool,
    /// The daemon serves TLS, or a proxy in front of the daemon does.
    is_encrypted: bool,
    tokens: Vec<ApiToken>,
    pub provider: Option<SignInProvider>,
    /// Each issuer of machines' tokens, with its name.
    issuers: Vec<(String, TokenIssuer)>,
    grants: Vec<GrantSetting>,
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
    #[error("this request needs a sign-in or a valid token; with the CLI, run `fleetup login`, or give --token-file")]
    NotSignedIn,
    #[error("the sign-in has expired or been revoked; sign in again, with the CLI by `fleetup login`")]
    SignInEnded,
    #[error(transparent)]
    Jwt(#[from] IssuerError),
    #[error("a request that comes with the cookie may write only from the daemon's own page")]
    CrossSite,
    #[error("{caller} has no access: {cause}")]
    NoGrant { caller: String, cause: String },
    #[error(transparent)]
    Backend(#[from] BackendError),
    #[error("the server has no access control for this route; please report this bug")]
    NotConfigured,
}

impl ResponseError for AuthError {
    fn status_code(&self) -> StatusCode {
        match self {
            Self::TokenOverPlainHttp | Self::CrossSite | Self::NoGrant { .. } => StatusCode::FORBIDDEN,
            Self::InvalidToken | Self::NotSignedIn | Self::SignInEnded | Self::Jwt(IssuerError::Invalid(_)) => {
                StatusCode::UNAUTHORIZED
            }
            Self::Jwt(IssuerError::Unavailable(_)) | Self::Backend(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::NotConfigured => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        if self.status_code() == StatusCode::UNAUTHORIZED {
            response.insert_header((header::WWW_AUTHENTICATE, "Bearer"));
        }
        response.json(ErrorBody::new(self))
    }
}

fn header_text(request: &HttpRequest, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

impl AccessControl {
    /// Reads the secrets that the settings name, and contacts no issuer. Blocks.
    pub fn new(settings: &Settings, is_demo: bool) -> Result<Self, TokenError> {
        let tokens = ApiToken::read_all(&settings.tokens, is_demo)?;
        let provider = settings.oidc.as_ref().zip(settings.page_url());
        let provider = provider.map(|(oidc, url)| SignInProvider::new(oidc, url)).transpose()?;
        let mut issuers = Vec::new();
        for setting in &settings.issuers {
            let address = IssuerAddress {
                issuer: setting.issuer.clone(),
                audience: setting.audience.clone(),
                keys_url: setting.keys_url.clone(),
                ca_file: path_text(setting.ca_file.as_ref()),
                token_file: path_text(setting.token_file.as_ref()),
            };
            issuers.push((setting.name.clone(), TokenIssuer::new(address)));
        }
        // A proxy on the same machine would otherwise open every team's data to everyone.
        let is_shared =
            provider.is_some() || !issuers.is_empty() || tokens.iter().any(|token| !token.grant.covers_whole_fleet());
        Ok(Self {
            has_open_reads: settings.listen.ip().is_loopback() && !is_shared,
            is_encrypted: settings.tls.is_some() || settings.behind_tls_proxy,
            tokens,
            provider,
            issuers,
            grants: settings.grants.clone(),
        })
    }

    /// If the settings have no token, the token in the state folder is used, and generated if necessary.
    pub fn add_local_token(&mut self, folder: &StateFolder) -> Result<(), TokenError> {
        if self.tokens.is_empty() {
            self.tokens.push(ApiToken::read_or_generate(folder)?);
        }
        Ok(())
    }

    /// Whether the request may read everything with no credential. The Host must be local, or a web page could read the
    /// API through DNS rebinding.
    pub(super) fn is_open_read(&self, request: &HttpRequest) -> bool {
        let host = header_text(request, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        // HTTP/2 has no Host header, and carries the host in the URI.
        let host = host.or_else(|| request.uri().authority().cloned());
        self.has_open_reads && host.is_some_and(|host| is_loopback_host(host.host()))
    }

    pub fn check_transport(&self, request: &HttpRequest) -> Result<(), AuthError> {
        let is_from_loopback = request.peer_addr().is_some_and(|peer| peer.ip().to_canonical().is_loopback());
        if self.is_encrypted || is_from_loopback { Ok(()) } else { Err(AuthError::TokenOverPlainHttp) }
    }

    fn unknown_caller(&self) -> AuthError {
        if self.provider.is_some() { AuthError::NotSignedIn } else { AuthError::InvalidToken }
    }

    /// The caller that the Authorization header names, or else the cookie. `find_sign_in` reads the store.
    pub(super) async fn authenticate(
        &self,
        request: &HttpRequest,
        find_sign_in: impl AsyncFnOnce(&str) -> Result<Option<SignIn>, BackendError>,
    ) -> Result<Caller, AuthError> {
        let id = match header_text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some((scheme, secret)) if scheme.eq_ignore_ascii_case("bearer") => {
                self.check_transport(request)?;
                let secret = secret.trim();
                if let Some(token) = self.find_token(secret) {
                    return Ok(token.caller());
                }
                match id_of_secret(secret).filter(|_| self.provider.is_some()) {
                    Some(id) => id,
                    None => return self.machine(secret).await,
                }
            }
            // A proxy in front of the daemon may ask for a password of its own.
            Some(_) | None => self.cookie_id(request)?,
        };
        let sign_in = find_sign_in(&id).await?.ok_or(AuthError::SignInEnded)?;
        self.person(id, sign_in)
    }

    fn cookie_id(&self, request: &HttpRequest) -> Result<String, AuthError> {
        let provider = self.provider.as_ref().ok_or(AuthError::InvalidToken)?;
        let id = provider.cookie(CookieKind::SignIn, request).and_then(id_of_secret).ok_or(AuthError::NotSignedIn)?;
        self.check_transport(request)?;
        if request.method() != Method::GET && !provider.is_from_own_page(request) {
            return Err(AuthError::CrossSite);
        }
        Ok(id)
    }

    fn find_token(&self, secret: &str) -> Option<&ApiToken> {
        let digest = Sha256::digest(secret);
        // Every token is compared, so that the response time does not reveal which token matched.
        // The order is reversed so that the first of two equal tokens wins.
        let mut matched = None;
        for token in self.tokens.iter().rev() {
            if bool::from(token.digest.ct_eq(&digest[..])) {
                matched = Some(token);
            }
        }
        matched
    }

    async fn machine(&self, token: &str) -> Result<Caller, AuthError> {
        let claimed = claimed_issuer(token).ok_or_else(|| self.unknown_caller())?;
        let mut error = IssuerError::Invalid(one_line(&format!("the settings have no issuer {claimed:?}")));
        // Many clusters have the same issuer, and only their keys tell them apart.
        for (name, issuer) in self.issuers.iter().filter(|(_, issuer)| issuer.address.issuer == claimed) {
            let claims = match issuer.verify(token).await {
                Ok(claims) => claims,
                Err(cause) => {
                    error = cause;
                    continue;
                }
            };
            let seconds = claims.get("exp").and_then(|exp| exp.as_i64());
            let expires_at = seconds.and_then(|seconds| Timestamp::from_second(seconds).ok()).unwrap_or(Timestamp::MIN);
            let subject = one_line(&claims.get("sub").map(claim_texts).unwrap_or_default().concat());
            return self.caller(
                subject,
                CallerCredential::Machine { issuer: name.clone(), expires_at },
                Some(name),
                &claims,
            );
        }
        Err(error.into())
    }

    pub fn new_sign_in(&self, provider: &SignInProvider, claims: Claims) -> SignIn {
        provider.sign_in(claims, &self.grants, Timestamp::now())
    }

    /// The grants are matched for each request, so that a grant which leaves the settings ends at the restart.
    pub fn person(&self, id: String, sign_in: SignIn) -> Result<Caller, AuthError> {
        let issuer = self.provider.as_ref().map(|provider| format!("{} ", provider.setting.issuer));
        if !issuer.is_some_and(|issuer| sign_in.person.id.starts_with(&issuer)) {
            return Err(AuthError::SignInEnded);
        }
        let (name, claims) = (sign_in.name.clone(), sign_in.claims.clone());
        self.caller(name, CallerCredential::SignIn { id, sign_in: Box::new(sign_in) }, None, &claims)
    }

    fn caller(
        &self,
        name: String,
        credential: CallerCredential,
        issuer: Option<&String>,
        claims: &Claims,
    ) -> Result<Caller, AuthError> {
        let rules = || self.grants.iter().filter(|grant| grant.issuer.as_ref() == issuer);
        let grants: Arc<[Grant]> =
            rules().filter(|rule| rule.unmet_claim(claims).is_none()).map(GrantSetting::grant).collect();
        let caller = Caller { name, credential, grants };
        if !caller.grants.is_empty() {
            return Ok(caller);
        }
        // The message has the caller's own values, and none of the grants'.
        let unmet: BTreeSet<_> = rules().filter_map(|rule| rule.unmet_claim(claims)).collect();
        let describe = |name: &str| match claims.get(name) {
            Some(value) => format!("no grant matches the claim {name} ({})", short_list(claim_texts(value))),
            None => format!("the token lacks the claim {name}"),
        };
        let causes: Vec<_> = unmet.into_iter().map(describe).collect();
        let cause =
            if causes.is_empty() { "the settings have no grant for this issuer".into() } else { causes.join(", and ") };
        Err(AuthError::NoGrant { caller: caller.title(), cause: one_line(&cause) })
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;
    use crate::config::access::Role;

    async fn role_of(access: &AccessControl, request: &HttpRequest) -> Option<Role> {
        access.authenticate(request, async |_| Ok(None)).await.ok().map(|caller| caller.info().role)
    }

    #[tokio::test]
    async fn over_plain_http_a_token_is_accepted_only_from_loopback() {
        for (peer, is_encrypted, is_accepted) in [
            ("127.0.0.1:1", false, true),
            ("[::ffff:127.0.0.1]:1", false, true),
            ("192.0.2.1:1", false, false),
            ("192.0.2.1:1", true, true),
        ] {
            let tokens = vec![ApiToken::new("a", Grant::unscoped(Role::Operator), "steer")];
            let access = AccessControl { is_encrypted, tokens, ..AccessControl::default() };
            let request = TestRequest::default().peer_addr(peer.parse().unwrap());
            let request = request.insert_header(("authorization", "Bearer steer")).to_http_request();
            assert_eq!(role_of(&access, &request).await.is_some(), is_accepted, "{peer}");
        }
    }

    #[tokio::test]
    async fn only_reading_from_a_local_host_on_loopback_needs_no_token() {
        for (has_open_reads, host, authorization, expected) in [
            (true, "localhost:9480", "", (true, None)),
            (true, "[::1]:9480", "", (true, None)),
            (true, "localhost.example.com", "", (false, None)),
            (true, "", "", (false, None)),
            (false, "localhost", "", (false, None)),
            (false, "fleet.example.com", "Bearer look", (false, Some(Role::Viewer))),
            (false, "fleet.example.com", "Bearer steer", (false, Some(Role::Operator))),
            (false, "fleet.example.com", "Bearer wrong", (false, None)),
            (false, "fleet.example.com", "Basic steer", (false, None)),
        ] {
            let tokens = [(Role::Viewer, "look"), (Role::Operator, "steer")];
            let tokens = tokens.map(|(role, secret)| ApiToken::new("a", Grant::unscoped(role), secret)).into();
            let access = AccessControl { has_open_reads, is_encrypted: true, tokens, ..AccessControl::default() };
            let request = TestRequest::default()
                .insert_header(("host", host))
                .insert_header(("authorization", authorization))
                .to_http_request();
            let found = (access.is_open_read(&request), role_of(&access, &request).await);
            assert_eq!(found, expected, "{host} {authorization}");
        }
    }
}
