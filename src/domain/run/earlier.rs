//! What a run inherits from earlier runs, so that a version that has failed once is not tried again unasked.

use super::{Run, RunEvent, RunState};
use crate::domain::types::{
    image_digests::ImageDigests,
    names::RunNumber,
    version::Version,
    wait::{Reason, Wait},
};

/// How many bad runs, and how many unfinished runs, a rollout remembers.
const MAX_REMEMBERED_RUNS: usize = 100;
/// How many digests of earlier runs a rollout remembers.
const MAX_REMEMBERED_DIGESTS: usize = 200;

/// A rollout's record of its earlier runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EarlierRuns {
    /// The runs that ended while halted or with open problems, or were rolled back.
    pub bad: Vec<BadRun>,
    /// The runs that never completed.
    pub unfinished: Vec<RunNumber>,
    /// The digests of the runs that were not bad, so that `rollback --to` needs no registry.
    pub digests: ImageDigests,
}

/// A run that ended while halted or with open problems, or was rolled back. A later run of its version starts halted.
#[derive(Clone, Debug, PartialEq)]
pub struct BadRun {
    pub number: RunNumber,
    pub version: Version,
    pub run_key: String,
    /// [`Run::failed_versions`], if the run had overrides.
    pub failed_versions: Option<Vec<Version>>,
}

impl Run {
    /// Takes over the pause, the abort, the bad versions and the digests of a rollout that had the same targets, and has
    /// left the fleet file.
    pub fn inherit(&mut self, predecessor: &Self) {
        if self.paused.is_none() {
            self.paused.clone_from(&predecessor.paused);
        }
        for follow in &mut self.follows {
            let same = predecessor.follows.iter().filter(|other| other.source == follow.source);
            follow.failed.extend(same.flat_map(|other| other.failed.iter().cloned()));
        }
        let inherited = predecessor.earlier_runs_for_next();
        self.earlier.bad.extend(inherited.bad);
        self.earlier.digests = inherited.digests.followed_by(&self.earlier.digests, MAX_REMEMBERED_DIGESTS);
        if predecessor.version == self.version {
            for pinned in predecessor.digests.iter() {
                self.digests.insert(pinned.clone());
            }
        }
        if !matches!(self.state, RunState::Forward(_)) {
            return;
        }
        self.halt_if_version_is_bad();
        if let RunState::Aborted { note, .. } = &predecessor.state
            && predecessor.version == self.version
        {
            self.transition(RunEvent::Aborted(note.clone()));
        }
    }

    /// The record that the next run gets, if this run ends now.
    pub(super) fn earlier_runs_for_next(&self) -> EarlierRuns {
        let mut earlier = self.earlier.clone();
        let is_bad = self.state.shows_bad_version() || self.has_open_problems;
        if is_bad && !earlier.bad.iter().any(|bad| self.is_repeat_of(bad)) {
            earlier.bad.push(BadRun {
                number: self.number,
                version: self.version.clone(),
                run_key: self.run_key.clone(),
                failed_versions: (!self.versions.is_empty()).then(|| self.failed_versions.clone()),
            });
        }
        if !self.state.shows_bad_version() {
            earlier.digests = earlier.digests.followed_by(&self.digests, MAX_REMEMBERED_DIGESTS);
        }
        if !self.has_completed {
            earlier.unfinished.push(self.number);
        }
        earlier.bad.drain(..earlier.bad.len().saturating_sub(MAX_REMEMBERED_RUNS));
        earlier.unfinished.drain(..earlier.unfinished.len().saturating_sub(MAX_REMEMBERED_RUNS));
        earlier
    }

    pub(super) fn halt_if_version_is_bad(&mut self) {
        let Some(bad) = self.earlier.bad.iter().find(|bad| self.is_repeat_of(bad)) else { return };
        let message = format!(
            "version {} was halted, rolled back or left unhealthy in run {}; to try it again: `fleetup retry {} --all-clusters`",
            self.repeated_version(bad).unwrap_or(&self.version),
            bad.number,
            self.rollout
        );
        self.state = RunState::FailedBefore(Wait::new(Reason::FailedBefore, message));
    }

    pub(super) fn forget_that_version_is_bad(&mut self) {
        let mut bad_runs = std::mem::take(&mut self.earlier.bad);
        bad_runs.retain(|bad| !self.is_repeat_of(bad));
        self.earlier.bad = bad_runs;
    }

    fn is_repeat_of(&self, bad: &BadRun) -> bool {
        let is_same_run = bad.version.is_same(self.version.as_str()) && bad.run_key == self.run_key;
        is_same_run || self.repeated_version(bad).is_some()
    }

    /// With overrides, a change to one version starts a new run that still has the other versions.
    fn repeated_version(&self, bad: &BadRun) -> Option<&Version> {
        let failed = match &bad.failed_versions {
            Some(failed) => failed.as_slice(),
            None if self.versions.is_empty() => return None,
            None => std::slice::from_ref(&bad.version),
        };
        let mut own = self.versions.iter().chain([&self.version]);
        own.find(|version| failed.iter().any(|failed| failed.is_same(version.as_str())))
    }
}
