//! The objects of the operators that fleetup has drivers for.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroup;
use serde_json::Value;

use super::list::{self, ListedMetadata};
use crate::{
    api::inventory::InventoryComponent,
    k8s::{client::Client, error::ApiError, resources::custom::nested_objects},
};

/// A kind of custom resource that has a version.
pub struct OperatorKind {
    /// The component's kind. It differs from the API's where that is ambiguous.
    pub name: &'static str,
    pub group: &'static str,
    pub plural: &'static str,
    /// `None` for an object that is not to be listed.
    version: fn(&OperatorObject) -> Option<&str>,
}

nested_objects! {
    /// An object of any of the [`KINDS`].
    OperatorObject { metadata: ListedMetadata, spec: Value, status: Value }
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

pub const OPENSHIFT: OperatorKind = OperatorKind {
    name: "ClusterVersion",
    group: "config.openshift.io",
    plural: "clusterversions",
    version: |object| {
        let mut history = object.status["history"].as_array().into_iter().flatten();
        let completed = history.find(|update| update["state"] == "Completed");
        text(&completed.unwrap_or(&object.status["desired"])["version"])
    },
};

const INSTALLATION: &str = "EmbeddedCluster";

pub const KINDS: [OperatorKind; 7] = [
    OPENSHIFT,
    OperatorKind {
        name: "BookkeeperCluster",
        group: "bookkeeper.pravega.io",
        plural: "bookkeeperclusters",
        version: |object| text(&object.status["currentVersion"]).or(text(&object.spec["version"])),
    },
    OperatorKind {
        name: "KubeBlocksCluster",
        group: "apps.kubeblocks.io",
        plural: "clusters",
        version: |object| {
            let component = text(&object.spec["componentSpecs"][0]["serviceVersion"]);
            let shard = text(&object.spec["shardings"][0]["template"]["serviceVersion"]);
            component.or(shard).or(text(&object.spec["clusterVersionRef"])).or(Some("unknown"))
        },
    },
    OperatorKind {
        name: INSTALLATION,
        group: "embeddedcluster.replicated.com",
        plural: "installations",
        version: |object| text(&object.spec["config"]["version"]),
    },
    OperatorKind {
        name: "ClusterApiCluster",
        group: "cluster.x-k8s.io",
        plural: "clusters",
        version: |object| text(&object.spec["topology"]["version"]),
    },
    OperatorKind {
        name: "KubeadmControlPlane",
        group: "controlplane.cluster.x-k8s.io",
        plural: "kubeadmcontrolplanes",
        version: |object| text(&object.status["version"]).or(text(&object.spec["version"])),
    },
    OperatorKind {
        name: "SystemUpgradePlan",
        group: "upgrade.cattle.io",
        plural: "plans",
        version: |object| text(&object.spec["version"]).or(text(&object.status["latestVersion"])),
    },
];

pub async fn read(client: &Client, kind: &OperatorKind, group: &APIGroup) -> Result<Vec<InventoryComponent>, ApiError> {
    let Some(api_version) = served_version(client, kind, group).await? else { return Ok(Vec::new()) };
    let mut components = Vec::new();
    let path = format!("/apis/{api_version}/{}", kind.plural);
    list::for_each(client, &path, list::all_objects(), |object: OperatorObject| {
        components.extend((kind.version)(&object).map(|version| object.metadata.component(kind.name, version)));
    })
    .await?;
    if kind.name != INSTALLATION {
        return Ok(components);
    }
    // Each upgrade adds an Installation, named by its time. The last is the current one.
    let current = components.into_iter().max_by(|a, b| a.name.cmp(&b.name));
    Ok(current.map(|current| InventoryComponent { name: "installation".into(), ..current }).into_iter().collect())
}

/// The first of the group's versions that has the kind. A server lists its preferred version first.
async fn served_version<'a>(
    client: &Client,
    kind: &OperatorKind,
    group: &'a APIGroup,
) -> Result<Option<&'a str>, ApiError> {
    let kube = client.kube();
    for version in &group.versions {
        let api_version = &version.group_version;
        let description = format!("the kinds of {api_version}");
        let list = client.call("get", &description, kube.list_api_group_resources(api_version)).await?;
        if list.resources.iter().any(|resource| resource.name == kind.plural) {
            return Ok(Some(api_version));
        }
    }
    Ok(None)
}
