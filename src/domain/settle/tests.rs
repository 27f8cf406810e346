use super::*;
use crate::domain::{
    attempt::Report,
    fixtures::{at, fault, finished, id, look, new, rules, survey},
    names::RunNumber,
    survey::FailureMark,
};

fn open(upgrade: &mut Upgrade, survey: Survey) -> Next {
    look(upgrade, &rules(upgrade.to.as_str()), survey, &Timing::default(), &[])
}

fn arrived() -> Survey {
    Survey { position: Position::Arrived, ..survey("1.1") }
}

fn unready() -> Option<Wait> {
    Some(Wait::new(Reason::Unhealthy, "pod cart-0 is not ready"))
}

fn second_run(version: &str, earlier: &Upgrade) -> Upgrade {
    Upgrade::new(id("a"), RunNumber(2), "all".into(), version.into(), Some(earlier))
}

#[test]
fn being_on_the_version_is_not_enough_without_health() {
    let mut upgrade = new("a");
    assert_eq!(open(&mut upgrade, Survey { unhealthy: unready(), ..arrived() }), Next::Rest);
    assert_eq!(upgrade.reason(), Some(Reason::Unhealthy));
    open(&mut upgrade, arrived());
    assert_eq!(upgrade.phase, Phase::UpToDate);
}

#[test]
fn a_downgrade_needs_leave() {
    let mut upgrade = new("a");
    assert_eq!(open(&mut upgrade, survey("1.2")), Next::Rest);
    assert!(upgrade.is_excused());
    let rules = Rules { allow_downgrade: true, ..rules("1.1") };
    assert!(matches!(look(&mut upgrade, &rules, survey("1.2"), &Timing::default(), &[]), Next::Start(_)));
}

#[test]
fn going_back_to_the_recorded_version_is_a_rollback_even_when_broken() {
    let mut upgrade = second_run("1.0", &finished("a", Report::Fault(fault())));
    let next = open(&mut upgrade, Survey { unhealthy: unready(), ..survey("1.1") });
    assert!(matches!(next, Next::Start(started) if started.phase == Phase::RollingBack));
}

#[test]
fn a_mark_from_another_store_fails_the_upgrade_and_spends_budget() {
    let marked = |store: &str| {
        let mark = FailureMark {
            version: "1.1".into(),
            from: "1.0".into(),
            store: store.into(),
            rollout: "shop".into(),
            run: RunNumber(1),
        };
        Survey { failed: Some(mark), ..survey("1.0") }
    };
    let mut upgrade = second_run("1.1", &new("a"));
    assert!(matches!(open(&mut upgrade.clone(), marked("ours")), Next::Start(_)));
    assert_eq!(open(&mut upgrade, marked("lost")), Next::Rest);
    assert!(upgrade.spends_budget());
}

#[test]
fn only_a_target_that_moves_by_itself_passes_a_closed_gate() {
    let gates = [Wait::new(Reason::Halted, "")];
    let since = Some(at(-50));
    let next =
        |position| look(&mut new("a"), &rules("1.1"), Survey { position, ..survey("1.0") }, &Timing::default(), &gates);
    assert_eq!(next(Position::Partway { since }), Next::Rest);
    let Next::Follow(adopted) = next(Position::Moving { since }) else { panic!("not adopted") };
    let attempt = adopted.attempt.unwrap();
    assert_eq!((attempt.started_at, attempt.from.as_str()), (at(-50), "1.0"));
}

#[test]
fn a_breach_fails_only_what_still_had_to_move() {
    let timing = Timing { breach: Some(Wait::new(Reason::WindowBreached, "")), ..Timing::default() };
    for (survey, phase) in [(survey("1.0"), Phase::Failed), (arrived(), Phase::UpToDate)] {
        let mut upgrade = new("a");
        assert_eq!(look(&mut upgrade, &rules("1.1"), survey, &timing, &[]), Next::Rest);
        assert_eq!(upgrade.phase, phase);
    }
}

#[test]
fn a_success_that_was_taken_back_fails_and_is_not_redone() {
    let mut upgrade = finished("a", Report::Reached);
    for _ in 0..2 {
        assert_eq!(open(&mut upgrade, Survey { set_by: Some("argocd".into()), ..survey("1.0") }), Next::Rest);
        assert_eq!((upgrade.phase, upgrade.reason()), (Phase::Failed, Some(Reason::Reverted)));
    }
    assert!(upgrade.waits[0].message.contains("argocd"));
}

#[test]
fn a_late_finish_is_watched_before_it_is_believed() {
    let mut upgrade = finished("a", Report::Fault(fault()));
    let Next::Follow(reopened) = open(&mut upgrade, arrived()) else { panic!("not followed") };
    assert_eq!((reopened.phase, reopened.attempt.unwrap().stage), (Phase::Failed, Stage::Recheck));
}

#[test]
fn a_success_lasts_only_while_the_target_is_there_or_beyond() {
    for (set_to, phase) in [("1.2", Phase::Upgraded), ("fff999", Phase::Failed), ("0.9", Phase::Failed)] {
        let mut upgrade = finished("a", Report::Reached);
        open(&mut upgrade, survey(set_to));
        assert_eq!(upgrade.phase, phase, "{set_to}");
    }
}

#[test]
fn a_target_that_is_partly_ahead_is_neither_skipped_nor_downgraded() {
    for (set_to, running) in [("1.0", "3.0"), ("3.0", "1.0")] {
        let mut upgrade = new("a");
        assert_eq!(open(&mut upgrade, Survey { versions: vec![running.into()], ..survey(set_to) }), Next::Rest);
        assert_eq!((upgrade.phase, upgrade.reason()), (Phase::Pending, Some(Reason::Invalid)));
    }
}

#[test]
fn what_was_adopted_past_a_gate_is_not_rolled_back() {
    let mut rules = rules("1.1");
    rules.terms.auto_rollback = true;
    for (gate, rolls_back) in [(Reason::WaitingForSlot, true), (Reason::Halted, false)] {
        let moving = Survey { position: Position::Moving { since: None }, ..survey("1.0") };
        let next = look(&mut new("a"), &rules, moving, &Timing::default(), &[Wait::new(gate, "")]);
        assert!(matches!(next, Next::Follow(it) if it.attempt.as_ref().unwrap().terms.auto_rollback == rolls_back));
    }
}
