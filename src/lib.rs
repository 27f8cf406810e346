//! The product is the `fleetup` binary. This library serves it, its tests and its benchmarks, and is not an API.
#![doc(hidden)]

mod actors;
mod checks;
pub mod cli;
mod config;
mod daemon;
mod domain;
mod drivers;
mod http;
mod k8s;
mod metrics;
mod store;
