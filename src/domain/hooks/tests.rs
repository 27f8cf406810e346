//! Tests of the rules for hooks, through the state machine of an upgrade.

use std::time::Duration;

use super::{withdrawal::HookWithdrawal, *};
use crate::{
    domain::upgrade::{
        Phase, Upgrade, UpgradeEvent,
        attempt::{Attempt, AttemptEnd, AttemptOutcome, AttemptReport, AttemptStage},
    },
    testing::fixtures::{at, ended, fault, new_upgrade, note, upgrading_with},
};

const HOOKS: [(&str, HookMoment); 3] =
    [("ticket", HookMoment::Before), ("smoke", HookMoment::After), ("close", HookMoment::Finally)];

/// An upgrade with `rollback: auto`, whose attempt has one hook of each moment.
fn with_hooks(occasion: HookOccasion) -> Upgrade {
    let attempt = upgrading_with("a", |policy| policy.auto_rollback = true).attempt().unwrap().clone();
    let hooks = AttemptHooks::new(&HOOKS.map(|(name, moment)| Hook::pending(name, moment)), occasion, Duration::MAX);
    let mut upgrade = new_upgrade("a");
    upgrade.transition(UpgradeEvent::Started(Box::new(Attempt { hooks, ..attempt })), at(0));
    upgrade
}

fn end_hook(upgrade: &mut Upgrade, name: &str, failure: Option<Reason>) {
    let end = HookEnd { failure: failure.map(|reason| Wait::new(reason, name)), ..HookEnd::default() };
    upgrade.report(AttemptReport::Hook(name.into(), HookState::Ended(Box::new(end))), at(1));
}

fn stage(upgrade: &Upgrade) -> AttemptStage {
    upgrade.attempt().unwrap().stage
}

#[test]
fn every_end_of_an_attempt_waits_for_finally_once_a_hook_has_begun() {
    let wait = || Wait::new(Reason::Aborted, "stopped");
    for (event, phase) in [
        (UpgradeEvent::Reported(AttemptReport::Withdrawn(wait())), Phase::Pending),
        (UpgradeEvent::Abandoned(wait()), Phase::Cancelled),
        (UpgradeEvent::ClusterReplaced, Phase::Cancelled),
    ] {
        let mut untouched = with_hooks(HookOccasion::Upgrade);
        untouched.transition(event.clone(), at(2));
        assert_eq!(untouched.phase(), phase);

        let mut upgrade = with_hooks(HookOccasion::Upgrade);
        end_hook(&mut upgrade, "ticket", None);
        upgrade.transition(event, at(2));
        for late_report in [AttemptReport::WriteApplied, AttemptReport::Succeeded, ended()] {
            upgrade.report(late_report, at(3));
        }
        assert_eq!(stage(&upgrade), AttemptStage::Closing(AttemptOutcome::Failed));
        upgrade.report(AttemptReport::Closed, at(4));
        assert_eq!(upgrade.phase(), phase);
    }
}

#[test]
fn only_a_failed_after_hook_of_an_upgrade_leads_to_a_rollback() {
    let failed = AttemptStage::CleaningUp(AttemptOutcome::Failed);
    for (occasion, name, reason, expected) in [
        (HookOccasion::Upgrade, "ticket", Reason::HookFailed, failed),
        (HookOccasion::Upgrade, "smoke", Reason::HookFailed, AttemptStage::RollingBack),
        (HookOccasion::Upgrade, "smoke", Reason::OutcomeUnknown, failed),
        (HookOccasion::PlannedRollback, "ticket", Reason::HookFailed, AttemptStage::Forward),
    ] {
        let mut upgrade = with_hooks(occasion);
        upgrade.report(AttemptReport::WriteApplied, at(0));
        end_hook(&mut upgrade, name, Some(reason));
        assert_eq!(stage(&upgrade), expected, "{name} {reason}");
    }
}

#[test]
fn retrying_a_lost_hook_does_not_run_the_driver_s_program_again() {
    let mut upgrade = with_hooks(HookOccasion::Upgrade);
    upgrade.report(AttemptReport::WriteApplied, at(0));
    end_hook(&mut upgrade, "smoke", Some(Reason::OutcomeUnknown));
    upgrade.report(ended(), at(2));
    upgrade.report(AttemptReport::Closed, at(2));
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(3));
    assert!(!upgrade.retry().unwrap().rerun);
}

#[test]
fn a_target_that_finishes_late_without_its_after_hooks_stays_failed() {
    let mut upgrade = with_hooks(HookOccasion::AdoptedUpgrade);
    let still_moving = AttemptReport::Ended(AttemptEnd { is_moving: true, ..AttemptEnd::default() });
    for report in [AttemptReport::WriteApplied, AttemptReport::ChangedExternally(fault()), still_moving] {
        upgrade.report(report, at(1));
    }
    end_hook(&mut upgrade, "close", None);
    upgrade.report(AttemptReport::Closed, at(2));
    assert!(upgrade.is_overdue());
    upgrade.report(AttemptReport::Succeeded, at(3));
    upgrade.report(ended(), at(3));
    assert!(upgrade.failure().is_some());
}

#[test]
fn repeated_problems_back_off_and_pauses_do_not() {
    let mut last = None;
    let mut waits_until = |reason, second| {
        let withdrawal = HookWithdrawal::new(last.as_ref(), &AttemptHooks::default(), Wait::new(reason, ""), at(0));
        last.insert(withdrawal).backoff(at(second)).is_some()
    };
    assert!(!waits_until(Reason::Unhealthy, 0));
    assert!(waits_until(Reason::Unhealthy, 59));
    assert!(!waits_until(Reason::Paused, 0));
    assert!(waits_until(Reason::Unreachable, 239));
    for _ in 0..100 {
        assert!(!waits_until(Reason::Unhealthy, 12 * 3600));
    }
}

#[test]
fn output_is_whole_or_marked_as_incomplete() {
    let capture = |bytes: &[u8]| CapturedOutput::new(bytes, &["top-secret"]);
    assert_eq!(capture(b" a top-secret\r\n\n"), CapturedOutput { text: " a [hidden]\r\n".into(), gap: None });
    assert_eq!(capture(&[b'x'; 4096]).gap, None);
    for bytes in [&[b'x'; 4097][..], b"a\0b", b"\xff"] {
        assert!(capture(bytes).gap.is_some());
    }
}
