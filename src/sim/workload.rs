//! Ready-made objects to put into a cluster, simulated or real.

use std::fmt::Debug;

use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::StatefulSet, core::v1::Namespace},
};
use kube::{Api, Client, Resource, api::PostParams, runtime::wait::await_condition};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

/// Returns a StatefulSet whose only container has the set's name. The pods are bound to a node, so they terminate gracefully.
pub fn stateful_set(name: &str, image: &str, replicas: u32) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "replicas": replicas,
            "serviceName": name,
            "selector": {"matchLabels": {"app": name}},
            "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
            "template": {
                "metadata": {"labels": {"app": name}},
                "spec": {"nodeName": "node-1", "containers": [{"name": name, "image": image}]},
            },
        },
    })
}

pub fn disruption_budget(app: &str, max_unavailable: u32) -> Value {
    json!({"metadata": {"name": app}, "spec": {"maxUnavailable": max_unavailable, "selector": {"matchLabels": {"app": app}}}})
}

pub async fn namespace(client: &Client, name: &str) -> anyhow::Result<Namespace> {
    let object = Namespace::deserialize(&json!({"metadata": {"name": name}}))?;
    Ok(Api::all(client.clone()).create(&PostParams::default(), &object).await?)
}

pub async fn create<K>(client: &Client, namespace: &str, object: Value) -> anyhow::Result<K>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + Serialize + DeserializeOwned,
{
    let object = K::deserialize(&object)?;
    Ok(Api::namespaced(client.clone(), namespace).create(&PostParams::default(), &object).await?)
}

/// Creates a StatefulSet, and waits until all its pods are ready.
pub async fn deploy(client: &Client, namespace: &str, object: Value) -> anyhow::Result<()> {
    let set: StatefulSet = create(client, namespace, object).await?;
    let wanted = set.spec.and_then(|spec| spec.replicas);
    let is_ready = |set: Option<&StatefulSet>| set.and_then(|set| set.status.as_ref()?.ready_replicas) == wanted;
    await_condition(Api::namespaced(client.clone(), namespace), &set.metadata.name.unwrap_or_default(), is_ready)
        .await?;
    Ok(())
}
