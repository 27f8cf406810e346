//! The public JSON: what the HTTP API serves and `--output json` prints.

pub mod calendar;
pub mod changes;
pub mod follow;
pub mod grounds;
pub mod history;
pub mod hooks;
pub mod inventory;
pub mod period;
pub mod plan;
pub mod report;
mod schemas;
pub mod sign_in;
pub mod status;
pub mod status_filter;
pub mod summary;
