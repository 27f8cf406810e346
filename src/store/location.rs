//! Where the store is: in a folder on this machine, or in a PostgreSQL database that replicas share.

use std::{fmt, path::Path, str::FromStr, sync::Arc};

use reqwest::Url;
use serde::{Deserialize, Deserializer, de::Error};
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};

use super::folder::{FolderLock, LockError, StateFolder};
use crate::domain::types::names::is_loopback_host;

/// The parameters that a URL may have. sqlx would log any other with its value and continue, so a misspelled `sslmode`
/// would turn off certificate verification.
const URL_PARAMETERS: [&str; 12] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
    "options",
];

/// The value of `--state`. It is displayed without credentials.
#[derive(Clone)]
pub enum Location {
    Folder(StateFolder),
    Postgres(Arc<PgConnectOptions>),
}

/// Why a text is not a store's location. No message quotes the text, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum LocationError {
    #[error("give a folder, or a URL such as postgres://user:password@host/database with the password percent-encoded")]
    NotFolderOrUrl,
    #[error("the database URL has an unknown parameter; use only {}", URL_PARAMETERS.join(", "))]
    UnknownParameter,
    #[error(
        "the database URL has an invalid port, hostaddr or sslmode; \
         sslmode must be disable, allow, prefer, require, verify-ca or verify-full"
    )]
    InvalidParameter,
}

impl Location {
    pub fn folder(&self) -> Option<&StateFolder> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Postgres(_) => None,
        }
    }

    /// Locks a state folder, as a writer must before it opens the store. A shared store has no such lock.
    pub async fn lock(&self) -> Result<Option<FolderLock>, LockError> {
        match self.folder() {
            Some(folder) => folder.lock().await.map(Some),
            None => Ok(None),
        }
    }

    /// Whether the store is in PostgreSQL, where several replicas can share it.
    pub fn is_shared(&self) -> bool {
        self.folder().is_none()
    }
}

/// Whether `text` is a folder's path, rather than a database's address in any notation, right or wrong.
fn is_folder_path(text: &str) -> bool {
    let is_url = text.contains("://") || text.starts_with("postgres:") || text.starts_with("postgresql:");
    // libpq's keyword notation would become a folder with the password in its name.
    let has_libpq_keywords = ["host=", "dbname=", "password="].iter().any(|keyword| text.contains(keyword));
    // A URL without its scheme, or an unset variable, must not create a store in an unintended folder.
    let is_url_without_scheme = text.split('/').next().is_some_and(|first| first.contains([':', '@']));
    !is_url && !has_libpq_keywords && !is_url_without_scheme && !text.trim().is_empty()
}

/// An unescaped `/`, `?` or `#` in a password would move the rest of the password into a part that is printed.
fn is_valid_postgres_url(url: &Url) -> bool {
    matches!(url.scheme(), "postgres" | "postgresql")
        && url.has_authority()
        && url.fragment().is_none()
        && !url.path().contains('@')
        && url.query_pairs().all(|(key, _)| !key.contains('@'))
}

/// The `sslmode` to use. A database on another machine is verified unless the user has chosen a mode.
fn ssl_mode(url: &Url, options: &PgConnectOptions) -> PgSslMode {
    let has_parameter = |name: &str| url.query_pairs().any(|(key, _)| key == name);
    let has_mode =
        has_parameter("sslmode") || std::env::var("PGSSLMODE").is_ok_and(|mode| mode.parse::<PgSslMode>().is_ok());
    let has_root_certificate = has_parameter("sslrootcert") || std::env::var_os("PGSSLROOTCERT").is_some();
    let host = options.get_host();
    let is_on_this_machine = options.get_socket().is_some() || host.starts_with('/') || is_loopback_host(host);
    if !has_mode && !is_on_this_machine {
        return PgSslMode::VerifyFull;
    }
    match options.get_ssl_mode() {
        // libpq does the same. sqlx would leave the root certificate unused.
        PgSslMode::Require if has_root_certificate => PgSslMode::VerifyCa,
        mode => mode,
    }
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        if is_folder_path(text) {
            return Ok(Self::Folder(StateFolder::new(Path::new(text))));
        }
        let url = Url::parse(text.trim()).ok().filter(is_valid_postgres_url).ok_or(LocationError::NotFolderOrUrl)?;
        if url.query_pairs().any(|(key, _)| !URL_PARAMETERS.contains(&&*key)) {
            return Err(LocationError::UnknownParameter);
        }
        // sqlx's error is dropped, because it quotes the value.
        let options = PgConnectOptions::from_url(&url).map_err(|_| LocationError::InvalidParameter)?;
        let ssl_mode = ssl_mode(&url, &options);
        let application_name = options.get_application_name().unwrap_or("fleetup").to_owned();
        let options = options
            .ssl_mode(ssl_mode)
            .application_name(&application_name)
            // PgBouncer refuses a connection that sets extra_float_digits.
            .extra_float_digits(None)
            .disable_statement_logging();
        Ok(Self::Postgres(Arc::new(options)))
    }
}

impl<'de> Deserialize<'de> for Location {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.database_path().display().fmt(f),
            Self::Postgres(options) => {
                let database = options.get_database().unwrap_or(options.get_username());
                write!(f, "postgres://{}:{}/{database}", options.get_host(), options.get_port())
            }
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_on_another_machine_is_verified_unless_the_url_sets_sslmode() {
        for (text, expected) in [
            ("postgres://db.example.com/fleet", "VerifyFull"),
            ("postgres://localhost/fleet?host=10.0.0.5", "VerifyFull"),
            ("postgres://db.example.com/fleet?sslmode=disable", "Disable"),
            ("postgres://db.example.com/fleet?sslmode=require&sslrootcert=ca.crt", "VerifyCa"),
            ("postgres://127.0.0.1/fleet", "Prefer"),
            ("postgres://[::1]/fleet", "Prefer"),
            ("postgres:///fleet?host=/run/postgresql", "Prefer"),
        ] {
            let Ok(Location::Postgres(options)) = text.parse() else { panic!("{text}") };
            assert_eq!(format!("{:?}", options.get_ssl_mode()), expected, "{text}");
        }
    }

    #[test]
    fn a_password_is_never_shown_however_the_url_is_mistyped() {
        let shown = |text: &str| text.parse::<Location>().map(|location| location.to_string());
        assert_eq!(shown("postgres://me:s3cret@db:1/fleet?sslmode=require").unwrap(), "postgres://db:1/fleet");
        for text in [
            "mysql://me:s3cret@db/fleet",
            "postgres:/me:s3cret@db/fleet",
            "postgres://me:1/s3cret@db/fleet",
            "postgres://me:1?s3cret@db/fleet",
            "postgres://me:1#s3cret@db/fleet",
            "postgres://db/fleet?passwd=s3cret",
            "postgres://db/fleet?sslmode=s3cret",
            "host=db password=s3cret",
            "me:s3cret@db/fleet",
            "",
        ] {
            assert!(!shown(text).unwrap_err().to_string().contains("s3cret"), "{text}");
        }
    }
}
