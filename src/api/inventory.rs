//! The JSON and the CSV of `inventory`. Fields may be added, but never renamed or removed.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use jiff::{Timestamp, civil::Date};
use serde::{Deserialize, Serialize};

use crate::{
    domain::types::{
        names::{ClusterName, Labels},
        version::Version,
    },
    util::csv::CsvWriter,
};

/// What runs where.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Inventory {
    pub clusters: Vec<ClusterInventory>,
    /// The daemon is reading the clusters again.
    pub refreshing: bool,
    pub warnings: Vec<String>,
}

/// What one cluster ran at `lastSeen`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInventory {
    pub name: ClusterName,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// Whether the latest read has reached the cluster.
    pub reachable: bool,
    /// Why the cluster was not reached.
    pub message: String,
    /// Null if the cluster has never been read.
    pub last_seen: Option<Timestamp>,
    /// The API server's version.
    pub kubernetes: Option<String>,
    /// `kubernetes`, `eks`, `gke`, `aks`, `openshift`, `k3s`, `rke2`, `k0s`, `talos` or `unknown`.
    pub distribution: String,
    /// OpenShift's own version.
    pub distribution_version: Option<String>,
    /// The number of nodes with each version of the kubelet.
    pub kubelets: BTreeMap<String, u32>,
    /// The day on which the vendor's standard support ends. Null if that is not known.
    #[schema(value_type = Option<String>, format = Date)]
    pub end_of_life: Option<Date>,
    /// The day on which `endOfLife` was known to be right.
    #[schema(value_type = Option<String>, format = Date)]
    pub end_of_life_known_on: Option<Date>,
    pub components: Vec<InventoryComponent>,
    /// The kinds that could not be read. Their components are missing.
    pub unread: Vec<UnreadKind>,
}

/// A workload, a Helm release, or an object of an operator. A workload with no main container has one for each image.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct InventoryComponent {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// The last part of the image's repository, or the chart's name. Empty for an operator's object.
    pub software: String,
    /// The image's tag, a release's chart version, or an object's version.
    pub version: String,
    /// The highest version of this component among the listed clusters. Set only if it is later than `version`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lags_behind: Option<String>,
    /// A workload's images, starting with the one that `version` is from.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<String>,
    /// The container that `version` is from, if the workload has several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// `Helm`, or the kind of the workload's controller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub managed_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chart: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_version: Option<String>,
    /// The status of a release's latest revision.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<String>,
}

/// A kind of object that the inventory could not read in a cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct UnreadKind {
    /// Such as `Helm releases` or `deployments`.
    pub kind: String,
    /// The credentials lack the permission.
    pub forbidden: bool,
    pub message: String,
}

/// The stored inventory of one cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InventoryRecord {
    /// The kubeconfig and the context that were read. A cluster entry with another address does not inherit the record.
    pub address: String,
    pub inventory: ClusterInventory,
}

const CSV_HEADER: [&str; 12] = [
    "cluster",
    "kind",
    "namespace",
    "name",
    "version",
    "lagsBehind",
    "images",
    "distribution",
    "endOfLife",
    "lastSeen",
    "reachable",
    "note",
];

impl ClusterInventory {
    pub fn never_seen(name: ClusterName) -> Self {
        Self {
            name,
            labels: Labels::new(),
            reachable: false,
            message: "not read yet".into(),
            last_seen: None,
            kubernetes: None,
            distribution: "unknown".into(),
            distribution_version: None,
            kubelets: BTreeMap::new(),
            end_of_life: None,
            end_of_life_known_on: None,
            components: Vec::new(),
            unread: Vec::new(),
        }
    }
}

impl InventoryComponent {
    /// Equal for the same component in two clusters.
    pub fn key(&self) -> (&str, &str, &str, &str) {
        (&self.kind, &self.namespace, &self.name, &self.software)
    }
}

impl Inventory {
    /// Marks each component of which another of the clusters has a later version. No release lags behind a
    /// pre-release.
    pub fn new(mut clusters: Vec<ClusterInventory>) -> Self {
        let mut versions = HashMap::<_, Vec<Version>>::new();
        for component in clusters.iter().flat_map(|cluster| &cluster.components) {
            let known = versions.entry(component.key()).or_default();
            if known.iter().all(|version| version.as_str() != component.version) {
                known.push(component.version.as_str().into());
            }
        }
        let mut highest = HashMap::new();
        for (key, versions) in &versions {
            for version in versions {
                let is_comparable = |other: &&Version| version.is_prerelease() || !other.is_prerelease();
                let later = versions.iter().filter(is_comparable).filter(|other| other.is_after(version));
                let newest = later.reduce(|a, b| if b.is_after(a) { b } else { a });
                highest.insert((*key, version.as_str()), newest.map(ToString::to_string));
            }
        }
        let components = clusters.iter().flat_map(|cluster| &cluster.components);
        let lags: Vec<_> = components.map(|own| highest[&(own.key(), own.version.as_str())].clone()).collect();
        for (component, lag) in clusters.iter_mut().flat_map(|cluster| &mut cluster.components).zip(lags) {
            component.lags_behind = lag;
        }
        Self { clusters, ..Self::default() }
    }

    /// A row for each cluster's Kubernetes, each version of its kubelets, and each of its components.
    pub fn write_csv<W: io::Write>(&self, output: W) -> io::Result<W> {
        let mut writer = CsvWriter::new(output);
        writer.write_row(&CSV_HEADER)?;
        for cluster in &self.clusters {
            let end_of_life = cluster.end_of_life.map_or("unknown".into(), |date| date.to_string());
            let last_seen = cluster.last_seen.map(|at| format!("{at:.0}")).unwrap_or_default();
            let reachable = cluster.reachable.to_string();
            let mut write = |own: [&str; 6], note: &str| {
                let facts = [&cluster.distribution, &end_of_life, &last_seen, &reachable, note];
                writer.write_row(&[&[cluster.name.as_str()], &own[..], &facts].concat())
            };
            let unread = cluster.unread.iter().map(|unread| format!("not read: {}", unread.kind));
            let notes: Vec<_> =
                [cluster.message.clone()].into_iter().chain(unread).filter(|note| !note.is_empty()).collect();
            write(
                ["Kubernetes", "", "", cluster.kubernetes.as_deref().unwrap_or_default(), "", ""],
                &notes.join("; "),
            )?;
            for (version, nodes) in &cluster.kubelets {
                write(["Kubelet", "", "", version, "", ""], &format!("nodes: {nodes}"))?;
            }
            for InventoryComponent { kind, namespace, name, version, lags_behind, images, status, .. } in
                &cluster.components
            {
                let lag = lags_behind.as_deref().unwrap_or_default();
                write([kind, namespace, name, version, lag, &images.join(" ")], status.as_deref().unwrap_or_default())?;
            }
        }
        writer.finish()
    }
}
