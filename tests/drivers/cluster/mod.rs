//! The drivers that upgrade Kubernetes itself.

pub mod cluster_api;
mod command;
mod control_planes;
mod eks;
mod mixed_distributions;
pub mod openshift;
mod preflight;
mod recipes;
mod running;
mod system_upgrade;
