//! Short constructors for the rules' tests.

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, civil::Weekday, tz::TimeZone};

use crate::domain::{
    admission::{AdmissionState, GateStatus},
    events::state::State,
    reconcile::{
        DecisionContext, NextAction, decide,
        preflight_result::PreflightResult,
        target_status::{TargetStatus, VersionPosition},
    },
    schedule::{
        ScheduleStatus,
        window::{Recurrence, Window},
    },
    spec::{
        fleet::{FleetSpec, GuardScope, RolloutMembers},
        rollout::{AttemptPolicy, DEFAULT_FAILURE_LIMIT, DEFAULT_RESTART_TOLERANCE, Member, RolloutSpec, WaveSpec},
    },
    steering::Note,
    types::{
        int_or_percent::IntOrPercent,
        names::{RunNumber, UpgradeId},
        wait::{Reason, Wait},
    },
    upgrade::{
        Upgrade, UpgradeEvent,
        attempt::{AttemptEnd, AttemptReport},
    },
};

pub fn daily_window(from: &str, to: &str) -> Window {
    let days = Weekday::Monday.cycle_forward().take(7).collect();
    let pattern = Recurrence::Weekly { days, from: from.parse().unwrap(), to: to.parse().unwrap() };
    Window {
        name: "nightly".into(),
        scope: GuardScope::default(),
        recurrence: pattern,
        zone: TimeZone::UTC,
        min_remaining: Duration::ZERO,
    }
}

pub fn wave(name: &str) -> WaveSpec {
    let (one, none) = (IntOrPercent::Count(1), IntOrPercent::Count(0));
    WaveSpec {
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

pub fn rollout_spec(version: &str) -> RolloutSpec {
    RolloutSpec {
        variants: Vec::new(),
        name: "shop".into(),
        version: version.into(),
        via: Vec::new(),
        upgrade_at: None,
        start_within: None,
        paused: false,
        allow_downgrade: false,
        defer_after: Duration::from_secs(1800),
        failure_limit: DEFAULT_FAILURE_LIMIT,
        policy: AttemptPolicy {
            driver: "statefulSet".into(),
            nature: Default::default(),
            progress_deadline: Duration::from_secs(60),
            stable_for: Duration::from_secs(30),
            faulty_for: Duration::from_secs(20),
            auto_rollback: false,
            fail_after: None,
            restart_tolerance: DEFAULT_RESTART_TOLERANCE,
        },
        waves: vec![wave("all")],
        settings_hash: String::new(),
        all_settings_hash: None,
        run_key: String::new(),
        has_target_selector: false,
        from: None,
        after: Vec::new(),
        schedules: vec![Arc::default()],
        exempt: None,
        pending_discovery: None,
    }
}

pub fn upgrade_id(cluster: &str) -> UpgradeId {
    UpgradeId { rollout: "shop".into(), cluster: cluster.into(), target: "statefulset/shop/cart".into() }
}

pub fn fault() -> Wait {
    Wait::new(Reason::PodFaulty, "pod cart-2 crashes")
}

pub fn ended() -> AttemptReport {
    AttemptReport::Ended(AttemptEnd::default())
}

pub fn note() -> Note {
    Note { by: "test".into(), at: at(0), reason: None }
}

pub fn status_on(from: &str) -> TargetStatus {
    TargetStatus::healthy(VersionPosition::OtherVersion, &from.into())
}

/// A first run's upgrade to 1.1.
pub fn new_upgrade(cluster: &str) -> Upgrade {
    Upgrade::new(upgrade_id(cluster), RunNumber(1), "all".into(), "1.1".into(), None)
}

pub fn waiting(cluster: &str, reason: Reason) -> Upgrade {
    let mut upgrade = new_upgrade(cluster);
    upgrade.transition(UpgradeEvent::Blocked { waits: vec![Wait::new(reason, "")], defer: false }, at(0));
    upgrade
}

pub fn decide_with(
    upgrade: &mut Upgrade,
    rules: &RolloutSpec,
    survey: TargetStatus,
    timing: &ScheduleStatus,
    gates: &[Wait],
) -> NextAction {
    let finding = PreflightResult { status: Some(survey), ..PreflightResult::default() };
    let answer = &GateStatus { gates: gates.into(), ..GateStatus::default() };
    decide(
        upgrade,
        DecisionContext {
            rollout: rules,
            preflight: &finding,
            timing,
            admission: answer,
            store: &"ours".into(),
            now: at(0),
        },
        || "attempt".into(),
    )
}

/// Admitted, from 1.0 to 1.1.
pub fn upgrading(cluster: &str) -> Upgrade {
    upgrading_with(cluster, |_| {})
}

pub fn upgrading_with(cluster: &str, edit: impl FnOnce(&mut AttemptPolicy)) -> Upgrade {
    let mut rules = rollout_spec("1.1");
    edit(&mut rules.policy);
    match decide_with(&mut new_upgrade(cluster), &rules, status_on("1.0"), &ScheduleStatus::default(), &[]) {
        NextAction::Start(upgrade) => *upgrade,
        other => panic!("{other:?}"),
    }
}

pub fn finished(cluster: &str, verdict: AttemptReport) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    for report in [AttemptReport::WriteLanded, verdict, ended()] {
        upgrade.report(report, at(10));
    }
    upgrade
}

/// A cluster is in the wave whose name begins with its first letter, or else in the first.
pub fn fleet_spec(rules: RolloutSpec, clusters: &[&str]) -> Arc<FleetSpec> {
    let wave =
        |cluster: &str| rules.waves.iter().position(|wave| wave.name.as_str().starts_with(&cluster[..1])).or(Some(0));
    let members = clusters
        .iter()
        .map(|cluster| Member { id: upgrade_id(cluster), wave: wave(cluster), schedule: 0, variant: 0 })
        .collect();
    Arc::new(FleetSpec { rollouts: vec![RolloutMembers { spec: Arc::new(rules), members }], ..FleetSpec::default() })
}

pub fn admission_of(upgrades: Vec<Upgrade>) -> AdmissionState {
    let clusters: Vec<_> = upgrades.iter().map(|upgrade| upgrade.id.cluster.as_str()).collect();
    let mut ledger = AdmissionState::new(State::default());
    ledger.load_spec(fleet_spec(rollout_spec("1.1"), &clusters), at(0));
    upgrades.into_iter().for_each(|upgrade| ledger.record_upgrade(Arc::new(upgrade), at(0)));
    ledger.review(at(0));
    ledger
}

pub fn state_of(upgrades: Vec<Upgrade>) -> State {
    admission_of(upgrades).into_state()
}
