//! Who may use the API.

use actix_web::{
    Error, HttpRequest, HttpResponse,
    error::InternalError,
    http::{StatusCode, header, uri::Authority},
};
use anyhow::Context;
use serde_json::json;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::problem;
use crate::{
    config::settings::{Role, Settings, TokenSetting},
    domain::types::names::is_loopback_host,
    schema::secret,
    store::folder::StateFolder,
};

/// Guesses are not throttled.
const MIN_TOKEN_LENGTH: usize = 16;

pub struct Token {
    name: String,
    role: Role,
    /// Digests have one length, so comparing them tells nothing about a token's.
    digest: [u8; 32],
}

#[derive(serde::Serialize, utoipa::ToSchema)]
pub struct Identity {
    name: String,
    role: Role,
}

pub struct Access {
    on_loopback: bool,
    /// The daemon has TLS, or a proxy in front of it has.
    is_encrypted: bool,
    tokens: Vec<Token>,
}

impl Token {
    fn new(name: &str, role: Role, secret: &str) -> Self {
        Self { name: name.to_owned(), role, digest: Sha256::digest(secret).into() }
    }

    /// With `is_demo`, which has only simulated clusters, the token `demo` is taken too.
    pub fn read_all(settings: &[TokenSetting], is_demo: bool) -> anyhow::Result<Vec<Self>> {
        let read = |setting: &TokenSetting| {
            let secret = setting.secret()?;
            if !(is_demo && secret == "demo") {
                check_length(&secret).with_context(|| format!("{} token {:?}", setting.role, setting.name))?;
            }
            Ok(Self::new(&setting.name, setting.role, &secret))
        };
        settings.iter().map(read).collect()
    }
}

fn check_length(secret: &str) -> anyhow::Result<()> {
    let fix = "make one with `openssl rand -hex 32`";
    anyhow::ensure!(secret.len() >= MIN_TOKEN_LENGTH, "it needs at least {MIN_TOKEN_LENGTH} characters; {fix}");
    Ok(())
}

fn text(request: &HttpRequest, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

impl Access {
    /// With no token set, one is made and kept in the state folder.
    pub fn new(settings: &Settings, mut tokens: Vec<Token>, folder: Option<&StateFolder>) -> anyhow::Result<Self> {
        if let Some(folder) = folder.filter(|_| tokens.is_empty()) {
            let file = folder.token_path();
            if !file.exists() {
                let token = [uuid::Uuid::new_v4(), uuid::Uuid::new_v4()].map(|half| half.simple().to_string()).concat();
                folder.write_private(&file, &token).with_context(|| format!("cannot write {}", file.display()))?;
            }
            let secret = secret::token_from_file(&file)?;
            check_length(&secret).with_context(|| format!("the token in {}", file.display()))?;
            tokens.push(Token::new("local", Role::Operator, &secret));
        }
        let is_encrypted = settings.tls.is_some() || settings.behind_tls_proxy;
        Ok(Self { on_loopback: settings.listen.ip().is_loopback(), is_encrypted, tokens })
    }

    fn bearer<'a>(&'a self, request: &HttpRequest) -> Result<&'a Token, Error> {
        let offered = text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let is_from_loopback = request.peer_addr().is_some_and(|peer| peer.ip().to_canonical().is_loopback());
        if offered.is_some() && !self.is_encrypted && !is_from_loopback {
            let message = "over plain HTTP, tokens are taken only from loopback; give the daemon `tls`, or set `behind_tls_proxy` if a proxy in front of it ends TLS";
            return Err(problem(StatusCode::FORBIDDEN, message));
        }
        let offered = offered
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map(|(_, it)| Sha256::digest(it.trim()));
        // All are compared, so that the time does not tell which one it was either.
        let pick = |found, token: &'a Token| match offered.is_some_and(|it| token.digest.ct_eq(&it[..]).into()) {
            true => Some(token),
            false => found,
        };
        let known = self.tokens.iter().rev().fold(None, pick);
        known.ok_or_else(|| {
            let message =
                "this needs a valid bearer token; give the CLI one with --token-file, or the daemon's --state";
            let refusal = HttpResponse::Unauthorized()
                .insert_header((header::WWW_AUTHENTICATE, "Bearer"))
                .json(json!({"error": message}));
            InternalError::from_response(message, refusal).into()
        })
    }

    /// The Host must be local too, or a web page could read the API by pointing its own name at 127.0.0.1.
    pub fn viewer(&self, request: &HttpRequest) -> Result<(), Error> {
        let host = text(request, header::HOST).and_then(|host| host.parse::<Authority>().ok());
        // HTTP/2 has no such header.
        let host = host.or_else(|| request.uri().authority().cloned());
        if self.on_loopback && host.is_some_and(|host| is_loopback_host(host.host())) {
            Ok(())
        } else {
            self.bearer(request).map(drop)
        }
    }

    pub fn identity(&self, request: &HttpRequest) -> Result<Identity, Error> {
        self.bearer(request).map(|token| Identity { name: token.name.clone(), role: token.role })
    }

    /// Returns the token's name.
    pub fn operator(&self, request: &HttpRequest) -> Result<&str, Error> {
        match self.bearer(request)? {
            Token { name, role: Role::Operator, .. } => Ok(name),
            Token { name, .. } => {
                Err(problem(StatusCode::FORBIDDEN, format!("token {name} is a viewer's; steering needs an operator's")))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    #[test]
    fn over_plain_http_a_token_is_taken_only_from_loopback() {
        for (peer, is_encrypted, is_taken) in [
            ("127.0.0.1:1", false, true),
            ("[::ffff:127.0.0.1]:1", false, true),
            ("192.0.2.1:1", false, false),
            ("192.0.2.1:1", true, true),
        ] {
            let access =
                Access { on_loopback: false, is_encrypted, tokens: vec![Token::new("a", Role::Operator, "steer")] };
            let request = TestRequest::default().peer_addr(peer.parse().unwrap());
            let request = request.insert_header(("authorization", "Bearer steer")).to_http_request();
            assert_eq!([access.viewer(&request).is_ok(), access.operator(&request).is_ok()], [is_taken; 2], "{peer}");
        }
    }

    #[test]
    fn only_reading_from_a_local_host_on_loopback_needs_no_token() {
        for (on_loopback, host, authorization, allowed) in [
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
            let tokens = vec![Token::new("a", Role::Viewer, "look"), Token::new("b", Role::Operator, "steer")];
            let access = Access { on_loopback, is_encrypted: true, tokens };
            let request = TestRequest::default()
                .insert_header(("host", host))
                .insert_header(("authorization", authorization))
                .to_http_request();
            assert_eq!(
                (access.viewer(&request).is_ok(), access.operator(&request).is_ok()),
                allowed,
                "{host} {authorization}"
            );
        }
    }
}
