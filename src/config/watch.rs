//! When to read the fleet file again: after a change, and from time to time for its discoveries.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use super::{
    fleet::Fleet,
    path::{FleetPath, FleetStamp},
};
use crate::{metrics::daemon::DaemonMetrics, schema::diagnostic::Diagnostics};

pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A half-written file is often valid, so a change counts only once it has been still for this long.
const STILLNESS: Duration = Duration::from_secs(2);

pub struct FleetWatcher {
    path: FleetPath,
    /// The files as last seen, and since when they have been so.
    seen: (FleetStamp, Instant),
    /// The files as last read, well or not, and when.
    read: (FleetStamp, Instant),
    /// The files in subfolders, and when they were listed. There may be many, so they are not part of the stamp.
    nested: (Vec<PathBuf>, Instant),
    discovers: bool,
    interval: Duration,
    /// The same files would now give another fleet.
    pub is_outdated: bool,
    /// Why the file on disk is not the one in force.
    pub error: Option<String>,
}

impl FleetWatcher {
    pub fn new(path: &FleetPath, fleet: &Fleet, interval: Duration) -> Self {
        let read = (fleet.stamp.clone(), Instant::now());
        Self {
            path: path.clone(),
            seen: read.clone(),
            read,
            nested: (fleet.nested_files.clone(), Instant::now()),
            discovers: fleet.has_discovery,
            interval,
            is_outdated: false,
            error: None,
        }
    }

    pub fn has_unread_changes(&self) -> bool {
        self.path.stamp() != self.read.0
    }

    /// The files as they are, if it is time to read them.
    pub fn reload_due(&mut self) -> Option<FleetStamp> {
        let stamp = self.path.stamp();
        if stamp != self.seen.0 {
            self.seen = (stamp.clone(), Instant::now());
        }
        if self.nested.1.elapsed() >= STILLNESS {
            let nested = self.path.nested_files();
            self.is_outdated |= nested != self.nested.0;
            self.nested = (nested, Instant::now());
        }
        let is_due = if stamp == self.read.0 {
            // A kubeconfig may have gained a context.
            self.is_outdated || ((self.error.is_some() || self.discovers) && self.read.1.elapsed() >= self.interval)
        } else {
            self.seen.1.elapsed() >= STILLNESS
        };
        self.is_outdated &= !is_due;
        is_due.then_some(stamp)
    }

    /// Takes what was read of the files at `stamp`, and returns it if it is good.
    pub fn finish_reload(
        &mut self,
        stamp: FleetStamp,
        loaded: Result<Fleet, Diagnostics>,
        metrics: &DaemonMetrics,
    ) -> Option<Fleet> {
        // It changed under the reader, and has to come to rest again.
        if self.path.stamp() != stamp {
            return None;
        }
        self.read = (stamp, Instant::now());
        metrics.reloaded(loaded.is_ok());
        let earlier = std::mem::replace(&mut self.error, loaded.as_ref().err().map(Diagnostics::to_string));
        if let Some(error) = self.error.as_ref().filter(|_| earlier != self.error) {
            tracing::error!(%error, "the fleet file cannot be loaded; the last good one stays in force");
        }
        loaded.ok().inspect(|fleet| self.discovers = fleet.has_discovery)
    }
}
