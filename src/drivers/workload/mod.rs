//! Drivers for the built-in workload kinds: StatefulSet, Deployment and DaemonSet.

pub mod helm;
pub mod rolling;
pub mod stateful_set;
