use super::*;
use crate::testing::fixtures::{fault, rollout_spec};

/// A deadline of 60 s, `stableFor` 30 s and `faultyFor` 20 s.
fn referee() -> ProgressTracker {
    ProgressTracker::new(rollout_spec("2.0").policy)
}

fn read(referee: &mut ProgressTracker, standing: TargetState, done: u32, second: u64) -> ProgressDecision {
    referee.observe(standing, Progress { done, total: 3 }, true, Duration::from_secs(second))
}

fn working() -> TargetState {
    TargetState::Working(Wait::new(Reason::InProgress, "pod is starting"))
}

/// One pod for each letter: in capitals if it is ready. `?` is a missing one, and `!` one that is failing.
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

/// Reads once in 10 s, and returns the first verdict with its second.
fn verdict(
    referee: &mut ProgressTracker,
    mut reading: impl FnMut(&mut ProgressTracker, u64) -> ProgressDecision,
) -> (u64, String) {
    for second in (0..1000).step_by(10) {
        match reading(referee, second) {
            ProgressDecision::Continue { .. } => {}
            ProgressDecision::Fault(wait) => return (second, wait.reason.to_string()),
            other => return (second, format!("{other:?}")),
        }
    }
    panic!("no verdict")
}

/// The verdict on these readings, the last of which is repeated.
fn verdict_on(readings: &[&str]) -> (u64, String) {
    let mut readings = readings.iter().chain(readings.last().into_iter().cycle());
    verdict(&mut referee(), |referee, second| read(referee, done(readings.next().unwrap()), 3, second))
}

fn left(ruling: ProgressDecision) -> u64 {
    match ruling {
        ProgressDecision::Continue { within, .. } => within.as_secs(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn success_that_never_holds_runs_into_the_deadline() {
    let verdict = verdict(&mut referee(), |referee, second| {
        let mut parts = restarted([1, 0, 0]);
        parts[0].id = (second / 20).to_string();
        read(referee, TargetState::Done { instances: parts }, 3, second)
    });
    assert_eq!(verdict, (80, "ProgressDeadlineExceeded".into()));
}

#[test]
fn stable_for_begins_once_the_first_pods_were_ready_and_churn_does_not_restart_it() {
    assert_eq!(verdict_on(&["AB?", "ABc", "ABCd", "ABCDe", "BC?", "BCf"]), (50, "Reached".into()));
    assert_eq!(verdict_on(&["ABc", "ABd"]), (60, "ProgressDeadlineExceeded".into()), "a replacement is awaited");
}

#[test]
fn time_with_most_pods_starting_counts_for_nothing() {
    assert_eq!(verdict_on(&["ABC", "Ade", "Afg", "hij", "HIJ"]), (60, "Reached".into()));
    assert_eq!(verdict_on(&["ABC", "def"]), (130, "ProgressDeadlineExceeded".into()));
    let replaced = verdict(&mut referee(), |referee, second| {
        let mut parts = pods(if second % 80 == 0 { "A" } else { "a" });
        parts[0].id = second.to_string();
        read(referee, TargetState::Done { instances: parts }, 3, second)
    });
    assert_eq!(replaced.1, "ProgressDeadlineExceeded");
}

#[test]
fn a_failing_pod_or_one_that_stays_unready_breaks_stable_for() {
    assert_eq!(verdict_on(&["ABC", "ABC", "AB!", "ABC"]), (60, "Reached".into()));
    assert_eq!(verdict_on(&["ABC", "AB!"]), (30, "PodFaulty".into()));
    let mut referee =
        ProgressTracker::new(AttemptPolicy { stable_for: Duration::from_secs(300), ..rollout_spec("2.0").policy });
    let verdict = verdict(&mut referee, |referee, at| read(referee, done(if at == 0 { "ABC" } else { "ABCd" }), 3, at));
    assert_eq!(verdict, (130, "ProgressDeadlineExceeded".into()));
}

#[test]
fn a_pod_that_is_ready_between_crashes_is_faulty_also_across_restarts_of_the_daemon() {
    let verdict = verdict(&mut referee(), |referee, second| {
        let crash = |referee: &mut ProgressTracker| {
            let updated = restarted([u32::try_from(second / 10).unwrap(), 0, 0]);
            referee.track_pods(Some(PodsByRevision { updated, old: 2 }));
            read(referee, working(), 1, second)
        };
        crash(referee);
        let stored = serde_json::to_string(&referee.clocks()).unwrap();
        *referee = ProgressTracker::resume(rollout_spec("2.0").policy, serde_json::from_str(&stored).unwrap());
        crash(referee)
    });
    assert_eq!(verdict, (30, "PodFaulty".into()));
}

#[test]
fn a_resumed_segment_keeps_its_time() {
    let deadline = Duration::from_secs(100);
    let mut referee = referee();
    referee.begin_step(deadline);
    read(&mut referee, working(), 0, 0);
    read(&mut referee, working(), 0, 20);
    let mut referee = ProgressTracker::resume(rollout_spec("2.0").policy, referee.clocks());
    referee.begin_step(deadline);
    assert_eq!(left(read(&mut referee, working(), 0, 0)), 80);
    referee.begin_step(deadline);
    assert_eq!(left(read(&mut referee, working(), 0, 0)), 100);
}

#[test]
fn progress_counts_after_scaling_down_and_added_pods_are_no_progress() {
    let read = |referee: &mut ProgressTracker, done, old, total, second| {
        referee.track_pods(Some(PodsByRevision { updated: Vec::new(), old }));
        referee.observe(working(), Progress { done, total }, true, Duration::from_secs(second))
    };
    let mut shrinking = referee();
    let readings = [(0, 10, 10, 0), (6, 4, 10, 10), (2, 2, 4, 30), (3, 1, 4, 50)];
    assert_eq!(
        readings.map(|(done, old, total, at)| left(read(&mut shrinking, done, old, total, at))),
        [60, 60, 40, 60]
    );
    let growing = verdict(&mut referee(), |referee, second| {
        let added = u32::try_from(second / 10).unwrap();
        read(referee, added, 2, 3 + added, second)
    });
    assert_eq!(growing, (60, "ProgressDeadlineExceeded".into()));
}

#[test]
fn a_new_lap_makes_progress_from_nothing() {
    let mut referee = referee();
    for (lap, done, second) in [("a", 2, 0), ("b", 0, 25), ("b", 1, 50), ("b", 2, 75)] {
        referee.track_lap(Some(lap));
        assert!(matches!(
            read(&mut referee, TargetState::Working(fault()), done, second),
            ProgressDecision::Continue { .. }
        ));
    }
}

#[test]
fn unobserved_time_does_not_count() {
    let mut referee = referee();
    read(&mut referee, working(), 0, 0);
    assert_eq!(left(read(&mut referee, working(), 0, 20)), 40);
    referee.suspend();
    assert_eq!(left(read(&mut referee, working(), 0, 45)), 40);
    assert_eq!(left(read(&mut referee, working(), 0, 4000)), 40, "the process stood still");
}

#[test]
fn time_behind_a_dead_watch_is_given_back_but_not_for_ever() {
    let mut referee = referee();
    read(&mut referee, working(), 0, 0);
    let mut round = |round: u64| {
        read(&mut referee, working(), 0, round * 20);
        referee.discount_unobserved(Duration::from_secs(20));
        left(read(&mut referee, working(), 0, round * 20))
    };
    assert_eq!([1, 2, 3, 4].map(&mut round), [60, 60, 60, 40]);
}

#[test]
fn a_flapping_pod_does_not_put_the_deadline_off() {
    let mut referee = referee();
    for (done, second) in [(1, 0), (0, 20), (1, 40)] {
        read(&mut referee, working(), done, second);
    }
    let ruling = read(&mut referee, working(), 0, 60);
    assert!(matches!(ruling, ProgressDecision::Fault(wait) if wait.reason == Reason::ProgressDeadlineExceeded));
}

#[test]
fn success_must_hold_without_a_restart() {
    let mut referee = referee();
    read(&mut referee, done("ABC"), 3, 0);
    let once = || TargetState::Done { instances: restarted([0, 1, 0]) };
    assert_eq!(left(read(&mut referee, once(), 3, 25)), 30);
    read(&mut referee, working(), 2, 30);
    assert_eq!(left(read(&mut referee, once(), 3, 31)), 30);
    assert_eq!(read(&mut referee, once(), 3, 61), ProgressDecision::Succeeded);
}

#[test]
fn a_crash_loop_is_a_fault_but_one_crash_is_not() {
    let mut referee = referee();
    assert_eq!(left(read(&mut referee, TargetState::Faulty(fault()), 0, 0)), 20);
    assert_eq!(left(read(&mut referee, working(), 0, 25)), 35);
    assert_eq!(read(&mut referee, TargetState::Faulty(fault()), 0, 26), ProgressDecision::Fault(fault()));
}

#[test]
fn a_verdict_needs_a_fresh_read() {
    let mut referee = referee();
    read(&mut referee, done("ABC"), 3, 0);
    let progress = Progress { done: 3, total: 3 };
    assert_eq!(referee.observe(done("ABC"), progress, false, Duration::from_secs(30)), ProgressDecision::Confirm);
}
