//! Reads the workloads and the Jobs in a revision's manifest.

use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;

use super::{manifest::ManifestObject, release::Revision};
use crate::{
    drivers::common::{
        image,
        managed_workloads::{Workload, Workloads},
    },
    k8s::{error::ApiError, read::Reader},
};

/// The state of a Job that is an ordinary object of the chart, and not a hook.
pub enum ChartJobState {
    Running(String),
    Failed(String),
}

/// Returns the workloads, and during an attempt the Jobs that have not succeeded.
pub async fn read(
    revision: &Revision,
    is_during_attempt: bool,
    reader: &mut Reader,
) -> Result<(Workloads, Vec<ChartJobState>), ApiError> {
    let mut all = Vec::new();
    let mut jobs = Vec::new();
    for object @ ManifestObject { kind, namespace, name, .. } in &revision.objects {
        if object.is_workload() {
            all.push(Workload::read(kind, namespace, name, is_during_attempt, reader).await?);
        } else if is_during_attempt && object.is_kind("batch", "Job") {
            // A finished Job may have been deleted already.
            jobs.extend(reader.get::<Job>(namespace, name).await?.and_then(|job| job_state(&job)));
        }
    }
    Ok((Workloads::new(all, revision.number), jobs))
}

/// A message if a workload of `revision` is back on an image of `earlier`, as after `kubectl rollout undo`.
pub fn reverted_image(workloads: &Workloads, revision: &Revision, earlier: &Revision) -> Option<String> {
    let wanted = revision.objects.iter().filter(|object| object.is_workload());
    workloads.all.iter().zip(wanted).find_map(|(workload, wanted)| {
        earlier_image(workload, wanted, earlier.objects.iter().find(|object| object.is_same_object(wanted))?)
    })
}

/// An image of the `earlier` manifest that the template or an updated pod has in place of the `wanted` one.
/// Admission may rewrite images in many ways, so no other difference counts.
fn earlier_image(workload: &Workload, wanted: &ManifestObject, earlier: &ManifestObject) -> Option<String> {
    let specs = workload.template.iter().chain(workload.updated_pods.iter().filter_map(|pod| pod.spec.as_ref()));
    for container in specs.flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten())) {
        if let Some(found) = &container.image
            && let Some(wanted) = wanted.images.get(&container.name)
            && let Some(earlier) = earlier.images.get(&container.name)
            && image::is_equivalent(found, earlier)
            && !image::is_equivalent(found, wanted)
        {
            return Some(format!("{} runs {found}, and the chart has {wanted}", workload.title));
        }
    }
    None
}

fn job_state(job: &Job) -> Option<ChartJobState> {
    let title = format!("Job {}/{}", job.namespace().unwrap_or_default(), job.name_any());
    let conditions = job.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let condition = |kind| conditions.iter().find(|condition| condition.type_ == kind && condition.status == "True");
    if let Some(failed) = condition("Failed") {
        return Some(ChartJobState::Failed(format!(
            "{title} has failed: {}",
            failed.message.as_deref().unwrap_or_default()
        )));
    }
    let is_suspended = job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true));
    if is_suspended || condition("Complete").is_some() {
        return None;
    }
    Some(ChartJobState::Running(format!("{title} has not completed")))
}
