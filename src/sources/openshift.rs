//! The source `openshift`: the update graph of one channel.

use std::{collections::HashSet, sync::Arc};

use serde::Deserialize;

use super::{Download, OpenShiftSource, SourceCredentials, error::SourceError};
use crate::domain::follow::{Listing, Release, UpdateGraph};

const DEFAULT_URL: &str = "https://api.openshift.com/api/upgrades_info/graph";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GraphDocument {
    nodes: Vec<GraphNode>,
    /// Pairs of indexes into `nodes`.
    edges: Vec<(usize, usize)>,
    conditional_edges: Option<Vec<ConditionalEdges>>,
}

#[derive(Deserialize)]
struct GraphNode {
    version: String,
    payload: Option<String>,
}

#[derive(Deserialize)]
struct ConditionalEdges {
    edges: Vec<ConditionalEdge>,
}

#[derive(Deserialize)]
struct ConditionalEdge {
    from: String,
    to: String,
}

pub(super) fn graph_url(source: &OpenShiftSource) -> &str {
    source.url.as_deref().unwrap_or(DEFAULT_URL)
}

pub async fn read(source: &OpenShiftSource, credentials: &SourceCredentials) -> Result<Listing, SourceError> {
    let mut download = Download { accept: "application/json", ..Download::new(graph_url(source), credentials)? };
    let arch = source.arch.as_deref().unwrap_or("amd64");
    download.url.query_pairs_mut().append_pair("channel", &source.channel).append_pair("arch", arch);
    let response = download.get(&download.url, None).await?;
    let listing = tokio::task::spawn_blocking(move || parse(&response.body)).await?;
    listing.ok_or(SourceError::Malformed("an update graph"))
}

fn parse(body: &[u8]) -> Option<Listing> {
    let GraphDocument { nodes, edges, conditional_edges } = serde_json::from_slice(body).ok()?;
    // Only a cluster can judge the risks of a conditional edge, and an edge that is in both lists is conditional.
    let conditional = conditional_edges.iter().flatten().flat_map(|group| &group.edges);
    let conditional: HashSet<_> = conditional.map(|edge| (&edge.from, &edge.to)).collect();
    let mut graph = UpdateGraph::default();
    for (from, to) in edges {
        let edge = (&nodes.get(from)?.version, &nodes.get(to)?.version);
        if !conditional.contains(&edge) {
            graph.add_edge(edge.0, edge.1);
        }
    }
    let release = |node: &GraphNode| {
        let digest = node.payload.as_ref().and_then(|payload| payload.split_once('@')).map(|(_, digest)| digest);
        Release { digest: digest.filter(|digest| digest.len() <= 128).map(String::from), ..Release::new(&node.version) }
    };
    Some(Listing { releases: nodes.iter().map(release).collect(), is_channel: false, graph: Some(Arc::new(graph)) })
}
