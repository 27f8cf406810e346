//! Checks: health from outside the target, which gates the start and the end of an upgrade.

mod workloads;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    config::{
        scalars::{Parsed, choice},
        text::Mistake,
    },
    domain::health::Reading,
    k8s::{access::Permission, reader::Reader},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, strum::IntoStaticStr)]
#[serde(rename_all = "camelCase")]
#[strum(serialize_all = "camelCase")]
pub enum CheckSpec {
    /// DaemonSets, Deployments and StatefulSets that must be available.
    Workloads(workloads::WorkloadsCheck),
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::EnumString, strum::VariantNames,
)]
#[serde(from = "Parsed<When>", rename_all = "camelCase")]
#[strum(serialize_all = "camelCase", ascii_case_insensitive)]
pub enum When {
    Before,
    After,
}
choice!(When, "moment");

#[async_trait(?Send)]
pub trait Check {
    /// The component's name in `why` and in metrics.
    fn name(&self) -> &str;

    /// `None` means always.
    fn when(&self) -> Option<&[When]>;

    /// Finds what is wrong without a cluster. Templates may or may not have been filled in.
    fn validate(&self) -> Result<(), Mistake>;

    fn permissions(&self) -> Vec<Permission>;

    /// A failed read gives an unknown reading, never a healthy one.
    async fn read(&self, reader: &mut Reader) -> Reading;
}

impl CheckSpec {
    pub fn check(&self) -> &dyn Check {
        match self {
            Self::Workloads(check) => check,
        }
    }

    pub fn applies(&self, when: When) -> bool {
        self.check().when().is_none_or(|times| times.contains(&when))
    }
}
