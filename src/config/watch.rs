//! Decides when to reload the fleet file: after a change, and at each probe interval if it has `discovery` or
//! `follow`.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use super::{
    fleet::Fleet,
    fleet_files::{FleetPath, FleetStamp},
};
use crate::{metrics::daemon::DaemonMetrics, schema::diagnostic::Diagnostics};

/// How often to call [`FleetWatcher::reload_due`].
pub const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A half-written file is often valid, so a changed file is loaded only once it has been unchanged for this long.
const DEBOUNCE_PERIOD: Duration = Duration::from_secs(2);

/// Polls the fleet's files for changes. The caller does the loading.
pub struct FleetWatcher {
    path: FleetPath,
    /// The files at the last poll.
    polled_stamp: FleetStamp,
    unchanged_since: Instant,
    /// The files at the last load, whether or not it succeeded.
    loaded_stamp: FleetStamp,
    loaded_at: Instant,
    /// The unread files in subfolders. There may be many, so they are listed less often, and are not in the stamp.
    nested_files: Vec<PathBuf>,
    nested_files_listed_at: Instant,
    /// The fleet has `discovery` or `follow`, whose results a standby finds only by loading it again.
    has_outside_input: bool,
    /// How often to reload unchanged files that have outside input or an error.
    reload_interval: Duration,
    /// Set when loading the same files again would give a different fleet, for example after a hub's new result.
    pub is_outdated: bool,
    /// Why the file on disk is not in force.
    pub error: Option<String>,
}

impl FleetWatcher {
    pub fn new(path: &FleetPath, fleet: &Fleet, reload_interval: Duration) -> Self {
        let now = Instant::now();
        Self {
            path: path.clone(),
            polled_stamp: fleet.stamp.clone(),
            unchanged_since: now,
            loaded_stamp: fleet.stamp.clone(),
            loaded_at: now,
            nested_files: fleet.nested_files.clone(),
            nested_files_listed_at: now,
            has_outside_input: fleet.has_outside_input(),
            reload_interval,
            is_outdated: false,
            error: None,
        }
    }

    pub fn has_unread_changes(&self) -> bool {
        self.path.stamp() != self.loaded_stamp
    }

    /// Polls the files. If it is time to reload them, returns their stamp, to be passed to [`Self::finish_reload`].
    pub fn reload_due(&mut self) -> Option<FleetStamp> {
        let stamp = self.path.stamp();
        if stamp != self.polled_stamp {
            self.polled_stamp = stamp.clone();
            self.unchanged_since = Instant::now();
        }
        if self.nested_files_listed_at.elapsed() >= DEBOUNCE_PERIOD {
            let nested_files = self.path.nested_files();
            self.is_outdated |= nested_files != self.nested_files;
            self.nested_files = nested_files;
            self.nested_files_listed_at = Instant::now();
        }
        let is_due = if stamp == self.loaded_stamp {
            // Unchanged files can load differently, for example when a kubeconfig has gained a context.
            let may_differ = self.error.is_some() || self.has_outside_input;
            self.is_outdated || (may_differ && self.loaded_at.elapsed() >= self.reload_interval)
        } else {
            self.unchanged_since.elapsed() >= DEBOUNCE_PERIOD
        };
        if !is_due {
            return None;
        }
        self.is_outdated = false;
        Some(stamp)
    }

    /// Records the result of loading the files at `stamp`. Returns the fleet if it should be put in force.
    pub fn finish_reload(
        &mut self,
        stamp: FleetStamp,
        loaded: Result<Fleet, Diagnostics>,
        metrics: &DaemonMetrics,
    ) -> Option<Fleet> {
        // The files changed while they were being read, so the debounce period starts again.
        if self.path.stamp() != stamp {
            return None;
        }
        self.loaded_stamp = stamp;
        self.loaded_at = Instant::now();
        metrics.reloaded(loaded.is_ok());
        match loaded {
            Ok(fleet) => {
                self.error = None;
                self.has_outside_input = fleet.has_outside_input();
                Some(fleet)
            }
            Err(diagnostics) => {
                let error = diagnostics.to_string();
                if self.error.as_ref() != Some(&error) {
                    tracing::error!(%error, "the fleet file cannot be loaded; the last good one stays in force");
                }
                self.error = Some(error);
                None
            }
        }
    }
}
