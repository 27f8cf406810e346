//! The stored plan of an attempt on an app: the plans of its workloads, in the order in which they move.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::workload::AppWorkload;
use crate::{
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    drivers::common::{
        container::{ImageChange, ImagePlan},
        image,
    },
};

/// The plan of an attempt on an app.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AppPlan {
    pub purpose: PlanPurpose,
    pub workloads: Vec<WorkloadPlan>,
}

/// Where a plan takes the workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PlanPurpose {
    /// Every workload goes to a new version.
    Upgrade,
    /// Every workload goes to a version that the app ran before.
    Return,
    /// Each workload that the last upgrade changed goes to its own previous images. The others are not in the plan.
    Undo,
}

/// The part of a plan that is about one workload.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadPlan {
    /// Such as `deployment/api`.
    pub id: String,
    pub uid: String,
    /// False for a workload that has its images already, and is only verified.
    pub needs_write: bool,
    /// The images that the workload had when the plan was made.
    pub found: Vec<String>,
    pub images: ImagePlan,
    /// The rest of the plan that the workload's own driver makes, such as a StatefulSet's update strategy.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    details: Map<String, Value>,
}

impl WorkloadPlan {
    /// `saved_plan` is in the form that the workload's own driver gives it.
    pub fn new(workload: &AppWorkload, saved_plan: &Value, needs_write: bool) -> Result<Self, Wait> {
        let images = ImagePlan::deserialize(saved_plan).map_err(|error| {
            Wait::new(Reason::Invalid, format!("the plan for {} cannot be read: {error}", workload.title))
        })?;
        let image_keys = json!(images);
        let mut details = saved_plan.as_object().cloned().unwrap_or_default();
        details.retain(|key, _| image_keys.get(key).is_none());
        let id = workload.id.clone();
        Ok(Self { id, uid: workload.uid().to_owned(), needs_write, found: workload.images(), images, details })
    }

    /// The plan in the form that the workload's own driver reads.
    pub fn saved_plan(&self) -> Value {
        let mut plan = Value::Object(self.details.clone());
        json_patch::merge(&mut plan, &json!(self.images));
        plan
    }
}

impl AppPlan {
    pub fn entry_for(&self, workload: &AppWorkload) -> Option<&WorkloadPlan> {
        self.workloads.iter().find(|entry| entry.uid == workload.uid())
    }

    /// The workload's images before and after this plan. A workload that has joined the app since, and runs an image
    /// that the plan writes, gets the image which that write replaces as its previous image.
    pub fn images_of(&self, workload: &AppWorkload) -> ImagePlan {
        if let Some(entry) = self.entry_for(workload) {
            return entry.images.clone();
        }
        map_changes(&workload.containers().current_images(), |current| {
            let is_source = |change: &&ImageChange| {
                change.previous_image != change.image
                    && image::short_repository(&change.image) == image::short_repository(&current.image)
                    && image::is_equivalent(&current.image, &change.image)
            };
            let source = self.workloads.iter().flat_map(|entry| entry.images.changes()).find(is_source);
            ImageChange { previous_image: source.unwrap_or(current).previous_image.clone(), ..current.clone() }
        })
    }
}

/// The version that a workload runs before `images` are written. `None` if no image changes.
pub fn previous_version(workload: &AppWorkload, images: &ImagePlan, to: &Version) -> Option<Version> {
    let change = images.changes().find(|change| change.previous_image != change.image)?;
    Some(workload.containers().version(&change.previous_image, &[to]))
}

/// The plan that undoes `images`.
pub fn reversed(images: &ImagePlan) -> ImagePlan {
    map_changes(images, |change| ImageChange {
        container: change.container.clone(),
        previous_image: change.image.clone(),
        image: change.previous_image.clone(),
    })
}

fn map_changes(images: &ImagePlan, map: impl Fn(&ImageChange) -> ImageChange) -> ImagePlan {
    ImagePlan { main: map(&images.main), others: images.others.iter().map(map).collect() }
}
