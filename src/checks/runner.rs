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

/// How long a caller waits for a run that has just started, so that a quick check costs no second probe.
const BRIEF_WAIT: Duration = Duration::from_millis(250);
/// A check whose last run took longer is not waited for at all.
const SLOW_CHECK_THRESHOLD: Duration = Duration::from_secs(1);
/// A pod becomes overdue with no event, so a watched check is also judged again after this long.
const REEVALUATE_INTERVAL: Duration = Duration::from_secs(5);

/// The watches that were started with one of its handles end when it is dropped.
#[derive(Default)]
pub struct WatchScope(watch::Sender<()>);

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

#[derive(Clone, Debug)]
pub struct CheckResult {
    pub reading: CheckReading,
    pub started_at: Instant,
    pub ended_at: Instant,
}

#[derive(Clone, Debug, Default)]
pub struct CheckState {
    pub latest: Option<CheckResult>,
    pub running_since: Option<Instant>,
    /// Set while watches wait for a change of what the latest run has read.
    watched_in: Option<ScopeHandle>,
}

impl CheckState {
    /// The latest result, if watches show that it still holds.
    pub fn watched_result(&self) -> Option<&CheckResult> {
        self.latest.as_ref().filter(|_| self.watched_in.as_ref().is_some_and(ScopeHandle::is_open))
    }

    /// The latest result, if its run started no earlier than this.
    pub fn result_since(&self, since: Instant) -> Option<&CheckResult> {
        self.latest.as_ref().filter(|result| result.started_at >= since)
    }

    /// The same, unless the check was then not run for longer than `max_pause`. The next run may take any time.
    pub fn current_result(&self, since: Instant, max_pause: Duration, now: Instant) -> Option<&CheckResult> {
        let resumed_at = self.running_since.map_or(now, |started_at| started_at.min(now));
        self.result_since(since).filter(|result| resumed_at.duration_since(result.ended_at) <= max_pause)
    }
}

/// What is shown while a check has no usable result.
pub fn running_wait(spec: &CheckSpec) -> Wait {
    Wait::new(Reason::CheckRunning, format!("check {} is running", spec.check().name()))
}

/// Tells of the results that arrive after it was made. It also fires when its runner is gone.
pub struct ResultSignal(watch::Receiver<u64>, u64);

impl ResultSignal {
    pub async fn any_result(mut self) {
        self.0.changed().await.ok();
    }

    /// A new message alone, such as another value, is no change.
    pub async fn changed_result(mut self) {
        self.0.wait_for(|changes| *changes != self.1).await.ok();
    }
}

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

/// Dropping it ends the runs.
#[derive(Default)]
pub struct CheckRunner {
    entries: RefCell<Vec<CheckEntry>>,
    /// Sent for every result. It counts those whose status differs from the one before.
    changes: watch::Sender<u64>,
}

fn status(reading: &CheckReading) -> [bool; 4] {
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
        let reading = read.unwrap_or_else(|_| unknown("it ended with an internal error".into()));
        let mut state = self.state.borrow_mut();
        let has_changed = state.latest.as_ref().is_none_or(|last| status(&last.reading) != status(&reading));
        state.latest = Some(CheckResult { reading, started_at, ended_at: Instant::now() });
        state.running_since = None;
        self.changes.send_modify(|count| *count += u64::from(has_changed));
    }

    /// Reads the check again at each change. After an error it ends, and the next run lists afresh.
    async fn watch(&mut self, mut scope: ScopeHandle) {
        while self.state.borrow().latest.as_ref().is_some_and(|last| last.reading.unknown.is_none()) {
            self.state.borrow_mut().watched_in = Some(scope.clone());
            let goes_on = tokio::select! {
                biased;
                () = scope.closed() => false,
                changed = self.reader.changed() => changed.is_ok(),
                () = sleep(REEVALUATE_INTERVAL) => true,
            };
            self.state.borrow_mut().watched_in = None;
            if !goes_on {
                // So that whoever relies on the watch asks again.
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
        entries.iter().find(|entry| entry.matches(spec, client)).map(|it| it.state.borrow().clone()).unwrap_or_default()
    }

    pub fn signal(&self) -> ResultSignal {
        ResultSignal(self.changes.subscribe(), *self.changes.borrow())
    }

    /// Starts a run, unless one is under way. With a scope, a check that can be watched then keeps its result current.
    pub fn start(&self, spec: &CheckSpec, client: &Client, scope: Option<&ScopeHandle>) {
        let mut entries = self.entries.borrow_mut();
        let index = entries.iter().position(|entry| entry.matches(spec, client)).unwrap_or(entries.len());
        if index == entries.len() {
            let (spec, endpoint) = (spec.clone(), client.endpoint().clone());
            entries.reserve_exact(1);
            entries.push(CheckEntry { spec, endpoint, state: Rc::default(), task: None, is_for_attempt: false });
        }
        let entry = &mut entries[index];
        if entry.state.borrow().running_since.is_some() {
            return;
        }
        if let Some(watching) = entry.task.take() {
            watching.abort();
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
        // Boxed, since a finished task keeps its memory for as long as its handle lives.
        entry.task = Some(actix::spawn(Box::pin(task.in_current_span())));
    }

    /// Gives the runs that have just started a moment to end.
    pub async fn wait_briefly(&self) {
        let latest_end = Instant::now() + BRIEF_WAIT;
        let grace_end = |entry: &CheckEntry| {
            let state = entry.state.borrow();
            let is_slow =
                state.latest.as_ref().is_some_and(|last| last.ended_at - last.started_at > SLOW_CHECK_THRESHOLD);
            state.running_since.filter(|_| !is_slow).map(|started_at| latest_end.min(started_at + BRIEF_WAIT))
        };
        loop {
            let until = self.entries.borrow().iter().filter_map(grace_end).max();
            let Some(until) = until.filter(|until| Instant::now() < *until) else { return };
            timeout_at(until, self.signal().any_result()).await.ok();
        }
    }

    pub async fn wait_for_all(&self) {
        while self.entries.borrow().iter().any(|entry| entry.state.borrow().running_since.is_some()) {
            self.signal().any_result().await;
        }
    }

    pub fn keep_for_attempt(&self, spec: &CheckSpec, client: &Client) {
        for entry in self.entries.borrow_mut().iter_mut().filter(|entry| entry.matches(spec, client)) {
            entry.is_for_attempt = true;
        }
    }

    /// Ends and forgets the checks that are neither listed nor used by an attempt in flight.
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
        assert!(!is_current(11, None, 50), "it started before the moment did");
        assert!(!is_current(10, None, 51));
        assert!(is_current(10, Some(25), 600));
        assert!(!is_current(10, Some(599), 600));
    }
}
