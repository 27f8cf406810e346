//! Which of two fleet files is the older, for daemons that share a store and each have their own copy.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How many of the files that were in force are remembered.
const REMEMBERED: usize = 500;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edition {
    /// Of the text.
    pub digest: String,
    pub modified: Timestamp,
}

/// Those that were in force, the present one last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Editions(Vec<Edition>);

impl Editions {
    pub fn is_at(&self, edition: &Edition) -> bool {
        self.0.last().is_some_and(|last| last.digest == edition.digest)
    }

    /// A copy of an old file has a new date, so the text is what counts. The date decides for one that was never in force.
    pub fn is_past(&self, edition: &Edition) -> bool {
        let was_in_force = self.0.iter().any(|known| known.digest == edition.digest);
        !self.is_at(edition) && (was_in_force || self.0.last().is_some_and(|last| edition.modified < last.modified))
    }

    /// `None` if it is in force already.
    pub fn followed_by(&self, edition: &Edition, now: Timestamp) -> Option<Self> {
        let kept = self.0.iter().skip(self.0.len().saturating_sub(REMEMBERED)).filter(|it| it.digest != edition.digest);
        // A date in the future would make every later file look older.
        let latest = Edition { modified: edition.modified.min(now), ..edition.clone() };
        (!self.is_at(edition)).then(|| Self(kept.cloned().chain([latest]).collect()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::fixtures::at;

    #[test]
    fn a_file_is_older_if_it_was_replaced_or_was_written_earlier() {
        let edition = |digest: &str, second| Edition { digest: digest.into(), modified: at(second) };
        let first = Editions::default().followed_by(&edition("a", 10), at(99)).unwrap();
        let both = first.followed_by(&edition("b", 20), at(99)).unwrap();
        for (digest, second, is_past) in [("a", 50, true), ("b", 0, false), ("c", 15, true), ("c", 25, false)] {
            assert_eq!(both.is_past(&edition(digest, second)), is_past, "{digest} {second}");
        }
        assert_eq!(both.followed_by(&edition("b", 30), at(99)), None);
    }
}
