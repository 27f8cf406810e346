//! HTTP to what is not an API server: applications, Prometheus and Alertmanager.

pub mod alertmanager;
pub mod headers;
mod http;
pub mod openshift_route;
pub mod prometheus;

pub use self::http::{Answer, TIMEOUT, Web, retry_after};
