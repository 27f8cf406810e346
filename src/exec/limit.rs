//! The setting `max_programs`: how many of Helm's and the hooks' programs run at once.
//!
//! Checks and credential plugins have limits of their own, so that a long backup never hides a cluster's health.

use std::{
    num::NonZeroU16,
    sync::{Arc, OnceLock},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Helm takes about 65 MiB for a small chart.
pub const DEFAULT_MAX_PROGRAMS: u16 = 8;

static LIMIT: OnceLock<ProgramLimit> = OnceLock::new();

struct ProgramLimit {
    max: u16,
    all: Arc<Semaphore>,
    /// Preflight gets half of the permits at most, so that a registry which hangs cannot keep a rollback waiting.
    preflight: Arc<Semaphore>,
}

impl ProgramLimit {
    fn new(max: u16) -> Self {
        let semaphore = |permits: u16| Arc::new(Semaphore::new(permits.into()));
        Self { max, all: semaphore(max), preflight: semaphore(max.div_ceil(2)) }
    }

    fn get() -> &'static Self {
        LIMIT.get_or_init(|| Self::new(DEFAULT_MAX_PROGRAMS))
    }
}

/// The right to run one program, until it is dropped.
pub struct ProgramPermit {
    _permits: [Option<OwnedSemaphorePermit>; 2],
}

/// Only the first call counts.
pub fn set_max_programs(max: NonZeroU16) {
    LIMIT.get_or_init(|| ProgramLimit::new(max.get()));
}

pub fn max_programs() -> u16 {
    ProgramLimit::get().max
}

/// Waits for the right to launch a program.
pub async fn acquire() -> ProgramPermit {
    ProgramPermit { _permits: [ProgramLimit::get().all.clone().acquire_owned().await.ok(), None] }
}

/// Waits for the right to run a program that only reads.
pub async fn acquire_for_preflight() -> ProgramPermit {
    let limit = ProgramLimit::get();
    let preflight = limit.preflight.clone().acquire_owned().await.ok();
    ProgramPermit { _permits: [limit.all.clone().acquire_owned().await.ok(), preflight] }
}
