//! The preflight of a target whose driver has `pin: true`: which digests it needs, and when a registry may be asked.

use super::{ObservedTarget, TargetPreflight};
use crate::{
    domain::types::{
        image_digests::{DigestPolicy, UnconfirmedImage, WantedImage},
        wait::{Reason, Wait},
    },
    preflight::{DigestAnswer, DigestQuery},
};

impl TargetPreflight<'_, '_> {
    /// Observes the target, and judges it by the run's digests. Each digest that is still unknown becomes a blocker.
    pub(super) async fn observe_with_digests(&mut self) -> Result<ObservedTarget, Wait> {
        let observed = self.observe().await?;
        match observed.observation.images_to_pin(self.next_version()) {
            Some(wanted) => Box::pin(self.apply_digests(observed, wanted)).await,
            None => Ok(observed),
        }
    }

    async fn apply_digests(
        &mut self,
        ObservedTarget { mut observation, .. }: ObservedTarget,
        next_images: Vec<WantedImage>,
    ) -> Result<ObservedTarget, Wait> {
        let upgrade = self.upgrade;
        let mut wanted = Vec::new();
        if self.may_ask_registry() {
            wanted = [next_images.clone(), self.images_of_later_hops().await?].concat();
        }
        let query = DigestQuery { id: upgrade.id.clone(), run: upgrade.run, wanted };
        let DigestAnswer { mut digests, earlier_digests, blockers } =
            self.prober.request.digests.digests(query).await?;
        let policy = if upgrade.rollback().is_some() {
            DigestPolicy::Rollback(earlier_digests.followed_by(&digests, usize::MAX).narrowed_to(&next_images))
        } else {
            // Each attempt stores its digests, and has no use for those of other clusters' mirrors.
            if upgrade.is_waiting() {
                digests = digests.narrowed_to(&next_images);
            }
            DigestPolicy::Upgrade { to: self.next_version().clone(), digests }
        };
        observation.use_digests(&policy);
        self.digests = Some(policy);
        let status = observation.status(self.next_version(), upgrade.last_change.as_ref())?;
        self.result.unconfirmed_image = unconfirmed_image(&blockers);
        self.result.blockers.extend(blockers);
        Ok(ObservedTarget { status, observation })
    }

    /// Only a target that may be upgraded next needs a new digest. A rollback, and the watch over an upgraded or failed
    /// target, never depend on a registry.
    fn may_ask_registry(&self) -> bool {
        let upgrade = self.upgrade;
        let has_new_settings =
            upgrade.on_version().is_some() && !self.rollout.spec.has_identity(&upgrade.settings_hash);
        upgrade.rollback().is_none() && (upgrade.is_waiting() || upgrade.is_out_of_scope() || has_new_settings)
    }

    /// The images of the rest of the path, so that no target starts on a path that it cannot finish. The driver's
    /// templates are filled in for each version, and the reader serves the target from its first read.
    async fn images_of_later_hops(&mut self) -> Result<Vec<WantedImage>, Wait> {
        let path = self.result.remaining_hops.iter().chain([&self.upgrade.to]);
        let later_versions: Vec<_> = path.skip(1).cloned().collect();
        let mut wanted = Vec::new();
        for version in later_versions {
            let driver = self.render_driver_for(&version)?;
            let observed = self.observe_version(&driver, version.clone()).await?;
            wanted.extend(observed.observation.images_to_pin(&version).unwrap_or_default());
        }
        Ok(wanted)
    }
}

/// A registry that is down leaves an image unconfirmed too, but blocks only the targets that need that registry.
fn unconfirmed_image(blockers: &[Wait]) -> Option<UnconfirmedImage> {
    let has = |reason| blockers.iter().any(|wait| wait.reason == reason);
    if has(Reason::Invalid) {
        Some(UnconfirmedImage::Missing)
    } else {
        has(Reason::InProgress).then_some(UnconfirmedImage::LookupRunning)
    }
}
