//! The ways in which a request to a registry can fail. No message quotes a response's body, which may repeat a secret.

use std::time::Duration;

use reqwest::StatusCode;

use super::credentials::RegistryCredentialError;
use crate::{
    clients::HttpError,
    domain::types::{
        image_digests::ImageTag,
        wait::{Reason, Wait},
    },
};

/// Why a registry gave no usable answer.
#[derive(Debug, thiserror::Error)]
pub enum RegistryError {
    #[error("this is not a valid image name")]
    InvalidName,
    #[error("the registry has no such tag or repository")]
    NotFound,
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("{server} answers {status}")]
    Status { server: String, status: StatusCode, retry_after: Option<Duration> },
    /// Many registries answer in this way for a repository that does not exist, too.
    #[error(
        "{server} answers {status} to a request with {credentials}; check the repository's name and the daemon's Docker credentials"
    )]
    Refused { server: String, status: StatusCode, credentials: String },
    #[error(transparent)]
    Credentials(#[from] RegistryCredentialError),
    #[error("{server} asks for a kind of authentication other than Basic and Bearer")]
    UnsupportedChallenge { server: String },
    #[error("the token service {server} sent no token")]
    NoToken { server: String },
    #[error("the registry names a {0} that is not a valid URL")]
    InvalidUrl(&'static str),
    #[error("the registry names the {role} {server}, which does not use HTTPS")]
    InsecureUrl { role: &'static str, server: String },
    #[error("the registry redirects too often")]
    TooManyRedirects,
    #[error("the registry's answer is not an image manifest or index")]
    NotAManifest,
    #[error("the registry's answer is not a list of tags")]
    NotATagList,
    #[error("the repository has over {0} tags, or its pages do not end")]
    TooManyTags(usize),
}

impl RegistryError {
    /// How long the registry has asked to be left alone.
    pub fn retry_after(&self) -> Option<Duration> {
        if let Self::Status { retry_after, .. } = self { *retry_after } else { None }
    }
}

/// A failed lookup of a tag's digest.
#[derive(Debug, thiserror::Error)]
#[error("cannot look up the digest of {image}: {cause}")]
pub struct LookupError {
    pub(super) image: ImageTag,
    #[source]
    pub(super) cause: RegistryError,
}

impl LookupError {
    /// The wait of an upgrade that needs the digest.
    pub fn wait(&self) -> Wait {
        match self.cause {
            RegistryError::NotFound => {
                let message = format!("the image {} does not exist; push it, or correct the fleet file", self.image);
                Wait::new(Reason::Invalid, message)
            }
            RegistryError::InvalidName => Wait::new(Reason::Invalid, self.to_string()),
            _ => Wait::new(Reason::DigestUnknown, self.to_string()),
        }
    }

    pub fn retry_after(&self) -> Option<Duration> {
        self.cause.retry_after()
    }
}
