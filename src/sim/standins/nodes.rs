//! The nodes of a cluster whose Kubernetes is upgraded. No pods run on these nodes.

use serde_json::{Value, json};

use crate::{
    drivers::common::nodes::CONTROL_PLANE_LABEL,
    sim::remote::{JsonApi, text},
};

pub const SERVER: &str = "server-1";
pub const AGENTS: [&str; 2] = ["agent-1", "agent-2"];

pub fn status(version: &str) -> Value {
    json!({"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"kubeletVersion": version}})
}

pub fn version(node: &Value) -> &str {
    text(&node["status"]["nodeInfo"]["kubeletVersion"])
}

pub fn is_server(node: &Value) -> bool {
    node["metadata"]["labels"][CONTROL_PLANE_LABEL].is_string()
}

pub async fn install(nodes: &JsonApi, version: &str, annotations: Value) -> kube::Result<()> {
    for name in [SERVER].into_iter().chain(AGENTS) {
        let mut labels = if name == SERVER { json!({CONTROL_PLANE_LABEL: "true"}) } else { json!({}) };
        labels["kubernetes.io/hostname"] = name.into();
        nodes
            .create(
                name,
                json!({"metadata": {"labels": labels, "annotations": annotations}, "status": status(version)}),
            )
            .await?;
    }
    Ok(())
}

pub async fn set_version(nodes: &JsonApi, name: &str, version: &str) -> kube::Result<()> {
    nodes.patch_status(name, status(version)).await
}
