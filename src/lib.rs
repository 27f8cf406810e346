//! The product is the `fleetup` binary. This library serves it, its tests and its benchmarks, and is not an API.
#![doc(hidden)]

mod actors;
mod answer_limit;
mod checks;
pub mod cli;
mod config;
mod daemon;
mod domain;
mod drivers;
mod http;
mod k8s;
mod metrics;
mod notify;
#[cfg(test)]
mod parser_properties;
mod preflight;
mod program;
pub mod sim;
mod store;
mod turnstile;
mod web;

pub use domain::properties::{Fired, rehearse_faults, rehearse_fortnight};

/// AWS-LC has every kind of key that Go's tools make, where ring lacks P-521. It needs only a C compiler, as SQLite does.
fn cryptography() -> rustls::crypto::CryptoProvider {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
    // Each probe makes a key exchange, so the cheapest comes first.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1, kx_group::X25519MLKEM768];
    rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }
}

/// Call it before making any TLS client.
pub fn install_tls() {
    cryptography().install_default().ok();
}

/// Always true, but in a test build. The tests take guards out, to show that the fault campaign would notice.
fn guard_is_on(_name: &str) -> bool {
    fail::fail_point!(_name, |_| false);
    true
}
