//! When the current run of a rollout with `follow` gives way to the next.
//!
//! A run keeps its version to its end. Otherwise a source that publishes faster than the waves soak would restart the
//! canary for ever, and production would get nothing.

use crate::domain::{
    admission::{AdmissionState, blocked::blocked_version, run_index::RunIndex},
    follow::{Choice, FollowSpec, NewestChoice},
    forecast::completion::is_misconfigured,
    run::{Direction, Run, RunPhase, WavePhase},
    types::{names::UpgradeId, version::Version},
    upgrade::Upgrade,
};

/// What one `follow` has now, and what it could take.
pub(super) struct FollowOutlook<'a> {
    pub follow: &'a FollowSpec,
    /// The choice in force, with its hops brought up to date.
    pub current: Option<Choice>,
    /// `None` while the source has not been read, or its last read has failed.
    pub newest: Option<NewestChoice>,
    /// The versions of this `follow` that have failed in the current run, if that run is bad.
    pub failed: Vec<Version>,
    /// The keys of `follow` have been edited, and exclude the current version.
    pub is_disallowed: bool,
    /// The source has marked the current version as a pre-release, which `follow` does not take.
    pub is_demoted: bool,
    /// The current version cannot be installed: the source has withdrawn it before any start, or no path leads to it.
    pub is_unusable: bool,
    /// Something that people should know about the current version.
    pub remark: Option<String>,
}

impl FollowOutlook<'_> {
    fn has_candidate(&self) -> bool {
        self.newest.as_ref().is_some_and(|newest| newest.choice.is_some())
    }
}

/// Whether every wave is done. Clusters that were deferred do not count, so that one dead cluster stops no release.
fn has_ended(index: &RunIndex, run: &Run) -> bool {
    let is_done = run.waves.iter().all(|wave| wave.phase == WavePhase::Completed);
    is_done && index.unprobed.is_empty() && index.spec.pending_discovery.is_none()
}

fn is_bad(run: &Run) -> bool {
    run.state().shows_bad_version() || run.blocked.is_some()
}

impl AdmissionState {
    /// Why no `follow` of the rollout may take a new version now.
    pub(super) fn reason_to_keep_run(&self, index: &RunIndex, run: &Run, outlooks: &[FollowOutlook]) -> Option<String> {
        let Run { rollout, number, .. } = run;
        if let Some(stop) = run.direction().stop_reason() {
            // A rollback of a run that had halted only cleans up after the failure. Any other is a person's own verdict.
            let follows_failure =
                matches!(run.direction(), Direction::RollingBack(_)) && (run.was_halted || run.blocked.is_some());
            if !run.may_follow_on && !follows_failure {
                return Some(format!("{}; to take later versions again: `fleetup resume {rollout}`", stop.message));
            }
        }
        if let Some(lacking) = outlooks.iter().find(|outlook| outlook.current.is_none() && !outlook.has_candidate()) {
            return Some(format!("{} has to offer a version too", lacking.follow.source_name));
        }
        if outlooks.iter().any(|outlook| outlook.current.is_none()) && !is_bad(run) {
            return None;
        }
        let is_untouched =
            index.started.is_empty() && run.waves.iter().all(|wave| !wave.passed && !wave.has_begun_soak);
        if let Some(pause) = self.state.fleet_pause().or_else(|| run.current_pause()) {
            // A paused run that has done nothing is kept current, so that it does not resume with an old version.
            return if is_untouched && !is_bad(run) { None } else { Some(pause.message) };
        }
        let upgrades = || self.state.upgrades_of(rollout).filter(|upgrade| upgrade.run == *number && upgrade.listed);
        if run.phase() == RunPhase::RollingBack || upgrades().any(|upgrade| is_being_repaired(upgrade)) {
            return Some(format!("run {number} has to finish its rollbacks first"));
        }
        if is_bad(run) {
            return self.reason_to_keep_bad_run(index, outlooks);
        }
        let is_obsolete = outlooks.iter().any(|outlook| {
            outlook.has_candidate() && (outlook.is_disallowed || outlook.is_demoted || outlook.is_unusable)
        });
        let cannot_start = index.started.is_empty()
            && (run.waves.iter().any(|wave| wave.lacks_canary && wave.phase == WavePhase::WaitingForApproval)
                || (is_untouched && upgrades().any(|upgrade| is_misconfigured(upgrade))));
        if is_obsolete || cannot_start || run.direction() != Direction::Forward {
            return None;
        }
        let is_moving =
            |upgrade: &Upgrade| upgrade.in_flight().is_some() && !upgrade.has_released_slots() && !upgrade.is_overdue();
        if !has_ended(index, run) || upgrades().any(|upgrade| is_moving(upgrade)) {
            return Some(format!("run {number} keeps its version until it has ended"));
        }
        self.rollout_that_needs_turn(run)
            .map(|later| format!("rollout {later} comes after this one, and has its turn first"))
    }

    /// The next run must not have a version that has failed, so each `follow` with such a version needs a later one.
    fn reason_to_keep_bad_run(&self, index: &RunIndex, outlooks: &[FollowOutlook]) -> Option<String> {
        let spec = &index.spec;
        let is_followed = |variant: &usize| spec.follows.iter().any(|follow| follow.variants.contains(variant));
        let has_block = |variant: &usize| blocked_version(spec.variants.get(*variant).unwrap_or(spec)).is_some();
        let blocked_variants = (0..spec.variants.len().max(1)).filter(has_block);
        let failed_variants = self.failed_upgrades(index).map(|(variant, _)| variant);
        let bad_variants: Vec<_> = blocked_variants.chain(failed_variants).collect();
        if !bad_variants.iter().all(is_followed) {
            return Some(
                "the version that has halted the run is written in the fleet file; change it there".to_owned(),
            );
        }
        let needs_fix = |outlook: &&FollowOutlook| {
            !outlook.failed.is_empty() || outlook.follow.variants.iter().any(|variant| bad_variants.contains(variant))
        };
        let unfixed = outlooks.iter().filter(needs_fix).find(|outlook| !outlook.has_candidate())?;
        Some(format!("{} has to offer a later version first", unfixed.follow.source_name))
    }

    /// The upgrades that count as failures, each with its member's variant.
    fn failed_upgrades<'a>(&'a self, index: &'a RunIndex) -> impl Iterator<Item = (usize, &'a Upgrade)> {
        let with_variant = |id: &UpgradeId| {
            Some((index.members[*index.positions.get(id)?].variant, self.state.upgrades.get(id)?.as_ref()))
        };
        index.waves.iter().flat_map(|wave| &wave.failed).filter_map(with_variant)
    }

    /// The versions of `follow` that the current run has shown to be bad.
    pub(super) fn failed_versions(&self, index: &RunIndex, run: &Run, follow: &FollowSpec) -> Vec<Version> {
        let Some(choice) = follow.in_force.as_ref().filter(|_| run.state().shows_bad_version()) else {
            return Vec::new();
        };
        let failures: Vec<_> = self.failed_upgrades(index).collect();
        if failures.is_empty() {
            // Without failures the run was blocked, which says by itself which versions are bad, or was rolled back.
            return if run.blocked.is_some() { Vec::new() } else { vec![choice.version.clone()] };
        }
        let mut versions = Vec::new();
        for (variant, upgrade) in failures {
            if follow.variants.contains(&variant) && !versions.contains(upgrade.hop_version()) {
                versions.push(upgrade.hop_version().clone());
            }
        }
        versions
    }

    /// A rollout that has waited for the whole of this run. It would wait for ever if each run followed at once.
    fn rollout_that_needs_turn(&self, run: &Run) -> Option<&str> {
        let later_indexes =
            self.indexes.iter().filter(|index| index.spec.after.iter().any(|earlier| earlier.name == run.rollout));
        for index in later_indexes {
            let Some(later) = self.state.runs.get(&index.spec.name) else { continue };
            let needs_person = later.waves.iter().any(|wave| wave.phase == WavePhase::WaitingForApproval);
            let is_waiting =
                later.phase() == RunPhase::Progressing && !index.members.is_empty() && !has_ended(index, later);
            if run.phase() == RunPhase::Completed && is_waiting && !needs_person && later.created_at <= run.created_at {
                return Some(later.rollout.as_str());
            }
        }
        None
    }
}

/// Whether the upgrade is rolling back, or is about to. The next run would cancel a rollback that has not started.
fn is_being_repaired(upgrade: &Upgrade) -> bool {
    let is_handling_failure = upgrade.in_flight().is_some() && upgrade.has_failure() && !upgrade.is_overdue();
    let is_rollback_pending = upgrade.rollback().is_some() && (upgrade.is_waiting() || upgrade.in_flight().is_some());
    is_rollback_pending || is_handling_failure || upgrade.failure().is_some_and(|failure| failure.follow_up.is_some())
}
