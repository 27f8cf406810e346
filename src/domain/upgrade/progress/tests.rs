//! Tests of the deadline, `stableFor` and `faultyFor`.

use super::*;
use crate::testing::fixtures::{fault, rollout_spec};

/// A deadline of 60 s, `stableFor` 30 s and `faultyFor` 20 s.
fn tracker() -> ProgressTracker {
    ProgressTracker::new(rollout_spec("2.0").policy)
}

fn observe(tracker: &mut ProgressTracker, state: TargetState, done: u32, second: u64) -> ProgressDecision {
    tracker.observe(state, Progress { done, total: 3 }, true, Duration::from_secs(second))
}

fn working() -> TargetState {
    TargetState::Working(Wait::new(Reason::InProgress, "pod is starting"))
}

/// One pod for each letter, which is a capital if the pod is ready. `?` is a missing pod, and `!` is a failing pod.
fn pods(letters: &str) -> Vec<Instance> {
    let pod = |letter: char| {
        let name = format!("pod {}", letter.to_ascii_lowercase());
        let state = match letter {
            '?' => InstanceState::Missing("a pod is missing".into()),
            '!' => InstanceState::Failing("a pod is failing".into()),
            'A'..='Z' => InstanceState::Ready,
            _ => InstanceState::Starting(format!("{name} is not ready")),
        };
        Instance::named(name, state)
    };
    letters.chars().map(pod).collect()
}

fn done(letters: &str) -> TargetState {
    TargetState::Done { instances: pods(letters) }
}

/// Three ready pods, with these restart counts.
fn restarted(counts: [u32; 3]) -> Vec<Instance> {
    pods("ABC").into_iter().zip(counts).map(|(pod, restarts)| Instance { restarts, ..pod }).collect()
}

/// Observes every 10 s, and returns the first final decision with its time in seconds.
fn final_decision(
    tracker: &mut ProgressTracker,
    mut observation: impl FnMut(&mut ProgressTracker, u64) -> ProgressDecision,
) -> (u64, String) {
    for second in (0..1000).step_by(10) {
        match observation(tracker, second) {
            ProgressDecision::Continue { .. } => {}
            ProgressDecision::Fault(wait) => return (second, wait.reason.to_string()),
            other => return (second, format!("{other:?}")),
        }
    }
    panic!("no final decision")
}

/// The final decision on these observations. The last observation is repeated as often as needed.
fn final_decision_on(observations: &[&str]) -> (u64, String) {
    let mut observations = observations.iter().chain(observations.last().into_iter().cycle());
    final_decision(&mut tracker(), |tracker, second| observe(tracker, done(observations.next().unwrap()), 3, second))
}

fn seconds_left(decision: ProgressDecision) -> u64 {
    match decision {
        ProgressDecision::Continue { within, .. } => within.as_secs(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_target_that_never_stays_healthy_misses_the_deadline() {
    let decision = final_decision(&mut tracker(), |tracker, second| {
        let mut instances = restarted([1, 0, 0]);
        instances[0].id = (second / 20).to_string();
        observe(tracker, TargetState::Done { instances }, 3, second)
    });
    assert_eq!(decision, (80, "ProgressDeadlineExceeded".into()));
}

#[test]
fn stable_for_begins_once_the_first_pods_were_ready_and_churn_does_not_restart_it() {
    assert_eq!(final_decision_on(&["AB?", "ABc", "ABCd", "ABCDe", "BC?", "BCf"]), (50, "Succeeded".into()));
    assert_eq!(final_decision_on(&["ABc", "ABd"]), (60, "ProgressDeadlineExceeded".into()), "a replacement is awaited");
}

#[test]
fn time_with_most_pods_starting_does_not_count_towards_stable_for() {
    assert_eq!(final_decision_on(&["ABC", "Ade", "Afg", "hij", "HIJ"]), (60, "Succeeded".into()));
    assert_eq!(final_decision_on(&["ABC", "def"]), (130, "ProgressDeadlineExceeded".into()));
    let replaced = final_decision(&mut tracker(), |tracker, second| {
        let mut instances = pods(if second % 80 == 0 { "A" } else { "a" });
        instances[0].id = second.to_string();
        observe(tracker, TargetState::Done { instances }, 3, second)
    });
    assert_eq!(replaced.1, "ProgressDeadlineExceeded");
}

#[test]
fn a_failing_or_long_unready_pod_restarts_stable_for() {
    assert_eq!(final_decision_on(&["ABC", "ABC", "AB!", "ABC"]), (60, "Succeeded".into()));
    assert_eq!(final_decision_on(&["ABC", "AB!"]), (30, "PodFaulty".into()));
    let mut tracker =
        ProgressTracker::new(AttemptPolicy { stable_for: Duration::from_secs(300), ..rollout_spec("2.0").policy });
    let decision =
        final_decision(&mut tracker, |tracker, at| observe(tracker, done(if at == 0 { "ABC" } else { "ABCd" }), 3, at));
    assert_eq!(decision, (130, "ProgressDeadlineExceeded".into()));
}

#[test]
fn a_pod_that_is_ready_between_crashes_is_faulty_also_across_restarts_of_the_daemon() {
    let decision = final_decision(&mut tracker(), |tracker, second| {
        let crash = |tracker: &mut ProgressTracker| {
            let updated = restarted([u32::try_from(second / 10).unwrap(), 0, 0]);
            tracker.track_pods(Some(PodsByRevision { updated, old: 2 }));
            observe(tracker, working(), 1, second)
        };
        crash(tracker);
        let stored = serde_json::to_string(&tracker.clocks()).unwrap();
        *tracker = ProgressTracker::resume(rollout_spec("2.0").policy, serde_json::from_str(&stored).unwrap());
        crash(tracker)
    });
    assert_eq!(decision, (30, "PodFaulty".into()));
}

#[test]
fn a_resumed_step_keeps_its_stalled_time() {
    let deadline = Duration::from_secs(100);
    let mut tracker = tracker();
    tracker.begin_step(deadline);
    observe(&mut tracker, working(), 0, 0);
    observe(&mut tracker, working(), 0, 20);
    let mut tracker = ProgressTracker::resume(rollout_spec("2.0").policy, tracker.clocks());
    tracker.begin_step(deadline);
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 0)), 80);
    tracker.begin_step(deadline);
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 0)), 100);
}

#[test]
fn progress_counts_after_scaling_down_and_added_pods_are_no_progress() {
    let observe = |tracker: &mut ProgressTracker, done, old, total, second| {
        tracker.track_pods(Some(PodsByRevision { updated: Vec::new(), old }));
        tracker.observe(working(), Progress { done, total }, true, Duration::from_secs(second))
    };
    let mut shrinking = tracker();
    let observations = [(0, 10, 10, 0), (6, 4, 10, 10), (2, 2, 4, 30), (3, 1, 4, 50)];
    assert_eq!(
        observations.map(|(done, old, total, at)| seconds_left(observe(&mut shrinking, done, old, total, at))),
        [60, 60, 40, 60]
    );
    let growing = final_decision(&mut tracker(), |tracker, second| {
        let added = u32::try_from(second / 10).unwrap();
        observe(tracker, added, 2, 3 + added, second)
    });
    assert_eq!(growing, (60, "ProgressDeadlineExceeded".into()));
}

#[test]
fn progress_counts_from_zero_on_a_new_lap() {
    let mut tracker = tracker();
    for (epoch, done, second) in [("a", 2, 0), ("b", 0, 25), ("b", 1, 50), ("b", 2, 75)] {
        tracker.track_progress_epoch(Some(epoch));
        assert!(matches!(
            observe(&mut tracker, TargetState::Working(fault()), done, second),
            ProgressDecision::Continue { .. }
        ));
    }
}

#[test]
fn unobserved_time_does_not_count() {
    let mut tracker = tracker();
    observe(&mut tracker, working(), 0, 0);
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 20)), 40);
    tracker.suspend();
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 45)), 40);
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 4000)), 40, "the daemon was frozen");
}

#[test]
fn time_behind_a_dead_watch_is_given_back_at_most_three_times() {
    let mut tracker = tracker();
    observe(&mut tracker, working(), 0, 0);
    let mut round = |round: u64| {
        observe(&mut tracker, working(), 0, round * 20);
        tracker.discount_unobserved(Duration::from_secs(20));
        seconds_left(observe(&mut tracker, working(), 0, round * 20))
    };
    assert_eq!([1, 2, 3, 4].map(&mut round), [60, 60, 60, 40]);
}

#[test]
fn a_flapping_pod_does_not_postpone_the_deadline() {
    let mut tracker = tracker();
    for (done, second) in [(1, 0), (0, 20), (1, 40)] {
        observe(&mut tracker, working(), done, second);
    }
    let decision = observe(&mut tracker, working(), 0, 60);
    assert!(matches!(decision, ProgressDecision::Fault(wait) if wait.reason == Reason::ProgressDeadlineExceeded));
}

#[test]
fn a_pod_restart_restarts_stable_for() {
    let mut tracker = tracker();
    observe(&mut tracker, done("ABC"), 3, 0);
    let once = || TargetState::Done { instances: restarted([0, 1, 0]) };
    assert_eq!(seconds_left(observe(&mut tracker, once(), 3, 25)), 30);
    observe(&mut tracker, working(), 2, 30);
    assert_eq!(seconds_left(observe(&mut tracker, once(), 3, 31)), 30);
    assert_eq!(observe(&mut tracker, once(), 3, 61), ProgressDecision::Succeeded);
}

#[test]
fn a_crash_loop_is_a_fault_but_one_crash_is_not() {
    let mut tracker = tracker();
    assert_eq!(seconds_left(observe(&mut tracker, TargetState::Faulty(fault()), 0, 0)), 20);
    assert_eq!(seconds_left(observe(&mut tracker, working(), 0, 25)), 35);
    assert_eq!(observe(&mut tracker, TargetState::Faulty(fault()), 0, 26), ProgressDecision::Fault(fault()));
}

#[test]
fn a_final_decision_needs_a_fresh_read() {
    let mut tracker = tracker();
    observe(&mut tracker, done("ABC"), 3, 0);
    let progress = Progress { done: 3, total: 3 };
    assert_eq!(tracker.observe(done("ABC"), progress, false, Duration::from_secs(30)), ProgressDecision::Confirm);
}
