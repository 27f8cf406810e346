//! Random fleets, faults and restarts on a virtual clock. Only tests and benchmarks call it.

mod judge;
#[cfg(test)]
mod tests;
mod world;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use self::{
    judge::judge,
    world::{Cluster, World, beginning, covers},
};
use super::{
    fixtures::{ended, fault},
    forecast::Forecast,
    ledger::{Activity, Leave},
    names::{ClusterName, UpgradeId},
    rehearsal::Rehearsal,
    run::RunPhase,
    schedule::later,
    state::State,
    upgrade::{
        SlotState, Upgrade, UpgradeEvent,
        attempt::{Report, Stage},
    },
    wait::{Reason, Wait},
    window::Span,
};

const TAKES: Duration = Duration::from_mins(25);

/// How often each fault has hit something.
type Fired = BTreeMap<&'static str, u64>;

/// Plays the fleet as the actors would: every alarm rings, and everyone who is woken looks.
fn play(world: &World, state: State, fired: &mut Fired) -> (State, Forecast) {
    let mut fire = |fault, times: usize| *fired.entry(fault).or_default() += times as u64;
    let begin = |state, now| Rehearsal::new(state, &world.agenda, "ours".into(), Some(Duration::from_mins(10)), now);
    let (mut fleet, mut now, mut spans) = (begin(state, beginning()), beginning(), Forecast::new());
    let mut alarms: BTreeMap<ClusterName, Timestamp> = world.clusters.keys().map(|name| (name.clone(), now)).collect();
    let mut steps = BTreeMap::<UpgradeId, Timestamp>::new();
    let turns = |it: &Cluster| [it.down, it.sick].into_iter().flatten().flat_map(|span| [span.start, span.end]);
    let mut upsets: BTreeSet<_> =
        world.clusters.values().flat_map(turns).chain(world.restarts.iter().copied()).collect();
    for _ in 0..200_000 {
        let mut looks: BTreeSet<_> = alarms.extract_if(.., |_, at| *at <= now).map(|(name, _)| name).collect();
        if upsets.remove(&now) {
            looks.extend(world.clusters.keys().cloned());
            if world.restarts.contains(&now) {
                fire("restarts with an attempt in flight", usize::from(!steps.is_empty()));
                fire("restarts", 1);
                let results = fleet.results;
                fleet = begin(fleet.ledger.into_state(), now);
                fleet.results = results;
            }
        }
        for (id, _) in steps.extract_if(.., |_, at| *at <= now).collect::<Vec<_>>() {
            fire("steps cut off by an outage", covers(world.clusters[&id.cluster].down, now).into());
            if step(world, &mut fleet, &id, now) {
                looks.insert(id.cluster);
            } else {
                steps.insert(id, later(now, Duration::from_mins(47)));
            }
        }
        let wake = fleet.ledger.review(now).wake;
        looks.extend(wake.called.into_iter().chain(wake.told));
        for cluster in &looks {
            fire("looks cut off by an outage", covers(world.clusters[cluster].down, now).into());
            fire("looks at an unhealthy cluster", covers(world.clusters[cluster].sick, now).into());
            let looked = fleet.look(cluster, now, |upgrade| world.find(upgrade, now));
            let is_owed = fleet.upgrades_in(cluster).any(|it| it.waits_for(Reason::InProgress) && it.is_waiting());
            // Nobody is here to lift a halt, so the nights that follow need not be played.
            let is_held =
                |it: &Arc<Upgrade>| !it.is_waiting() || it.obstacles().iter().any(|wait| wait.reason.is_hold());
            let rings = now < later(beginning(), Duration::from_hours(24 * 14))
                || !fleet.upgrades_in(cluster).all(is_held)
                || looked.deadline.is_some();
            alarms.extend(
                [looked.watch, looked.clock_changes_at.filter(|_| rings), is_owed.then_some(now)]
                    .into_iter()
                    .flatten()
                    .min()
                    .map(|at| (cluster.clone(), at)),
            );
            let Some(upgrade) = looked.began else { continue };
            if upgrade.in_flight().unwrap().is_starting() {
                judge(world, fleet.ledger.state(), &upgrade, now);
                assert!(
                    spans.insert(upgrade.id.clone(), Span { start: now, end: later(now, TAKES) }).is_none(),
                    "started twice"
                );
                fire("starts", 1);
                fire("starts of a bad version", world.clusters[cluster].fails.into());
                fleet.report(&upgrade.id, Report::Landed, now);
            }
            steps.insert(upgrade.id.clone(), later(now, TAKES));
        }
        if looks.is_empty() {
            let next = alarms
                .values()
                .chain(steps.values())
                .chain(upsets.first())
                .copied()
                .chain(fleet.ledger.next_change())
                .min();
            match next.filter(|next| *next < later(beginning(), Duration::from_hours(24 * 200))) {
                Some(next) => now = next,
                None => {
                    assert_eq!(fleet.results, (spans.len() - steps.len()) as u64, "a result is lost, or counted twice");
                    return (fleet.ledger.into_state(), spans);
                }
            }
        }
    }
    panic!("it does not come to rest");
}

/// The Upgrader's part. True once the attempt has ended.
fn step(world: &World, fleet: &mut Rehearsal, id: &UpgradeId, now: Timestamp) -> bool {
    let (cluster, upgrade) = (&world.clusters[&id.cluster], fleet.ledger.state().upgrades[id].clone());
    let report = |fleet: &mut Rehearsal, report| fleet.report(id, report, now);
    if covers(cluster.down, now) {
        report(fleet, Report::Waiting(Wait::new(Reason::Unreachable, "")));
        return false;
    }
    match fleet.ledger.leave(&upgrade, Activity::Write, now) {
        Leave::Hold(wait) => {
            report(fleet, Report::Waiting(wait));
            return false;
        }
        Leave::Resume => {
            fleet.transition(id, UpgradeEvent::SlotChanged(SlotState::Held), now);
            judge(world, fleet.ledger.state(), &upgrade, now);
        }
        other => assert_eq!(other, Leave::Go),
    }
    if cluster.fails && upgrade.in_flight().unwrap().fault.is_none() {
        report(fleet, Report::Fault(fault()));
    }
    if !matches!(fleet.ledger.state().upgrades[id].in_flight().unwrap().stage, Stage::Tidying(_)) {
        report(fleet, Report::Reached);
    }
    report(fleet, ended());
    true
}

/// Plays a faulty fleet for each seed, and panics if one breaks a rule.
pub fn rehearse_faults(seeds: Range<u64>) -> Fired {
    let mut fired = Fired::new();
    for seed in seeds {
        let played = catch_unwind(AssertUnwindSafe(|| play(&World::new(seed, true), State::default(), &mut fired)));
        let (state, _) = played.unwrap_or_else(|_| panic!("seed {seed} breaks a rule"));
        for run in state.runs.values() {
            // Every fault is over by now, so only a person can be awaited.
            let awaited = run.wait().map(|wait| wait.reason);
            let mut waits = state.upgrades_of(&run.rollout).flat_map(|it| it.waits());
            let is_named = waits.any(|wait| wait.reason == Reason::WaitingForRollout)
                || matches!(awaited, Some(Reason::Halted | Reason::NoCanary | Reason::WaitingForRollout));
            assert!(is_named || matches!(run.phase(), RunPhase::Completed | RunPhase::Incomplete), "{seed}: {run:#?}");
        }
        assert!(state.upgrades.values().all(|it| !it.phase().is_waiting() || it.reason().is_some()), "{seed}");
    }
    fired
}
