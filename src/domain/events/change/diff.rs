//! Compares an upgrade, a run or a cluster before and after a transition, and lists everything to store: the new
//! record, history events, notifications and counts.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Change, Event, VersionSeen, hook_events::hook_events, result_count::new_results};
use crate::domain::{
    events::{notification, state::ClusterState},
    health::ConditionStatus,
    run::{Run, RunPhase, WavePhase},
    spec::rollout::DEFAULT_WAVE_NAME,
    types::{
        names::short_list,
        wait::{Reason, Wait, one_line},
    },
    upgrade::{Upgrade, attempt::Attempt},
};

/// The next revision of an upgrade, and the changes that store it. `None` if the upgrade is unchanged and stored.
pub fn next_revision(before: &Upgrade, mut after: Upgrade, now: Timestamp) -> Option<(Arc<Upgrade>, Vec<Change>)> {
    after.revision = before.revision;
    if *before == after && before.revision > 0 {
        return None;
    }
    after.revision += 1;
    after.was_delayed |= notification::is_delayed(&after);
    let after = Arc::new(after);
    let changes = upgrade_changes(before, &after, now);
    Some((after, changes))
}

fn upgrade_changes(before: &Upgrade, after: &Arc<Upgrade>, now: Timestamp) -> Vec<Change> {
    let mut changes = vec![Change::Upgrade(after.clone())];
    let incident = incident_event(before, after, now);
    // An incident has events of its own, so the reason that an incident brings needs no second event.
    if before.phase() != after.phase() || (before.reason() != after.reason() && incident.is_none()) {
        let event = Event::new(now, after.phase(), after.waits().next());
        changes.push(event.with_default_message(&after.to).for_upgrade(after));
    }
    if let Some(event) = incident {
        changes.push(event.for_upgrade(after));
    }
    if before.running != after.running
        && let Some(version) = &after.running
    {
        changes.push(Change::Version(VersionSeen { at: now, id: after.id.clone(), version: version.clone() }));
    }
    if before.driver_state != after.driver_state
        && let Some(state) = &after.driver_state
    {
        changes.push(message_event(now, "State", state).for_upgrade(after));
    }
    for warning in after.warnings.iter().filter(|warning| !before.warnings.contains(warning)) {
        changes.push(message_event(now, "Warning", warning).for_upgrade(after));
    }
    if before.hook_withdrawal != after.hook_withdrawal
        && let Some(warning) = after.hook_withdrawal.as_ref().and_then(|withdrawal| withdrawal.overrun_warning())
    {
        changes.push(message_event(now, "Warning", &warning).for_upgrade(after));
    }
    changes.extend(notification::of_upgrade(before, after, now).map(Change::Notification));
    match (before.attempt(), after.attempt()) {
        (Some(old), None) if old.result.is_none() => changes.push(Change::WithdrawAttempt(old.id.clone())),
        (Some(old), Some(new)) if old.id == new.id => changes.extend(attempt_changes(after, old, new, now)),
        _ => {}
    }
    changes
}

fn message_event(now: Timestamp, kind: &str, message: &str) -> Event {
    Event { message: message.to_owned(), ..Event::new(now, kind, None) }
}

/// The event for the beginning of an incident, or for its end.
fn incident_event(before: &Upgrade, after: &Upgrade, now: Timestamp) -> Option<Event> {
    match (before.incident(), after.incident()) {
        (None, Some(new)) => Some(Event::new(now, "Incident", Some(&new.wait()))),
        (Some(old), None) => {
            let seconds = now.duration_since(old.since).as_secs().max(0).unsigned_abs();
            let duration = humantime::format_duration(Duration::from_secs(seconds));
            let outcome = if after.on_version().is_some() {
                "the target is healthy again"
            } else {
                "the target is no longer upgraded"
            };
            Some(message_event(now, "IncidentEnded", &one_line(&format!("{outcome} after {duration}: {}", old.cause))))
        }
        (None, None) | (Some(_), Some(_)) => None,
    }
}

/// The events for an attempt's new write and for its program's output, and the counts for its new results.
fn attempt_changes(upgrade: &Upgrade, old: &Attempt, new: &Attempt, now: Timestamp) -> Vec<Change> {
    let mut changes = Vec::new();
    if old.last_write != new.last_write
        && let Some(write) = &new.last_write
    {
        changes.push(message_event(now, "Write", write).for_upgrade(upgrade));
    }
    if old.launch != new.launch
        && let Some(exit) = new.launch.as_ref().and_then(|launch| launch.exit.as_ref())
    {
        for line in exit.output.lines().map(one_line).filter(|line| !line.is_empty()) {
            changes.push(message_event(now, "Output", &line).for_upgrade(upgrade));
        }
    }
    changes.extend(hook_events(&old.hooks, &new.hooks, now).into_iter().map(|event| event.for_upgrade(upgrade)));
    changes.extend(new_results(&upgrade.id.rollout, old, new).into_iter().map(Change::Count));
    changes
}

/// The changes to store for a run, or none if the run is unchanged. `before` may be an earlier run of the rollout.
pub fn run_changes(before: Option<&Run>, after: &Run, now: Timestamp) -> Vec<Change> {
    if before == Some(after) {
        return Vec::new();
    }
    let mut changes = vec![Change::Run(Box::new(after.clone()))];
    changes.extend(choice_events(before, after, now));
    let before = before.filter(|before| before.number == after.number);
    if let Some(exempt) = &after.exempt
        && before.and_then(|run| run.exempt.as_ref()) != Some(exempt)
    {
        changes.push(message_event(now, "Exempt", exempt).for_run(after));
    }
    for pinned in after.digests.iter() {
        if before.is_none_or(|run| run.digests.get(&pinned.image).is_none()) {
            changes.push(message_event(now, "Pinned", &pinned.to_string()).for_run(after));
        }
    }
    for wave in &after.waves {
        let is_unchanged =
            before.is_some_and(|run| run.waves.iter().any(|old| old.name == wave.name && old.phase == wave.phase));
        if !is_unchanged && wave.name.as_str() != DEFAULT_WAVE_NAME && wave.phase != WavePhase::Pending {
            let event = Event { reason: wave.phase.to_string(), ..message_event(now, "Wave", wave.name.as_str()) };
            changes.push(event.for_run(after));
        }
    }
    changes.extend(notification::of_run(before, after, now).into_iter().map(Change::Notification));
    let phase_and_reason = |run: &Run| (run.phase(), run.wait().map(|wait| wait.reason));
    let is_first_choice = after.number.0 == 0 && after.phase() == RunPhase::Superseded;
    if before.map(phase_and_reason) != Some(phase_and_reason(after)) && !is_first_choice {
        let commit = after.commit.clone().filter(|_| before.is_none());
        let event = Event { commit, ..Event::new(now, after.phase(), after.wait().as_ref()) };
        changes.push(event.with_default_message(&after.version).for_run(after));
    }
    changes
}

/// An event for each version, or list of hops, that a `follow` has newly chosen.
fn choice_events(before: Option<&Run>, after: &Run, now: Timestamp) -> Vec<Change> {
    let mut events = Vec::new();
    for follow in &after.follows {
        let earlier = before.and_then(|run| run.follows.iter().find(|earlier| earlier.selector == follow.selector));
        if let Some(choice) = &follow.chosen
            && earlier.is_some_and(|earlier| earlier.chosen != follow.chosen)
        {
            let via = if choice.via.is_empty() { String::new() } else { format!(" via {}", short_list(&choice.via)) };
            let message = one_line(&format!("{}{via}, from {}", choice.version, follow.source_name));
            events.push(message_event(now, "Chosen", &message).for_run(after));
        }
    }
    events
}

/// The changes to store for a cluster, or none if the cluster is unchanged.
pub fn cluster_changes(before: Option<&ClusterState>, after: &Arc<ClusterState>, now: Timestamp) -> Vec<Change> {
    if before == Some(after.as_ref()) {
        return Vec::new();
    }
    let mut changes = vec![Change::Cluster(after.clone())];
    let mut add_event = |event| changes.push(Change::Event(Event { cluster: Some(after.name.clone()), ..event }));
    if let Some(is_reachable) = after.reachable
        && before.and_then(|old| old.reachable) != Some(is_reachable)
    {
        add_event(message_event(now, if is_reachable { "Reachable" } else { "Unreachable" }, &after.message));
    }
    if let Some(replacement) = &after.identities.replacement
        && before.and_then(|old| old.identities.replacement.as_ref()) != Some(replacement)
    {
        add_event(Event::new(now, "Identity", Some(&Wait::new(Reason::IdentityChanged, &after.message))));
    }
    for (component, conditions) in &after.components {
        let old_conditions = before.and_then(|old| old.components.get(component)).map(Box::as_ref).unwrap_or_default();
        for condition in conditions.iter().filter(|condition| condition.status == ConditionStatus::True) {
            let was_true =
                old_conditions.iter().any(|old| old.kind == condition.kind && old.status == condition.status);
            if !was_true {
                let message = format!("{component}: {}", condition.message);
                add_event(Event { reason: condition.kind.to_string(), message, ..Event::new(now, "Health", None) });
            }
        }
    }
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{types::version::Stream, upgrade::attempt::AttemptReport},
        testing::fixtures::{at, ended, upgrading},
    };

    #[test]
    fn an_attempt_is_counted_once_and_an_unchanged_upgrade_writes_nothing() {
        let mut upgrade = upgrading("a");
        upgrade.revision = 1;
        let mut counts = Vec::new();
        for report in [AttemptReport::WriteApplied, AttemptReport::Succeeded, ended(), ended()] {
            let before = upgrade.clone();
            upgrade.report(report, at(40));
            for change in next_revision(&before, upgrade.clone(), at(40)).into_iter().flat_map(|(_, changes)| changes) {
                if let Change::Count(count) = change {
                    counts.push((count.kind.stream, count.bucket, count.total.as_secs()));
                }
            }
        }
        assert_eq!(counts, [(Stream::Y, 60, 40)]);
        assert_eq!(next_revision(&upgrade, upgrade.clone(), at(50)), None);
    }
}
