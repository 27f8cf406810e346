//! Reads the Git history of the fleet's files, if they are in a checkout.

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

/// How many commits are read. A daemon that is further behind than this is recognised by the date of its commit.
const MAX_COMMITS: usize = 2000;

/// Blocks while Git runs. `path` is the file or the folder that `-f` names, and `files` are the files that were read.
/// Without `needs_ancestors`, only the latest commit is read.
pub fn history_of(path: &Path, files: &[PathBuf], needs_ancestors: bool) -> GitHistory {
    let Ok(path) = path.canonicalize() else { return GitHistory::None };
    let owner = |path: &Path| path.metadata().map(|metadata| metadata.uid()).ok();
    // A repository's settings can run programs, so a repository further up with a different owner is not read.
    let is_own_repository = |folder: &&Path| owner(&folder.join(".git")).is_some_and(|uid| Some(uid) == owner(&path));
    let Some(root) = path.ancestors().find(is_own_repository) else { return GitHistory::None };
    let files: Vec<_> = files.iter().filter_map(|file| file.canonicalize().ok()).collect();
    read_history(root, &files, if needs_ancestors { MAX_COMMITS } else { 1 }).unwrap_or(GitHistory::Unreadable)
}

/// Git's stdout. `None` if Git cannot be run, or fails.
fn git(root: &Path, args: &[&str], files: &[PathBuf]) -> Option<String> {
    let mut command = exec::command("git");
    // The checkout often belongs to another user, such as a sidecar's.
    command.args(["-c", "safe.directory=*", "-c", "core.fsmonitor=false", "-c", "log.showSignature=false"]);
    command.args(["--no-optional-locks", "--literal-pathspecs"]).args(args).arg("--").args(files);
    command.current_dir(root).env("GIT_NO_LAZY_FETCH", "1").env_remove("GIT_DIR").env_remove("GIT_WORK_TREE");
    let capture = Capture::Separate { max_bytes: u64::MAX };
    let options = RunOptions { timeout: Duration::MAX, capture, leftovers: Leftovers::Keep };
    let output = exec::run_blocking(command, options).ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn read_history(root: &Path, files: &[PathBuf], max_commits: usize) -> Option<GitHistory> {
    let files_in_repository: Vec<_> = files.iter().filter(|file| file.starts_with(root)).cloned().collect();
    if files_in_repository.is_empty() || git(root, &["ls-files"], &files_in_repository)?.is_empty() {
        return Some(GitHistory::None);
    }
    let log = git(root, &["log", &format!("--max-count={max_commits}"), "--format=%H %ct"], &[])?;
    let commits: Vec<_> = log.lines().filter_map(|line| line.split_once(' ')).collect();
    let (id, seconds) = commits.first()?;
    let is_clean = files_in_repository.len() == files.len()
        && git(root, &["status", "--porcelain", "--ignored"], &files_in_repository)?.is_empty();
    let is_shallow = git(root, &["rev-parse", "--is-shallow-repository"], &[])?.starts_with("true");
    Some(GitHistory::Git {
        head: GitCommit { id: (*id).to_owned(), at: Timestamp::from_second(seconds.parse().ok()?).ok()?, is_clean },
        ancestors: commits.iter().skip(1).map(|(id, _)| (*id).to_owned()).collect(),
        is_complete: !is_shallow && commits.len() < max_commits,
    })
}
