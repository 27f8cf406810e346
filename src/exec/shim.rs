//! The shim: a small process between the daemon and a launched program. It enforces the program's timeout and records
//! its exit, whatever becomes of the daemon.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    process::Stdio,
};

use serde::{Deserialize, Serialize};

use super::{
    Capture, LaunchFiles, Leftovers, Program, RunError, RunOptions, Secrets, StdoutMode,
    detached::{create_private, failed_to_run},
    run_blocking,
};
use crate::{
    domain::upgrade::attempt::{CapturedOutput, ProgramExit},
    util::redact,
};

/// How much of the end of a program's output is stored.
const MAX_STORED_BYTES: usize = 4096;
const MAX_STORED_LINES: usize = 40;
/// More is read than is stored, so that no secret is cut in two before redaction.
const MAX_READ_BYTES: u64 = 64 << 10;

/// The argument of the hidden command `fleetup attend`.
#[derive(Serialize, Deserialize)]
pub(super) struct ShimRequest {
    pub program: Program,
    pub files: LaunchFiles,
    pub tag: String,
}

/// How a program has exited, as the shim leaves it for any daemon to read.
#[derive(Serialize, Deserialize)]
pub(super) struct ShimResult {
    pub tag: String,
    pub exit: ProgramExit,
}

/// The shim's main function. The shim's own stdin, stdout and stderr are the program's locked files.
pub fn attend(request: &str) -> io::Result<()> {
    let ShimRequest { program, files, tag } = serde_json::from_str(request)?;
    let exit = run_program(&program, &files).unwrap_or_else(|error| failed_to_run(&error));
    files.remove_secrets();
    Ok(serde_json::to_writer(create_private(&files.result)?, &ShimResult { tag, exit })?)
}

fn run_program(program: &Program, files: &LaunchFiles) -> io::Result<ProgramExit> {
    let kubeconfig = serde_json::from_slice(&fs::read(&files.kubeconfig)?)?;
    let Secrets(own_secrets) = serde_json::from_slice(&fs::read(&files.secrets)?)?;
    let secrets = redact::secrets_in(&kubeconfig);
    let output = File::open(files.output())?;
    let mut command = program.to_command(&files.kubeconfig);
    command.stdin(Stdio::inherit());
    let mut watched = vec![output.try_clone()?];
    let mut stdout = None;
    match program.stdout {
        StdoutMode::Combined => {}
        StdoutMode::Discarded => {
            command.stdout(Stdio::null());
        }
        StdoutMode::Separate => {
            let file = create_private(&files.stdout)?;
            command.stdout(file.try_clone()?);
            watched.push(file.try_clone()?);
            stdout = Some(file);
        }
    }
    let capture = Capture::Files { files: watched, grace_period: program.grace_period };
    let options = RunOptions { timeout: program.timeout, capture, leftovers: Leftovers::Keep };
    let failure = match run_blocking(command, options) {
        Ok(exited) if exited.status.success() => None,
        Ok(exited) => Some(format!("the program ended with {}", exited.status)),
        Err(RunError::TimedOut(after)) => {
            Some(format!("the program was killed after {}", humantime::format_duration(after)))
        }
        Err(error @ RunError::OutputTooLarge { .. }) => Some(format!("{error}, so the program was killed")),
        Err(RunError::Io(error)) => return Err(error),
    };
    let stdout = stdout.map(read_tail).transpose()?.map(|bytes| CapturedOutput::new(&bytes, &secrets));
    Ok(ProgramExit { failure, output: redacted_tail(output, &own_secrets, &secrets)?, stdout })
}

fn read_tail(mut output: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(MAX_READ_BYTES)))?;
    output.take(MAX_READ_BYTES).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn redacted_tail(output: File, own_secrets: &[String], secrets: &[&str]) -> io::Result<String> {
    let bytes = read_tail(output)?;
    let text = redact::hide_exactly(&String::from_utf8_lossy(&bytes), own_secrets);
    let text = redact::hide_secrets(&text, secrets.iter().copied());
    let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_STORED_BYTES));
    let lines: Vec<_> = text[start..].lines().collect();
    Ok(lines[lines.len().saturating_sub(MAX_STORED_LINES)..].join("\n"))
}
