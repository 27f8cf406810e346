//! Decides which of two fleet files is newer, for daemons that share a store and each have their own copy of the file.

use std::{cmp::Ordering, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::schedule::time_after;

/// How many of the revisions that were in force are kept.
const MAX_REVISIONS: usize = 500;
/// A modification time further in the future than this is not trusted.
const MAX_CLOCK_SKEW: Duration = Duration::from_secs(60);

/// One daemon's copy of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigRevision {
    /// The digest of the file's text.
    pub digest: String,
    pub modified: Timestamp,
    pub history: GitHistory,
}

/// The Git history of a copy of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub enum GitHistory {
    /// The file is not in a Git checkout.
    None,
    /// The file is in a Git checkout, but Git cannot be run or fails.
    Unreadable,
    /// `is_complete` is set if `ancestors` lists every ancestor of `head`.
    Git { head: GitCommit, ancestors: Vec<String>, is_complete: bool },
}

/// The commit that a checkout is on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GitCommit {
    pub id: String,
    pub at: Timestamp,
    /// Whether the fleet's files are unchanged since this commit.
    pub is_clean: bool,
}

/// Why a copy of the fleet file must not be put in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaleRevision {
    /// The copy is older than the file last in force.
    Older,
    /// The copy may be a deliberate revert or a stale copy.
    Ambiguous,
}

/// A revision of the fleet file that was put in force.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct RevisionRecord {
    digest: String,
    modified: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    in_force_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<GitCommit>,
}

/// The revisions of the fleet file that were in force, ending with the current revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigRevisionHistory(Vec<RevisionRecord>);

impl GitHistory {
    /// The commit, if the files are exactly as they are in it.
    pub fn clean_commit(&self) -> Option<String> {
        match self {
            Self::Git { head, .. } if head.is_clean => Some(head.id.clone()),
            _ => None,
        }
    }
}

impl StaleRevision {
    pub fn message(self) -> String {
        let cause = match self {
            Self::Older => "the fleet file is older than the one last in force",
            Self::Ambiguous => {
                "neither Git's history nor the modification time tells whether the fleet file is a revert, or older than the one last in force"
            }
        };
        format!(
            "{cause}, so no upgrade starts; give this daemon the file last in force, or edit this daemon's file (a comment is enough) to put it in force"
        )
    }
}

impl ConfigRevision {
    fn head(&self) -> Option<&GitCommit> {
        if let GitHistory::Git { head, .. } = &self.history { Some(head) } else { None }
    }

    /// The order of this revision's commit relative to `other`. `None` if Git cannot tell.
    fn order_in_history(&self, other: &GitCommit) -> Option<Ordering> {
        let GitHistory::Git { head, ancestors, is_complete } = &self.history else { return None };
        if ancestors.contains(&other.id) || (!is_complete && head.at > other.at) {
            Some(Ordering::Greater)
        } else {
            (head.at < other.at && head.is_clean).then_some(Ordering::Less)
        }
    }
}

impl ConfigRevisionHistory {
    pub fn is_current(&self, revision: &ConfigRevision) -> bool {
        self.0.last().is_some_and(|last| last.digest == revision.digest)
    }

    /// `None` if the revision is the one in force, or is newer. A deliberate revert counts as newer.
    pub fn staleness(&self, revision: &ConfigRevision, now: Timestamp) -> Option<StaleRevision> {
        let last = self.0.last().filter(|last| last.digest != revision.digest)?;
        match last.commit.as_ref().and_then(|commit| revision.order_in_history(commit)) {
            Some(Ordering::Greater) => return None,
            Some(Ordering::Less) => return Some(StaleRevision::Older),
            Some(Ordering::Equal) | None => {}
        }
        if revision.modified < last.modified {
            return Some(StaleRevision::Older);
        }
        if self.0.iter().all(|known| known.digest != revision.digest) {
            return None;
        }
        // The revision has the text of an earlier one. A new modification time does not prove a revert: a fresh clone
        // of an old commit has a new time too, and so has a copy that was delivered late.
        let written_at = match (&revision.history, &last.commit) {
            (GitHistory::Git { head, .. }, None) if head.is_clean => head.at,
            (GitHistory::Git { head, .. }, Some(_)) if head.is_clean => return Some(StaleRevision::Ambiguous),
            (GitHistory::Unreadable, _) => return Some(StaleRevision::Ambiguous),
            (GitHistory::Git { .. } | GitHistory::None, _) => revision.modified,
        };
        let is_revert =
            written_at > last.in_force_at.unwrap_or(last.modified) && written_at <= time_after(now, MAX_CLOCK_SKEW);
        (!is_revert).then_some(StaleRevision::Ambiguous)
    }

    /// The history after this revision is put in force. `None` if the history does not change.
    pub fn with_revision(&self, revision: &ConfigRevision, now: Timestamp) -> Option<Self> {
        let commit = revision.head().cloned();
        let latest = match self.0.last().filter(|last| last.digest == revision.digest) {
            // Record the same text under its later commit, so that every commit in between counts as older.
            Some(last) => {
                let is_later = |known| revision.order_in_history(known) == Some(Ordering::Greater);
                if commit.is_none() || !last.commit.as_ref().is_none_or(is_later) {
                    return None;
                }
                RevisionRecord { commit, ..last.clone() }
            }
            // A modification time in the future would make every later file look older.
            None => RevisionRecord {
                digest: revision.digest.clone(),
                modified: revision.modified.min(now),
                in_force_at: Some(now),
                commit,
            },
        };
        let kept = self
            .0
            .iter()
            .skip(self.0.len().saturating_sub(MAX_REVISIONS))
            .filter(|record| record.digest != revision.digest);
        Some(Self(kept.cloned().chain([latest]).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixtures::at;

    fn copy(digest: &str, second: i64, history: GitHistory) -> ConfigRevision {
        ConfigRevision { digest: digest.into(), modified: at(second), history }
    }

    /// Commit `n` is dated `10 * n`.
    fn checkout(head: i64, ancestors: &[i64], is_complete: bool) -> GitHistory {
        let head = GitCommit { id: head.to_string(), at: at(10 * head), is_clean: true };
        GitHistory::Git { head, ancestors: ancestors.iter().map(i64::to_string).collect(), is_complete }
    }

    fn in_force(first: GitHistory, second: GitHistory) -> ConfigRevisionHistory {
        let first = ConfigRevisionHistory::default().with_revision(&copy("a", 10, first), at(12)).unwrap();
        first.with_revision(&copy("b", 20, second), at(22)).unwrap()
    }

    #[test]
    fn without_git_a_copy_is_a_revert_if_written_after_the_current_file_came_in_force() {
        let revisions = in_force(GitHistory::None, GitHistory::None);
        for (digest, second, expected) in [
            ("a", 10, Some(StaleRevision::Older)),
            ("a", 20, Some(StaleRevision::Ambiguous)),
            ("a", 21, Some(StaleRevision::Ambiguous)),
            ("a", 50, None),
            ("a", 9999, Some(StaleRevision::Ambiguous)),
            ("b", 0, None),
            ("c", 15, Some(StaleRevision::Older)),
            ("c", 21, None),
        ] {
            assert_eq!(
                revisions.staleness(&copy(digest, second, GitHistory::None), at(99)),
                expected,
                "{digest} {second}"
            );
        }
        assert_eq!(revisions.with_revision(&copy("b", 30, GitHistory::None), at(99)), None);
    }

    #[test]
    fn in_a_checkout_git_history_takes_precedence_over_the_modification_time() {
        let revisions = in_force(checkout(1, &[], true), checkout(2, &[1], true));
        for (second, history, expected) in [
            (0, checkout(3, &[2, 1], true), None),
            (90, checkout(1, &[], true), Some(StaleRevision::Older)),
            (90, checkout(3, &[], false), None),
            (90, checkout(1, &[], false), Some(StaleRevision::Older)),
            (90, checkout(3, &[1], true), Some(StaleRevision::Ambiguous)),
            (90, GitHistory::Unreadable, Some(StaleRevision::Ambiguous)),
        ] {
            assert_eq!(revisions.staleness(&copy("a", second, history.clone()), at(99)), expected, "{history:?}");
        }
    }

    #[test]
    fn a_commit_that_was_reverted_before_the_leader_saw_it_is_older() {
        let revisions =
            ConfigRevisionHistory::default().with_revision(&copy("a", 10, checkout(1, &[], true)), at(12)).unwrap();
        let revisions = revisions.with_revision(&copy("a", 30, checkout(3, &[2, 1], true)), at(32)).unwrap();
        assert_eq!(revisions.staleness(&copy("b", 90, checkout(2, &[1], true)), at(99)), Some(StaleRevision::Older));
    }
}
