//! Drivers that upgrade Kubernetes itself.

pub mod cluster_api;
pub mod command;
pub mod openshift;
pub mod system_upgrade;
