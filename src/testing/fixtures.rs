//! Short constructors for the rules' tests.

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, civil::Weekday, tz::TimeZone};

use crate::domain::{
    admission::{Answer, Ledger},
    events::state::State,
    reconcile::{
        Action, Situation, decide,
        preflight_result::Finding,
        target_status::{Position, Survey},
    },
    schedule::{
        Timing,
        window::{Pattern, Window},
    },
    spec::{
        fleet::{Agenda, Roster, Scope},
        rollout::{FAILURE_LIMIT, Member, RESTART_TOLERANCE, Rules, Terms, Wave},
    },
    steering::Note,
    types::{
        int_or_percent::Quota,
        names::{RunNumber, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{
        Upgrade, UpgradeEvent,
        attempt::{Ending, Report},
    },
};

pub fn daily(from: &str, to: &str) -> Window {
    let days = Weekday::Monday.cycle_forward().take(7).collect();
    let pattern = Pattern::Weekly { days, from: from.parse().unwrap(), to: to.parse().unwrap() };
    Window {
        name: "nightly".into(),
        scope: Scope::default(),
        pattern,
        zone: TimeZone::UTC,
        min_remaining: Duration::ZERO,
    }
}

pub fn wave(name: &str) -> Wave {
    let (one, none) = (Quota::Count(1), Quota::Count(0));
    Wave {
        name: name.into(),
        max_concurrent: one,
        max_failures: none,
        max_deferred: none,
        approval: false,
        soak: Duration::ZERO,
    }
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn rules(version: &str) -> Rules {
    Rules {
        variants: Vec::new(),
        name: "shop".into(),
        version: version.into(),
        via: Vec::new(),
        upgrade_at: None,
        start_within: None,
        paused: false,
        allow_downgrade: false,
        defer_after: Duration::from_secs(1800),
        failure_limit: FAILURE_LIMIT,
        terms: Terms {
            driver: "statefulSet".into(),
            nature: Default::default(),
            progress_deadline: Duration::from_secs(60),
            stable_for: Duration::from_secs(30),
            faulty_for: Duration::from_secs(20),
            auto_rollback: false,
            fail_after: None,
            restart_tolerance: RESTART_TOLERANCE,
        },
        waves: vec![wave("all")],
        settings: String::new(),
        all_settings_hash: None,
        edition: String::new(),
        selects: false,
        from: None,
        after: Vec::new(),
        hours: vec![Arc::default()],
        exempt: None,
        undiscovered: None,
    }
}

pub fn id(cluster: &str) -> UpgradeId {
    UpgradeId { rollout: "shop".into(), cluster: cluster.into(), target: "statefulset/shop/cart".into() }
}

pub fn fault() -> Wait {
    Wait::new(Reason::PodFaulty, "pod cart-2 crashes")
}

pub fn ended() -> Report {
    Report::Ended(Ending::default())
}

pub fn note() -> Note {
    Note { by: "test".into(), at: at(0), reason: None }
}

pub fn survey(from: &str) -> Survey {
    Survey::plain(Position::Elsewhere, &from.into())
}

/// A first run's upgrade to 1.1.
pub fn new(cluster: &str) -> Upgrade {
    Upgrade::new(id(cluster), RunNumber(1), "all".into(), "1.1".into(), None)
}

pub fn waiting(cluster: &str, reason: Reason) -> Upgrade {
    let mut upgrade = new(cluster);
    upgrade.transition(UpgradeEvent::Blocked { waits: vec![Wait::new(reason, "")], defer: false }, at(0));
    upgrade
}

pub fn look(upgrade: &mut Upgrade, rules: &Rules, survey: Survey, timing: &Timing, gates: &[Wait]) -> Action {
    let finding = Finding { survey: Some(survey), ..Finding::default() };
    let answer = &Answer { gates: gates.into(), ..Answer::default() };
    decide(upgrade, Situation { rules, finding: &finding, timing, answer, store: &"ours".into(), now: at(0) }, || {
        "attempt".into()
    })
}

/// Admitted, from 1.0 to 1.1.
pub fn upgrading(cluster: &str) -> Upgrade {
    upgrading_with(cluster, |_| {})
}

pub fn upgrading_with(cluster: &str, edit: impl FnOnce(&mut Terms)) -> Upgrade {
    let mut rules = rules("1.1");
    edit(&mut rules.terms);
    match look(&mut new(cluster), &rules, survey("1.0"), &Timing::default(), &[]) {
        Action::Start(upgrade) => *upgrade,
        other => panic!("{other:?}"),
    }
}

pub fn finished(cluster: &str, verdict: Report) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    for report in [Report::Landed, verdict, ended()] {
        upgrade.report(report, at(10));
    }
    upgrade
}

/// A cluster is in the wave whose name begins with its first letter, or else in the first.
pub fn agenda(rules: Rules, clusters: &[&str]) -> Arc<Agenda> {
    let wave =
        |cluster: &str| rules.waves.iter().position(|wave| wave.name.as_str().starts_with(&cluster[..1])).or(Some(0));
    let members =
        clusters.iter().map(|cluster| Member { id: id(cluster), wave: wave(cluster), hours: 0, variant: 0 }).collect();
    Arc::new(Agenda { rosters: vec![Roster { rules: Arc::new(rules), members }], ..Agenda::default() })
}

pub fn ledger_of(upgrades: Vec<Upgrade>) -> Ledger {
    let clusters: Vec<_> = upgrades.iter().map(|upgrade| upgrade.id.cluster.as_str()).collect();
    let mut ledger = Ledger::new(State::default());
    ledger.load(agenda(rules("1.1"), &clusters), at(0));
    upgrades.into_iter().for_each(|upgrade| ledger.record(Arc::new(upgrade), at(0)));
    ledger.review(at(0));
    ledger
}

pub fn state_of(upgrades: Vec<Upgrade>) -> State {
    ledger_of(upgrades).into_state()
}
