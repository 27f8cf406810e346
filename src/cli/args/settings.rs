//! The global flags, which override the settings file and the environment.

use std::path::PathBuf;

use clap::{Args, ValueHint};
use config::ConfigError;

use crate::config::settings::Settings;

/// The global flags. Each is also a key of the settings file, and a `FLEETUP_*` variable.
#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Settings (also FLEETUP_* variables)")]
pub struct SettingFlags {
    /// A TOML file of settings
    #[arg(long, global = true, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// The fleet file, or a folder of fleet files [default: fleet.yaml]
    #[arg(long, short, global = true, value_name = "PATH", value_hint = ValueHint::AnyPath)]
    fleet: Option<String>,
    /// Also read the subfolders of the fleet folder, except those that start with . or _
    #[arg(long, global = true)]
    recursive: bool,
    /// The store: a folder, or a postgres:// URL [default: .fleetup]
    #[arg(long, global = true, value_name = "FOLDER|URL", value_hint = ValueHint::DirPath)]
    state: Option<String>,
    /// How long history is kept [default: 90d]
    #[arg(long, global = true, value_name = "DURATION")]
    retention: Option<String>,
    /// How long attempts, steering and edits are kept, for `report` [default: --retention if it is set, or else 400d]
    #[arg(long, global = true, value_name = "DURATION")]
    audit_retention: Option<String>,
    /// The address at which people open the page, for signing in and for links in notifications
    #[arg(long, global = true, value_name = "URL")]
    external_url: Option<String>,
    /// Where the daemon serves metrics and its API [default: 127.0.0.1:9480]
    #[arg(long, global = true, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Accept tokens over plain HTTP from any address, because a proxy in front terminates TLS
    #[arg(long, global = true)]
    behind_tls_proxy: bool,
    /// How often an idle cluster is probed [default: 60s]
    #[arg(long, global = true, value_name = "DURATION")]
    probe_interval: Option<String>,
    /// How often the daemon reads the inventory, which its metrics need [default: only when the API is asked]
    #[arg(long, global = true, value_name = "DURATION")]
    inventory_interval: Option<String>,
    /// How many Helm processes and hook programs may run at once [default: 8]
    #[arg(long, global = true, value_name = "NUMBER")]
    max_programs: Option<String>,
    /// How to write logs [default: text]
    #[arg(long, global = true, value_parser = ["text", "json"], value_name = "FORMAT")]
    log_format: Option<String>,
    /// Use the daemon at this URL, and never a local store
    #[arg(long, global = true, value_name = "URL")]
    pub server: Option<String>,
    /// A file with the bearer token to send to the daemon
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    token_file: Option<String>,
    /// The only certificate authorities to trust for --server, in PEM
    #[arg(long, global = true, value_name = "FILE", value_hint = ValueHint::FilePath)]
    ca_file: Option<String>,
}

impl SettingFlags {
    pub fn has_fleet_or_state(&self) -> bool {
        self.fleet.is_some() || self.state.is_some()
    }

    /// Loads the settings from these flags, the environment and the settings file.
    pub fn load(&self) -> Result<Settings, ConfigError> {
        let recursive = self.recursive.then(|| "true".to_owned());
        let behind_tls_proxy = self.behind_tls_proxy.then(|| "true".to_owned());
        let flags = [
            ("fleet", &self.fleet),
            ("recursive", &recursive),
            ("behind_tls_proxy", &behind_tls_proxy),
            ("state", &self.state),
            ("retention", &self.retention),
            ("audit_retention", &self.audit_retention),
            ("external_url", &self.external_url),
            ("listen", &self.listen),
            ("probe_interval", &self.probe_interval),
            ("inventory_interval", &self.inventory_interval),
            ("max_programs", &self.max_programs),
            ("log_format", &self.log_format),
            ("server", &self.server),
            ("token_file", &self.token_file),
            ("ca_file", &self.ca_file),
        ];
        Settings::load(self.settings.as_deref(), &flags.map(|(key, value)| (key, value.as_deref())))
    }
}
