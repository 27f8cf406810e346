//! Runs Helm's commands that only read, and tells from Helm's errors whether waiting can help.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use tempfile::TempDir;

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
const CAPTURE: Capture = Capture::Separate { max_bytes: 64 << 20 };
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
        let output = run("ask Helm for its version", &program).await?;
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

/// Runs Helm without a cluster, and returns its stdout. `purpose` completes "cannot …".
pub async fn run(purpose: &str, program: &Program) -> Result<Vec<u8>, Wait> {
    let run = HelmRun::new(purpose, program)?;
    let _permit = exec::limit::acquire_for_preflight().await;
    let options = RunOptions { timeout: program.timeout, capture: CAPTURE, leftovers: Leftovers::Kill };
    run.stdout_of(exec::run(run.with_files.to_command("/dev/null"), options).await.map_err(ProgramError::Run))
}

/// Like [`run`], with a kubeconfig for the cluster.
pub async fn run_in_cluster(purpose: &str, program: &Program, clients: &Clients<'_>) -> Result<Vec<u8>, Wait> {
    let run = HelmRun::new(purpose, program)?;
    let mut result = clients.run(&run.with_files, CAPTURE).await;
    if let Ok(output) = &mut result
        && !output.status.success()
    {
        output.stderr = clients.redact(&String::from_utf8_lossy(&output.stderr)).await.unwrap_or_default().into();
    }
    run.stdout_of(result)
}

/// One run of Helm, whose files are on disk for as long as this lasts.
struct HelmRun<'a> {
    purpose: &'a str,
    program: &'a Program,
    with_files: Program,
    _folder: TempDir,
}

impl<'a> HelmRun<'a> {
    fn new(purpose: &'a str, program: &'a Program) -> Result<Self, Wait> {
        let cannot_write =
            |error| Wait::new(Reason::Invalid, format!("cannot {purpose}: cannot write a temporary file: {error}"));
        let folder = tempfile::tempdir().map_err(cannot_write)?;
        let with_files = program.write_files(&folder.path().join("files")).map_err(cannot_write)?;
        Ok(Self { purpose, program, with_files, _folder: folder })
    }

    fn stdout_of(&self, result: Result<ProcessOutput, ProgramError>) -> Result<Vec<u8>, Wait> {
        let name = self.program.name();
        let (reason, cause) = match result {
            Ok(output) if output.status.success() => return Ok(output.stdout),
            Ok(output) => self.explain(&output),
            Err(ProgramError::Run(RunError::Io(error))) if error.kind() == io::ErrorKind::NotFound => (
                Reason::Invalid,
                format!("there is no program {name}; install Helm 3 or 4, or set the driver's `program`"),
            ),
            Err(error @ (ProgramError::Run(RunError::TimedOut(_)) | ProgramError::ReadKubeconfig(_))) => {
                (Reason::Unreachable, error.to_string())
            }
            Err(error) => (Reason::Invalid, format!("{name}: {error}")),
        };
        Err(Wait::new(reason, format!("cannot {}: {cause}", self.purpose)))
    }

    /// Helm's error, with the values hidden and the files under their own names.
    fn explain(&self, output: &ProcessOutput) -> (Reason, String) {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let Some(error) = error_in(&stderr) else {
            return (Reason::Invalid, format!("Helm ended with {}, and printed no error", output.status));
        };
        let mut cause = redact::hide_exactly(error, &self.program.secrets.0);
        for (word, original) in self.with_files.argv.iter().zip(&self.program.argv) {
            if word != original {
                cause = cause.replace(word, original);
            }
        }
        (reason_of(error), cause)
    }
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
