//! The signals that long-running commands handle.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Listens for SIGTERM and Ctrl-C. Once this value has been created, neither signal kills the process.
pub struct StopSignals(Vec<Signal>);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self(vec![signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    /// Also treats SIGHUP as a stop, for commands that must clean up when their terminal is closed.
    pub fn listen_including_hangup() -> io::Result<Self> {
        let mut stop = Self::listen()?;
        stop.0.push(listen_for_hangups()?);
        Ok(stop)
    }

    pub async fn requested(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

pub fn listen_for_hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

/// Handles SIGXFSZ, so that a write beyond the file size limit fails like a full disk and does not kill the process.
pub fn ignore_file_size_signal() -> io::Result<()> {
    signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}
