//! Fixtures for the drivers that work through an operator.

use fleetup::sim::{
    kinds::{self, ResourceKind},
    remote::{is_true, text},
    standins::{bookkeeper::Bookkeeper, embedded_cluster::EmbeddedCluster, flux::Flux, kubeblocks},
};
use serde_json::{Value, json};

use super::Fixture;
use crate::support::{
    crds,
    member::{Backend, Member},
    wait_until,
};

const NAMESPACE: &str = "{{ cluster.labels.namespace }}";

async fn wait_for_version<F: Fixture>(member: &Member, version: &str) {
    wait_until(async || F::running(member).await, |running| running.as_deref() == Some(version)).await;
}

/// A BookkeeperCluster with three bookies.
pub struct BookkeeperFixture;

impl Fixture for BookkeeperFixture {
    const FROM: &str = "0.13.0";
    const TO: &str = "0.14.0";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/bookkeeperclusters/cart");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({"bookkeeper": {"namespace": NAMESPACE, "name": "cart"}})
    }

    async fn install(member: &Member, version: &str) {
        member
            .remote(kinds::BOOKKEEPER)
            .create("cart", json!({"spec": {"version": version, "replicas": 3}}))
            .await
            .unwrap();
        member.spawn_reconciler(Bookkeeper(member.remote(kinds::BOOKKEEPER)), &[kinds::BOOKKEEPER]);
        wait_for_version::<Self>(member, version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        let status = member.remote(kinds::BOOKKEEPER).get("cart").await.unwrap()["status"].take();
        is_true(&status, "PodsReady").then(|| text(&status["currentVersion"]).into())
    }
}

/// The Installations of an Embedded Cluster.
pub struct Installations;

impl Installations {
    pub fn spec(version: &str) -> Value {
        json!({"clusterID": "c1", "airGap": false, "metricsBaseURL": "https://metrics.test", "config": {"version": version}})
    }
}

impl Fixture for Installations {
    const FROM: &str = "1.6.0+k8s-1.28";
    const TO: &str = "1.7.0+k8s-1.29";
    const OPENING_WRITE: (&str, &str) = ("POST", "/installations");
    const ROLLS_BACK: bool = false;

    fn driver() -> Value {
        json!({"embeddedCluster": {}})
    }

    async fn install(member: &Member, version: &str) {
        member
            .remote(kinds::INSTALLATION)
            .create("20240101000000", json!({"spec": Self::spec(version)}))
            .await
            .unwrap();
        member.spawn_reconciler(EmbeddedCluster(member.remote(kinds::INSTALLATION)), &[kinds::INSTALLATION]);
        wait_for_version::<Self>(member, version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        let installations = member.remote(kinds::INSTALLATION).list().await.unwrap();
        assert!(
            installations.len() <= 2,
            "there is one Installation for an upgrade, even across a crash: {installations:#?}"
        );
        installations
            .last()
            .filter(|installation| installation["status"]["state"] == "Installed")
            .map(|installation| text(&installation["spec"]["config"]["version"]).into())
    }
}

/// The driver of a shipped recipe, for the object `cart` in the member's namespace.
pub fn recipe(file: &str) -> Value {
    let text = std::fs::read_to_string(format!("{}/config/recipes/{file}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut driver = serde_saphyr::from_str::<Value>(&text).unwrap()["rollouts"][0]["driver"].take();
    json_patch::merge(&mut driver["resource"], &json!({"namespace": NAMESPACE, "name": "cart", "selector": null}));
    driver
}

/// A Flux HelmRelease, which the driver `resource` upgrades.
pub struct HelmRelease;

impl Fixture for HelmRelease {
    const FROM: &str = "6.6.0";
    const TO: &str = "6.7.1";
    const OPENING_WRITE: (&str, &str) = ("PATCH", "/helmreleases/cart");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        recipe("flux")
    }

    async fn install(member: &Member, version: &str) {
        let spec = json!({"chart": {"spec": {"chart": "cart", "version": version}}});
        member.remote(kinds::HELM_RELEASE).create("cart", json!({"spec": spec})).await.unwrap();
        member.spawn_reconciler(Flux(member.remote(kinds::HELM_RELEASE)), &[kinds::HELM_RELEASE]);
        wait_for_version::<Self>(member, version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        let status = member.remote(kinds::HELM_RELEASE).get("cart").await.unwrap()["status"].take();
        is_true(&status, "Ready").then(|| text(&status["history"][0]["chartVersion"]).into())
    }
}

/// A [`HelmRelease`] in a cluster that is its own management cluster.
pub struct ManagedHelmRelease;

impl Fixture for ManagedHelmRelease {
    const FROM: &str = HelmRelease::FROM;
    const TO: &str = HelmRelease::TO;
    const OPENING_WRITE: (&str, &str) = HelmRelease::OPENING_WRITE;
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        let mut driver = HelmRelease::driver();
        driver["resource"]["management"] = "{{ cluster.name }}".into();
        driver
    }

    async fn install(member: &Member, version: &str) {
        HelmRelease::install(member, version).await;
    }

    async fn running(member: &Member) -> Option<String> {
        HelmRelease::running(member).await
    }
}

/// A KubeBlocks Cluster with the components `pg` and `proxy`, in the KubeBlocks version that the member has.
pub struct KubeBlocksFixture;

impl KubeBlocksFixture {
    /// The resource kinds of Clusters and of OpsRequests in the member's KubeBlocks version.
    pub fn kinds(member: &Member) -> [&'static ResourceKind; 2] {
        match member.backend {
            Backend::KubeBlocks07AndEarlyEmbeddedCluster | Backend::KubeBlocks09AndCapiV1Beta1 => {
                [crds::OLD_DATABASE, crds::OLD_REQUEST]
            }
            _ => [kinds::DATABASE, kinds::OPS_REQUEST],
        }
    }

    /// Adds an entry to the version catalogue. Tests share the catalogue, so the entry may exist already.
    pub async fn publish(member: &Member, kind: &'static ResourceKind, name: &str, spec: Value, phase: &str) {
        member.remote(kind).create(name, json!({"spec": spec})).await.ok();
        member.remote(kind).patch_status(name, json!({"phase": phase, "observedGeneration": 1})).await.unwrap();
    }

    pub fn cluster_version(definition: &str, components: &[(&str, &str)]) -> Value {
        let entry = |(name, tag): &(&str, &str)| json!({"componentDefRef": name, "versionsContext": {"containers": [{"name": name, "image": format!("{name}:{tag}")}]}});
        json!({"clusterDefinitionRef": definition, "componentVersions": components.iter().map(entry).collect::<Vec<_>>()})
    }

    pub async fn add(member: &Member, name: &str, version: &str) {
        let mut spec = json!({"terminationPolicy": "Delete", "componentSpecs": [
            {"name": "pg", "componentDef": "postgresql-14", "serviceVersion": version, "replicas": 2},
            {"name": "proxy", "componentDef": "proxy-1", "serviceVersion": "1.0.0", "replicas": 3},
        ]});
        if member.backend == Backend::KubeBlocks07AndEarlyEmbeddedCluster {
            let components = [("pg", 2), ("proxy", 3)]
                .map(|(name, replicas)| json!({"name": name, "componentDefRef": name, "replicas": replicas}));
            json_patch::merge(
                &mut spec,
                &json!({"clusterDefinitionRef": "pg", "clusterVersionRef": format!("pg-{version}"), "componentSpecs": components}),
            );
        }
        let labels = json!({"engine": "postgresql"});
        member
            .remote(Self::kinds(member)[0])
            .create(name, json!({"metadata": {"labels": labels}, "spec": spec}))
            .await
            .unwrap();
    }
}

impl Fixture for KubeBlocksFixture {
    const FROM: &str = "14.7.2";
    const TO: &str = "14.8.0";
    const OPENING_WRITE: (&str, &str) = ("POST", "/opsrequests");
    const ROLLS_BACK: bool = true;

    fn driver() -> Value {
        json!({"kubeblocks": {"namespace": NAMESPACE, "name": "cart", "components": ["pg"]}})
    }

    async fn install(member: &Member, version: &str) {
        let versions = [Self::FROM, Self::TO];
        if member.backend == Backend::KubeBlocks07AndEarlyEmbeddedCluster {
            for version in versions {
                let spec = Self::cluster_version("pg", &[("pg", version), ("proxy", "1")]);
                Self::publish(member, crds::CLUSTER_VERSION, &format!("pg-{version}"), spec, "Available").await;
            }
        } else {
            let releases =
                versions.map(|version| json!({"name": version, "serviceVersion": version, "images": {"pg": format!("pg:{version}")}}));
            let spec = json!({"releases": releases, "compatibilityRules": [{"compDefs": [r"^postgresql-\d+$"], "releases": versions}]});
            let kind = if member.backend == Backend::KubeBlocks09AndCapiV1Beta1 {
                crds::OLD_COMPONENT_VERSION
            } else {
                kinds::COMPONENT_VERSION
            };
            Self::publish(member, kind, "postgresql", spec, "Available").await;
        }
        Self::add(member, "cart", version).await;
        let [clusters, requests] = Self::kinds(member).map(|kind| member.remote(kind));
        member.spawn_reconciler(kubeblocks::KubeBlocks { clusters, requests }, &Self::kinds(member));
        wait_for_version::<Self>(member, version).await;
    }

    async fn assert_requested_once(member: &Member) {
        let requests = member.remote(Self::kinds(member)[1]).list().await.unwrap();
        assert_eq!(requests.len(), 1, "there is one request, even across a crash");
    }

    async fn running(member: &Member) -> Option<String> {
        let cluster = member.remote(Self::kinds(member)[0]).get("cart").await.unwrap();
        (cluster["status"]["phase"] == "Running").then(|| kubeblocks::version(&cluster))
    }
}
