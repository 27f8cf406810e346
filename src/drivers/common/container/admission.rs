//! Admission webhooks change the images that fleetup writes: they add a digest, drop the tag, or swap the registry.

use std::{cmp::Ordering, collections::BTreeMap};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{ContainerGroup, ImageChange, ImagePlan, PlanDirection, TemplateContainer, all_containers};
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::image,
    k8s::{
        MANAGER,
        client::Client,
        error::{ApiError, ErrorKind},
        read::Object,
        write::Write,
    },
};

/// Records the image that fleetup wrote, for containers whose admitted image no longer shows the version or the
/// repository.
const ADMITTED_ANNOTATION: &str = "fleetup.io/admitted";

/// One container's entry in the annotation `fleetup.io/admitted`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdmittedImage {
    /// The image that fleetup wrote.
    written: String,
    /// The image that admission stored instead.
    image: String,
}

/// The annotation's entries, by container. An unreadable annotation counts as empty, and the next attempt replaces it.
pub fn recorded_images(metadata: &ObjectMeta) -> BTreeMap<String, AdmittedImage> {
    let text = metadata.annotations.as_ref().and_then(|annotations| annotations.get(ADMITTED_ANNOTATION));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl TemplateContainer {
    /// Sets `image` to the image that an earlier attempt wrote, if that attempt recorded the current admitted image.
    pub(super) fn restore_image_from_record(&mut self, recorded: &BTreeMap<String, AdmittedImage>) {
        let Some(entry) = recorded.get(&self.name).filter(|entry| entry.image == self.admitted_image) else { return };
        let written = &entry.written;
        self.image = match (image::digest(written), image::digest(&self.admitted_image)) {
            (None, Some(digest)) => format!("{written}@{digest}"),
            _ => written.clone(),
        };
    }

    /// Sets `image` to the image that an unfinished attempt wrote, if the admitted image can have come from that write.
    pub(super) fn restore_image_from_plan(&mut self, change: &ImageChange, direction: PlanDirection) {
        let written = change.written(direction);
        let replaced = change.replaced(direction);
        let admitted = &self.admitted_image;
        let fits_version = match image::tag(admitted) {
            Some(tag) => image::version(written).is_prefix_of(&tag.into()),
            None => image::digest(admitted).is_some_and(|digest| image::digest(replaced) != Some(digest)),
        };
        let fits_digest = image::digest(written).is_none_or(|digest| image::digest(admitted) == Some(digest));
        // Admission does not change a field's manager, so another manager means that someone else set the image.
        let is_set_by_fleetup = self.manager.as_deref().is_none_or(|manager| manager == MANAGER);
        if fits_version && fits_digest && admitted != replaced && is_set_by_fleetup {
            written.clone_into(&mut self.image);
        }
    }
}

/// Whether `found` is provably another image than `written`. `replaced` is the image that `written` replaced.
fn is_other_image(found: &str, written: &str, replaced: Option<&str>) -> bool {
    if let (Some(found), Some(written)) = (image::digest(found), image::digest(written)) {
        return found != written;
    }
    let (Some(found_tag), Some(written_tag)) = (image::tag(found), image::tag(written)) else { return false };
    if found_tag != written_tag && replaced.and_then(image::tag) == Some(found_tag) {
        return true;
    }
    let found_version = Version::from(found_tag);
    let written_version = Version::from(written_tag);
    !written_version.is_prefix_of(&found_version) && written_version.order(&found_version).is_some_and(Ordering::is_ne)
}

impl ContainerGroup {
    /// A message if admission gave a pod of the current revision another version or another digest than the template's.
    /// `last_write` is the running attempt's plan and direction.
    pub fn swapped_image(&self, pod: &Pod, last_write: Option<(&ImagePlan, PlanDirection)>) -> Option<String> {
        self.containers().find_map(|container| {
            let found = container.image_in(pod.spec.as_ref())?;
            let wanted = &container.image;
            let replaced =
                last_write.and_then(|(plan, direction)| Some(plan.change_for(&container.name)?.replaced(direction)));
            let is_swapped = found != container.admitted_image && is_other_image(found, wanted, replaced);
            is_swapped.then(|| {
                format!(
                    "admission has given pod {} of {} the image {found} in place of {wanted}",
                    pod.name_any(),
                    self.title
                )
            })
        })
    }

    /// The write that updates `fleetup.io/admitted`. It must be sent before the upgrade annotation is removed.
    pub fn record_admission<K: Object>(&self, workload: &K) -> Option<Write> {
        let before = recorded_images(workload.meta());
        let mut after = before.clone();
        for container in self.containers().filter(|container| !container.is_held_back) {
            let TemplateContainer { name, image: written, admitted_image, .. } = container;
            let is_recognizable = self.is_wanted_for(container, admitted_image, &self.tag_version(written))
                && image::short_repository(admitted_image) == image::short_repository(written);
            if is_recognizable || written == admitted_image {
                after.remove(name);
            } else if after.get(name).is_none_or(|entry| entry.image != *admitted_image) {
                after.insert(name.clone(), AdmittedImage { written: written.clone(), image: admitted_image.clone() });
            }
        }
        if after == before {
            return None;
        }
        let annotation = (!after.is_empty()).then(|| json!(after).to_string());
        let body = json!({"metadata": {"annotations": {ADMITTED_ANNOTATION: annotation}}});
        Some(Write::patch(workload, body, "record how admission changed the image".into()))
    }

    /// If an upgrade to `to` would drop an image's digest, uses a dry run to find out whether admission adds a digest
    /// again. If admission does not, [`Self::blockers`] blocks the upgrade.
    pub async fn check_digest_pinning<K: Object>(
        &mut self,
        workload: &K,
        to: &Version,
        client: &Client,
    ) -> Result<(), ApiError> {
        let losing_digest: Vec<_> = self
            .containers()
            .filter(|container| container.is_pinned && !self.is_wanted_for(container, &container.image, to))
            .map(|container| container.name.clone())
            .collect();
        if losing_digest.is_empty() || self.may_unpin || self.pins_images || to.digest().is_some() {
            return Ok(());
        }
        let template = self.template_patch(&self.plan(to, &self.main.image, None), PlanDirection::Forward);
        let mut body = json!({"spec": {"template": template}});
        if K::kind(&()) == "CronJob" {
            body = json!({"spec": {"jobTemplate": body}});
        }
        let write = Write::patch(workload, body, String::new());
        let blocker = |detail: &str| {
            let message = format!(
                "{} runs {}, and {to} has no digest{detail}; set `pin: true`, write the version as {to}@sha256:…, or set `unpin: true`",
                self.title, self.main.admitted_image
            );
            Wait::new(Reason::Invalid, message)
        };
        self.lost_digest_blocker = match Box::pin(write.dry_run(client)).await {
            Ok(admitted) if has_digests(&admitted, &losing_digest) => None,
            Ok(_) => Some(blocker("")),
            Err(error) => match error.kind {
                ErrorKind::Unavailable | ErrorKind::Unauthorized => return Err(error),
                ErrorKind::Refused => Some(blocker(&format!(" (a dry run says: {error})"))),
                _ => Some(error.wait()),
            },
        };
        Ok(())
    }
}

/// Whether the named containers have images with digests in the workload's template.
fn has_digests(workload: &Value, names: &[String]) -> bool {
    let workload = workload["spec"].get("jobTemplate").unwrap_or(workload);
    let spec = PodSpec::deserialize(&workload["spec"]["template"]["spec"]).ok();
    let named: Vec<_> = all_containers(spec.as_ref())
        .map(|(_, _, container)| container)
        .filter(|container| names.contains(&container.name))
        .collect();
    !named.is_empty() && named.iter().all(|container| container.image.as_deref().and_then(image::digest).is_some())
}
