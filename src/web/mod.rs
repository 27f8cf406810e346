//! HTTP to what is not an API server: applications, Prometheus and Alertmanager.

pub mod alertmanager;
mod client;
pub mod headers;
pub mod prometheus;
pub mod route;

pub use self::client::{Answer, TIMEOUT, Web, retry_after};
