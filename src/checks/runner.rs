//! Runs one cluster's checks in the background, and keeps the latest result of each.

use std::{cell::RefCell, panic::AssertUnwindSafe, rc::Rc, time::Duration};

use futures::FutureExt;
use tokio::{
    sync::watch,
    task::JoinHandle,
    time::{Instant, sleep, timeout_at},
};
use tracing::Instrument;

use super::{CheckSpec, unknown};
use crate::{
    domain::{
        health::CheckReading,
        types::wait::{Reason, Wait},
    },
    k8s::{client::Client, connect::kubeconfig::Endpoint, read::Reader},
};

/// How long a caller waits for a run that has just started, so that a quick check needs no second probe.
const BRIEF_WAIT: Duration = Duration::from_millis(250);
/// A caller does not wait at all for a check whose last run took longer than this.
const SLOW_CHECK_THRESHOLD: Duration = Duration::from_secs(1);
/// A pod becomes overdue with no watch event, so a watched check is also evaluated again after this long.
const REEVALUATE_INTERVAL: Duration = Duration::from_secs(5);

/// The lifetime of checks' watches. Dropping the scope ends every watch that was started with one of its handles.
#[derive(Default)]
pub struct WatchScope(watch::Sender<()>);

/// Ties a watch to a [`WatchScope`].
#[derive(Clone, Debug)]
pub struct ScopeHandle(watch::Receiver<()>);

impl WatchScope {
    pub fn handle(&self) -> ScopeHandle {
        ScopeHandle(self.0.subscribe())
    }
}

impl ScopeHandle {
    fn is_open(&self) -> bool {
        self.0.has_changed().is_ok()
    }

    async fn closed(&mut self) {
        self.0.changed().await.ok();
    }
}

/// The reading of one run of a check, and when the run took place.
#[derive(Clone, Debug)]
pub struct CheckResult {
    pub reading: CheckReading,
    pub started_at: Instant,
    pub ended_at: Instant,
}

/// A check's latest result, and whether the check is running or being watched.
#[derive(Clone, Debug, Default)]
pub struct CheckState {
    pub latest: Option<CheckResult>,
    pub running_since: Option<Instant>,
    /// Set while watches wait for a change to the objects that the latest run has read.
    watched_in: Option<ScopeHandle>,
}

impl CheckState {
    /// The latest result, if watches show that it still holds.
    pub fn watched_result(&self) -> Option<&CheckResult> {
        let is_watched = self.watched_in.as_ref().is_some_and(ScopeHandle::is_open);
        if is_watched { self.latest.as_ref() } else { None }
    }

    /// The latest result, if its run started no earlier than `since`.
    pub fn result_since(&self, since: Instant) -> Option<&CheckResult> {
        self.latest.as_ref().filter(|result| result.started_at >= since)
    }

    /// Like [`Self::result_since`], unless the check then went without a run for longer than `max_pause`. A run that is
    /// under way may take any time.
    pub fn current_result(&self, since: Instant, max_pause: Duration, now: Instant) -> Option<&CheckResult> {
        let resumed_at = self.running_since.map_or(now, |started_at| started_at.min(now));
        self.result_since(since).filter(|result| resumed_at.duration_since(result.ended_at) <= max_pause)
    }
}

/// The wait that is shown while a check has no usable result.
pub fn running_wait(spec: &CheckSpec) -> Wait {
    Wait::new(Reason::CheckRunning, format!("check {} is running", spec.check().name()))
}

/// Signals the results that arrive after the signal was made. It also fires when its runner is dropped.
pub struct ResultSignal {
    changes: watch::Receiver<u64>,
    /// The count of status changes when the signal was made.
    known_changes: u64,
}

impl ResultSignal {
    /// Waits for the next result of any check.
    pub async fn any_result(mut self) {
        self.changes.changed().await.ok();
    }

    /// Waits until a check's status changes. A new message alone, such as another value, is not a change.
    pub async fn changed_result(mut self) {
        self.changes.wait_for(|changes| *changes != self.known_changes).await.ok();
    }
}

/// One check of one cluster, and the task that runs it.
struct CheckEntry {
    spec: CheckSpec,
    endpoint: Endpoint,
    state: Rc<RefCell<CheckState>>,
    task: Option<JoinHandle<()>>,
    /// An attempt keeps the checks that it began with, even if the fleet file no longer has them.
    is_for_attempt: bool,
}

impl CheckEntry {
    fn matches(&self, spec: &CheckSpec, client: &Client) -> bool {
        self.spec == *spec && self.endpoint == *client.endpoint()
    }
}

impl Drop for CheckEntry {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

/// Runs one cluster's checks. Dropping the runner ends the runs.
#[derive(Default)]
pub struct CheckRunner {
    entries: RefCell<Vec<CheckEntry>>,
    /// Notified for every result. The value counts the results whose status differs from the previous result's.
    changes: watch::Sender<u64>,
}

/// The parts of a reading that make up its status, without the messages.
fn status_flags(reading: &CheckReading) -> [bool; 4] {
    [reading.unknown.is_some(), reading.failing.is_empty(), reading.progressing.is_empty(), reading.stale.is_empty()]
}

/// The task of one check.
struct CheckTask {
    spec: CheckSpec,
    reader: Reader,
    state: Rc<RefCell<CheckState>>,
    changes: watch::Sender<u64>,
}

impl CheckTask {
    async fn read(&mut self, started_at: Instant) {
        let read = AssertUnwindSafe(self.spec.check().read(&mut self.reader)).catch_unwind().await;
        let reading = read.unwrap_or_else(|_| unknown("the check ended with an internal error"));
        let mut state = self.state.borrow_mut();
        let has_changed =
            state.latest.as_ref().is_none_or(|last| status_flags(&last.reading) != status_flags(&reading));
        state.latest = Some(CheckResult { reading, started_at, ended_at: Instant::now() });
        state.running_since = None;
        self.changes.send_modify(|count| *count += u64::from(has_changed));
    }

    /// Runs the check again at each watch event. An error ends the watch, and the next run lists the objects again.
    async fn watch(&mut self, mut scope: ScopeHandle) {
        while self.state.borrow().latest.as_ref().is_some_and(|last| last.reading.unknown.is_none()) {
            self.state.borrow_mut().watched_in = Some(scope.clone());
            let is_still_watched = tokio::select! {
                biased;
                () = scope.closed() => false,
                changed = self.reader.changed() => changed.is_ok(),
                () = sleep(REEVALUATE_INTERVAL) => true,
            };
            self.state.borrow_mut().watched_in = None;
            if !is_still_watched {
                // Wakes the callers that rely on the watch, so that they start a new run.
                return self.changes.send_modify(|_| {});
            }
            let started_at = Instant::now();
            self.state.borrow_mut().running_since = Some(started_at);
            self.read(started_at).await;
        }
    }
}

impl CheckRunner {
    pub fn state(&self, spec: &CheckSpec, client: &Client) -> CheckState {
        let entries = self.entries.borrow();
        entries
            .iter()
            .find(|entry| entry.matches(spec, client))
            .map(|entry| entry.state.borrow().clone())
            .unwrap_or_default()
    }

    /// How many results have had another status than the result before.
    pub fn change_count(&self) -> u64 {
        *self.changes.borrow()
    }

    pub fn signal(&self) -> ResultSignal {
        ResultSignal { changes: self.changes.subscribe(), known_changes: self.change_count() }
    }

    /// Starts a run, unless a run is under way. With a scope, a watchable check then keeps its result current.
    pub fn start(&self, spec: &CheckSpec, client: &Client, scope: Option<&ScopeHandle>) {
        let mut entries = self.entries.borrow_mut();
        let index = entries.iter().position(|entry| entry.matches(spec, client)).unwrap_or(entries.len());
        if index == entries.len() {
            // A cluster has few checks, and a fleet has many clusters, so spare capacity would add up.
            entries.reserve_exact(1);
            entries.push(CheckEntry {
                spec: spec.clone(),
                endpoint: client.endpoint().clone(),
                state: Rc::default(),
                task: None,
                is_for_attempt: false,
            });
        }
        let entry = &mut entries[index];
        if entry.state.borrow().running_since.is_some() {
            return;
        }
        if let Some(watch_task) = entry.task.take() {
            watch_task.abort();
        }
        let started_at = Instant::now();
        entry.state.borrow_mut().running_since = Some(started_at);
        entry.state.borrow_mut().watched_in = None;
        let scope = if spec.check().is_watchable() { scope.cloned() } else { None };
        let mut run = CheckTask {
            spec: spec.clone(),
            reader: Reader::new(client.clone()),
            state: entry.state.clone(),
            changes: self.changes.clone(),
        };
        let task = async move {
            run.read(started_at).await;
            if let Some(scope) = scope {
                run.watch(scope).await;
            }
        };
        // The future is boxed, since a finished task keeps its memory for as long as its handle lives.
        entry.task = Some(actix::spawn(Box::pin(task.in_current_span())));
    }

    /// Gives the runs that have just started a moment to end.
    pub async fn wait_briefly(&self) {
        let latest_end = Instant::now() + BRIEF_WAIT;
        let wait_end = |entry: &CheckEntry| {
            let state = entry.state.borrow();
            let is_slow =
                state.latest.as_ref().is_some_and(|last| last.ended_at - last.started_at > SLOW_CHECK_THRESHOLD);
            if is_slow {
                return None;
            }
            state.running_since.map(|started_at| latest_end.min(started_at + BRIEF_WAIT))
        };
        loop {
            let until = self.entries.borrow().iter().filter_map(wait_end).max();
            let Some(until) = until.filter(|until| Instant::now() < *until) else { return };
            timeout_at(until, self.signal().any_result()).await.ok();
        }
    }

    /// Waits until no check is running.
    pub async fn wait_for_all(&self) {
        while self.entries.borrow().iter().any(|entry| entry.state.borrow().running_since.is_some()) {
            self.signal().any_result().await;
        }
    }

    /// Keeps this check through [`Self::retain`] for as long as an attempt is in flight.
    pub fn keep_for_attempt(&self, spec: &CheckSpec, client: &Client) {
        for entry in self.entries.borrow_mut().iter_mut().filter(|entry| entry.matches(spec, client)) {
            entry.is_for_attempt = true;
        }
    }

    /// Ends and forgets the checks that are neither in the fleet file nor used by an attempt in flight.
    pub fn retain(&self, endpoint: &Endpoint, is_listed: impl Fn(&CheckSpec) -> bool, has_attempt: bool) {
        self.entries.borrow_mut().retain_mut(|entry| {
            entry.is_for_attempt &= has_attempt;
            entry.is_for_attempt || (entry.endpoint == *endpoint && is_listed(&entry.spec))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_current_during_a_long_run_but_not_after_a_long_pause() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let latest = Some(CheckResult { reading: CheckReading::default(), started_at: at(10), ended_at: at(20) });
        let is_current = |since, running_since: Option<u64>, now| {
            let state = CheckState { latest: latest.clone(), running_since: running_since.map(at), watched_in: None };
            state.current_result(at(since), Duration::from_secs(30), at(now)).is_some()
        };
        assert!(is_current(10, None, 50));
        assert!(!is_current(11, None, 50), "the run started before `since`");
        assert!(!is_current(10, None, 51));
        assert!(is_current(10, Some(25), 600));
        assert!(!is_current(10, Some(599), 600));
    }
}
