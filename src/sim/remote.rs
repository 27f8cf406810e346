//! Objects of any kind as plain JSON, for stand-in operators and for tests.

use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{
    Api, Client,
    api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, ListParams, Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Faults, kinds::ResourceKind};

const AFTER_ERROR: Duration = Duration::from_millis(100);

/// The objects of one kind, in one namespace or in all.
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

    /// Null if there is none.
    pub async fn get(&self, name: &str) -> kube::Result<Value> {
        Ok(json!(self.api.get_opt(name).await?))
    }

    pub async fn list(&self) -> kube::Result<Vec<Value>> {
        Ok(self.api.list(&ListParams::default()).await?.into_iter().map(|object| json!(object)).collect())
    }

    /// With its status, if it has one.
    pub async fn create(&self, name: &str, mut object: Value) -> kube::Result<()> {
        let status = object["status"].take();
        let given = json!({"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": {"name": name}, "status": null});
        json_patch::merge(&mut object, &given);
        let object = serde_json::from_value(object).map_err(kube::Error::SerdeError)?;
        self.api.create(&PostParams::default(), &object).await?;
        if status.is_null() { Ok(()) } else { self.patch_status(name, status).await }
    }

    pub async fn patch(&self, name: &str, patch: Value) -> kube::Result<()> {
        self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map(drop)
    }

    pub async fn patch_status(&self, name: &str, status: Value) -> kube::Result<()> {
        self.api.patch_status(name, &PatchParams::default(), &Patch::Merge(json!({"status": status}))).await.map(drop)
    }

    /// Writes it if it differs, unless the object has changed since it was read. True if it did.
    pub async fn set_status(&self, object: &Value, status: Value) -> kube::Result<bool> {
        let mut merged = object["status"].clone();
        json_patch::merge(&mut merged, &status);
        if merged == object["status"] {
            return Ok(false);
        }
        // A merge patch would drop the nulls in lists, some of which a schema requires.
        let mut whole: DynamicObject = serde_json::from_value(object.clone()).map_err(kube::Error::SerdeError)?;
        whole.data["status"] = merged;
        self.api.replace_status(name(object), &PostParams::default(), &whole).await.map(|_| true)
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

/// Sets one of a status's conditions. Its time moves only when it turns.
pub fn set_condition(status: &mut Value, kind: &str, holds: bool, reason: &str, message: &str) {
    let (mut all, truth): (Vec<_>, _) =
        (items(&status["conditions"]).cloned().collect(), if holds { "True" } else { "False" });
    let kept =
        all.iter().find(|it| it["type"] == kind && it["status"] == truth).map(|it| it["lastTransitionTime"].clone());
    let since = kept.unwrap_or_else(|| now().into());
    all.retain(|it| it["type"] != kind);
    all.push(json!({"type": kind, "status": truth, "reason": reason, "message": message, "lastTransitionTime": since}));
    all.sort_by(|a, b| text(&a["type"]).cmp(text(&b["type"])));
    status["conditions"] = all.into();
}

/// A stand-in operator.
pub trait Reconcile {
    /// Takes one step. True if there may be another.
    fn reconcile(&self, faults: &Faults) -> impl Future<Output = kube::Result<bool>> + Send;
}

/// Reconciles whenever one of `watched` or the faults change, and pauses between steps. It never returns.
pub async fn run_operator(operator: impl Reconcile, watched: &[JsonApi], mut faults: watch::Receiver<Faults>) {
    let changes =
        |remote: &JsonApi| watcher(remote.api.clone(), watcher::Config::default()).default_backoff().map(drop).boxed();
    let mut changes = stream::select_all(watched.iter().map(changes)).ready_chunks(1024);
    loop {
        let now = faults.borrow_and_update().clone();
        match if now.stalled { Ok(false) } else { operator.reconcile(&now).await } {
            Ok(true) => tokio::time::sleep(Duration::from_millis(now.pod_start_ms.into()) / 4).await,
            Err(error) => {
                tracing::debug!(%error, "a stand-in tries again");
                tokio::time::sleep(AFTER_ERROR).await
            }
            Ok(false) => tokio::select! {
                _ = changes.next() => {}
                Ok(()) = faults.changed() => {}
            },
        }
    }
}
