//! Runs other programs. There is no shell, so arguments stay as they are.

mod detached;
mod environment;
mod process;
pub mod shim;

use std::{ffi::OsStr, os::unix::process::CommandExt, path::PathBuf, process::Command, time::Duration};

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
}

impl Program {
    /// The first word of `argv`.
    pub fn name(&self) -> &str {
        self.argv.first().map_or("", String::as_str)
    }

    /// A command that runs the program in a process group of its own, with `KUBECONFIG` set.
    pub fn to_command(&self, kubeconfig: impl AsRef<OsStr>) -> Command {
        let name = self.name();
        let mut command = command(if name.contains('/') { self.folder.join(name) } else { name.into() });
        command.args(self.argv.iter().skip(1)).current_dir(&self.folder).env("KUBECONFIG", kubeconfig).process_group(0);
        command
    }
}
