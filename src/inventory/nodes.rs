//! The versions of a cluster's kubelets, and the cluster's distribution.

use std::collections::BTreeMap;

use super::list::{self, ListedMetadata};
use crate::{
    domain::types::wait::one_line,
    k8s::{client::Client, error::ApiError, resources::custom::nested_objects},
};

/// The text in an API server's version that names its distribution.
const VERSION_MARKS: [(&str, &str); 5] =
    [("-eks-", "eks"), ("-gke.", "gke"), ("+k3s", "k3s"), ("+rke2", "rke2"), ("+k0s", "k0s")];

/// The start of a node label that names a vendor whose version looks like upstream's. Only AKS has known dates.
const LABEL_MARKS: [(&str, &str); 6] = [
    ("kubernetes.azure.com/cluster", "aks"),
    ("doks.digitalocean.com/", "unknown"),
    ("oke.oraclecloud.com/", "unknown"),
    ("lke.linode.com/", "unknown"),
    ("k8s.scaleway.com/", "unknown"),
    ("microk8s.io/", "unknown"),
];

nested_objects! {
    /// A Node, with only the fields that the inventory reads.
    ListedNode { metadata: ListedMetadata, status: ListedNodeStatus }
    /// The `status` of a Node.
    ListedNodeStatus { node_info: ListedNodeInfo }
    /// What a kubelet reports about itself.
    ListedNodeInfo { kubelet_version: String, os_image: String }
}

/// What the nodes of a cluster have in common.
#[derive(Default)]
pub struct NodeSummary {
    pub kubelets: BTreeMap<String, u32>,
    distribution: Option<&'static str>,
}

pub async fn read(client: &Client) -> Result<NodeSummary, ApiError> {
    let mut summary = NodeSummary::default();
    list::for_each(client, "/api/v1/nodes", list::all_objects(), |node: ListedNode| {
        let ListedNodeInfo { kubelet_version, os_image } = node.status.node_info;
        if !kubelet_version.is_empty() {
            *summary.kubelets.entry(one_line(&kubelet_version)).or_default() += 1;
        }
        let has_label = |(start, _): &(&str, &str)| node.metadata.labels.keys().any(|key| key.starts_with(start));
        let by_label = LABEL_MARKS.into_iter().find(has_label).map(|(_, distribution)| distribution);
        summary.distribution = summary.distribution.or(by_label).or(os_image.starts_with("Talos").then_some("talos"));
    })
    .await?;
    Ok(summary)
}

/// Without the nodes, a version that looks like upstream's may be any vendor's.
pub fn distribution(server_version: &str, nodes: Option<&NodeSummary>) -> &'static str {
    if let Some((_, distribution)) = VERSION_MARKS.into_iter().find(|(mark, _)| server_version.contains(mark)) {
        return distribution;
    }
    match nodes {
        Some(NodeSummary { distribution: Some(distribution), .. }) => distribution,
        Some(_) if !server_version.contains(['-', '+']) => "kubernetes",
        Some(_) | None => "unknown",
    }
}
