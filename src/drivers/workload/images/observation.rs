//! Finds the workloads of an app, and reads them. The number of lists does not depend on the number of workloads.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use strum::IntoEnumIterator;

use super::{
    ImagesDriver,
    kinds::{self, AppKind, AppObject},
    workload::AppWorkload,
    writes,
};
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        types::{
            image_digests::{DigestPolicy, WantedImage},
            names::short_list,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            VersionChange,
            attempt::Progress,
            orphan::{OrphanEvidence, OrphanEvidenceKind},
            progress::PodsByRevision,
        },
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation, ObserveContext,
        common::{container::containers_running, error::ObserveError, image},
    },
    k8s::{error::ApiError, rbac::Permission, read::Filter, write::Write},
};

/// The driver's settings find no workload to upgrade. `scope` names the namespace and the selector.
#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error("there is no Deployment, StatefulSet, DaemonSet or CronJob {scope}; correct `namespace` or `selector`")]
    NothingSelected { scope: String },
    #[error("no workload {scope} runs {repository}; correct `repositories`, since they run: {running}")]
    UnusedRepository { scope: String, repository: String, running: String },
}

/// One read of an app's workloads.
pub struct AppObservation {
    namespace: String,
    /// In the order of an upgrade.
    pub workloads: Vec<AppWorkload>,
    /// Set if no workload runs one of the repositories. A typo must not leave a part of the app behind.
    pub unused_repository: Option<Wait>,
    /// Set if an entry of `order` names no workload.
    pub unknown_order_entry: Option<Wait>,
    /// The read is for a version in `via`.
    pub is_hop: bool,
    /// See [`ObserveContext::is_rollback`].
    pub is_rollback: bool,
    /// See [`Observation::progress_epoch`].
    epoch: Option<String>,
}

impl AppObservation {
    pub async fn read(driver: &ImagesDriver, context: &mut ObserveContext<'_>) -> Result<Self, ObserveError> {
        let scope = format!("in namespace {} with the labels {}", driver.namespace, driver.selector);
        let objects = list_objects(driver, context).await?;
        if objects.is_empty() {
            return Err(ObserveError::invalid(AppError::NothingSelected { scope }));
        }
        let running = short_list(running_repositories(&objects));

        let mut unused: Vec<_> = driver.repositories.iter().collect();
        let mut matches = Vec::new();
        for object in objects {
            let Some(template) = object.template() else { continue };
            let (containers, repositories): (Vec<_>, Vec<_>) =
                containers_running(object.metadata(), template, &driver.repositories).into_iter().unzip();
            unused.retain(|repository| !repositories.contains(repository));
            if !containers.is_empty() {
                matches.push((object, containers));
            }
        }
        let mut unused_repository = None;
        if !unused.is_empty() {
            let error = AppError::UnusedRepository { scope, repository: short_list(unused), running };
            if matches.is_empty() {
                return Err(ObserveError::invalid(error));
            }
            unused_repository = Some(Wait::new(Reason::Invalid, error.to_string()));
        }

        let pods = common_pod_selector(matches.iter().filter_map(|(object, _)| object.pod_selector()));
        let mut workloads = Vec::new();
        for (object, containers) in matches {
            workloads.push(AppWorkload::read(object, &containers, &pods, driver, context).await?);
        }
        let order = driver.order();
        // A workload without pods says nothing about a version, so it gets a version that the others have tried.
        workloads.sort_by_cached_key(|workload| {
            let place = order.iter().position(|entry| workload.is_named(entry)).unwrap_or(order.len());
            (place, !workload.object.wants_pods(), workload.object.kind(), workload.id.clone())
        });
        let unknown_entry = order.iter().find(|entry| workloads.iter().all(|workload| !workload.is_named(entry)));
        let unknown_order_entry = unknown_entry.map(|entry| {
            let existing = short_list(workloads.iter().map(|workload| &workload.id));
            let message = format!("`order` names {entry}, which is not among the workloads to upgrade: {existing}");
            Wait::new(Reason::Invalid, message)
        });
        let sets = workloads.iter().filter(|workload| workload.object.kind() == AppKind::StatefulSet);
        Ok(Self {
            namespace: driver.namespace.to_string(),
            epoch: sets.map(|set| set.observation.progress_epoch()).collect(),
            workloads,
            unused_repository,
            unknown_order_entry,
            is_hop: !context.is_rollback && context.to != context.final_version,
            is_rollback: context.is_rollback,
        })
    }
}

/// The workloads that the selector finds, and those that have lost their labels since the attempt wrote to them.
async fn list_objects(driver: &ImagesDriver, context: &mut ObserveContext<'_>) -> Result<Vec<AppObject>, ApiError> {
    let reader = &mut *context.clients.kubernetes;
    let mut objects = Vec::new();
    for kind in AppKind::iter() {
        objects.extend(kind.list(reader, &driver.namespace, Filter::Labels(driver.selector.to_string())).await?);
    }
    for (kind, name, uid) in context.results.into_iter().flat_map(writes::written_workloads) {
        if objects.iter().all(|object| object.kind() != kind || object.name() != name) {
            let named = kind.list(reader, &driver.namespace, Filter::Name(name)).await?;
            objects.extend(named.into_iter().filter(|object| object.metadata().uid.as_ref() == Some(&uid)));
        }
    }
    objects.retain(|object| object.metadata().deletion_timestamp.is_none());
    Ok(objects)
}

fn running_repositories(objects: &[AppObject]) -> BTreeSet<&str> {
    let specs = objects.iter().filter_map(|object| object.template()?.spec.as_ref());
    let containers = specs.flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    containers.filter_map(|container| container.image.as_deref()).map(image::repository).collect()
}

/// The labels that every workload's selector requires. Pods need not have the labels of their workload.
fn common_pod_selector<'a>(mut selectors: impl Iterator<Item = &'a LabelSelector>) -> LabelSelector {
    let mut common = selectors.next().and_then(|first| first.match_labels.clone()).unwrap_or_default();
    for selector in selectors {
        common.retain(|key, value| selector.match_labels.as_ref().and_then(|labels| labels.get(key)) == Some(value));
    }
    LabelSelector { match_labels: Some(common), match_expressions: None }
}

impl Observation for AppObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        self.next_action(context)
    }

    /// A rollback that has begun on any workload is what the unfinished attempt was doing.
    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        let annotated = self.workloads.iter().filter(|workload| workload.annotation.is_some());
        let evidence = annotated.filter_map(|workload| workload.observation.orphan_evidence());
        evidence.max_by_key(|evidence| evidence.kind == OrphanEvidenceKind::RollbackAnnotation)
    }

    fn progress_epoch(&self) -> Option<&str> {
        self.epoch.as_deref()
    }

    fn pods(&self, context: &AttemptContext<'_>) -> Option<PodsByRevision> {
        self.pods_of_written_workloads(context)
    }

    /// The workloads by the version in their template, as in `1.0.0: cronjob/report; 1.1.0: deployment/api`.
    fn driver_state(&self) -> Option<String> {
        let mut by_version = BTreeMap::<_, Vec<_>>::new();
        for workload in &self.workloads {
            let containers = workload.containers();
            let version = containers.version(&containers.main.image, &[]);
            by_version.entry(version.to_string()).or_default().push(&workload.id);
        }
        let groups: Vec<_> =
            by_version.into_iter().map(|(version, ids)| format!("{version}: {}", short_list(ids))).collect();
        Some(groups.join("; "))
    }

    fn warnings(&self) -> Vec<String> {
        self.workloads.iter().flat_map(|workload| workload.observation.warnings()).collect()
    }

    fn images_to_pin(&self, to: &Version) -> Option<Vec<WantedImage>> {
        let mut images = Vec::new();
        for workload in &self.workloads {
            images.extend(workload.containers().images_to_pin(to)?);
        }
        Some(images)
    }

    fn use_digests(&mut self, policy: &DigestPolicy) {
        for workload in &mut self.workloads {
            workload.observation.use_digests(policy);
        }
    }

    fn evictions(&self, to: &Version) -> Vec<Write> {
        self.workloads.iter().flat_map(|workload| workload.observation.evictions(to)).collect()
    }

    fn permissions(&self) -> Option<Vec<Permission>> {
        let present: BTreeSet<_> = self.workloads.iter().map(|workload| workload.object.kind()).collect();
        Some(kinds::permissions(&self.namespace, present.into_iter()))
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed)
    }
}
