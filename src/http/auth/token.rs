//! The API's bearer tokens: those in the settings, or one that the daemon generates.

use std::{error::Error, io, path::PathBuf};

use sha2::{Digest, Sha256};

use super::{Caller, CallerCredential};
use crate::{
    clients::oidc::random_secret,
    config::{
        access::{Grant, Role},
        settings::TokenSetting,
    },
    schema::secret,
    store::folder::StateFolder,
};

/// Guesses are not rate-limited, so a token must be too long to guess.
const MIN_TOKEN_LENGTH: usize = 16;

/// A bearer token that the API accepts.
pub struct ApiToken {
    name: String,
    pub(super) grant: Grant,
    /// All digests have the same length, so comparing them does not reveal the token's length.
    pub(super) digest: [u8; 32],
}

/// Why a token cannot be loaded.
#[derive(Debug, thiserror::Error)]
pub enum TokenError {
    #[error(transparent)]
    Read(Box<dyn Error + Send + Sync>),
    #[error("{role} token {name:?} needs at least {MIN_TOKEN_LENGTH} characters; make one with `openssl rand -hex 32`")]
    TooShort { role: Role, name: String },
    #[error(
        "the token in {} needs at least {MIN_TOKEN_LENGTH} characters; make one with `openssl rand -hex 32`",
        .0.display()
    )]
    LocalTooShort(PathBuf),
    #[error("cannot write {}", .path.display())]
    Write { path: PathBuf, source: io::Error },
}

impl ApiToken {
    pub(super) fn new(name: &str, grant: Grant, secret: &str) -> Self {
        Self { name: name.to_owned(), grant, digest: Sha256::digest(secret).into() }
    }

    pub(super) fn caller(&self) -> Caller {
        Caller { name: self.name.clone(), credential: CallerCredential::Token, grants: [self.grant.clone()].into() }
    }

    /// Reads the tokens in the settings. The demo has only simulated clusters, so it also accepts the token `demo`.
    pub fn read_all(settings: &[TokenSetting], is_demo: bool) -> Result<Vec<Self>, TokenError> {
        let mut tokens = Vec::new();
        for setting in settings {
            let secret = setting.secret().map_err(|error| TokenError::Read(error.into()))?;
            let is_demo_token = is_demo && secret == "demo";
            if secret.len() < MIN_TOKEN_LENGTH && !is_demo_token {
                return Err(TokenError::TooShort { role: setting.role, name: setting.name.clone() });
            }
            tokens.push(Self::new(&setting.name, setting.grant(), &secret));
        }
        Ok(tokens)
    }

    /// Reads the operator token in the state folder, and generates the token first if the file does not exist.
    pub(super) fn read_or_generate(folder: &StateFolder) -> Result<Self, TokenError> {
        let path = folder.token_path();
        if !path.exists() {
            let secret = random_secret();
            folder.write_private(&path, &secret).map_err(|source| TokenError::Write { path: path.clone(), source })?;
        }
        let secret = secret::token_from_file(&path).map_err(|error| TokenError::Read(error.into()))?;
        if secret.len() < MIN_TOKEN_LENGTH {
            return Err(TokenError::LocalTooShort(path));
        }
        Ok(Self::new("local", Grant::unscoped(Role::Operator), &secret))
    }
}
