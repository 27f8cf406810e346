//! Keeps fleetup's settings and secrets out of the environment of the programs that it runs.

use std::{
    ffi::OsStr,
    process::{Command, Stdio},
    sync::OnceLock,
};

/// The names of the environment variables that hold fleetup's API tokens.
static SECRET_VARIABLES: OnceLock<Vec<String>> = OnceLock::new();

/// Names more environment variables that no program may inherit. Only the first call counts.
pub fn withhold_variables(variables: Vec<String>) {
    SECRET_VARIABLES.set(variables).ok();
}

/// A command with no input. It inherits none of fleetup's settings, because those give access to the store.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        if name.to_string_lossy().starts_with("FLEETUP_") || name == "PGPASSWORD" {
            command.env_remove(name);
        }
    }
    for name in SECRET_VARIABLES.get().into_iter().flatten() {
        command.env_remove(name);
    }
    command.stdin(Stdio::null());
    command
}
