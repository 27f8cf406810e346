//! The ways in which reading a source can fail. No message quotes a response's body, which may repeat a secret.

use std::time::Duration;

use reqwest::StatusCode;

use crate::{
    clients::{HttpError, registry::RegistryError},
    domain::follow::ReadFailure,
    exec::RunError,
};

/// Why a source gave no complete list of releases.
#[derive(Debug, thiserror::Error)]
pub enum SourceError {
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    Registry(#[from] RegistryError),
    #[error("{server} answers {status}{}", hint(*.status, .retry_after.is_some()))]
    Status { server: String, status: StatusCode, retry_after: Option<Duration> },
    #[error("the server redirects too often, to an invalid URL, or from HTTPS to HTTP")]
    Redirect,
    #[error("the answer is not {0}")]
    Malformed(&'static str),
    #[error("the repository has no chart {0}")]
    NoChart(String),
    #[error("it lists no version; a version has two numbers or more, as in 1.2.3, after any `prefix`")]
    NoVersion,
    #[error("the program cannot be run: {0}")]
    Run(#[from] RunError),
    #[error("the program has failed with {status}: {stderr}")]
    Exit { status: std::process::ExitStatus, stderr: String },
    #[error("no complete answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error(transparent)]
    Interrupted(#[from] tokio::task::JoinError),
}

fn hint(status: StatusCode, is_rate_limited: bool) -> &'static str {
    match status {
        _ if is_rate_limited => ", and is not asked again until its rate limit allows",
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => "; check the credentials of `follow`",
        StatusCode::NOT_FOUND => "; check the name, and the credentials if the source is private",
        _ => "",
    }
}

impl From<&SourceError> for ReadFailure {
    fn from(error: &SourceError) -> Self {
        /// A longer delay is a mistake of the server's.
        const MAX_DELAY: Duration = Duration::from_hours(6);
        let retry_after = match error {
            SourceError::Status { retry_after, .. } => *retry_after,
            SourceError::Registry(error) => error.retry_after(),
            _ => None,
        };
        Self { message: error.to_string(), retry_after: retry_after.map(|delay| delay.min(MAX_DELAY)) }
    }
}
