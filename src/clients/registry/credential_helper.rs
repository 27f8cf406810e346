//! Runs one of Docker's credential helpers, such as `docker-credential-ecr-login`.

use std::{
    io::{self, Write},
    os::unix::process::CommandExt,
    process::ExitStatus,
    sync::LazyLock,
    time::Duration,
};

use serde_json::Value;

use super::credentials::{LoginSecret, RegistryLogin};
use crate::{
    exec::{self, Capture, Leftovers, ProcessOutput, RunError, RunOptions},
    util::{
        limiter::{ConcurrencyLimiter, Priority},
        redact,
    },
};

const HELPER_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
/// What a helper prints when it has nothing for the server.
const NOT_FOUND_MESSAGE: &str = "credentials not found in native keychain";
/// With this as the user, the secret is an identity token.
const IDENTITY_TOKEN_USER: &str = "<token>";

/// A fleet with a mirror for each cluster must not start all its helpers at once.
static HELPER_LIMITER: LazyLock<ConcurrencyLimiter> =
    LazyLock::new(|| ConcurrencyLimiter::new(16, Duration::from_secs(5)));

/// Why a credential helper gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum CredentialHelperError {
    #[error("the credential helper {program:?} has a `/` in its name; name a program on the PATH")]
    Name { program: String },
    #[error("cannot run the credential helper {program}: {source}")]
    Run { program: String, source: RunError },
    #[error("the credential helper {program} failed ({status}): {last_line}")]
    Failed { program: String, status: ExitStatus, last_line: String },
    #[error("the credential helper {program} did not print JSON with a Username and a Secret")]
    Output { program: String },
}

/// Asks `docker-credential-NAME` for the server's credentials. `None` if the helper has none.
pub async fn get(name: &str, server: &str) -> Result<Option<RegistryLogin>, CredentialHelperError> {
    let program = format!("docker-credential-{name}");
    if name.contains('/') {
        return Err(CredentialHelperError::Name { program });
    }
    let output = match HELPER_LIMITER.acquire(Priority::Normal).await.run(run(&program, server)).await {
        Ok(output) => output,
        Err(source) => return Err(CredentialHelperError::Run { program, source }),
    };
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if !output.status.success() {
        if output.stdout.trim_ascii() == NOT_FOUND_MESSAGE.as_bytes() {
            return Ok(None);
        }
        let last_line = last_error_line(&output, &answer);
        return Err(CredentialHelperError::Failed { program, status: output.status, last_line });
    }
    let secret = match (answer["Username"].as_str(), answer["Secret"].as_str()) {
        (Some(_), Some("")) => return Ok(None),
        (Some(IDENTITY_TOKEN_USER), Some(token)) => LoginSecret::IdentityToken(token.into()),
        (Some(username), Some(password)) => {
            LoginSecret::Password { username: username.to_owned(), password: password.into() }
        }
        (None, _) | (_, None) => return Err(CredentialHelperError::Output { program }),
    };
    Ok(Some(RegistryLogin { secret, source: program }))
}

async fn run(program: &str, server: &str) -> Result<ProcessOutput, RunError> {
    // A host name always fits into the pipe's buffer, so it can be written before the helper starts.
    let (stdin, mut writer) = io::pipe()?;
    writer.write_all(server.as_bytes())?;
    drop(writer);
    let mut command = exec::command(program);
    command.arg("get").stdin(stdin).process_group(0);
    let capture = Capture::Separate { max_bytes: MAX_OUTPUT_BYTES };
    // A helper may start an agent that is meant to keep running.
    exec::run(command, RunOptions { timeout: HELPER_TIMEOUT, capture, leftovers: Leftovers::Keep }).await
}

/// Helpers print their errors to either stream. Stdout is not quoted if it may be part of an answer.
fn last_error_line(output: &ProcessOutput, answer: &Value) -> String {
    let has_stderr = !output.stderr.trim_ascii().is_empty();
    let stream = if has_stderr || output.stdout.contains(&b'{') { &output.stderr } else { &output.stdout };
    let text = redact::hide_secrets(&String::from_utf8_lossy(stream), redact::secrets_in(answer));
    text.trim().lines().last().unwrap_or_default().to_owned()
}
