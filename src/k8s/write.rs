//! The Kubernetes writes that a driver can ask for. Each has a precondition, so a late or repeated write does no harm.

use http::header::CONTENT_TYPE;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DeleteParams, EvictParams, Patch, PatchParams, PostParams, Preconditions, PropagationPolicy},
};
use serde_json::{Value, json};

use super::{
    MANAGER,
    client::Client,
    connect::kubeconfig::Endpoint,
    error::ApiError,
    read::{Object, any_api, in_namespace},
};

/// One write to an API server, built now and sent later.
#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    /// What the write does, for the history.
    pub description: String,
    address: ObjectAddress,
    request: WriteRequest,
    /// Set if the write goes to a different cluster than the target's.
    peer: Option<Box<Endpoint>>,
}

/// The kind, namespace and name of an object.
#[derive(Clone, Debug, PartialEq)]
pub struct ObjectAddress {
    pub resource: ApiResource,
    pub namespace: String,
    pub name: String,
}

/// The verb and the body of a write.
#[derive(Clone, Debug, PartialEq)]
enum WriteRequest {
    Create(Value),
    Patch(Patch<Value>),
    JsonPatch(Value),
    Evict { uid: Option<String> },
    Delete { uid: Option<String>, grace_seconds: Option<u32> },
    DeleteIfUnchanged(Box<DeleteParams>),
}

impl ObjectAddress {
    pub fn new<K: Object>(namespace: &str, name: &str) -> Self {
        Self { resource: ApiResource::erase::<K>(&()), namespace: namespace.to_owned(), name: name.to_owned() }
    }

    fn of_dynamic(resource: &ApiResource, object: &impl ResourceExt) -> Self {
        Self { resource: resource.clone(), namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }

    fn of<K: Object>(object: &K) -> Self {
        Self::new::<K>(&object.namespace().unwrap_or_default(), &object.name_any())
    }
}

fn with_resource_version(mut body: Value, object: &impl ResourceExt) -> Value {
    body["metadata"]["resourceVersion"] = json!(object.resource_version());
    body
}

impl Write {
    fn new(address: ObjectAddress, description: String, request: WriteRequest) -> Self {
        Self { description, address, request, peer: None }
    }

    /// A strategic merge patch that lands only on the object as it was read.
    pub fn patch<K: Object>(object: &K, body: Value, description: String) -> Self {
        Self::new(
            ObjectAddress::of(object),
            description,
            WriteRequest::Patch(Patch::Strategic(with_resource_version(body, object))),
        )
    }

    /// Like [`Self::patch`], but a JSON merge patch, since custom resources accept no strategic merge patch.
    pub fn merge<K: Object>(object: &K, body: Value, description: String) -> Self {
        Self::new(
            ObjectAddress::of(object),
            description,
            WriteRequest::Patch(Patch::Merge(with_resource_version(body, object))),
        )
    }

    /// Sets fields, each named by a JSON pointer, unless the spec has changed since the object was read. Unlike
    /// [`Self::patch`], this write lands however often a busy controller writes the status.
    pub fn set_fields<K: Object>(object: &K, fields: Vec<(String, Value)>, description: String) -> Self {
        let mut operations = vec![
            json!({"op": "test", "path": "/metadata/uid", "value": object.uid()}),
            json!({"op": "test", "path": "/metadata/generation", "value": object.meta().generation}),
        ];
        operations.extend(fields.into_iter().map(|(path, value)| json!({"op": "add", "path": path, "value": value})));
        Self::new(ObjectAddress::of(object), description, WriteRequest::JsonPatch(operations.into()))
    }

    /// [`Self::merge`] for a kind that is known only at run time.
    pub fn merge_dynamic(resource: &ApiResource, object: &impl ResourceExt, body: Value, description: String) -> Self {
        Self::new(
            ObjectAddress::of_dynamic(resource, object),
            description,
            WriteRequest::Patch(Patch::Merge(with_resource_version(body, object))),
        )
    }

    /// Deletes an object, such as an upgrade request, unless its controller has changed it since it was read.
    pub fn delete_if_unchanged(resource: &ApiResource, object: &impl ResourceExt, description: String) -> Self {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: object.uid(), resource_version: object.resource_version() });
        Self::new(
            ObjectAddress::of_dynamic(resource, object),
            description,
            WriteRequest::DeleteIfUnchanged(Box::new(params)),
        )
    }

    /// Creates an object. The precondition is that no object has the name yet.
    pub fn create(address: ObjectAddress, mut body: Value, description: String) -> Self {
        let ObjectAddress { resource, name, .. } = &address;
        json_patch::merge(
            &mut body,
            &json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": {"name": name}}),
        );
        Self::new(address, description, WriteRequest::Create(body))
    }

    /// Evicts the pod that has this UID.
    pub fn evict(pod: &Pod, description: String) -> Self {
        Self::new(ObjectAddress::of(pod), description, WriteRequest::Evict { uid: pod.uid() })
    }

    pub fn is_eviction(&self) -> bool {
        matches!(self.request, WriteRequest::Evict { .. })
    }

    /// Deletes the object that has this UID. Unlike an eviction, a delete ignores disruption budgets.
    pub fn delete<K: Object>(object: &K, description: String) -> Self {
        Self::new(
            ObjectAddress::of(object),
            description,
            WriteRequest::Delete { uid: object.uid(), grace_seconds: None },
        )
    }

    /// Deletes a pod without waiting for its kubelet.
    pub fn delete_now(pod: &Pod, description: String) -> Self {
        Self::new(ObjectAddress::of(pod), description, WriteRequest::Delete { uid: pod.uid(), grace_seconds: Some(0) })
    }

    /// Sends the write to another cluster, such as the target's management cluster.
    pub fn in_cluster(self, peer: &Endpoint) -> Self {
        Self { peer: Some(Box::new(peer.clone())), ..self }
    }

    /// The kind and the name of the object that is written.
    pub fn object(&self) -> (&str, &str) {
        (&self.address.resource.kind, &self.address.name)
    }

    /// The URL path of the list that holds the written object.
    pub fn list_path(&self, client: &Client) -> String {
        any_api(client.kube(), &self.address.resource, &self.address.namespace).resource_url().to_owned()
    }

    #[cfg(test)]
    pub(crate) fn body(&self) -> Option<&Value> {
        match &self.request {
            WriteRequest::Patch(Patch::Strategic(body) | Patch::Merge(body)) | WriteRequest::JsonPatch(body) => {
                Some(body)
            }
            _ => None,
        }
    }

    /// Sends the write as a dry run, without its resourceVersion. A patch returns the object as admission would leave
    /// it.
    pub async fn dry_run(&self, client: &Client) -> Result<Value, ApiError> {
        let mut request = self.request.clone();
        if let WriteRequest::Patch(Patch::Strategic(body) | Patch::Merge(body)) = &mut request {
            json_patch::merge(body, &json!({"metadata": {"resourceVersion": null}}));
        }
        request.send(&self.address, &self.destination(client).await?, true).await
    }

    async fn destination(&self, target_client: &Client) -> Result<Client, ApiError> {
        match &self.peer {
            Some(peer) => target_client.peer(peer).await,
            None => Ok(target_client.clone()),
        }
    }

    /// Sends the write. A merge patch returns the patched object, and any other write returns null.
    pub async fn send(&self, client: &Client) -> Result<Value, ApiError> {
        self.request.send(&self.address, &self.destination(client).await?, false).await
    }
}

impl WriteRequest {
    async fn send(&self, address: &ObjectAddress, client: &Client, dry_run: bool) -> Result<Value, ApiError> {
        let ObjectAddress { resource, namespace, name } = address;
        let api = any_api(client.kube(), resource, namespace);
        let object = format!("{} {name}{}", resource.kind, in_namespace(namespace));
        let query = format!("fieldManager={MANAGER}{}", if dry_run { "&dryRun=All" } else { "" });
        // Names are reused, so only the UID says which object is meant.
        let delete_params = |uid: &Option<String>| {
            let preconditions = Preconditions { uid: uid.clone(), resource_version: None };
            DeleteParams { dry_run, ..DeleteParams::default() }.preconditions(preconditions)
        };
        match self {
            Self::Create(body) => {
                // Without strict validation, a field that the schema lacks would be dropped silently.
                let request = http::Request::post(format!("{}?{query}&fieldValidation=Strict", api.resource_url()))
                    .header(CONTENT_TYPE, "application/json")
                    .body(body.to_string().into_bytes());
                let create = async { client.kube().request_text(request.map_err(kube::Error::HttpError)?).await };
                client.call("create", &object, create).await?;
            }
            Self::Patch(patch) => {
                let params = PatchParams { field_manager: Some(MANAGER.into()), dry_run, ..PatchParams::default() };
                return Ok(json!(client.call("patch", &object, api.patch(name, &params, patch)).await?));
            }
            Self::JsonPatch(operations) => {
                let request = http::Request::patch(format!("{}/{name}?{query}", api.resource_url()))
                    .header(CONTENT_TYPE, "application/json-patch+json")
                    .body(operations.to_string().into_bytes());
                let patch = async { client.kube().request_text(request.map_err(kube::Error::HttpError)?).await };
                client.call("patch", &object, patch).await?;
            }
            Self::Evict { uid } => {
                let post_options = PostParams { dry_run, ..PostParams::default() };
                let params = EvictParams { delete_options: Some(delete_params(uid)), post_options };
                let pods = Api::<Pod>::namespaced(client.kube(), namespace);
                // A dry run must not be counted among evictions.
                let verb = if dry_run { "dry_run_evict" } else { "evict" };
                client.call_as(verb, &format!("evict {object}"), pods.evict(name, &params)).await?;
            }
            Self::DeleteIfUnchanged(params) => {
                let params = DeleteParams { dry_run, ..DeleteParams::clone(params) };
                client.call("delete", &object, api.delete(name, &params)).await?;
            }
            Self::Delete { uid, grace_seconds } => {
                // A Job's default would leave its pods behind.
                let propagation_policy = Some(PropagationPolicy::Background);
                let params =
                    DeleteParams { grace_period_seconds: *grace_seconds, propagation_policy, ..delete_params(uid) };
                client.call("delete", &object, api.delete(name, &params)).await?;
            }
        }
        Ok(Value::Null)
    }
}
