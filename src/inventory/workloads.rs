//! The images of Deployments, StatefulSets, DaemonSets and CronJobs, as their templates have them.

use super::list::{self, ListedMetadata};
use crate::{
    api::inventory::InventoryComponent,
    domain::types::{names::Labels, wait::one_line},
    drivers::common::image,
    k8s::{client::Client, error::ApiError, resources::custom::nested_objects},
};

const DEFAULT_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";

/// A built-in kind that has a pod template.
pub struct ListedKind {
    name: &'static str,
    pub group: &'static str,
    pub plural: &'static str,
}

pub const KINDS: [ListedKind; 4] = [
    ListedKind { name: "Deployment", group: "apps", plural: "deployments" },
    ListedKind { name: "StatefulSet", group: "apps", plural: "statefulsets" },
    ListedKind { name: "DaemonSet", group: "apps", plural: "daemonsets" },
    ListedKind { name: "CronJob", group: "batch", plural: "cronjobs" },
];

nested_objects! {
    /// A workload, or the `jobTemplate` of a CronJob, with only the fields that the inventory reads.
    ListedWorkload { metadata: ListedMetadata, spec: ListedWorkloadSpec }
    /// The `spec` of a workload.
    ListedWorkloadSpec { template: ListedTemplate, job_template: Option<Box<ListedWorkload>> }
    /// A pod template.
    ListedTemplate { metadata: ListedTemplateMetadata, spec: ListedPodSpec }
    /// The metadata of a pod template.
    ListedTemplateMetadata { annotations: Labels }
    /// The `spec` of a pod template.
    ListedPodSpec { containers: Vec<ListedContainer>, init_containers: Vec<ListedContainer> }
    /// A container of a pod template.
    ListedContainer { name: String, image: String }
}

pub async fn read(client: &Client, kind: &ListedKind) -> Result<Vec<InventoryComponent>, ApiError> {
    let mut components = Vec::new();
    let path = format!("/apis/{}/v1/{}", kind.group, kind.plural);
    list::for_each(client, &path, list::all_objects(), |workload| components.extend(components_of(kind, workload)))
        .await?;
    Ok(components)
}

/// One component for the main container. If the workload has none, one for each kind of image, because the first
/// container is often a sidecar.
fn components_of(kind: &ListedKind, ListedWorkload { metadata, spec }: ListedWorkload) -> Vec<InventoryComponent> {
    let template = spec.job_template.map_or(spec.template, |job| job.spec.template);
    let ListedPodSpec { containers, init_containers } = &template.spec;
    // The main container is the one that kubectl would pick, or else the one that is named like the workload.
    let names = template.metadata.annotations.get(DEFAULT_CONTAINER_ANNOTATION).into_iter().chain([&metadata.name]);
    let mut named = names.filter_map(|name| containers.iter().find(|container| container.name == *name));
    let listed = named.next().map_or(containers.as_slice(), std::slice::from_ref);
    let controller = metadata.owner_references.iter().find(|owner| owner.controller).map(|owner| one_line(&owner.kind));
    let helm = metadata.labels.get("app.kubernetes.io/managed-by").filter(|manager| *manager == "Helm");
    let managed_by = controller.or(helm.cloned());

    let mut components: Vec<InventoryComponent> = Vec::new();
    for own in listed {
        // A mirror changes only the start of the repository.
        let software = one_line(image::repository(&own.image).rsplit('/').next().unwrap_or_default());
        if components.iter().any(|component| component.software == software) {
            continue;
        }
        let mut images = Vec::new();
        for container in [own].into_iter().chain(containers).chain(init_containers) {
            let image = one_line(&container.image);
            if !images.contains(&image) {
                images.push(image);
            }
        }
        components.push(InventoryComponent {
            software,
            images,
            container: containers.iter().any(|other| other.image != own.image).then(|| one_line(&own.name)),
            managed_by: managed_by.clone(),
            ..metadata.component(kind.name, image::version(&own.image).as_str())
        });
    }
    components
}
