//! Writing to a terminal or a pipe. Unlike `println!`, nothing here panics when the reader has gone.

use std::{
    fmt::Display,
    io::{self, Write},
    sync::LazyLock,
};

use indicatif::MultiProgress;
use serde::Serialize;

use super::args::OutputFormat;

/// Whatever goes to stderr steps around these.
pub static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

pub fn note(line: impl Display) {
    BARS.suspend(|| writeln!(io::stderr(), "{line}").ok());
}

pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn result<T: Serialize>(output: OutputFormat, value: &T, text: impl FnOnce(&T) -> String) -> io::Result<()> {
    match output {
        OutputFormat::Text => print(text(value)),
        OutputFormat::Json => print(serde_json::to_string_pretty(value)?),
    }
}
