//! The first two things that someone on call asks: what needs a person, and what has just been changed.

use std::collections::{BTreeMap, BTreeSet};

use super::{format_time, join_nonempty};
use crate::{
    api::{
        changes::{ClusterChange, ClusterChanges},
        status::{RolloutStatus, Status, UpgradeStatus},
    },
    domain::{
        run::{RunPhase, WavePhase},
        types::{
            names::short_list,
            wait::{Reason, one_line},
        },
        upgrade::Phase,
    },
};

/// What a person has to look at in an upgrade, if anything.
fn upgrade_need(upgrade: &UpgradeStatus) -> Option<String> {
    if upgrade.incident.is_some() {
        return Some("unhealthy since the upgrade".to_owned());
    }
    if upgrade.counts_as_failure || matches!(upgrade.phase, Phase::Failed | Phase::RollbackFailed) {
        return Some(join_nonempty([&upgrade.phase.to_string(), &upgrade.reason], ", "));
    }
    if upgrade.progress.is_none() && upgrade.blockers.iter().any(|wait| wait.reason == Reason::ClusterFailing) {
        return Some("broken half-way to the version".to_owned());
    }
    let needs_person = |reason: Reason| {
        reason.is_misconfiguration() || matches!(reason, Reason::WaitingForReview | Reason::IdentityChanged)
    };
    upgrade.blockers.iter().find(|wait| needs_person(wait.reason)).map(|wait| wait.reason.to_string())
}

fn rollout_needs(rollout: &RolloutStatus) -> Vec<String> {
    let mut needs = Vec::new();
    let is_stopped = matches!(rollout.phase, RunPhase::Halted | RunPhase::Incomplete);
    // A target that has left the rollout has no line of its own.
    let is_blocked_by_unlisted = rollout.reason == Reason::UpgradedUnhealthy.to_string()
        && rollout.upgrades.iter().all(|upgrade| upgrade.incident.is_none());
    if is_stopped || is_blocked_by_unlisted || rollout.reason == Reason::GuardRemoved.to_string() {
        needs.push(join_nonempty([&rollout.phase.to_string(), &rollout.message], ": "));
    } else if rollout.phase == RunPhase::Progressing {
        let due = rollout.waves.iter().filter(|wave| wave.phase == WavePhase::WaitingForApproval);
        needs.extend(due.map(|wave| wave.message.clone()));
    }
    let mut clusters_by_need = BTreeMap::<_, BTreeSet<_>>::new();
    for upgrade in &rollout.upgrades {
        if let Some(need) = upgrade_need(upgrade) {
            clusters_by_need.entry(need).or_default().insert(&upgrade.cluster);
        }
    }
    needs.extend(clusters_by_need.into_iter().map(|(need, clusters)| format!("{need}: {}", short_list(clusters))));
    needs
}

/// The block with which `fleetup status` opens. `None` if nothing needs a person.
pub fn needs_person(status: &Status) -> Option<String> {
    let mut lines = Vec::new();
    for rollout in &status.rollouts {
        lines.extend(rollout_needs(rollout).iter().map(|need| one_line(&format!("{}: {need}", rollout.name))));
    }
    (!lines.is_empty()).then(|| format!("Needs a person:\n  {}", lines.join("\n  ")))
}

/// The last block of `fleetup why`.
pub fn changes(ClusterChanges { since, changes }: &ClusterChanges) -> String {
    if changes.is_empty() {
        return format!("fleetup has changed nothing in this cluster since {}.", format_time(*since));
    }
    let mut lines = vec![format!("Changes since {}, newest first:", format_time(*since))];
    for ClusterChange { attempt, undo, no_undo } in changes {
        let result = attempt.result.map_or("in flight".into(), |result| result.to_string());
        let (id, started_at) = (&attempt.upgrade, format_time(attempt.started_at));
        let line =
            format!("{started_at} {}: {} from {} to {}: {result}", id.rollout, id.target, attempt.from, attempt.to);
        lines.push(format!("  {}", one_line(&line)));
        lines.extend(undo.iter().map(|command| format!("    To undo: {}", one_line(command))));
        lines.extend(no_undo.iter().map(|cause| format!("    No undo: {}", one_line(cause))));
    }
    if changes.iter().any(|change| change.undo.is_some()) {
        lines.push("A rollback counts as a failure of its wave, so it may halt the run.".to_owned());
    }
    lines.join("\n")
}
