//! The writes that a driver can ask for. Each has a precondition, so a late or repeated one does no harm.

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, DynamicObject, EvictParams, Patch, PatchParams, Preconditions},
};
use serde_json::{Value, json};

use super::{MANAGER, client::Client, error::ApiError, reader::Object};

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// What it does, for the event log.
    pub description: String,
    namespace: String,
    name: String,
    request: Request,
}

#[derive(Clone, Debug, PartialEq)]
enum Request {
    Patch { resource: Box<ApiResource>, body: Value },
    Evict { uid: Option<String> },
    Delete { uid: Option<String> },
}

impl Write {
    fn to<K: Object>(object: &K, description: String, request: Request) -> Self {
        Self { description, namespace: object.namespace().unwrap_or_default(), name: object.name_any(), request }
    }

    /// A strategic merge patch that lands only on the object as it was read.
    pub fn patch<K: Object>(object: &K, mut body: Value, description: String) -> Self {
        body["metadata"]["resourceVersion"] = json!(object.resource_version());
        Self::to(object, description, Request::Patch { resource: Box::new(ApiResource::erase::<K>(&())), body })
    }

    pub fn evict(pod: &Pod, description: String) -> Self {
        Self::to(pod, description, Request::Evict { uid: pod.uid() })
    }

    /// Unlike an eviction, this ignores disruption budgets.
    pub fn delete(pod: &Pod, description: String) -> Self {
        Self::to(pod, description, Request::Delete { uid: pod.uid() })
    }

    #[cfg(test)]
    pub(crate) fn body(&self) -> Option<&Value> {
        if let Request::Patch { body, .. } = &self.request { Some(body) } else { None }
    }

    pub async fn send(&self, client: &Client) -> Result<(), ApiError> {
        let Self { namespace, name, request, .. } = self;
        let pods = Api::<Pod>::namespaced(client.kube(), namespace);
        let pod = format!("pod {namespace}/{name}");
        // Pod names are reused, so only the UID says which pod is meant.
        let only = |uid: &Option<String>| {
            DeleteParams::default().preconditions(Preconditions { uid: uid.clone(), resource_version: None })
        };
        match request {
            Request::Patch { resource, body } => {
                let api = Api::<DynamicObject>::namespaced_with(client.kube(), namespace, resource);
                let params = PatchParams { field_manager: Some(MANAGER.into()), ..PatchParams::default() };
                let object = format!("{} {namespace}/{name}", resource.kind);
                client.call("patch", &object, api.patch(name, &params, &Patch::Strategic(body))).await.map(drop)
            }
            Request::Evict { uid } => {
                let params = EvictParams { delete_options: Some(only(uid)), ..EvictParams::default() };
                client.call("evict", &pod, pods.evict(name, &params)).await.map(drop)
            }
            Request::Delete { uid } => client.call("delete", &pod, pods.delete(name, &only(uid))).await.map(drop),
        }
    }
}
