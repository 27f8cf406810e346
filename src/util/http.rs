//! The rules for every HTTP request that does not go to an API server: no redirects, a deadline and a size limit.

use std::{error::Error, io, sync::LazyLock, time::Duration};

use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use regex::Regex;
use reqwest::{
    ClientBuilder, RequestBuilder, StatusCode,
    header::{HeaderMap, LINK, RETRY_AFTER},
    redirect::Policy,
};

use super::response_limit::{ResponseLimit, ResponseTooLarge};

const MAX_MEBIBYTES: usize = 8;

/// A response that has been read to its end.
pub struct HttpResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub retry_after: Option<Duration>,
}

/// Why a request got no usable response. No message has the URL, which may hold a secret.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    #[error("no answer within {}", humantime::format_duration(*.0))]
    Timeout(Duration),
    #[error("{}", root_cause(.0))]
    Transport(reqwest::Error),
    #[error(transparent)]
    TooLarge(#[from] ResponseTooLarge),
}

impl From<reqwest::Error> for RequestError {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(error.without_url())
    }
}

/// A server on this machine is reached with no proxy.
pub fn client_builder(is_local: bool) -> ClientBuilder {
    // A redirect could take a health check to a login page that answers 200.
    let builder = reqwest::Client::builder().redirect(Policy::none());
    if is_local { builder.no_proxy() } else { builder }
}

/// Sends a request and reads the whole response. The caller sets the deadline.
pub async fn send(request: RequestBuilder) -> Result<HttpResponse, RequestError> {
    send_with_limit(request, ResponseLimit::new(MAX_MEBIBYTES, false)).await
}

pub async fn send_with_limit(request: RequestBuilder, mut limit: ResponseLimit) -> Result<HttpResponse, RequestError> {
    let mut response = request.send().await?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        limit.add(&chunk)?;
        body.extend_from_slice(&chunk);
    }
    let headers = std::mem::take(response.headers_mut());
    Ok(HttpResponse { status: response.status(), retry_after: retry_after(&headers), headers, body })
}

/// The delay that a response asks for with `Retry-After`, in seconds or as a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let until = DateTimeParser::new().parse_timestamp(text).ok()?;
    Some(until.duration_since(Timestamp::now()).try_into().unwrap_or_default())
}

/// GitHub says with these headers, and not with `Retry-After`, that its hourly limit is used up.
pub fn rate_limit_reset(headers: &HeaderMap) -> Option<Duration> {
    let number = |name: &str| headers.get(name)?.to_str().ok()?.parse::<i64>().ok();
    if number("x-ratelimit-remaining")? > 0 {
        return None;
    }
    let reset = Timestamp::from_second(number("x-ratelimit-reset")?).ok()?;
    reset.duration_since(Timestamp::now()).try_into().ok()
}

/// The URL of the next page, from a `Link` header. It may be relative.
pub fn next_page(headers: &HeaderMap) -> Option<&str> {
    static NEXT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#"<([^>]*)>[^<]*;\s*rel="?next\b"#).expect("the pattern is a constant"));
    let mut links = headers.get_all(LINK).iter().filter_map(|value| value.to_str().ok());
    links.find_map(|links| Some(NEXT.captures(links)?.get(1)?.as_str()))
}

/// The innermost error's message. The outer errors of an HTTP client say only "client error (Connect)".
pub fn root_cause(error: &(dyn Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    match cause.downcast_ref::<io::Error>() {
        Some(error) if error.kind() == io::ErrorKind::UnexpectedEof => "the server closed the connection".into(),
        _ => cause.to_string(),
    }
}
