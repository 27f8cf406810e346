//! Admission webhooks change the images that fleetup writes: they add a digest, drop the tag, or swap the registry.

use std::{cmp::Ordering, collections::BTreeMap};

use k8s_openapi::api::core::v1::{Pod, PodSpec};
use kube::{ResourceExt, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{ContainerGroup, ImageChange, ImagePlan, TemplateContainer, containers};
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

/// Says what was written, where the image that admission has made of it no longer shows the version.
const ADMITTED: &str = "fleetup.io/admitted";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AdmittedImage {
    written: String,
    image: String,
}

/// By container. An annotation that cannot be read explains no image, and the next attempt replaces it.
pub fn recorded(metadata: &ObjectMeta) -> BTreeMap<String, AdmittedImage> {
    let text = metadata.annotations.as_ref().and_then(|annotations| annotations.get(ADMITTED));
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl TemplateContainer {
    /// Reads its image as what was written, if an earlier attempt has recorded that.
    pub(super) fn read_record(&mut self, recorded: &BTreeMap<String, AdmittedImage>) {
        let Some(AdmittedImage { written, .. }) = recorded.get(&self.name).filter(|it| it.image == self.admitted_image)
        else {
            return;
        };
        self.image = match (image::digest(written), image::digest(&self.admitted_image)) {
            (None, Some(digest)) => format!("{written}@{digest}"),
            _ => written.clone(),
        };
    }

    /// The same for the write of an attempt that has not ended. Admission leaves a field to the manager that set it.
    pub(super) fn read_as_written(&mut self, change: &ImageChange, back: bool) {
        let (leaving, written) = change.direction(back);
        let shows_version = match image::tag(&self.admitted_image) {
            Some(tag) => image::version(written).is_prefix_of(&tag.into()),
            None => image::digest(&self.admitted_image).is_some_and(|digest| image::digest(leaving) != Some(digest)),
        };
        let has_digest =
            image::digest(written).is_none_or(|digest| image::digest(&self.admitted_image) == Some(digest));
        if shows_version
            && has_digest
            && self.admitted_image != leaving
            && self.manager.as_deref().is_none_or(|it| it == MANAGER)
        {
            written.clone_into(&mut self.image);
        }
    }
}

/// Whether `found` shows that it is not the image `written`. `leaving` is the one that this has replaced.
fn contradicts(found: &str, written: &str, leaving: Option<&str>) -> bool {
    if let (Some(found), Some(written)) = (image::digest(found), image::digest(written)) {
        return found != written;
    }
    let (Some(tag), Some(wanted)) = (image::tag(found), image::tag(written)) else { return false };
    if tag != wanted && leaving.and_then(image::tag) == Some(tag) {
        return true;
    }
    let (tag, wanted) = (Version::from(tag), Version::from(wanted));
    !wanted.is_prefix_of(&tag) && wanted.order(&tag).is_some_and(Ordering::is_ne)
}

impl ContainerGroup {
    /// For a pod of the present revision: how admission has given it another version or another digest.
    /// `written` is the attempt's plan, and whether it goes back.
    pub fn swapped_image(&self, pod: &Pod, written: Option<(&ImagePlan, bool)>) -> Option<String> {
        self.containers().find_map(|container| {
            let (found, wanted) = (container.image_in(pod.spec.as_ref())?, &container.image);
            let leaving = written.and_then(|(plan, back)| Some(plan.change_for(&container.name)?.direction(back).0));
            let is_swapped = found != container.admitted_image && contradicts(found, wanted, leaving);
            is_swapped.then(|| {
                format!(
                    "admission has given pod {} of {} the image {found} in place of {wanted}",
                    pod.name_any(),
                    self.title
                )
            })
        })
    }

    /// The write that brings the record up to date. It has to come before the attempt's mark is removed.
    pub fn record_admission<K: Object>(&self, workload: &K) -> Option<Write> {
        let before = recorded(workload.meta());
        let mut after = before.clone();
        for container in self.containers().filter(|it| !it.is_held_back) {
            let TemplateContainer { name, image: written, admitted_image: stored, .. } = container;
            if self.is_wanted_in(container, stored, &self.tag_version(written)) || written == stored {
                after.remove(name);
            } else if after.get(name).is_none_or(|known| known.image != *stored) {
                after.insert(name.clone(), AdmittedImage { written: written.clone(), image: stored.clone() });
            }
        }
        let body =
            json!({"metadata": {"annotations": {ADMITTED: (!after.is_empty()).then(|| json!(after).to_string())}}});
        (after != before).then(|| Write::patch(workload, body, "record what admission has made of the image".into()))
    }

    /// Finds out by a dry run whether admission would pin the images again that a move to `to` takes the digest from.
    pub async fn check_digest_pinning<K: Object>(
        &mut self,
        workload: &K,
        to: &Version,
        client: &Client,
    ) -> Result<(), ApiError> {
        let is_unpinned = |it: &&TemplateContainer| it.is_pinned && !self.is_wanted_in(it, &it.image, to);
        let names: Vec<_> = self.containers().filter(is_unpinned).map(|it| it.name.clone()).collect();
        if names.is_empty() || self.may_unpin || to.digest().is_some() {
            return Ok(());
        }
        let template = self.template_patch(&self.plan(to, &self.main.image, None), false);
        let write = Write::patch(workload, json!({"spec": {"template": template}}), String::new());
        let unpinned = |more: String| {
            let message = format!(
                "{} runs {}, and {to} has no digest{more}; write the version as {to}@sha256:…, or set `unpin: true`",
                self.title, self.main.admitted_image
            );
            Some(Wait::new(Reason::Invalid, message))
        };
        self.lost_digest_blocker = match Box::pin(write.dry_run(client)).await {
            Ok(admitted) => {
                let spec = PodSpec::deserialize(&admitted["spec"]["template"]["spec"]).ok();
                let mut moved = containers(spec.as_ref()).filter(|(_, _, it)| names.contains(&it.name)).peekable();
                let is_pinned = moved.peek().is_some()
                    && moved.all(|(_, _, it)| it.image.as_deref().and_then(image::digest).is_some());
                if is_pinned { None } else { unpinned(String::new()) }
            }
            Err(error) => match error.kind {
                ErrorKind::Unavailable | ErrorKind::Unauthorized => return Err(error),
                ErrorKind::Refused => unpinned(format!(" (a dry run says: {error})")),
                _ => Some(error.wait()),
            },
        };
        Ok(())
    }
}
