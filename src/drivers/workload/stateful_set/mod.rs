//! The driver `statefulSet`.
//!
//! The StatefulSet controller's own rolling update deletes pods and ignores their disruption budget. So the driver
//! sets `OnDelete` together with the new image, and then evicts the pods one at a time.

mod cleanup;
mod hold;
mod next;
mod observation;
mod status;
#[cfg(test)]
mod tests;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetUpdateStrategy};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use self::observation::StatefulSetObservation;
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{
            image_digests::{DigestPolicy, WantedImage},
            version::Version,
            wait::Wait,
        },
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence, progress::PodsByRevision},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{
            container::{ImagePlan, workload_driver},
            error::into_observation,
            owners, pod_creation,
            target_ref::TargetRef,
            workload_pods,
        },
    },
    k8s::{error::ApiError, rbac::Permission, read::Reader, write::Write},
    schema::text::FieldError,
};

workload_driver!(
    /// The settings of the driver `statefulSet`.
    StatefulSetDriver
);

/// The stored plan of an attempt on a StatefulSet, with what a rollback needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StatefulSetPlan {
    #[serde(flatten)]
    images: ImagePlan,
    /// The user's update strategy, which cleanup restores.
    strategy: StatefulSetUpdateStrategy,
    /// The revisions of the pods from before the upgrade, which a rollback leaves alone.
    revisions: Vec<String>,
    /// The UIDs of the pods that were not ready, which a repair replaces first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unready: Vec<String>,
}

/// The permissions to replace the pods of a StatefulSet.
pub(super) fn pod_permissions(namespace: &str) -> Vec<Permission> {
    let mut needed = Permission::for_verbs(&["list", "watch", "delete"], "", "pods", namespace);
    needed.extend(Permission::for_verbs(&["create"], "", "pods/eviction", namespace));
    needed.extend(Permission::for_verbs(&["list", "watch"], "policy", "poddisruptionbudgets", namespace));
    needed.extend(pod_creation::permissions(namespace));
    needed
}

#[async_trait(?Send)]
impl Driver for StatefulSetDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.object_ref().validate()?;
        self.image_settings().validate(to)
    }

    fn accepts_digest(&self) -> bool {
        true
    }

    fn target(&self) -> TargetObject {
        self.object_ref().target("apps/v1", "StatefulSet")
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.object_ref())
    }

    fn identity(&self) -> Value {
        self.workload_identity()
    }

    fn permissions(&self) -> Vec<Permission> {
        let mut needed = self.object_ref().permissions(&["list", "watch", "patch"], "apps", "statefulsets");
        needed.extend(pod_permissions(self.object_ref().namespace()));
        needed
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(10)
    }

    /// The StatefulSet's resourceVersion, while all pods are ready. The status counts the pods, so the version changes
    /// when a pod turns unready or is replaced.
    /// It does not change when something happens to a pod that is already unready.
    async fn fingerprint(&self, reader: &mut Reader) -> Option<String> {
        let set = self.object_ref().find::<StatefulSet>(reader).await.ok()?;
        let ready = set.status.as_ref()?.ready_replicas.unwrap_or(0);
        if ready < set.spec.as_ref()?.replicas.unwrap_or(1) {
            return None;
        }
        set.metadata.resource_version.clone()
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: true, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(StatefulSetObservation::read(self, context).await)
    }
}

impl Observation for StatefulSetObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn images_to_pin(&self, to: &Version) -> Option<Vec<WantedImage>> {
        self.containers.images_to_pin(to)
    }

    fn use_digests(&mut self, policy: &DigestPolicy) {
        self.containers.use_digests(policy);
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        self.next_action(context)
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.set.metadata, &self.title).into_iter().chain(self.containers.warnings()).collect()
    }

    fn evictions(&self, to: &Version) -> Vec<Write> {
        self.sample_evictions(to)
    }

    fn progress_epoch(&self) -> Option<&str> {
        self.update_revision().map(String::as_str)
    }

    fn pods(&self, _: &AttemptContext<'_>) -> Option<PodsByRevision> {
        self.update_revision()?;
        Some(workload_pods::by_revision(self.pods.values(), |pod| self.is_updated(pod)))
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}
