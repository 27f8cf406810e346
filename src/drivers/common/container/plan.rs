//! The images that an attempt writes, and those that it puts back.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageChange {
    pub container: String,
    pub previous_image: String,
    pub image: String,
}

impl ImageChange {
    /// The image that a move in this direction leaves, and the one that it writes.
    pub fn direction(&self, back: bool) -> (&str, &str) {
        if back { (&self.image, &self.previous_image) } else { (&self.previous_image, &self.image) }
    }
}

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

    /// `set container cart to shop/cart:1.1.0`, for the event log.
    pub fn describe(&self, back: bool) -> String {
        let each = self.changes().map(|it| format!("container {} to {}", it.container, it.direction(back).1));
        format!("set {}", each.collect::<Vec<_>>().join(", and "))
    }
}
