//! When to read the fleet file again: after a change, and from time to time for its discoveries.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::{fleet::Fleet, problem::Problems, stamp::FleetStamp};
use crate::metrics::daemon::DaemonMetrics;

pub const POLL_EVERY: Duration = Duration::from_millis(250);

/// A half-written file is often valid, so a change counts only once it has been still for this long.
const STILLNESS: Duration = Duration::from_secs(2);

pub struct Watch {
    path: PathBuf,
    /// The files as last seen, and since when they have been so.
    seen: (FleetStamp, Instant),
    /// The files as last read, well or not, and when.
    read: (FleetStamp, Instant),
    discovers: bool,
    interval: Duration,
    /// Why the file on disk is not the one in force.
    pub error: Option<String>,
}

impl Watch {
    pub fn new(path: &Path, fleet: &Fleet, interval: Duration) -> Self {
        let (path, read) = (path.to_owned(), (fleet.stamp.clone(), Instant::now()));
        Self { path, seen: read.clone(), read, discovers: fleet.discovers, interval, error: None }
    }

    pub fn is_unread(&self) -> bool {
        FleetStamp::of(&self.path) != self.read.0
    }

    /// The files as they are, if it is time to read them.
    pub fn due(&mut self) -> Option<FleetStamp> {
        let stamp = FleetStamp::of(&self.path);
        if stamp != self.seen.0 {
            self.seen = (stamp.clone(), Instant::now());
        }
        let is_due = if stamp == self.read.0 {
            // A kubeconfig may have been mended, or have gained a context.
            (self.error.is_some() || self.discovers) && self.read.1.elapsed() >= self.interval
        } else {
            self.seen.1.elapsed() >= STILLNESS
        };
        is_due.then_some(stamp)
    }

    /// Takes what was read of the files at `stamp`, and returns it if it is good.
    pub fn take(
        &mut self,
        stamp: FleetStamp,
        loaded: Result<Fleet, Problems>,
        metrics: &DaemonMetrics,
    ) -> Option<Fleet> {
        // It changed under the reader, and has to come to rest again.
        if FleetStamp::of(&self.path) != stamp {
            return None;
        }
        self.read = (stamp, Instant::now());
        metrics.reloaded(loaded.is_ok());
        let earlier = std::mem::replace(&mut self.error, loaded.as_ref().err().map(Problems::to_string));
        if let Some(error) = self.error.as_ref().filter(|_| earlier != self.error) {
            tracing::error!(%error, "the fleet file cannot be loaded; the last good one stays in force");
        }
        loaded.ok().inspect(|fleet| self.discovers = fleet.discovers)
    }
}
