//! Sets up logging to stderr. `RUST_LOG` sets the levels.

use std::io::{self, IsTerminal, Write};

use tracing_subscriber::EnvFilter;

use super::output::PROGRESS_BARS;
use crate::config::settings::LogFormat;

/// kube logs every failed request, which fleetup already reports once. sqlx would quote a malformed line of `.pgpass`.
const QUIET_CRATES: &str = "kube_client=off,kube_runtime=off,sqlx_postgres::options=off";

/// Writes to stderr without garbling the progress bars.
struct StderrWriter;

impl Write for StderrWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        // A full disk or a closed pipe must not stop an upgrade.
        PROGRESS_BARS.suspend(|| io::stderr().write_all(line).ok());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Installs the logger. With `shows_progress`, events are not logged, because the progress display prints them.
pub fn init(format: LogFormat, shows_progress: bool) {
    let own_levels = if shows_progress { "fleetup::events=off" } else { "fleetup=info" };
    let user_levels = std::env::var("RUST_LOG").ok().filter(|levels| !levels.is_empty());
    let filter =
        EnvFilter::new(format!("{QUIET_CRATES},{}", user_levels.unwrap_or_else(|| format!("warn,{own_levels}"))));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| StderrWriter).with_target(false);
    match format {
        LogFormat::Text => logs.with_ansi(io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
    std::panic::set_hook(Box::new(|panic| tracing::error!(%panic, "a bug in fleetup; please report it")));
}
