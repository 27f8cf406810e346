//! The changes that the driver `git` makes to a repository and its forge.

use std::{rc::Rc, time::Instant};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    clients::{
        Clients,
        forge::{ForgeError, PullRequestChange, PullRequestState, SharedPullRequest},
        git::{CommitRequest, Destination, GitError, GitRepository, ProposedCommit, ValueChange},
    },
    drivers::Effect,
    k8s::error::ApiError,
};

/// The attempt's result that holds a [`StoredProposal`].
pub const PROPOSAL_KEY: &str = "pullRequest";

/// What an attempt stores about its latest branch and pull request.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StoredProposal {
    #[serde(flatten)]
    pub pushed: ProposedCommit,
    pub is_rollback: bool,
    /// Counts the branches of this direction.
    pub round: u32,
    pub number: Option<u64>,
    pub is_cleaned_up: bool,
}

/// Commits a change, to the repository's branch or to a new one.
#[derive(Debug)]
pub struct CommitEffect {
    pub description: String,
    pub repository: Rc<GitRepository>,
    pub request: CommitRequest,
    pub change: ValueChange,
    pub is_rollback: bool,
    pub round: u32,
}

/// Changes the attempt's pull request.
#[derive(Debug)]
pub struct PullRequestEffect {
    pub description: String,
    /// When the pull request was read. A change that is still needed is tried again after each read.
    pub read_at: Instant,
    pub is_too_soon: bool,
    pub shared: Rc<SharedPullRequest>,
    pub stored: StoredProposal,
    pub change: PullRequestChange,
}

/// Closes the attempt's pull request if it is open, and deletes its branch.
#[derive(Debug)]
pub struct CleanupEffect {
    pub description: String,
    pub repository: Rc<GitRepository>,
    pub shared: Rc<SharedPullRequest>,
    pub stored: StoredProposal,
}

fn forge_error(operation: &str, error: ForgeError) -> ApiError {
    match error {
        ForgeError::Unavailable(_) => ApiError::unavailable(operation, error),
        ForgeError::Refused { .. } => ApiError::refused(operation, error),
    }
}

#[async_trait(?Send)]
impl Effect for CommitEffect {
    fn description(&self) -> &str {
        &self.description
    }

    fn idempotency_key(&self) -> String {
        format!("{:?}", self.change)
    }

    async fn send(&self, _: &Clients<'_>) -> Result<Value, ApiError> {
        let pushed = self.repository.commit(&self.request, self.change.clone()).await.map_err(|error| match error {
            GitError::Refused(_) => ApiError::refused(&self.description, error),
            GitError::ValueChanged | GitError::BranchMoved => ApiError::conflict(&self.description, error),
            GitError::Unavailable(_) | GitError::NoBranch(_) => ApiError::unavailable(&self.description, error),
        })?;
        Ok(json!(StoredProposal {
            pushed,
            is_rollback: self.is_rollback,
            round: self.round,
            number: None,
            is_cleaned_up: false
        }))
    }

    fn result_key(&self) -> Option<&str> {
        (self.request.destination != Destination::Branch).then_some(PROPOSAL_KEY)
    }
}

#[async_trait(?Send)]
impl Effect for PullRequestEffect {
    fn description(&self) -> &str {
        &self.description
    }

    fn idempotency_key(&self) -> String {
        format!("{} {:?}", self.description, self.read_at)
    }

    fn is_too_soon(&self) -> bool {
        self.is_too_soon
    }

    async fn send(&self, _: &Clients<'_>) -> Result<Value, ApiError> {
        let reading = self.shared.change(&self.change).await.map_err(|error| forge_error(&self.description, error))?;
        Ok(json!(StoredProposal { number: reading.pull.map(|pull| pull.number), ..self.stored.clone() }))
    }

    fn result_key(&self) -> Option<&str> {
        Some(PROPOSAL_KEY)
    }
}

#[async_trait(?Send)]
impl Effect for CleanupEffect {
    fn description(&self) -> &str {
        &self.description
    }

    fn idempotency_key(&self) -> String {
        self.description.clone()
    }

    async fn send(&self, _: &Clients<'_>) -> Result<Value, ApiError> {
        let withdraw = async {
            self.shared.read(self.stored.number).await?;
            self.shared.change(&PullRequestChange::Withdraw).await
        };
        let reading = withdraw.await.map_err(|error| forge_error(&self.description, error))?;
        if let Some(refusal) =
            reading.refusal.as_ref().filter(|_| reading.has_just_refused(&PullRequestChange::Withdraw))
        {
            return Err(ApiError::refused("close the pull request", refusal));
        }
        // Another cluster may be about to open the pull request, or may need the branch to find one that a person has
        // closed. A branch that stays behind does no harm.
        if reading.pull.is_some_and(|pull| pull.state != PullRequestState::Declined) {
            self.repository.delete_branch(&self.stored.pushed).await;
        }
        Ok(json!(StoredProposal { is_cleaned_up: true, ..self.stored.clone() }))
    }

    fn result_key(&self) -> Option<&str> {
        Some(PROPOSAL_KEY)
    }
}
