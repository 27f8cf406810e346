//! The writes to an app's workloads, and the record of which workloads an attempt has written to.
//!
//! A workload's annotation shows a write too, but a tool that replaces the object removes it. Without the record,
//! fleetup would write again, and fight that tool.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{kinds::AppKind, workload::AppWorkload};
use crate::{
    clients::Clients,
    domain::upgrade::attempt::EffectResults,
    drivers::{Effect, common::container::PlanDirection},
    k8s::{error::ApiError, write::Write},
};

/// The stored result of the write that sets a workload's images.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ImageWriteRecord {
    /// Such as `deployment/api`.
    workload: String,
    pub uid: String,
    /// The resourceVersion that the write replaced. A watch that still shows it has yet to show the write.
    pub replaced_resource_version: Option<String>,
}

fn result_key(workload: &AppWorkload, direction: PlanDirection) -> String {
    match direction {
        PlanDirection::Forward => format!("upgrade {}", workload.id),
        PlanDirection::Rollback => format!("rollback {}", workload.id),
    }
}

impl ImageWriteRecord {
    /// The record for the workload, or for an earlier workload of the same name.
    pub fn find(results: &EffectResults, workload: &AppWorkload, direction: PlanDirection) -> Option<Self> {
        Self::deserialize(results.get(&result_key(workload, direction))?).ok()
    }
}

/// The kind, the name and the UID of each workload that the attempt has written to.
pub fn written_workloads(results: &EffectResults) -> Vec<(AppKind, String, String)> {
    let parse = |value: &Value| {
        let record = ImageWriteRecord::deserialize(value).ok()?;
        let (kind, name) = record.workload.split_once('/')?;
        Some((kind.parse().ok()?, name.to_owned(), record.uid))
    };
    results.values().filter_map(parse).collect()
}

/// An effect of a workload's own driver, with the workload's name in its description.
#[derive(Debug)]
pub struct WorkloadEffect {
    effect: Box<dyn Effect>,
    description: String,
    /// The key and the value of the result to store.
    record: Option<(String, ImageWriteRecord)>,
}

impl WorkloadEffect {
    pub fn new(workload: &AppWorkload, effect: Box<dyn Effect>) -> Self {
        Self { description: format!("{}: {}", workload.title, effect.description()), effect, record: None }
    }

    /// The write that sets the workload's images, whose success is stored with the attempt.
    pub fn recorded(workload: &AppWorkload, effect: Box<dyn Effect>, direction: PlanDirection) -> Self {
        let record = ImageWriteRecord {
            workload: workload.id.clone(),
            uid: workload.uid().to_owned(),
            replaced_resource_version: workload.object.metadata().resource_version.clone(),
        };
        Self { record: Some((result_key(workload, direction), record)), ..Self::new(workload, effect) }
    }
}

#[async_trait(?Send)]
impl Effect for WorkloadEffect {
    fn description(&self) -> &str {
        &self.description
    }

    fn idempotency_key(&self) -> String {
        self.effect.idempotency_key()
    }

    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError> {
        let response = self.effect.send(clients).await?;
        Ok(self.record.as_ref().map_or(response, |(_, record)| json!(record)))
    }

    fn result_key(&self) -> Option<&str> {
        self.record.as_ref().map(|(key, _)| key.as_str())
    }

    fn as_kubernetes_write(&self) -> Option<&Write> {
        self.effect.as_kubernetes_write()
    }
}
