//! The key `verify`, and what its object shows: which commit has been applied, which versions run, and how healthy.

mod argo_cd;
mod flux;
mod workloads;

use std::{
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use kube::{ResourceExt, api::DynamicObject};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::workloads::WorkloadRef;
use crate::{
    clients::git::CommitId,
    drivers::{
        ManagementAccess, ObserveContext, TargetObject,
        common::{
            error::{ObserveError, TargetError},
            managed_workloads::Workloads,
            target_ref::TargetRef,
        },
    },
    k8s::{
        error::{ApiError, ErrorKind},
        rbac::Permission,
        read::Reader,
    },
    schema::{
        scalars::not_blank,
        text::{FieldError, Text},
        yaml_field::YamlPath,
    },
};

/// The name under which [`Delivery::versions`] has a chart's version.
pub const CHART: &str = "chart";

/// The object that shows whether a change has reached the cluster.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub enum VerifySettings {
    /// A Flux HelmRelease.
    HelmRelease(SyncObjectRef),
    /// A Flux Kustomization.
    Kustomization(SyncObjectRef),
    /// An Argo CD Application.
    ArgoCd(SyncObjectRef),
    Deployment(VerifiedWorkloadRef),
    StatefulSet(VerifiedWorkloadRef),
    DaemonSet(VerifiedWorkloadRef),
}

/// An object of Flux or Argo CD.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SyncObjectRef {
    /// The cluster that has the object, by its name in the fleet. Default: the cluster that is being upgraded.
    #[serde(default, deserialize_with = "not_blank", skip_serializing_if = "Option::is_none")]
    management: Option<Text>,
    namespace: Text,
    name: Text,
}

/// A workload whose image has the version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VerifiedWorkloadRef {
    namespace: Text,
    name: Text,
    /// The container whose image has the version. Default: whichever has the version that is in Git.
    container: Option<Text>,
}

/// A kind that `verify` can name, or that is read on the way to the pods.
#[derive(Clone, Copy, PartialEq)]
struct VerifiedKind {
    api_version: &'static str,
    name: &'static str,
    plural: &'static str,
}

/// How far a controller has come with its object. Each message names the object.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum SyncState {
    #[default]
    Ready,
    /// A Kustomization is in one of its regular passes, or on its way to a later commit.
    Rechecking(String),
    Reconciling(String),
    /// The status is older than the spec.
    Stale(String),
    Failed(String),
}

/// What the cluster shows of the value's delivery.
#[derive(Default)]
pub struct Delivery {
    pub uid: String,
    /// The object in `verify`, as messages name it.
    pub title: String,
    pub state: SyncState,
    /// The commits that have been applied, and the commits of the latest try: one for each Git source.
    pub applied: Vec<CommitId>,
    pub attempted: Vec<CommitId>,
    /// The object has one source, so a commit that the repository lacks shows a mistake in the settings.
    pub has_single_source: bool,
    /// The folders of the repository that the object applies. An empty text is the whole repository.
    pub source_paths: Vec<String>,
    /// The field's value in the object itself, if the file in Git is that object's manifest.
    pub live_value: Option<String>,
    /// The chart's version in the latest try.
    pub attempted_chart: Option<String>,
    /// Each chart's version and each container's tag, with a name for its place.
    pub versions: Vec<(String, String)>,
    pub workloads: Workloads,
    /// Why the workloads are unknown.
    pub unread_workloads: Option<String>,
    /// Whether the object's readiness says anything about its pods.
    pub checks_health: bool,
    /// Why no commit would be applied.
    pub switched_off: Option<String>,
}

impl Delivery {
    /// Whether the file is in a folder that the object applies.
    pub fn has_in_source(&self, file: &str) -> bool {
        let contains = |folder: &String| {
            let names = Path::new(folder).components().filter(|part| matches!(part, Component::Normal(_)));
            Path::new(file).starts_with(names.collect::<PathBuf>())
        };
        self.source_paths.iter().any(contains)
    }
}

impl VerifiedKind {
    fn group(self) -> &'static str {
        self.api_version.split('/').next().unwrap_or_default()
    }

    async fn find(self, object: TargetRef<'_>, reader: &mut Reader) -> Result<Arc<DynamicObject>, ObserveError> {
        let resource = reader.kind(self.api_version, self.name).await?;
        object.find_dynamic(&resource.ok_or(TargetError::kind_not_served(self.name, self.api_version))?, reader).await
    }
}

/// `None` if the credentials may not read it, or the cluster has no such kind.
fn if_readable<T>(read: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match read {
        Err(error) if matches!(error.kind, ErrorKind::Forbidden | ErrorKind::NotFound) => Ok(None),
        read => read.map(Some),
    }
}

impl SyncState {
    fn severity(&self) -> u8 {
        match self {
            Self::Ready => 0,
            Self::Rechecking(_) => 1,
            Self::Reconciling(_) => 2,
            Self::Failed(_) => 3,
            Self::Stale(_) => 4,
        }
    }
}

impl VerifySettings {
    fn parts(&self) -> (VerifiedKind, TargetRef<'_>) {
        let (kind, namespace, name) = match self {
            Self::HelmRelease(object) => (flux::HELM_RELEASE, &object.namespace, &object.name),
            Self::Kustomization(object) => (flux::KUSTOMIZATION, &object.namespace, &object.name),
            Self::ArgoCd(object) => (argo_cd::APPLICATION, &object.namespace, &object.name),
            Self::Deployment(object) => (workloads::DEPLOYMENT, &object.namespace, &object.name),
            Self::StatefulSet(object) => (workloads::STATEFUL_SET, &object.namespace, &object.name),
            Self::DaemonSet(object) => (workloads::DAEMON_SET, &object.namespace, &object.name),
        };
        (kind, TargetRef { namespace: Some(namespace), name: Some(name), selector: None })
    }

    fn management_name(&self) -> Option<&str> {
        match self {
            Self::HelmRelease(object) | Self::Kustomization(object) | Self::ArgoCd(object) => {
                object.management.as_deref()
            }
            Self::Deployment(_) | Self::StatefulSet(_) | Self::DaemonSet(_) => None,
        }
    }

    pub fn validate(&self) -> Result<(), FieldError> {
        self.parts().1.validate().map_err(|error| FieldError::at("verify", error.message))
    }

    /// The Lease is in the upgraded cluster, which need not have the namespace of an object in a management cluster.
    pub fn target(&self) -> TargetObject {
        let (kind, object) = self.parts();
        let namespace = object.namespace.filter(|_| self.management_name().is_none());
        TargetRef { namespace, ..object }.target(kind.api_version, kind.name)
    }

    /// The permissions in the cluster that has the object.
    fn object_permissions(&self) -> Vec<Permission> {
        let (kind, object) = self.parts();
        let mut permissions = object.permissions(&["list", "watch"], kind.group(), kind.plural);
        if kind != argo_cd::APPLICATION {
            let has_releases = kind == flux::KUSTOMIZATION;
            let related = [flux::KUSTOMIZATION, flux::GIT_REPOSITORY]
                .into_iter()
                .chain(has_releases.then_some(flux::HELM_RELEASE));
            let related =
                related.flat_map(|kind| Permission::for_verbs(&["list", "watch"], kind.group(), kind.plural, ""));
            permissions.extend(Permission::optional(related));
        }
        permissions
    }

    /// The permissions in the upgraded cluster.
    pub fn permissions(&self) -> Vec<Permission> {
        let (kind, object) = self.parts();
        let mut permissions = workloads::permissions(kind, object.namespace());
        if self.management_name().is_none() {
            permissions.extend(self.object_permissions());
        }
        permissions
    }

    pub fn management(&self) -> Option<ManagementAccess<'_>> {
        Some(ManagementAccess {
            cluster: self.management_name()?,
            permissions: self.object_permissions(),
            has_target: false,
        })
    }

    /// Reads the object, and then its workloads, so that they are never older than what the object has applied.
    pub async fn read(&self, path: &YamlPath, context: &mut ObserveContext<'_>) -> Result<Delivery, ObserveError> {
        let is_during_attempt = context.attempt.is_some();
        let wants_sources = is_during_attempt || context.is_waiting;
        let reader = &mut *context.clients.kubernetes;
        let (mut delivery, refs) = match self.management_name().zip(context.management) {
            None => self.read_object(path, wants_sources, reader).await?,
            Some((name, endpoint)) => {
                let read = async { self.read_object(path, wants_sources, reader.peer(endpoint).await?).await };
                read.await.map_err(|error| match error {
                    ObserveError::Api(error) => error.in_management_cluster(name).into(),
                    invalid @ ObserveError::InvalidTarget(_) => invalid,
                })?
            }
        };
        let container = match self {
            Self::Deployment(object) | Self::StatefulSet(object) | Self::DaemonSet(object) => {
                object.container.as_deref()
            }
            Self::HelmRelease(_) | Self::Kustomization(_) | Self::ArgoCd(_) => None,
        };
        match workloads::read(&refs, is_during_attempt, reader).await {
            Ok(found) => delivery.workloads = found,
            Err(error) if error.kind == ErrorKind::Forbidden => delivery.unread_workloads = Some(error.to_string()),
            Err(error) => return Err(error.into()),
        }
        delivery.versions.extend(workloads::image_tags(&delivery.workloads, container));
        Ok(delivery)
    }

    async fn read_object(
        &self,
        path: &YamlPath,
        wants_sources: bool,
        reader: &mut Reader,
    ) -> Result<(Delivery, Vec<WorkloadRef>), ObserveError> {
        let (kind, target) = self.parts();
        let object = kind.find(target, reader).await?;
        let mut delivery =
            Delivery { uid: object.uid().unwrap_or_default(), title: target.title(kind.name), ..Delivery::default() };
        let refs = match self {
            Self::HelmRelease(_) => vec![flux::read_helm_release(&object, CHART, &mut delivery)],
            Self::Kustomization(_) => flux::read_kustomization(&object, reader, &mut delivery).await?,
            Self::ArgoCd(_) => argo_cd::read_application(&object, &mut delivery),
            Self::Deployment(_) | Self::StatefulSet(_) | Self::DaemonSet(_) => {
                WorkloadRef::named("apps", kind.name, target.namespace(), target.name()).into_iter().collect()
            }
        };
        // Admission may rewrite a workload's image, so only its tag is compared.
        if kind.group() != "apps" {
            delivery.live_value = path.read_in_spec(&json!(object)).map(String::from);
        }
        if wants_sources && kind != argo_cd::APPLICATION {
            delivery.switched_off = flux::find_suspended(kind, object, reader).await?;
        }
        Ok((delivery, refs))
    }
}
