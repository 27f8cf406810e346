//! All integration tests, as one binary.
//!
//! Except for `layers`, they run the built binary against servers that they start themselves. `tests/run` fetches those
//! servers.

mod conformance;
mod drivers;
mod e2e;
mod golden;
mod layers;
mod support;
