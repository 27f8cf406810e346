//! Makes one commit from several clusters' edits, and reads back which clusters a commit is for.

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};

use super::{
    program::GitError,
    repository::{CommitId, GitRepository, PROPOSALS_REF},
};
use crate::{
    domain::types::names::{AttemptId, ClusterName},
    schema::yaml_field::YamlField,
};

/// The start of the name of every branch that fleetup creates.
pub const BRANCH_PREFIX: &str = "fleetup/";
/// The trailer that shows, also after a crash, that an attempt has made its commit.
const TRAILER: &str = "Fleetup-Attempt: ";
/// Allows for the clocks of other replicas.
const CLOCK_MARGIN: SignedDuration = SignedDuration::from_hours(24);

/// One value in one file of a repository.
#[derive(Clone, Debug, PartialEq)]
pub struct ValueLocation {
    /// A relative path, with no `..` and no control character.
    pub file: String,
    pub field: YamlField,
}

/// One attempt's share of a commit. No field has a space.
#[derive(Clone, Debug, PartialEq)]
pub struct CommitMember {
    pub attempt: AttemptId,
    /// Tells the commits of one attempt apart, such as `rollback-1`.
    pub step: String,
    pub cluster: ClusterName,
    pub from: String,
    pub to: String,
}

/// An edit that is made only while the value is still `previous`.
#[derive(Clone, Debug)]
pub struct ValueChange {
    pub location: ValueLocation,
    pub previous: String,
    pub value: String,
    pub member: CommitMember,
    /// No commit for `member` is older than this.
    pub since: Timestamp,
}

/// A commit, and the branch that has it.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct ProposedCommit {
    pub branch: String,
    pub commit: CommitId,
}

impl CommitMember {
    /// `round` counts the branches of one direction of an attempt.
    pub fn step_name(is_rollback: bool, round: u32) -> String {
        format!("{}-{round}", if is_rollback { "rollback" } else { "upgrade" })
    }

    pub(super) fn trailer(&self) -> String {
        let Self { attempt, step, cluster, from, to } = self;
        format!("{TRAILER}{attempt} {step} {cluster} {from} {to}")
    }

    fn parse(line: &str) -> Option<Self> {
        let [attempt, step, cluster, from, to] = line.strip_prefix(TRAILER)?.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        Some(Self {
            attempt: attempt.into(),
            step: step.into(),
            cluster: cluster.into(),
            from: from.into(),
            to: to.into(),
        })
    }
}

impl GitRepository {
    /// The attempts that the commit was made for. Empty if the clone lacks the commit.
    pub async fn members_of(&self, commit: &CommitId) -> Result<Vec<CommitMember>, GitError> {
        let content = self.object(commit.as_str().to_owned()).await?.map(|object| object.content).unwrap_or_default();
        Ok(String::from_utf8_lossy(&content).lines().filter_map(CommitMember::parse).collect())
    }

    /// Whether the history of `tip` has a commit for this step of the attempt, which began at `since`.
    pub async fn has_commit_for(
        &self,
        tip: &CommitId,
        attempt: &AttemptId,
        step: &str,
        since: Timestamp,
    ) -> Result<bool, GitError> {
        let commits = self.earlier_commits(tip.as_str(), since).await?;
        let mut members = commits.keys().filter_map(|trailer| CommitMember::parse(trailer));
        Ok(members.any(|member| member.attempt == *attempt && member.step == step))
    }

    /// fleetup's commits since `since` on the branches that `revisions` names, each by its trailers.
    pub(super) async fn earlier_commits(
        &self,
        revisions: &str,
        since: Timestamp,
    ) -> Result<HashMap<String, ProposedCommit>, GitError> {
        let since = format!("--max-age={}", since.checked_sub(CLOCK_MARGIN).unwrap_or(since).as_second());
        let args =
            ["log", "-z", "--no-show-signature", "--format=%H %S%n%B", "--grep", TRAILER, &since, revisions, "--"];
        let mut commits = HashMap::new();
        for entry in self.bare_clone().await?.read(&args).await?.split('\0') {
            let Some((id, source)) = entry.lines().next().and_then(|line| line.split_once(' ')) else { continue };
            let Some(commit) = CommitId::parse(id) else { continue };
            let branch = source.replace(PROPOSALS_REF, BRANCH_PREFIX);
            for trailer in entry.lines().filter(|line| line.starts_with(TRAILER)) {
                commits.insert(trailer.to_owned(), ProposedCommit { branch: branch.clone(), commit: commit.clone() });
            }
        }
        Ok(commits)
    }

    /// Commits the changes on top of `parent`, in the clone only. Each value at `parent` must be the change's `previous`.
    pub(super) async fn create_commit(
        &self,
        parent: &CommitId,
        changes: &[&ValueChange],
        author: &str,
        subject: &str,
    ) -> Result<CommitId, GitError> {
        let clone = self.bare_clone().await?;
        let mut by_file = BTreeMap::<_, Vec<_>>::new();
        let mut lines = vec![subject.to_owned(), String::new()];
        for ValueChange { location, value, member, .. } in changes {
            by_file.entry(location.file.as_str()).or_default().push((location.field.clone(), value.clone()));
            lines.push(format!("{}: {} to {}", member.cluster, member.from, member.to));
        }
        lines.push(String::new());
        lines.extend(changes.iter().map(|change| change.member.trailer()));
        let message = lines.join("\n") + "\n";
        let (now, parent_id) = (Timestamp::now().as_second(), parent.as_str());
        let header = format!("commit refs/work\nmark :1\ncommitter {author} {now} +0000\ndata {}\n", message.len());
        let mut script = format!("{header}{message}\nfrom {parent_id}\n").into_bytes();

        let files: Vec<_> = by_file.keys().copied().collect();
        let listing = clone.read(&[&["ls-tree", "-z", parent_id, "--"], files.as_slice()].concat()).await?;
        for (file, edits) in by_file {
            let is_executable = |entry: &str| {
                entry.starts_with("100755") && entry.split_once('\t').is_some_and(|(_, path)| path == file)
            };
            let mode = if listing.split('\0').any(is_executable) { "100755" } else { "100644" };
            let original = self.object(format!("{parent_id}:{file}")).await?.ok_or(GitError::ValueChanged)?.content;
            let edit =
                move || edits.iter().try_fold(original, |content, (field, value)| field.replace(&content, value));
            let content = tokio::task::spawn_blocking(edit).await.map_err(GitError::unavailable)?;
            let content = content.map_err(|error| GitError::Refused(format!("{file}: {error}")))?;
            script.extend(
                format!("M {mode} inline {file}\ndata {}\n", content.len()).bytes().chain(content).chain([b'\n']),
            );
        }
        script.extend(b"\nget-mark :1\n");
        let id = clone.feed(&["fast-import", "--quiet", "--force"], &script).await?;
        CommitId::parse(id.trim()).ok_or(GitError::unavailable("git fast-import has made no commit"))
    }
}
