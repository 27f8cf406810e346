//! Tests of the text of `status` and `why`.

use std::time::Duration;

use super::{status, why};
use crate::{
    api::status::Status,
    domain::{
        health::TargetHealth,
        types::wait::{Reason, Wait},
        upgrade::{SoakRole, Upgrade, UpgradeEvent, attempt::AttemptReport},
    },
    testing::fixtures::{at, finished, note, state_of},
};

fn in_an_incident(cluster: &str, soak_role: SoakRole) -> Upgrade {
    let mut upgrade = finished(cluster, AttemptReport::Succeeded);
    let mut health = TargetHealth::default();
    let policy = upgrade.attempt().unwrap().policy.clone();
    health.observe_fault("pod cart-2 crashes", Duration::ZERO, false, &policy, at(60));
    let waits = health.incident.iter().map(|incident| incident.wait()).collect();
    upgrade.transition(UpgradeEvent::HealthObserved { health, soak_role, waits }, at(60));
    upgrade
}

#[track_caller]
fn assert_contains_all(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn a_completed_run_reports_its_unhealthy_targets() {
    let upgrades = vec![
        finished("a", AttemptReport::Succeeded),
        in_an_incident("b", SoakRole::Counted),
        in_an_incident("c", SoakRole::Excused),
    ];
    let fleet = Status::of(&state_of(upgrades));
    let mut completed = fleet.clone();
    completed.rollouts[0].phase = crate::domain::run::RunPhase::Completed;
    assert_contains_all(
        &status(&completed),
        &[
            "Completed, with 2 upgraded targets unhealthy",
            "Unhealthy since 2027-01-15T08:01:00Z: pod cart-2 crashes",
            "1 Upgraded, 1 Upgraded (unhealthy), 1 Upgraded (unhealthy, excused)",
        ],
    );
    assert_contains_all(&why(&fleet), &["In an incident since 2027-01-15T08:01:00Z", "pod cart-2 crashes", "Excused"]);
}

#[test]
fn a_waiting_rollback_shows_its_blockers() {
    let mut upgrade = finished("a", AttemptReport::Succeeded);
    let mut rollback = upgrade.rollback_request(note(), None, false).unwrap();
    rollback.cause = Some(Wait::new(Reason::SoakFailed, "it crashes"));
    upgrade.transition(UpgradeEvent::RollbackRequested(rollback), at(60));
    let waits = vec![Wait::new(Reason::WaitingForSlot, "b goes first")];
    upgrade.transition(UpgradeEvent::Blocked { waits, defer: false }, at(60));
    let fleet = Status::of(&state_of(vec![upgrade]));
    assert_contains_all(
        &status(&fleet),
        &["1 RollingBack (waiting)", "SoakFailed: it crashes; WaitingForSlot: b goes first"],
    );
    assert_contains_all(&why(&fleet), &["The rollback has not started", "WaitingForSlot: b goes first"]);
}
