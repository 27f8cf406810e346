//! The source `helm`, for a repository with an `index.yaml`. One download serves all charts of the repository.

use std::collections::HashMap;

use reqwest::StatusCode;
use serde::Deserialize;
use serde_saphyr::DuplicateKeyPolicy;

use super::{
    Download, SourceCredentials,
    download::etag_of,
    error::SourceError,
    reader::{Fetched, Revalidated},
};
use crate::domain::follow::{Listing, Release};

/// Flux stops at 50 MiB.
const MAX_INDEX_MEBIBYTES: usize = 100;

#[derive(Deserialize)]
struct ChartIndex {
    entries: HashMap<String, Option<Vec<Option<ChartVersion>>>>,
}

#[derive(Deserialize)]
struct ChartVersion {
    version: Option<String>,
    digest: Option<String>,
    #[serde(default)]
    removed: bool,
}

/// Returns a listing for each of `charts`.
pub async fn read(
    repo: &str,
    charts: Vec<String>,
    credentials: &SourceCredentials,
    etag: Option<&str>,
) -> Result<Revalidated, SourceError> {
    let mut download = Download { max_mebibytes: MAX_INDEX_MEBIBYTES, ..Download::new(repo, credentials)? };
    download.url.set_path(&format!("{}/index.yaml", download.url.path().trim_end_matches('/')));
    let response = download.get(&download.url, etag).await?;
    if response.status == StatusCode::NOT_MODIFIED {
        return Ok(Revalidated::Unchanged);
    }
    let etag = etag_of(&response);
    let listings = tokio::task::spawn_blocking(move || parse(&response.body, charts)).await??;
    Ok(Revalidated::Changed(Fetched { etag, listings }))
}

fn parse(body: &[u8], charts: Vec<String>) -> Result<Vec<Result<Listing, SourceError>>, SourceError> {
    let mut options = serde_saphyr::Options::default();
    // The download's size limit and the limits on aliases bound the work, and a real index is over the default budget.
    options.budget = None;
    options.duplicate_keys = DuplicateKeyPolicy::FirstWins;
    options.non_finite_float_policy = serde_saphyr::NonFiniteFloatPolicy::AsString;
    options.with_snippet = false;
    let (text, ..) = encoding_rs::UTF_8.decode(body);
    let index: ChartIndex = serde_saphyr::from_str_with_options(&text, options)
        .map_err(|_| SourceError::Malformed("the index.yaml of a chart repository"))?;
    let listing = |chart: String| {
        let Some(Some(versions)) = index.entries.get(&chart) else { return Err(SourceError::NoChart(chart)) };
        let release = |entry: &ChartVersion| {
            let digest = entry.digest.clone().filter(|digest| !digest.is_empty() && digest.len() <= 128);
            Some(Release { digest, ..Release::new(entry.version.as_ref().filter(|_| !entry.removed)?) })
        };
        Ok(Listing { releases: versions.iter().flatten().filter_map(release).collect(), ..Listing::default() })
    };
    Ok(charts.into_iter().map(listing).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_untidy_index_gives_each_chart_its_own_result() {
        let index = "\u{feff}apiVersion: v1\r\nentries:\r\n  cart:\r\n  - {version: 1.10, digest: 11e4567, appVersion: 11e4567}\r\n  \
                     - null\r\n  - {version: 1.9.0, removed: true}\r\n  - {name: cart}\r\n  empty:\r\ngenerated: x\r\n";
        let listings = parse(index.as_bytes(), ["cart", "empty"].map(String::from).into()).unwrap();
        let expected = Release { digest: Some("11e4567".into()), ..Release::new("1.10") };
        assert_eq!(listings[0].as_ref().unwrap().releases, [expected]);
        assert!(matches!(listings[1], Err(SourceError::NoChart(_))));
        assert!(parse(b"<html>Sign in</html>", Vec::new()).is_err());
    }
}
