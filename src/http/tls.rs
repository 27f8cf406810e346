//! The daemon's TLS certificate. It is reloaded when its files change, so that a renewal needs no restart.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use rustls::{
    ServerConfig,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{
    config::settings::TlsSetting,
    util::{file_stamp::FileStamp, tls::crypto_provider},
};

/// Why the daemon cannot serve TLS with the files in its settings.
#[derive(Debug, thiserror::Error)]
pub enum ServerTlsError {
    #[error("tls.cert_file: cannot read {}", .path.display())]
    ReadCertificate { path: PathBuf, source: pem::Error },
    #[error("tls.cert_file: {} has no certificate in PEM", .0.display())]
    NoCertificate(PathBuf),
    /// The parser's error is dropped, because it could quote the key.
    #[error("tls.key_file: cannot read a key in PEM from {}", .0.display())]
    ReadKey(PathBuf),
    #[error("tls: the key does not match the certificate")]
    KeyMismatch(#[source] rustls::Error),
    #[error("tls: cannot select the protocol versions")]
    ProtocolVersions(#[source] rustls::Error),
}

/// Serves the certificate, and checks at each handshake whether its files have changed.
#[derive(Debug)]
struct ReloadingCertificate {
    files: TlsSetting,
    loaded: Mutex<LoadedCertificate>,
}

#[derive(Debug)]
struct LoadedCertificate {
    /// The stamps of the certificate file and the key file at the last attempt to load them.
    stamps: [FileStamp; 2],
    key: Arc<CertifiedKey>,
}

fn file_stamps(files: &TlsSetting) -> [FileStamp; 2] {
    [FileStamp::of(&files.cert_file), FileStamp::of(&files.key_file)]
}

fn load_certificate(TlsSetting { cert_file, key_file }: &TlsSetting) -> Result<Arc<CertifiedKey>, ServerTlsError> {
    let chain = CertificateDer::pem_file_iter(cert_file)
        .and_then(Iterator::collect::<Result<Vec<_>, _>>)
        .map_err(|source| ServerTlsError::ReadCertificate { path: cert_file.clone(), source })?;
    if chain.is_empty() {
        return Err(ServerTlsError::NoCertificate(cert_file.clone()));
    }
    let key = PrivateKeyDer::from_pem_file(key_file).map_err(|_| ServerTlsError::ReadKey(key_file.clone()))?;
    let key = CertifiedKey::from_der(chain, key, &crypto_provider()).map_err(ServerTlsError::KeyMismatch)?;
    Ok(Arc::new(key))
}

impl ResolvesServerCert for ReloadingCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        let stamps = file_stamps(&self.files);
        if loaded.stamps != stamps {
            loaded.stamps = stamps;
            match load_certificate(&self.files) {
                Ok(key) => loaded.key = key,
                // anyhow's `{:#}` also prints the error's sources.
                Err(error) => {
                    tracing::warn!("the last good certificate stays in use: {:#}", anyhow::Error::from(error))
                }
            }
        }
        Some(loaded.key.clone())
    }
}

/// Loads the certificate, and builds the server's TLS configuration.
pub fn server_config(files: &TlsSetting) -> Result<ServerConfig, ServerTlsError> {
    let loaded = LoadedCertificate { stamps: file_stamps(files), key: load_certificate(files)? };
    let certificate = ReloadingCertificate { files: files.clone(), loaded: Mutex::new(loaded) };
    let builder = ServerConfig::builder_with_provider(crypto_provider().into())
        .with_safe_default_protocol_versions()
        .map_err(ServerTlsError::ProtocolVersions)?;
    Ok(builder.with_no_client_auth().with_cert_resolver(Arc::new(certificate)))
}
