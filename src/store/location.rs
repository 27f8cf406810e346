//! Where the store is: in a folder on this machine, or in a database that daemons share.

use std::{fmt, path::Path, str::FromStr, sync::Arc};

use reqwest::Url;
use serde::{Deserialize, Deserializer, de::Error};
use sqlx::{
    ConnectOptions,
    postgres::{PgConnectOptions, PgSslMode},
};

use super::folder::{FolderLock, LockError, StateFolder};
use crate::domain::types::names::is_loopback_host;

/// The driver would log any other with its value, and carry on: a slip in `sslmode` would mean no verification.
const PARAMETERS: [&str; 12] = [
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

#[derive(Clone)]
pub enum Location {
    Folder(StateFolder),
    Postgres(Arc<PgConnectOptions>),
}

impl Location {
    fn is_url(text: &str) -> bool {
        text.contains("://") || text.starts_with("postgres:") || text.starts_with("postgresql:")
    }

    pub fn folder(&self) -> Option<&StateFolder> {
        if let Self::Folder(folder) = self { Some(folder) } else { None }
    }

    /// What a writer takes before it opens a folder's store.
    pub async fn lock(&self) -> Result<Option<FolderLock>, LockError> {
        futures::future::OptionFuture::from(self.folder().map(StateFolder::lock)).await.transpose()
    }

    pub fn is_shared(&self) -> bool {
        self.folder().is_none()
    }
}

impl FromStr for Location {
    /// It never quotes the text, which may hold a password.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // libpq's other notation would become a folder with the password in its name.
        let is_keywords = ["host=", "dbname=", "password="].iter().any(|key| text.contains(key));
        // An unset variable, or a URL without its scheme, must not make a store somewhere else.
        let is_address = text.split('/').next().is_some_and(|first| first.contains([':', '@']));
        if !Self::is_url(text) && !is_keywords && !is_address && !text.trim().is_empty() {
            return Ok(Self::Folder(StateFolder::new(Path::new(text))));
        }
        // With a bare `/`, `?` or `#` in a password, the rest of it would be taken for something that we print.
        let is_sound = |url: &Url| {
            matches!(url.scheme(), "postgres" | "postgresql")
                && url.has_authority()
                && url.fragment().is_none()
                && !url.path().contains('@')
                && url.query_pairs().all(|(key, _)| !key.contains('@'))
        };
        let url = Url::parse(text.trim()).ok().filter(is_sound).ok_or(
            "give a folder, or a URL such as postgres://user:password@host/database with the password percent-encoded",
        )?;
        if url.query_pairs().any(|(key, _)| !PARAMETERS.contains(&&*key)) {
            return Err(format!("the URL has a parameter that is none of {}", PARAMETERS.join(", ")));
        }
        let options =
            PgConnectOptions::from_url(&url).map_err(|_| "the URL's port or hostaddr is not valid, or its sslmode is none of disable, allow, prefer, require, verify-ca and verify-full")?;
        let has_mode = url.query_pairs().any(|(key, _)| key == "sslmode")
            || std::env::var("PGSSLMODE").is_ok_and(|mode| mode.parse::<PgSslMode>().is_ok());
        let is_here = options.get_socket().is_some()
            || options.get_host().starts_with('/')
            || is_loopback_host(options.get_host());
        let has_authority =
            url.query_pairs().any(|(key, _)| key == "sslrootcert") || std::env::var_os("PGSSLROOTCERT").is_some();
        let options = match options.get_ssl_mode() {
            _ if !has_mode && !is_here => options.ssl_mode(PgSslMode::VerifyFull),
            // As libpq does. sqlx would leave the authority unused.
            PgSslMode::Require if has_authority => options.ssl_mode(PgSslMode::VerifyCa),
            _ => options,
        };
        let name = options.get_application_name().unwrap_or("fleetup").to_owned();
        // PgBouncer refuses a connection that sets extra_float_digits.
        let options = options.application_name(&name).extra_float_digits(None).disable_statement_logging();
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
    fn a_database_on_another_machine_is_verified_unless_the_url_says_otherwise() {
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
            assert!(!shown(text).unwrap_err().contains("s3cret"), "{text}");
        }
    }
}
