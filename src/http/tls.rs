//! The daemon's certificate. It is read again when its files change, so that a renewal needs no restart.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, anyhow, ensure};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{config::settings::TlsSetting, util::file_stamp::FileStamp};

#[derive(Debug)]
struct Renewing {
    files: TlsSetting,
    current: Mutex<([FileStamp; 2], Arc<CertifiedKey>)>,
}

fn stamps(files: &TlsSetting) -> [FileStamp; 2] {
    [FileStamp::of(&files.cert_file), FileStamp::of(&files.key_file)]
}

fn read(TlsSetting { cert_file, key_file }: &TlsSetting) -> anyhow::Result<Arc<CertifiedKey>> {
    let chain = CertificateDer::pem_file_iter(cert_file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let chain = chain.with_context(|| format!("tls.cert_file: cannot read {}", cert_file.display()))?;
    ensure!(!chain.is_empty(), "tls.cert_file: {} has no certificate in PEM", cert_file.display());
    // The parser's error could quote the key.
    let key = PrivateKeyDer::from_pem_file(key_file)
        .map_err(|_| anyhow!("tls.key_file: cannot read a key in PEM from {}", key_file.display()))?;
    Ok(Arc::new(
        CertifiedKey::from_der(chain, key, &crate::util::tls::crypto_provider())
            .context("tls: the key does not fit the certificate")?,
    ))
}

impl ResolvesServerCert for Renewing {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (mut current, seen) = (self.current.lock().unwrap_or_else(PoisonError::into_inner), stamps(&self.files));
        if current.0 != seen {
            current.0 = seen;
            match read(&self.files) {
                Ok(renewed) => current.1 = renewed,
                Err(error) => tracing::warn!("the last good certificate stays in use: {error:#}"),
            }
        }
        Some(current.1.clone())
    }
}

pub fn server_config(files: &TlsSetting) -> anyhow::Result<ServerConfig> {
    let renewing = Renewing { current: Mutex::new((stamps(files), read(files)?)), files: files.clone() };
    let builder = ServerConfig::builder_with_provider(crate::util::tls::crypto_provider().into())
        .with_safe_default_protocol_versions()?;
    Ok(builder.with_no_client_auth().with_cert_resolver(Arc::new(renewing)))
}
