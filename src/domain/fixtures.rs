//! Short constructors for the rules' tests.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use serde_json::Value;

use super::{
    attempt::Report,
    ledger::Ledger,
    names::{RunNumber, UpgradeId},
    quota::Quota,
    rollout::{Member, Rules, Terms, Wave},
    schedule::Timing,
    settle::{Finding, Next, Situation, settle},
    state::State,
    survey::{Position, Survey},
    upgrade::{Phase, Upgrade},
    wait::{Reason, Wait},
};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn rules(version: &str) -> Rules {
    Rules {
        name: "shop".into(),
        version: version.into(),
        upgrade_at: None,
        start_within: None,
        paused: false,
        allow_downgrade: false,
        defer_after: Duration::from_secs(1800),
        terms: Terms {
            driver: "statefulSet".into(),
            progress_deadline: Duration::from_secs(60),
            stable_for: Duration::from_secs(30),
            faulty_for: Duration::from_secs(20),
            auto_rollback: false,
        },
        waves: vec![Wave { name: "all".into(), max_concurrent: Quota::Count(1), max_failures: Quota::Count(0) }],
    }
}

pub fn id(cluster: &str) -> UpgradeId {
    UpgradeId { rollout: "shop".into(), cluster: cluster.into(), target: "statefulset/shop/cart".into() }
}

pub fn fault() -> Wait {
    Wait::new(Reason::PodFaulty, "pod cart-2 crashes")
}

pub fn ended() -> Report {
    Report::Ended { running: None, held: None }
}

pub fn survey(from: &str) -> Survey {
    Survey {
        uid: "uid".into(),
        position: Position::Elsewhere,
        from: from.into(),
        running: from.into(),
        versions: vec![from.into()],
        set_to: from.into(),
        set_by: None,
        returns: false,
        blockers: Vec::new(),
        unhealthy: None,
        failed: None,
        held: None,
        saved: Value::Null,
    }
}

/// A first run's upgrade to 1.1.
pub fn new(cluster: &str) -> Upgrade {
    Upgrade::new(id(cluster), RunNumber(1), "all".into(), "1.1".into(), None)
}

pub fn waiting(cluster: &str, reason: Reason) -> Upgrade {
    Upgrade { phase: Phase::Pending, waits: vec![Wait::new(reason, "")], ..new(cluster) }
}

pub fn look(upgrade: &mut Upgrade, rules: &Rules, survey: Survey, timing: &Timing, gates: &[Wait]) -> Next {
    let finding = Finding { survey: Some(survey), ..Finding::default() };
    settle(upgrade, Situation { rules, finding: &finding, timing, gates, store: &"ours".into(), now: at(0) }, || {
        "attempt".into()
    })
}

/// Admitted, from 1.0 to 1.1.
pub fn upgrading(cluster: &str) -> Upgrade {
    match look(&mut new(cluster), &rules("1.1"), survey("1.0"), &Timing::default(), &[]) {
        Next::Start(upgrade) => *upgrade,
        other => panic!("{other:?}"),
    }
}

pub fn finished(cluster: &str, verdict: Report) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    for report in [Report::Landed, verdict, ended()] {
        upgrade.apply(report, at(10));
    }
    upgrade
}

pub fn load(ledger: &mut Ledger, rules: Rules, clusters: &[&str]) {
    let members = clusters.iter().map(|cluster| Member { id: id(cluster), wave: 0 }).collect();
    ledger.load(vec![(Arc::new(rules), members)], at(0));
}

pub fn state_of(upgrades: Vec<Upgrade>) -> State {
    let clusters: Vec<_> = upgrades.iter().map(|upgrade| upgrade.id.cluster.as_str()).collect();
    let mut ledger = Ledger::new(State::default());
    load(&mut ledger, rules("1.1"), &clusters);
    upgrades.into_iter().for_each(|upgrade| ledger.record(Arc::new(upgrade)));
    ledger.review(at(0));
    ledger.state().clone()
}
