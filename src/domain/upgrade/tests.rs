use super::{
    attempt::{Outcome, Report, Stage},
    *,
};
use crate::testing::fixtures::{at, ended, fault, finished, note, upgrading, upgrading_with};

fn after(auto_rollback: bool, reports: impl IntoIterator<Item = Report>) -> Upgrade {
    let mut upgrade = upgrading_with("a", |terms| terms.auto_rollback = auto_rollback);
    for report in reports {
        upgrade.report(report, at(9));
    }
    upgrade
}

#[test]
fn a_fault_spends_budget_before_the_rollback_ends() {
    let upgrade = after(true, [Report::Landed, Report::Fault(fault())]);
    assert_eq!(upgrade.phase(), Phase::RollingBack);
    assert!(upgrade.spends_budget() && upgrade.in_flight().is_some());
}

#[test]
fn each_path_ends_in_its_phase() {
    let (landed, failed) = (|| Report::Landed, || Report::Fault(fault()));
    for (auto, reports, phase) in [
        (true, vec![landed(), Report::Reached], Phase::Upgraded),
        (false, vec![landed(), failed()], Phase::Failed),
        (true, vec![failed()], Phase::Failed),
        (true, vec![landed(), Report::Lost(fault())], Phase::Failed),
        (true, vec![landed(), failed(), Report::Reached], Phase::RolledBack),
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
    let mut upgrade = after(false, [Report::Landed, Report::Fault(fault()), ended()]);
    upgrade.transition(UpgradeEvent::FollowedUp(Some(Stage::Recheck)), at(15));
    upgrade.report(Report::Reached, at(20));
    upgrade.report(ended(), at(20));
    assert_eq!((upgrade.phase(), upgrade.spends_budget()), (Phase::Upgraded, true));
    assert_eq!(upgrade.attempt().unwrap().result, Some(Outcome::Succeeded));
    upgrade.transition(UpgradeEvent::Skipped(note()), at(30));
    assert_eq!((upgrade.phase(), upgrade.spends_budget()), (Phase::Upgraded, false));
}

#[test]
fn no_observation_leads_out_of_a_failure() {
    let failed = finished("a", Report::Fault(fault()));
    for event in [
        UpgradeEvent::FoundOnVersion,
        UpgradeEvent::Reopened(Vec::new()),
        UpgradeEvent::Blocked { waits: Vec::new(), defer: false },
        UpgradeEvent::Omitted(Omission::Ahead, Vec::new()),
        UpgradeEvent::Relisted,
        UpgradeEvent::Reported(Report::Reached),
        UpgradeEvent::Started(Box::new(upgrading("a").attempt().unwrap().clone())),
    ] {
        let mut upgrade = failed.clone();
        upgrade.transition(event.clone(), at(20));
        assert_eq!(upgrade, failed, "{event:?}");
    }
}

#[test]
fn an_accepted_failure_does_not_excuse_the_next_one() {
    let mut upgrade = finished("a", Report::Fault(fault()));
    upgrade.transition(UpgradeEvent::FailureAccepted, at(20));
    assert!(upgrade.has_failure() && !upgrade.spends_budget());
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(30));
    upgrade.transition(UpgradeEvent::FoundFailedBefore(fault()), at(40));
    assert!(upgrade.spends_budget());
}
