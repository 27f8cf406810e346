//! Finds clusters that the fleet file does not list by name.

pub mod hub;
pub mod kubeconfig_files;
