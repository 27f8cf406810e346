//! Pull requests on GitHub, GitLab and Gitea.

mod address;
mod api;
mod shared;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{
    address::ForgeAddress,
    api::{Forge, ForgeError},
    shared::{PullRequestChange, PullRequestReading, SharedPullRequest},
};
use crate::clients::git::CommitId;

/// The kind of server that has the repository.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    GitHub,
    GitLab,
    /// Also Forgejo.
    Gitea,
}

/// How a pull request's commit gets onto the branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MergeMethod {
    #[default]
    Merge,
    Squash,
    /// Not on GitLab, where the project's settings decide that.
    Rebase,
}

/// A pull request, or on GitLab a merge request.
#[derive(Clone, Debug, PartialEq)]
pub struct PullRequest {
    pub number: u64,
    /// Its page.
    pub url: String,
    pub state: PullRequestState,
    pub is_draft: bool,
    pub head: Option<CommitId>,
    title: String,
    /// GitHub's ID for GraphQL.
    node_id: String,
}

/// Whether a pull request is open, and if not, why.
#[derive(Clone, Debug, PartialEq)]
pub enum PullRequestState {
    Open,
    /// With the commit that has landed, if the forge names it.
    Merged(Option<CommitId>),
    /// fleetup has closed it.
    Withdrawn,
    /// A person has closed it.
    Declined,
}

/// These end the title, so that every replica can tell fleetup's own changes from a person's.
const HELD_MARK: &str = " (held by fleetup)";
const WITHDRAWN_MARK: &str = " (withdrawn by fleetup)";

impl PullRequest {
    /// Whether fleetup has made it a draft, or has begun to.
    pub fn is_held(&self) -> bool {
        self.title.ends_with(HELD_MARK)
    }
}
