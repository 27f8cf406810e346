//! The source `image`, and `helm` for a chart in a registry: the tags of a repository.

use super::error::SourceError;
use crate::{
    clients::registry::{RegistrySession, list_tags, request_digest},
    domain::{
        follow::{Listing, Release},
        types::image_digests::ImageTag,
    },
};

/// A repository in a registry.
pub struct Repository {
    session: RegistrySession,
    /// A tag cannot have a `+`, so Helm writes `_` for it.
    is_chart: bool,
}

impl Repository {
    pub fn new(name: &str, is_chart: bool) -> Result<Self, SourceError> {
        let ImageTag { registry, path, .. } = ImageTag::new(name, "");
        Ok(Self { session: RegistrySession::new(&registry, &path)?, is_chart })
    }

    pub async fn list(&mut self) -> Result<Listing, SourceError> {
        let tags = list_tags(&mut self.session).await?;
        let release = |tag: String| Release {
            tag: if self.is_chart { tag.replace('_', "+") } else { tag },
            ..Release::default()
        };
        Ok(Listing { releases: tags.into_iter().map(release).collect(), ..Listing::default() })
    }

    /// Adds the digests of these tags, so that a tag which is pushed again has to age again.
    pub async fn add_digests(&mut self, listing: &mut Listing, tags: &[String]) -> Result<(), SourceError> {
        for release in listing.releases.iter_mut().filter(|release| tags.contains(&release.tag)) {
            match request_digest(&mut self.session, &release.tag.replace('+', "_")).await {
                Ok(digest) => release.digest = Some(digest),
                Err(error) if error.retry_after().is_some() => return Err(error.into()),
                // One broken manifest must not hide the other versions.
                Err(_) => {}
            }
        }
        Ok(())
    }
}
