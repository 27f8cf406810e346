//! Behaviour that is specific to one driver. The rules for all drivers are in `conformance`.

pub mod cluster;
mod git;
mod helm;
mod operator;
mod workload;
