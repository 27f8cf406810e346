//! The public JSON: what the HTTP API serves and `--output json` prints.

pub mod calendar;
pub mod history;
mod schemas;
pub mod status;
