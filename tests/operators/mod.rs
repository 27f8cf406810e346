//! What is particular to each driver that works through an operator, and the check `tigera`.

mod bookkeeper;
mod embedded_cluster;
mod kubeblocks;
mod recipes;
mod resource;
mod tigera;
