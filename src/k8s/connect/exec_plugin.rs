//! Runs a kubeconfig's exec plugin, with a time limit and no terminal.

use std::{
    collections::HashSet,
    os::unix::process::CommandExt,
    process::{Command, ExitStatus},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    credentials::ClientCertificate,
    entries::{KubeconfigCluster, KubeconfigExec},
};
use crate::{
    domain::types::names::short_hash,
    exec::{self, Capture, Leftovers, RunError, RunOptions},
    util::{
        limiter::{ConcurrencyLimiter, Priority},
        redact,
    },
};

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const API_VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
/// The extension of a cluster entry that holds the plugin's own settings.
const CONFIG_EXTENSION: &str = "client.authentication.k8s.io/exec";

/// A cloud CLI takes about 100 MiB, so the plugins of a whole fleet must not all start at once.
static PLUGIN_LIMITER: LazyLock<ConcurrencyLimiter> =
    LazyLock::new(|| ConcurrencyLimiter::new(16, Duration::from_secs(3)));

/// The hashes of the plugin settings whose last run timed out. They queue apart, so that they delay no other plugin.
static TIMED_OUT_PLUGINS: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

/// Why an exec plugin gave no credentials.
#[derive(Debug, thiserror::Error)]
pub enum ExecPluginError {
    #[error("the exec plugin has no command")]
    NoCommand,
    #[error("the exec plugin's apiVersion is neither {}", API_VERSIONS.join(" nor "))]
    UnsupportedApiVersion,
    #[error("a variable of the exec plugin has no name")]
    UnnamedVariable,
    #[error("the exec plugin has interactiveMode Always, and fleetup has no terminal for it")]
    NeedsTerminal,
    #[error("the exec plugin {program} gave no answer within {} s", PLUGIN_TIMEOUT.as_secs())]
    TimedOut { program: String },
    #[error("cannot run the exec plugin {program}: {cause} {install_hint}")]
    Run { program: String, cause: RunError, install_hint: String },
    #[error("the exec plugin {program} failed ({status}): {last_stderr_line}")]
    Failed { program: String, status: ExitStatus, last_stderr_line: String },
    #[error("the exec plugin {program} {cause}")]
    Output { program: String, cause: ExecOutputError },
}

/// What is wrong with an exec plugin's stdout. The parser's error is not kept, because it could quote a credential.
#[derive(Debug, thiserror::Error)]
pub enum ExecOutputError {
    #[error("did not print an ExecCredential")]
    NotExecCredential,
    #[error("printed another apiVersion than the kubeconfig's {expected}")]
    OtherApiVersion { expected: String },
    #[error("printed neither a token nor a certificate with its key")]
    NoCredentials,
}

/// The credentials that an exec plugin has printed.
pub struct PluginCredentials {
    pub token: Option<String>,
    pub certificate: Option<ClientCertificate>,
    pub expires_at: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: Option<String>,
    status: ExecCredentialStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredentialStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

fn validate(plugin: &KubeconfigExec) -> Result<(), ExecPluginError> {
    if plugin.command.is_empty() {
        return Err(ExecPluginError::NoCommand);
    }
    if !API_VERSIONS.contains(&plugin.api_version.as_str()) {
        return Err(ExecPluginError::UnsupportedApiVersion);
    }
    if plugin.env.iter().any(|variable| variable.name.is_empty()) {
        return Err(ExecPluginError::UnnamedVariable);
    }
    if plugin.interactive_mode == "Always" {
        return Err(ExecPluginError::NeedsTerminal);
    }
    Ok(())
}

/// The value of `KUBERNETES_EXEC_INFO`.
fn exec_info(plugin: &KubeconfigExec, cluster: &KubeconfigCluster, authority: Option<&[u8]>) -> Value {
    let mut spec = json!({"interactive": false});
    if plugin.provide_cluster_info {
        let extension = cluster.extensions.iter().find(|extension| extension["name"] == CONFIG_EXTENSION);
        spec["cluster"] = json!({"server": cluster.server, "config": extension.map(|found| &found["extension"])});
        let optional = [
            ("tls-server-name", json!(cluster.tls_server_name)),
            ("insecure-skip-tls-verify", json!(cluster.insecure_skip_tls_verify)),
            ("certificate-authority-data", json!(STANDARD.encode(authority.unwrap_or_default()))),
            ("proxy-url", json!(cluster.proxy_url)),
            ("disable-compression", json!(cluster.disable_compression)),
        ];
        for (key, value) in optional.into_iter().filter(|(_, value)| *value != "" && *value != false) {
            spec["cluster"][key] = value;
        }
    }
    json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec})
}

fn parse_credentials(plugin: &KubeconfigExec, stdout: &[u8]) -> Result<PluginCredentials, ExecOutputError> {
    let ExecCredential { api_version, status } =
        serde_saphyr::from_slice(stdout).map_err(|_| ExecOutputError::NotExecCredential)?;
    if api_version.is_some_and(|version| version != plugin.api_version) {
        return Err(ExecOutputError::OtherApiVersion { expected: plugin.api_version.clone() });
    }
    let non_empty = |text: Option<String>| text.filter(|text| !text.is_empty());
    let token = non_empty(status.token);
    let certificate = match (non_empty(status.client_certificate_data), non_empty(status.client_key_data)) {
        (Some(chain), Some(key)) => Some(ClientCertificate { chain: chain.into(), key: key.into() }),
        (None, None) if token.is_some() => None,
        _ => return Err(ExecOutputError::NoCredentials),
    };
    Ok(PluginCredentials { token, certificate, expires_at: status.expiration_timestamp })
}

fn plugin_command(plugin: &KubeconfigExec, cluster: &KubeconfigCluster, authority: Option<&[u8]>) -> Command {
    let mut command = exec::command(&plugin.command);
    command
        .args(plugin.arguments())
        .envs(plugin.env.iter().map(|variable| (&variable.name, variable.value.as_deref().unwrap_or_default())))
        .env("KUBERNETES_EXEC_INFO", exec_info(plugin, cluster, authority).to_string())
        // A timeout kills the group. Otherwise the children of a script would pile up with each try.
        .process_group(0);
    command
}

fn timed_out_plugins() -> MutexGuard<'static, HashSet<String>> {
    TIMED_OUT_PLUGINS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the plugin, and parses its credentials. `authority` is the cluster's CA, in PEM.
pub async fn fetch_credentials(
    plugin: &KubeconfigExec,
    cluster: &KubeconfigCluster,
    authority: Option<&[u8]>,
) -> Result<PluginCredentials, ExecPluginError> {
    validate(plugin)?;
    let program = plugin.command.clone();
    let settings = json!(plugin);
    let settings_hash = short_hash(&settings.to_string());
    let priority = if timed_out_plugins().contains(&settings_hash) { Priority::FailedBefore } else { Priority::Normal };
    let options = RunOptions {
        timeout: PLUGIN_TIMEOUT,
        capture: Capture::Separate { max_bytes: MAX_OUTPUT_BYTES },
        // A plugin may start an agent that is meant to keep running.
        leftovers: Leftovers::Keep,
    };
    let permit = PLUGIN_LIMITER.acquire(priority).await;
    let result = permit.run(exec::run(plugin_command(plugin, cluster, authority), options)).await;
    if let Err(RunError::TimedOut(_)) = result {
        timed_out_plugins().insert(settings_hash);
        return Err(ExecPluginError::TimedOut { program });
    }
    timed_out_plugins().remove(&settings_hash);
    let output = match result {
        Ok(output) => output,
        Err(cause) => return Err(ExecPluginError::Run { program, cause, install_hint: plugin.install_hint.clone() }),
    };
    if !output.status.success() {
        // Credentials go to stdout, which is never quoted. Any that stderr repeats are hidden.
        let with_secrets = json!([settings, serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()]);
        let stderr = redact::hide_secrets(&String::from_utf8_lossy(&output.stderr), redact::secrets_in(&with_secrets));
        let last_stderr_line = stderr.trim().lines().last().unwrap_or_default().to_owned();
        return Err(ExecPluginError::Failed { program, status: output.status, last_stderr_line });
    }
    parse_credentials(plugin, &output.stdout).map_err(|cause| ExecPluginError::Output { program, cause })
}
