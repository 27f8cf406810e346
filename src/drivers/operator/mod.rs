//! Drivers that ask an operator to upgrade its custom resource.

pub mod bookkeeper;
pub mod embedded_cluster;
pub mod kubeblocks;
pub mod resource;
