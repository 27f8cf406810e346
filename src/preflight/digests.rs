//! How preflight gets the digests for a driver with `pin: true`, and the source of digests that `plan` uses.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use futures::future::join_all;
use tokio::sync::OnceCell;

use crate::{
    clients::registry::look_up_digest,
    domain::{
        run::Run,
        types::{
            image_digests::{ImageDigests, ImageTag, PinnedImage, WantedImage},
            names::{RolloutName, RunNumber, UpgradeId},
            wait::Wait,
        },
    },
};

/// Asks for the digests of an upgrade's run.
#[derive(Clone)]
pub struct DigestQuery {
    pub id: UpgradeId,
    pub run: RunNumber,
    /// The images to look up, where the run has no digest for them. Without any, no registry is asked.
    pub wanted: Vec<WantedImage>,
}

impl DigestQuery {
    /// The run that the query is about. An error if the rollout has begun another run.
    pub fn find_run<'a>(&self, runs: &'a BTreeMap<RolloutName, Run>) -> Result<&'a Run, Wait> {
        runs.get(&self.id.rollout).filter(|run| run.number == self.run).ok_or_else(Wait::not_in_fleet_file)
    }

    /// Each image that has to be looked up, once.
    pub fn images_to_look_up(&self, run: &Run) -> Vec<&ImageTag> {
        let mut images = Vec::new();
        for wanted in self.wanted.iter().filter(|wanted| run.digests.needs_lookup(wanted)) {
            if !images.contains(&&wanted.image) {
                images.push(&wanted.image);
            }
        }
        images
    }
}

/// The answer to a [`DigestQuery`].
pub struct DigestAnswer {
    pub digests: ImageDigests,
    /// See [`crate::domain::run::EarlierRuns::digests`].
    pub earlier_digests: ImageDigests,
    /// One wait for each wanted image that still has no digest.
    pub blockers: Vec<Wait>,
}

impl DigestAnswer {
    pub fn of(run: &Run) -> Self {
        Self { digests: run.digests.clone(), earlier_digests: run.earlier.digests.clone(), blockers: Vec::new() }
    }
}

/// Keeps the digests of the runs, and looks each tag up once, however many clusters ask.
#[async_trait(?Send)]
pub trait DigestSource: Send + Sync {
    /// An error if the run's digests cannot be read, so that nothing can be said about the target.
    async fn digests(&self, query: DigestQuery) -> Result<DigestAnswer, Wait>;
}

type SharedLookup = Arc<OnceCell<Result<String, Wait>>>;

/// Starts from the digests that the runs have, waits for the lookups of any others, and stores nothing.
pub struct UnstoredDigests {
    runs: BTreeMap<RolloutName, Run>,
    lookups: Mutex<HashMap<(RolloutName, ImageTag), SharedLookup>>,
}

impl UnstoredDigests {
    pub fn new(runs: BTreeMap<RolloutName, Run>) -> Self {
        Self { runs, lookups: Mutex::default() }
    }

    /// Adds the digests that were found to these runs, in the order of the images' names.
    pub fn add_to(&self, runs: &mut BTreeMap<RolloutName, Run>) {
        let lookups = self.lookups.lock().unwrap_or_else(PoisonError::into_inner);
        let mut lookups: Vec<_> = lookups.iter().collect();
        lookups.sort_by_cached_key(|((_, image), _)| image.to_string());
        for ((rollout, image), lookup) in lookups {
            if let Some(Ok(digest)) = lookup.get()
                && let Some(run) = runs.get_mut(rollout)
            {
                run.digests.insert(PinnedImage { image: image.clone(), digest: digest.clone() });
            }
        }
    }

    async fn look_up(&self, rollout: &RolloutName, image: &ImageTag) -> Result<PinnedImage, Wait> {
        let key = (rollout.clone(), image.clone());
        let lookup = self.lookups.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
        let result = lookup.get_or_init(async || look_up_digest(image).await.map_err(|error| error.wait())).await;
        Ok(PinnedImage { image: image.clone(), digest: result.clone()? })
    }
}

#[async_trait(?Send)]
impl DigestSource for UnstoredDigests {
    async fn digests(&self, query: DigestQuery) -> Result<DigestAnswer, Wait> {
        let run = query.find_run(&self.runs)?;
        let mut answer = DigestAnswer::of(run);
        let lookups = query.images_to_look_up(run).into_iter().map(|image| self.look_up(&run.rollout, image));
        for result in join_all(lookups).await {
            match result {
                Ok(pinned) => answer.digests.insert(pinned),
                Err(wait) => answer.blockers.push(wait),
            }
        }
        Ok(answer)
    }
}
