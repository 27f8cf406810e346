//! The source `github`: the releases of a repository on GitHub, or on a server with the same API, such as Gitea.

use reqwest::StatusCode;
use serde::Deserialize;

use super::{
    Download, SourceCredentials,
    download::etag_of,
    error::SourceError,
    reader::{Fetched, Revalidated},
};
use crate::{
    domain::follow::{Listing, Release},
    util::http::next_page,
};

/// GitHub lists no more than this, newest first.
const MAX_RELEASES: usize = 1000;
/// GitHub reads `per_page`, and Gitea `limit`.
const FIRST_QUERY: &str = "per_page=100&limit=100";

#[derive(Deserialize)]
struct GitHubRelease {
    tag_name: String,
    #[serde(default)]
    draft: bool,
    #[serde(default)]
    prerelease: bool,
}

/// `None` if `repository` is neither `OWNER/REPO` nor the URL of a repository in an API.
pub(super) fn releases_url(repository: &str) -> Option<String> {
    let (api, name) = match repository.trim_end_matches('/').rsplit_once("/repos/") {
        Some((api, name)) if api.contains("://") => (api, name),
        Some(_) | None => ("https://api.github.com", repository),
    };
    let is_name = |part: &str| {
        part.chars().any(|c| c != '.') && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (owner, name) = name.split_once('/').filter(|(owner, name)| is_name(owner) && is_name(name))?;
    Some(format!("{api}/repos/{owner}/{name}/releases?{FIRST_QUERY}"))
}

/// An unchanged first page stands for an unchanged list, which spares the rate limit.
pub async fn read(
    repository: &str,
    credentials: &SourceCredentials,
    etag: Option<&str>,
) -> Result<Revalidated, SourceError> {
    let url = releases_url(repository).unwrap_or_default();
    let download = Download { accept: "application/vnd.github+json", ..Download::new(&url, credentials)? };
    let mut url = download.url.clone();
    let mut response = download.get(&url, etag).await?;
    if response.status == StatusCode::NOT_MODIFIED {
        return Ok(Revalidated::Unchanged);
    }
    let etag = etag_of(&response);
    let mut all = Vec::new();
    loop {
        let body = std::mem::take(&mut response.body);
        let page = tokio::task::spawn_blocking(move || serde_json::from_slice::<Vec<GitHubRelease>>(&body)).await?;
        let page = page.map_err(|_| SourceError::Malformed("a list of releases"))?;
        let next = next_page(&response.headers).filter(|_| !page.is_empty());
        all.extend(page);
        let Some(next) = next.filter(|_| all.len() < MAX_RELEASES) else { break };
        url = download.linked_url(&url, next)?;
        response = download.get(&url, None).await?;
    }
    let published = all.into_iter().filter(|release| !release.draft);
    let releases =
        published.map(|release| Release { tag: release.tag_name, is_prerelease: release.prerelease, digest: None });
    let listing = Listing { releases: releases.collect(), ..Listing::default() };
    Ok(Revalidated::Changed(Fetched { etag, listings: vec![Ok(listing)] }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_named_briefly_or_by_its_url_in_an_api() {
        let url = |text| releases_url(text).map(|url| url.replace(&format!("/releases?{FIRST_QUERY}"), ""));
        assert_eq!(url("k3s-io/k3s").unwrap(), "https://api.github.com/repos/k3s-io/k3s");
        assert_eq!(url("https://git.test/api/v1/repos/a/b/").unwrap(), "https://git.test/api/v1/repos/a/b");
        for text in ["k3s", "a/b/c", "https://github.com/a/b", "../b", "a/b?x"] {
            assert_eq!(url(text), None, "{text}");
        }
    }
}
