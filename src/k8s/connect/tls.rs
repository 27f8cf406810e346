//! The TLS settings of a client: the CAs that it trusts, and its own certificate.

use std::sync::{Arc, LazyLock};

use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use rustls::{
    ClientConfig,
    client::Resumption,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};

use super::{
    credentials::ClientCertificate,
    entries::KubeconfigCluster,
    error::TlsError,
    verify::{Authorities, Verifier, parse},
};

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| crate::util::tls::crypto_provider().into());
static SYSTEM_AUTHORITIES: LazyLock<Authorities> =
    LazyLock::new(|| rustls_native_certs::load_native_certs().certs.into());

/// The TLS settings for one cluster's connections.
#[derive(Clone)]
pub struct ClientTls {
    config: Arc<ClientConfig>,
    server_name: Option<ServerName<'static>>,
}

/// The certificates in PEM text. As in kubectl, anything else in the text is skipped.
fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    let text = String::from_utf8_lossy(pem);
    let starts = text.match_indices("-----BEGIN CERTIFICATE-----").map(|(start, _)| start);
    let found = starts.filter_map(|start| CertificateDer::from_pem_slice(text[start..].as_bytes()).ok());
    found.filter(|der| parse(der).is_ok()).collect()
}

pub fn authorities(pem: &[u8]) -> Result<Authorities, TlsError> {
    let found = certificates(pem);
    if found.is_empty() {
        return Err(TlsError::NoAuthority);
    }
    Ok(found.into())
}

/// rustls's own constructor refuses an X.509 v1 certificate, which API servers take.
fn certified_key(ClientCertificate { chain, key }: &ClientCertificate) -> Result<CertifiedKey, TlsError> {
    let chain = certificates(chain);
    let leaf = parse(chain.first().ok_or(TlsError::NoClientCertificate)?)?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| TlsError::KeyFormat)?;
    // Go goes by the key's content, whatever its PEM label says.
    let key = PrivateKeyDer::try_from(key.secret_der().to_vec()).unwrap_or(key);
    let key = PROVIDER.key_provider.load_private_key(key).map_err(|_| TlsError::KeyAlgorithm)?;
    if key.public_key().is_some_and(|public| *public != *leaf.public_key().raw) {
        return Err(TlsError::KeyMismatch);
    }
    Ok(CertifiedKey::new(chain.clone(), key))
}

impl ClientTls {
    /// Blocks, because it may load the system's CAs.
    pub fn new(
        cluster: &KubeconfigCluster,
        authorities: Option<Authorities>,
        certificate: Option<ClientCertificate>,
    ) -> Result<Self, TlsError> {
        let authorities = match (authorities, cluster.insecure_skip_tls_verify) {
            (Some(_), true) => {
                return Err(TlsError::AuthorityAndInsecure);
            }
            (None, true) => None,
            (own, false) => Some(own.unwrap_or_else(|| SYSTEM_AUTHORITIES.clone())),
        };
        let verifier = Verifier { authorities, algorithms: PROVIDER.signature_verification_algorithms };
        let builder = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions()?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match certificate {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(certified_key(&own)?))),
            None => builder.with_no_client_auth(),
        };
        // A cache of sessions for each cluster would take more memory than all the rest of its settings.
        config.resumption = Resumption::disabled();
        let server_name = match cluster.tls_server_name.as_str() {
            "" => None,
            name => Some(ServerName::try_from(name.to_owned()).map_err(|_| TlsError::ServerName)?),
        };
        Ok(Self { config: config.into(), server_name })
    }

    /// Adds TLS to the connections of `inner`, for URLs with `https`.
    pub fn wrap<C>(&self, inner: C, offers_http2: bool) -> HttpsConnector<C> {
        let mut builder =
            HttpsConnectorBuilder::new().with_tls_config(ClientConfig::clone(&self.config)).https_or_http();
        if let Some(name) = &self.server_name {
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name.clone()));
        }
        if offers_http2 {
            builder.enable_all_versions().wrap_connector(inner)
        } else {
            builder.enable_http1().wrap_connector(inner)
        }
    }
}
