//! HTTP clients for servers other than API servers: applications, Prometheus and Alertmanager.

mod access;
pub mod alertmanager;
pub mod headers;
mod http;
pub mod openshift_route;
pub mod prometheus;

pub use self::{
    access::Clients,
    http::{DEFAULT_TIMEOUT, HttpEndpoint, HttpError},
};
pub use crate::util::http::HttpResponse;
