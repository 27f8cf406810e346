//! Whether the cluster offers the release: its channel, its lists of updates, and their risks.

use std::time::Duration;

use serde_json::json;

use super::{api::OpenShiftRelease, observation::OpenShiftObservation};
use crate::{
    domain::types::{
        names::short_list,
        wait::{Reason, Wait},
    },
    k8s::write::Write,
};

/// How long to wait for the cluster to fetch the updates of a new channel. The status does not say which channel a
/// list of updates is from, or when the list was fetched.
pub const UPDATE_LIST_WAIT: Duration = Duration::from_secs(30);
/// The name of the timer for that wait. The other timers are named after nodes, and no node has such a name.
pub const UNLISTED_TIMER: &str = "not listed";

impl OpenShiftObservation {
    /// The channel that the cluster has to switch to before the upgrade, if any.
    fn new_channel(&self) -> Result<Option<String>, Wait> {
        let Some(channel) = self.settings.channel.as_deref() else { return Ok(None) };
        let current = &self.cluster.spec.channel;
        let release_channels = &self.cluster.status.desired.channels;
        let mut candidates = vec![channel.to_owned()];
        // A release is only in the channels near its own minor version. So an intermediate hop may need its own
        // channel of the same kind, such as `stable-4.18` on the way to `stable-4.20`.
        if self.to != self.final_version
            && let Some((kind, _)) = channel.rsplit_once('-')
            && let Some((major, minor)) = self.to.major_minor()
        {
            candidates.push(format!("{kind}-{major}.{minor}"));
        }
        for candidate in candidates {
            if candidate == *current {
                return Ok(None);
            }
            if release_channels.is_empty() || release_channels.contains(&candidate) {
                return Ok(Some(candidate));
            }
        }
        let message = format!(
            "the cluster's release {} is not in the channel {channel}, but in: {}",
            self.current_version(),
            release_channels.join(", ")
        );
        Err(Wait::new(Reason::Invalid, message))
    }

    pub fn change_channel(&self) -> Option<Write> {
        let channel = self.new_channel().ok()??;
        let body = json!({"spec": {"channel": channel}});
        Some(Write::merge(self.cluster.as_ref(), body, format!("set the channel to {channel}")))
    }

    /// The recommended and the conditional updates in the cluster's channel.
    fn offered_releases(&self) -> impl Iterator<Item = &OpenShiftRelease> {
        let status = &self.cluster.status;
        let all =
            status.available_updates.iter().chain(status.conditional_updates.iter().map(|update| &update.release));
        // Just after a change of channel, the lists are still those of the old channel.
        all.filter(|release| release.channels.is_empty() || release.channels.contains(&self.cluster.spec.channel))
    }

    /// Whether the cluster is on the configured channel, and that channel does not list the pinned release.
    pub fn is_unlisted(&self) -> bool {
        let is_on_channel = self.settings.channel.is_some() && self.new_channel() == Ok(None);
        let is_listed = self.offered_releases().any(|release| release.version == self.to.as_str());
        self.pinned_image().is_some() && is_on_channel && !is_listed && !self.is_accepted() && !self.is_requested()
    }

    /// The release image to request: the pinned image, or else the image that the cluster offers for `to`.
    pub fn release_image(&self) -> Result<&str, Wait> {
        if let Some(image) = self.pinned_image() {
            return Ok(image);
        }
        // After a failed fetch the cluster keeps its old lists, which may offer a release that was withdrawn.
        let retrieved = self.cluster.status.conditions.get("RetrievedUpdates");
        if retrieved.is_none_or(|condition| condition.status != "True") {
            let is_misconfigured =
                retrieved.is_some_and(|condition| matches!(condition.reason.as_str(), "NoChannel" | "VersionNotFound"));
            let condition = retrieved.map_or("no RetrievedUpdates condition".into(), ToString::to_string);
            let message = format!(
                "the cluster's list of updates is not fresh, so set `channel` or pin `image`; the ClusterVersion has {condition}"
            );
            return Err(Wait::new(if is_misconfigured { Reason::Invalid } else { Reason::Unhealthy }, message));
        }
        let mut offered = self.offered_releases();
        if let Some(release) = offered.find(|release| release.version == self.to.as_str() && !release.image.is_empty())
        {
            return Ok(&release.image);
        }
        let message = format!(
            "{} is not offered in the channel {}, which has: {}; set `channel` or `via`, or pin `image`",
            self.to,
            self.cluster.spec.channel,
            short_list(self.offered_releases().map(OpenShiftRelease::name))
        );
        Err(Wait::new(Reason::Invalid, message))
    }

    /// Blocks a conditional update whose risks are not accepted. The cluster only warns about risks, so nothing else
    /// would stop the upgrade.
    fn risk_blocker(&self) -> Option<Wait> {
        let status = &self.cluster.status;
        let to = self.to.as_str();
        let update = status.conditional_updates.iter().find(|update| update.release.version == to)?;
        let unaccepted: Vec<_> = update
            .risks
            .iter()
            .filter(|risk| self.settings.accept_risks.iter().all(|name| **name != *risk.name))
            .map(|risk| format!("{} ({})", risk.name, risk.url))
            .collect();
        let is_recommended = status.available_updates.iter().any(|release| release.version == to);
        if unaccepted.is_empty() || is_recommended {
            return None;
        }
        let message = format!(
            "{to} is a conditional update; to take it, list its risks in `acceptRisks`: {}",
            unaccepted.join(", ")
        );
        Some(Wait::new(Reason::Invalid, message))
    }

    /// Blockers about the channel, the offered releases and their risks.
    pub fn update_blockers(&self) -> impl Iterator<Item = Wait> {
        let not_offered = match self.new_channel() {
            Err(blocker) => Some(blocker),
            // The releases of another channel are known only once the cluster is on that channel.
            Ok(Some(_)) => None,
            Ok(None) => self.release_image().err(),
        };
        not_offered.into_iter().chain(self.risk_blocker())
    }
}
