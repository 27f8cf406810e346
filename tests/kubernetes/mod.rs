//! Upgrading Kubernetes itself, beyond what the conformance suite covers.

mod cluster_api;
mod command;
mod control_planes;
mod hubs;
mod mixed;
mod preflight;
