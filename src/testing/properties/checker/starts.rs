//! The rules of a start, written apart from the ledger's.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{
    domain::{
        events::state::State,
        schedule::{
            time_after,
            window::{Recurrence, Window},
        },
        types::wait::Reason,
        upgrade::{Phase, Upgrade, attempt::AttemptStage},
    },
    testing::properties::world::{World, beginning, covers},
};

fn is_open(window: &Window, at: Timestamp) -> bool {
    let Recurrence::Weekly { days, from, to } = &window.recurrence else { unreachable!() };
    let local = at.to_zoned(window.zone.clone());
    let (today, yesterday) = (days.contains(&local.weekday()), days.contains(&local.weekday().previous()));
    let time = local.time();
    if from < to { today && *from <= time && time < *to } else { (today && time >= *from) || (yesterday && time < *to) }
}

/// Panics if this upgrade, which is in flight in `state`, should not have been set moving now.
pub fn judge_start(world: &World, state: &State, upgrade: &Upgrade, now: Timestamp) {
    let (id, stream) = (&upgrade.id, upgrade.stream());
    let (cluster, roster) =
        (&world.clusters[&id.cluster], world.agenda.rollouts.iter().find(|it| it.spec.name == id.rollout).unwrap());
    let hours = &world.hours[cluster.region];
    for window in hours.windows.iter().flatten() {
        assert!(
            is_open(window, now) && is_open(window, time_after(now, window.min_remaining)),
            "{id:?} is outside its window at {now}"
        );
    }
    assert!(!hours.freezes.iter().any(|it| covers(it.span, now) && it.scope.covers(stream)), "{id:?} is frozen");
    assert!(roster.spec.upgrade_at.is_none_or(|at| at <= now), "{id:?} is early");

    judge_slots(world, state, upgrade);

    let own = roster.spec.waves.iter().position(|wave| wave.name == upgrade.wave).unwrap();
    for (index, wave) in roster.spec.waves.iter().enumerate() {
        let members: Vec<_> = state.upgrades_of(&id.rollout).filter(|it| it.wave == wave.name).collect();
        let count = |phases: &[Phase]| {
            members
                .iter()
                .filter(|it| phases.contains(&it.phase()) && it.reason() != Some(Reason::WindowBreached))
                .count()
        };
        assert!(
            count(&[Phase::Failed, Phase::RolledBack, Phase::RollingBack]) <= wave.max_failures.resolve(members.len()),
            "{id:?} is past a spent budget"
        );
        assert!(count(&[Phase::Deferred]) <= wave.max_deferred.resolve(members.len()), "too many are left behind");
        if index < own {
            // All but those that were left behind had ended, and soaked, by now.
            let is_done = |it: &&&Arc<Upgrade>| !it.phase().is_waiting() && it.phase() != Phase::Upgrading;
            let has_soaked = |it: &&&Arc<Upgrade>| {
                !it.is_on_final_version()
                    || time_after(it.attempt().and_then(|it| it.completed_at).unwrap_or(beginning()), wave.soak) <= now
            };
            assert!(
                members.iter().filter(is_done).filter(has_soaked).count() + wave.max_deferred.resolve(members.len())
                    >= members.len(),
                "{id:?} is ahead of its wave"
            );
            assert!(members.iter().any(|it| it.is_on_final_version()), "{id:?} had no canary");
        }
    }
    for earlier in &roster.spec.after {
        assert!(
            state.upgrades_in(earlier, &id.cluster).all(|it| it.is_on_final_version()),
            "{id:?} is ahead of rollout {earlier}"
        );
    }
}

/// Panics if there is no room for this upgrade or rollback, which is in flight in `state`.
pub fn judge_slots(world: &World, state: &State, upgrade: &Upgrade) {
    let id = &upgrade.id;
    let is_moving = |it: &&Arc<Upgrade>| {
        !it.is_parked()
            && it.in_flight().is_some_and(|attempt| matches!(attempt.stage, AttemptStage::Forward | AttemptStage::Back))
    };
    let moving: Vec<_> = state.upgrades.values().filter(is_moving).collect();
    assert_eq!(moving.iter().filter(|it| it.id.cluster == id.cluster).count(), 1, "{id:?} is not alone in its cluster");
    let region = world.clusters[&id.cluster].region;
    for limit in world.agenda.limits.iter().filter(|limit| limit.scope.covers(upgrade.stream())) {
        let shares = |it: &&&Arc<Upgrade>| limit.per.is_none() || world.clusters[&it.id.cluster].region == region;
        let count = moving.iter().filter(shares).filter(|it| limit.scope.covers(it.stream())).count();
        assert!(count <= limit.max_concurrent.resolve(0), "{id:?} has no slot under {limit:?}");
    }

    let roster = world.agenda.rollouts.iter().find(|it| it.spec.name == id.rollout).unwrap();
    let wave = roster.spec.waves.iter().find(|wave| wave.name == upgrade.wave).unwrap();
    let size = state.upgrades_of(&id.rollout).filter(|it| it.wave == wave.name).count();
    let count = moving.iter().filter(|it| it.id.rollout == id.rollout && it.wave == wave.name).count();
    assert!(count <= wave.max_concurrent.resolve(size).max(1), "{id:?} has no slot in its wave");
}
