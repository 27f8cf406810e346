//! A small process between the daemon and a program. It keeps the timeout and the exit code, whatever becomes of the daemon.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    process::{Child, Stdio},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{Files, MAX_OUTPUT, Program, cannot_run, command, create, kill_group};
use crate::{domain::upgrade::attempt::Exit, util::redact};

/// How much of the end of a program's output is kept.
const KEPT_BYTES: usize = 4096;
const KEPT_LINES: usize = 40;
/// More is read, so that no secret is cut in two before it is hidden.
const READ_BYTES: u64 = 64 << 10;
const POLL_EVERY: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub program: Program,
    pub files: Files,
    pub tag: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Verdict {
    pub tag: String,
    pub exit: Exit,
}

/// Its input and output are the program's locked files.
pub fn attend(order: &str) -> io::Result<()> {
    let Order { program, files, tag } = serde_json::from_str(order)?;
    let exit = run(&program, &files).unwrap_or_else(cannot_run);
    fs::remove_file(&files.kubeconfig).ok();
    Ok(serde_json::to_writer(create(&files.verdict)?, &Verdict { tag, exit })?)
}

fn run(program: &Program, files: &Files) -> io::Result<Exit> {
    let kubeconfig = serde_json::from_slice(&fs::read(&files.kubeconfig)?)?;
    let (mut log, mut output) = (File::open(&files.locks[1])?, Vec::new());
    let child = command(&program.argv, &program.folder, &files.kubeconfig).stdin(Stdio::inherit()).spawn()?;
    let failure = wait(child, program.timeout, &log)?;
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(READ_BYTES)))?;
    log.take(READ_BYTES).read_to_end(&mut output)?;
    let output = redact::without(&String::from_utf8_lossy(&output), redact::secrets_in(&kubeconfig));
    let lines: Vec<_> = output[output.ceil_char_boundary(output.len().saturating_sub(KEPT_BYTES))..].lines().collect();
    Ok(Exit { failure, output: lines[lines.len().saturating_sub(KEPT_LINES)..].join("\n") })
}

fn wait(mut child: Child, timeout: Duration, log: &File) -> io::Result<Option<String>> {
    let began = Instant::now();
    let why = loop {
        if let Some(status) = child.try_wait()? {
            return Ok((!status.success()).then(|| format!("it ended with {status}")));
        }
        if log.metadata()?.len() > MAX_OUTPUT {
            break format!("it was killed, since its output is over the limit of {} MiB", MAX_OUTPUT >> 20);
        }
        if began.elapsed() >= timeout {
            break format!("it was killed after {}", humantime::format_duration(timeout));
        }
        std::thread::sleep(POLL_EVERY);
    };
    kill_group(child.id());
    child.wait()?;
    Ok(Some(why))
}
