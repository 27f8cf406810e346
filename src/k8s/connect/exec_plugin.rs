//! Runs a kubeconfig's exec plugin, with a time limit and no terminal.

use std::{
    collections::HashSet,
    os::unix::process::CommandExt,
    sync::{LazyLock, Mutex, PoisonError},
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

const PLUGIN_DEADLINE: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 1 << 20;
const API_VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
/// The extension of a cluster entry that holds the plugin's own settings.
const EXTENSION: &str = "client.authentication.k8s.io/exec";

/// A cloud CLI takes about 100 MiB, so a fleet's worth must not start at once.
static PLUGINS: LazyLock<ConcurrencyLimiter> = LazyLock::new(|| ConcurrencyLimiter::new(16, Duration::from_secs(3)));

/// The calls that hung when they were last made.
static HUNG: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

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

fn validate(plugin: &KubeconfigExec) -> Result<(), String> {
    if plugin.command.is_empty() {
        return Err("the exec plugin has no command".into());
    }
    if !API_VERSIONS.contains(&plugin.api_version.as_str()) {
        return Err(format!("the exec plugin's apiVersion is neither {}", API_VERSIONS.join(" nor ")));
    }
    if plugin.env.iter().any(|variable| variable.name.is_empty()) {
        return Err("a variable of the exec plugin has no name".into());
    }
    if plugin.interactive_mode == "Always" {
        return Err("the exec plugin has interactiveMode Always, and fleetup has no terminal for it".into());
    }
    Ok(())
}

/// What the plugin gets in `KUBERNETES_EXEC_INFO`.
fn exec_info(plugin: &KubeconfigExec, cluster: &KubeconfigCluster, authority: Option<&[u8]>) -> Value {
    let mut spec = json!({"interactive": false});
    if plugin.provide_cluster_info {
        let extension = cluster.extensions.iter().find(|extension| extension["name"] == EXTENSION);
        spec["cluster"] = json!({"server": cluster.server, "config": extension.map(|it| &it["extension"])});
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

/// The error completes a sentence about the plugin, and never quotes what it printed.
fn issued(plugin: &KubeconfigExec, stdout: &[u8]) -> Result<PluginCredentials, String> {
    let ExecCredential { api_version, status } =
        serde_saphyr::from_slice(stdout).map_err(|_| "did not print an ExecCredential")?;
    if api_version.is_some_and(|version| version != plugin.api_version) {
        return Err(format!("printed another apiVersion than the kubeconfig's {}", plugin.api_version));
    }
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let token = given(status.token);
    let certificate = match (given(status.client_certificate_data), given(status.client_key_data)) {
        (Some(chain), Some(key)) => Some(ClientCertificate { chain: chain.into(), key: key.into() }),
        (None, None) if token.is_some() => None,
        _ => return Err("printed neither a token nor a certificate with its key".into()),
    };
    Ok(PluginCredentials { token, certificate, expires_at: status.expiration_timestamp })
}

/// `authority` is the cluster's, in PEM.
pub async fn run(
    plugin: &KubeconfigExec,
    cluster: &KubeconfigCluster,
    authority: Option<&[u8]>,
) -> Result<PluginCredentials, String> {
    validate(plugin)?;
    let program = &plugin.command;
    let mut command = exec::command(program);
    command
        .args(plugin.arguments())
        .envs(plugin.env.iter().map(|variable| (&variable.name, variable.value.as_deref().unwrap_or_default())))
        .env("KUBERNETES_EXEC_INFO", exec_info(plugin, cluster, authority).to_string())
        // A timeout kills the group. Otherwise the children of a script would pile up with each try.
        .process_group(0);

    let (call, hung) = (json!(plugin), || HUNG.lock().unwrap_or_else(PoisonError::into_inner));
    let name = short_hash(&call.to_string());
    let lane = if hung().contains(&name) { Priority::FailedBefore } else { Priority::Normal };
    // A plugin may start an agent that is meant to stay.
    let capture = Capture::Separate { max_bytes: MAX_OUTPUT };
    let options = RunOptions { timeout: PLUGIN_DEADLINE, capture, leftovers: Leftovers::Keep };
    let result = PLUGINS.acquire(lane).await.run(exec::run(command, options)).await;
    if let Err(RunError::TimedOut(timeout)) = result {
        hung().insert(name);
        return Err(format!("the exec plugin {program} gave no answer within {} s", timeout.as_secs()));
    }
    hung().remove(&name);
    let output =
        result.map_err(|error| format!("cannot run the exec plugin {program}: {error} {}", plugin.install_hint))?;
    if !output.status.success() {
        // Credentials go to stdout, which is never quoted.
        let known = json!([call, serde_json::from_slice::<Value>(&output.stdout).unwrap_or_default()]);
        let stderr = redact::hide_secrets(&String::from_utf8_lossy(&output.stderr), redact::secrets_in(&known));
        let complaint = stderr.trim().lines().last().unwrap_or_default();
        return Err(format!("the exec plugin {program} failed ({}): {complaint}", output.status));
    }
    issued(plugin, &output.stdout).map_err(|why| format!("the exec plugin {program} {why}"))
}
