//! People's sign-ins: their cookies, their secrets, and the person that a provider's claims describe.

use std::{collections::BTreeSet, path::PathBuf};

use actix_web::{HttpRequest, http::header};
use jiff::Timestamp;
use url::Url;

use super::TokenError;
use crate::{
    clients::oidc::{Claims, CodeFlow, IssuerAddress, TokenIssuer, hash_base64},
    config::access::{GrantSetting, OidcSetting, claim_texts},
    domain::{run::Person, schedule::time_after, types::wait::one_line},
    schema::secret,
    store::sign_ins::SignIn,
};

/// Tells the secret of a sign-in from other bearer tokens.
const SECRET_PREFIX: &str = "fleetup-sign-in.";
const NAME_CLAIMS: [&str; 3] = ["preferred_username", "email", "name"];

/// The provider that people sign in with.
pub struct SignInProvider {
    pub flow: CodeFlow,
    /// Ends in a slash.
    pub external_url: Url,
    pub setting: OidcSetting,
}

/// The two cookies that the daemon sets.
#[derive(Clone, Copy)]
pub enum CookieKind {
    /// Holds the secret of a sign-in.
    SignIn,
    /// Holds a sign-in's random values while the browser is at the provider.
    Pending,
}

/// The secret that a browser or the CLI holds. `code` may pass through a URL, because it is useless without `verifier`.
pub fn sign_in_secret(code: &str, verifier: &str) -> String {
    format!("{SECRET_PREFIX}{code}.{verifier}")
}

/// A sign-in's id in the store. `challenge` is the hash of the secret's verifier.
pub fn sign_in_id(code: &str, challenge: &str) -> String {
    hash_base64(&format!("{code}.{challenge}"))
}

/// `None` if the text is no secret of a sign-in.
pub(super) fn id_of_secret(secret: &str) -> Option<String> {
    let (code, verifier) = secret.strip_prefix(SECRET_PREFIX)?.split_once('.')?;
    Some(sign_in_id(code, &hash_base64(verifier)))
}

pub(super) fn path_text(path: Option<&PathBuf>) -> Option<String> {
    path.map(|path| path.to_string_lossy().into_owned())
}

impl SignInProvider {
    /// Reads the client's secret, and does not contact the provider. Blocks.
    pub fn new(setting: &OidcSetting, external_url: Url) -> Result<Self, TokenError> {
        let secret_file = path_text(setting.client_secret_file.as_ref());
        let client_secret = secret::line_from_file_or_env(secret_file.as_deref(), setting.client_secret_env.as_deref());
        let issuer = TokenIssuer::new(IssuerAddress {
            issuer: setting.issuer.clone(),
            audience: setting.client_id.clone(),
            keys_url: None,
            ca_file: path_text(setting.ca_file.as_ref()),
            token_file: None,
        });
        let flow = CodeFlow {
            issuer,
            client_secret: client_secret.map_err(|error| TokenError::Read(error.into()))?,
            redirect_uri: format!("{external_url}auth/callback"),
            scopes: setting.scopes.clone(),
        };
        Ok(Self { flow, external_url, setting: setting.clone() })
    }

    /// Keeps only the claims that `grants` ask for.
    pub fn sign_in(&self, mut claims: Claims, grants: &[GrantSetting], now: Timestamp) -> SignIn {
        let OidcSetting { issuer, name_claim, groups_claim, lifetime, .. } = &self.setting;
        let texts = |name: &str| claims.get(name).map(claim_texts).unwrap_or_default();
        let subject = texts("sub").concat();
        let mut names = name_claim.as_deref().into_iter().chain(NAME_CLAIMS).flat_map(texts);
        let name = one_line(&names.find(|name| !name.is_empty()).unwrap_or(subject.clone()));
        let person = Person { id: format!("{issuer} {subject}"), groups: texts(groups_claim) };
        let needed: BTreeSet<_> = grants.iter().flat_map(|grant| grant.claims.keys()).collect();
        claims.retain(|name, _| needed.contains(name) || name == "email_verified");
        SignIn { name, subject, person, claims, expires_at: time_after(now, *lifetime) }
    }

    /// With `__Host-`, no other host of the domain can set the cookie. Browsers allow that prefix only with HTTPS.
    fn cookie_name(&self, kind: CookieKind) -> String {
        let prefix = if self.external_url.scheme() == "https" { "__Host-" } else { "" };
        let name = match kind {
            CookieKind::SignIn => "sign-in",
            CookieKind::Pending => "pending",
        };
        // Cookies ignore ports and are set for every path, so two daemons on one host need two names.
        format!("{prefix}fleetup-{name}-{:.8}", hash_base64(self.external_url.as_str()))
    }

    /// The header that sets a cookie. With 0 seconds, it deletes the cookie.
    pub fn set_cookie(&self, kind: CookieKind, value: &str, seconds: u64) -> (header::HeaderName, String) {
        let secure = if self.external_url.scheme() == "https" { "; Secure" } else { "" };
        // With `Strict`, the browser would not send the cookie when the provider redirects back.
        let attributes = format!("Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax{secure}");
        (header::SET_COOKIE, format!("{}={value}; {attributes}", self.cookie_name(kind)))
    }

    pub fn cookie<'a>(&self, kind: CookieKind, request: &'a HttpRequest) -> Option<&'a str> {
        let name = self.cookie_name(kind);
        let headers =
            request.headers().get_all(header::COOKIE).filter_map(|value| std::str::from_utf8(value.as_bytes()).ok());
        let mut pairs = headers.flat_map(|text| text.split(';')).filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Whether the daemon's own page has made the request. A sibling domain counts as the same site, and sends cookies.
    pub(super) fn is_from_own_page(&self, request: &HttpRequest) -> bool {
        let header = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let is_same_origin = match header("sec-fetch-site") {
            Some(site) => site == "same-origin",
            None => header("origin") == Some(&self.external_url.origin().ascii_serialization()),
        };
        is_same_origin && header("x-fleetup-page").is_some()
    }
}
