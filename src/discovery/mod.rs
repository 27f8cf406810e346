//! Finds clusters that the fleet file does not list by name: in kubeconfig files, and in hubs.

pub mod cache;
pub mod hub;
pub mod kubeconfig_files;
