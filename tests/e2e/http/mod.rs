//! The HTTP API, its limits, and the web page.

mod api;
mod limits;
mod page;
