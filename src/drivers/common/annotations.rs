//! Annotations on a target. They outlive the store, and tell whether a write has landed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{
    domain::{
        reconcile::target_status::FailureAnnotation,
        types::names::{AttemptId, StoreId},
        upgrade::orphan::{OrphanEvidence, OrphanEvidenceKind},
    },
    drivers::AttemptContext,
};

pub const UPGRADE_ANNOTATION: &str = "fleetup.io/upgrade";
const FAILED_ANNOTATION: &str = "fleetup.io/failed";

/// There for as long as a change of fleetup's is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeAnnotation<S> {
    pub store: StoreId,
    pub attempt: AttemptId,
    pub started_at: Timestamp,
    pub back: bool,
    /// The driver's plan and its undo.
    pub saved: S,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
}

/// How the old pods of a failed workload are kept from moving.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Hold {
    Partition,
    /// `OnDelete`, with the previous image in the template. `strategy` is the user's, unless the plan has that.
    OldTemplate {
        strategy: Option<Value>,
    },
    Paused,
    /// It has ended, and is not applied again.
    Lifted,
}

impl<S> UpgradeAnnotation<S> {
    /// Whether the last images that its attempt wrote were the previous ones. `None` once that is no longer known.
    pub fn wrote_previous_images(&self) -> Option<bool> {
        match self.hold {
            Some(Hold::Lifted) => None,
            Some(Hold::OldTemplate { .. }) => Some(true),
            _ => Some(self.back),
        }
    }

    /// Whoever holds the Lease also takes over what another attempt has left.
    pub fn is_owned_by(&self, goal: &AttemptContext<'_>) -> bool {
        self.attempt == *goal.attempt || goal.is_adopted
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Annotations<S> {
    pub upgrade: Option<UpgradeAnnotation<S>>,
    /// The last failed version of each part, such as a container.
    pub failed: BTreeMap<String, FailureAnnotation>,
}

impl<S: Serialize + DeserializeOwned> Annotations<S> {
    /// A mark that cannot be read may hide a failed version or an undo, so that is an error.
    pub fn read(metadata: &ObjectMeta) -> Result<Self, String> {
        fn parse<T: DeserializeOwned>(metadata: &ObjectMeta, key: &str) -> Result<Option<T>, String> {
            let text = metadata.annotations.as_ref().and_then(|annotations| annotations.get(key));
            text.map(|text| serde_json::from_str(text))
                .transpose()
                .map_err(|error| format!("the annotation {key} cannot be read ({error}); remove it"))
        }
        Ok(Self {
            upgrade: parse(metadata, UPGRADE_ANNOTATION)?,
            failed: parse(metadata, FAILED_ANNOTATION)?.unwrap_or_default(),
        })
    }

    pub fn orphan(&self) -> Option<OrphanEvidence> {
        let mark = self.upgrade.as_ref()?;
        Some(OrphanEvidence {
            store: mark.store.clone(),
            kind: if mark.back { OrphanEvidenceKind::RollbackAnnotation } else { OrphanEvidenceKind::Annotation },
            is_leased: false,
        })
    }

    pub fn records_start_of(&self, goal: &AttemptContext<'_>) -> bool {
        self.upgrade.as_ref().is_some_and(|mark| mark.attempt == *goal.attempt && mark.back == goal.is_rollback)
    }

    pub fn record_start(&mut self, goal: &AttemptContext<'_>, saved: S) {
        let (store, attempt) = (goal.store.clone(), goal.attempt.clone());
        self.upgrade = Some(UpgradeAnnotation {
            store,
            attempt,
            started_at: goal.started_at,
            back: goal.is_rollback,
            saved,
            hold: None,
        });
    }

    pub fn set_failed(&mut self, part: &str, goal: &AttemptContext<'_>, failed: bool) {
        if failed {
            let (store, rollout) = (goal.store.clone(), goal.rollout.clone());
            self.failed.insert(
                part.to_owned(),
                FailureAnnotation { version: goal.to.clone(), from: goal.from.clone(), store, rollout, run: goal.run },
            );
        } else if self.failed.get(part).is_some_and(|mark| mark.version == *goal.to) {
            self.failed.remove(part);
        }
    }

    /// For a driver whose marks are all that it has to put back: the body of the patch, and what it does.
    pub fn cleanup_patch(&self, part: &str, goal: &AttemptContext<'_>, failed: bool) -> Option<(Value, String)>
    where
        S: Clone + PartialEq,
    {
        let mut marks = self.clone();
        marks.set_failed(part, goal, failed);
        // After a failure, the undo is still needed.
        marks.upgrade.take_if(|mark| mark.is_owned_by(goal) && (!failed || mark.back));
        let description =
            if failed { format!("mark version {} as failed", goal.to) } else { "remove fleetup's marks".into() };
        (marks != *self).then(|| (json!({"metadata": {"annotations": marks.merge_patch()}}), description))
    }

    /// The annotations of the write that opens this direction.
    pub fn start_patch(&self, part: &str, goal: &AttemptContext<'_>, saved: S) -> Value
    where
        S: Clone,
    {
        let mut marks = self.clone();
        marks.record_start(goal, saved);
        if goal.is_rollback {
            marks.set_failed(part, goal, true);
        }
        marks.merge_patch()
    }

    /// The marks of a failure, for a hold to be recorded in. `None` if the move is not this attempt's to hold: it is
    /// another's, or a rollback, or was held before.
    pub fn for_hold(&self, part: &str, goal: &AttemptContext<'_>, saved: S) -> Option<Self>
    where
        S: Clone,
    {
        let mut marks = self.clone();
        match &self.upgrade {
            Some(mark) if mark.attempt == *goal.attempt && !mark.back && mark.hold.is_none() => {}
            Some(mark) if mark.attempt == *goal.attempt => return None,
            _ if goal.is_adopted => marks.record_start(goal, saved),
            _ => return None,
        }
        marks.set_failed(part, goal, true);
        Some(marks)
    }

    /// The marks that there are, as JSON pointers into an object with this metadata, and their values.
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

    /// The annotations of a merge patch, where null removes.
    pub fn merge_patch(&self) -> Value {
        let unfinished = self.upgrade.as_ref().map(|mark| json!(mark).to_string());
        let failed = (!self.failed.is_empty()).then(|| json!(self.failed).to_string());
        Value::Object(Map::from_iter([
            (UPGRADE_ANNOTATION.into(), json!(unfinished)),
            (FAILED_ANNOTATION.into(), json!(failed)),
        ]))
    }
}

/// The field manager that owns the field at `path`, in the notation of `managedFields`.
pub fn field_manager(metadata: &ObjectMeta, path: &[&str]) -> Option<String> {
    let owners = metadata.managed_fields.iter().flatten().filter(|entry| {
        entry.fields_v1.as_ref().and_then(|fields| path.iter().try_fold(&fields.0, |node, key| node.get(key))).is_some()
    });
    owners.max_by_key(|entry| entry.time.as_ref().map(|time| time.0))?.manager.clone()
}
