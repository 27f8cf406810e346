//! HTTP to what is not an API server: applications, Prometheus and Alertmanager.

pub mod alertmanager;
mod client;
pub mod prometheus;
pub mod route;

pub use self::client::{TIMEOUT, Web};
