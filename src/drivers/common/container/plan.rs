//! The images that an attempt writes, and the images that a rollback restores.

use serde::{Deserialize, Serialize};

use crate::drivers::{AttemptContext, common::annotations::UpgradeAnnotation};

/// Whether a write sets a plan's new images or its previous images.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlanDirection {
    Forward,
    Rollback,
}

impl PlanDirection {
    pub fn of(context: &AttemptContext<'_>) -> Self {
        if context.is_rollback { Self::Rollback } else { Self::Forward }
    }

    /// The direction of the last write of the annotation's attempt, if that is known.
    pub fn last_written<P>(upgrade: &UpgradeAnnotation<P>) -> Option<Self> {
        Some(if upgrade.wrote_previous_images()? { Self::Rollback } else { Self::Forward })
    }
}

/// The image of one container before and after an upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageChange {
    pub container: String,
    pub previous_image: String,
    pub image: String,
}

impl ImageChange {
    /// The image that a write in this direction sets.
    pub fn written(&self, direction: PlanDirection) -> &str {
        match direction {
            PlanDirection::Forward => &self.image,
            PlanDirection::Rollback => &self.previous_image,
        }
    }

    /// The image that a write in this direction replaces.
    pub fn replaced(&self, direction: PlanDirection) -> &str {
        match direction {
            PlanDirection::Forward => &self.previous_image,
            PlanDirection::Rollback => &self.image,
        }
    }
}

/// The image changes of one upgrade: the main container's, and those of the containers that are upgraded with it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePlan {
    #[serde(flatten)]
    pub main: ImageChange,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<ImageChange>,
}

impl ImagePlan {
    pub fn changes(&self) -> impl Iterator<Item = &ImageChange> {
        [&self.main].into_iter().chain(&self.others)
    }

    pub fn change_for(&self, container: &str) -> Option<&ImageChange> {
        self.changes().find(|change| change.container == container)
    }

    /// The write's description, such as `set container cart to shop/cart:1.1.0`.
    pub fn describe(&self, direction: PlanDirection) -> String {
        let changes =
            self.changes().map(|change| format!("container {} to {}", change.container, change.written(direction)));
        format!("set {}", changes.collect::<Vec<_>>().join(", and "))
    }
}
