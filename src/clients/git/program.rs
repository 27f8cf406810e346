//! Runs `git` in a bare clone. Credentials travel in its environment, and never in an argument or a file.

use std::{
    io::{Seek, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    exec::{self, Capture, Leftovers, ProcessOutput, RunOptions},
    schema::secret,
    util::redact,
};

const LOCAL_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_OUTPUT_BYTES: u64 = 32 << 20;
/// Variables that would point `git` at another repository, or make it print the credentials.
const UNWANTED_VARIABLES: [&str; 7] = [
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_NAMESPACE",
    "GIT_TRACE",
    "GIT_TRACE_CURL",
    "GIT_CURL_VERBOSE",
];

/// A branch of a repository, and how to reach it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct GitRemote {
    /// A URL, an address for SSH, or an absolute path.
    pub url: String,
    pub branch: String,
    pub username: String,
    pub token_file: Option<String>,
    pub token_env: Option<String>,
    pub ca_file: Option<String>,
    pub ssh_key_file: Option<String>,
    pub known_hosts_file: Option<String>,
}

/// Why a Git operation failed. No message has a credential.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GitError {
    /// A retry may succeed. A push may have landed all the same.
    #[error("{0}")]
    Unavailable(String),
    /// The server has answered, and does not accept the push.
    #[error("{0}")]
    Refused(String),
    /// The repository has no such branch.
    #[error("the repository has no branch {0}")]
    NoBranch(String),
    /// The value is no longer the one that the edit was made for.
    #[error("someone else has changed the value")]
    ValueChanged,
    /// The push has not landed, because another commit came first.
    #[error("someone else's commit has reached the branch first")]
    BranchMoved,
}

impl GitError {
    pub(super) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }
}

/// The folder of a bare clone.
#[derive(Clone)]
pub struct BareClone(pub PathBuf);

/// The result of a command that has talked to the server.
pub struct RemoteOutput {
    pub is_success: bool,
    pub stdout: String,
    /// What `git` and the server have said, on one line.
    pub message: String,
}

fn configure(command: &mut Command, settings: &[(&str, &str)]) {
    // The daemon's own environment may have settings in the same variables.
    let first = std::env::var("GIT_CONFIG_COUNT").ok().and_then(|count| count.parse().ok()).unwrap_or(0_usize);
    for (index, (key, value)) in (first..).zip(settings) {
        command.env(format!("GIT_CONFIG_KEY_{index}"), key).env(format!("GIT_CONFIG_VALUE_{index}"), value);
    }
    command.env("GIT_CONFIG_COUNT", (first + settings.len()).to_string());
}

async fn run(command: Command, timeout: Duration) -> Result<ProcessOutput, GitError> {
    let options =
        RunOptions { timeout, capture: Capture::Separate { max_bytes: MAX_OUTPUT_BYTES }, leftovers: Leftovers::Kill };
    exec::run(command, options).await.map_err(|error| GitError::unavailable(format!("git: {error}")))
}

fn message_in(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let lines = text.lines().map(|line| line.trim_start_matches("remote:").trim());
    lines.filter(|line| !line.is_empty() && !line.starts_with("hint:")).collect::<Vec<_>>().join("; ")
}

impl GitRemote {
    /// `None` leaves SSH to the daemon's own settings.
    fn ssh_command(&self) -> Option<String> {
        if self.ssh_key_file.is_none()
            && self.known_hosts_file.is_none()
            && std::env::var_os("GIT_SSH_COMMAND").is_some()
        {
            return None;
        }
        let known_hosts = self.known_hosts_file.as_ref().map(|file| format!("UserKnownHostsFile=\"{file}\""));
        let mut words = vec!["ssh", "-o", "BatchMode=yes", "-o", "StrictHostKeyChecking=yes"];
        if let Some(key) = &self.ssh_key_file {
            words.extend(["-o", "IdentitiesOnly=yes", "-i", key]);
        }
        if let Some(option) = &known_hosts {
            words.extend(["-o", option]);
        }
        shlex::try_join(words).ok()
    }

    async fn token(&self) -> Result<Option<String>, GitError> {
        let (file, variable) = (self.token_file.clone(), self.token_env.clone());
        let read =
            tokio::task::spawn_blocking(move || secret::token_from_file_or_env(file.as_deref(), variable.as_deref()));
        read.await.map_err(GitError::unavailable)?.map_err(GitError::unavailable)
    }
}

impl BareClone {
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = exec::command("git");
        command.arg("--literal-pathspecs").args(args).current_dir(&self.0).process_group(0);
        command.env("GIT_DIR", &self.0).env("GIT_TERMINAL_PROMPT", "0").env("LC_ALL", "C");
        command.env("GIT_ALLOW_PROTOCOL", "file:http:https:ssh");
        for name in UNWANTED_VARIABLES {
            command.env_remove(name);
        }
        command
    }

    /// Runs a command whose exit code is its answer.
    pub async fn query(&self, args: &[&str]) -> Result<ProcessOutput, GitError> {
        run(self.command(args), LOCAL_TIMEOUT).await
    }

    /// Runs a command that has to succeed, and returns its stdout.
    pub async fn read(&self, args: &[&str]) -> Result<String, GitError> {
        stdout_of(self.query(args).await?)
    }

    /// Like [`Self::read`], with `input` on stdin.
    pub async fn feed(&self, args: &[&str], input: &[u8]) -> Result<String, GitError> {
        let mut command = self.command(args);
        command.stdin(file_with(&self.0, input).map_err(GitError::unavailable)?);
        stdout_of(run(command, LOCAL_TIMEOUT).await?)
    }

    /// Runs `git ARGS -- URL REFSPECS`.
    pub async fn call_remote(
        &self,
        remote: &GitRemote,
        args: &[&str],
        refspecs: &[&str],
        timeout: Duration,
    ) -> Result<RemoteOutput, GitError> {
        let mut command = self.command(&[args, &["--", &remote.url], refspecs].concat());
        let token = remote.token().await?;
        let encoded = token.as_ref().map(|token| STANDARD.encode(format!("{}:{token}", remote.username)));
        let header = encoded.as_ref().map(|encoded| format!("Authorization: Basic {encoded}"));
        let mut settings = vec![("core.hooksPath", "/dev/null"), ("gc.autoDetach", "false")];
        if let Some(header) = &header {
            // After a redirect, `git` would send the header to the other server.
            settings.extend([("http.extraHeader", header.as_str()), ("http.followRedirects", "false")]);
        }
        configure(&mut command, &settings);
        command.envs(remote.ca_file.iter().map(|file| ("GIT_SSL_CAINFO", file)));
        command.envs(remote.ssh_command().map(|ssh| ("GIT_SSH_COMMAND", ssh)));
        let output = run(command, timeout).await?;
        let secrets = token.iter().chain(&encoded).map(String::as_str);
        let message = redact::hide_secrets(&message_in(&output.stderr), secrets);
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        Ok(RemoteOutput { is_success: output.status.success(), stdout, message })
    }
}

fn stdout_of(output: ProcessOutput) -> Result<String, GitError> {
    if !output.status.success() {
        return Err(GitError::unavailable(format!("git: {}", message_in(&output.stderr))));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn file_with(folder: &Path, content: &[u8]) -> std::io::Result<std::fs::File> {
    let mut file = tempfile::tempfile_in(folder)?;
    file.write_all(content)?;
    file.rewind()?;
    Ok(file)
}
