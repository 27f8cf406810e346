//! The auth-provider `oidc`: an ID token, and a refresh token for the next one. The kubeconfig is never written.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde_json::Value;

use super::{blocking, entries::data_or_file};
use crate::clients::Web;

/// As in kubectl, a token with less time left counts as expired.
const LEAST_LIFE: SignedDuration = SignedDuration::from_secs(10);

type Config = BTreeMap<String, String>;
/// The issuer, the client and the refresh token, as in the kubeconfig.
type SignIn = [String; 3];

/// A refresh token may be good for one use, so all clusters with the same sign-in share what the issuer last gave.
static ISSUED: LazyLock<Mutex<HashMap<SignIn, Arc<tokio::sync::Mutex<Tokens>>>>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Tokens {
    id: String,
    refresh: String,
}

fn setting<'a>(config: &'a Config, key: &str) -> &'a str {
    config.get(key).map_or("", String::as_str)
}

fn expiry(token: &str) -> Option<Timestamp> {
    let claims = URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?.trim_end_matches('=')).ok()?;
    let seconds = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_f64()?;
    Timestamp::from_second(seconds as i64).ok()
}

fn if_current(token: &str) -> Option<(String, Timestamp)> {
    let expiry = expiry(token).filter(|at| at.duration_since(Timestamp::now()) > LEAST_LIFE)?;
    Some((token.to_owned(), expiry))
}

/// With its expiry.
pub async fn id_token(config: &Config) -> Result<(String, Timestamp), String> {
    if let Some(current) = if_current(setting(config, "id-token")) {
        return Ok(current);
    }
    let sign_in = ["idp-issuer-url", "client-id", "refresh-token"].map(|key| setting(config, key).to_owned());
    if sign_in.iter().any(String::is_empty) {
        return Err("the id-token has expired; a new one needs idp-issuer-url, client-id and refresh-token".into());
    }
    let shared = ISSUED.lock().unwrap_or_else(PoisonError::into_inner).entry(sign_in).or_default().clone();
    let config = config.clone();
    // In a task of its own, so that a probe which is cancelled does not lose the next refresh token.
    let refreshed = tokio::spawn(async move {
        let mut tokens = shared.lock().await;
        if if_current(&tokens.id).is_none() {
            refresh(config, &mut tokens).await?;
        }
        Ok((tokens.id.clone(), expiry(&tokens.id).ok_or("the OIDC issuer gave no id_token with an expiry")?))
    });
    refreshed.await.map_err(|error| error.to_string())?
}

async fn refresh(config: Config, tokens: &mut Tokens) -> Result<(), String> {
    const AUTHORITY: &str = "idp-certificate-authority";
    let [data, file] = [&format!("{AUTHORITY}-data"), AUTHORITY].map(|key| setting(&config, key).to_owned());
    let authority = blocking(move || data_or_file(AUTHORITY, &data, if data.is_empty() { &file } else { "" })).await?;
    let authority = authority.map(|pem| String::from_utf8_lossy(&pem).into_owned());
    let at = |url: &str| Web { cluster_authority: authority.clone(), ..Web::to(url) };

    let issuer = at(setting(&config, "idp-issuer-url"));
    let discovery = issuer.get(&[".well-known", "openid-configuration"], &[]).await?;
    let metadata: Value = serde_json::from_slice(&discovery.body).unwrap_or_default();
    let Some(endpoint) = metadata["token_endpoint"].as_str().map(at) else {
        return Err(format!("the OIDC issuer {} answers {}, with no token_endpoint", issuer.shown(), discovery.status));
    };
    if tokens.refresh.is_empty() {
        setting(&config, "refresh-token").clone_into(&mut tokens.refresh);
    }
    let (client, secret) = (setting(&config, "client-id"), setting(&config, "client-secret"));
    let mut form = vec![("grant_type", "refresh_token"), ("refresh_token", &tokens.refresh)];
    let [user, password] =
        [client, secret].map(|it| form_urlencoded::byte_serialize(it.as_bytes()).collect::<String>());
    let mut answer = endpoint.send(Method::POST, &[], |it| it.basic_auth(user, Some(password)).form(&form)).await?;
    // Issuers take the client's name in the header or in the form, and kubectl tries both too.
    if !answer.status.is_success() {
        form.push(("client_id", client));
        if !secret.is_empty() {
            form.push(("client_secret", secret));
        }
        answer = endpoint.send(Method::POST, &[], |request| request.form(&form)).await?;
    }
    let issued: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    if !answer.status.is_success() {
        let code = issued["error"].as_str().unwrap_or("no reason");
        return Err(format!("the OIDC issuer refuses the refresh-token ({}: {code}); sign in again", answer.status));
    }
    issued["id_token"].as_str().unwrap_or_default().clone_into(&mut tokens.id);
    if let Some(next) = issued["refresh_token"].as_str() {
        next.clone_into(&mut tokens.refresh);
    }
    Ok(())
}
