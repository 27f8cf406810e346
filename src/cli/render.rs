//! Status, history and events as text. Every piece passes through `one_line`, since clusters wrote some of it.

use std::{collections::BTreeMap, time::Duration};

use comfy_table::Table;
use jiff::Timestamp;
use strum::IntoEnumIterator;

use crate::{
    api::{
        history::{AttemptSummary, History},
        status::{ClusterStatus, RolloutStatus, Status, UpgradeStatus, WaveStatus},
    },
    domain::{
        events::change::Event,
        health::ConditionStatus,
        run::WavePhase,
        spec::rollout::DEFAULT_WAVE_NAME,
        types::wait::{Reason, one_line},
        upgrade::Phase,
    },
};

pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn time(at: Timestamp) -> String {
    format!("{at:.0}")
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn joined<const N: usize>(parts: [&str; N], separator: &str) -> String {
    parts.into_iter().filter(|part| !part.is_empty()).map(one_line).collect::<Vec<_>>().join(separator)
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| one_line(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// The phase alone would make a run whose targets are down look clean.
pub fn heading(rollout: &RolloutStatus) -> String {
    match rollout.upgrades.iter().filter(|upgrade| upgrade.incident.is_some()).count() {
        0 => heading_with(rollout, ""),
        unhealthy => heading_with(rollout, &format!(", with {} unhealthy", count(unhealthy, "upgraded target"))),
    }
}

fn heading_with(rollout: &RolloutStatus, remark: &str) -> String {
    let RolloutStatus { name, run, version, phase, message, .. } = rollout;
    joined([&format!("Rollout {name} to {version} (run {run}): {phase}{remark}"), message], ": ")
}

/// The waves and the exemption, where there is anything to say.
pub fn waves(rollout: &RolloutStatus) -> Vec<String> {
    let wave = |wave: &WaveStatus| {
        let soak = humantime::format_duration(Duration::from_secs(wave.soak_remaining_seconds.ceil() as u64));
        let soak = (wave.soak_remaining_seconds > 0.0).then(|| format!("{soak} to soak"));
        let approval = (wave.needs_approval && wave.phase == WavePhase::Pending).then_some("needs approval");
        format!("{} ({})", wave.name, joined([&wave.phase.to_string(), &or_blank(approval), &or_blank(soak)], ", "))
    };
    let has_waves = rollout.waves.iter().any(|wave| wave.name.as_str() != DEFAULT_WAVE_NAME);
    let waves = has_waves.then(|| format!("Waves: {}", rollout.waves.iter().map(wave).collect::<Vec<_>>().join(" > ")));
    waves
        .into_iter()
        .chain(rollout.exempt.as_ref().map(|exempt| format!("It is {exempt}")))
        .map(|line| one_line(&line))
        .collect()
}

pub fn warnings(rollout: &RolloutStatus) -> impl Iterator<Item = String> {
    rollout
        .upgrades
        .iter()
        .flat_map(|it| it.warnings.iter().map(|warning| one_line(&format!("Warning for {}: {warning}", it.cluster))))
}

/// By wave, and then by their turn.
pub fn in_order(rollout: &RolloutStatus) -> Vec<&UpgradeStatus> {
    let mut upgrades: Vec<_> = rollout.upgrades.iter().collect();
    let wave =
        |upgrade: &UpgradeStatus| rollout.waves.iter().position(|wave| wave.name == upgrade.wave).unwrap_or(usize::MAX);
    upgrades.sort_by_cached_key(|it| (wave(it), it.started_at.or(it.expected_start).unwrap_or(Timestamp::MAX)));
    upgrades
}

fn fleet_error(status: &Status) -> Option<String> {
    let lines = status.fleet_error.as_ref()?.lines().map(|line| format!("\n  {}", one_line(line)));
    Some(format!("The fleet file on disk is not in force:{}", lines.collect::<String>()))
}

/// Its stops, and the version that it ends on.
pub fn way(upgrade: &UpgradeStatus) -> String {
    upgrade.path.iter().map(|version| version.as_str()).collect::<Vec<_>>().join(" > ")
}

fn is_rollback_waiting(upgrade: &UpgradeStatus) -> bool {
    upgrade.phase == Phase::RollingBack && upgrade.progress.is_none()
}

/// The phase, with what it would hide: `Upgraded (unhealthy)`.
pub fn qualified_phase(upgrade: &UpgradeStatus) -> String {
    let remarks = [
        (upgrade.incident.is_some(), "unhealthy"),
        (upgrade.excused, "excused"),
        (upgrade.phase == Phase::Upgraded && upgrade.counts_as_failure, "late"),
        (is_rollback_waiting(upgrade), "waiting"),
    ];
    let remarks: Vec<_> = remarks.into_iter().filter(|(applies, _)| *applies).map(|(_, remark)| remark).collect();
    if remarks.is_empty() { upgrade.phase.to_string() } else { format!("{} ({})", upgrade.phase, remarks.join(", ")) }
}

fn phase(upgrade: &UpgradeStatus) -> String {
    let progress = upgrade.progress.filter(|progress| progress.total > 0);
    joined([&qualified_phase(upgrade), &or_blank(progress.map(|it| format!("{}/{}", it.done, it.total)))], " ")
}

pub fn totals(rollout: &RolloutStatus) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for upgrade in &rollout.upgrades {
        let place = Phase::iter().position(|phase| phase == upgrade.phase);
        *counts.entry((place, qualified_phase(upgrade))).or_default() += 1;
    }
    counts.iter().map(|((_, phase), count)| format!("{count} {phase}")).collect::<Vec<_>>().join(", ")
}

fn reason(upgrade: &UpgradeStatus) -> String {
    if let Some(incident) = &upgrade.incident {
        return format!("{} since {}: {}", upgrade.reason, time(incident.since), upgrade.message);
    }
    // The first may be the failure that it answers, and not what it waits for.
    if is_rollback_waiting(upgrade) {
        return upgrade.blockers.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ");
    }
    joined([&upgrade.reason, &upgrade.message], ": ")
}

fn rollout(rollout: &RolloutStatus) -> String {
    let upgrades = &rollout.upgrades;
    let rows = in_order(rollout).into_iter().map(|upgrade| {
        let moves = !upgrade.from.is_empty() && upgrade.from != upgrade.to.as_str();
        [
            upgrade.cluster.to_string(),
            upgrade.wave.to_string(),
            upgrade.target.to_string(),
            phase(upgrade),
            upgrade.from.clone(),
            way(upgrade),
            or_blank(moves.then_some(upgrade.stream)),
            or_blank(upgrade.expected_start.filter(|_| upgrade.progress.is_none()).map(time)),
            reason(upgrade),
        ]
    });
    let mut lines = [vec![heading(rollout)], waves(rollout)].concat();
    if !upgrades.is_empty() {
        lines.extend([
            table(["CLUSTER", "WAVE", "TARGET", "PHASE", "FROM", "TO", "STREAM", "EXPECTED", "REASON"], rows),
            totals(rollout),
        ]);
    }
    lines.extend(
        upgrades.iter().filter_map(|it| Some(one_line(&format!("Held in {}: {}", it.cluster, it.held.as_ref()?)))),
    );
    lines.extend(warnings(rollout));
    lines.join("\n")
}

pub fn status(status: &Status) -> String {
    let down: Vec<_> = status.clusters.iter().filter(|cluster| !cluster.reachable).collect();
    let total = count(status.clusters.len(), "cluster");
    let mut clusters = format!("{total}, {} reachable", status.clusters.len() - down.len());
    clusters.extend(down.iter().map(|it| format!("\n  {}", joined([it.name.as_str(), &it.message], ": "))));
    let blocks = fleet_error(status)
        .into_iter()
        .chain(status.paused.as_ref().map(|note| one_line(&format!("Everything is paused {note}"))))
        .chain(status.rollouts.iter().map(rollout))
        .chain([clusters]);
    blocks.collect::<Vec<_>>().join("\n\n")
}

fn cluster(cluster: &ClusterStatus) -> Vec<String> {
    let state = match cluster.reachable {
        true => format!("is reachable, on Kubernetes {}", cluster.kubernetes_version.as_deref().unwrap_or_default()),
        false => format!("is unreachable: {}", cluster.message),
    };
    let labels: Vec<_> = cluster.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut blocks = vec![joined([&format!("Cluster {} {state}", cluster.name), &labels.join(", ")], "\n  ")];
    blocks.extend(cluster.components.iter().map(|component| {
        let rows = component.conditions.iter().map(|it| {
            let detail = if it.status == ConditionStatus::False {
                String::new()
            } else {
                joined([&it.reason, &it.message], ": ")
            };
            [it.kind.to_string(), it.status.to_string(), time(it.last_transition_time), detail]
        });
        format!("Component {}\n{}", one_line(&component.name), table(["CONDITION", "STATUS", "SINCE", "REASON"], rows))
    }));
    blocks
}

/// What [`qualified_phase`] says in a word, in full.
fn remarks(upgrade: &UpgradeStatus) -> Vec<String> {
    let mut lines = Vec::new();
    if let Some(incident) = &upgrade.incident {
        lines.push(format!("In an incident since {}", time(incident.since)));
    }
    if upgrade.excused {
        lines.push("Excused: its wave's soak goes on without it".into());
    }
    if is_rollback_waiting(upgrade) {
        lines.push("Its rollback has not started".into());
        if upgrade.blockers.iter().any(|wait| matches!(wait.reason, Reason::OutsideWindow | Reason::Frozen)) {
            lines.push("`fleetup rollback --now` lifts windows and freezes".into());
        }
    }
    if upgrade.counts_as_failure {
        let late = if upgrade.phase == Phase::Upgraded { ", since it finished after its deadline" } else { "" };
        lines.push(format!("It counts against maxFailures{late}"));
    }
    lines
}

/// For a status that has been narrowed to one cluster.
pub fn why(status: &Status) -> String {
    let upgrades = status.upgrades().map(|(rollout, upgrade)| {
        let running = upgrade.running.as_ref().map(|version| format!("it runs {version}"));
        let mut lines = vec![
            heading_with(rollout, ""),
            joined([&format!("{} is {}", upgrade.target, phase(upgrade)), &or_blank(running)], "; "),
        ];
        lines.extend(
            upgrade.started_at.map(|at| format!("Started at {}, from {} to {}", time(at), upgrade.from, way(upgrade))),
        );
        lines.extend(upgrade.completed_at.map(|at| format!("Ended at {}", time(at))));
        lines.extend(
            upgrade
                .expected_start
                .zip(upgrade.expected_end)
                .map(|(start, end)| format!("Expected from {} to {}", time(start), time(end))),
        );
        lines.extend(
            upgrade
                .alerts
                .as_ref()
                .filter(|it| !it.is_empty())
                .map(|it| format!("Alerts that fired meanwhile: {}", it.join(", "))),
        );
        lines.extend(
            waves(rollout)
                .into_iter()
                .take(1)
                .map(|waves| format!("It is in wave {}. {waves}", upgrade.wave))
                .filter(|_| upgrade.wave.as_str() != DEFAULT_WAVE_NAME),
        );
        lines.extend(remarks(upgrade));
        lines.extend(upgrade.blockers.iter().map(ToString::to_string));
        lines.extend(upgrade.held.as_ref().map(|held| format!("Held: {held}")));
        lines.extend(upgrade.state.as_ref().map(|state| format!("State: {state}")));
        lines.extend(upgrade.warnings.iter().map(|warning| format!("Warning: {warning}")));
        lines.iter().map(|line| one_line(line)).collect::<Vec<_>>().join("\n  ")
    });
    let mut blocks: Vec<_> =
        status.clusters.iter().flat_map(cluster).chain(upgrades).chain(fleet_error(status)).collect();
    if status.rollouts.is_empty() {
        blocks.push("No rollout selects this cluster.".into());
    }
    blocks.join("\n\n")
}

pub fn event(event: &Event) -> String {
    let subject = joined([&or_blank(event.rollout.as_ref()), &or_blank(event.cluster.as_ref())], " on ");
    let what = joined([&subject, &event.kind, &event.reason, &event.message], ": ");
    format!("{} {what}", time(event.at))
}

fn attempt(attempt: &AttemptSummary) -> [String; 9] {
    let took = attempt.completed_at.map(|end| end.duration_since(attempt.started_at).as_secs().max(0).unsigned_abs());
    [
        time(attempt.started_at),
        attempt.upgrade.cluster.to_string(),
        attempt.upgrade.rollout.to_string(),
        attempt.from.to_string(),
        attempt.to.to_string(),
        attempt.stream.to_string(),
        attempt.result.map_or("in flight".into(), |result| result.to_string()),
        or_blank(took.map(|seconds| humantime::format_duration(Duration::from_secs(seconds)))),
        joined([&attempt.reason, &attempt.message], ": "),
    ]
}

pub fn history(History { attempts, versions, events, .. }: &History) -> String {
    let mut blocks = Vec::new();
    if !attempts.is_empty() {
        let header = ["STARTED", "CLUSTER", "ROLLOUT", "FROM", "TO", "STREAM", "RESULT", "TOOK", "REASON"];
        blocks.push(format!("Attempts\n{}", table(header, attempts.iter().map(attempt))));
    }
    if !versions.is_empty() {
        let rows = versions
            .iter()
            .map(|it| [time(it.at), it.id.cluster.to_string(), it.id.target.to_string(), it.version.to_string()]);
        blocks.push(format!("Versions\n{}", table(["SEEN", "CLUSTER", "TARGET", "VERSION"], rows)));
    }
    if !events.is_empty() {
        blocks.push(format!("Events\n{}", events.iter().map(event).collect::<Vec<_>>().join("\n")));
    }
    if blocks.is_empty() { "Nothing is recorded for that.".into() } else { blocks.join("\n\n") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        domain::{
            health::TargetHealth,
            types::wait::Wait,
            upgrade::{SoakRole, Upgrade, UpgradeEvent, attempt::AttemptReport},
        },
        testing::fixtures::{at, finished, note, state_of},
    };

    fn in_an_incident(cluster: &str, weight: SoakRole) -> Upgrade {
        let mut upgrade = finished(cluster, AttemptReport::Succeeded);
        let mut health = TargetHealth::default();
        let terms = upgrade.attempt().unwrap().policy.clone();
        health.observe_fault("pod cart-2 crashes", Duration::ZERO, false, &terms, at(60));
        let waits = health.incident.iter().map(|incident| incident.wait()).collect();
        upgrade.transition(UpgradeEvent::HealthObserved { health, soak_role: weight, waits }, at(60));
        upgrade
    }

    #[track_caller]
    fn assert_has(text: &str, parts: &[&str]) {
        for part in parts {
            assert!(text.contains(part), "{part:?} is not in:\n{text}");
        }
    }

    #[test]
    fn a_target_in_an_incident_is_not_counted_as_clean_in_a_completed_run() {
        let upgrades = vec![
            finished("a", AttemptReport::Succeeded),
            in_an_incident("b", SoakRole::Counted),
            in_an_incident("c", SoakRole::Excused),
        ];
        let fleet = Status::of(&state_of(upgrades));
        let mut completed = fleet.clone();
        completed.rollouts[0].phase = crate::domain::run::RunPhase::Completed;
        assert_has(
            &status(&completed),
            &[
                "Completed, with 2 upgraded targets unhealthy",
                "Unhealthy since 2027-01-15T08:01:00Z: pod cart-2 crashes",
                "1 Upgraded, 1 Upgraded (unhealthy), 1 Upgraded (unhealthy, excused)",
            ],
        );
        assert_has(&why(&fleet), &["In an incident since 2027-01-15T08:01:00Z", "pod cart-2 crashes", "Excused"]);
    }

    #[test]
    fn a_rollback_that_waits_says_for_what() {
        let mut upgrade = finished("a", AttemptReport::Succeeded);
        let mut rollback = upgrade.rollback_request(note(), None, false).unwrap();
        rollback.cause = Some(Wait::new(Reason::SoakFailed, "it crashes"));
        upgrade.transition(UpgradeEvent::RollbackRequested(rollback), at(60));
        let waits = vec![Wait::new(Reason::WaitingForSlot, "b goes first")];
        upgrade.transition(UpgradeEvent::Blocked { waits, defer: false }, at(60));
        let fleet = Status::of(&state_of(vec![upgrade]));
        assert_has(
            &status(&fleet),
            &["1 RollingBack (waiting)", "SoakFailed: it crashes; WaitingForSlot: b goes first"],
        );
        assert_has(&why(&fleet), &["Its rollback has not started", "WaitingForSlot: b goes first"]);
    }
}
