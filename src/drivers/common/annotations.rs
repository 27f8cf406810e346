//! fleetup's annotations on a target. They outlive the store, and show whether a write was applied.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use super::error::TargetError;
use crate::{
    domain::{
        reconcile::target_status::FailureAnnotation,
        types::{
            names::{AttemptId, StoreId},
            version::Version,
        },
        upgrade::orphan::{OrphanEvidence, OrphanEvidenceKind},
    },
    drivers::AttemptContext,
};

pub const UPGRADE_ANNOTATION: &str = "fleetup.io/upgrade";
const FAILED_ANNOTATION: &str = "fleetup.io/failed";
/// The description of the write that removes the annotations after an attempt.
pub const REMOVE_ANNOTATIONS: &str = "remove fleetup's annotations";

/// One of fleetup's annotations does not hold the JSON that fleetup writes.
#[derive(Debug, thiserror::Error)]
#[error("the annotation {key} cannot be read ({source}); remove it")]
pub struct AnnotationError {
    key: &'static str,
    source: serde_json::Error,
}

/// The value of `fleetup.io/upgrade`, which stays on the target until the attempt's changes are cleaned up.
/// `P` is the driver's plan.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeAnnotation<P> {
    pub store: StoreId,
    pub attempt: AttemptId,
    pub started_at: Timestamp,
    #[serde(rename = "back")]
    pub is_rollback: bool,
    /// The driver's plan, which includes what a rollback needs.
    #[serde(rename = "saved")]
    pub plan: P,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
}

/// How fleetup keeps the old pods of a workload from being replaced after a failed upgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Hold {
    /// A StatefulSet's partition is set above every ordinal.
    Partition,
    /// The update strategy is `OnDelete`, and the template has the previous image again.
    OldTemplate {
        /// The user's update strategy. `None` if the driver's plan already stores the strategy.
        strategy: Option<Value>,
    },
    /// A Deployment is paused.
    Paused,
    /// The hold has ended, and is not applied again.
    Lifted,
}

impl<P> UpgradeAnnotation<P> {
    /// Whether the attempt's last write set the previous images. `None` after a hold is lifted, when that is unknown.
    pub fn wrote_previous_images(&self) -> Option<bool> {
        match self.hold {
            Some(Hold::Lifted) => None,
            Some(Hold::OldTemplate { .. }) => Some(true),
            _ => Some(self.is_rollback),
        }
    }

    /// An adopted attempt holds the target's Lease, so it also takes over the annotation that another attempt left.
    pub fn is_owned_by(&self, context: &AttemptContext<'_>) -> bool {
        self.attempt == *context.attempt || context.is_adopted
    }
}

/// The annotations `fleetup.io/upgrade` and `fleetup.io/failed` of one object. `P` is the driver's plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Annotations<P> {
    pub upgrade: Option<UpgradeAnnotation<P>>,
    /// The last failed version, by a key that the driver chooses, such as a container's name.
    pub failed: BTreeMap<String, FailureAnnotation>,
}

fn parse_annotation<T: DeserializeOwned>(
    metadata: &ObjectMeta,
    key: &'static str,
) -> Result<Option<T>, AnnotationError> {
    let Some(text) = metadata.annotations.as_ref().and_then(|annotations| annotations.get(key)) else {
        return Ok(None);
    };
    serde_json::from_str(text).map(Some).map_err(|source| AnnotationError { key, source })
}

impl<P: Clone + PartialEq + Serialize + DeserializeOwned> Annotations<P> {
    /// An unreadable annotation is an error, because it may hide a failed version or a rollback plan.
    pub fn parse(metadata: &ObjectMeta) -> Result<Self, AnnotationError> {
        Ok(Self {
            upgrade: parse_annotation(metadata, UPGRADE_ANNOTATION)?,
            failed: parse_annotation(metadata, FAILED_ANNOTATION)?.unwrap_or_default(),
        })
    }

    /// Like [`Self::parse`], with an error that names the target.
    pub fn of_target(metadata: &ObjectMeta, title: &str) -> Result<Self, TargetError> {
        Self::parse(metadata).map_err(|source| TargetError::InvalidAnnotation { title: title.to_owned(), source })
    }

    /// The evidence of an attempt that has not been cleaned up.
    pub fn orphan(&self) -> Option<OrphanEvidence> {
        let upgrade = self.upgrade.as_ref()?;
        let kind =
            if upgrade.is_rollback { OrphanEvidenceKind::RollbackAnnotation } else { OrphanEvidenceKind::Annotation };
        Some(OrphanEvidence { store: upgrade.store.clone(), kind, is_leased: false })
    }

    /// Whether the write that starts the attempt, in its current direction, was applied.
    pub fn records_start_of(&self, context: &AttemptContext<'_>) -> bool {
        self.upgrade
            .as_ref()
            .is_some_and(|upgrade| upgrade.attempt == *context.attempt && upgrade.is_rollback == context.is_rollback)
    }

    /// Whether `version` is recorded as failed under `key`.
    pub fn records_failure_of(&self, key: &str, version: &Version) -> bool {
        self.failed.get(key).is_some_and(|failure| failure.version == *version)
    }

    fn record_start(&mut self, context: &AttemptContext<'_>, plan: P) {
        self.upgrade = Some(UpgradeAnnotation {
            store: context.store.clone(),
            attempt: context.attempt.clone(),
            started_at: context.started_at,
            is_rollback: context.is_rollback,
            plan,
            hold: None,
        });
    }

    /// Records the attempt's version as failed under `key`, or removes that record if `failed` is false.
    pub fn set_failed(&mut self, key: &str, context: &AttemptContext<'_>, failed: bool) {
        if failed {
            let failure = FailureAnnotation {
                version: context.to.clone(),
                from: context.from.clone(),
                store: context.store.clone(),
                rollout: context.rollout.clone(),
                run: context.run,
            };
            self.failed.insert(key.to_owned(), failure);
        } else if self.records_failure_of(key, context.to) {
            self.failed.remove(key);
        }
    }

    /// The body and the description of the cleanup patch, for a driver that has only annotations to clean up.
    /// `None` if the annotations are already up to date.
    pub fn cleanup_patch(&self, key: &str, context: &AttemptContext<'_>, failed: bool) -> Option<(Value, String)> {
        let mut updated = self.clone();
        updated.set_failed(key, context, failed);
        // After a failure, a rollback still needs the plan.
        updated.upgrade.take_if(|upgrade| upgrade.is_owned_by(context) && (!failed || upgrade.is_rollback));
        if updated == *self {
            return None;
        }
        Some((json!({"metadata": {"annotations": updated.merge_patch()}}), cleanup_description(context, failed)))
    }

    /// The annotations for the write that starts the upgrade or the rollback.
    pub fn start_patch(&self, key: &str, context: &AttemptContext<'_>, plan: P) -> Value {
        let mut updated = self.clone();
        updated.record_start(context, plan);
        if context.is_rollback {
            updated.set_failed(key, context, true);
        }
        updated.merge_patch()
    }

    /// The annotations with the failure recorded, for the caller to add a hold to. `None` if this attempt must not
    /// hold the workload: the upgrade belongs to another attempt, is a rollback, or was held before.
    pub fn for_hold(&self, key: &str, context: &AttemptContext<'_>, plan: P) -> Option<Self> {
        let mut updated = self.clone();
        match &self.upgrade {
            Some(upgrade) if upgrade.attempt == *context.attempt => {
                if upgrade.is_rollback || upgrade.hold.is_some() {
                    return None;
                }
            }
            _ if context.is_adopted => updated.record_start(context, plan),
            _ => return None,
        }
        updated.set_failed(key, context, true);
        Some(updated)
    }

    /// The annotations that are set, as JSON pointers and values for a JSON patch to the object with `metadata`.
    pub fn json_patch_fields(&self, metadata: &ObjectMeta) -> Vec<(String, Value)> {
        let mut fields = Vec::new();
        if metadata.annotations.is_none() {
            fields.push(("/metadata/annotations".to_owned(), json!({})));
        }
        for (key, value) in self.merge_patch().as_object().into_iter().flatten() {
            if !value.is_null() {
                fields.push((format!("/metadata/annotations/{}", key.replace('/', "~1")), value.clone()));
            }
        }
        fields
    }

    /// The `metadata.annotations` of a merge patch. An annotation that is not set is null, which removes it.
    pub fn merge_patch(&self) -> Value {
        let upgrade = self.upgrade.as_ref().map(|upgrade| json!(upgrade).to_string());
        let failed = (!self.failed.is_empty()).then(|| json!(self.failed).to_string());
        json!({UPGRADE_ANNOTATION: upgrade, FAILED_ANNOTATION: failed})
    }
}

/// The description of a cleanup write that changes only annotations.
pub fn cleanup_description(context: &AttemptContext<'_>, failed: bool) -> String {
    if failed { format!("mark version {} as failed", context.to) } else { REMOVE_ANNOTATIONS.to_owned() }
}
