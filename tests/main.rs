//! Every test here runs the built binary, against servers that it has started itself. `tests/run` fetches them.

mod checks;
mod commands;
mod conformance;
mod connections;
mod daemon;
mod first_steps;
mod fleet;
mod metrics;
mod preflight;
mod simulator;
mod stateful_set;
mod support;
