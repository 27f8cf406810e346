//! Turns token files and exec plugins into plain credentials with an expiry.
//!
//! kube would run a plugin three times for each client, with no time limit, and quote its output in errors.
//! It would also send a token file's trailing newline.

use std::{
    collections::HashSet,
    io,
    process::{Output, Stdio},
    sync::{LazyLock, Mutex, PoisonError},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use kube::config::{AuthInfo, ExecConfig};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

use crate::{
    domain::{names::short_hash, redact},
    program::{self, Group},
    turnstile::{Lane, Turnstile},
};

const PLUGIN_DEADLINE: Duration = Duration::from_secs(30);
const MAX_OUTPUT: u64 = 1 << 20;

/// A cloud CLI takes about 100 MiB, so a fleet's worth must not start at once.
static PLUGINS: LazyLock<Turnstile> = LazyLock::new(|| Turnstile::new(16, Duration::from_secs(3)));

/// The calls that hung when they were last made.
static HUNG: LazyLock<Mutex<HashSet<String>>> = LazyLock::new(Mutex::default);

/// As often as kubectl reads a token file again.
const TOKEN_FILE_LIFE: SignedDuration = SignedDuration::from_mins(1);

const EXPIRY_MARGIN: SignedDuration = SignedDuration::from_secs(30);

/// Returns when the credentials have to be fetched again.
pub async fn resolve(user: &mut AuthInfo) -> Result<Option<Timestamp>, String> {
    let plugin = user.exec.take();
    if let Some(path) = user.token_file.take() {
        match tokio::fs::read_to_string(&path).await {
            Ok(token) => user.token = Some(token.trim().into()),
            Err(_) if user.token.is_some() => {}
            Err(error) => return Err(format!("cannot read the token file {path}: {error}")),
        }
        return Ok(Timestamp::now().checked_add(TOKEN_FILE_LIFE).ok());
    }
    let Some(plugin) = plugin.filter(|_| user.token.is_none()) else { return Ok(None) };
    let issued = run(&plugin).await?;
    user.token = issued.token.filter(|token| !token.is_empty()).map(Into::into);
    if let (Some(certificate), Some(key)) = (issued.client_certificate_data, issued.client_key_data) {
        user.client_certificate_data = Some(STANDARD.encode(certificate));
        user.client_key_data = Some(STANDARD.encode(key).into());
    }
    Ok(issued.expiration_timestamp.map(|expiry| {
        let margin = EXPIRY_MARGIN.min(expiry.duration_since(Timestamp::now()) / 2);
        expiry.checked_sub(margin).unwrap_or(expiry)
    }))
}

#[derive(Deserialize)]
struct ExecCredential {
    status: Issued,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Issued {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<Timestamp>,
}

async fn read_output(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let mut output = Vec::new();
    if let Some(pipe) = pipe
        && pipe.take(MAX_OUTPUT + 1).read_to_end(&mut output).await? as u64 > MAX_OUTPUT
    {
        return Err(io::Error::other(format!("its output is over the limit of {} MiB", MAX_OUTPUT >> 20)));
    }
    Ok(output)
}

async fn run(plugin: &ExecConfig) -> Result<Issued, String> {
    let program = plugin.command.as_deref().ok_or("the exec plugin has no command")?;
    let mut spec = json!({"interactive": false});
    if let Some(cluster) = plugin.cluster.as_ref().filter(|_| plugin.provide_cluster_info) {
        spec["cluster"] = json!(cluster);
    }
    let info = json!({"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec});
    let mut command = Command::new(program);
    program::withhold_settings(command.as_std_mut());
    command
        .args(plugin.args.iter().flatten())
        .envs(plugin.env.iter().flatten().filter_map(|entry| entry.get("name").zip(entry.get("value"))))
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .process_group(0)
        .kill_on_drop(true);

    let (call, hung) = (json!(plugin), || HUNG.lock().unwrap_or_else(PoisonError::into_inner));
    let name = short_hash(&call.to_string());
    let lane = if hung().contains(&name) { Lane::Suspect } else { Lane::Usual };
    let output = async {
        let mut child = command.spawn()?;
        // What a script has started would live on, and pile up with each try.
        let mut group = Group(child.id());
        let (stdout, stderr) = tokio::try_join!(read_output(child.stdout.take()), read_output(child.stderr.take()))?;
        let status = child.wait().await?;
        group.0 = None;
        io::Result::Ok(Output { status, stdout, stderr })
    };
    let ticket = PLUGINS.enter(lane).await;
    let output = ticket.carry(tokio::time::timeout(PLUGIN_DEADLINE, output)).await;
    _ = if output.is_err() { hung().insert(name) } else { hung().remove(&name) };
    let output = output
        .map_err(|_| format!("the exec plugin {program} gave no answer within {} s", PLUGIN_DEADLINE.as_secs()))?
        .map_err(|error| {
            format!(
                "cannot run the exec plugin {program}: {error} {}",
                plugin.install_hint.as_deref().unwrap_or_default()
            )
        })?;
    if !output.status.success() {
        // Credentials go to stdout, which is never quoted.
        let known = json!([call, serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap_or_default()]);
        let stderr = redact::without(&String::from_utf8_lossy(&output.stderr), redact::secrets_in(&known));
        let complaint = stderr.trim().lines().last().unwrap_or_default();
        return Err(format!("the exec plugin {program} failed ({}): {complaint}", output.status));
    }
    serde_saphyr::from_slice::<ExecCredential>(&output.stdout)
        .map(|credential| credential.status)
        .map_err(|_| format!("the exec plugin {program} did not print an ExecCredential"))
}
