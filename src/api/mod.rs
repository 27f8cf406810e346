//! The public JSON: what the HTTP API serves and `--output json` prints.

pub mod calendar;
pub mod follow;
pub mod history;
pub mod hooks;
pub mod inventory;
pub mod plan;
mod schemas;
pub mod status;
