//! Why no client could be built for a cluster. No message quotes a credential.
//!
//! Connecting is tried again at each probe whatever the error, because the kubeconfig may have been corrected.

use std::{io, path::PathBuf};

use reqwest::StatusCode;
use tokio::task::JoinError;

use super::{exec_plugin::ExecPluginError, hub_secret::HubSecretError};
use crate::{k8s::error::ApiError, util::http::RequestError};

/// The step of connecting that failed.
#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Kubeconfig(#[from] KubeconfigError),
    #[error(transparent)]
    Credentials(#[from] CredentialError),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Oidc(#[from] OidcError),
    #[error(transparent)]
    ExecPlugin(#[from] ExecPluginError),
    #[error("the Secret {namespace}/{name} in the hub {cause}")]
    HubSecret { namespace: String, name: String, cause: HubSecretError },
    #[error(transparent)]
    Hub(#[from] ApiError),
    #[error("context {context} has just been pointed at another server")]
    ServerChanged { context: String },
    #[error("reading the kubeconfig and its credentials takes too long")]
    Timeout,
    #[error(transparent)]
    Task(#[from] JoinError),
}

/// A kubeconfig that cannot be read, or whose context cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is over the limit of {max_mebibytes} MiB", path.display())]
    TooLarge { path: PathBuf, max_mebibytes: u64 },
    #[error("{} {cause}", path.display())]
    Syntax { path: PathBuf, cause: KubeconfigSyntaxError },
    #[error("there is no context {0:?}")]
    NoContext(String),
    #[error("the kubeconfig has two {kind}s with the name {name:?}")]
    DuplicateName { kind: &'static str, name: String },
    #[error("context {context:?} names the {kind} {name:?}, which the kubeconfig lacks")]
    MissingEntry { context: String, kind: &'static str, name: String },
    #[error("{key} of the kubeconfig's {kind} has a value of the wrong type")]
    WrongType { kind: &'static str, key: String },
    #[error("the kubeconfig's {0} is not a map")]
    NotAMap(&'static str),
    #[error("the kubeconfig's cluster has no server")]
    NoServer,
    #[error("the kubeconfig's server is not a URL: {0}")]
    ServerUrl(url::ParseError),
    #[error("the kubeconfig's server does not start with https:// or http://")]
    ServerScheme,
    #[error("the kubeconfig's server has no valid host")]
    ServerHost,
    #[error("proxy-url is not a URL that starts with http://, https:// or socks5://")]
    ProxyUrl,
    #[error("{0}-data is not base64")]
    NotBase64(&'static str),
    #[error("the kubeconfig has both {0} and {0}-data; keep one")]
    DataAndFile(&'static str),
    #[error("cannot read {key} {path}: {cause}")]
    ReadNamedFile { key: &'static str, path: String, cause: io::Error },
    #[error("{key} {path} is over the limit of {max_mebibytes} MiB")]
    NamedFileTooLarge { key: &'static str, path: String, max_mebibytes: u64 },
}

/// Gives only the line, because the parser's own message would quote tokens and keys.
#[derive(Debug, thiserror::Error)]
#[error("is not a valid kubeconfig{}", line.map(|line| format!(" (line {line})")).unwrap_or_default())]
pub struct KubeconfigSyntaxError {
    pub line: Option<u64>,
}

/// A kubeconfig's user whose credentials cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("the kubeconfig's user has both exec and auth-provider; keep one")]
    ExecAndAuthProvider,
    #[error("kubectl has no auth-provider {0:?}; use the provider's exec plugin")]
    UnknownAuthProvider(String),
    #[error("the kubeconfig's user has both a token and a username; keep one")]
    TokenAndUsername,
    #[error("the kubeconfig's user has a client-certificate and no client-key")]
    NoClientKey,
    #[error("the token file {0} is empty")]
    EmptyTokenFile(String),
    #[error("{0} has a newline or another control character, which no header may have")]
    ControlCharacter(&'static str),
    #[error("the kubeconfig's user has as-uid, as-groups or as-user-extra without `as`")]
    ImpersonationWithoutUser,
    #[error("a key of as-user-extra is too long")]
    ExtraKeyTooLong,
    #[error("as-user-extra has too many keys")]
    TooManyExtraKeys,
}

/// A certificate, key or TLS setting that cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    #[error("the kubeconfig's certificate-authority has no certificate in PEM")]
    NoAuthority,
    #[error("the client certificate is not a certificate in PEM")]
    NoClientCertificate,
    #[error("a certificate is not valid: {0}")]
    Certificate(x509_parser::nom::Err<x509_parser::error::X509Error>),
    #[error("the client key is not an unencrypted key in PEM")]
    KeyFormat,
    #[error("the client key is not Ed25519, ECDSA on P-256, P-384 or P-521, or RSA with 2048 to 8192 bits")]
    KeyAlgorithm,
    #[error("the client key does not belong to the client certificate")]
    KeyMismatch,
    #[error("the kubeconfig has both certificate-authority and insecure-skip-tls-verify; keep one")]
    AuthorityAndInsecure,
    #[error("tls-server-name is not a host name")]
    ServerName,
    #[error(transparent)]
    Rustls(#[from] rustls::Error),
}

/// Why the auth-provider `oidc` got no new ID token.
#[derive(Debug, thiserror::Error)]
pub enum OidcError {
    #[error("the id-token has expired; a new one needs idp-issuer-url, client-id and refresh-token")]
    CannotRefresh,
    #[error("the OIDC issuer's URL {url} is not valid: {cause}")]
    Url { url: String, cause: url::ParseError },
    #[error("the OIDC issuer {url}: {cause}")]
    Request { url: String, cause: RequestError },
    #[error("the OIDC issuer {url} answers {status}, with no token_endpoint")]
    NoTokenEndpoint { url: String, status: StatusCode },
    #[error("the OIDC issuer refuses the refresh-token ({status}: {code}); sign in again")]
    Refused { status: StatusCode, code: String },
    #[error("the OIDC issuer gave no id_token with an expiry")]
    NoExpiry,
}
