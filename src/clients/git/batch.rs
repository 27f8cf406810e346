//! Collects the edits that arrive together, and pushes them as one commit. Nothing is ever forced.

use std::{
    collections::HashMap,
    rc::Rc,
    time::{Duration, Instant},
};

use tokio::{sync::oneshot, time::sleep};

use super::{
    commit::{BRANCH_PREFIX, ProposedCommit, ValueChange},
    program::GitError,
    repository::{CommitId, GitRepository, PROPOSALS_REF},
};

/// A batch is committed once no edit has arrived for this long.
const QUIET_TIME: Duration = Duration::from_millis(700);
/// The gates were checked before each edit was requested, so no edit waits longer than this for others.
const MAX_COLLECTION_TIME: Duration = Duration::from_secs(3);
/// The same two times for a pull request. They are longer, because each further pull request costs a review.
const PULL_REQUEST_TIMES: (Duration, Duration) = (Duration::from_millis(2500), Duration::from_secs(6));
const PUSH_TIMEOUT: Duration = Duration::from_secs(20);

/// Where a commit goes. Only edits with the same destination, author and subject share a commit.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Destination {
    /// The repository's own branch.
    Branch,
    /// A new branch, whose name has `name` in it. `group` keeps apart the edits that must not be merged together.
    NewBranch { name: String, group: String },
}

/// The part of a commit that its edits have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CommitRequest {
    pub destination: Destination,
    /// As in `Name <address>`.
    pub author: String,
    pub subject: String,
}

type CommitResult = Result<ProposedCommit, GitError>;

/// An edit whose attempt waits for the result.
pub(super) struct PendingChange {
    change: ValueChange,
    reply: oneshot::Sender<CommitResult>,
}

/// The batches that are being collected.
pub(super) type PendingCommits = HashMap<CommitRequest, Vec<PendingChange>>;

impl GitRepository {
    /// Commits and pushes the change, unless an earlier call has done so. Dropping the future keeps any further push
    /// from including the change.
    pub async fn commit(self: &Rc<Self>, request: &CommitRequest, change: ValueChange) -> CommitResult {
        let (reply, result) = oneshot::channel();
        if !self.pending.borrow().contains_key(request) {
            tokio::task::spawn_local(self.clone().run_batch(request.clone()));
        }
        self.pending.borrow_mut().entry(request.clone()).or_default().push(PendingChange { change, reply });
        result.await.map_err(GitError::unavailable)?
    }

    async fn run_batch(self: Rc<Self>, request: CommitRequest) {
        let began_at = Instant::now();
        let size = || self.pending.borrow().get(&request).map(Vec::len);
        let (quiet_time, max_time) = match request.destination {
            Destination::Branch => (QUIET_TIME, MAX_COLLECTION_TIME),
            Destination::NewBranch { .. } => PULL_REQUEST_TIMES,
        };
        loop {
            let before = size();
            sleep(quiet_time).await;
            if size() == before || began_at.elapsed() + quiet_time > max_time {
                break;
            }
        }
        let _transfer = self.transfer.lock().await;
        let mut batch = self.pending.borrow_mut().remove(&request).unwrap_or_default();
        let result = self.push_batch(&request, &mut batch).await;
        for pending in batch {
            pending.reply.send(result.clone()).ok();
        }
    }

    /// Makes the commit on the latest tip, and pushes it once. The result is for the changes that remain in `batch`.
    async fn push_batch(&self, request: &CommitRequest, batch: &mut Vec<PendingChange>) -> CommitResult {
        let tip = self.fetch().await?;
        let commit = loop {
            self.answer_settled(request, &tip, batch).await?;
            let changes: Vec<_> = batch.iter().map(|pending| &pending.change).collect();
            if changes.is_empty() {
                return Err(GitError::ValueChanged);
            }
            let commit = self.create_commit(&tip, &changes, &request.author, &request.subject).await?;
            if batch.iter().all(|pending| !pending.reply.is_closed()) {
                break commit;
            }
        };
        let branch = match &request.destination {
            Destination::Branch => self.remote.branch.clone(),
            Destination::NewBranch { name, .. } => format!("{BRANCH_PREFIX}{name}-{commit}"),
        };
        let began_at = Instant::now();
        let pushed = self.push(commit.as_str(), &branch).await;
        if pushed.is_ok() && request.destination == Destination::Branch {
            self.record_tip(began_at, Ok(commit.clone()));
            return Ok(ProposedCommit { branch, commit });
        }
        let new_tip = self.fetch().await?;
        match pushed {
            Ok(()) => Ok(ProposedCommit { branch, commit }),
            Err(error) if new_tip == tip => Err(error),
            // The push may have landed after all. If not, each attempt asks again, because a gate may have closed.
            Err(_) => {
                self.answer_settled(request, &new_tip, batch).await?;
                Err(GitError::BranchMoved)
            }
        }
    }

    /// Removes the changes that need no commit: nobody waits for them, their commit exists, or their value has changed.
    async fn answer_settled(
        &self,
        request: &CommitRequest,
        tip: &CommitId,
        batch: &mut Vec<PendingChange>,
    ) -> Result<(), GitError> {
        batch.retain(|pending| !pending.reply.is_closed());
        let Some(since) = batch.iter().map(|pending| pending.change.since).min() else { return Ok(()) };
        let revisions = match request.destination {
            Destination::Branch => tip.as_str().to_owned(),
            Destination::NewBranch { .. } => format!("--glob={PROPOSALS_REF}*"),
        };
        let earlier = self.earlier_commits(&revisions, since).await?;
        for index in (0..batch.len()).rev() {
            let ValueChange { location, previous, member, .. } = &batch[index].change;
            let result = match earlier.get(&member.trailer()) {
                Some(commit) => Ok(commit.clone()),
                None if self.value_at(tip, location).await?.as_ref() != Ok(previous) => Err(GitError::ValueChanged),
                None => continue,
            };
            batch.remove(index).reply.send(result).ok();
        }
        Ok(())
    }

    /// Tries once to delete a branch that fleetup has created, unless someone has added to it.
    pub async fn delete_branch(&self, ProposedCommit { branch, commit }: &ProposedCommit) {
        let _transfer = self.transfer.lock().await;
        let is_unchanged = async || self.head_of(branch).await.is_ok_and(|head| head.as_ref() == Some(commit));
        // The first test saves a fetch for each further cluster of the pull request.
        let may_delete = is_unchanged().await && self.fetch().await.is_ok() && is_unchanged().await;
        if may_delete && self.push("", branch).await.is_ok() {
            self.fetch().await.ok();
        }
    }

    /// An empty `source` deletes the branch.
    async fn push(&self, source: &str, branch: &str) -> Result<(), GitError> {
        let refspec = format!("{source}:refs/heads/{branch}");
        let clone = self.bare_clone().await?;
        let output = clone
            .call_remote(&self.remote, &["push", "--porcelain", "--no-follow-tags"], &[&refspec], PUSH_TIMEOUT)
            .await?;
        if output.is_success {
            return Ok(());
        }
        let message = output.message.to_lowercase();
        let is_busy = ["cannot lock ref", "failed to update ref"]
            .iter()
            .any(|words| message.contains(words) || output.stdout.contains(words));
        let is_denied = output.stdout.contains("[remote rejected]")
            || ["error: 403", "denied", "not allowed", "read only", "read-only", "could not read username"]
                .iter()
                .any(|words| message.contains(words));
        Err(if is_denied && !is_busy {
            GitError::Refused(output.message)
        } else {
            GitError::Unavailable(output.message)
        })
    }
}
