//! What Git knows of the fleet's files, if they are in a checkout.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;

use crate::{
    domain::spec::config_revision::{GitCommit, GitHistory},
    exec::{self, Capture, Leftovers, RunOptions},
};

/// A daemon that is further behind is told by its commit's date.
const MAX_COMMITS: usize = 2000;

/// Blocks. `path` is the file or the folder that `-f` names, and `files` are those that were read.
pub fn history_of(path: &Path, files: &[PathBuf]) -> GitHistory {
    let Ok(path) = path.canonicalize() else { return GitHistory::None };
    let owner = |path: &Path| path.metadata().map(|it| it.uid()).ok();
    // A repository's settings can run programs, so another user's repository further up is not ours to read.
    let Some(root) = path.ancestors().find(|it| owner(&it.join(".git")).is_some_and(|uid| Some(uid) == owner(&path)))
    else {
        return GitHistory::None;
    };
    let files: Vec<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    read(root, &files).unwrap_or(GitHistory::Unreadable)
}

/// `None` if Git cannot be run, or fails.
fn git(root: &Path, args: &[&str], files: &[PathBuf]) -> Option<String> {
    let mut command = exec::command("git");
    // The checkout is often another user's, such as a sidecar's.
    command.args(["-c", "safe.directory=*", "-c", "core.fsmonitor=false", "-c", "log.showSignature=false"]);
    command.args(["--no-optional-locks", "--literal-pathspecs"]).args(args).arg("--").args(files);
    command.current_dir(root).env("GIT_NO_LAZY_FETCH", "1").env_remove("GIT_DIR").env_remove("GIT_WORK_TREE");
    let capture = Capture::Separate { max_bytes: u64::MAX };
    let options = RunOptions { timeout: Duration::MAX, capture, leftovers: Leftovers::Keep };
    let output = exec::run_blocking(command, options).ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn read(root: &Path, files: &[PathBuf]) -> Option<GitHistory> {
    let inside: Vec<_> = files.iter().filter(|file| file.starts_with(root)).cloned().collect();
    if inside.is_empty() || git(root, &["ls-files"], &inside)?.is_empty() {
        return Some(GitHistory::None);
    }
    let log = git(root, &["log", &format!("--max-count={MAX_COMMITS}"), "--format=%H %ct"], &[])?;
    let commits: Vec<_> = log.lines().filter_map(|line| line.split_once(' ')).collect();
    let (id, seconds) = commits.first()?;
    let is_clean =
        inside.len() == files.len() && git(root, &["status", "--porcelain", "--ignored"], &inside)?.is_empty();
    let is_shallow = git(root, &["rev-parse", "--is-shallow-repository"], &[])?.starts_with("true");
    Some(GitHistory::Git {
        head: GitCommit { id: (*id).to_owned(), at: Timestamp::from_second(seconds.parse().ok()?).ok()?, is_clean },
        ancestors: commits.iter().skip(1).map(|(id, _)| (*id).to_owned()).collect(),
        is_complete: !is_shallow && commits.len() < MAX_COMMITS,
    })
}
