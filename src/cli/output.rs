//! Writes to a terminal or a pipe. Unlike `println!`, these functions do not panic when the pipe is closed.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use serde::Serialize;

use super::args::OutputFormat;

/// The progress bars on stderr. Every other write to stderr suspends them first.
pub static PROGRESS_BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes a line to stderr.
pub fn note(line: impl Display) {
    PROGRESS_BARS.suspend(|| writeln!(io::stderr(), "{line}").ok());
}

/// Writes a line to stdout.
pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Writes a command's result to stdout, as JSON or through `to_text`.
pub fn result<T: Serialize>(output: OutputFormat, value: &T, to_text: impl FnOnce(&T) -> String) -> io::Result<()> {
    match output {
        OutputFormat::Text => print(to_text(value)),
        OutputFormat::Json => print(serde_json::to_string_pretty(value)?),
    }
}
