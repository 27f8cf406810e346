use super::*;
use crate::domain::{
    attempt::Report,
    fixtures::{at, fault, finished, id, load, rules, upgrading, waiting},
};

fn ledger(clusters: &[&str]) -> Ledger {
    let mut ledger = Ledger::new(State::default());
    load(&mut ledger, rules("1.1"), clusters);
    clusters.iter().for_each(|cluster| store(&mut ledger, waiting(cluster, Reason::WaitingForSlot)));
    ledger
}

fn store(ledger: &mut Ledger, upgrade: Upgrade) {
    let revision = ledger.state.upgrades.get(&upgrade.id).map_or(1, |known| known.revision + 1);
    ledger.record(Arc::new(Upgrade { revision, ..upgrade }));
}

fn gates(ledger: &Ledger, cluster: &str) -> Vec<Reason> {
    let run = ledger.state.runs["shop"].number;
    ledger.gates(&id(cluster), run).iter().map(|wait| wait.reason).collect()
}

fn phase(ledger: &mut Ledger) -> RunPhase {
    ledger.review(at(0));
    ledger.state.runs["shop"].phase
}

#[test]
fn members_take_the_slot_in_order() {
    let mut ledger = ledger(&["b", "a"]);
    assert_eq!((gates(&ledger, "b"), gates(&ledger, "a")), (vec![], vec![Reason::WaitingForSlot]));
    store(&mut ledger, upgrading("b"));
    assert_eq!((gates(&ledger, "b"), gates(&ledger, "a")), (vec![], vec![Reason::WaitingForSlot]));
    store(&mut ledger, finished("b", Report::Reached));
    assert_eq!(ledger.review(at(1)).wake, ["a".into()].into());
    store(&mut ledger, finished("a", Report::Reached));
    assert_eq!(phase(&mut ledger), RunPhase::Completed);
}

#[test]
fn a_member_that_does_not_take_its_turn_is_passed_over() {
    let mut ledger = ledger(&["a", "b"]);
    assert_eq!(ledger.review(at(0)).wake, ["a".into()].into());
    assert_eq!(ledger.review(at(3)).wake, ["b".into()].into());
    assert_eq!(gates(&ledger, "b"), []);
}

#[test]
fn first_starts_wait_briefly_for_a_look_at_every_member() {
    let mut ledger = ledger(&["a"]);
    load(&mut ledger, rules("1.1"), &["a", "silent"]);
    assert_eq!(gates(&ledger, "a"), [Reason::WaitingForSlot]);
    ledger.review(at(5));
    assert_eq!(gates(&ledger, "a"), []);
}

#[test]
fn a_failure_halts_the_run_even_when_its_cluster_leaves_the_file() {
    let mut ledger = ledger(&["a", "b"]);
    store(&mut ledger, finished("a", Report::Fault(fault())));
    load(&mut ledger, rules("1.1"), &["b"]);
    assert_eq!(gates(&ledger, "b"), [Reason::Halted]);
    assert_eq!(phase(&mut ledger), RunPhase::Halted);
}

#[test]
fn a_new_run_forgets_failures_but_not_attempts_in_flight() {
    let mut ledger = ledger(&["a", "b", "c"]);
    store(&mut ledger, finished("a", Report::Fault(fault())));
    store(&mut ledger, upgrading("b"));
    load(&mut ledger, rules("1.2"), &["a", "b", "c"]);
    ledger.review(at(60));
    assert_eq!(gates(&ledger, "c"), [Reason::WaitingForSlot]);
    assert_eq!(ledger.gates(&id("c"), RunNumber(1))[0].reason, Reason::FleetFileStale);
}

#[test]
fn a_breached_window_spends_no_budget() {
    let mut ledger = ledger(&["a"]);
    store(&mut ledger, Upgrade { phase: Phase::Failed, ..waiting("a", Reason::WindowBreached) });
    assert_eq!(phase(&mut ledger), RunPhase::Incomplete);
}

#[test]
fn a_rollout_of_no_cluster_is_not_completed() {
    assert_eq!(phase(&mut ledger(&[])), RunPhase::Progressing);
}
