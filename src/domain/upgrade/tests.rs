use super::{
    attempt::{AttemptOutcome, AttemptReport, AttemptStage},
    *,
};
use crate::testing::fixtures::{at, ended, fault, finished, note, upgrading, upgrading_with};

fn after(auto_rollback: bool, reports: impl IntoIterator<Item = AttemptReport>) -> Upgrade {
    let mut upgrade = upgrading_with("a", |terms| terms.auto_rollback = auto_rollback);
    for report in reports {
        upgrade.report(report, at(9));
    }
    upgrade
}

#[test]
fn a_fault_spends_budget_before_the_rollback_ends() {
    let upgrade = after(true, [AttemptReport::WriteLanded, AttemptReport::Fault(fault())]);
    assert_eq!(upgrade.phase(), Phase::RollingBack);
    assert!(upgrade.counts_as_failure() && upgrade.in_flight().is_some());
}

#[test]
fn each_path_ends_in_its_phase() {
    let (landed, failed) = (|| AttemptReport::WriteLanded, || AttemptReport::Fault(fault()));
    for (auto, reports, phase) in [
        (true, vec![landed(), AttemptReport::Succeeded], Phase::Upgraded),
        (false, vec![landed(), failed()], Phase::Failed),
        (true, vec![failed()], Phase::Failed),
        (true, vec![landed(), AttemptReport::ChangedExternally(fault())], Phase::Failed),
        (true, vec![landed(), failed(), AttemptReport::Succeeded], Phase::RolledBack),
        (true, vec![landed(), failed(), failed()], Phase::RollbackFailed),
    ] {
        let upgrade = after(auto, reports.into_iter().chain([ended()]));
        assert_eq!(upgrade.phase(), phase);
        assert_eq!(upgrade.rollback_failed, phase == Phase::RollbackFailed);
        assert!(upgrade.in_flight().is_none());
    }
}

#[test]
fn a_late_finish_is_a_success_that_spends_budget_until_a_person_acts() {
    let mut upgrade = after(false, [AttemptReport::WriteLanded, AttemptReport::Fault(fault()), ended()]);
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
        UpgradeEvent::Omitted(Omission::AheadOfTarget, Vec::new()),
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
fn an_accepted_failure_does_not_excuse_the_next_one() {
    let mut upgrade = finished("a", AttemptReport::Fault(fault()));
    upgrade.transition(UpgradeEvent::FailureAccepted, at(20));
    assert!(upgrade.has_failure() && !upgrade.counts_as_failure());
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(30));
    upgrade.transition(UpgradeEvent::FoundFailedBefore(fault()), at(40));
    assert!(upgrade.counts_as_failure());
}
