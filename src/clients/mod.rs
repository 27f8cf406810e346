//! HTTP to what is not an API server: applications, Prometheus and Alertmanager.

mod access;
pub mod alertmanager;
pub mod headers;
mod http;
pub mod openshift_route;
pub mod prometheus;

pub use self::{
    access::Clients,
    http::{Answer, TIMEOUT, Web, retry_after},
};
