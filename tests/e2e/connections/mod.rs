//! How the daemon finds clusters and outside services, and connects to them.

mod clusters;
mod discovery;
mod kubeconfigs;
mod request_counts;
mod services;
