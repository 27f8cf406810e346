//! Clients for servers other than API servers: applications, Prometheus, Alertmanager, registries, Git and forges.

pub mod alertmanager;
mod cluster_clients;
pub mod forge;
pub mod git;
pub mod headers;
mod http;
pub mod oidc;
pub mod openshift_route;
pub mod prometheus;
pub mod registry;

pub use self::{
    cluster_clients::{Clients, ProgramError},
    http::{DEFAULT_TIMEOUT, HttpEndpoint, HttpError},
};
pub use crate::util::http::HttpResponse;
