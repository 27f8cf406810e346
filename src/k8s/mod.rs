//! Talking to Kubernetes: connections, reads, writes, Leases and Events.

pub mod access;
pub mod client;
mod connect;
pub mod connection;
pub mod custom;
pub mod error;
pub mod events;
pub mod hub;
pub mod kubeconfig;
pub mod lease;
pub mod pods;
pub mod reader;
mod served;
pub mod write;

/// The field manager of our writes, and the controller named in our Events.
pub const MANAGER: &str = "fleetup";

/// Holds the Leases of targets that are in no namespace.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
