//! Programs that the fleet file names. There is no shell, so arguments stay as they are.

pub mod shim;

use std::{
    ffi::OsStr,
    fs::{File, TryLockError},
    io::{self, Write},
    os::unix::{
        fs::{MetadataExt, OpenOptionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use self::shim::{Order, Verdict};
use crate::domain::{
    types::names::{ClusterName, StoreId},
    upgrade::attempt::Exit,
};

/// A program that prints more than this is ended.
pub const MAX_OUTPUT: u64 = 64 << 20;

/// The variables that hold API tokens.
static SECRET_VARIABLES: OnceLock<Vec<String>> = OnceLock::new();

pub fn withhold(variables: Vec<String>) {
    SECRET_VARIABLES.set(variables).ok();
}

/// Keeps our settings, and with them the way into the store, from a program.
pub fn withhold_settings(command: &mut Command) {
    let is_ours = |name: &str| name.starts_with("FLEETUP_") || name == "PGPASSWORD";
    std::env::vars_os()
        .filter(|(name, _)| is_ours(&name.to_string_lossy()))
        .for_each(|(name, _)| _ = command.env_remove(name));
    SECRET_VARIABLES.get().into_iter().flatten().for_each(|name| _ = command.env_remove(name));
}

/// It gets a process group of its own, and none of our settings.
pub fn command(argv: &[impl AsRef<str>], folder: &Path, kubeconfig: impl AsRef<OsStr>) -> Command {
    let mut words = argv.iter().map(AsRef::as_ref);
    let program = words.next().unwrap_or_default();
    let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
    withhold_settings(command.args(words).current_dir(folder).env("KUBECONFIG", kubeconfig));
    command.process_group(0).stdin(Stdio::null());
    command
}

/// Ends all that a program has started.
pub fn kill_group(leader: u32) {
    leader.try_into().ok().and_then(Pid::from_raw).into_iter().for_each(|it| _ = kill_process_group(it, Signal::KILL));
}

/// Ends a process group when it is dropped, unless the leader's id has been taken out.
pub struct Group(pub Option<u32>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(kill_group);
    }
}

/// A program that upgrades a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
    /// It was launched on another machine, and may still run.
    Unknown,
    Absent,
}

/// They are named for the cluster, so that a later daemon and a later attempt find them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Files {
    kubeconfig: PathBuf,
    /// Says which launch they are of. Those of one that another machine has seen to its end stay behind.
    tag: PathBuf,
    /// The warden writes it as its last act.
    verdict: PathBuf,
    /// The program has this open and locked, as its empty input and under its output. Scripts redirect one or the other.
    locks: [PathBuf; 2],
}

impl Files {
    pub fn of(store: &StoreId, cluster: &ClusterName) -> Self {
        let path = |end| std::env::temp_dir().join(format!("fleetup-{store}-{cluster}.{end}"));
        Self { kubeconfig: path("kubeconfig"), tag: path("tag"), verdict: path("exit"), locks: ["in", "out"].map(path) }
    }

    pub fn presence(&self) -> Presence {
        let is_held =
            |path| File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        if self.locks.iter().any(is_held) { Presence::Orphaned } else { Presence::Absent }
    }

    pub fn are_of(&self, tag: &str) -> bool {
        open_own(&self.tag).and_then(|file| io::read_to_string(file).ok()).is_some_and(|own| own == tag)
    }

    /// How the program ended that was launched under this tag.
    pub fn exit(&self, tag: &str) -> Option<Exit> {
        let verdict: Verdict = serde_json::from_reader(open_own(&self.verdict)?).ok()?;
        (verdict.tag == tag).then_some(verdict.exit)
    }

    /// The locks of a program that still runs stay, to keep the next from starting beside it.
    pub fn abandon(&self) {
        match self.presence() {
            Presence::Orphaned => drop(std::fs::remove_file(&self.kubeconfig)),
            Presence::Attended | Presence::Unknown | Presence::Absent => self.remove(),
        }
    }

    pub fn remove(&self) {
        self.locks
            .iter()
            .chain([&self.kubeconfig, &self.verdict, &self.tag])
            .for_each(|file| _ = std::fs::remove_file(file));
    }
}

impl Program {
    /// The program outlives its actor, and the daemon too: to cut an upgrade short does more harm than to lose sight of it.
    pub fn launch(self, files: Files, tag: String, kubeconfig: String) -> oneshot::Receiver<Exit> {
        let (sender, receiver) = oneshot::channel();
        let order = Order { program: self, files, tag };
        // With no verdict the sender is dropped: the warden has died, and the program may not have.
        std::thread::spawn(move || {
            run(&order, &kubeconfig).unwrap_or_else(|error| Some(cannot_run(error))).map(|it| sender.send(it))
        });
        receiver
    }
}

fn cannot_run(error: io::Error) -> Exit {
    Exit { failure: Some(format!("it cannot be run: {error}")), output: String::new() }
}

/// The folder is everyone's.
fn open_own(path: &Path) -> Option<File> {
    File::open(path).ok().filter(|file| file.metadata().is_ok_and(|it| it.uid() == rustix::process::geteuid().as_raw()))
}

fn create(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create_new(true).mode(0o600).open(path)
}

fn run(order: &Order, kubeconfig: &str) -> io::Result<Option<Exit>> {
    let Order { files, tag, .. } = order;
    files.remove();
    create(&files.tag)?.write_all(tag.as_bytes())?;
    create(&files.kubeconfig)?.write_all(kubeconfig.as_bytes())?;
    // A pipe would break when the daemon ends.
    let (input, log) = (create(&files.locks[0])?, create(&files.locks[1])?);
    input.lock().and_then(|()| log.lock())?;
    // This path leads to the running binary even after a new one has been installed.
    let mut warden = Command::new("/proc/self/exe");
    withhold_settings(warden.arg0("fleetup").args(["attend", &serde_json::to_string(order)?]).process_group(0));
    warden.stdin(input).stdout(log.try_clone()?).stderr(log).status().map(|_| files.exit(tag))
}
