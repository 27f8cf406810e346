//! Tests of the decisions that follow a probe, and of applying the fleet spec.

use super::*;
use crate::{
    domain::{
        reconcile::{
            preflight_result::PreflightResult,
            target_status::{FailureAnnotation, TargetStatus, VersionPosition},
        },
        run::Run,
        schedule::ScheduleStatus,
        spec::rollout::RolloutSpec,
        types::{
            names::RunNumber,
            wait::{Reason, Wait},
        },
        upgrade::{
            Phase,
            attempt::{AttemptReport, AttemptStage},
            orphan::{OrphanEvidence, OrphanEvidenceKind},
        },
    },
    testing::fixtures::{
        at, decide_after_preflight, decide_with, ended, fault, finished, fleet_spec, new_upgrade, note, rollout_spec,
        state_of, status_on, upgrade_id, upgrading,
    },
};

fn decide_without_gates(upgrade: &mut Upgrade, status: TargetStatus) -> NextAction {
    decide_with(upgrade, &rollout_spec(upgrade.to.as_str()), status, &ScheduleStatus::default(), &[])
}

fn on_version() -> TargetStatus {
    TargetStatus { position: VersionPosition::OnVersion, ..status_on("1.1") }
}

fn unready() -> Option<Wait> {
    Some(Wait::new(Reason::Unhealthy, "pod cart-0 is not ready"))
}

fn second_run(version: &str, earlier: &Upgrade) -> Upgrade {
    Upgrade::new(upgrade_id("a"), RunNumber(2), "all".into(), version.into(), Some(earlier))
}

#[test]
fn an_unhealthy_target_on_the_version_is_not_up_to_date() {
    let mut upgrade = new_upgrade("a");
    assert_eq!(
        decide_without_gates(&mut upgrade, TargetStatus { unhealthy: unready(), ..on_version() }),
        NextAction::None
    );
    assert_eq!(upgrade.reason(), Some(Reason::Unhealthy));
    decide_without_gates(&mut upgrade, on_version());
    assert_eq!(upgrade.phase(), Phase::UpToDate);
}

#[test]
fn a_downgrade_needs_allow_downgrade() {
    let mut upgrade = new_upgrade("a");
    assert_eq!(decide_without_gates(&mut upgrade, status_on("1.2")), NextAction::None);
    assert!(upgrade.is_out_of_scope());
    let rollout = RolloutSpec { allow_downgrade: true, ..rollout_spec("1.1") };
    assert!(matches!(
        decide_with(&mut upgrade, &rollout, status_on("1.2"), &ScheduleStatus::default(), &[]),
        NextAction::Start(_)
    ));
}

#[test]
fn going_back_to_the_recorded_version_is_a_rollback_even_when_broken() {
    let mut upgrade = second_run("1.0", &finished("a", AttemptReport::Fault(fault())));
    let next = decide_without_gates(&mut upgrade, TargetStatus { unhealthy: unready(), ..status_on("1.1") });
    assert!(matches!(next, NextAction::Start(started) if started.phase() == Phase::RollingBack));
}

#[test]
fn a_failure_annotation_from_another_store_counts_as_a_failure() {
    let annotated = |store: &str| {
        let annotation = FailureAnnotation {
            version: "1.1".into(),
            from: "1.0".into(),
            store: store.into(),
            rollout: "shop".into(),
            run: RunNumber(1),
        };
        TargetStatus { failure_annotation: Some(annotation), ..status_on("1.0") }
    };
    let mut upgrade = second_run("1.1", &new_upgrade("a"));
    assert!(matches!(decide_without_gates(&mut upgrade.clone(), annotated("ours")), NextAction::Start(_)));
    assert_eq!(decide_without_gates(&mut upgrade, annotated("lost")), NextAction::None);
    assert!(upgrade.counts_as_failure());
}

#[test]
fn a_rollback_that_its_own_store_has_ended_is_not_repeated() {
    let annotation = FailureAnnotation {
        version: "1.1".into(),
        from: "1.0".into(),
        store: "other".into(),
        rollout: "shop".into(),
        run: RunNumber(1),
    };
    let annotated = TargetStatus { failure_annotation: Some(annotation), ..status_on("1.0") };
    let evidence =
        OrphanEvidence { store: "other".into(), kind: OrphanEvidenceKind::RollbackAnnotation, is_leased: true };
    let preflight =
        PreflightResult { status: Some(annotated.clone()), orphan_evidence: Some(evidence), ..Default::default() };
    let mut waiting = new_upgrade("a");
    decide_after_preflight(&mut waiting, &rollout_spec("1.1"), &preflight, &ScheduleStatus::default(), &[]);
    assert_eq!(waiting.phase(), Phase::RollingBack);

    for (unhealthy, expected) in [(None, Phase::RolledBack), (unready(), Phase::Failed)] {
        let mut upgrade = waiting.clone();
        let status = TargetStatus { position: VersionPosition::OnVersion, unhealthy, ..annotated.clone() };
        for _ in 0..2 {
            assert_eq!(decide_without_gates(&mut upgrade, status.clone()), NextAction::None);
        }
        assert_eq!((upgrade.phase(), upgrade.counts_as_failure()), (expected, true));
    }
}

#[test]
fn only_a_target_that_upgrades_by_itself_is_adopted_past_a_closed_gate() {
    let gates = [Wait::new(Reason::Halted, "")];
    let since = Some(at(-50));
    let next = |position| {
        decide_with(
            &mut new_upgrade("a"),
            &rollout_spec("1.1"),
            TargetStatus { position, ..status_on("1.0") },
            &ScheduleStatus::default(),
            &gates,
        )
    };
    assert_eq!(next(VersionPosition::Partway { since }), NextAction::None);
    let NextAction::Follow(adopted) = next(VersionPosition::Moving { since }) else { panic!("not adopted") };
    let attempt = adopted.attempt().unwrap();
    assert_eq!((attempt.started_at, attempt.from.as_str()), (at(-50), "1.0"));
}

#[test]
fn a_missed_start_deadline_fails_only_targets_that_need_an_upgrade() {
    let timing =
        ScheduleStatus { missed_deadline: Some(Wait::new(Reason::WindowBreached, "")), ..ScheduleStatus::default() };
    for (status, phase) in [(status_on("1.0"), Phase::Failed), (on_version(), Phase::UpToDate)] {
        let mut upgrade = new_upgrade("a");
        assert_eq!(decide_with(&mut upgrade, &rollout_spec("1.1"), status, &timing, &[]), NextAction::None);
        assert_eq!(upgrade.phase(), phase);
    }
}

#[test]
fn a_reverted_upgrade_fails_and_is_not_repeated() {
    let mut upgrade = finished("a", AttemptReport::Succeeded);
    for _ in 0..2 {
        assert_eq!(
            decide_without_gates(&mut upgrade, TargetStatus { set_by: Some("argocd".into()), ..status_on("1.0") }),
            NextAction::None
        );
        assert_eq!((upgrade.phase(), upgrade.reason()), (Phase::Failed, Some(Reason::Reverted)));
    }
    assert!(upgrade.failure().unwrap().cause.message.contains("argocd"));
}

#[test]
fn a_late_finish_is_rechecked_before_it_succeeds() {
    assert_eq!(
        decide_without_gates(&mut finished("a", AttemptReport::Fault(fault())), on_version()),
        NextAction::None,
        "a crash is not forgotten"
    );
    let mut upgrade = finished("a", AttemptReport::Fault(Wait::new(Reason::ProgressDeadlineExceeded, "")));
    let NextAction::Follow(reopened) = decide_without_gates(&mut upgrade, on_version()) else { panic!("not followed") };
    assert_eq!((reopened.phase(), reopened.attempt().unwrap().stage), (Phase::Failed, AttemptStage::Recheck));
}

#[test]
fn a_success_lasts_only_while_the_target_is_on_the_version_or_a_later_version() {
    for (set_to, phase) in [("1.2", Phase::Upgraded), ("fff999", Phase::Failed), ("0.9", Phase::Failed)] {
        let mut upgrade = finished("a", AttemptReport::Succeeded);
        decide_without_gates(&mut upgrade, status_on(set_to));
        assert_eq!(upgrade.phase(), phase, "{set_to}");
    }
}

#[test]
fn a_target_that_is_partly_ahead_is_neither_skipped_nor_downgraded() {
    for (set_to, running) in [("1.0", "3.0"), ("3.0", "1.0")] {
        let mut upgrade = new_upgrade("a");
        assert_eq!(
            decide_without_gates(&mut upgrade, TargetStatus { versions: vec![running.into()], ..status_on(set_to) }),
            NextAction::None
        );
        assert_eq!((upgrade.phase(), upgrade.reason()), (Phase::Pending, Some(Reason::Invalid)));
    }
}

#[test]
fn an_attempt_adopted_past_a_gate_has_no_automatic_rollback() {
    let mut rollout = rollout_spec("1.1");
    rollout.policy.auto_rollback = true;
    for (gate, rolls_back) in [(Reason::WaitingForSlot, true), (Reason::Halted, false)] {
        let moving = TargetStatus { position: VersionPosition::Moving { since: None }, ..status_on("1.0") };
        let next =
            decide_with(&mut new_upgrade("a"), &rollout, moving, &ScheduleStatus::default(), &[Wait::new(gate, "")]);
        assert!(
            matches!(next, NextAction::Follow(adopted) if adopted.attempt().unwrap().policy.auto_rollback == rolls_back)
        );
    }
}

#[test]
fn a_retry_on_the_version_waits_for_stable_for_and_keeps_the_rollback_version() {
    let mut upgrade = finished("a", AttemptReport::Fault(fault()));
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(20));
    let NextAction::Follow(verifying) = decide_without_gates(&mut upgrade, on_version()) else { panic!("{upgrade:?}") };
    assert_eq!(verifying.phase(), Phase::Upgrading);
    assert_eq!(verifying.rollback_versions(None), Some((&"1.1".into(), &"1.0".into())));
}

#[test]
fn a_broken_target_accepts_a_lower_fix_but_not_below_its_previous_version() {
    let broken = || TargetStatus { unhealthy: unready(), ..status_on("1.1") };
    let failed = finished("a", AttemptReport::Fault(fault()));
    let NextAction::Start(fixing) = decide_without_gates(&mut second_run("1.0.5", &failed), broken()) else {
        panic!("refused")
    };
    assert!(fixing.attempt().unwrap().repair);
    assert_eq!(decide_without_gates(&mut second_run("0.9", &failed), broken()), NextAction::None);
    assert_eq!(
        decide_without_gates(&mut second_run("1.0.5", &finished("a", AttemptReport::Succeeded)), broken()),
        NextAction::None
    );
}

fn specs_of_run(number: u32) -> Arc<[UpgradeSpec]> {
    let mut run = Run::new(&rollout_spec("3.0"), None, at(0));
    run.number = RunNumber(number);
    fleet_spec(rollout_spec("3.0"), &["a"]).upgrade_specs(&[(run.rollout.clone(), run)].into()).collect()
}

fn summarize(reconciler: &ClusterReconciler) -> (u32, Phase, bool) {
    let upgrade = reconciler.get(&upgrade_id("a")).unwrap();
    (upgrade.run.0, upgrade.phase(), upgrade.listed)
}

#[test]
fn a_new_run_waits_for_the_attempt_in_flight() {
    let mut reconciler = ClusterReconciler::new("a".into(), state_of(vec![upgrading("a")]));
    reconciler.apply_spec(specs_of_run(2), at(0));
    assert_eq!(summarize(&reconciler), (1, Phase::Upgrading, true));
    for report in [AttemptReport::WriteApplied, AttemptReport::Succeeded, ended()] {
        reconciler.transition(&upgrade_id("a"), UpgradeEvent::Reported(report), at(1));
    }
    assert_eq!(summarize(&reconciler), (2, Phase::New, true));
    assert!(reconciler.get(&upgrade_id("a")).unwrap().last_change.is_some());
}

#[test]
fn an_upgrade_that_is_listed_again_starts_over() {
    let mut reconciler = ClusterReconciler::new("a".into(), State::default());
    reconciler.apply_spec(specs_of_run(1), at(0));
    assert_eq!(reconciler.apply_spec(specs_of_run(1), at(1)), []);
    reconciler.apply_spec(Arc::default(), at(2));
    assert_eq!(summarize(&reconciler), (1, Phase::Cancelled, false));
    reconciler.apply_spec(specs_of_run(1), at(3));
    assert_eq!(summarize(&reconciler), (1, Phase::New, true));
}
