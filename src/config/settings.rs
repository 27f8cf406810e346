//! The daemon's and the CLI's settings: defaults, then a TOML file, then `FLEETUP_*`, then flags.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    path::{Path, PathBuf},
    time::Duration,
};

use config::{Config, ConfigError, Environment, File, FileFormat};
use serde::{Deserialize, Deserializer, de::Error};

use super::{Loader, fleet::Fleet, known::LoadContext, path::FleetPath};
use crate::{
    discovery::kubeconfig_files::resolve,
    metrics::daemon::DaemonMetrics,
    schema::{diagnostic::Diagnostics, scalars::FromText},
    store::{Location, folder::StateFolder},
};

/// Other variables with our prefix are not ours: Kubernetes sets `FLEETUP_PORT` for a Service of that name.
const KEYS: [&str; 12] = [
    "fleet",
    "recursive",
    "behind_tls_proxy",
    "listen",
    "state",
    "retention",
    "probe_interval",
    "log_format",
    "tokens",
    "server",
    "token_file",
    "ca_file",
];

pub const DEFAULT_LISTEN: &str = "127.0.0.1:9480";

const PATH_KEYS: [&str; 6] = ["fleet", "state", "token_file", "ca_file", "tls.cert_file", "tls.key_file"];

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    pub fleet: PathBuf,
    /// Whether the subfolders of `fleet` are read too.
    #[serde(default)]
    pub recursive: bool,
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    state: Option<Location>,
    #[serde(deserialize_with = "retention")]
    pub retention: Duration,
    #[serde(deserialize_with = "interval")]
    pub probe_interval: Duration,
    pub log_format: LogFormat,
    #[serde(default)]
    pub tokens: Vec<TokenSetting>,
    pub server: Option<String>,
    pub token_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub tls: Option<TlsSetting>,
    /// Whether tokens are taken over plain HTTP from any address.
    #[serde(default)]
    pub behind_tls_proxy: bool,
    /// Whether the command line has `--listen`.
    #[serde(skip)]
    pub has_listen_flag: bool,
    /// Those that a Secret in a hub may name.
    #[serde(default)]
    pub exec_plugins: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// Both are in PEM.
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
    pub role: Role,
    pub file: Option<PathBuf>,
    pub env: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, Deserialize, strum::Display, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Viewer,
    Operator,
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let text = String::deserialize(deserializer)?;
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| D::Error::custom(format!("{text:?} is not an address such as 127.0.0.1:9480")))
}

fn interval<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let interval = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if interval < Duration::from_millis(100) {
        Err(D::Error::custom("the shortest interval is 100ms"))
    } else {
        Ok(interval)
    }
}

fn retention<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let kept = Duration::from_text(&String::deserialize(deserializer)?).map_err(D::Error::custom)?;
    if kept.as_secs() == 0 {
        Err(D::Error::custom("history is kept for at least 1s, and at most 10y"))
    } else {
        Ok(kept)
    }
}

impl Settings {
    pub fn load(file: Option<&Path>, flags: &[(&str, Option<&str>)]) -> Result<Self, ConfigError> {
        let mut layers = Config::builder()
            .set_default("fleet", "fleet.yaml")?
            .set_default("listen", DEFAULT_LISTEN)?
            .set_default("probe_interval", "60s")?
            .set_default("retention", "90d")?
            .set_default("log_format", "text")?;
        let folder = file.and_then(Path::parent).unwrap_or(Path::new(""));
        if let Some(file) = file {
            let mut from_file = Config::builder().add_source(File::from(file).format(FileFormat::Toml));
            let written = from_file.build_cloned()?;
            let given = PATH_KEYS.into_iter().filter_map(|key| Some((key, written.get_string(key).ok()?)));
            // Joined to a folder, a URL that lacks its scheme would pass for one.
            let is_folder = |text: &str| matches!(text.parse(), Ok(Location::Folder(_)));
            for (key, path) in given.filter(|(key, path)| !path.is_empty() && (*key != "state" || is_folder(path))) {
                from_file =
                    from_file.set_override(key, resolve(folder, Path::new(&path)).to_string_lossy().as_ref())?;
            }
            layers = layers.add_source(from_file.build()?);
        }
        let names = KEYS.map(|key| format!("FLEETUP_{}", key.to_uppercase()));
        let variables = names.into_iter().filter_map(|name| Some((name.clone(), std::env::var(name).ok()?))).collect();
        layers = layers.add_source(Environment::with_prefix("FLEETUP").ignore_empty(true).source(Some(variables)));
        for (key, name) in [("tls.cert_file", "FLEETUP_TLS_CERT_FILE"), ("tls.key_file", "FLEETUP_TLS_KEY_FILE")] {
            layers = layers.set_override_option(key, std::env::var(name).ok().filter(|path| !path.is_empty()))?;
        }
        for (key, value) in flags {
            layers = layers.set_override_option(key, *value)?;
        }

        let mut settings: Self = layers.build()?.try_deserialize()?;
        settings.has_listen_flag = flags.iter().any(|(key, value)| *key == "listen" && value.is_some());
        settings
            .tokens
            .iter_mut()
            .filter_map(|token| token.file.as_mut())
            .for_each(|path| *path = resolve(folder, path));
        Ok(settings)
    }

    pub fn loader(&self) -> Loader {
        Loader {
            path: FleetPath { path: self.fleet.clone(), is_recursive: self.recursive },
            exec_plugins: self.exec_plugins.clone(),
            reads_git_history: self.state().is_shared(),
        }
    }

    /// The fleet file, with the clusters that hubs have listed before. It asks no hub.
    pub async fn load_fleet(&self) -> Result<Fleet, Diagnostics> {
        self.loader().load(LoadContext::from_store(&self.state()).await).await
    }

    /// For a command: the fleet file, with the clusters that hubs list now if they answer.
    pub async fn discover_fleet(&self) -> anyhow::Result<Fleet> {
        let mut known = LoadContext::from_store(&self.state()).await;
        let fleet = self.loader().load(known.clone()).await?;
        if fleet.hub_queries.is_empty() {
            return Ok(fleet);
        }
        known.query_hubs(&fleet.hub_queries, &DaemonMetrics::new()?).await;
        // As in the daemon, which has put the file in force by the time that a hub answers.
        known.in_force = Some(fleet.summary);
        Ok(self.loader().load(known).await?)
    }

    pub fn state(&self) -> Location {
        self.state.clone().unwrap_or_else(|| Location::Folder(StateFolder::new(Path::new(".fleetup"))))
    }

    pub fn set_state(&mut self, folder: &Path) {
        self.state = Some(Location::Folder(StateFolder::new(folder)));
    }

    /// Where a client on this machine reaches a daemon that listens on `address`.
    pub fn local_address(mut address: SocketAddr) -> SocketAddr {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        address
    }

    /// The same as a URL, for a daemon with these settings.
    pub fn url(&self, address: SocketAddr) -> String {
        format!("{}://{}", if self.tls.is_some() { "https" } else { "http" }, Self::local_address(address))
    }

    /// Whether the user chose the store.
    pub fn has_explicit_state(&self) -> bool {
        self.state.is_some()
    }
}
