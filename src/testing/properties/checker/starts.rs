//! The invariants of a start, written independently of admission's rules.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    domain::{
        events::state::State,
        schedule::{
            time_after,
            window::{Recurrence, Window},
        },
        spec::rollout::WaveSpec,
        types::{int_or_percent::IntOrPercent, names::UpgradeId, wait::Reason},
        upgrade::{Phase, Upgrade, attempt::AttemptStage},
    },
    testing::properties::world::{World, covers, start_time},
};

fn is_open(window: &Window, at: Timestamp) -> bool {
    let Recurrence::Weekly { days, from, to } = &window.recurrence else {
        unreachable!("every world has only weekly windows")
    };
    let local = at.to_zoned(window.zone.clone());
    let opens_today = days.contains(&local.weekday());
    let opened_yesterday = days.contains(&local.weekday().previous());
    let time = local.time();
    if from < to {
        opens_today && *from <= time && time < *to
    } else {
        (opens_today && time >= *from) || (opened_yesterday && time < *to)
    }
}

/// Panics if this upgrade, which is in flight in `state`, should not have started now.
pub fn check_start(world: &World, state: &State, upgrade: &Upgrade, now: Timestamp) {
    let id = &upgrade.id;
    let spec = world.rollout(&id.rollout);
    check_schedule(world, upgrade, now);
    check_slots(world, state, upgrade);

    let own_wave = spec.waves.iter().position(|wave| wave.name == upgrade.wave).unwrap();
    for (index, wave) in spec.waves.iter().enumerate() {
        let members = members_of(state, upgrade, wave);
        let count_in = |phases: &[Phase]| {
            let in_phase = members.iter().filter(|member| phases.contains(&member.phase()));
            in_phase.filter(|member| member.reason() != Some(Reason::WindowBreached)).count()
        };
        let failures = count_in(&[Phase::Failed, Phase::RolledBack, Phase::RollingBack]);
        assert!(
            failures <= wave.max_failures.resolve(members.len()),
            "{id:?} has started while a wave is over its maxFailures"
        );
        let deferred = members.iter().filter(|member| member.phase() == Phase::Deferred);
        let deferred: Vec<_> = deferred.map(|member| &member.id).collect();
        assert!(
            is_within_max_deferred(world, wave, members.len(), &deferred, now),
            "wave {} is over its maxDeferred",
            wave.name
        );
        if index < own_wave {
            // Every member of an earlier wave, except the deferred members, must have ended and soaked by now.
            let left_out = members.iter().filter(|member| !has_ended_and_soaked(member, wave, now));
            let left_out: Vec<_> = left_out.map(|member| &member.id).collect();
            assert!(is_within_max_deferred(world, wave, members.len(), &left_out, now), "{id:?} is ahead of its wave");
            assert!(members.iter().any(|member| member.is_on_final_version()), "{id:?} had no canary");
        }
    }
    for earlier in spec.after.iter().map(|earlier| &earlier.name) {
        let mut in_same_cluster = state.upgrades_in(earlier, &id.cluster);
        assert!(in_same_cluster.all(|other| other.is_on_final_version()), "{id:?} is ahead of rollout {earlier}");
    }
}

/// A percentage limits the targets, of which the wave has `size`. So does a count, except that a cluster which has
/// been unreachable counts once for all its targets.
pub fn is_within_max_deferred(
    world: &World,
    wave: &WaveSpec,
    size: usize,
    left_out: &[&UpgradeId],
    now: Timestamp,
) -> bool {
    let IntOrPercent::Count(count) = wave.max_deferred else {
        return left_out.len() <= wave.max_deferred.resolve(size);
    };
    let has_had_outage = |id: &&UpgradeId| world.clusters[&id.cluster].outages.iter().any(|outage| outage.start <= now);
    let (unreachable, others): (Vec<_>, Vec<_>) = left_out.iter().copied().partition(has_had_outage);
    let unreachable_clusters: BTreeSet<_> = unreachable.iter().map(|id| &id.cluster).collect();
    unreachable_clusters.len() + others.len() <= count
}

/// The upgrades in one wave of the rollout that `upgrade` belongs to.
fn members_of<'a>(state: &'a State, upgrade: &'a Upgrade, wave: &WaveSpec) -> Vec<&'a Upgrade> {
    state.upgrades_of(&upgrade.id.rollout).filter(|member| member.wave == wave.name).map(AsRef::as_ref).collect()
}

fn has_ended_and_soaked(upgrade: &Upgrade, wave: &WaveSpec, now: Timestamp) -> bool {
    // An upgrade that is rolling back has failed, which `maxFailures` limits.
    let has_ended = !matches!(upgrade.phase(), Phase::New | Phase::Pending | Phase::Deferred | Phase::Upgrading);
    let completed_at = upgrade.attempt().and_then(|attempt| attempt.completed_at).unwrap_or(start_time());
    has_ended && (!upgrade.is_on_final_version() || time_after(completed_at, wave.soak) <= now)
}

fn check_schedule(world: &World, upgrade: &Upgrade, now: Timestamp) {
    let id = &upgrade.id;
    let schedule = &world.schedules[world.clusters[&id.cluster].region];
    for window in schedule.windows.iter().flatten() {
        assert!(
            is_open(window, now) && is_open(window, time_after(now, window.min_remaining)),
            "{id:?} is outside its window at {now}"
        );
    }
    let is_frozen =
        schedule.freezes.iter().any(|freeze| covers(freeze.span, now) && freeze.scope.covers(upgrade.stream()));
    assert!(!is_frozen, "{id:?} has started during a freeze");
    assert!(world.rollout(&id.rollout).upgrade_at.is_none_or(|at| at <= now), "{id:?} has started before upgradeAt");
}

fn is_moving(upgrade: &Upgrade) -> bool {
    let stage = upgrade.in_flight().map(|attempt| attempt.stage);
    !upgrade.has_released_slots() && matches!(stage, Some(AttemptStage::Forward | AttemptStage::RollingBack))
}

/// Panics if there is no slot for this upgrade or rollback, which is in flight in `state`.
pub fn check_slots(world: &World, state: &State, upgrade: &Upgrade) {
    let id = &upgrade.id;
    let operation = if upgrade.rollback().is_some() { "rollback" } else { "upgrade" };
    let moving: Vec<_> = state.upgrades.values().filter(|other| is_moving(other)).collect();
    let in_cluster: Vec<_> = moving.iter().filter(|other| other.id.cluster == id.cluster).collect();
    for other in &in_cluster {
        let allowed = world.rollout(&other.id.rollout).max_concurrent_per_cluster;
        assert!(in_cluster.len() <= allowed, "{id:?}: the {operation} has no slot in its cluster");
    }

    let region_of = |upgrade: &Upgrade| world.clusters[&upgrade.id.cluster].region;
    for limit in world.spec.limits.iter().filter(|limit| limit.scope.covers(upgrade.stream())) {
        let same_group = moving.iter().filter(|other| limit.per.is_none() || region_of(other) == region_of(upgrade));
        let count = same_group.filter(|other| limit.scope.covers(other.stream())).count();
        assert!(count <= limit.max_concurrent.resolve(0), "{id:?}: the {operation} has no slot under {limit:?}");
    }

    let wave = world.rollout(&id.rollout).waves.iter().find(|wave| wave.name == upgrade.wave).unwrap();
    let members = members_of(state, upgrade, wave);
    let count = members.iter().filter(|member| is_moving(member)).count();
    assert!(
        count <= wave.max_concurrent.resolve(members.len()).max(1),
        "{id:?}: the {operation} has no slot in its wave"
    );
}
