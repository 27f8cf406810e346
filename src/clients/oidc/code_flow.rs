//! Signing a person in: the authorization code flow with PKCE.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use reqwest::{Method, RequestBuilder};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use url::Url;

use super::{Claims, IssuerError, TokenIssuer, secure_url};
use crate::domain::types::wait::one_line;

/// Of these, only those that the provider lists are asked for, because Google and Entra ID refuse `groups`.
const DEFAULT_SCOPES: [&str; 4] = ["openid", "profile", "email", "groups"];

/// fleetup as a client of a provider. The client's id is the issuer's audience.
pub struct CodeFlow {
    pub issuer: TokenIssuer,
    pub client_secret: Option<String>,
    pub redirect_uri: String,
    pub scopes: Option<Vec<String>>,
}

/// The random values that tie the provider's answer to the browser that asked.
#[derive(Serialize, Deserialize)]
pub struct CodeFlowSecrets {
    pub state: String,
    nonce: String,
    verifier: String,
}

/// 244 random bits from the operating system, in hex.
pub fn random_secret() -> String {
    format!("{}{}", uuid::Uuid::new_v4().simple(), uuid::Uuid::new_v4().simple())
}

/// The SHA-256 of a text, as PKCE writes it.
pub fn hash_base64(text: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha256::digest(text))
}

impl CodeFlow {
    /// The provider's page to send the browser to.
    pub async fn begin(&self) -> Result<(Url, CodeFlowSecrets), IssuerError> {
        let discovery = &self.issuer.facts(None).await?.discovery;
        let is_supported = |scope: &&str| {
            *scope == "openid"
                || discovery.scopes_supported.as_ref().is_none_or(|all| all.iter().any(|own| own == scope))
        };
        let scopes = match &self.scopes {
            Some(scopes) => scopes.join(" "),
            None => DEFAULT_SCOPES.into_iter().filter(is_supported).collect::<Vec<_>>().join(" "),
        };
        let secrets = CodeFlowSecrets { state: random_secret(), nonce: random_secret(), verifier: random_secret() };
        let mut url = secure_url(&discovery.authorization_endpoint, "authorization_endpoint")?;
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.issuer.address.audience),
            ("redirect_uri", &self.redirect_uri),
            ("scope", &scopes),
            ("state", &secrets.state),
            ("nonce", &secrets.nonce),
            ("code_challenge", &hash_base64(&secrets.verifier)),
            ("code_challenge_method", "S256"),
        ]);
        Ok((url, secrets))
    }

    /// Trades the code for an ID token, and returns that token's claims. No token is kept.
    pub async fn finish(&self, code: &str, secrets: &CodeFlowSecrets) -> Result<Claims, IssuerError> {
        let discovery = &self.issuer.facts(None).await?.discovery;
        let client_id = self.issuer.address.audience.as_str();
        let mut form = vec![
            ("grant_type", "authorization_code"),
            ("code", code),
            ("redirect_uri", &self.redirect_uri),
            ("code_verifier", &secrets.verifier),
        ];
        let methods = discovery.token_endpoint_auth_methods_supported.as_ref();
        let takes_header = methods.is_none_or(|methods| methods.iter().any(|method| method == "client_secret_basic"));
        let header_secret = self.client_secret.as_deref().filter(|_| takes_header);
        if header_secret.is_none() {
            form.push(("client_id", client_id));
            form.extend(self.client_secret.as_deref().map(|secret| ("client_secret", secret)));
        }
        let encode = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let finish = |request: RequestBuilder| match header_secret {
            Some(secret) => request.basic_auth(encode(client_id), Some(encode(secret))).form(&form),
            None => request.form(&form),
        };
        let url = secure_url(&discovery.token_endpoint, "token_endpoint")?;
        let response = self.issuer.endpoint(url.as_str()).send(Method::POST, &[], finish).await?;
        let answer: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let Some(id_token) = answer["id_token"].as_str().filter(|_| response.status.is_success()) else {
            let [error, detail] = ["error", "error_description"].map(|key| answer[key].as_str().unwrap_or_default());
            let message = format!("the provider has given no ID token ({}): {error} {detail}", response.status);
            return Err(IssuerError::Invalid(one_line(&message)));
        };
        let claims = self.issuer.verify(id_token).await?;
        let is_for_this_client = claims.get("azp").is_none_or(|party| party == client_id);
        if !is_for_this_client || claims.get("nonce").and_then(Value::as_str) != Some(&secrets.nonce) {
            return Err(IssuerError::Invalid("the ID token belongs to another sign-in".into()));
        }
        Ok(claims)
    }
}
