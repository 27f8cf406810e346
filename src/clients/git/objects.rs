//! Reads the objects of a clone through one `git cat-file`, because a process for each file would be too many.

use std::{io, process::Stdio, time::Duration};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    process::{Child, ChildStdin, ChildStdout},
    sync::{mpsc, oneshot},
    time::timeout,
};

use super::program::{BareClone, GitError};

const MAX_OBJECT_BYTES: usize = 8 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// The process ends after this time without a request.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// A commit, a tree or a file.
pub struct GitObject {
    pub id: String,
    /// `commit`, `tree` or `blob`.
    pub kind: String,
    pub content: Vec<u8>,
}

type ObjectRequest = (String, oneshot::Sender<io::Result<Option<GitObject>>>);

/// The handle of the task that owns the process.
pub struct ObjectReader(mpsc::UnboundedSender<ObjectRequest>);

/// A running `git cat-file --batch`.
struct CatFile {
    _child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl ObjectReader {
    pub fn start(clone: BareClone) -> Self {
        let (sender, requests) = mpsc::unbounded_channel();
        tokio::task::spawn_local(serve(clone, requests));
        Self(sender)
    }

    /// `name` is an object's ID, or `COMMIT:PATH`, and has no line break. `None` if the clone has no such object.
    pub async fn read(&self, name: String) -> Result<Option<GitObject>, GitError> {
        let (reply, answer) = oneshot::channel();
        self.0.send((name, reply)).map_err(GitError::unavailable)?;
        answer.await.map_err(GitError::unavailable)?.map_err(GitError::unavailable)
    }
}

async fn serve(clone: BareClone, mut requests: mpsc::UnboundedReceiver<ObjectRequest>) {
    let mut process = None;
    loop {
        let idle_timeout = if process.is_some() { IDLE_TIMEOUT } else { Duration::MAX };
        let Ok(request) = timeout(idle_timeout, requests.recv()).await else {
            process = None;
            continue;
        };
        let Some((name, reply)) = request else { return };
        // After an error the process is dropped, because the rest of its answer is unread.
        let read = async {
            let mut running = process.take().map_or_else(|| CatFile::start(&clone), Ok)?;
            let object = timeout(READ_TIMEOUT, running.read(&name)).await??;
            process = Some(running);
            Ok(object)
        };
        reply.send(read.await).ok();
    }
}

impl CatFile {
    fn start(clone: &BareClone) -> io::Result<Self> {
        let mut command = tokio::process::Command::from(clone.command(&["cat-file", "--batch"]));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true).spawn()?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { _child: child, input, output: BufReader::new(output) })
    }

    async fn read(&mut self, name: &str) -> io::Result<Option<GitObject>> {
        self.input.write_all(format!("{name}\n").as_bytes()).await?;
        let mut header = String::new();
        self.output.read_line(&mut header).await?;
        if header.ends_with(" missing\n") {
            return Ok(None);
        }
        let unexpected = || io::Error::other("git cat-file has given no answer");
        let [id, kind, size] = header.split_whitespace().collect::<Vec<_>>()[..] else { return Err(unexpected()) };
        let size: usize = size.parse().map_err(|_| unexpected())?;
        if size > MAX_OBJECT_BYTES {
            return Err(io::Error::other(format!("the file is over the limit of {} MiB", MAX_OBJECT_BYTES >> 20)));
        }
        // A line break follows the content.
        let mut content = vec![0; size + 1];
        self.output.read_exact(&mut content).await?;
        content.pop();
        Ok(Some(GitObject { id: id.to_owned(), kind: kind.to_owned(), content }))
    }
}
