//! What tests and benchmarks share.

pub mod browser;
pub mod cable;
pub mod campaign;
pub mod crds;
pub mod lab;
pub mod member;
pub mod pgbouncer;
pub mod plane;
pub mod pod_log;
pub mod postgres;
pub mod programs;
pub mod prometheus;
pub mod receiver;
pub mod replicas;
pub mod router;
pub mod server;
pub mod tap;
pub mod webhook;

use std::{fmt::Debug, time::Duration};

use tokio::{task::JoinHandle, time::Instant};

/// Only a test that has failed ever waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(150);

/// Looks until `done` accepts what it sees, and returns that.
pub async fn wait_until<T: Debug>(look: impl AsyncFn() -> T, done: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        let seen = look().await;
        if done(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "gave up waiting; last seen: {seen:#?}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// A task that ends with its owner.
pub struct Task(JoinHandle<()>);

impl Task {
    pub fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

#[track_caller]
pub fn assert_contains_all(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
