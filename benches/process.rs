//! A process's resource use, as /proc reports it.

use std::{fs, time::Duration};

/// A process, by its id.
#[derive(Clone, Copy)]
pub struct Process(pub u32);

impl Process {
    /// A memory figure in MiB, or 0 for a process that has ended.
    fn size(self, file: &str, field: &str) -> f64 {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        let kibibytes = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok());
        kibibytes.unwrap_or(0.0) / 1024.0
    }

    pub fn resident(self) -> f64 {
        self.size("status", "VmRSS:")
    }

    pub fn peak(self) -> f64 {
        self.size("status", "VmHWM:")
    }

    /// The proportional set size in MiB: shared pages are divided among the processes that share them.
    pub fn proportional(self) -> f64 {
        self.size("smaps_rollup", "Pss:")
    }

    /// The user and system time of all threads of the process.
    pub fn cpu(self) -> Duration {
        let text = fs::read_to_string(format!("/proc/{}/stat", self.0)).unwrap();
        let fields = text.rsplit(')').next().unwrap().split_whitespace();
        Duration::from_millis(10 * fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum::<u64>())
    }

    pub fn descriptors(self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.0)).unwrap().count()
    }
}
