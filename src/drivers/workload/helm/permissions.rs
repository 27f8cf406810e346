//! The permissions that Helm and fleetup need for a release and for the objects of its chart.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use kube::api::{ApiResource, GroupVersionKind};

use super::{
    CrdPolicy, HelmDriver,
    cli::{self, Helm},
    crds::{self, ChartCrd},
    inputs::{ChartInputs, HelmCommands},
    manifest::{self, ManifestObject},
    preview::Rendering,
    release::InstalledRelease,
};
use crate::{
    clients::Clients,
    domain::types::{
        version::Version,
        wait::{Reason, Wait},
    },
    k8s::{rbac::Permission, read::Reader},
};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
/// For rendering without a cluster. It satisfies every `kubeVersion` that has no upper limit.
const ASSUMED_KUBE_VERSION: &str = "v1.99.0";

/// The built-in kinds without a namespace that charts have, for when the cluster cannot be asked.
const CLUSTER_SCOPED_KINDS: [&str; 20] = [
    "APIService",
    "CSIDriver",
    "ClusterRole",
    "ClusterRoleBinding",
    "CustomResourceDefinition",
    "DeviceClass",
    "FlowSchema",
    "IngressClass",
    "MutatingAdmissionPolicy",
    "MutatingAdmissionPolicyBinding",
    "MutatingWebhookConfiguration",
    "Namespace",
    "PersistentVolume",
    "PriorityClass",
    "PriorityLevelConfiguration",
    "RuntimeClass",
    "StorageClass",
    "ValidatingAdmissionPolicy",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingWebhookConfiguration",
];

/// The permissions for Helm's Secrets and for fleetup's ConfigMap, which do not depend on the chart.
pub fn for_release(driver: &HelmDriver) -> Vec<Permission> {
    let on = |verbs: &[&'static str], resource| Permission::for_verbs(verbs, "", resource, &driver.namespace);
    Permission::on_object(&driver.config_map_name(), on(&["list", "watch", "patch", "delete"], "configmaps"))
        .chain(on(&["create"], "configmaps"))
        .chain(on(&["get", "list", "watch", "create", "update", "delete"], "secrets"))
        .collect()
}

/// The objects of a release before and after an upgrade. A rollback needs the former.
pub struct ChartObjects<'a> {
    pub objects: Vec<&'a ManifestObject>,
    pub hook_objects: Vec<&'a ManifestObject>,
    pub crds: &'a [Arc<ChartCrd>],
}

impl ChartObjects<'_> {
    pub async fn permissions(&self, driver: &HelmDriver, mut reader: Option<&mut Reader>) -> Vec<Permission> {
        let mut needed = BTreeSet::new();
        let objects = self.objects.iter().map(|object| (object, false));
        for (object, is_hook) in objects.chain(self.hook_objects.iter().map(|object| (object, true))) {
            let (plural, is_namespaced) = self.resource_of(object, reader.as_deref_mut()).await;
            let namespace = if is_namespaced { object.namespace.as_str() } else { "" };
            let on_kind = |verbs: &[&'static str]| Permission::for_verbs(verbs, object.group(), &plural, namespace);
            needed.extend(on_kind(&["get", "create", "patch", "delete"]));
            // Helm watches a hook until it has finished, and fleetup watches workloads and Jobs.
            if is_hook || object.is_workload() || object.is_kind("batch", "Job") {
                needed.extend(on_kind(&["list", "watch"]));
            }
            if object.is_workload() {
                needed.extend(for_pods_of(object));
            }
            // To validate an object whose kind may be a custom one, Helm lists the CRDs.
            if object.group().contains('.') && object.group() != RBAC_GROUP {
                needed.extend(Permission::optional(on_crds(&["list"])));
            }
            // Kubernetes lets nobody grant a permission that they lack, unless they have these verbs.
            if object.is_kind(RBAC_GROUP, "Role") || object.is_kind(RBAC_GROUP, "ClusterRole") {
                needed.extend(Permission::optional(on_kind(&["escalate"])));
            }
            if let Some((kind, name)) = object.role_ref.as_ref().filter(|_| object.group() == RBAC_GROUP) {
                let roles = if kind == "Role" { "roles" } else { "clusterroles" };
                let bind = Permission::for_verbs(&["bind"], RBAC_GROUP, roles, namespace);
                needed.extend(Permission::optional(Permission::on_object(name, bind)));
            }
        }
        for crd in self.crds {
            needed.extend(for_crd(&crd.name, driver.crds));
        }
        needed.into_iter().collect()
    }

    /// The plural of the object's kind, and whether the kind is namespaced.
    async fn resource_of(&self, object: &ManifestObject, reader: Option<&mut Reader>) -> (String, bool) {
        if let Some(reader) = reader
            && let Ok(kinds) = reader.discover(&object.api_version).await
            && let Some((resource, is_namespaced)) = kinds.into_iter().find(|(known, _)| known.kind == object.kind)
        {
            return (resource.plural, is_namespaced);
        }
        if let Some(defined) = self.crds.iter().find_map(|crd| crd.defines(object.group(), &object.kind)) {
            return defined;
        }
        let guessed = ApiResource::from_gvk(&GroupVersionKind::gvk(object.group(), "", &object.kind));
        (guessed.plural, !CLUSTER_SCOPED_KINDS.contains(&object.kind.as_str()))
    }
}

fn for_pods_of(workload: &ManifestObject) -> Vec<Permission> {
    let namespace = &workload.namespace;
    let mut needed = Permission::for_verbs(&["list", "watch"], "", "pods", namespace);
    match workload.kind.as_str() {
        "Deployment" => needed.extend(Permission::for_verbs(&["list", "watch"], "apps", "replicasets", namespace)),
        "StatefulSet" => needed.extend(Permission::for_verbs(&["delete"], "", "pods", namespace)),
        _ => {}
    }
    needed
}

fn on_crds(verbs: &[&'static str]) -> Vec<Permission> {
    Permission::for_verbs(verbs, "apiextensions.k8s.io", "customresourcedefinitions", "")
}

fn for_crd(name: &str, policy: Option<CrdPolicy>) -> Vec<Permission> {
    match policy {
        None => Permission::on_object(name, on_crds(&["list"])).collect(),
        Some(CrdPolicy::Leave) => Permission::optional(Permission::on_object(name, on_crds(&["list"]))),
        Some(CrdPolicy::Apply) => {
            Permission::on_object(name, on_crds(&["list", "watch", "patch"])).chain(on_crds(&["create"])).collect()
        }
    }
}

/// The permissions for `fleetup rbac`. That command usually runs before fleetup may read the release, and the chart is
/// then rendered without the release's own values.
pub async fn for_rbac_command(
    driver: &HelmDriver,
    to: &Version,
    mut reader: Option<&mut Reader>,
) -> Result<Vec<Permission>, Wait> {
    let major_version = Helm::of(driver).major_version().await?;
    let inputs = ChartInputs::read(driver, to, Duration::MAX).await?;
    let mut commands = HelmCommands::without_release(driver, major_version);
    let mut kube_version = ASSUMED_KUBE_VERSION.to_owned();
    let mut release = None;
    let mut rendering = None;
    if let Some(reader) = reader.as_deref_mut() {
        kube_version = reader.client().server_version().await.unwrap_or(kube_version);
        release = InstalledRelease::read(driver, reader).await.ok();
        if let Some(release) = &release
            && let Ok(with_values) = HelmCommands::read(driver, major_version, release, None, reader.client()).await
        {
            commands = with_values;
            rendering = Rendering::dry_run(driver, &commands, &inputs, &Clients { kubernetes: reader }).await.ok();
        }
    }
    if release.is_none() {
        tracing::warn!(
            "{} cannot be read, so objects that only its own values turn on are missing; run `fleetup rbac` again once it can",
            driver.title()
        );
    }
    let rendering = match rendering {
        Some(rendering) => rendering,
        None => render_without_cluster(driver, &commands, &inputs, &kube_version).await?,
    };
    let crds = crds::render(&commands, &inputs, &kube_version).await?;
    let installed = release.as_ref().map(InstalledRelease::current);
    let chart = ChartObjects {
        objects: installed.iter().flat_map(|revision| &revision.objects).chain(&rendering.objects).collect(),
        hook_objects: installed.iter().flat_map(|old| &old.hook_objects).chain(&rendering.hook_objects).collect(),
        crds: &crds,
    };
    Ok(chart.permissions(driver, reader).await)
}

async fn render_without_cluster(
    driver: &HelmDriver,
    commands: &HelmCommands,
    inputs: &ChartInputs,
    kube_version: &str,
) -> Result<Rendering, Wait> {
    let purpose = format!("render the chart of {}", driver.title());
    let render = async |flag| {
        let program =
            commands.template(inputs.chart.file(), &inputs.values_files, &[flag, "--kube-version", kube_version]);
        let yaml = cli::run(&purpose, &program).await?;
        manifest::parse(&String::from_utf8_lossy(&yaml), &driver.namespace)
            .map_err(|error| Wait::new(Reason::Invalid, format!("cannot {purpose}: {error}")))
    };
    let objects = render("--no-hooks").await?;
    let mut hook_objects = render("--skip-tests").await?;
    hook_objects.retain(|hook| !objects.iter().any(|object| object.is_same_object(hook)));
    Ok(Rendering { objects, hook_objects })
}
