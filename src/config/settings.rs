//! The settings of the daemon and the CLI. Flags override `FLEETUP_*` variables, which override a TOML file, which
//! overrides the defaults.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    num::NonZeroU16,
    path::{Path, PathBuf},
    time::Duration,
};

use config::{Config, ConfigError, Environment, File, FileFormat};
use serde::{Deserialize, Deserializer, de::Error};
use url::Url;

use super::{
    Loader,
    access::{self, Grant, GrantSetting, IssuerSetting, OidcSetting, Role},
    fleet::Fleet,
    fleet_files::FleetPath,
    load_context::LoadContext,
};
use crate::{
    domain::{steering::Verb, types::selector::Selector},
    exec::limit::DEFAULT_MAX_PROGRAMS,
    metrics::daemon::DaemonMetrics,
    schema::{
        diagnostic::Diagnostics,
        paths::resolve_path,
        scalars::FromText,
        secret::{self, SecretError},
    },
    store::{Location, folder::StateFolder},
};

/// The keys that a `FLEETUP_*` variable can set. Other variables with that prefix are ignored, because Kubernetes sets
/// `FLEETUP_PORT` for a Service named fleetup.
const ENV_KEYS: [&str; 16] = [
    "fleet",
    "recursive",
    "behind_tls_proxy",
    "listen",
    "state",
    "retention",
    "audit_retention",
    "external_url",
    "probe_interval",
    "inventory_interval",
    "max_programs",
    "log_format",
    "tokens",
    "server",
    "token_file",
    "ca_file",
];

pub const DEFAULT_LISTEN: &str = "127.0.0.1:9480";

/// The keys whose relative paths, in a settings file, start at that file's folder.
const PATH_KEYS: [&str; 8] = [
    "fleet",
    "state",
    "token_file",
    "ca_file",
    "tls.cert_file",
    "tls.key_file",
    "oidc.client_secret_file",
    "oidc.ca_file",
];

const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// The settings of one process, merged from all sources.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The fleet file, or a folder of fleet files.
    pub fleet: PathBuf,
    /// Whether the subfolders of `fleet` are read too.
    #[serde(default)]
    pub recursive: bool,
    #[serde(deserialize_with = "deserialize_address")]
    pub listen: SocketAddr,
    state: Option<Location>,
    /// How long history is kept.
    #[serde(deserialize_with = "deserialize_retention")]
    pub retention: Duration,
    /// How long the part of the history is kept that a report has.
    #[serde(deserialize_with = "deserialize_retention")]
    pub audit_retention: Duration,
    #[serde(deserialize_with = "deserialize_probe_interval")]
    pub probe_interval: Duration,
    /// How often the daemon reads the inventory. With `None`, it does so only when the API is asked for it.
    #[serde(default, deserialize_with = "deserialize_inventory_interval")]
    pub inventory_interval: Option<Duration>,
    /// See [`crate::exec::limit`].
    #[serde(deserialize_with = "deserialize_max_programs")]
    pub max_programs: NonZeroU16,
    #[serde(deserialize_with = "deserialize_log_format")]
    pub log_format: LogFormat,
    #[serde(default)]
    pub tokens: Vec<TokenSetting>,
    pub oidc: Option<OidcSetting>,
    #[serde(default)]
    pub issuers: Vec<IssuerSetting>,
    #[serde(default)]
    pub grants: Vec<GrantSetting>,
    /// The address at which people open the page.
    external_url: Option<String>,
    /// The URL of the daemon that the CLI talks to.
    pub server: Option<String>,
    /// The file with the API token that the CLI sends.
    pub token_file: Option<PathBuf>,
    /// The certificate authorities with which the CLI verifies the daemon.
    pub ca_file: Option<PathBuf>,
    pub tls: Option<TlsSetting>,
    /// Whether tokens are accepted over plain HTTP from any address.
    #[serde(default)]
    pub behind_tls_proxy: bool,
    /// Whether the command line has `--listen`.
    #[serde(skip)]
    pub has_listen_flag: bool,
    /// The exec plugins that a Secret in a hub may name.
    #[serde(default)]
    pub exec_plugins: Vec<String>,
}

/// The format of log lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// The certificate and the key with which the daemon serves HTTPS. Both files are in PEM.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsSetting {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

/// A named API token. The secret itself is in a file or a variable.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TokenSetting {
    pub name: String,
    #[serde(deserialize_with = "access::deserialize_role")]
    pub role: Role,
    pub file: Option<PathBuf>,
    pub env: Option<String>,
    #[serde(default, deserialize_with = "access::deserialize_rollouts")]
    rollouts: Option<Vec<glob::Pattern>>,
    #[serde(default, deserialize_with = "access::deserialize_clusters")]
    clusters: Option<Selector>,
    #[serde(default, deserialize_with = "access::deserialize_verbs")]
    verbs: Option<Vec<Verb>>,
}

/// Why the secret of an API token in the settings could not be read.
#[derive(Debug, thiserror::Error)]
pub enum TokenSettingError {
    #[error("token {0:?} needs either `file` or `env`")]
    NoSingleSource(String),
    #[error("{role} token {name:?}: {cause}")]
    Read { role: Role, name: String, cause: SecretError },
}

impl TokenSetting {
    pub fn grant(&self) -> Grant {
        Grant {
            role: self.role,
            rollouts: self.rollouts.clone(),
            clusters: self.clusters.clone(),
            verbs: self.verbs.clone(),
        }
    }

    /// Reads the token's secret. Blocks.
    pub fn secret(&self) -> Result<String, TokenSettingError> {
        let secret = match (&self.file, &self.env) {
            (Some(file), None) => secret::token_from_file(file),
            (None, Some(name)) => secret::token_from_env(name),
            _ => return Err(TokenSettingError::NoSingleSource(self.name.clone())),
        };
        secret.map_err(|cause| TokenSettingError::Read { role: self.role, name: self.name.clone(), cause })
    }
}

fn deserialize_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(deserializer)?;
    let address = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    address.ok_or_else(|| D::Error::custom(format!("{text:?} is not an address such as 127.0.0.1:9480")))
}

fn deserialize_probe_interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let interval = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if interval < MIN_PROBE_INTERVAL {
        return Err(D::Error::custom("probe_interval must be at least 100ms"));
    }
    Ok(interval)
}

fn deserialize_inventory_interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let interval = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if interval.as_secs() == 0 {
        return Err(D::Error::custom("inventory_interval must be at least 1s"));
    }
    Ok(Some(interval))
}

fn deserialize_max_programs<'de, D: Deserializer<'de>>(deserializer: D) -> Result<NonZeroU16, D::Error> {
    NonZeroU16::deserialize(deserializer).map_err(|_| D::Error::custom("max_programs must be a number from 1 to 65535"))
}

fn deserialize_retention<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let retention = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if retention.as_secs() == 0 {
        return Err(D::Error::custom("retention must be at least 1s, and at most 10y"));
    }
    Ok(retention)
}

/// The `config` crate's own message for an unknown variant names the Rust type, and not the valid values.
fn deserialize_log_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<LogFormat, D::Error> {
    LogFormat::deserialize(deserializer).map_err(|_| D::Error::custom("log_format must be text or json"))
}

/// Reads a settings file, and joins its relative paths to `folder`.
fn read_settings_file(file: &Path, folder: &Path) -> Result<Config, ConfigError> {
    let mut builder = Config::builder().add_source(File::from(file).format(FileFormat::Toml));
    let written = builder.build_cloned()?;
    for key in PATH_KEYS {
        let Ok(path) = written.get_string(key) else { continue };
        // A database URL must stay as it is. Joined to a folder, even a URL without its scheme would pass for a folder.
        let is_database = key == "state" && !matches!(path.parse(), Ok(Location::Folder(_)));
        if !path.is_empty() && !is_database {
            builder = builder.set_override(key, resolve_path(folder, Path::new(&path)).to_string_lossy().as_ref())?;
        }
    }
    builder.build()
}

fn environment_source() -> Environment {
    let names = ENV_KEYS.map(|key| format!("FLEETUP_{}", key.to_uppercase()));
    let variables = names.into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect();
    Environment::with_prefix("FLEETUP").ignore_empty(true).source(Some(variables))
}

impl Settings {
    /// `flags` has the key of each setting that has a flag, and the flag's value if it was given.
    pub fn load(file: Option<&Path>, flags: &[(&str, Option<&str>)]) -> Result<Self, ConfigError> {
        let mut builder = Config::builder()
            .set_default("fleet", "fleet.yaml")?
            .set_default("listen", DEFAULT_LISTEN)?
            .set_default("probe_interval", "60s")?
            .set_default("max_programs", DEFAULT_MAX_PROGRAMS)?
            .set_default("log_format", "text")?;
        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        if let Some(file) = file {
            builder = builder.add_source(read_settings_file(file, folder)?);
        }
        builder = builder.add_source(environment_source());
        for (key, name) in [("tls.cert_file", "FLEETUP_TLS_CERT_FILE"), ("tls.key_file", "FLEETUP_TLS_KEY_FILE")] {
            builder = builder.set_override_option(key, std::env::var(name).ok().filter(|path| !path.is_empty()))?;
        }
        for (key, value) in flags {
            builder = builder.set_override_option(key, *value)?;
        }

        // A `retention` that someone has set also covers the report's data, unless `audit_retention` says otherwise.
        let retention = builder.build_cloned()?.get_string("retention").ok();
        let builder = builder.set_default("audit_retention", retention.unwrap_or("400d".into()))?;
        let mut settings: Self = builder.set_default("retention", "90d")?.build()?.try_deserialize()?;
        settings.has_listen_flag = flags.iter().any(|(key, value)| *key == "listen" && value.is_some());
        let issuer_files = settings.issuers.iter_mut().flat_map(|issuer| [&mut issuer.ca_file, &mut issuer.token_file]);
        for path in settings.tokens.iter_mut().map(|token| &mut token.file).chain(issuer_files).flatten() {
            *path = resolve_path(folder, path);
        }
        settings.validate_access().map_err(ConfigError::Message)?;
        Ok(settings)
    }

    fn validate_access(&self) -> Result<(), String> {
        let in_oidc = self.oidc.as_ref().and_then(|oidc| oidc.external_url.as_ref());
        if in_oidc.zip(self.external_url.as_ref()).is_some_and(|(inner, outer)| inner != outer) {
            return Err("`external_url` and `oidc.external_url` differ; keep one of them".to_owned());
        }
        if self.written_page_url().is_some() && self.page_url().is_none() {
            return Err("external_url must be a URL such as https://fleetup.example.com, with no query".to_owned());
        }
        if let Some(oidc) = &self.oidc {
            oidc.validate(self.written_page_url()).map_err(|error| format!("oidc: {error}"))?;
        }
        for (index, issuer) in self.issuers.iter().enumerate() {
            if self.issuers[..index].iter().any(|earlier| earlier.name == issuer.name) {
                return Err(format!("two issuers have the name {:?}", issuer.name));
            }
            issuer.validate(self.oidc.as_ref()).map_err(|error| format!("issuer {:?}: {error}", issuer.name))?;
        }
        for (index, grant) in self.grants.iter().enumerate() {
            grant.validate(self.oidc.is_some(), &self.issuers).map_err(|error| format!("grants[{index}]: {error}"))?;
        }
        for token in &self.tokens {
            token.grant().validate().map_err(|error| format!("token {:?}: {error}", token.name))?;
        }
        Ok(())
    }

    fn written_page_url(&self) -> Option<&str> {
        self.external_url.as_deref().or(self.oidc.as_ref().and_then(|oidc| oidc.external_url.as_deref()))
    }

    /// `external_url`, with a slash at its end.
    pub fn page_url(&self) -> Option<Url> {
        let url = Url::parse(&format!("{}/", self.written_page_url()?.trim_end_matches('/'))).ok()?;
        (["http", "https"].contains(&url.scheme()) && url.query().is_none() && url.fragment().is_none()).then_some(url)
    }

    pub fn loader(&self) -> Loader {
        Loader {
            path: FleetPath { path: self.fleet.clone(), is_recursive: self.recursive },
            exec_plugins: self.exec_plugins.clone(),
            reads_git_history: self.state().is_shared(),
        }
    }

    /// Loads the fleet with the hubs' clusters from the store's cache. It queries no hub.
    pub async fn load_fleet(&self) -> Result<Fleet, Diagnostics> {
        self.loader().load(LoadContext::from_store(&self.state()).await).await
    }

    /// Loads the fleet for a CLI command, and queries the hubs. A hub that does not answer keeps its cached clusters.
    /// The context that is returned loads the same fleet again.
    pub async fn discover_fleet(&self) -> anyhow::Result<(Fleet, LoadContext)> {
        let mut context = LoadContext::from_store(&self.state()).await;
        let fleet = self.loader().load(context.clone()).await?;
        if fleet.hub_queries.is_empty() {
            return Ok((fleet, context));
        }
        context.query_hubs(&fleet.hub_queries, &DaemonMetrics::new()?).await;
        // The daemon has put the file in force by the time that a hub answers, so the CLI does the same.
        context.in_force = Some(fleet.summary);
        Ok((self.loader().load(context.clone()).await?, context))
    }

    /// The store's location. The default is the folder `.fleetup` in the working directory.
    pub fn state(&self) -> Location {
        self.state.clone().unwrap_or_else(|| Location::Folder(StateFolder::new(Path::new(".fleetup"))))
    }

    pub fn set_state(&mut self, folder: &Path) {
        self.state = Some(Location::Folder(StateFolder::new(folder)));
    }

    /// The address at which a client on this machine reaches a daemon that listens on `address`.
    pub fn local_address(mut address: SocketAddr) -> SocketAddr {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        address
    }

    /// [`Self::local_address`] as a URL, for a daemon with these settings.
    pub fn url(&self, address: SocketAddr) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, Self::local_address(address))
    }

    /// Whether the user has set `state`, rather than left the default.
    pub fn has_explicit_state(&self) -> bool {
        self.state.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_log_format_is_refused_with_the_valid_formats() {
        let load = |format| Settings::load(None, &[("log_format", Some(format))]);
        assert_eq!(load("json").unwrap().log_format, LogFormat::Json);
        let message = load("xml").unwrap_err().to_string();
        assert!(message.contains("log_format must be text or json"), "{message}");
    }
}
