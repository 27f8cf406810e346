//! The public JSON: what the HTTP API serves and `--output json` prints.

pub mod calendar;
pub mod history;
pub mod hooks;
mod schemas;
pub mod status;
