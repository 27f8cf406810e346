//! The process runner: starts a program, limits its time and its output, and kills its process group.

use std::{
    fs::File,
    io,
    pin::pin,
    process::{Command, ExitStatus, Stdio},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    net::unix::pipe,
    process::Child,
    time::{sleep, timeout},
};

/// With [`Capture::Combined`] and [`Capture::Files`], a program that prints more than this is killed.
const MAX_OUTPUT_BYTES: u64 = 64 << 20;
/// How much of the end of combined output is kept. Less is shown, so that no secret is cut in two before redaction.
const TAIL_BYTES: usize = 64 << 10;
/// How long output may take to arrive after the exit. A process that the program started can keep a pipe open.
const LATE_OUTPUT_TIMEOUT: Duration = Duration::from_millis(200);
const FILE_SIZE_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// How to run a program.
pub struct RunOptions {
    /// `Duration::MAX` means no limit.
    pub timeout: Duration,
    pub capture: Capture,
    pub leftovers: Leftovers,
}

/// Where a program's stdout and stderr go.
pub enum Capture {
    /// Both streams are returned whole. A program that prints more than `max_bytes` to either is killed.
    Separate { max_bytes: u64 },
    /// Both streams go to one pipe, and the end of the output is returned as `stdout`.
    Combined,
    /// The program's streams already lead to these files, and only their sizes are watched. Before the program is
    /// killed, it gets SIGTERM and `grace_period`, unless that is zero.
    Files { files: Vec<File>, grace_period: Duration },
}

/// What happens to the other processes in a program's group after the program has exited by itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftovers {
    Kill,
    Keep,
}

/// Why a program did not run to its exit.
#[derive(Debug, thiserror::Error)]
pub enum RunError {
    /// The program could not be started or waited for.
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the program did not end within {}", humantime::format_duration(*.0))]
    TimedOut(Duration),
    #[error("the program's output is over the limit of {} MiB", .max_bytes >> 20)]
    OutputTooLarge { max_bytes: u64 },
}

/// The exit status of a program, and its output as [`Capture`] asked for it. The output is not redacted.
pub struct ProcessOutput {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

/// Kills a process group when dropped, so that a cancelled run leaves no process behind.
struct GroupKiller(Option<Pid>);

impl GroupKiller {
    fn new(leader: &Child) -> Self {
        Self(leader.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)))
    }

    fn terminate(&self) {
        if let Some(leader) = self.0 {
            kill_process_group(leader, Signal::TERM).ok();
        }
    }

    fn after_exit(mut self, leftovers: Leftovers) {
        if leftovers == Leftovers::Keep {
            self.0 = None;
        }
    }
}

impl Drop for GroupKiller {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            kill_process_group(leader, Signal::KILL).ok();
        }
    }
}

/// Runs a program until it exits. If the program leads a process group, the group is killed on any error, and when the
/// future is dropped.
pub async fn run(command: Command, options: RunOptions) -> Result<ProcessOutput, RunError> {
    let RunOptions { timeout, capture, leftovers } = options;
    let mut command = tokio::process::Command::from(command);
    command.kill_on_drop(true);
    match capture {
        Capture::Separate { max_bytes } => {
            let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
            let group = GroupKiller::new(&child);
            let output = within(timeout, wait_reading_both(&mut child, max_bytes)).await?;
            group.after_exit(leftovers);
            Ok(output)
        }
        Capture::Combined => {
            let (reader, writer) = io::pipe()?;
            let mut tail = OutputTail::new(reader)?;
            let mut child = command.stdout(writer.try_clone()?).stderr(writer).spawn()?;
            // The command holds the pipe's writing end, which would keep the pipe from ever closing.
            drop(command);
            let group = GroupKiller::new(&child);
            let status = within(timeout, wait_reading_tail(&mut child, &mut tail)).await?;
            group.after_exit(leftovers);
            within(LATE_OUTPUT_TIMEOUT, tail.read_to_end()).await.ok();
            Ok(ProcessOutput { status, stdout: tail.bytes, stderr: Vec::new() })
        }
        Capture::Files { files, grace_period } => {
            let mut child = command.spawn()?;
            let group = GroupKiller::new(&child);
            match within(timeout, wait_watching_size(&mut child, &files)).await {
                Ok(status) => {
                    group.after_exit(leftovers);
                    Ok(ProcessOutput { status, stdout: Vec::new(), stderr: Vec::new() })
                }
                Err(error) => {
                    if !grace_period.is_zero() {
                        group.terminate();
                        tokio::time::timeout(grace_period, child.wait()).await.ok();
                    }
                    drop(group);
                    // The caller reads the file next, so the program must have stopped writing to it.
                    child.wait().await?;
                    Err(error)
                }
            }
        }
    }
}

/// [`run`], for code that is not async. It uses a new thread, because one runtime cannot be started inside another.
pub fn run_blocking(command: Command, options: RunOptions) -> Result<ProcessOutput, RunError> {
    let thread = std::thread::Builder::new().spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(run(command, options))
    })?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, RunError>>) -> Result<T, RunError> {
    timeout(limit, work).await.unwrap_or(Err(RunError::TimedOut(limit)))
}

/// Waits for the exit and for the end of stdout, but only briefly for the end of stderr.
async fn wait_reading_both(child: &mut Child, max_bytes: u64) -> Result<ProcessOutput, RunError> {
    let mut read_stderr = pin!(read_all(child.stderr.take(), max_bytes));
    let mut finish = pin!(async {
        let stdout = read_all(child.stdout.take(), max_bytes).await?;
        Ok::<_, RunError>(ProcessOutput { status: child.wait().await?, stdout, stderr: Vec::new() })
    });
    tokio::select! {
        stderr = &mut read_stderr => {
            let stderr = stderr?;
            Ok(ProcessOutput { stderr, ..finish.await? })
        }
        output = &mut finish => {
            let output = output?;
            let stderr = timeout(LATE_OUTPUT_TIMEOUT, read_stderr).await.unwrap_or(Ok(Vec::new()))?;
            Ok(ProcessOutput { stderr, ..output })
        }
    }
}

async fn read_all(pipe: Option<impl AsyncRead + Unpin>, max_bytes: u64) -> Result<Vec<u8>, RunError> {
    let mut bytes = Vec::new();
    if let Some(pipe) = pipe {
        pipe.take(max_bytes.saturating_add(1)).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 > max_bytes {
        return Err(RunError::OutputTooLarge { max_bytes });
    }
    Ok(bytes)
}

async fn wait_reading_tail(child: &mut Child, tail: &mut OutputTail) -> Result<ExitStatus, RunError> {
    tokio::select! {
        status = child.wait() => Ok(status?),
        read = tail.read_to_end() => {
            read?;
            Ok(child.wait().await?)
        }
    }
}

async fn wait_watching_size(child: &mut Child, files: &[File]) -> Result<ExitStatus, RunError> {
    loop {
        tokio::select! {
            biased;
            status = child.wait() => return Ok(status?),
            () = sleep(FILE_SIZE_POLL_INTERVAL) => {}
        }
        for file in files {
            if file.metadata()?.len() > MAX_OUTPUT_BYTES {
                return Err(RunError::OutputTooLarge { max_bytes: MAX_OUTPUT_BYTES });
            }
        }
    }
}

/// The last bytes that were read from a pipe.
struct OutputTail {
    pipe: pipe::Receiver,
    bytes: Vec<u8>,
    total_bytes: u64,
}

impl OutputTail {
    fn new(reader: io::PipeReader) -> io::Result<Self> {
        Ok(Self { pipe: pipe::Receiver::from_owned_fd(reader.into())?, bytes: Vec::new(), total_bytes: 0 })
    }

    /// Ends when every writer has closed the pipe, and fails when they print too much. Cancelling loses no output.
    async fn read_to_end(&mut self) -> Result<(), RunError> {
        while self.pipe.readable().await.is_ok() {
            let mut chunk = [0; 8192];
            let count = match self.pipe.try_read(&mut chunk) {
                Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                    continue;
                }
                Ok(0) | Err(_) => break,
                Ok(count) => count,
            };
            self.bytes.extend_from_slice(&chunk[..count]);
            self.total_bytes += count as u64;
            if self.total_bytes > MAX_OUTPUT_BYTES {
                return Err(RunError::OutputTooLarge { max_bytes: MAX_OUTPUT_BYTES });
            }
            if self.bytes.len() > 2 * TAIL_BYTES {
                self.bytes.drain(..self.bytes.len() - TAIL_BYTES);
            }
            // A program that prints without end must not take over the thread.
            tokio::task::yield_now().await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;

    use super::*;

    fn run_script(script: &str, capture: Capture, timeout: Duration) -> Result<ProcessOutput, RunError> {
        let mut command = Command::new("sh");
        command.args(["-c", script]).process_group(0);
        run_blocking(command, RunOptions { timeout, capture, leftovers: Leftovers::Kill })
    }

    #[test]
    fn output_is_captured_separately_or_combined() {
        let script = "echo out; echo err >&2; exit 3";
        let separate = run_script(script, Capture::Separate { max_bytes: 4 }, Duration::MAX).unwrap();
        assert_eq!(separate.status.code(), Some(3));
        assert_eq!(separate.stdout, b"out\n");
        assert_eq!(separate.stderr, b"err\n");
        assert_eq!(run_script(script, Capture::Combined, Duration::MAX).unwrap().stdout, b"out\nerr\n");
    }

    #[test]
    fn a_program_is_killed_at_its_timeout_however_its_output_is_captured() {
        let files = Capture::Files { files: vec![tempfile::tempfile().unwrap()], grace_period: Duration::ZERO };
        for capture in [Capture::Separate { max_bytes: 4 }, Capture::Combined, files] {
            let result = run_script("sleep 600", capture, Duration::from_millis(20));
            assert!(matches!(result, Err(RunError::TimedOut(_))));
        }
    }

    #[test]
    fn a_program_with_a_grace_period_can_clean_up_at_its_timeout() {
        let folder = tempfile::tempdir().unwrap();
        let marker = folder.path().join("terminated");
        let script = format!("trap 'touch {}; exit' TERM; sleep 600 & wait", marker.display());
        let capture = Capture::Files { files: Vec::new(), grace_period: Duration::from_secs(60) };
        assert!(matches!(run_script(&script, capture, Duration::from_secs(2)), Err(RunError::TimedOut(_))));
        assert!(marker.exists());
    }

    #[test]
    fn a_program_is_killed_when_its_output_passes_the_limit() {
        let result = run_script("echo 12345; sleep 600", Capture::Separate { max_bytes: 4 }, Duration::MAX);
        assert!(matches!(result, Err(RunError::OutputTooLarge { max_bytes: 4 })));
    }
}
