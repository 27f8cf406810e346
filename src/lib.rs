//! The product is the `fleetup` binary. This library serves it, its tests and its benchmarks, and is not an API.
#![doc(hidden)]

mod actors;
mod api;
mod checks;
pub mod cli;
mod clients;
mod config;
mod daemon;
mod discovery;
mod domain;
mod drivers;
mod exec;
mod hooks;
mod http;
mod inventory;
mod k8s;
mod metrics;
mod notify;
mod planning;
mod preflight;
mod schema;
pub mod sim;
mod sources;
mod store;
mod testing;
mod util;

pub use testing::properties::{FaultCounts, simulate_faults, simulate_fortnight};

pub use util::tls::install_crypto_provider;
