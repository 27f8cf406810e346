//! Programs that outlive the daemon: launching one under a shim, and finding it again through its files.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::{
        fs::{MetadataExt, OpenOptionsExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::{
    Program, command,
    limit::ProgramPermit,
    shim::{ShimRequest, ShimResult},
};
use crate::domain::{
    types::names::{ClusterName, StoreId, TargetName, UpgradeId, short_hash},
    upgrade::attempt::ProgramExit,
};

/// Whether a launched program is still running, as far as this daemon can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProgramPresence {
    /// The program is running, and this daemon will learn how it exits.
    Supervised,
    /// The program is running, but the daemon that launched it is gone.
    Orphaned,
    /// The program was launched on another machine, and may still be running.
    Unknown,
    /// No program is running.
    Absent,
}

/// The temporary files of a launched program. A running shim shares this format with a newer daemon.
#[derive(Clone, Serialize, Deserialize)]
pub struct LaunchFiles {
    pub(super) kubeconfig: PathBuf,
    /// See [`Program::secrets`].
    pub(super) secrets: PathBuf,
    /// The folder for [`Program::files`].
    program_files: PathBuf,
    /// Used with [`super::StdoutMode::Separate`].
    pub(super) stdout: PathBuf,
    /// Names the launch that the files belong to. They stay behind when another machine has finished the attempt.
    tag: PathBuf,
    /// The shim writes a [`ShimResult`] here as its last act.
    #[serde(rename = "verdict")]
    pub(super) result: PathBuf,
    /// The program's empty stdin, and its output. The program holds both open and locked, since a script may redirect
    /// either.
    locks: [PathBuf; 2],
}

impl LaunchFiles {
    /// The files are named for the target, so that a later daemon and a later attempt find them.
    /// `target` is `None` for the cluster itself.
    pub fn new(store: &StoreId, cluster: &ClusterName, target: Option<&TargetName>) -> Self {
        let stem = match target {
            // No cluster's name has a `+`.
            Some(target) => format!("fleetup-{store}-{cluster}+{}", short_hash(target.as_str())),
            None => format!("fleetup-{store}-{cluster}"),
        };
        let path = |extension| std::env::temp_dir().join(format!("{stem}.{extension}"));
        Self {
            kubeconfig: path("kubeconfig"),
            secrets: path("secrets"),
            program_files: path("files"),
            stdout: path("stdout"),
            tag: path("tag"),
            result: path("exit"),
            locks: ["in", "out"].map(path),
        }
    }

    /// The files of one hook of one upgrade.
    pub fn for_hook(store: &StoreId, upgrade: &UpgradeId, hook: &str) -> Self {
        let UpgradeId { rollout, cluster, target } = upgrade;
        Self::new(store, cluster, Some(&format!("{target} {rollout} {hook}").as_str().into()))
    }

    fn input(&self) -> &Path {
        &self.locks[0]
    }

    pub(super) fn output(&self) -> &Path {
        &self.locks[1]
    }

    /// `Orphaned` while any process holds the locks, and otherwise `Absent`.
    pub fn presence(&self) -> ProgramPresence {
        let is_locked =
            |path| File::open(path).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)));
        if self.locks.iter().any(is_locked) { ProgramPresence::Orphaned } else { ProgramPresence::Absent }
    }

    /// Whether the files on this machine belong to the launch with this tag.
    pub fn has_tag(&self, tag: &str) -> bool {
        open_if_owned(&self.tag).and_then(|file| io::read_to_string(file).ok()).is_some_and(|found| found == tag)
    }

    /// How the program that was launched with this tag has exited, if it has.
    pub fn exit(&self, tag: &str) -> Option<ProgramExit> {
        let result: ShimResult = serde_json::from_reader(open_if_owned(&self.result)?).ok()?;
        (result.tag == tag).then_some(result.exit)
    }

    /// When the shim recorded the exit, which may be long before a daemon reads it.
    pub fn exited_at(&self) -> Option<Timestamp> {
        self.result.metadata().ok()?.modified().ok()?.try_into().ok()
    }

    /// Removes the files, except the locks of a running program, which keep a second program from starting beside it.
    pub fn abandon(&self) {
        match self.presence() {
            ProgramPresence::Orphaned => drop(fs::remove_file(&self.kubeconfig)),
            ProgramPresence::Supervised | ProgramPresence::Unknown | ProgramPresence::Absent => self.remove(),
        }
    }

    pub(super) fn remove_secrets(&self) {
        fs::remove_file(&self.kubeconfig).ok();
        fs::remove_file(&self.secrets).ok();
        fs::remove_dir_all(&self.program_files).ok();
    }

    pub fn remove(&self) {
        self.remove_secrets();
        for path in self.locks.iter().chain([&self.stdout, &self.result, &self.tag]) {
            fs::remove_file(path).ok();
        }
    }
}

impl Program {
    /// Starts the program under a shim. The program outlives its actor and the daemon, because cutting an upgrade
    /// short does more harm than losing track of it. `permit` is kept until the program has exited.
    pub fn launch(
        self,
        files: LaunchFiles,
        tag: String,
        kubeconfig: String,
        permit: Option<ProgramPermit>,
    ) -> oneshot::Receiver<ProgramExit> {
        let (sender, receiver) = oneshot::channel();
        let request = ShimRequest { program: self, files, tag };
        std::thread::spawn(move || {
            let exit = run_shim(&request, &kubeconfig).unwrap_or_else(|error| Some(failed_to_run(&error)));
            drop(permit);
            // With no result the sender is dropped: the shim has died, and the program may still be running.
            if let Some(exit) = exit {
                sender.send(exit).ok();
            }
        });
        receiver
    }
}

pub(super) fn failed_to_run(error: &io::Error) -> ProgramExit {
    ProgramExit { failure: Some(format!("the program cannot be run: {error}")), output: String::new(), stdout: None }
}

/// Any user can write to the temporary folder, so another user's file is ignored.
fn open_if_owned(path: &Path) -> Option<File> {
    let file = File::open(path).ok()?;
    (file.metadata().ok()?.uid() == rustix::process::geteuid().as_raw()).then_some(file)
}

pub(super) fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).append(true).create_new(true).mode(0o600).open(path)
}

/// Blocks until the shim has exited. The shim must outlive the daemon, so it is not run by [`super::run`], which could
/// kill it.
fn run_shim(request: &ShimRequest, kubeconfig: &str) -> io::Result<Option<ProgramExit>> {
    let ShimRequest { program, files, tag } = request;
    files.remove();
    create_private(&files.tag)?.write_all(tag.as_bytes())?;
    create_private(&files.kubeconfig)?.write_all(kubeconfig.as_bytes())?;
    serde_json::to_writer(create_private(&files.secrets)?, &program.secrets)?;
    let request =
        ShimRequest { program: program.write_files(&files.program_files)?, files: files.clone(), tag: tag.clone() };
    // Input and output are files, because a pipe would break when the daemon ends.
    let input = create_private(files.input())?;
    let output = create_private(files.output())?;
    input.lock()?;
    output.lock()?;
    // This path leads to the running binary even after a new binary has been installed.
    let mut shim = command("/proc/self/exe");
    shim.arg0("fleetup").args(["attend", &serde_json::to_string(&request)?]).process_group(0);
    shim.stdin(input).stdout(output.try_clone()?).stderr(output).status()?;
    Ok(files.exit(tag))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_target_of_a_cluster_has_files_of_its_own() {
        let result = |target: Option<&str>| {
            LaunchFiles::new(&"store".into(), &"eu".into(), target.map(TargetName::from).as_ref()).result
        };
        assert!(result(None).ends_with("fleetup-store-eu.exit"));
        assert_ne!(result(Some("release/shop/cart")), result(None));
        assert_ne!(result(Some("release/shop/cart")), result(Some("release/shop/search")));
    }
}
