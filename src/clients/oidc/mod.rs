//! A client for an issuer of JWTs: its discovery document, its keys, and the verification of its tokens.

mod code_flow;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jsonwebtoken::{AlgorithmFamily, DecodingKey, Validation, errors::ErrorKind, jwk::Jwk};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::sync::Mutex;
use url::Url;

pub use self::code_flow::{CodeFlow, CodeFlowSecrets, hash_base64, random_secret};
use super::{HttpEndpoint, HttpError, HttpResponse};
use crate::domain::types::{names::is_loopback_host, wait::one_line};

/// The keys are read again after this time, so that a withdrawn key goes.
const MAX_KEY_AGE: Duration = Duration::from_hours(1);
/// Anyone can send a token with an unknown key, and must not cause a request with each.
const MIN_READ_INTERVAL: Duration = Duration::from_mins(1);
/// Until the first read has succeeded, nobody can sign in.
const MIN_FIRST_READ_INTERVAL: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(5);

/// The claims of a verified token.
pub type Claims = BTreeMap<String, Value>;

/// Where an issuer is, and whom its tokens must be for.
#[derive(Clone, Debug)]
pub struct IssuerAddress {
    pub issuer: String,
    pub audience: String,
    /// With this, the discovery document is not read.
    pub keys_url: Option<String>,
    pub ca_file: Option<String>,
    pub token_file: Option<String>,
}

/// An issuer, with what was last read from it. That stays in use while the issuer is down.
pub struct TokenIssuer {
    pub address: IssuerAddress,
    cache: Mutex<IssuerCache>,
}

#[derive(Default)]
struct IssuerCache {
    known: Option<(Arc<IssuerFacts>, Instant)>,
    tried_at: Option<Instant>,
    error: String,
}

struct IssuerFacts {
    discovery: DiscoveryDocument,
    keys: Vec<(Option<String>, DecodingKey)>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct DiscoveryDocument {
    issuer: String,
    jwks_uri: String,
    authorization_endpoint: String,
    token_endpoint: String,
    scopes_supported: Option<Vec<String>>,
    token_endpoint_auth_methods_supported: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct KeySet {
    /// Parsed one by one, so that a key of an unknown type does not spoil the others.
    keys: Vec<Value>,
}

/// Why a token or a sign-in is not accepted.
#[derive(Debug, thiserror::Error)]
pub enum IssuerError {
    /// The issuer cannot be read, so nothing is known about the token.
    #[error("the issuer cannot be used: {0}")]
    Unavailable(String),
    #[error("{0}")]
    Invalid(String),
}

impl From<HttpError> for IssuerError {
    fn from(error: HttpError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// The issuer that a token claims to be from. It is not verified, and only selects among the configured issuers.
pub fn claimed_issuer(token: &str) -> Option<String> {
    let claims: Claims = jsonwebtoken::dangerous::insecure_decode_claims(token).ok()?;
    claims.get("iss")?.as_str().map(String::from)
}

/// A URL from a discovery document.
fn secure_url(text: &str, key: &str) -> Result<Url, IssuerError> {
    let is_secure = |url: &Url| url.scheme() == "https" || url.host_str().is_some_and(is_loopback_host);
    let url = Url::parse(text).ok().filter(is_secure);
    url.ok_or_else(|| IssuerError::Unavailable(format!("its discovery document has no https:// URL in `{key}`")))
}

fn describe(error: &jsonwebtoken::errors::Error, address: &IssuerAddress) -> String {
    match error.kind() {
        ErrorKind::ExpiredSignature => "the token has expired".to_owned(),
        ErrorKind::ImmatureSignature => "the token is not valid yet".to_owned(),
        ErrorKind::InvalidAudience => format!("the token is not for the audience {}", address.audience),
        ErrorKind::InvalidIssuer => format!("the token is not from the issuer {}", address.issuer),
        ErrorKind::MissingRequiredClaim(claim) => format!("the token lacks the claim {claim}"),
        ErrorKind::InvalidClaimFormat(claim) => format!("the token's claim {claim} is malformed"),
        _ => "the token is not signed by a key of its issuer".to_owned(),
    }
}

impl TokenIssuer {
    pub fn new(address: IssuerAddress) -> Self {
        Self { address, cache: Mutex::default() }
    }

    fn endpoint(&self, url: &str) -> HttpEndpoint<'_> {
        HttpEndpoint { tls: [None, None, self.address.ca_file.as_deref()], timeout: TIMEOUT, ..HttpEndpoint::new(url) }
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, IssuerError> {
        let endpoint = HttpEndpoint { token: [self.address.token_file.as_deref(), None], ..self.endpoint(url) };
        let HttpResponse { status, body, .. } = endpoint.get(&[], &[]).await?;
        if !status.is_success() {
            return Err(IssuerError::Unavailable(format!("{} answers {status}", endpoint.display_name())));
        }
        let unexpected =
            |_| IssuerError::Unavailable(format!("{} has not sent the expected JSON", endpoint.display_name()));
        serde_json::from_slice(&body).map_err(unexpected)
    }

    async fn read(&self) -> Result<IssuerFacts, IssuerError> {
        let IssuerAddress { issuer, keys_url, .. } = &self.address;
        let mut discovery = DiscoveryDocument::default();
        if keys_url.is_none() {
            discovery = self.get(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))).await?;
            if discovery.issuer != *issuer {
                let message = format!("it calls itself {:?}, and the setting has to be exactly that", discovery.issuer);
                return Err(IssuerError::Unavailable(one_line(&message)));
            }
            secure_url(&discovery.jwks_uri, "jwks_uri")?;
        }
        let KeySet { keys } = self.get(keys_url.as_ref().unwrap_or(&discovery.jwks_uri)).await?;
        let parse = |key: &Value| {
            let jwk = Jwk::deserialize(key).ok().filter(|_| key["use"] != "enc")?;
            let key = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
            Some((jwk.common.key_id, key))
        };
        Ok(IssuerFacts { discovery, keys: keys.iter().filter_map(parse).collect() })
    }

    /// Reads the issuer again if what is known is old, or lacks the key. All who wait share that read.
    async fn facts(&self, key_id: Option<&str>) -> Result<Arc<IssuerFacts>, IssuerError> {
        let mut cache = self.cache.lock().await;
        let has_key =
            |facts: &IssuerFacts| key_id.is_none() || facts.keys.iter().any(|(id, _)| id.as_deref() == key_id);
        let is_current = cache.known.as_ref().is_some_and(|(facts, at)| at.elapsed() < MAX_KEY_AGE && has_key(facts));
        let interval = if cache.known.is_some() { MIN_READ_INTERVAL } else { MIN_FIRST_READ_INTERVAL };
        if !is_current && cache.tried_at.is_none_or(|at| at.elapsed() >= interval) {
            // Set twice, because the caller may hang up during the read.
            cache.tried_at = Some(Instant::now());
            match self.read().await {
                Ok(facts) => cache.known = Some((Arc::new(facts), Instant::now())),
                Err(IssuerError::Unavailable(cause) | IssuerError::Invalid(cause)) => {
                    tracing::warn!(issuer = self.address.issuer, "cannot read the issuer's keys: {cause}");
                    cache.error = cause;
                }
            }
            cache.tried_at = Some(Instant::now());
        }
        cache
            .known
            .as_ref()
            .map(|(facts, _)| facts.clone())
            .ok_or_else(|| IssuerError::Unavailable(cache.error.clone()))
    }

    /// Checks the signature, the issuer, the audience and the times. Only the issuer's own keys count, and the header
    /// only chooses among them.
    pub async fn verify(&self, token: &str) -> Result<Claims, IssuerError> {
        let header =
            jsonwebtoken::decode_header(token).ok().filter(|header| header.alg.family() != AlgorithmFamily::Hmac);
        let header =
            header.ok_or(IssuerError::Invalid("the token is not signed with a public-key algorithm".into()))?;
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        validation.set_issuer(&[&self.address.issuer]);
        validation.set_audience(&[&self.address.audience]);
        validation.validate_nbf = true;

        let facts = self.facts(header.kid.as_deref()).await?;
        let mut problem = "the token is not signed by a key of its issuer".to_owned();
        for (id, key) in facts.keys.iter().filter(|(_, key)| key.family() == header.alg.family()) {
            if header.kid.is_some() && *id != header.kid {
                continue;
            }
            match jsonwebtoken::decode::<Claims>(token, key, &validation) {
                Ok(token) => return Ok(token.claims),
                Err(error) if matches!(error.kind(), ErrorKind::InvalidSignature) => {}
                Err(error) => problem = describe(&error, &self.address),
            }
        }
        Err(IssuerError::Invalid(problem))
    }
}
