//! Who may use the API.

use std::{fs, net::SocketAddr, path::Path};

use actix_web::{
    Error, HttpResponse,
    body::{BoxBody, MessageBody},
    dev::{ServiceRequest, ServiceResponse},
    http::{header, uri::Authority},
    middleware::Next,
    web::Data,
};
use anyhow::{Context, bail, ensure};
use serde_json::json;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::Backend;
use crate::{config::settings::TokenSetting, domain::names::is_local, store::folder::StateFolder};

pub struct Access {
    on_loopback: bool,
    /// Digests have one length, so comparing them tells nothing about a token's.
    digests: Vec<[u8; 32]>,
}

fn digest(token: &str) -> [u8; 32] {
    Sha256::digest(token).into()
}

fn checked(token: &str) -> anyhow::Result<String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    ensure!(!token.is_empty(), "it is empty");
    ensure!(token.chars().all(|c| c.is_ascii_graphic()), "it must be one word of printable ASCII");
    Ok(token.to_owned())
}

pub fn read_token(file: &Path) -> anyhow::Result<String> {
    let token = fs::read_to_string(file).map_err(Into::into).and_then(|text| checked(&text));
    token.with_context(|| format!("cannot use the token in {}", file.display()))
}

pub fn secret(setting: &TokenSetting) -> anyhow::Result<String> {
    let secret = match (&setting.file, &setting.env) {
        (Some(file), None) => read_token(file),
        (None, Some(name)) => {
            checked(&std::env::var(name).unwrap_or_default()).with_context(|| format!("cannot use the variable {name}"))
        }
        _ => bail!("token {:?} needs either `file` or `env`", setting.name),
    };
    secret.with_context(|| format!("{} token {:?}", setting.role, setting.name))
}

impl Access {
    /// With no token set, one is made and kept in the state folder.
    pub fn new(listen: SocketAddr, mut tokens: Vec<String>, folder: &StateFolder) -> anyhow::Result<Self> {
        if tokens.is_empty() {
            let file = folder.token();
            if !file.exists() {
                let token = [uuid::Uuid::new_v4(), uuid::Uuid::new_v4()].map(|half| half.simple().to_string()).concat();
                folder.write_private(&file, &token).with_context(|| format!("cannot write {}", file.display()))?;
            }
            tokens.push(read_token(&file)?);
        }
        Ok(Self { on_loopback: listen.ip().is_loopback(), digests: tokens.iter().map(|token| digest(token)).collect() })
    }

    /// The Host must be local too, or a web page could read the API by pointing its own name at 127.0.0.1.
    fn may_read(&self, host: Option<&str>, authorization: Option<&str>) -> bool {
        let bearer = authorization.and_then(|value| value.split_once(' '));
        let offered =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, it)| digest(it.trim()));
        let host = host.and_then(|host| host.parse::<Authority>().ok());
        (self.on_loopback && host.is_some_and(|host| is_local(host.host())))
            || offered.is_some_and(|offered| self.digests.iter().any(|known| known.ct_eq(&offered).into()))
    }
}

pub(super) async fn guard(
    backend: Data<Backend>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> Result<ServiceResponse<BoxBody>, Error> {
    let text = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
    if backend.access.may_read(text(header::HOST), text(header::AUTHORIZATION)) {
        return Ok(next.call(request).await?.map_into_boxed_body());
    }
    let refusal = HttpResponse::Unauthorized()
        .insert_header((header::WWW_AUTHENTICATE, "Bearer"))
        .json(json!({"error": "this needs a valid bearer token; give the CLI one with --token-file"}));
    Ok(request.into_response(refusal))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_local_host_on_loopback_needs_no_token() {
        let access = |on_loopback| Access { on_loopback, digests: vec![digest("right")] };
        for (on_loopback, host, authorization, allowed) in [
            (true, Some("localhost:9480"), None, true),
            (true, Some("[::1]:9480"), None, true),
            (true, Some("localhost.example.com"), None, false),
            (true, None, None, false),
            (false, Some("localhost"), None, false),
            (false, Some("fleet.example.com"), Some("Bearer right"), true),
            (false, Some("fleet.example.com"), Some("Bearer wrong"), false),
            (false, Some("fleet.example.com"), Some("Basic right"), false),
        ] {
            assert_eq!(access(on_loopback).may_read(host, authorization), allowed, "{host:?} {authorization:?}");
        }
    }
}
