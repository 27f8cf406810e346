use super::*;
use crate::{
    domain::{
        reconcile::target_status::{FailureMark, Position, Survey},
        run::Run,
        spec::rollout::Rules,
        types::names::RunNumber,
        upgrade::{
            Phase,
            attempt::{Report, Stage},
        },
    },
    testing::fixtures::{agenda, at, ended, fault, finished, id, look, new, note, rules, state_of, survey, upgrading},
};

fn open(upgrade: &mut Upgrade, survey: Survey) -> Action {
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
    assert_eq!(open(&mut upgrade, Survey { unhealthy: unready(), ..arrived() }), Action::None);
    assert_eq!(upgrade.reason(), Some(Reason::Unhealthy));
    open(&mut upgrade, arrived());
    assert_eq!(upgrade.phase(), Phase::UpToDate);
}

#[test]
fn a_downgrade_needs_leave() {
    let mut upgrade = new("a");
    assert_eq!(open(&mut upgrade, survey("1.2")), Action::None);
    assert!(upgrade.is_out_of_scope());
    let rules = Rules { allow_downgrade: true, ..rules("1.1") };
    assert!(matches!(look(&mut upgrade, &rules, survey("1.2"), &Timing::default(), &[]), Action::Start(_)));
}

#[test]
fn going_back_to_the_recorded_version_is_a_rollback_even_when_broken() {
    let mut upgrade = second_run("1.0", &finished("a", Report::Fault(fault())));
    let next = open(&mut upgrade, Survey { unhealthy: unready(), ..survey("1.1") });
    assert!(matches!(next, Action::Start(started) if started.phase() == Phase::RollingBack));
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
    assert!(matches!(open(&mut upgrade.clone(), marked("ours")), Action::Start(_)));
    assert_eq!(open(&mut upgrade, marked("lost")), Action::None);
    assert!(upgrade.spends_budget());
}

#[test]
fn only_a_target_that_moves_by_itself_passes_a_closed_gate() {
    let gates = [Wait::new(Reason::Halted, "")];
    let since = Some(at(-50));
    let next =
        |position| look(&mut new("a"), &rules("1.1"), Survey { position, ..survey("1.0") }, &Timing::default(), &gates);
    assert_eq!(next(Position::Partway { since }), Action::None);
    let Action::Follow(adopted) = next(Position::Moving { since }) else { panic!("not adopted") };
    let attempt = adopted.attempt().unwrap();
    assert_eq!((attempt.started_at, attempt.from.as_str()), (at(-50), "1.0"));
}

#[test]
fn a_breach_fails_only_what_still_had_to_move() {
    let timing = Timing { breach: Some(Wait::new(Reason::WindowBreached, "")), ..Timing::default() };
    for (survey, phase) in [(survey("1.0"), Phase::Failed), (arrived(), Phase::UpToDate)] {
        let mut upgrade = new("a");
        assert_eq!(look(&mut upgrade, &rules("1.1"), survey, &timing, &[]), Action::None);
        assert_eq!(upgrade.phase(), phase);
    }
}

#[test]
fn a_success_that_was_taken_back_fails_and_is_not_redone() {
    let mut upgrade = finished("a", Report::Reached);
    for _ in 0..2 {
        assert_eq!(open(&mut upgrade, Survey { set_by: Some("argocd".into()), ..survey("1.0") }), Action::None);
        assert_eq!((upgrade.phase(), upgrade.reason()), (Phase::Failed, Some(Reason::Reverted)));
    }
    assert!(upgrade.failure().unwrap().cause.message.contains("argocd"));
}

#[test]
fn a_late_finish_is_watched_before_it_is_believed() {
    assert_eq!(open(&mut finished("a", Report::Fault(fault())), arrived()), Action::None, "a crash is not forgotten");
    let mut upgrade = finished("a", Report::Fault(Wait::new(Reason::ProgressDeadlineExceeded, "")));
    let Action::Follow(reopened) = open(&mut upgrade, arrived()) else { panic!("not followed") };
    assert_eq!((reopened.phase(), reopened.attempt().unwrap().stage), (Phase::Failed, Stage::Recheck));
}

#[test]
fn a_success_lasts_only_while_the_target_is_there_or_beyond() {
    for (set_to, phase) in [("1.2", Phase::Upgraded), ("fff999", Phase::Failed), ("0.9", Phase::Failed)] {
        let mut upgrade = finished("a", Report::Reached);
        open(&mut upgrade, survey(set_to));
        assert_eq!(upgrade.phase(), phase, "{set_to}");
    }
}

#[test]
fn a_target_that_is_partly_ahead_is_neither_skipped_nor_downgraded() {
    for (set_to, running) in [("1.0", "3.0"), ("3.0", "1.0")] {
        let mut upgrade = new("a");
        assert_eq!(open(&mut upgrade, Survey { versions: vec![running.into()], ..survey(set_to) }), Action::None);
        assert_eq!((upgrade.phase(), upgrade.reason()), (Phase::Pending, Some(Reason::Invalid)));
    }
}

#[test]
fn what_was_adopted_past_a_gate_is_not_rolled_back() {
    let mut rules = rules("1.1");
    rules.terms.auto_rollback = true;
    for (gate, rolls_back) in [(Reason::WaitingForSlot, true), (Reason::Halted, false)] {
        let moving = Survey { position: Position::Moving { since: None }, ..survey("1.0") };
        let next = look(&mut new("a"), &rules, moving, &Timing::default(), &[Wait::new(gate, "")]);
        assert!(matches!(next, Action::Follow(it) if it.attempt().unwrap().terms.auto_rollback == rolls_back));
    }
}

#[test]
fn a_retry_on_the_version_goes_through_stable_for_and_keeps_the_way_back() {
    let mut upgrade = finished("a", Report::Fault(fault()));
    upgrade.transition(UpgradeEvent::Retried { repair: false, note: note() }, at(20));
    let Action::Follow(verifying) = open(&mut upgrade, arrived()) else { panic!("{upgrade:?}") };
    assert_eq!(verifying.phase(), Phase::Upgrading);
    assert_eq!(verifying.way_back(None), Some((&"1.1".into(), &"1.0".into())));
}

#[test]
fn a_broken_target_takes_a_lower_fix_but_none_below_where_it_came_from() {
    let broken = || Survey { unhealthy: unready(), ..survey("1.1") };
    let failed = finished("a", Report::Fault(fault()));
    let Action::Start(fixing) = open(&mut second_run("1.0.5", &failed), broken()) else { panic!("refused") };
    assert!(fixing.attempt().unwrap().repair);
    assert_eq!(open(&mut second_run("0.9", &failed), broken()), Action::None);
    assert_eq!(open(&mut second_run("1.0.5", &finished("a", Report::Reached)), broken()), Action::None);
}

fn run(number: u32) -> Arc<[Entry]> {
    let mut run = Run::new(&rules("3.0"), None, at(0));
    run.number = RunNumber(number);
    agenda(rules("3.0"), &["a"]).entries(&[(run.rollout.clone(), run)].into()).collect()
}

fn standing(reconciler: &ClusterReconciler) -> (u32, Phase, bool) {
    let upgrade = reconciler.get(&id("a")).unwrap();
    (upgrade.run.0, upgrade.phase(), upgrade.listed)
}

#[test]
fn a_new_run_waits_for_the_attempt_in_flight() {
    let mut reconciler = ClusterReconciler::new("a".into(), state_of(vec![upgrading("a")]));
    reconciler.assign(run(2), at(0));
    assert_eq!(standing(&reconciler), (1, Phase::Upgrading, true));
    for report in [Report::Landed, Report::Reached, ended()] {
        reconciler.transition(&id("a"), UpgradeEvent::Reported(report), at(1));
    }
    assert_eq!(standing(&reconciler), (2, Phase::New, true));
    assert!(reconciler.get(&id("a")).unwrap().last_move.is_some());
}

#[test]
fn an_upgrade_that_is_listed_again_starts_over() {
    let mut reconciler = ClusterReconciler::new("a".into(), State::default());
    reconciler.assign(run(1), at(0));
    assert_eq!(reconciler.assign(run(1), at(1)), []);
    reconciler.assign(Arc::default(), at(2));
    assert_eq!(standing(&reconciler), (1, Phase::Cancelled, false));
    reconciler.assign(run(1), at(3));
    assert_eq!(standing(&reconciler), (1, Phase::New, true));
}
