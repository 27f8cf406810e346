//! The signals that the daemon obeys.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM or Ctrl-C. From the moment it is made, neither kills the process.
pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn requested(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

pub fn hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}
