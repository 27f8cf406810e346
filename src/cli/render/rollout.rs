//! The text for rollouts and upgrades that `status`, `why` and `plan` share.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use strum::IntoEnumIterator;

use super::{count, format_time, join_nonempty, or_empty};
use crate::{
    api::{
        follow::FollowStatus,
        status::{RolloutStatus, UpgradeStatus, WaveStatus},
    },
    domain::{
        run::WavePhase,
        spec::rollout::DEFAULT_WAVE_NAME,
        types::{names::short_list, wait::one_line},
        upgrade::{Phase, attempt::Progress},
    },
};

/// A fleet with a mirror for each cluster pins as many images as it has clusters.
const MAX_SHOWN_IMAGES: usize = 10;

/// The rollout's heading. It counts unhealthy targets, because the phase alone would make such a run look fine.
pub fn heading(rollout: &RolloutStatus) -> String {
    match rollout.upgrades.iter().filter(|upgrade| upgrade.incident.is_some()).count() {
        0 => heading_with(rollout, ""),
        unhealthy => heading_with(rollout, &format!(", with {} unhealthy", count(unhealthy, "upgraded target"))),
    }
}

pub fn heading_with(rollout: &RolloutStatus, remark: &str) -> String {
    let RolloutStatus { name, run, version, phase, message, .. } = rollout;
    let title = if version.is_unchosen() { name.to_string() } else { format!("{name} to {version} (run {run})") };
    join_nonempty([&format!("Rollout {title}: {phase}{remark}"), message], ": ")
}

/// For each `follow`: its source, its choice, the next version, and why newer versions are not taken.
pub fn follows(rollout: &RolloutStatus) -> Vec<String> {
    let mut lines = Vec::new();
    for FollowStatus { selector, source, range, chosen, via, next, message, passed_over, last_read, .. } in
        &rollout.follow
    {
        let scope = if selector.is_empty() { String::new() } else { format!(" for {selector}") };
        let read = last_read.map_or("never read".to_owned(), |at| format!("last read {}", format_time(at)));
        lines.push(format!("Follows {range} of {source}{scope}, {read}"));
        let hops = if via.is_empty() { String::new() } else { format!(", via {}", short_list(via)) };
        lines.push(format!("  Chosen: {}{hops}", chosen.as_ref().map_or("none yet", |version| version.as_str())));
        let next_text = next.as_ref().map_or("none", |version| version.as_str());
        lines.push(join_nonempty([&format!("  Next: {next_text}"), message], ": "));
        for newer in passed_over.iter().filter(|newer| Some(&newer.version) != next.as_ref()) {
            lines.push(format!("  Not taken: {} {}", newer.version, newer.reason));
        }
    }
    lines
}

/// The lines for `follow`, the waves, the exemption, blocked versions and pinned images, each only if the rollout has any.
pub fn waves(rollout: &RolloutStatus) -> Vec<String> {
    let describe_wave = |wave: &WaveStatus| {
        let soak = humantime::format_duration(Duration::from_secs(wave.soak_remaining_seconds.ceil() as u64));
        let soak = (wave.soak_remaining_seconds > 0.0).then(|| format!("{soak} to soak"));
        let approval = (wave.needs_approval && wave.phase == WavePhase::Pending).then_some("needs approval");
        format!(
            "{} ({})",
            wave.name,
            join_nonempty([&wave.phase.to_string(), &or_empty(approval), &or_empty(soak)], ", ")
        )
    };
    let has_waves = rollout.waves.iter().any(|wave| wave.name.as_str() != DEFAULT_WAVE_NAME);
    let mut lines = follows(rollout);
    if has_waves {
        let waves: Vec<_> = rollout.waves.iter().map(describe_wave).collect();
        lines.push(one_line(&format!("Waves: {}", waves.join(" > "))));
    }
    lines.extend(rollout.commit.iter().map(|commit| format!("The run began at commit {commit:.10} of the fleet file")));
    if let Some(exempt) = &rollout.exempt {
        lines.push(one_line(&format!("The rollout is {exempt}")));
    }
    for wave in rollout.waves.iter().filter(|wave| !wave.approvals.is_empty()) {
        let approvals: Vec<_> = wave.approvals.iter().map(ToString::to_string).collect();
        lines.push(one_line(&format!("Approvals of wave {}: {}", wave.name, approvals.join("; "))));
    }
    if !rollout.on_blocked_version.is_empty() {
        lines.push(format!("On a blocked version: {}", short_list(&rollout.on_blocked_version)));
    }
    lines.extend(pinned_images(rollout));
    lines
}

pub fn pinned_images(rollout: &RolloutStatus) -> Vec<String> {
    let shown = rollout.pinned_images.iter().take(MAX_SHOWN_IMAGES);
    let mut lines: Vec<_> = shown.map(|image| one_line(&format!("Pinned: {image}"))).collect();
    if rollout.pinned_images.len() > MAX_SHOWN_IMAGES {
        lines.push(format!("Pinned: {} more, which `-o json` lists", rollout.pinned_images.len() - MAX_SHOWN_IMAGES));
    }
    lines
}

pub fn warnings(rollout: &RolloutStatus) -> impl Iterator<Item = String> {
    rollout.upgrades.iter().flat_map(|upgrade| {
        upgrade.warnings.iter().map(|warning| one_line(&format!("Warning for {}: {warning}", upgrade.cluster)))
    })
}

/// The upgrades by wave, and within a wave by their actual or expected start.
pub fn upgrades_in_order(rollout: &RolloutStatus) -> Vec<&UpgradeStatus> {
    let mut upgrades: Vec<_> = rollout.upgrades.iter().collect();
    let wave_index =
        |upgrade: &UpgradeStatus| rollout.waves.iter().position(|wave| wave.name == upgrade.wave).unwrap_or(usize::MAX);
    upgrades.sort_by_cached_key(|upgrade| {
        (wave_index(upgrade), upgrade.started_at.or(upgrade.expected_start).unwrap_or(Timestamp::MAX))
    });
    upgrades
}

/// The hops and the final version, such as `1.33 > 1.34`.
pub fn upgrade_path(upgrade: &UpgradeStatus) -> String {
    upgrade.path.iter().map(|version| version.as_str()).collect::<Vec<_>>().join(" > ")
}

pub fn is_rollback_waiting(upgrade: &UpgradeStatus) -> bool {
    upgrade.phase == Phase::RollingBack && upgrade.progress.is_none()
}

/// The phase, with qualifiers for what the phase alone would hide, such as `Upgraded (unhealthy)`.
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

pub fn phase_with_progress(upgrade: &UpgradeStatus) -> String {
    let progress = upgrade.progress.filter(|progress| progress.total > 0);
    join_nonempty(
        [&qualified_phase(upgrade), &or_empty(progress.map(|Progress { done, total }| format!("{done}/{total}")))],
        " ",
    )
}

/// How many upgrades are in each phase.
pub fn totals(rollout: &RolloutStatus) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    for upgrade in &rollout.upgrades {
        let position = Phase::iter().position(|phase| phase == upgrade.phase);
        *counts.entry((position, qualified_phase(upgrade))).or_default() += 1;
    }
    counts.iter().map(|((_, phase), count)| format!("{count} {phase}")).collect::<Vec<_>>().join(", ")
}
