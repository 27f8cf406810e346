//! The source `url`: a text file such as Kubernetes' `stable.txt`, or a channel that redirects to its release, as k3s has.

use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::{Download, SourceCredentials, error::SourceError};
use crate::domain::{
    follow::{Listing, Release},
    types::version::Version,
};

pub async fn read(url: &str, credentials: &SourceCredentials) -> Result<Listing, SourceError> {
    let download = Download { max_mebibytes: 1, ..Download::new(url, credentials)? };
    let (release_url, response) = download.get_until(&download.url, None, |url| version_in(url).is_some()).await?;
    let releases = match release_url.as_ref().and_then(version_in) {
        Some(version) => vec![Release::new(&version)],
        None => releases_in_lines(&response.body),
    };
    Ok(Listing { is_channel: releases.len() == 1, releases, graph: None })
}

/// The last segment of the URL's path, if that is a version and not the name of a text file.
fn version_in(url: &Url) -> Option<String> {
    let segment = percent_decode_str(url.path_segments()?.next_back()?).decode_utf8().ok()?;
    let is_version = segment.contains('.') && Version::from(&*segment).major_minor().is_some();
    (is_version && !segment.ends_with(".txt")).then(|| segment.into_owned())
}

/// One release for each line that is not empty.
pub(super) fn releases_in_lines(bytes: &[u8]) -> Vec<Release> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    text.lines().map(str::trim).filter(|line| !line.is_empty()).map(Release::new).collect()
}
