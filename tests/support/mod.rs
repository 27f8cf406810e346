//! The servers, proxies and helpers that tests and benchmarks share.

pub mod api_proxy;
pub mod browser;
pub mod campaign;
pub mod control_plane;
pub mod crds;
pub mod forge;
pub mod git;
pub mod gitea;
pub mod gitops;
pub mod helm;
pub mod http_server;
pub mod issuer;
pub mod member;
pub mod pgbouncer;
pub mod pod_log;
pub mod postgres;
pub mod programs;
pub mod prometheus;
pub mod receiver;
pub mod registry;
pub mod replicas;
pub mod router;
pub mod targets;
pub mod tcp_proxy;
pub mod test_env;
pub mod webhook;

use std::{fmt::Debug, time::Duration};

use tokio::{task::JoinHandle, time::Instant};

/// The timeout of every wait. Only a failing test waits this long.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(150);

/// Polls `observe` until `is_done` accepts the value, and returns that value.
pub async fn wait_until<T: Debug>(observe: impl AsyncFn() -> T, is_done: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let value = observe().await;
        if is_done(&value) {
            return value;
        }
        assert!(began.elapsed() < WAIT_TIMEOUT, "timed out; the last value was: {value:#?}");
        // Polling takes CPU time from the servers, so a long wait polls less often.
        let pause = (began.elapsed() / 8).clamp(Duration::from_millis(50), Duration::from_millis(400));
        tokio::time::sleep(pause).await;
    }
}

/// A task that is aborted when this handle is dropped.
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
