//! The source `command`: a program that prints one version on each line.

use std::{path::Path, process::Stdio, time::Duration};

use super::{CommandSource, error::SourceError, url::releases_in_lines};
use crate::{
    domain::follow::Listing,
    exec::{self, Capture, Leftovers, Program, RunOptions},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_mins(1);
const MAX_OUTPUT_BYTES: u64 = 8 << 20;

pub async fn read(source: &CommandSource, folder: &Path) -> Result<Listing, SourceError> {
    let timeout = source.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
    let program = Program::new(source.run.clone(), folder, timeout);
    // The program belongs to no cluster, so it keeps the daemon's own kubeconfig.
    let mut command = program.to_command(std::env::var_os("KUBECONFIG").unwrap_or_default());
    command.stdin(Stdio::null());
    let capture = Capture::Separate { max_bytes: MAX_OUTPUT_BYTES };
    let output = exec::run(command, RunOptions { timeout, capture, leftovers: Leftovers::Kill }).await?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let stderr = stderr.trim().lines().next_back().unwrap_or("it printed no error").to_owned();
        return Err(SourceError::Exit { status: output.status, stderr });
    }
    Ok(Listing { releases: releases_in_lines(&output.stdout), ..Listing::default() })
}
