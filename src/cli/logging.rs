//! Logs, on stderr. `RUST_LOG` sets the levels.

use std::io::{self, IsTerminal, Write};

use tracing_subscriber::EnvFilter;

use super::output::BARS;
use crate::config::settings::LogFormat;

/// kube logs every failed request as an error; we report each ourselves, once. sqlx quotes a bad line of `.pgpass`.
const QUIET_CRATES: &str = "kube_client=off,kube_runtime=off,sqlx_postgres::options=off";

struct AroundBars;

impl Write for AroundBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A full disk or a closed pipe must not stop an upgrade.
        BARS.suspend(|| io::stderr().write_all(line).ok());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// With `progress_shown`, events are left to the display that already has them.
pub fn init(format: LogFormat, progress_shown: bool) {
    let ours = if progress_shown { "fleetup::events=off" } else { "fleetup=info" };
    let chosen = std::env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
    let filter = EnvFilter::new(format!("{QUIET_CRATES},{}", chosen.unwrap_or_else(|| format!("warn,{ours}"))));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| AroundBars).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a bug in fleetup; please report it")));
}
