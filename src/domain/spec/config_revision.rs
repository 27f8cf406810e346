//! Which of two fleet files is the later, for daemons that share a store and each have their own copy.

use std::{cmp::Ordering, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::domain::schedule::time_after;

/// How many of the files that were in force are remembered.
const REMEMBERED: usize = 500;
/// A file that is dated further ahead has no date to go by.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// One daemon's copy of the fleet file.
#[derive(Clone, Debug, PartialEq)]
pub struct ConfigRevision {
    /// Of the text.
    pub digest: String,
    pub modified: Timestamp,
    pub history: GitHistory,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GitHistory {
    /// The copy is in no checkout.
    None,
    /// It is in one, and Git cannot be run or fails.
    Unreadable,
    /// With `is_whole`, `ancestors` lacks none.
    Git { head: GitCommit, ancestors: Vec<String>, is_complete: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GitCommit {
    pub id: String,
    pub at: Timestamp,
    /// The fleet's files are as it has them.
    pub is_clean: bool,
}

/// Why a copy must not be put in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StaleRevision {
    Older,
    /// It may be a revert, or a stale copy.
    Ambiguous,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct RevisionRecord {
    digest: String,
    modified: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    in_force_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    commit: Option<GitCommit>,
}

/// The files that were in force, the present one last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConfigRevisionHistory(Vec<RevisionRecord>);

impl StaleRevision {
    pub fn message(self) -> String {
        let cause = match self {
            Self::Older => "the fleet file is older than the one last in force",
            Self::Ambiguous => {
                "neither Git's history nor its date tells whether the fleet file is a revert, or older than the one last in force"
            }
        };
        format!(
            "{cause}, so nothing starts; give this daemon that file, or edit this one (a comment will do) to put it in force"
        )
    }
}

impl ConfigRevision {
    fn head(&self) -> Option<&GitCommit> {
        if let GitHistory::Git { head, .. } = &self.history { Some(head) } else { None }
    }

    /// Whether its commit comes after the other, if Git can tell.
    fn order_in_history(&self, other: &GitCommit) -> Option<Ordering> {
        let GitHistory::Git { head, ancestors, is_complete: is_whole } = &self.history else { return None };
        if ancestors.contains(&other.id) || (!is_whole && head.at > other.at) {
            Some(Ordering::Greater)
        } else {
            (head.at < other.at && head.is_clean).then_some(Ordering::Less)
        }
    }
}

impl ConfigRevisionHistory {
    pub fn is_current(&self, edition: &ConfigRevision) -> bool {
        self.0.last().is_some_and(|last| last.digest == edition.digest)
    }

    /// `None` if the copy is the file in force, or a later one. A revert is a later one.
    pub fn staleness(&self, edition: &ConfigRevision, now: Timestamp) -> Option<StaleRevision> {
        let last = self.0.last().filter(|last| last.digest != edition.digest)?;
        match last.commit.as_ref().and_then(|commit| edition.order_in_history(commit)) {
            Some(Ordering::Greater) => return None,
            Some(Ordering::Less) => return Some(StaleRevision::Older),
            Some(Ordering::Equal) | None => {}
        }
        if edition.modified < last.modified {
            return Some(StaleRevision::Older);
        }
        if self.0.iter().all(|known| known.digest != edition.digest) {
            return None;
        }
        // It has the text of an earlier file. A fresh clone of an old commit has a new date, and so has a copy that came late.
        let written_at = match (&edition.history, &last.commit) {
            (GitHistory::Git { head, .. }, None) if head.is_clean => head.at,
            (GitHistory::Git { head, .. }, Some(_)) if head.is_clean => return Some(StaleRevision::Ambiguous),
            (GitHistory::Unreadable, _) => return Some(StaleRevision::Ambiguous),
            (GitHistory::Git { .. } | GitHistory::None, _) => edition.modified,
        };
        let is_revert =
            written_at > last.in_force_at.unwrap_or(last.modified) && written_at <= time_after(now, CLOCK_SKEW);
        (!is_revert).then_some(StaleRevision::Ambiguous)
    }

    /// `None` if that changes nothing.
    pub fn with_revision(&self, edition: &ConfigRevision, now: Timestamp) -> Option<Self> {
        let commit = edition.head().cloned();
        let latest = match self.0.last().filter(|last| last.digest == edition.digest) {
            // The same text in a later commit makes every commit in between an older one.
            Some(last) => {
                let is_later = |known| edition.order_in_history(known) == Some(Ordering::Greater);
                if commit.is_none() || !last.commit.as_ref().is_none_or(is_later) {
                    return None;
                }
                RevisionRecord { commit, ..last.clone() }
            }
            // A date in the future would make every later file look older.
            None => RevisionRecord {
                digest: edition.digest.clone(),
                modified: edition.modified.min(now),
                in_force_at: Some(now),
                commit,
            },
        };
        let kept = self.0.iter().skip(self.0.len().saturating_sub(REMEMBERED)).filter(|it| it.digest != edition.digest);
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
    fn checkout(head: i64, ancestors: &[i64], is_whole: bool) -> GitHistory {
        let head = GitCommit { id: head.to_string(), at: at(10 * head), is_clean: true };
        GitHistory::Git { head, ancestors: ancestors.iter().map(i64::to_string).collect(), is_complete: is_whole }
    }

    fn in_force(first: GitHistory, second: GitHistory) -> ConfigRevisionHistory {
        let first = ConfigRevisionHistory::default().with_revision(&copy("a", 10, first), at(12)).unwrap();
        first.with_revision(&copy("b", 20, second), at(22)).unwrap()
    }

    #[test]
    fn with_no_checkout_a_copy_is_a_revert_if_it_was_written_after_the_present_file_came_in_force() {
        let editions = in_force(GitHistory::None, GitHistory::None);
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
                editions.staleness(&copy(digest, second, GitHistory::None), at(99)),
                expected,
                "{digest} {second}"
            );
        }
        assert_eq!(editions.with_revision(&copy("b", 30, GitHistory::None), at(99)), None);
    }

    #[test]
    fn in_a_checkout_the_history_decides_whatever_the_files_date_is() {
        let editions = in_force(checkout(1, &[], true), checkout(2, &[1], true));
        for (second, history, expected) in [
            (0, checkout(3, &[2, 1], true), None),
            (90, checkout(1, &[], true), Some(StaleRevision::Older)),
            (90, checkout(3, &[], false), None),
            (90, checkout(1, &[], false), Some(StaleRevision::Older)),
            (90, checkout(3, &[1], true), Some(StaleRevision::Ambiguous)),
            (90, GitHistory::Unreadable, Some(StaleRevision::Ambiguous)),
        ] {
            assert_eq!(editions.staleness(&copy("a", second, history.clone()), at(99)), expected, "{history:?}");
        }
    }

    #[test]
    fn a_commit_that_was_reverted_before_the_leader_saw_it_is_older() {
        let editions =
            ConfigRevisionHistory::default().with_revision(&copy("a", 10, checkout(1, &[], true)), at(12)).unwrap();
        let editions = editions.with_revision(&copy("a", 30, checkout(3, &[2, 1], true)), at(32)).unwrap();
        assert_eq!(editions.staleness(&copy("b", 90, checkout(2, &[1], true)), at(99)), Some(StaleRevision::Older));
    }
}
