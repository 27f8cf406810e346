//! Finds a registry's credentials in Docker's `config.json`. The file is read anew each time, so it may be rotated.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use secrecy::SecretString;
use serde::Deserialize;

use super::credential_helper::{self, CredentialHelperError};
use crate::domain::types::image_digests::DOCKER_HUB;

/// The name under which `docker login` files Docker Hub's credentials.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";

/// The credentials for one registry.
pub struct RegistryLogin {
    pub secret: LoginSecret,
    /// The file or the helper that they came from, for messages.
    pub source: String,
}

/// What proves an identity to a registry or to its token service.
pub enum LoginSecret {
    Password {
        username: String,
        password: SecretString,
    },
    /// An OAuth refresh token.
    IdentityToken(SecretString),
}

/// Why a registry's credentials cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum RegistryCredentialError {
    #[error("cannot read {}: {source}", file.display())]
    Read { file: PathBuf, source: io::Error },
    /// serde's own message is left out, because it may quote a secret.
    #[error("{} is not a valid Docker configuration, at line {line}", file.display())]
    Syntax { file: PathBuf, line: usize },
    #[error("{}: `auth` of {key} is not the base64 of USER:PASSWORD", file.display())]
    Auth { file: PathBuf, key: String },
    #[error(transparent)]
    Helper(#[from] CredentialHelperError),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, DockerAuthEntry>>,
    cred_helpers: Option<BTreeMap<String, String>>,
    creds_store: Option<String>,
}

/// Docker writes an empty text for a key that does not apply.
#[derive(Default, Deserialize)]
#[serde(default)]
struct DockerAuthEntry {
    auth: String,
    username: String,
    password: String,
    identitytoken: String,
}

/// The credentials that Docker would use for the registry. `None` if there are none.
pub async fn find(registry: &str) -> Result<Option<RegistryLogin>, RegistryCredentialError> {
    let Some(file) = config_file() else { return Ok(None) };
    let config = match tokio::fs::read(&file).await {
        Ok(bytes) if bytes.trim_ascii().is_empty() => return Ok(None),
        Ok(bytes) => DockerConfig::parse(&bytes, &file)?,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(source) => return Err(RegistryCredentialError::Read { file, source }),
    };
    if let Some(helper) = config.helper_for(registry) {
        let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
        if let Some(login) = credential_helper::get(helper, server).await? {
            return Ok(Some(login));
        }
    }
    let secret = config.secret_for(registry, &file)?;
    Ok(secret.map(|secret| RegistryLogin { secret, source: file.display().to_string() }))
}

fn config_file() -> Option<PathBuf> {
    let folder = match std::env::var_os("DOCKER_CONFIG") {
        Some(folder) if !folder.is_empty() => PathBuf::from(folder),
        Some(_) | None => std::env::home_dir()?.join(".docker"),
    };
    Some(folder.join("config.json"))
}

impl DockerConfig {
    fn parse(bytes: &[u8], file: &Path) -> Result<Self, RegistryCredentialError> {
        serde_json::from_slice(bytes)
            .map_err(|error| RegistryCredentialError::Syntax { file: file.into(), line: error.line() })
    }

    /// An empty name in `credHelpers` turns `credsStore` off for that registry.
    fn helper_for(&self, registry: &str) -> Option<&str> {
        let own = entry_for(self.cred_helpers.as_ref(), registry).map(|(_, helper)| helper);
        own.or(self.creds_store.as_ref()).map(String::as_str).filter(|helper| !helper.is_empty())
    }

    fn secret_for(&self, registry: &str, file: &Path) -> Result<Option<LoginSecret>, RegistryCredentialError> {
        let Some((key, entry)) = entry_for(self.auths.as_ref(), registry) else { return Ok(None) };
        let password = |username: &str, password: &str| LoginSecret::Password {
            username: username.to_owned(),
            password: password.into(),
        };
        if !entry.identitytoken.is_empty() {
            return Ok(Some(LoginSecret::IdentityToken(entry.identitytoken.as_str().into())));
        }
        if entry.auth.is_empty() {
            return Ok((!entry.username.is_empty()).then(|| password(&entry.username, &entry.password)));
        }
        let decoded = STANDARD.decode(entry.auth.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        match decoded.as_deref().and_then(|pair| pair.split_once(':')) {
            Some((username, secret)) => Ok(Some(password(username, secret))),
            None => Err(RegistryCredentialError::Auth { file: file.into(), key: key.clone() }),
        }
    }
}

/// The entry whose key is the registry, or else the first whose key is a URL of the registry.
fn entry_for<'a, T>(entries: Option<&'a BTreeMap<String, T>>, registry: &str) -> Option<(&'a String, &'a T)> {
    let names_registry = |key: &str| {
        let address = key.split_once("://").map_or(key, |(_, address)| address);
        let host = address.split('/').next().unwrap_or_default();
        host.eq_ignore_ascii_case(registry) || (registry == DOCKER_HUB && host == "index.docker.io")
    };
    let entries = entries?;
    entries.get_key_value(registry).or_else(|| entries.iter().find(|(key, _)| names_registry(key)))
}

#[cfg(test)]
mod tests {
    use secrecy::ExposeSecret;
    use serde_json::{Value, json};

    use super::*;

    fn config(value: Value) -> Result<DockerConfig, RegistryCredentialError> {
        DockerConfig::parse(value.to_string().as_bytes(), Path::new("config.json"))
    }

    #[test]
    fn each_registry_gets_only_its_own_entry() {
        let auths = json!({
            DOCKER_HUB_KEY: {"auth": STANDARD.encode("hub:with:colons")},
            "http://mirror.test:5000/v2/": {"username": "mirror", "password": "b"},
            "cloud.test": {"auth": STANDARD.encode("unused:"), "identitytoken": "c"},
            "empty.test": {},
        });
        let config = config(json!({"auths": auths, "credHelpers": null})).unwrap();
        let found = |registry| match config.secret_for(registry, Path::new("")).unwrap() {
            Some(LoginSecret::Password { username, password }) => format!("{username} {}", password.expose_secret()),
            Some(LoginSecret::IdentityToken(token)) => format!("token {}", token.expose_secret()),
            None => String::new(),
        };
        assert_eq!(
            ["docker.io", "mirror.test:5000", "cloud.test"].map(found),
            ["hub with:colons", "mirror b", "token c"]
        );
        assert_eq!(["mirror.test", "eu.cloud.test", "empty.test"].map(found), ["", "", ""]);
    }

    #[test]
    fn a_helper_of_the_registry_comes_before_the_store() {
        let config = config(json!({"credsStore": "pass", "credHelpers": {"a.test": "cloud", "b.test": ""}})).unwrap();
        let helpers = ["a.test", "b.test", "c.test"].map(|registry| config.helper_for(registry));
        assert_eq!(helpers, [Some("cloud"), None, Some("pass")]);
    }

    #[test]
    fn errors_quote_no_secret() {
        let syntax = config(json!({"auths": {"a.test": "a-secret"}})).err().unwrap();
        assert_eq!(syntax.to_string(), "config.json is not a valid Docker configuration, at line 1");
        let config = config(json!({"auths": {"a.test": {"auth": "a-secret"}}})).unwrap();
        let auth = config.secret_for("a.test", Path::new("config.json")).err().unwrap();
        assert_eq!(auth.to_string(), "config.json: `auth` of a.test is not the base64 of USER:PASSWORD");
    }
}
