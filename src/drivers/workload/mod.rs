//! Drivers for the built-in workload kinds: StatefulSet, Deployment and DaemonSet, alone or as one app.

pub mod images;
pub mod rolling;
pub mod stateful_set;
