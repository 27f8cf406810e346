//! For rollouts with `follow`: records what their sources list, and chooses the version of each next run.
//!
//! A choice is stored with the current run. The Supervisor then builds the fleet with that version, and loading that
//! fleet starts the next run, just as an edit of `version` does.

mod succession;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use self::succession::FollowOutlook;
use super::{AdmissionState, run_index::RunIndex};
use crate::domain::{
    events::change::{Change, Event},
    follow::{
        Candidates, Choice, FollowSpec, FollowState, HopRule, Listing, NewestChoice, ReadFailure, SeenRelease,
        SourceState,
    },
    run::Run,
    schedule::time_after,
    spec::fleet::FleetSpec,
    types::{
        names::SourceId,
        version::Version,
        wait::{Reason, Wait},
    },
};

/// Choosing takes a pass over a source's versions, so it is not repeated for every commit.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// A read that finds nothing new is stored only this often.
const READ_TIME_PRECISION: Duration = Duration::from_secs(5);
/// A truncated fleet file drops its sources, so they are remembered for a while.
const UNUSED_SOURCE_RETENTION: Duration = Duration::from_hours(30 * 24);
const MAX_FAILED_VERSIONS: usize = 100;

impl AdmissionState {
    /// Records the result of reading a source. The next [`Self::review`] acts on it, and returns the changes to store.
    pub fn record_source_read(&mut self, id: &SourceId, result: Result<Listing, ReadFailure>, now: Timestamp) {
        let before = self.state.sources.get(id).cloned().unwrap_or_else(|| Arc::new(SourceState::new(id.clone())));
        let mut source = SourceState::clone(&before);
        match result {
            Ok(listing) => {
                source.record_listing(&listing, now);
                self.current_sources.insert(id.clone(), listing.graph);
            }
            Err(failure) => {
                source.record_failure(&failure, now);
                self.current_sources.remove(id);
            }
        }
        self.outdate_follows();
        if before.error.is_some() != source.error.is_some() {
            self.add_source_events(&source, now);
        }
        let is_recent = |at: Timestamp| at <= now && now < time_after(at, READ_TIME_PRECISION);
        if before.read_at.is_some_and(is_recent)
            && *before == (SourceState { read_at: before.read_at, ..source.clone() })
        {
            return;
        }
        if *before != source {
            let change = Change::Source(Arc::new(source));
            self.state.apply(&change);
            self.unsaved_changes.push(change);
        }
    }

    fn add_source_events(&mut self, source: &SourceState, now: Timestamp) {
        for run in self.state.runs.values().filter(|run| run.listed) {
            let Some(follow) = run.follows.iter().find(|follow| follow.source == source.id) else { continue };
            let (reason, message) = match &source.error {
                Some(error) => ("SourceFailed", format!("cannot read {}: {error}", follow.source_name)),
                None => ("", format!("{} can be read again", follow.source_name)),
            };
            let event = Event { reason: reason.into(), message, ..Event::new(now, "Source", None) };
            self.unsaved_changes.push(event.for_run(run));
        }
    }

    /// Nothing is chosen from this source until it has been read again.
    pub fn outdate_source(&mut self, id: &SourceId) {
        self.current_sources.remove(id);
    }

    /// Makes the next [`Self::review`] review every `follow`.
    pub fn outdate_follows(&mut self) {
        self.follows_reviewed_at = None;
    }

    /// Whether a `follow` has made a choice that the fleet in force was not built with.
    pub fn has_new_choices(&self) -> bool {
        self.indexes.iter().any(|index| index.has_new_choice)
    }

    /// The tags that are chosen from this source, or are next.
    pub fn watched_tags(&self, id: &SourceId) -> Vec<String> {
        let mut tags = Vec::new();
        for (rollout, follow) in self.fleet.follows().filter(|(_, follow)| follow.source == *id) {
            let states = self.state.runs.get(&rollout.name).map(|run| run.follows.as_slice()).unwrap_or_default();
            let Some(state) = follow.state_among(states, &rollout.follows) else { continue };
            let versions = state.chosen.iter().map(|choice| &choice.version).chain(&state.next);
            tags.extend(versions.map(|version| format!("{}{}", follow.filter.prefix, version.without_digest())));
        }
        tags
    }

    pub(super) fn forget_unused_sources(&mut self, fleet: &FleetSpec, now: Timestamp) -> Vec<Change> {
        let is_used = |id: &SourceId| fleet.follows().any(|(_, follow)| follow.source == *id);
        let is_old =
            |source: &SourceState| source.read_at.is_none_or(|at| time_after(at, UNUSED_SOURCE_RETENTION) < now);
        let unused = self.state.sources.values().filter(|source| !is_used(&source.id) && is_old(source));
        let changes: Vec<_> = unused.map(|source| Change::ForgetSource(source.id.clone())).collect();
        for change in &changes {
            self.state.apply(change);
        }
        changes
    }

    /// Updates each run's `follows`. The hops depend on the first probes, so they are reviewed before the first start.
    pub(super) fn review_follows(&mut self, now: Timestamp) {
        let is_recent = self.follows_reviewed_at.is_some_and(|at| at <= now && now < time_after(at, REVIEW_INTERVAL));
        if is_recent && !self.is_initial_sync_ending(now) {
            return;
        }
        self.follows_reviewed_at = Some(now);
        for position in 0..self.indexes.len() {
            let index = &self.indexes[position];
            let Some(run) = self.state.runs.get(&index.spec.name).filter(|_| !index.spec.follows.is_empty()) else {
                continue;
            };
            let states = self.review_run_follows(index, run, now);
            let is_new = |(follow, state): (&FollowSpec, &FollowState)| follow.in_force != state.chosen;
            self.indexes[position].has_new_choice = index.spec.follows.iter().zip(&states).any(is_new);
            if let Some(run) = self.state.runs.get_mut(&self.indexes[position].spec.name) {
                run.follows = states;
            }
        }
    }

    fn review_run_follows(&self, index: &RunIndex, run: &Run, now: Timestamp) -> Vec<FollowState> {
        let follows = index.spec.follows.iter().zip(&run.follows);
        let outlooks: Vec<_> = follows.map(|(follow, state)| self.outlook(index, run, follow, state, now)).collect();
        let hold = self.reason_to_keep_run(index, run, &outlooks);

        let mut states = Vec::new();
        for (outlook, earlier) in outlooks.into_iter().zip(&run.follows) {
            let FollowOutlook { follow, current, newest, failed, is_demoted, remark, .. } = outlook;
            let demoted = current.as_ref().filter(|_| is_demoted).map(|choice| choice.version.clone());
            let mut state = FollowState { chosen: current, demoted, ..FollowState::new(follow, Some(earlier)) };
            let Some(NewestChoice { choice, passed_over, maturing }) = newest else {
                state.message = self.unread_source_message(follow);
                states.push(state);
                continue;
            };
            state.passed_over = passed_over;
            state.next = choice.as_ref().map(|choice| choice.version.clone());
            state.message = match (choice, &hold, maturing) {
                (Some(_), Some(hold), _) => hold.clone(),
                (Some(choice), None, _) => {
                    state.chosen = Some(choice);
                    state.failed.extend(failed.into_iter().filter(|version| !earlier.failed.contains(version)));
                    state.failed.drain(..state.failed.len().saturating_sub(MAX_FAILED_VERSIONS));
                    "its run is starting".to_owned()
                }
                (None, _, Some((version, at))) => {
                    state.next = Some(version);
                    format!("it is younger than minAge until {at:.0}")
                }
                (None, _, None) if state.chosen.is_some() => {
                    "the source has no later version that is allowed".to_owned()
                }
                (None, _, None) => "the source has no version that is allowed".to_owned(),
            };
            if let Some(remark) = remark {
                state.message = format!("{}; {remark}", state.message);
            }
            states.push(state);
        }
        states
    }

    fn unread_source_message(&self, follow: &FollowSpec) -> String {
        match self.state.sources.get(&follow.source).and_then(|source| source.error.as_ref()) {
            Some(error) => format!("nothing is taken while the source cannot be read: {error}"),
            None => "the source is being read".to_owned(),
        }
    }

    fn outlook<'a>(
        &self,
        index: &RunIndex,
        run: &Run,
        follow: &'a FollowSpec,
        state: &FollowState,
        now: Timestamp,
    ) -> FollowOutlook<'a> {
        let current = follow.in_force.clone();
        let failed = self.failed_versions(index, run, follow);
        let is_disallowed = current.as_ref().is_some_and(|choice| !follow.filter.allows(&choice.version));
        let is_demoted = current.as_ref().is_some_and(|choice| state.demoted.as_ref() == Some(&choice.version));
        let mut outlook = FollowOutlook {
            follow,
            current,
            newest: None,
            failed,
            is_disallowed,
            is_demoted,
            is_unusable: false,
            remark: None,
        };
        let Some((source, graph)) =
            self.state.sources.get(&follow.source).zip(self.current_sources.get(&follow.source))
        else {
            return outlook;
        };
        let bad_runs = run.earlier.bad.iter().filter(|bad| follow.selector.is_empty() && bad.run_key == run.run_key);
        let failed: Vec<_> = state.failed.iter().chain(bad_runs.map(|bad| &bad.version)).cloned().collect();
        let running = self.running_versions(index, follow);
        let blocked = &index.spec.blocked;
        let candidates =
            Candidates { follow, source, graph: graph.as_deref(), blocked, failed: &failed, running: &running, now };

        let is_untouched = index.started.is_empty() && !run.has_completed;
        let mut floor = outlook.current.as_ref().map(|choice| choice.version.clone()).filter(|_| !is_disallowed);
        if let Some(Choice { version, via }) = &mut outlook.current {
            let seen = candidates.find(version);
            if let Some(seen) = seen {
                outlook.is_demoted = seen.release.is_prerelease && !follow.filter.allows_prereleases;
            }
            let change = seen.and_then(|seen| change_since_choice(seen, run));
            outlook.remark = change.map(|change| format!("{version} {change}; to stop it, add it to `blocked`"));
            outlook.is_unusable = is_untouched && seen.is_none_or(SeenRelease::is_withdrawn);
            match candidates.hops(version, via) {
                Some(hops) => *via = hops,
                None => {
                    outlook.is_unusable = true;
                    outlook.remark = Some(format!("no recommended update path leads every cluster to {version}"));
                    floor = floor.filter(|_| !is_untouched);
                }
            }
        }
        let failed = [failed.as_slice(), &outlook.failed].concat();
        outlook.newest = Some(Candidates { failed: &failed, ..candidates }.newest(floor.as_ref()));
        outlook
    }

    /// The distinct versions of the targets that take their hops from `follow`.
    fn running_versions(&self, index: &RunIndex, follow: &FollowSpec) -> Vec<Version> {
        if follow.hop_rule == HopRule::Written {
            return Vec::new();
        }
        let mut versions = BTreeMap::new();
        for member in index.members.iter().filter(|member| follow.variants.contains(&member.variant)) {
            if let Some(upgrade) = self.state.upgrades.get(&member.id).filter(|upgrade| upgrade.omission().is_none())
                && let Some(running) = &upgrade.running
            {
                versions.insert(running.as_str(), running);
            }
        }
        versions.into_values().cloned().collect()
    }
}

/// What the source has done with the run's release. Completes a sentence that starts with the version.
fn change_since_choice(seen: &SeenRelease, run: &Run) -> Option<&'static str> {
    if seen.is_withdrawn() {
        return Some("is no longer listed by the source");
    }
    (seen.has_moved && seen.first_seen > run.created_at)
        .then_some("has been published again with other content since it was chosen")
}

impl RunIndex {
    /// Blocks starts while a `follow` has no version, or would no longer take the version that it has chosen.
    pub(super) fn version_gate(&self, run: &Run) -> Option<Wait> {
        for (follow, state) in self.spec.follows.iter().zip(&run.follows) {
            let problem = match &follow.in_force {
                None => format!("no version has been chosen from {} yet", follow.source_name),
                Some(Choice { version, .. }) if !follow.filter.allows(version) => {
                    format!("the keys of `follow` do not allow {version}, so it goes to no more clusters")
                }
                Some(Choice { version, .. }) if state.demoted.as_ref() == Some(version) => {
                    format!("the source now marks {version} as a pre-release, so it goes to no more clusters")
                }
                Some(_) => continue,
            };
            let next = state.next.as_ref().map(|next| format!("{next} is next, and ")).unwrap_or_default();
            let detail = if state.message.is_empty() { "the source is being read" } else { &state.message };
            return Some(Wait::new(Reason::WaitingForVersion, format!("{problem}: {next}{detail}")));
        }
        None
    }
}
