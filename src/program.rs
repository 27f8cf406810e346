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

use crate::domain::{
    attempt::Exit,
    names::{ClusterName, StoreId},
};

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

/// They are named for the cluster, so that a later daemon and a later attempt find them.
pub struct Files {
    kubeconfig: PathBuf,
    /// The program has this open and locked, as its empty input and under its output. Scripts redirect one or the other.
    locks: [PathBuf; 2],
}

impl Files {
    pub fn of(store: &StoreId, cluster: &ClusterName) -> Self {
        let path = |end| std::env::temp_dir().join(format!("fleetup-{store}-{cluster}.{end}"));
        Self { kubeconfig: path("kubeconfig"), locks: ["in", "out"].map(path) }
    }

    pub fn presence(&self) -> Presence {
        let is_held =
            |path| File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        if self.locks.iter().any(is_held) { Presence::Orphaned } else { Presence::Absent }
    }

    /// The locks of a program that still runs stay, to keep the next from starting beside it.
    pub fn abandon(&self) {
        match self.presence() {
            Presence::Orphaned => drop(std::fs::remove_file(&self.kubeconfig)),
            Presence::Attended | Presence::Absent => self.remove(),
        }
    }

    fn remove(&self) {
        self.locks.iter().chain([&self.kubeconfig]).for_each(|file| _ = std::fs::remove_file(file));
    }
}

impl Program {
    /// The program outlives its actor, and the daemon too: to cut an upgrade short does more harm than to lose sight of it.
    pub fn launch(self, files: Files, kubeconfig: String) -> oneshot::Receiver<Exit> {
        let (sender, receiver) = oneshot::channel();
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
        // A pipe would break when the daemon ends.
        let (input, mut log) = (create(&files.locks[0])?, create(&files.locks[1])?);
        input.lock().and_then(|()| log.lock())?;
        let mut command = command(&self.argv, &self.folder, &files.kubeconfig);
        let child = command.stdin(input).stdout(log.try_clone()?).stderr(log.try_clone()?).spawn()?;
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
