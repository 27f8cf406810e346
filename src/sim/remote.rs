//! Reads and writes objects of any kind as plain JSON, for stand-in operators and for tests.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Faults, kinds::ResourceKind};

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// A client for the objects of one kind, in one namespace or in all namespaces.
#[derive(Clone)]
pub struct JsonApi {
    api: Api<DynamicObject>,
    kind: &'static ResourceKind,
}

impl JsonApi {
    pub fn new(client: &Client, kind: &'static ResourceKind, namespace: &str) -> Self {
        let (group, version) = kind.api_version.split_once('/').unwrap_or(("", kind.api_version));
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind.name), kind.plural);
        let api = match namespace {
            "" => Api::all_with(client.clone(), &resource),
            _ => Api::namespaced_with(client.clone(), namespace, &resource),
        };
        Self { api, kind }
    }

    /// Returns the object, or `Value::Null` if it does not exist.
    pub async fn get(&self, name: &str) -> kube::Result<Value> {
        Ok(json!(self.api.get_opt(name).await?))
    }

    pub async fn list(&self) -> kube::Result<Vec<Value>> {
        Ok(self.api.list(&ListParams::default()).await?.into_iter().map(|object| json!(object)).collect())
    }

    /// Creates the object, and then writes its status if it has a status.
    pub async fn create(&self, name: &str, mut object: Value) -> kube::Result<()> {
        let status = object["status"].take();
        let identity = json!({"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": {"name": name}, "status": null});
        json_patch::merge(&mut object, &identity);
        let object = DynamicObject::deserialize(&object).map_err(kube::Error::SerdeError)?;
        self.api.create(&PostParams::default(), &object).await?;
        if status.is_null() { Ok(()) } else { self.patch_status(name, status).await }
    }

    pub async fn patch(&self, name: &str, patch: Value) -> kube::Result<()> {
        self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn patch_status(&self, name: &str, status: Value) -> kube::Result<()> {
        self.api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await.map(drop)
    }

    /// Merges `status` into the object's status, and returns whether that needed a write. Fails if the object has
    /// changed since it was read.
    pub async fn set_status(&self, object: &Value, status: Value) -> kube::Result<bool> {
        let mut merged = object["status"].clone();
        json_patch::merge(&mut merged, &status);
        if merged == object["status"] {
            return Ok(false);
        }
        // A merge patch would drop the nulls in lists, some of which a schema requires.
        let mut updated = DynamicObject::deserialize(object).map_err(kube::Error::SerdeError)?;
        updated.data["status"] = merged;
        self.api.replace_status(name(object), &PostParams::default(), &updated).await.map(|_| true)
    }

    pub async fn delete(&self, name: &str) -> kube::Result<()> {
        self.api.delete(name, &DeleteParams::background().grace_period(0)).await.map(drop)
    }
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub fn now() -> String {
    format!("{:.0}", Timestamp::now())
}

pub fn is_true(status: &Value, kind: &str) -> bool {
    items(&status["conditions"]).any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// Sets one of a status's conditions. The transition time changes only when the condition's status does.
pub fn set_condition(status: &mut Value, kind: &str, is_met: bool, reason: &str, message: &str) {
    let mut conditions: Vec<_> = items(&status["conditions"]).cloned().collect();
    let value = if is_met { "True" } else { "False" };
    let unchanged = conditions.iter().find(|condition| condition["type"] == kind && condition["status"] == value);
    let since = unchanged.map_or_else(|| now().into(), |condition| condition["lastTransitionTime"].clone());
    conditions.retain(|condition| condition["type"] != kind);
    conditions.push(
        json!({"type": kind, "status": value, "reason": reason, "message": message, "lastTransitionTime": since}),
    );
    conditions.sort_by(|a, b| text(&a["type"]).cmp(text(&b["type"])));
    status["conditions"] = conditions.into();
}

/// A stand-in operator.
pub trait Reconcile {
    /// Takes one step. Returns whether there may be more to do.
    fn reconcile(&self, faults: &Faults) -> impl Future<Output = kube::Result<bool>> + Send;
}

/// Runs an operator forever: reconciles whenever a watched object or the faults change, and pauses between steps.
pub async fn run_operator(operator: impl Reconcile, watched: &[JsonApi], mut faults: watch::Receiver<Faults>) {
    let changes =
        |remote: &JsonApi| watcher(remote.api.clone(), watcher::Config::default()).default_backoff().map(drop).boxed();
    let mut changes = stream::select_all(watched.iter().map(changes)).ready_chunks(1024);
    loop {
        let current = faults.borrow_and_update().clone();
        let result = if current.stalled { Ok(false) } else { operator.reconcile(&current).await };
        match result {
            Ok(true) => tokio::time::sleep(Duration::from_millis(current.pod_start_ms.into()) / 4).await,
            Err(error) => {
                tracing::debug!(%error, "a stand-in operator failed to reconcile, and will retry");
                tokio::time::sleep(RETRY_DELAY).await
            }
            Ok(false) => tokio::select! {
                _ = changes.next() => {}
                Ok(()) = faults.changed() => {}
            },
        }
    }
}
