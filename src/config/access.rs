//! The settings that say who may use the API: the provider that people sign in with, the issuers of machines' tokens,
//! and the grants.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::Value;
use url::Url;

use crate::{
    domain::{
        steering::Verb,
        types::{names::is_loopback_host, selector::Selector},
    },
    schema::scalars::FromText,
};

/// Groups are as of the sign-in, so a sign-in must not last long.
const MAX_SIGN_IN_LIFETIME: Duration = Duration::from_hours(7 * 24);

/// What a caller may do: a viewer may read, and an operator may also steer.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, Deserialize, strum::Display, utoipa::ToSchema,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Viewer,
    Operator,
}

/// A role, and where it applies. `None` does not restrict.
#[derive(Clone, Debug)]
pub struct Grant {
    pub role: Role,
    pub rollouts: Option<Vec<glob::Pattern>>,
    pub clusters: Option<Selector>,
    pub verbs: Option<Vec<Verb>>,
}

/// The OpenID Connect provider that people sign in with.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OidcSetting {
    pub issuer: String,
    pub client_id: String,
    pub client_secret_file: Option<PathBuf>,
    pub client_secret_env: Option<String>,
    /// The same as the top-level `external_url`.
    pub external_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub scopes: Option<Vec<String>>,
    pub name_claim: Option<String>,
    #[serde(default = "default_groups_claim")]
    pub groups_claim: String,
    #[serde(default = "default_lifetime", deserialize_with = "deserialize_lifetime")]
    pub lifetime: Duration,
}

/// An issuer of the JWTs that machines send as bearer tokens.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerSetting {
    /// What grants and the history call the issuer. Many clusters have the same `issuer`.
    pub name: String,
    pub issuer: String,
    pub audience: String,
    /// Where the keys are. Default: where the issuer's discovery document says.
    pub keys_url: Option<String>,
    pub ca_file: Option<PathBuf>,
    /// A bearer token for reading the keys.
    pub token_file: Option<PathBuf>,
}

/// A grant to everyone whose token has all of some claims.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantSetting {
    /// The name of an entry of `issuers`. Default: the provider in `oidc`.
    pub issuer: Option<String>,
    /// For each claim, its value or a list of values of which it must have one.
    pub claims: BTreeMap<String, Value>,
    #[serde(deserialize_with = "deserialize_role")]
    pub role: Role,
    #[serde(default, deserialize_with = "deserialize_rollouts")]
    pub rollouts: Option<Vec<glob::Pattern>>,
    #[serde(default, deserialize_with = "deserialize_clusters")]
    pub clusters: Option<Selector>,
    #[serde(default, deserialize_with = "deserialize_verbs")]
    pub verbs: Option<Vec<Verb>>,
}

impl Grant {
    pub fn unscoped(role: Role) -> Self {
        Self { role, rollouts: None, clusters: None, verbs: None }
    }

    pub fn covers_whole_fleet(&self) -> bool {
        self.rollouts.is_none() && self.clusters.is_none()
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        if self.verbs.is_some() && self.role == Role::Viewer {
            return Err("`verbs` has an effect only with the role operator".to_owned());
        }
        Ok(())
    }
}

/// The texts in a claim, which may be one value or a list. Numbers and booleans count as they are written.
pub fn claim_texts(claim: &Value) -> Vec<String> {
    match claim {
        Value::String(text) => vec![text.clone()],
        Value::Array(items) => items.iter().flat_map(claim_texts).collect(),
        Value::Bool(_) | Value::Number(_) => vec![claim.to_string()],
        Value::Null | Value::Object(_) => Vec::new(),
    }
}

impl GrantSetting {
    pub fn grant(&self) -> Grant {
        Grant {
            role: self.role,
            rollouts: self.rollouts.clone(),
            clusters: self.clusters.clone(),
            verbs: self.verbs.clone(),
        }
    }

    /// The first of the grant's claims that the token lacks, or has with another value.
    pub fn unmet_claim(&self, claims: &BTreeMap<String, Value>) -> Option<&str> {
        let texts = |name: &str| claims.get(name).map(claim_texts).unwrap_or_default();
        for (name, wanted) in &self.claims {
            let own = texts(name);
            if !claim_texts(wanted).iter().any(|value| own.contains(value)) {
                return Some(name);
            }
            // Some providers let a person type any address.
            if name == "email" && texts("email_verified") != ["true"] {
                return Some("email_verified");
            }
        }
        None
    }

    pub(super) fn validate(&self, has_oidc: bool, issuers: &[IssuerSetting]) -> Result<(), String> {
        match &self.issuer {
            Some(name) if issuers.iter().all(|issuer| issuer.name != *name) => {
                return Err(format!("`issuers` has no entry named {name:?}"));
            }
            None if !has_oidc => return Err("set `oidc`, or name an entry of `issuers` in `issuer`".to_owned()),
            _ => {}
        }
        // Every token of the issuer has these, and anyone can get a token from GitHub or Google.
        if self.claims.keys().all(|name| ["iss", "aud", "azp", "email_verified"].contains(&name.as_str())) {
            return Err("`claims` needs a claim that tells callers apart, such as `groups` or `sub`".to_owned());
        }
        for (name, wanted) in &self.claims {
            let values = claim_texts(wanted);
            if values.is_empty() || values.iter().any(String::is_empty) {
                return Err(format!("the claim {name:?} needs a value or a list; put a name with a dot in quotes"));
            }
        }
        self.grant().validate()
    }
}

/// Refuses a URL over which a secret or a key would travel unencrypted.
pub fn check_secure_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| url.username().is_empty() && url.password().is_none());
    let is_secure =
        |url: &Url| url.scheme() == "https" || (url.scheme() == "http" && url.host_str().is_some_and(is_loopback_host));
    url.filter(is_secure).ok_or_else(|| "this must be an https:// URL with no user, or http:// on loopback".to_owned())
}

impl OidcSetting {
    pub(super) fn validate(&self, external_url: Option<&str>) -> Result<(), String> {
        check_secure_url(&self.issuer).map_err(|error| format!("issuer: {error}"))?;
        let external_url = external_url.ok_or("set `external_url` to the address at which people open the page")?;
        check_secure_url(external_url).map_err(|error| format!("external_url: {error}"))?;
        if self.client_secret_file.is_some() && self.client_secret_env.is_some() {
            return Err("give client_secret_file or client_secret_env, not both".to_owned());
        }
        if self.scopes.as_ref().is_some_and(|scopes| scopes.iter().all(|scope| scope != "openid")) {
            return Err("`scopes` must include openid".to_owned());
        }
        Ok(())
    }
}

impl IssuerSetting {
    pub(super) fn validate(&self, oidc: Option<&OidcSetting>) -> Result<(), String> {
        check_secure_url(self.keys_url.as_ref().unwrap_or(&self.issuer))?;
        if self.audience.is_empty()
            || oidc.is_some_and(|oidc| oidc.issuer == self.issuer && oidc.client_id == self.audience)
        {
            return Err(
                "give the API an `audience` of its own, or a person's ID token would pass as a machine's".to_owned()
            );
        }
        Ok(())
    }
}

fn default_groups_claim() -> String {
    "groups".to_owned()
}

fn default_lifetime() -> Duration {
    Duration::from_hours(8)
}

fn deserialize_lifetime<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let lifetime = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if lifetime.as_secs() == 0 || lifetime > MAX_SIGN_IN_LIFETIME {
        return Err(D::Error::custom("lifetime must be at least 1s, and at most 7d"));
    }
    Ok(lifetime)
}

/// The `config` crate's own message for an unknown variant names the Rust type, and not the valid values.
pub(super) fn deserialize_role<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Role, D::Error> {
    Role::deserialize(deserializer).map_err(|_| D::Error::custom("the role must be viewer or operator"))
}

pub(super) fn deserialize_rollouts<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Vec<glob::Pattern>>, D::Error> {
    let patterns = Vec::<String>::deserialize(deserializer)?;
    if patterns.is_empty() {
        return Err(D::Error::custom("`rollouts` is empty; name a rollout, or remove the key to cover all"));
    }
    patterns.iter().map(|pattern| pattern.parse().map_err(D::Error::custom)).collect::<Result<_, _>>().map(Some)
}

pub(super) fn deserialize_clusters<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Selector>, D::Error> {
    let text = String::deserialize(deserializer);
    let text =
        text.map_err(|_| D::Error::custom("`clusters` is a selector, such as \"env=dev\" or \"name in (a, b)\""))?;
    if text.trim().is_empty() {
        return Err(D::Error::custom("`clusters` is empty; write a selector, or remove the key to cover all"));
    }
    text.parse().map(Some).map_err(D::Error::custom)
}

pub(super) fn deserialize_verbs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<Verb>>, D::Error> {
    let verbs = Vec::<Verb>::deserialize(deserializer).ok().filter(|verbs| !verbs.is_empty());
    let message = "`verbs` must list some of pause, resume, approve, abort, retry, skip and rollback";
    verbs.map(Some).ok_or(D::Error::custom(message))
}
