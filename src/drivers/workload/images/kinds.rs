//! The kinds of workload that an app consists of, and one interface to their objects and observations.

use std::sync::Arc;

use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        batch::v1::CronJob,
        core::v1::PodTemplateSpec,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::api::ObjectMeta;
use strum::IntoEnumIterator;

use super::cron_job::{self, CronJobObservation};
use crate::{
    drivers::{
        Observation, ObserveContext,
        common::{
            container::{ContainerGroup, ImageSettings},
            error::ObserveError,
        },
        workload::{
            rolling::{Rolling, RollingObservation},
            stateful_set::{self, StatefulSetObservation},
        },
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        write::Write,
    },
};

/// A kind of workload. The variants are in the default order of an upgrade, which tries a version first where it is
/// easiest to take back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, strum::EnumIter)]
#[strum(ascii_case_insensitive)]
pub enum AppKind {
    Deployment,
    DaemonSet,
    StatefulSet,
    CronJob,
}

impl AppKind {
    /// The name of a workload within its app, such as `deployment/api`.
    pub fn id(self, name: &str) -> String {
        format!("{}/{name}", self.to_string().to_lowercase())
    }

    pub async fn list(self, reader: &mut Reader, namespace: &str, filter: Filter) -> Result<Vec<AppObject>, ApiError> {
        Ok(match self {
            Self::Deployment => reader.list(namespace, filter).await?.into_iter().map(AppObject::Deployment).collect(),
            Self::DaemonSet => reader.list(namespace, filter).await?.into_iter().map(AppObject::DaemonSet).collect(),
            Self::StatefulSet => {
                reader.list(namespace, filter).await?.into_iter().map(AppObject::StatefulSet).collect()
            }
            Self::CronJob => reader.list(namespace, filter).await?.into_iter().map(AppObject::CronJob).collect(),
        })
    }

    fn permissions(self, verbs: &[&'static str], namespace: &str) -> Vec<Permission> {
        let (group, resource) = match self {
            Self::Deployment => ("apps", "deployments"),
            Self::DaemonSet => ("apps", "daemonsets"),
            Self::StatefulSet => ("apps", "statefulsets"),
            Self::CronJob => ("batch", "cronjobs"),
        };
        Permission::for_verbs(verbs, group, resource, namespace)
    }
}

/// The permissions to look for every kind of workload, and to upgrade the `upgraded` kinds.
pub fn permissions(namespace: &str, upgraded: impl Iterator<Item = AppKind>) -> Vec<Permission> {
    let mut needed = Permission::for_verbs(&["list", "watch"], "", "pods", namespace);
    for kind in AppKind::iter() {
        needed.extend(kind.permissions(&["list", "watch"], namespace));
    }
    for kind in upgraded {
        needed.extend(kind.permissions(&["patch"], namespace));
        needed.extend(match kind {
            AppKind::Deployment => Deployment::optional_permissions(namespace),
            AppKind::DaemonSet => DaemonSet::optional_permissions(namespace),
            AppKind::StatefulSet => stateful_set::pod_permissions(namespace),
            AppKind::CronJob => Vec::new(),
        });
    }
    needed
}

/// A workload as the API server lists it.
pub enum AppObject {
    Deployment(Arc<Deployment>),
    DaemonSet(Arc<DaemonSet>),
    StatefulSet(Arc<StatefulSet>),
    CronJob(Arc<CronJob>),
}

impl AppObject {
    pub fn kind(&self) -> AppKind {
        match self {
            Self::Deployment(_) => AppKind::Deployment,
            Self::DaemonSet(_) => AppKind::DaemonSet,
            Self::StatefulSet(_) => AppKind::StatefulSet,
            Self::CronJob(_) => AppKind::CronJob,
        }
    }

    pub fn metadata(&self) -> &ObjectMeta {
        match self {
            Self::Deployment(object) => &object.metadata,
            Self::DaemonSet(object) => &object.metadata,
            Self::StatefulSet(object) => &object.metadata,
            Self::CronJob(object) => &object.metadata,
        }
    }

    pub fn name(&self) -> &str {
        self.metadata().name.as_deref().unwrap_or_default()
    }

    pub fn id(&self) -> String {
        self.kind().id(self.name())
    }

    pub fn template(&self) -> Option<&PodTemplateSpec> {
        match self {
            Self::Deployment(object) => Some(&object.spec.as_ref()?.template),
            Self::DaemonSet(object) => Some(&object.spec.as_ref()?.template),
            Self::StatefulSet(object) => Some(&object.spec.as_ref()?.template),
            Self::CronJob(object) => cron_job::template(object),
        }
    }

    /// `None` for a CronJob, whose pods are not read.
    pub fn pod_selector(&self) -> Option<&LabelSelector> {
        match self {
            Self::Deployment(object) => Some(&object.spec.as_ref()?.selector),
            Self::DaemonSet(object) => Some(&object.spec.as_ref()?.selector),
            Self::StatefulSet(object) => Some(&object.spec.as_ref()?.selector),
            Self::CronJob(_) => None,
        }
    }

    /// Whether the workload should have a pod that can show if a version works.
    pub fn wants_pods(&self) -> bool {
        let desired = match self {
            Self::Deployment(object) => object.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1),
            Self::DaemonSet(object) => object.status.as_ref().map_or(0, |status| status.desired_number_scheduled),
            Self::StatefulSet(object) => object.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or(1),
            Self::CronJob(_) => 0,
        };
        desired > 0
    }

    /// Observes the workload as its own driver does. `pods` selects the pods of the whole app.
    pub async fn observe(
        &self,
        title: String,
        settings: ImageSettings<'_>,
        pods: &LabelSelector,
        context: &mut ObserveContext<'_>,
    ) -> Result<Box<dyn WorkloadObservation>, ObserveError> {
        Ok(match self {
            Self::Deployment(object) => {
                Box::new(RollingObservation::read_pods(object.clone(), title, settings, pods, context).await?)
            }
            Self::DaemonSet(object) => {
                Box::new(RollingObservation::read_pods(object.clone(), title, settings, pods, context).await?)
            }
            Self::StatefulSet(object) => {
                Box::new(StatefulSetObservation::read_pods(object.clone(), title, settings, pods, context).await?)
            }
            Self::CronJob(object) => {
                Box::new(CronJobObservation::read(object.clone(), title, settings, context).await?)
            }
        })
    }
}

/// The observation of one workload of an app.
pub trait WorkloadObservation: Observation {
    fn containers(&self) -> &ContainerGroup;

    /// Undoes a temporary change that is no longer needed once every pod is replaced.
    fn finishing_write(&self) -> Option<Write> {
        None
    }
}

impl<K: Rolling> WorkloadObservation for RollingObservation<K> {
    fn containers(&self) -> &ContainerGroup {
        &self.containers
    }
}

impl WorkloadObservation for StatefulSetObservation {
    fn containers(&self) -> &ContainerGroup {
        &self.containers
    }

    fn finishing_write(&self) -> Option<Write> {
        self.restore_strategy()
    }
}
