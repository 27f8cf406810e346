//! Programs that the fleet file names. There is no shell, so arguments stay as they are.

use std::{
    ffi::OsStr,
    fs::{File, TryLockError},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::sync::oneshot;

use crate::domain::{attempt::Exit, names::AttemptId};

/// How much of the end of a program's output is kept.
const KEPT_BYTES: u64 = 4096;
const KEPT_LINES: usize = 40;
const POLL_EVERY: Duration = Duration::from_millis(50);

/// It gets a process group of its own, and none of our settings.
pub fn command(argv: &[impl AsRef<str>], folder: &Path, kubeconfig: impl AsRef<OsStr>) -> Command {
    let mut words = argv.iter().map(AsRef::as_ref);
    let program = words.next().unwrap_or_default();
    let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
    let inherited = std::env::vars_os().filter(|(name, _)| !name.to_string_lossy().starts_with("FLEETUP_"));
    command.args(words).current_dir(folder).env_clear().envs(inherited).env("KUBECONFIG", kubeconfig);
    command.process_group(0).stdin(Stdio::null());
    command
}

/// Ends all that a program has started.
pub fn kill_group(leader: u32) {
    leader.try_into().ok().and_then(Pid::from_raw).into_iter().for_each(|it| _ = kill_process_group(it, Signal::KILL));
}

/// A program that upgrades a cluster.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    pub argv: Vec<String>,
    pub folder: PathBuf,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It runs, and its end will be heard of.
    Attended,
    /// It runs, but whoever launched it is gone.
    Orphaned,
    Absent,
}

/// They are named for the attempt, so that a daemon which has been restarted finds them.
pub struct Files {
    kubeconfig: PathBuf,
    /// A pipe would break when the daemon ends. The program also inherits a lock on this.
    log: PathBuf,
}

impl Files {
    pub fn of(attempt: &AttemptId) -> Self {
        let [kubeconfig, log] =
            ["kubeconfig", "log"].map(|end| std::env::temp_dir().join(format!("fleetup-{attempt}.{end}")));
        Self { kubeconfig, log }
    }

    pub fn presence(&self) -> Presence {
        let is_held = File::open(&self.log).is_ok_and(|log| matches!(log.try_lock(), Err(TryLockError::WouldBlock)));
        if is_held { Presence::Orphaned } else { Presence::Absent }
    }

    pub fn remove(&self) {
        [&self.kubeconfig, &self.log].into_iter().for_each(|file| _ = std::fs::remove_file(file));
    }
}

impl Program {
    /// The program outlives its actor, and the daemon too: to cut an upgrade short does more harm than to lose sight of it.
    pub fn launch(self, attempt: &AttemptId, kubeconfig: String) -> oneshot::Receiver<Exit> {
        let ((sender, receiver), files) = (oneshot::channel(), Files::of(attempt));
        std::thread::spawn(move || {
            let exit = self.run(&files, &kubeconfig).unwrap_or_else(|error| Exit {
                failure: Some(format!("it cannot be run: {error}")),
                output: String::new(),
            });
            files.remove();
            sender.send(exit).ok();
        });
        receiver
    }

    fn run(&self, files: &Files, kubeconfig: &str) -> io::Result<Exit> {
        let create = |path| File::options().read(true).append(true).create_new(true).mode(0o600).open(path);
        files.remove();
        create(&files.kubeconfig)?.write_all(kubeconfig.as_bytes())?;
        let mut log = create(&files.log)?;
        log.lock()?;
        let child = command(&self.argv, &self.folder, &files.kubeconfig)
            .stdout(log.try_clone()?)
            .stderr(log.try_clone()?)
            .spawn()?;
        let (failure, mut output) = (self.wait(child)?, Vec::new());
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(KEPT_BYTES)))?;
        log.take(KEPT_BYTES).read_to_end(&mut output)?;
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().collect();
        Ok(Exit { failure, output: lines[lines.len().saturating_sub(KEPT_LINES)..].join("\n") })
    }

    fn wait(&self, mut child: Child) -> io::Result<Option<String>> {
        let began = Instant::now();
        while began.elapsed() < self.timeout {
            match child.try_wait()? {
                Some(status) => return Ok((!status.success()).then(|| format!("it ended with {status}"))),
                None => std::thread::sleep(POLL_EVERY),
            }
        }
        kill_group(child.id());
        child.wait()?;
        Ok(Some(format!("it was killed after {}", humantime::format_duration(self.timeout))))
    }
}
