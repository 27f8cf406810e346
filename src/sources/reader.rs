//! Reads a source of any kind, within a deadline, and narrows its listing to what the rollouts can use.

use std::time::Duration;

use super::{SourceKind, SourceSettings, command, error::SourceError, github, helm, image::Repository, openshift, url};
use crate::domain::{
    follow::{Listing, ReadFailure, ReleaseFilter, narrow_listing},
    types::names::SourceId,
};

/// The deadline for all requests of one read. A `command` has its own timeout.
const READ_TIMEOUT: Duration = Duration::from_mins(5);
/// For each `follow`, the digests of this many of the newest tags are looked up, besides the tags that it has chosen.
const DIGESTS_PER_FILTER: usize = 3;

/// A source, and what the rollouts that follow it need from it.
#[derive(Clone, Debug, PartialEq)]
pub struct FollowedSource {
    pub id: SourceId,
    pub settings: SourceSettings,
    /// The shortest `every` among those rollouts.
    pub every: Duration,
    pub filters: Vec<ReleaseFilter>,
}

/// The result of a request that may have an `If-None-Match`.
pub enum Revalidated {
    Unchanged,
    Changed(Fetched),
}

/// One result for each source of a [`SourceReader`].
pub struct Fetched {
    pub etag: Option<String>,
    pub listings: Vec<Result<Listing, SourceError>>,
}

/// Reads one source, or all charts of one repository, and remembers the last answer for revalidation.
pub struct SourceReader {
    sources: Vec<FollowedSource>,
    etag: Option<String>,
    results: Vec<Result<Listing, ReadFailure>>,
}

/// Whether one download serves both sources.
fn share_download(a: &SourceSettings, b: &SourceSettings) -> bool {
    let (SourceKind::Helm(first), SourceKind::Helm(second)) = (&a.kind, &b.kind) else { return false };
    first.oci_repository().is_none()
        && first.repo.trim_end_matches('/') == second.repo.trim_end_matches('/')
        && a.credentials == b.credentials
}

impl SourceReader {
    pub fn for_all(sources: &[FollowedSource]) -> Vec<Self> {
        let mut readers: Vec<Self> = Vec::new();
        for source in sources {
            match readers.iter_mut().find(|reader| share_download(&reader.sources[0].settings, &source.settings)) {
                Some(reader) => reader.sources.push(source.clone()),
                None => readers.push(Self { sources: vec![source.clone()], etag: None, results: Vec::new() }),
            }
        }
        readers
    }

    /// Never empty.
    pub fn sources(&self) -> &[FollowedSource] {
        &self.sources
    }

    /// Returns a result for each of [`Self::sources`]. A registry is also asked for the digests of `watched_tags`.
    pub async fn read(&mut self, watched_tags: Vec<String>) -> Vec<(SourceId, Result<Listing, ReadFailure>)> {
        let has_own_timeout = matches!(self.sources[0].settings.kind, SourceKind::Command(_));
        let deadline = if has_own_timeout { Duration::MAX } else { READ_TIMEOUT };
        let fetched = tokio::time::timeout(deadline, self.fetch(watched_tags)).await;
        match fetched.unwrap_or(Err(SourceError::Timeout(deadline))) {
            Ok(Revalidated::Unchanged) => {}
            Ok(Revalidated::Changed(Fetched { etag, listings })) => {
                self.etag = etag;
                self.results.clear();
                for (source, listing) in self.sources.iter().zip(listings) {
                    let narrowed = async { narrow(listing?, source).await }.await;
                    self.results.push(narrowed.map_err(|error| ReadFailure::from(&error)));
                }
            }
            Err(error) => {
                self.etag = None;
                self.results = vec![Err(ReadFailure::from(&error)); self.sources.len()];
            }
        }
        self.sources.iter().map(|source| source.id.clone()).zip(self.results.iter().cloned()).collect()
    }

    async fn fetch(&self, watched_tags: Vec<String>) -> Result<Revalidated, SourceError> {
        let source = &self.sources[0];
        let SourceSettings { kind, credentials, folder } = &source.settings;
        let etag = self.etag.as_deref();
        let listing = match kind {
            SourceKind::Image(name) => read_registry(Repository::new(name, false)?, source, watched_tags).await?,
            SourceKind::Helm(chart) => match chart.oci_repository() {
                Some(name) => read_registry(Repository::new(&name, true)?, source, watched_tags).await?,
                None => return helm::read(&chart.repo, self.chart_names(), credentials, etag).await,
            },
            SourceKind::GitHub(repository) => return github::read(repository, credentials, etag).await,
            SourceKind::Url(address) => url::read(address, credentials).await?,
            SourceKind::OpenShift(channel) => openshift::read(channel, credentials).await?,
            SourceKind::Command(program) => command::read(program, folder).await?,
        };
        Ok(Revalidated::Changed(Fetched { etag: None, listings: vec![Ok(listing)] }))
    }

    fn chart_names(&self) -> Vec<String> {
        let chart = |source: &FollowedSource| match &source.settings.kind {
            SourceKind::Helm(source) => Some(source.chart.clone()),
            _ => None,
        };
        self.sources.iter().filter_map(chart).collect()
    }
}

async fn read_registry(
    mut repository: Repository,
    source: &FollowedSource,
    mut tags: Vec<String>,
) -> Result<Listing, SourceError> {
    let mut listing = narrow(repository.list().await?, source).await?;
    for filter in &source.filters {
        tags.extend(filter.newest_tags(&listing.releases, DIGESTS_PER_FILTER).into_iter().map(String::from));
    }
    repository.add_digests(&mut listing, &tags).await?;
    Ok(listing)
}

/// Runs on a thread of its own, so that a large listing delays no upgrade.
async fn narrow(mut listing: Listing, source: &FollowedSource) -> Result<Listing, SourceError> {
    let filters = source.filters.clone();
    let narrowed = tokio::task::spawn_blocking(move || {
        narrow_listing(&mut listing, &filters);
        listing
    });
    // A login page or an empty file must not pass for a source that has withdrawn everything.
    Some(narrowed.await?).filter(|listing| !listing.releases.is_empty()).ok_or(SourceError::NoVersion)
}
