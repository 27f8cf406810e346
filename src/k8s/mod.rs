//! Talking to Kubernetes: connections, reads, writes, Leases and Events.

pub mod client;
pub mod connect;
pub mod connection;
pub mod error;
pub mod events;
pub mod lease;
pub mod rbac;
pub mod read;
pub mod resources;
pub mod write;

/// The field manager of our writes, and the controller named in our Events.
pub const MANAGER: &str = "fleetup";

/// Holds the Leases of targets that are in no namespace.
pub const SYSTEM_NAMESPACE: &str = "kube-system";
