//! Random fleets, faults and restarts on a virtual clock. Every start is judged by rules written apart from the ledger's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use jiff::{
    Timestamp,
    civil::{Time, Weekday},
    tz::TimeZone,
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    agenda::{Agenda, Limit, Roster, Scope},
    attempt::Report,
    finding::Finding,
    fixtures::{self, ended, fault},
    forecast::{Durations, Forecast, forecast},
    ledger::{Activity, Leave},
    names::{ClusterName, Labels, UpgradeId},
    quota::Quota,
    rehearsal::Rehearsal,
    rollout::{Member, Rules, Wave},
    run::RunPhase,
    schedule::{Freeze, Hours, later},
    state::State,
    survey::{Position, Survey},
    upgrade::{Phase, Upgrade},
    version::Stream,
    wait::{Reason, Wait},
    window::{Pattern, Span, Window},
};

const TAKES: Duration = Duration::from_mins(25);
const ZONES: [&str; 3] = ["Europe/Berlin", "America/New_York", "Asia/Kolkata"];

/// Both zones that have them change their clocks within the three weeks after this.
fn beginning() -> Timestamp {
    "2027-03-12T09:13:00Z".parse().unwrap()
}

fn minutes(rng: &mut Rng, most: u64) -> Duration {
    Duration::from_mins(rng.u64(1..=most))
}

fn spell(rng: &mut Rng, within: u64, longest: u64) -> Span {
    let start = later(beginning(), minutes(rng, within));
    Span { start, end: later(start, minutes(rng, longest)) }
}

fn covers(span: Option<Span>, now: Timestamp) -> bool {
    span.is_some_and(|span| span.start <= now && now < span.end)
}

struct Cluster {
    region: usize,
    from: &'static str,
    fails: bool,
    down: Option<Span>,
    sick: Option<Span>,
}

struct World {
    clusters: BTreeMap<ClusterName, Cluster>,
    agenda: Arc<Agenda>,
    /// By region.
    hours: Vec<Arc<Hours>>,
    restarts: Vec<Timestamp>,
}

impl World {
    fn new(seed: u64, faulty: bool) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let cluster = |index| {
            let [fails, down, sick] = [12, 4, 6].map(|odds| faulty && rng.u8(..odds) == 0);
            let (down, sick) = (down.then(|| spell(rng, 3000, 3000)), sick.then(|| spell(rng, 3000, 300)));
            let from = ["1.0.0", "1.1.0", "1.1.0", "1.0.0", "1.1.1"][rng.usize(..5)];
            (format!("c{index:02}").as_str().into(), Cluster { region: rng.usize(..3), from, fails, down, sick })
        };
        let clusters: BTreeMap<ClusterName, _> = (0..seed % 24 + 1).map(cluster).collect();
        let hours: Vec<_> = ZONES.iter().map(|zone| Arc::new(hours(rng, zone))).collect();
        let roster = |index: usize| {
            let waves: Vec<_> = (0..rng.usize(1..4)).map(|index| wave(rng, index)).collect();
            let member = |(name, cluster): (&ClusterName, &Cluster)| Member {
                id: UpgradeId {
                    rollout: ["a", "b"][index].into(),
                    cluster: name.clone(),
                    target: ["a", "b"][index].into(),
                },
                wave: Some(rng.usize(..waves.len())),
                hours: cluster.region,
            };
            let members = clusters.iter().map(member).collect();
            let mut rules =
                Rules { name: ["a", "b"][index].into(), waves, hours: hours.clone(), ..fixtures::rules("1.1.1") };
            rules.after.extend((index == 1 && rng.bool()).then(|| "a".into()));
            rules.upgrade_at = (rng.u8(..4) == 0).then(|| later(beginning(), minutes(rng, 2000)));
            rules.start_within = (rng.u8(..5) == 0).then(|| minutes(rng, 5000));
            (rules.terms.progress_deadline, rules.terms.auto_rollback) = (Duration::from_mins(20), rng.bool());
            Roster { rules: Arc::new(rules), members }
        };
        let rosters = (0..1 + usize::from(seed % 3 == 0)).map(roster).collect();
        let limits = [Some("region".to_owned()), None].into_iter().filter_map(|per| {
            let streams = if rng.bool() { vec![] } else { vec![Stream::Y] };
            rng.bool().then(|| Limit {
                scope: Scope { streams, ..Scope::default() },
                per,
                max_concurrent: Quota::Count(rng.usize(1..4)),
            })
        });
        let labels = |(name, it): (&ClusterName, &Cluster)| {
            (name.clone(), Labels::from([("region".into(), it.region.to_string())]))
        };
        let agenda =
            Arc::new(Agenda { rosters, limits: limits.collect(), labels: clusters.iter().map(labels).collect() });
        let restarts = (0..if faulty { 6 } else { 0 }).map(|_| later(beginning(), minutes(rng, 4000))).collect();
        Self { clusters, agenda, hours, restarts }
    }

    fn find(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Finding> {
        let cluster = &self.clusters[&upgrade.id.cluster];
        if covers(cluster.down, now) {
            return Some(Finding { blockers: vec![Wait::new(Reason::Unreachable, "")], ..Finding::default() });
        }
        let arrived = upgrade.has_moved() || cluster.from == upgrade.to.as_str();
        let survey =
            if arrived { Survey::plain(Position::Arrived, &upgrade.to) } else { fixtures::survey(cluster.from) };
        let unhealthy = (covers(cluster.sick, now) || (cluster.fails && upgrade.has_moved()))
            .then(|| Wait::new(Reason::Unhealthy, ""));
        Some(Finding { survey: Some(Survey { unhealthy, ..survey }), ..Finding::default() })
    }
}

fn hours(rng: &mut Rng, zone: &str) -> Hours {
    let mut days: Vec<_> = Weekday::Monday.cycle_forward().take(7).filter(|_| rng.bool()).collect();
    days.push(Weekday::Sunday);
    let from = Time::constant([22, 1, 9][rng.usize(..3)], 30, 0, 0);
    let pattern = Pattern::Weekly { days, from, to: from.wrapping_add(Duration::from_hours(rng.u64(3..9))) };
    let zone = TimeZone::get(zone).unwrap();
    let window = Window {
        pattern,
        zone,
        min_remaining: Duration::from_mins(rng.u64(..2) * 40),
        ..fixtures::daily("00:00", "01:00")
    };
    let scope = Scope { streams: if rng.bool() { vec![] } else { vec![Stream::Y] }, ..Scope::default() };
    let freeze = rng.bool().then(|| Arc::new(Freeze { name: "freeze".into(), scope, span: spell(rng, 2000, 4000) }));
    Hours { windows: (rng.u8(..3) > 0).then(|| vec![Arc::new(window)]), freezes: freeze.into_iter().collect() }
}

fn wave(rng: &mut Rng, index: usize) -> Wave {
    Wave {
        max_concurrent: [Quota::Count(1), Quota::Count(3), Quota::Percent(50)][rng.usize(..3)],
        max_failures: Quota::Count(rng.usize(..2)),
        max_deferred: Quota::Count(rng.usize(..3)),
        soak: if rng.bool() { minutes(rng, 300) } else { Duration::ZERO },
        ..fixtures::wave(&format!("w{index}"))
    }
}

fn is_open(window: &Window, at: Timestamp) -> bool {
    let Pattern::Weekly { days, from, to } = &window.pattern else { unreachable!() };
    let local = at.to_zoned(window.zone.clone());
    let (today, yesterday) = (days.contains(&local.weekday()), days.contains(&local.weekday().previous()));
    let time = local.time();
    if from < to { today && *from <= time && time < *to } else { (today && time >= *from) || (yesterday && time < *to) }
}

/// Panics if this upgrade, which is in flight in `state`, should not have been set moving now.
fn judge(world: &World, state: &State, upgrade: &Upgrade, now: Timestamp) {
    let (id, stream) = (&upgrade.id, upgrade.stream());
    let (cluster, roster) =
        (&world.clusters[&id.cluster], world.agenda.rosters.iter().find(|it| it.rules.name == id.rollout).unwrap());
    let hours = &world.hours[cluster.region];
    for window in hours.windows.iter().flatten() {
        assert!(
            is_open(window, now) && is_open(window, later(now, window.min_remaining)),
            "{id:?} is outside its window at {now}"
        );
    }
    assert!(!hours.freezes.iter().any(|it| covers(Some(it.span), now) && it.scope.covers(stream)), "{id:?} is frozen");
    assert!(roster.rules.upgrade_at.is_none_or(|at| at <= now), "{id:?} is early");

    let is_moving = |it: &&Arc<Upgrade>| it.phase == Phase::Upgrading;
    let moving: Vec<_> = state.upgrades.values().filter(is_moving).collect();
    assert_eq!(moving.iter().filter(|it| it.id.cluster == id.cluster).count(), 1, "{id:?} is not alone in its cluster");
    for limit in world.agenda.limits.iter().filter(|limit| limit.scope.covers(stream)) {
        let shares =
            |it: &&&Arc<Upgrade>| limit.per.is_none() || world.clusters[&it.id.cluster].region == cluster.region;
        let count = moving.iter().filter(shares).filter(|it| limit.scope.covers(it.stream())).count();
        assert!(count <= limit.max_concurrent.of(0), "{id:?} is over {limit:?}");
    }

    let own = roster.rules.waves.iter().position(|wave| wave.name == upgrade.wave).unwrap();
    for (index, wave) in roster.rules.waves.iter().enumerate() {
        let members: Vec<_> = state.upgrades_of(&id.rollout).filter(|it| it.wave == wave.name).collect();
        let count = |phases: &[Phase]| {
            members
                .iter()
                .filter(|it| phases.contains(&it.phase) && it.reason() != Some(Reason::WindowBreached))
                .count()
        };
        assert!(
            count(&[Phase::Failed, Phase::RolledBack, Phase::RollingBack]) <= wave.max_failures.of(0),
            "{id:?} is past a spent budget"
        );
        assert!(count(&[Phase::Deferred]) <= wave.max_deferred.of(0), "too many are left behind");
        assert!(
            index != own || count(&[Phase::Upgrading]) <= wave.max_concurrent.of(members.len()).max(1),
            "{id:?} has no slot"
        );
        if index < own {
            // All but those that were left behind had ended, and soaked, by now.
            let is_done = |it: &&&Arc<Upgrade>| !it.phase.is_waiting() && it.phase != Phase::Upgrading;
            let has_soaked = |it: &&&Arc<Upgrade>| {
                !it.is_proven()
                    || later(it.attempt.as_ref().and_then(|it| it.completed_at).unwrap_or(beginning()), wave.soak)
                        <= now
            };
            assert!(
                members.iter().filter(is_done).filter(has_soaked).count() + wave.max_deferred.of(0) >= members.len(),
                "{id:?} is ahead of its wave"
            );
            assert!(members.iter().any(|it| it.is_proven()), "{id:?} had no canary");
        }
    }
    for earlier in &roster.rules.after {
        assert!(
            state.upgrades_in(earlier, &id.cluster).all(|it| it.is_proven()),
            "{id:?} is ahead of rollout {earlier}"
        );
    }
}

/// Plays the fleet as the actors would: every alarm rings, and everyone who is woken looks.
fn play(world: &World, state: State) -> (State, Forecast) {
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
                fleet = begin(fleet.ledger.into_state(), now);
            }
        }
        for (id, _) in steps.extract_if(.., |_, at| *at <= now).collect::<Vec<_>>() {
            if step(world, &mut fleet, &id, now) {
                looks.insert(id.cluster);
            } else {
                steps.insert(id, later(now, Duration::from_mins(47)));
            }
        }
        let wake = fleet.ledger.review(now).wake;
        looks.extend(wake.called.into_iter().chain(wake.told));
        for cluster in &looks {
            let looked = fleet.look(cluster, now, |upgrade| world.find(upgrade, now));
            let is_owed =
                fleet.upgrades_in(cluster).any(|it| it.reason() == Some(Reason::InProgress) && it.is_waiting());
            // Nobody is here to lift a halt, so the nights that follow need not be played.
            let is_held = |it: &Arc<Upgrade>| !it.is_waiting() || it.waits.iter().any(|wait| wait.reason.is_hold());
            let rings = now < later(beginning(), Duration::from_hours(24 * 14))
                || !fleet.upgrades_in(cluster).all(is_held)
                || looked.timings.iter().any(|it| it.deadline.is_some());
            alarms.extend(
                [
                    looked.watch,
                    looked.timings.iter().filter_map(|it| it.changes_at).min().filter(|_| rings),
                    is_owed.then_some(now),
                ]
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
                fleet.edit(&upgrade.id, now, |upgrade| upgrade.apply(Report::Landed, now));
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
                None => return (fleet.ledger.into_state(), spans),
            }
        }
    }
    panic!("it does not come to rest");
}

/// The Upgrader's part. True once the attempt has ended.
fn step(world: &World, fleet: &mut Rehearsal, id: &UpgradeId, now: Timestamp) -> bool {
    let (cluster, upgrade) = (&world.clusters[&id.cluster], fleet.ledger.state().upgrades[id].clone());
    let report = |fleet: &mut Rehearsal, report| fleet.edit(id, now, |upgrade| upgrade.apply(report, now));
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
            fleet.edit(id, now, |upgrade| upgrade.park(false));
            judge(world, fleet.ledger.state(), &upgrade, now);
        }
        other => assert_eq!(other, Leave::Go),
    }
    if cluster.fails && upgrade.in_flight().unwrap().fault.is_none() {
        report(fleet, Report::Fault(fault()));
    }
    if !matches!(fleet.ledger.state().upgrades[id].in_flight().unwrap().stage, super::attempt::Stage::Tidying(_)) {
        report(fleet, Report::Reached);
    }
    report(fleet, ended());
    true
}

fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 0,
        ..ProptestConfig::default()
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn no_start_breaks_a_rule_and_every_run_ends_or_names_its_wait(seed: u64) {
        let (state, _) = play(&World::new(seed, true), State::default());
        for run in state.runs.values() {
            // Every fault is over by now, so only a person can be awaited.
            let awaited = run.wait.as_ref().map(|wait| wait.reason);
            let local = state.upgrades_of(&run.rollout).any(|it| it.waits.iter().any(|wait| wait.reason == Reason::WaitingForRollout));
            let is_named = local || matches!(awaited, Some(Reason::Halted | Reason::NoCanary | Reason::WaitingForRollout));
            prop_assert!(is_named || matches!(run.phase, RunPhase::Completed | RunPhase::Incomplete), "{run:#?}");
        }
        prop_assert!(state.upgrades.values().all(|it| !it.phase.is_waiting() || !it.waits.is_empty()));
    }

    #[test]
    fn with_no_faults_the_forecast_is_the_run(seed: u64) {
        let world = World::new(seed, false);
        let mut first_look = Rehearsal::new(State::default(), &world.agenda, "ours".into(), None, beginning());
        first_look.ledger.is_closed = true;
        for cluster in world.clusters.keys() {
            first_look.look(cluster, beginning(), |upgrade| world.find(upgrade, beginning()));
        }
        let (seen, mut durations) = (first_look.ledger.into_state(), Durations::default());
        durations.assumed = Some(TAKES);
        let sorted = |spans: Forecast| spans.into_iter().collect::<BTreeMap<_, _>>();
        prop_assert_eq!(sorted(forecast(seen, &world.agenda, &durations, beginning())), sorted(play(&world, State::default()).1));
    }
}
