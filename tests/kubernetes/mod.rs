//! Upgrading Kubernetes itself, beyond what the conformance suite covers.

mod cluster_api;
mod command;
mod control_planes;
mod eks;
mod hubs;
mod mixed;
mod preflight;
mod scripts;
mod system_upgrade;
