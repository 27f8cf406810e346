//! Runs other programs. There is no shell, so arguments stay as they are.

mod detached;
mod environment;
pub mod limit;
mod locate;
mod process;
pub mod shim;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fmt, fs, io,
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::{
    detached::{LaunchFiles, ProgramPresence},
    environment::{command, withhold_variables},
    process::{Capture, Leftovers, ProcessOutput, RunError, RunOptions, run, run_blocking},
};

/// A program that a driver or a check runs against a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    /// The working directory. A relative path in `argv[0]` starts here too.
    pub folder: PathBuf,
    pub timeout: Duration,
    /// Variables to set, or to remove if the value is `None`. The shim's arguments show them, so they hold no secret.
    pub env: BTreeMap<String, Option<String>>,
    /// Whether the program counts toward the setting `max_programs`. See [`limit`].
    pub is_limited: bool,
    /// For a launched program: what becomes of its stdout.
    pub stdout: StdoutMode,
    /// For a launched program: the time between SIGTERM at its timeout, and SIGKILL. With zero there is no SIGTERM.
    pub grace_period: Duration,
    /// For a launched program: more text to hide in its output, besides the kubeconfig's secrets.
    #[serde(skip)]
    pub secrets: Secrets,
    /// See [`Self::write_files`].
    #[serde(skip)]
    pub files: Vec<ProgramFile>,
    /// For a driver that launches several programs in one direction: which of them this is.
    pub step: Option<String>,
}

/// Data that a program reads from a private, temporary file.
#[derive(Clone, PartialEq)]
pub struct ProgramFile {
    /// The word of `argv` that stands for the file's path, also in the history.
    pub argument: String,
    pub content: Arc<[u8]>,
}

impl fmt::Debug for ProgramFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.argument.fmt(f)
    }
}

/// What becomes of a launched program's stdout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StdoutMode {
    /// It is mixed with stderr, in the exit's `output`.
    Combined,
    /// It is returned as the exit's `stdout`, and `output` has only stderr.
    Separate,
    Discarded,
}

/// Text that must be neither stored nor shown.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets(pub Vec<String>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} secrets", self.0.len())
    }
}

impl Program {
    /// A program that is not limited, inherits the environment, and whose streams are combined.
    pub fn new(argv: Vec<String>, folder: impl Into<PathBuf>, timeout: Duration) -> Self {
        Self {
            argv,
            folder: folder.into(),
            timeout,
            env: BTreeMap::new(),
            is_limited: false,
            stdout: StdoutMode::Combined,
            grace_period: Duration::ZERO,
            secrets: Secrets::default(),
            files: Vec::new(),
            step: None,
        }
    }

    /// Writes the program's files into a new folder, and returns the program with their paths in `argv`.
    pub fn write_files(&self, folder: &Path) -> io::Result<Self> {
        let mut program = self.clone();
        if !self.files.is_empty() {
            fs::DirBuilder::new().mode(0o700).create(folder)?;
        }
        for (index, ProgramFile { argument, content }) in self.files.iter().enumerate() {
            let extension = Path::new(argument).extension().unwrap_or_default();
            let path = folder.join(format!("file-{index:03}")).with_extension(extension);
            fs::write(&path, content)?;
            for word in program.argv.iter_mut().filter(|word| *word == argument) {
                *word = path.to_string_lossy().into_owned();
            }
        }
        Ok(program)
    }

    /// The first word of `argv`.
    pub fn name(&self) -> &str {
        self.argv.first().map_or("", String::as_str)
    }

    /// A command that runs the program in a process group of its own, with `KUBECONFIG` set.
    pub fn to_command(&self, kubeconfig: impl AsRef<OsStr>) -> Command {
        let name = self.name();
        let mut command = command(if name.contains('/') { self.folder.join(name) } else { name.into() });
        command.args(self.argv.iter().skip(1)).current_dir(&self.folder).env("KUBECONFIG", kubeconfig).process_group(0);
        for (name, value) in &self.env {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command
    }
}
