//! Short constructors for unit tests. They describe the rollout `shop`, which upgrades a StatefulSet from 1.0 to 1.1.

use std::{sync::Arc, time::Duration};

use jiff::{Timestamp, civil::Weekday, tz::TimeZone};

use crate::domain::{
    admission::{AdmissionState, GateStatus},
    events::state::State,
    follow::{Listing, Release, ReleaseFilter},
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

/// A window that opens every day, in UTC.
pub fn daily_window(from: &str, to: &str) -> Window {
    let days = Weekday::Monday.cycle_forward().take(7).collect();
    let recurrence = Recurrence::Weekly { days, from: from.parse().unwrap(), to: to.parse().unwrap() };
    Window {
        name: "nightly".into(),
        scope: GuardScope::default(),
        recurrence,
        zone: TimeZone::UTC,
        min_remaining: Duration::ZERO,
    }
}

/// A wave that upgrades one target at a time, tolerates no failure, and has no soak.
pub fn wave(name: &str) -> WaveSpec {
    WaveSpec {
        name: name.into(),
        max_concurrent: IntOrPercent::Count(1),
        max_failures: IntOrPercent::Count(0),
        max_deferred: IntOrPercent::Count(0),
        approval: false,
        approvers: Default::default(),
        soak: Duration::ZERO,
    }
}

/// The time `second` seconds after the start of a test.
pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

/// The rollout `shop`, with one wave and no windows.
pub fn rollout_spec(version: &str) -> RolloutSpec {
    RolloutSpec {
        variants: Vec::new(),
        name: "shop".into(),
        version: version.into(),
        is_followed: false,
        follows: Vec::new(),
        blocked: Vec::new(),
        via: Vec::new(),
        upgrade_at: None,
        start_within: None,
        paused: false,
        allow_downgrade: false,
        defer_after: Duration::from_secs(1800),
        failure_limit: DEFAULT_FAILURE_LIMIT,
        max_concurrent_per_cluster: 1,
        policy: AttemptPolicy {
            driver: "statefulSet".into(),
            capabilities: Default::default(),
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
        value_groups: Vec::new(),
    }
}

/// A source's listing of these tags, which are separated by spaces.
pub fn listing(tags: &str) -> Listing {
    Listing { releases: tags.split_whitespace().map(Release::new).collect(), ..Listing::default() }
}

pub fn release_filter(range: &str) -> ReleaseFilter {
    ReleaseFilter { range: range.parse().unwrap(), prefix: String::new(), suffix: None, allows_prereleases: false }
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

/// The status of a healthy target that has yet to be upgraded from this version.
pub fn status_on(from: &str) -> TargetStatus {
    TargetStatus::healthy(VersionPosition::OtherVersion, &from.into())
}

/// An upgrade to 1.1 in run 1, whose target has not been probed.
pub fn new_upgrade(cluster: &str) -> Upgrade {
    Upgrade::new(upgrade_id(cluster), RunNumber(1), "all".into(), "1.1".into(), None)
}

/// An upgrade that waits for this reason.
pub fn waiting(cluster: &str, reason: Reason) -> Upgrade {
    let mut upgrade = new_upgrade(cluster);
    upgrade.transition(UpgradeEvent::Blocked { waits: vec![Wait::new(reason, "")], defer: false }, at(0));
    upgrade
}

/// Runs the reconciler's decision for one upgrade, with this status, schedule and gates.
pub fn decide_with(
    upgrade: &mut Upgrade,
    spec: &RolloutSpec,
    status: TargetStatus,
    schedule: &ScheduleStatus,
    gates: &[Wait],
) -> NextAction {
    let preflight = PreflightResult { status: Some(status), ..PreflightResult::default() };
    decide_after_preflight(upgrade, spec, &preflight, schedule, gates)
}

/// Like [`decide_with`], for a probe that has found more than the status.
pub fn decide_after_preflight(
    upgrade: &mut Upgrade,
    spec: &RolloutSpec,
    preflight: &PreflightResult,
    schedule: &ScheduleStatus,
    gates: &[Wait],
) -> NextAction {
    let admission = &GateStatus { gates: gates.into(), ..GateStatus::default() };
    decide(
        upgrade,
        DecisionContext { rollout: spec, preflight, timing: schedule, admission, store: &"ours".into(), now: at(0) },
        || "attempt".into(),
    )
}

/// An upgrade whose attempt from 1.0 to 1.1 has been admitted.
pub fn upgrading(cluster: &str) -> Upgrade {
    upgrading_with(cluster, |_| {})
}

/// Like [`upgrading`], with an edited attempt policy.
pub fn upgrading_with(cluster: &str, edit: impl FnOnce(&mut AttemptPolicy)) -> Upgrade {
    let mut spec = rollout_spec("1.1");
    edit(&mut spec.policy);
    match decide_with(&mut new_upgrade(cluster), &spec, status_on("1.0"), &ScheduleStatus::default(), &[]) {
        NextAction::Start(upgrade) => *upgrade,
        other => panic!("the upgrade did not start: {other:?}"),
    }
}

/// An upgrade whose attempt has ended after this report of success or of a fault.
pub fn finished(cluster: &str, outcome: AttemptReport) -> Upgrade {
    let mut upgrade = upgrading(cluster);
    for report in [AttemptReport::WriteApplied, outcome, ended()] {
        upgrade.report(report, at(10));
    }
    upgrade
}

/// A fleet with one rollout. Each cluster joins the wave whose name has the same first letter, or else the first wave.
pub fn fleet_spec(spec: RolloutSpec, clusters: &[&str]) -> Arc<FleetSpec> {
    let wave =
        |cluster: &str| spec.waves.iter().position(|wave| wave.name.as_str().starts_with(&cluster[..1])).or(Some(0));
    let members = clusters
        .iter()
        .map(|cluster| Member { id: upgrade_id(cluster), wave: wave(cluster), schedule: 0, variant: 0 })
        .collect();
    Arc::new(FleetSpec { rollouts: vec![RolloutMembers { spec: Arc::new(spec), members }], ..FleetSpec::default() })
}

/// Admission for a fleet of these upgrades, after one review.
pub fn admission_of(upgrades: Vec<Upgrade>) -> AdmissionState {
    let clusters: Vec<_> = upgrades.iter().map(|upgrade| upgrade.id.cluster.as_str()).collect();
    let mut admission = AdmissionState::new(State::default());
    admission.load_spec(fleet_spec(rollout_spec("1.1"), &clusters), at(0));
    for upgrade in upgrades {
        admission.record_upgrade(Arc::new(upgrade), at(0));
    }
    admission.review(at(0));
    admission
}

pub fn state_of(upgrades: Vec<Upgrade>) -> State {
    admission_of(upgrades).into_state()
}
