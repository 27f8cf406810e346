//! Forecasts for the status. A large fleet's takes seconds, so it is made on the side and kept for a while.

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

/// Up to this many upgrades, a request waits for its forecast.
const SMALL: usize = 500;
const NEGLIGIBLE: Duration = Duration::from_millis(20);
/// Polling takes one part in so many of a core, unless that would keep a forecast for too long.
const THRIFT: u32 = 20;
/// An older one would mislead.
const SHOWN_FOR: Duration = Duration::from_mins(3);

struct Made {
    forecast: Arc<Forecast>,
    agenda: Arc<FleetSpec>,
    began: Instant,
    good_until: Instant,
}

struct Making {
    /// Closed when it is made.
    ended: watch::Receiver<()>,
    /// If not, it has a low priority, and may take ten times as long on a busy machine.
    is_awaited: bool,
}

#[derive(Default)]
pub struct Forecaster {
    last: watch::Sender<Option<Made>>,
    making: Mutex<Option<Making>>,
}

impl Forecaster {
    /// `None` if there is none yet, and the fleet is large, and the asker is not `patient`.
    pub async fn of(&self, overview: &FleetSnapshot, patient: bool) -> Option<Arc<Forecast>> {
        let kept = |grace| {
            let last = self.last.borrow();
            let is_fit =
                |it: &&Made| Arc::ptr_eq(&it.agenda, &overview.fleet.spec) && Instant::now() < it.good_until + grace;
            last.as_ref().filter(is_fit).map(|it| it.forecast.clone())
        };
        if let Some(forecast) = kept(Duration::ZERO) {
            return Some(forecast);
        }
        let is_awaited = patient || overview.state.upgrades.len() <= SMALL;
        let mut making = self.make(overview, is_awaited);
        if is_awaited {
            making.changed().await.ok();
        }
        kept(SHOWN_FOR)
    }

    fn make(&self, overview: &FleetSnapshot, is_awaited: bool) -> watch::Receiver<()> {
        let mut making = self.making.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(making) =
            making.as_ref().filter(|it| it.ended.has_changed().is_ok() && (it.is_awaited || !is_awaited))
        {
            return making.ended.clone();
        }
        let (state, agenda) = (overview.state.clone(), overview.fleet.spec.clone());
        let (durations, last, (done, ended)) =
            (overview.results.durations.clone(), self.last.clone(), watch::channel(()));
        // Not in a pool, since a thread cannot raise its priority again. If none starts, `done` is dropped.
        let _ = thread::Builder::new().name("forecast".into()).spawn(move || {
            // Upgrades and answers come first. Elsewhere than on Linux, this would apply to the whole process.
            if !is_awaited && cfg!(target_os = "linux") {
                rustix::process::nice(10).ok();
            }
            let began = Instant::now();
            let forecast = Arc::new(forecast(state, &agenda, &durations, Timestamp::now()).0);
            let good_until = began + (began.elapsed().saturating_sub(NEGLIGIBLE) * THRIFT).min(SHOWN_FOR);
            last.send_modify(|last| {
                if last.as_ref().is_none_or(|it| it.began < began) {
                    *last = Some(Made { forecast, agenda, began, good_until });
                }
            });
            drop(done);
        });
        making.insert(Making { ended, is_awaited }).ended.clone()
    }
}
