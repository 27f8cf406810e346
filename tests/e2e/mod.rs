//! End-to-end tests by feature: from a fleet file, through the built binary, to the clusters.

mod checks;
mod cli;
mod connections;
mod daemon;
mod failures;
mod faults;
pub mod fixtures;
mod follow;
mod guards;
mod hooks;
mod http;
mod inventory;
mod monitoring;
mod review;
mod rollouts;
mod teams;
