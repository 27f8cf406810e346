//! A random fleet, and what will befall it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use fastrand::Rng;
use jiff::{
    Timestamp,
    civil::{Time, Weekday},
    tz::TimeZone,
};

use crate::domain::{
    agenda::{Agenda, Limit, Roster, Scope},
    finding::Finding,
    fixtures,
    names::{ClusterName, Labels, UpgradeId},
    quota::Quota,
    rollout::{Member, Rules, Wave},
    schedule::{Freeze, Hours, later},
    survey::{Position, Survey},
    upgrade::Upgrade,
    version::Stream,
    wait::{Reason, Wait},
    window::{Pattern, Span, Window},
};

const ZONES: [&str; 3] = ["Europe/Berlin", "America/New_York", "Asia/Kolkata"];

/// Both zones that have them change their clocks within the three weeks after this.
pub fn beginning() -> Timestamp {
    "2027-03-12T09:13:00Z".parse().unwrap()
}

fn minutes(rng: &mut Rng, most: u64) -> Duration {
    Duration::from_mins(rng.u64(1..=most))
}

fn spell(rng: &mut Rng, within: u64, longest: u64) -> Span {
    let start = later(beginning(), minutes(rng, within));
    Span { start, end: later(start, minutes(rng, longest)) }
}

pub fn covers(span: Option<Span>, now: Timestamp) -> bool {
    span.is_some_and(|span| span.start <= now && now < span.end)
}

pub struct Cluster {
    pub region: usize,
    from: &'static str,
    pub fails: bool,
    pub down: Option<Span>,
    pub sick: Option<Span>,
}

pub struct World {
    pub clusters: BTreeMap<ClusterName, Cluster>,
    pub agenda: Arc<Agenda>,
    /// By region.
    pub hours: Vec<Arc<Hours>>,
    pub restarts: Vec<Timestamp>,
}

impl World {
    pub fn new(seed: u64, faulty: bool) -> Self {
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
                variant: 0,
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
        let rosters = (0..1 + usize::from(seed.is_multiple_of(3))).map(roster).collect();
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

    pub fn find(&self, upgrade: &Upgrade, now: Timestamp) -> Option<Finding> {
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
