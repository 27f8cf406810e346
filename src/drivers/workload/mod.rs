//! Drivers for the built-in workload kinds: StatefulSet, Deployment and DaemonSet, alone, as one app, or as a Helm release.

pub mod helm;
pub mod images;
pub mod rolling;
pub mod stateful_set;
