//! Computes forecasts for the status. A large fleet's forecast takes seconds, so it runs on a thread and is cached.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use tokio::sync::watch;

use crate::{
    actors::supervisor::FleetSnapshot,
    domain::{
        forecast::{Forecast, forecast},
        spec::fleet::FleetSpec,
    },
};

/// With up to this many upgrades, every request waits for a fresh forecast.
const MAX_UPGRADES_TO_WAIT_FOR: usize = 500;
/// A forecast that took less time than this is not reused.
const NEGLIGIBLE_COMPUTE_TIME: Duration = Duration::from_millis(20);
/// A forecast stays fresh for this many times its compute time, so a client that polls costs at most 5% of a core.
const FRESH_FOR_FACTOR: u32 = 20;
/// How long a forecast may stay fresh, and how long it is shown after that. An older forecast would mislead.
const MAX_AGE: Duration = Duration::from_mins(3);

struct CachedForecast {
    forecast: Arc<Forecast>,
    spec: Arc<FleetSpec>,
    started_at: Instant,
    fresh_until: Instant,
}

/// A thread that computes a forecast.
struct ForecastThread {
    /// This channel closes when the thread ends.
    finished: watch::Receiver<()>,
    /// A thread that no request waits for has a low priority, and may take ten times as long on a busy machine.
    is_awaited: bool,
}

/// The cache of the latest forecast.
#[derive(Default)]
pub struct Forecaster {
    latest: watch::Sender<Option<CachedForecast>>,
    thread: Mutex<Option<ForecastThread>>,
}

impl Forecaster {
    /// Returns a forecast, and starts computing a new one if the cached forecast is not fresh.
    ///
    /// For a large fleet without `must_wait`, the result is the previous forecast, or `None` if there is none.
    pub async fn get(&self, snapshot: &FleetSnapshot, must_wait: bool) -> Option<Arc<Forecast>> {
        if let Some(forecast) = self.cached(&snapshot.fleet.spec, Duration::ZERO) {
            return Some(forecast);
        }
        let is_awaited = must_wait || snapshot.state.upgrades.len() <= MAX_UPGRADES_TO_WAIT_FOR;
        let mut finished = self.start_computing(snapshot, is_awaited);
        if is_awaited {
            finished.changed().await.ok();
        }
        self.cached(&snapshot.fleet.spec, MAX_AGE)
    }

    /// The cached forecast for `spec`, unless it has been stale for `max_staleness` or longer.
    fn cached(&self, spec: &Arc<FleetSpec>, max_staleness: Duration) -> Option<Arc<Forecast>> {
        let latest = self.latest.borrow();
        let cached = latest.as_ref()?;
        let is_usable = Arc::ptr_eq(&cached.spec, spec) && Instant::now() < cached.fresh_until + max_staleness;
        if is_usable { Some(cached.forecast.clone()) } else { None }
    }

    /// Starts a thread, unless one with enough priority is running. The returned channel closes when the thread ends.
    fn start_computing(&self, snapshot: &FleetSnapshot, is_awaited: bool) -> watch::Receiver<()> {
        let mut current = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(thread) = current.as_ref() {
            let is_running = thread.finished.has_changed().is_ok();
            if is_running && (thread.is_awaited || !is_awaited) {
                return thread.finished.clone();
            }
        }
        let state = snapshot.state.clone();
        let spec = snapshot.fleet.spec.clone();
        let durations = snapshot.results.durations.clone();
        let latest = self.latest.clone();
        let (running, finished) = watch::channel(());
        // A pooled thread would not do, because a thread cannot raise its priority again.
        // If the thread cannot start, `running` is dropped, so no request waits for ever.
        let _ = thread::Builder::new().name("forecast".into()).spawn(move || {
            // Upgrades and responses come first. On systems other than Linux, `nice` would apply to the whole process.
            if !is_awaited && cfg!(target_os = "linux") {
                rustix::process::nice(10).ok();
            }
            let started_at = Instant::now();
            let forecast = Arc::new(forecast(state, &spec, &durations, Timestamp::now()).0);
            let fresh_for = started_at.elapsed().saturating_sub(NEGLIGIBLE_COMPUTE_TIME) * FRESH_FOR_FACTOR;
            let fresh_until = started_at + fresh_for.min(MAX_AGE);
            latest.send_modify(|latest| {
                if latest.as_ref().is_none_or(|cached| cached.started_at < started_at) {
                    *latest = Some(CachedForecast { forecast, spec, started_at, fresh_until });
                }
            });
            drop(running);
        });
        current.insert(ForecastThread { finished, is_awaited }).finished.clone()
    }
}
