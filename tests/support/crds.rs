//! Custom resource definitions, and API servers for tests that need a server to themselves.

use std::{fs, ops::Deref, path::Path, sync::Mutex};

use fleetup::sim::{
    kinds::{self, ResourceKind},
    remote::{JsonApi, is_true, name, text},
};
use kube::Client;
use serde_json::{Value, json};

use super::{control_plane::ControlPlane, member::Backend, wait_until};

const CRD: &ResourceKind =
    &kinds::cluster_scoped("apiextensions.k8s.io/v1", "customresourcedefinitions", "CustomResourceDefinition");

pub const TIGERA_STATUS: &ResourceKind =
    &kinds::cluster_scoped("operator.tigera.io/v1", "tigerastatuses", "TigeraStatus");
pub const TIGERA_INSTALLATION: &ResourceKind =
    &kinds::cluster_scoped("operator.tigera.io/v1", "installations", "Installation");
pub const OLD_DATABASE: &ResourceKind = &kinds::namespaced("apps.kubeblocks.io/v1alpha1", "clusters", "Cluster");
pub const OLD_REQUEST: &ResourceKind = &kinds::namespaced("apps.kubeblocks.io/v1alpha1", "opsrequests", "OpsRequest");
pub const OLD_COMPONENT_VERSION: &ResourceKind =
    &kinds::cluster_scoped("apps.kubeblocks.io/v1alpha1", "componentversions", "ComponentVersion");
pub const CLUSTER_VERSION: &ResourceKind =
    &kinds::cluster_scoped("apps.kubeblocks.io/v1alpha1", "clusterversions", "ClusterVersion");
pub const APPLICATION: &ResourceKind = &kinds::namespaced("argoproj.io/v1alpha1", "applications", "Application");
pub const KUSTOMIZATION: &ResourceKind =
    &kinds::namespaced("kustomize.toolkit.fluxcd.io/v1", "kustomizations", "Kustomization");
pub const POSTGRES: &ResourceKind = &kinds::namespaced("postgresql.cnpg.io/v1", "clusters", "Cluster");
pub const KAFKA: &ResourceKind = &kinds::namespaced("kafka.strimzi.io/v1", "kafkas", "Kafka");

pub const OLD_CLUSTER_API: [&ResourceKind; 5] = [
    &kinds::namespaced("cluster.x-k8s.io/v1beta1", "clusters", "Cluster"),
    &kinds::namespaced("controlplane.cluster.x-k8s.io/v1beta1", "kubeadmcontrolplanes", "KubeadmControlPlane"),
    &kinds::namespaced("cluster.x-k8s.io/v1beta1", "machinedeployments", "MachineDeployment"),
    &kinds::namespaced("cluster.x-k8s.io/v1beta1", "machinepools", "MachinePool"),
    &kinds::namespaced("cluster.x-k8s.io/v1beta1", "machines", "Machine"),
];

/// The kinds whose objects are singletons in a cluster, so that two tests cannot share a server.
fn singleton_kinds() -> impl Iterator<Item = &'static ResourceKind> {
    let groups = ["openshift", "x-k8s.io", "cattle.io", "replicated.com"];
    kinds::CUSTOM.iter().copied().filter(move |kind| groups.iter().any(|group| kind.api_version.contains(group)))
}

/// Installs the CRDs of a backend that tests share.
pub async fn install_for(backend: Backend, client: &Client) {
    use kinds::{BOOKKEEPER, COMPONENT, COMPONENT_VERSION, DATABASE, HELM_RELEASE, INSTALLATION, OPS_REQUEST};
    match backend {
        Backend::Operators => {
            let kinds = [
                BOOKKEEPER,
                DATABASE,
                COMPONENT,
                COMPONENT_VERSION,
                OPS_REQUEST,
                HELM_RELEASE,
                APPLICATION,
                KUSTOMIZATION,
                POSTGRES,
                KAFKA,
            ];
            install(client, &kinds, &["bookkeeper", "kubeblocks/v1.0"]).await;
        }
        Backend::KubeBlocks07AndEarlyEmbeddedCluster => {
            let kinds = [OLD_DATABASE, OLD_REQUEST, CLUSTER_VERSION, INSTALLATION];
            install(client, &kinds, &["kubeblocks/v0.7", "embedded-cluster/early"]).await;
        }
        Backend::KubeBlocks09AndCapiV1Beta1 => {
            install(client, &OLD_CLUSTER_API, &["cluster-api"]).await;
            install(client, &[OLD_DATABASE, OLD_REQUEST, CLUSTER_VERSION, OLD_COMPONENT_VERSION], &["kubeblocks/v0.9"])
                .await
        }
        _ => {}
    }
}

static IDLE_CONTROL_PLANES: Mutex<Vec<ControlPlane>> = Mutex::new(Vec::new());

/// An API server that one test has to itself. Starting a server takes seconds, so the server is emptied and reused.
pub struct DedicatedControlPlane(Option<ControlPlane>);

impl DedicatedControlPlane {
    pub async fn acquire() -> Self {
        let idle = IDLE_CONTROL_PLANES.lock().unwrap().pop();
        let control_plane = match idle {
            Some(control_plane) => {
                delete_test_objects(&control_plane.admin_client()).await;
                control_plane
            }
            None => {
                let control_plane = ControlPlane::start(false).await;
                let kinds: Vec<_> = singleton_kinds().chain([TIGERA_STATUS, TIGERA_INSTALLATION]).collect();
                install(
                    &control_plane.admin_client(),
                    &kinds,
                    &["openshift", "embedded-cluster/current", "tigera", "cluster-api", "system-upgrade"],
                )
                .await;
                control_plane
            }
        };
        Self(Some(control_plane))
    }
}

impl Deref for DedicatedControlPlane {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        self.0.as_ref().unwrap()
    }
}

impl Drop for DedicatedControlPlane {
    fn drop(&mut self) {
        // A failed test may have left its server broken.
        if let Some(control_plane) = self.0.take()
            && !std::thread::panicking()
        {
            IDLE_CONTROL_PLANES.lock().unwrap().push(control_plane);
        }
    }
}

async fn delete_test_objects(client: &Client) {
    for kind in singleton_kinds().chain([
        TIGERA_STATUS,
        TIGERA_INSTALLATION,
        kinds::NODE,
        kinds::CONFIG_MAP,
        kinds::LEASE,
        kinds::POD,
        kinds::POD_DISRUPTION_BUDGET,
        kinds::JOB,
        super::webhook::WEBHOOKS,
    ]) {
        for object in JsonApi::new(client, kind, "").list().await.unwrap() {
            let remote = JsonApi::new(client, kind, text(&object["metadata"]["namespace"]));
            remote.patch(name(&object), json!({"metadata": {"finalizers": null}})).await.ok();
            remote.delete(name(&object)).await.ok();
        }
    }
}

/// The upstream definitions in these folders of `FLEETUP_TEST_CRDS`, if that is set.
fn upstream_crds(folders: &[&str]) -> Vec<Value> {
    let Some(root) = std::env::var_os("FLEETUP_TEST_CRDS") else { return Vec::new() };
    let files = folders.iter().flat_map(|folder| fs::read_dir(Path::new(&root).join(folder)).expect(folder));
    let files = files
        .map(|file| file.unwrap().path())
        .filter(|file| file.extension().is_some_and(|extension| extension == "yaml"));
    let mut options = serde_saphyr::Options::default();
    options.budget = None;
    options.strict_booleans = true;
    files
        .map(|file| serde_saphyr::from_str_with_options(&fs::read_to_string(file).unwrap(), options.clone()).unwrap())
        .collect()
}

/// Installs the CRDs of these kinds. A kind with no upstream definition gets a CRD with no schema.
pub async fn install(client: &Client, kinds: &[&ResourceKind], folders: &[&str]) {
    let crds = JsonApi::new(client, CRD, "");
    let upstream = upstream_crds(folders);
    for kind in kinds {
        let (group, version) = kind.api_version.split_once('/').unwrap();
        let full_name = format!("{}.{group}", kind.plural);
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let schemaless = json!({"spec": {
            "group": group,
            "scope": if kind.is_namespaced { "Namespaced" } else { "Cluster" },
            "names": {"plural": kind.plural, "kind": kind.name},
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}}],
        }});
        let mut spec = upstream.iter().find(|crd| name(crd) == full_name).unwrap_or(&schemaless)["spec"].clone();
        // Serving several versions of Cluster API needs its conversion webhook, so a server gets only one version.
        if group.ends_with("cluster.x-k8s.io") {
            spec["versions"].as_array_mut().unwrap().retain(|served| served["name"] == version);
            spec["versions"][0]["storage"] = true.into();
        }
        crds.create(&full_name, json!({"spec": spec})).await.unwrap();
    }
    wait_until(
        async || crds.list().await.unwrap().iter().all(|crd| is_true(&crd["status"], "Established")),
        |all| *all,
    )
    .await;
}
