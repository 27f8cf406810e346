//! Who may use the API.

use std::net::SocketAddr;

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
    config::{
        secret,
        settings::{Role, TokenSetting},
    },
    domain::names::is_local,
    store::folder::StateFolder,
};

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
    tokens: Vec<Token>,
}

impl Token {
    fn new(name: &str, role: Role, secret: &str) -> Self {
        Self { name: name.to_owned(), role, digest: Sha256::digest(secret).into() }
    }

    pub fn read_all(settings: &[TokenSetting]) -> anyhow::Result<Vec<Self>> {
        settings.iter().map(|setting| Ok(Self::new(&setting.name, setting.role, &setting.secret()?))).collect()
    }
}

fn text(request: &HttpRequest, name: header::HeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}

impl Access {
    /// With no token set, one is made and kept in the state folder.
    pub fn new(listen: SocketAddr, mut tokens: Vec<Token>, folder: Option<&StateFolder>) -> anyhow::Result<Self> {
        if let Some(folder) = folder.filter(|_| tokens.is_empty()) {
            let file = folder.token();
            if !file.exists() {
                let token = [uuid::Uuid::new_v4(), uuid::Uuid::new_v4()].map(|half| half.simple().to_string()).concat();
                folder.write_private(&file, &token).with_context(|| format!("cannot write {}", file.display()))?;
            }
            tokens.push(Token::new("local", Role::Operator, &secret::from_file(&file)?));
        }
        Ok(Self { on_loopback: listen.ip().is_loopback(), tokens })
    }

    fn bearer<'a>(&'a self, request: &HttpRequest) -> Result<&'a Token, Error> {
        let offered = text(request, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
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
        if self.on_loopback && host.is_some_and(|host| is_local(host.host())) {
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
            let access = Access { on_loopback, tokens };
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
