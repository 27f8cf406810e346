//! HTTP clients for servers other than API servers: applications, Prometheus and Alertmanager.

pub mod alertmanager;
pub mod headers;
mod http;
pub mod openshift_route;
pub mod prometheus;

pub use self::http::{HttpError, TIMEOUT, Web};
pub use crate::util::http::Answer;
