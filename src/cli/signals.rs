//! The signals that long-running commands obey.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// SIGTERM or Ctrl-C. From the moment it is made, neither kills the process.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self(vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// For commands that clean up after themselves, also when their terminal is closed.
    pub fn listen_also_for_hangups() -> io::Result<Self> {
        let mut stop = Self::listen()?;
        stop.0.push(hangups()?);
        Ok(stop)
    }

    pub async fn requested(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

pub fn hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

/// A write beyond the limit on file size then fails as on a full disk, and does not kill the process.
pub fn survive_full_files() -> io::Result<()> {
    signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}
