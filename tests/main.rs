//! Every test here runs the built binary, against servers that it has started itself. `tests/run` fetches them.

mod calendar;
mod checks;
mod commands;
mod conformance;
mod connections;
mod daemon;
mod first_steps;
mod fleet;
mod ladders;
mod metrics;
mod openshift;
mod operators;
mod outside_checks;
mod plan;
mod preflight;
mod rolling;
mod selectors;
mod simulator;
mod stateful_set;
mod steering;
mod support;
mod waves;
