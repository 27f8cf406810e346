//! Whether the cluster offers the release: its channel, its lists of updates, and their risks.

use std::time::Duration;

use serde_json::json;

use super::{api::Release, observation::OpenShiftObservation};
use crate::{
    domain::types::{
        names::short_list,
        wait::{Reason, Wait},
    },
    k8s::write::Write,
};

/// Nothing says which channel a list is from, or when it was fetched. So this is how long a new one is waited for.
pub const REFETCH: Duration = Duration::from_secs(30);
/// Its stopwatch. No node has such a name.
pub const UNLISTED: &str = "not listed";

impl OpenShiftObservation {
    /// The channel that the cluster has to move to first, if any.
    fn new_channel(&self) -> Result<Option<String>, Wait> {
        let Some(channel) = self.settings.channel.as_deref() else { return Ok(None) };
        let (now, known) = (&self.cluster.spec.channel, &self.cluster.status.desired.channels);
        // A release is only in channels near its own minor, so a stop may need one of the same kind.
        let of_stop = channel.rsplit_once('-').zip(self.to.major_minor()).filter(|_| self.to != self.final_version);
        let of_stop = of_stop.map(|((kind, _), (major, minor))| format!("{kind}-{major}.{minor}"));
        let mut choices = [channel.to_owned()].into_iter().chain(of_stop);
        match choices.find(|choice| choice == now || known.is_empty() || known.contains(choice)) {
            Some(choice) => Ok(Some(choice).filter(|choice| choice != now)),
            None => {
                let message = format!(
                    "its release {} is not in the channel {channel}, but in: {}",
                    self.current_version(),
                    known.join(", ")
                );
                Err(Wait::new(Reason::Invalid, message))
            }
        }
    }

    pub fn change_channel(&self) -> Option<Write> {
        let channel = self.new_channel().ok()??;
        Some(Write::merge(
            self.cluster.as_ref(),
            json!({"spec": {"channel": channel}}),
            format!("set the channel to {channel}"),
        ))
    }

    fn offers(&self) -> impl Iterator<Item = &Release> {
        let status = &self.cluster.status;
        let all =
            status.available_updates.iter().chain(status.conditional_updates.iter().map(|update| &update.release));
        // Just after a change of channel, the lists are still the old one's.
        all.filter(|release| release.channels.is_empty() || release.channels.contains(&self.cluster.spec.channel))
    }

    /// A pinned release that the wanted channel, which the cluster is on, has not listed.
    pub fn is_unlisted(&self) -> bool {
        let is_on_channel = self.settings.channel.is_some() && self.new_channel() == Ok(None);
        let is_listed = self.offers().any(|release| release.version == self.to.as_str());
        self.pinned_image().is_some() && is_on_channel && !is_listed && !self.is_accepted() && !self.is_requested()
    }

    /// The image to ask for. After a failed fetch the cluster keeps its old lists, which may offer what was withdrawn.
    pub fn image(&self) -> Result<&str, Wait> {
        let status = &self.cluster.status;
        let offered = self.offers().find(|release| release.version == self.to.as_str() && !release.image.is_empty());
        match (self.pinned_image(), status.conditions.get("RetrievedUpdates"), offered) {
            (Some(image), ..) => Ok(image),
            (_, Some(retrieved), Some(release)) if retrieved.status == "True" => Ok(&release.image),
            (_, Some(retrieved), None) if retrieved.status == "True" => {
                let (to, channel, offers) =
                    (&self.to, &self.cluster.spec.channel, short_list(self.offers().map(Release::name)));
                let message = format!(
                    "{to} is not offered in the channel {channel}, which has: {offers}; set `channel` or `via`, or pin `image`"
                );
                Err(Wait::new(Reason::Invalid, message))
            }
            (_, retrieved, _) => {
                let is_mistake =
                    retrieved.is_some_and(|it| ["NoChannel", "VersionNotFound"].contains(&it.reason.as_str()));
                let why = retrieved.map_or("no RetrievedUpdates condition".into(), ToString::to_string);
                let message =
                    format!("its list of updates is not fresh, so set `channel` or pin `image`; it has {why}");
                Err(Wait::new(if is_mistake { Reason::Invalid } else { Reason::Unhealthy }, message))
            }
        }
    }

    /// The cluster itself only warns of a risk, so this is the one guard.
    fn risks(&self) -> Option<Wait> {
        let (status, to) = (&self.cluster.status, self.to.as_str());
        let update = status.conditional_updates.iter().find(|update| update.release.version == to)?;
        let open =
            update.risks.iter().filter(|risk| self.settings.accept_risks.iter().all(|name| **name != *risk.name));
        let open: Vec<_> = open.map(|risk| format!("{} ({})", risk.name, risk.url)).collect();
        let is_recommended = status.available_updates.iter().any(|release| release.version == to);
        let message =
            format!("{to} is a conditional update; to take it, list its risks in `acceptRisks`: {}", open.join(", "));
        (!open.is_empty() && !is_recommended).then(|| Wait::new(Reason::Invalid, message))
    }

    /// What another channel offers shows only once the cluster is on it.
    pub fn offer_blockers(&self) -> impl Iterator<Item = Wait> {
        let unoffered =
            self.new_channel().and_then(|change| if change.is_some() { Ok(()) } else { self.image().map(drop) });
        unoffered.err().into_iter().chain(self.risks())
    }
}
