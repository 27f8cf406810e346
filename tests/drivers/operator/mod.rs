//! The drivers that work through an operator, and the check `tigera`.

mod bookkeeper;
mod embedded_cluster;
mod kubeblocks;
mod management;
mod recipes;
mod resource;
mod tigera;
