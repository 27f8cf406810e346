//! Verifies an API server's certificate by the rules of Go's crypto/x509, which differ from rustls's both ways.
//!
//! Go trusts a certificate that is itself among the authorities, and lets a server's certificate be a CA.
//! It also holds an authority to its own dates and constraints, which rustls never reads.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime},
    server::ParsedCertificate,
};
use webpki::RawPublicKeyEntity;
use x509_parser::{
    certificate::X509Certificate,
    prelude::{FromDer, X509Version},
};

use super::error::TlsError;

/// The CAs that a client trusts.
pub type Authorities = Arc<[CertificateDer<'static>]>;

/// Verifies an API server's certificate as kubectl does.
#[derive(Debug)]
pub struct Verifier {
    /// `None` for `insecure-skip-tls-verify`.
    pub authorities: Option<Authorities>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

pub fn parse<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, TlsError> {
    let (_, certificate) = X509Certificate::from_der(der).map_err(TlsError::Certificate)?;
    Ok(certificate)
}

fn parse_peer<'a>(der: &'a CertificateDer<'_>) -> Result<X509Certificate<'a>, Error> {
    parse(der).map_err(|_| CertificateError::BadEncoding.into())
}

/// Checks the dates and the key usage, which every certificate of a chain must pass.
fn check_use(certificate: &X509Certificate<'_>, now: UnixTime) -> Result<(), CertificateError> {
    let now = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
    if now < certificate.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet);
    }
    if now > certificate.validity().not_after.timestamp() {
        return Err(CertificateError::Expired);
    }
    match certificate.extended_key_usage() {
        Ok(None) => Ok(()),
        Ok(Some(usage)) if usage.value.any || usage.value.server_auth => Ok(()),
        Ok(Some(_)) | Err(_) => Err(CertificateError::InvalidPurpose),
    }
}

/// How many intermediate certificates may follow this one, or `None` if it may sign no certificate.
fn path_length(issuer: &X509Certificate<'_>) -> Option<usize> {
    if issuer.key_usage().ok()?.is_some_and(|usage| !usage.value.key_cert_sign()) {
        return None;
    }
    match issuer.basic_constraints().ok()? {
        Some(constraints) if constraints.value.ca => {
            Some(constraints.value.path_len_constraint.map_or(usize::MAX, |length| length as usize))
        }
        None if issuer.version() != X509Version::V3 => Some(usize::MAX),
        Some(_) | None => None,
    }
}

fn is_signed(
    signer: &X509Certificate<'_>,
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    message: &[u8],
    signature: &[u8],
) -> bool {
    let key = SubjectPublicKeyInfoDer::from(signer.public_key().raw);
    let Ok(key) = RawPublicKeyEntity::try_from(&key) else { return false };
    algorithms.iter().any(|algorithm| key.verify_signature(*algorithm, message, signature).is_ok())
}

impl Verifier {
    fn check_chain(
        &self,
        authority: &CertificateDer<'_>,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let root = parse_peer(authority)?;
        let server = parse_peer(leaf)?;
        let path_length = path_length(&root).ok_or(CertificateError::UnknownIssuer)?;
        if server.is_ca() {
            // rustls refuses such a server, so only its simplest chain is checked here.
            let is_plain = matches!(root.name_constraints(), Ok(None)) && server.issuer() == root.subject();
            let signed = server.tbs_certificate.as_ref();
            let signature = &server.signature_value.data;
            if !is_plain || !is_signed(&root, self.algorithms.all, signed, signature) {
                return Err(CertificateError::UnknownIssuer.into());
            }
        } else {
            let mut roots = RootCertStore::empty();
            roots.add(authority.clone())?;
            let may_sign =
                |der: &&CertificateDer<'_>| parse(der).is_ok_and(|issuer| self::path_length(&issuer).is_some());
            let usable: Vec<_> = intermediates.iter().filter(may_sign).take(path_length).cloned().collect();
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, &roots, &usable, now, self.algorithms.all)?;
        }
        Ok(check_use(&root, now)?)
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Some(authorities) = &self.authorities else { return Ok(ServerCertVerified::assertion()) };
        check_use(&parse_peer(leaf)?, now)?;
        verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?;
        if authorities.iter().any(|authority| authority == leaf) {
            return Ok(ServerCertVerified::assertion());
        }
        let presented: Vec<_> = [leaf].into_iter().chain(intermediates).filter_map(|der| parse(der).ok()).collect();
        let mut failure = CertificateError::UnknownIssuer.into();
        for authority in authorities.iter() {
            if parse(authority)
                .is_ok_and(|root| presented.iter().any(|certificate| certificate.issuer() == root.subject()))
            {
                match self.check_chain(authority, leaf, intermediates, now) {
                    Ok(()) => return Ok(ServerCertVerified::assertion()),
                    Err(error) => failure = error,
                }
            }
        }
        Err(failure)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let scheme = self.algorithms.mapping.iter().find(|(scheme, _)| *scheme == signed.scheme);
        let algorithms = scheme.map_or(&[][..], |(_, algorithms)| algorithms);
        if !is_signed(&parse_peer(leaf)?, algorithms, message, signed.signature()) {
            return Err(CertificateError::BadSignature.into());
        }
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse_peer(leaf)?;
        verify_tls13_signature_with_raw_key(message, &leaf.public_key().raw.into(), signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
