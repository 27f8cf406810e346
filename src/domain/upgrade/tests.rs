//! Tests of sequences of transitions.

use super::{
    attempt::{AttemptOutcome, AttemptReport, AttemptStage},
    *,
};
use crate::testing::fixtures::{at, ended, fault, finished, note, upgrading, upgrading_with};

fn upgrade_after(auto_rollback: bool, reports: impl IntoIterator<Item = AttemptReport>) -> Upgrade {
    let mut upgrade = upgrading_with("a", |policy| policy.auto_rollback = auto_rollback);
    for report in reports {
        upgrade.report(report, at(9));
    }
    upgrade
}

#[test]
fn a_fault_counts_as_a_failure_before_the_rollback_ends() {
    let upgrade = upgrade_after(true, [AttemptReport::WriteApplied, AttemptReport::Fault(fault())]);
    assert_eq!(upgrade.phase(), Phase::RollingBack);
    assert!(upgrade.counts_as_failure() && upgrade.in_flight().is_some());
}

#[test]
fn each_sequence_of_reports_ends_in_the_expected_phase() {
    let landed = || AttemptReport::WriteApplied;
    let failed = || AttemptReport::Fault(fault());
    for (auto_rollback, reports, phase) in [
        (true, vec![landed(), AttemptReport::Succeeded], Phase::Upgraded),
        (false, vec![landed(), failed()], Phase::Failed),
        (true, vec![failed()], Phase::Failed),
        (true, vec![landed(), AttemptReport::ChangedExternally(fault())], Phase::Failed),
        (true, vec![landed(), failed(), AttemptReport::Succeeded], Phase::RolledBack),
        (true, vec![landed(), failed(), failed()], Phase::RollbackFailed),
    ] {
        let upgrade = upgrade_after(auto_rollback, reports.into_iter().chain([ended()]));
        assert_eq!(upgrade.phase(), phase);
        assert_eq!(upgrade.rollback_failed, phase == Phase::RollbackFailed);
        assert!(upgrade.in_flight().is_none());
    }
}

#[test]
fn a_late_finish_is_upgraded_but_counts_as_a_failure_until_skipped() {
    let mut upgrade = upgrade_after(false, [AttemptReport::WriteApplied, AttemptReport::Fault(fault()), ended()]);
    upgrade.transition(UpgradeEvent::FollowedUp(Some(AttemptStage::Recheck)), at(15));
    upgrade.report(AttemptReport::Succeeded, at(20));
    upgrade.report(ended(), at(20));
    assert_eq!((upgrade.phase(), upgrade.counts_as_failure()), (Phase::Upgraded, true));
    assert_eq!(upgrade.attempt().unwrap().result, Some(AttemptOutcome::Succeeded));
    upgrade.transition(UpgradeEvent::Skipped(note()), at(30));
    assert_eq!((upgrade.phase(), upgrade.counts_as_failure()), (Phase::Upgraded, false));
}

#[test]
fn no_observation_leads_out_of_a_failure() {
    let failed = finished("a", AttemptReport::Fault(fault()));
    for event in [
        UpgradeEvent::FoundOnVersion,
        UpgradeEvent::Reopened(Vec::new()),
        UpgradeEvent::Blocked { waits: Vec::new(), defer: false },
        UpgradeEvent::Omitted(Omission::OnLaterVersion, Vec::new()),
        UpgradeEvent::Relisted,
        UpgradeEvent::Reported(AttemptReport::Succeeded),
        UpgradeEvent::Started(Box::new(upgrading("a").attempt().unwrap().clone())),
    ] {
        let mut upgrade = failed.clone();
        upgrade.transition(event.clone(), at(20));
        assert_eq!(upgrade, failed, "{event:?}");
    }
}

#[test]
fn accepting_a_failure_does_not_accept_the_next_failure() {
    let mut upgrade = finished("a", AttemptReport::Fault(fault()));
    upgrade.transition(UpgradeEvent::FailureAccepted, at(20));
    assert!(upgrade.has_failure() && !upgrade.counts_as_failure());
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(30));
    upgrade.transition(UpgradeEvent::FoundFailedBefore(fault()), at(40));
    assert!(upgrade.counts_as_failure());
}
