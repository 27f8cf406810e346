//! The TLS crypto provider.

/// AWS-LC has every kind of key that Go's tools make, where ring lacks P-521. It needs only a C compiler, as SQLite does.
pub fn crypto_provider() -> rustls::crypto::CryptoProvider {
    use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
    // Each probe makes a key exchange, so the cheapest comes first.
    let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::SECP384R1, kx_group::X25519MLKEM768];
    rustls::crypto::CryptoProvider { kx_groups, ..default_provider() }
}

/// Call this before making any TLS client.
pub fn install_crypto_provider() {
    crypto_provider().install_default().ok();
}
