//! Git repositories, through the `git` program.
//!
//! All clusters share one bare clone of each branch, and edits that arrive together share one commit.

mod batch;
mod commit;
mod folder;
mod objects;
mod program;
mod repository;

pub use self::{
    batch::{CommitRequest, Destination},
    commit::{BRANCH_PREFIX, CommitMember, ProposedCommit, ValueChange, ValueLocation},
    folder::remove_clones,
    program::{GitError, GitRemote},
    repository::{CommitId, GitRepository, ValueError},
};
