//! Reads tokens and passwords from files and environment variables. No error quotes a secret.

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
};

const BYTE_ORDER_MARK: char = '\u{feff}';

/// Where a secret is read from.
#[derive(Debug)]
pub enum SecretSource {
    File(PathBuf),
    /// The name of an environment variable. An unset variable counts as empty.
    Env(String),
}

/// A secret that cannot be read, or cannot be sent in an HTTP header.
#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0} is empty")]
    Empty(SecretSource),
    #[error("the token in {0} must be one word of printable ASCII")]
    InvalidToken(SecretSource),
    #[error("{0} has more than one line, or a control character")]
    InvalidLine(SecretSource),
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => write!(f, "the file {}", path.display()),
            Self::Env(name) => write!(f, "the variable {name}"),
        }
    }
}

impl SecretSource {
    /// The file wins if both are given.
    fn file_or_env(file: Option<&str>, variable: Option<&str>) -> Option<Self> {
        match (file, variable) {
            (Some(file), _) => Some(Self::File(file.into())),
            (None, Some(name)) => Some(Self::Env(name.to_owned())),
            (None, None) => None,
        }
    }

    fn read(&self) -> Result<String, SecretError> {
        match self {
            Self::File(path) => {
                fs::read_to_string(path).map_err(|cause| SecretError::Read { path: path.clone(), cause })
            }
            Self::Env(name) => Ok(std::env::var(name).unwrap_or_default()),
        }
    }

    fn read_token(self) -> Result<String, SecretError> {
        let text = self.read()?;
        let token = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        if token.is_empty() {
            return Err(SecretError::Empty(self));
        }
        if !token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(SecretError::InvalidToken(self));
        }
        Ok(token.to_owned())
    }

    fn read_line(self) -> Result<String, SecretError> {
        let text = self.read()?;
        let line = text.trim_start_matches(BYTE_ORDER_MARK).trim_end_matches(['\r', '\n']);
        if line.is_empty() {
            return Err(SecretError::Empty(self));
        }
        if line.contains(char::is_control) {
            return Err(SecretError::InvalidLine(self));
        }
        Ok(line.to_owned())
    }
}

/// Reads a token from a file. Blocks.
pub fn token_from_file(file: &Path) -> Result<String, SecretError> {
    SecretSource::File(file.to_owned()).read_token()
}

pub fn token_from_env(name: &str) -> Result<String, SecretError> {
    SecretSource::Env(name.to_owned()).read_token()
}

/// Reads a token, or returns `None` if neither a file nor a variable is given. Blocks.
pub fn token_from_file_or_env(file: Option<&str>, variable: Option<&str>) -> Result<Option<String>, SecretError> {
    SecretSource::file_or_env(file, variable).map(SecretSource::read_token).transpose()
}

/// Like [`token_from_file_or_env`], for a password or a header's value, which may have spaces and any letters.
pub fn line_from_file_or_env(file: Option<&str>, variable: Option<&str>) -> Result<Option<String>, SecretError> {
    SecretSource::file_or_env(file, variable).map(SecretSource::read_line).transpose()
}
