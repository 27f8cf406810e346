//! Runs Helm's commands that only read, and tells from Helm's errors whether waiting can help.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use super::HelmDriver;
use crate::{
    clients::{Clients, ProgramError},
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    exec::{self, Capture, Leftovers, ProcessOutput, Program, RunError, RunOptions},
    util::redact,
};

/// The time for one download or one rendering.
const READ_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
const VERSION_CACHE_TTL: Duration = Duration::from_mins(1);
/// The first release of Helm with `--reset-then-reuse-values`.
const MIN_VERSION: (u64, u64) = (3, 14);

/// Helm prefers these variables to the kubeconfig, so they could point it to another cluster. `HELM_DEBUG` prints values.
const REMOVED_VARIABLES: [&str; 10] = [
    "HELM_DEBUG",
    "HELM_KUBEAPISERVER",
    "HELM_KUBEASGROUPS",
    "HELM_KUBEASUSER",
    "HELM_KUBECAFILE",
    "HELM_KUBECONTEXT",
    "HELM_KUBEINSECURE_SKIP_TLS_VERIFY",
    "HELM_KUBETLS_SERVER_NAME",
    "HELM_KUBETOKEN",
    "HELM_NAMESPACE",
];

/// Parts of Helm's errors, in lower case, which say that a server did not answer or is overloaded.
const OUTAGE_PHRASES: [&str; 19] = [
    "cluster unreachable",
    "connection refused",
    "connection reset",
    "no such host",
    "no route to host",
    "network is unreachable",
    "server misbehaving",
    "i/o timeout",
    "handshake timeout",
    "client.timeout",
    "context deadline exceeded",
    ": eof",
    "unexpected eof",
    "too many requests",
    "toomanyrequests",
    "internal server error",
    "bad gateway",
    "service unavailable",
    "gateway timeout",
];

/// The user's Helm program.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Helm(PathBuf);

impl Helm {
    pub fn of(driver: &HelmDriver) -> Self {
        let name = driver.program.as_deref().unwrap_or("helm");
        Self(if name.contains('/') { driver.folder().join(name) } else { name.into() })
    }

    /// A program that runs Helm with these arguments.
    pub fn program<'a>(&self, arguments: impl IntoIterator<Item = &'a str>, folder: &Path) -> Program {
        let argv = [self.0.to_string_lossy().into_owned()].into_iter().chain(arguments.into_iter().map(String::from));
        let mut program = Program::new(argv.collect(), folder, READ_TIMEOUT);
        program.is_limited = true;
        program.env.extend(REMOVED_VARIABLES.map(|name| (name.to_owned(), None)));
        // fleetup reads a release from its Secrets, so Helm has to write it there.
        program.env.insert("HELM_DRIVER".into(), Some("secret".into()));
        program
    }

    /// Helm's major version. An error if Helm is missing or too old.
    pub async fn major_version(&self) -> Result<u64, Wait> {
        static KNOWN: Mutex<BTreeMap<Helm, (u64, Instant)>> = Mutex::new(BTreeMap::new());
        let known = || KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&(major, at)) = known().get(self)
            && at.elapsed() < VERSION_CACHE_TTL
        {
            return Ok(major);
        }
        let program = self.program(["version", "--template", "{{.Version}}"], Path::new("/"));
        let output = run("ask Helm for its version", &program, None).await?;
        let text = String::from_utf8_lossy(&output);
        let version = Version::from(text.trim());
        let Some((major, _)) = version.major_minor().filter(|version| *version >= MIN_VERSION) else {
            let (major, minor) = MIN_VERSION;
            let message = format!(
                "{} has the version {version:?}, and fleetup needs Helm {major}.{minor} or later",
                self.0.display(),
                version = version.as_str()
            );
            return Err(Wait::new(Reason::Invalid, message));
        };
        known().insert(self.clone(), (major, Instant::now()));
        Ok(major)
    }
}

/// Runs Helm and returns its stdout. Without `clients`, Helm has no cluster. `purpose` completes "cannot …".
pub async fn run(purpose: &str, program: &Program, clients: Option<&Clients<'_>>) -> Result<Vec<u8>, Wait> {
    let failure = |reason, cause: &str| Wait::new(reason, format!("cannot {purpose}: {cause}"));
    let cannot_write = |error| failure(Reason::Invalid, &format!("cannot write a temporary file: {error}"));
    let folder = tempfile::tempdir().map_err(cannot_write)?;
    let with_files = program.write_files(&folder.path().join("files")).map_err(cannot_write)?;
    let output = match run_program(&with_files, clients).await {
        Ok(output) => output,
        Err(ProgramError::Run(RunError::Io(error))) if error.kind() == io::ErrorKind::NotFound => {
            let name = program.name();
            let cause = format!("there is no program {name}; install Helm 3 or 4, or set the driver's `program`");
            return Err(failure(Reason::Invalid, &cause));
        }
        Err(error @ (ProgramError::Run(RunError::TimedOut(_)) | ProgramError::ReadKubeconfig(_))) => {
            return Err(failure(Reason::Unreachable, &error.to_string()));
        }
        Err(error) => return Err(failure(Reason::Invalid, &format!("{}: {error}", program.name()))),
    };
    if output.status.success() {
        return Ok(output.stdout);
    }

    let raw = String::from_utf8_lossy(&output.stderr);
    let mut stderr = redact::hide_exactly(&raw, &program.secrets.0);
    for (temporary, original) in with_files.argv.iter().zip(&program.argv).filter(|(word, original)| word != original) {
        stderr = stderr.replace(temporary, original);
    }
    if let Some(clients) = clients {
        stderr = clients.redact(&stderr).await.unwrap_or_default();
    }
    let Some(cause) = error_in(&stderr) else {
        return Err(failure(Reason::Invalid, &format!("Helm ended with {}, and printed no error", output.status)));
    };
    Err(failure(reason_of(error_in(&raw).unwrap_or_default()), cause))
}

async fn run_program(program: &Program, clients: Option<&Clients<'_>>) -> Result<ProcessOutput, ProgramError> {
    let capture = Capture::Separate { max_bytes: MAX_OUTPUT_BYTES };
    if let Some(clients) = clients {
        return clients.run(program, capture).await;
    }
    let _permit = exec::limit::acquire_for_preflight().await;
    let options = RunOptions { timeout: program.timeout, capture, leftovers: Leftovers::Kill };
    Ok(exec::run(program.to_command("/dev/null"), options).await?)
}

/// The error in Helm's stderr, without the warnings before it and the advice after it.
pub fn error_in(stderr: &str) -> Option<&str> {
    let from_error = match stderr.strip_prefix("Error: ") {
        Some(error) => error,
        None => stderr.split_once("\nError: ").map_or(stderr, |(_, error)| error),
    };
    let error = from_error.split("Use --debug flag").next().unwrap_or_default();
    Some(error.trim_start_matches("UPGRADE FAILED: ").trim()).filter(|error| !error.is_empty())
}

/// Whether Helm's error is an outage, a lock, a missing permission, or a mistake in the chart or the settings.
pub fn reason_of(error: &str) -> Reason {
    let error = error.to_lowercase();
    if OUTAGE_PHRASES.iter().any(|phrase| error.contains(phrase)) {
        Reason::Unreachable
    } else if error.contains("another operation (install/upgrade/rollback) is in progress") {
        Reason::Locked
    } else if error.contains("is forbidden: user") {
        Reason::Forbidden
    } else {
        Reason::Invalid
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_found_between_warnings_and_advice() {
        let stderr =
            "WARNING: old\nError: UPGRADE FAILED: bad:\n- line 2\n\nUse --debug flag to render out invalid YAML\n";
        assert_eq!(error_in(stderr), Some("bad:\n- line 2"));
        assert_eq!(error_in("killed\n"), Some("killed"));
        assert_eq!(error_in("\n"), None);
    }
}
