//! The drivers `deployment` and `daemonSet`. One patch sets the image, and the workload's controller replaces the pods.

mod cleanup;
mod hold;
pub(in crate::drivers) mod kinds;
mod next;
mod observation;
mod revisions;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::Resource;
use serde_json::Value;

pub(super) use self::{kinds::Rolling, observation::RollingObservation};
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
        common::{container::workload_driver, error::into_observation, owners, target_ref::TargetRef, workload_pods},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::FieldError,
};

/// Declares the settings of the driver for one workload kind, and implements `Driver` for them.
macro_rules! rolling_driver {
    ($(#[$doc:meta])* $name:ident, $kind:ty) => {
        workload_driver!($(#[$doc])* $name);

        #[async_trait(?Send)]
        impl Driver for $name {
            fn validate(&self, to: &Version) -> Result<(), FieldError> {
                self.object_ref().validate()?;
                self.image_settings().validate(to)
            }

            fn accepts_digest(&self) -> bool {
                true
            }

            fn target(&self) -> TargetObject {
                self.object_ref().target("apps/v1", &<$kind>::kind(&()))
            }

            fn target_ref(&self) -> Option<TargetRef<'_>> {
                Some(self.object_ref())
            }

            fn identity(&self) -> Value {
                self.workload_identity()
            }

            fn permissions(&self) -> Vec<Permission> {
                let target = self.object_ref();
                let workload = target.permissions(&["list", "watch", "patch"], "apps", &<$kind>::plural(&()));
                let pods = Permission::for_verbs(&["list", "watch"], "", "pods", target.namespace());
                [workload, pods, <$kind>::optional_permissions(target.namespace())].concat()
            }

            fn default_deadline(&self) -> Duration {
                Duration::from_mins(10)
            }

            fn capabilities(&self) -> Capabilities {
                Capabilities { reversible: true, pausable: false, whole_cluster: false }
            }

            async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
                let result = RollingObservation::<$kind>::read(self.object_ref(), self.image_settings(), context).await;
                into_observation(result)
            }
        }
    };
}

rolling_driver!(
    /// The settings of the driver `deployment`.
    DeploymentDriver,
    Deployment
);
rolling_driver!(
    /// The settings of the driver `daemonSet`.
    DaemonSetDriver,
    DaemonSet
);

impl<K: Rolling> Observation for RollingObservation<K> {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Ok(self.target_status(to, last_change))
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

    fn pods(&self, _: &AttemptContext<'_>) -> Option<PodsByRevision> {
        Some(workload_pods::by_revision(&self.pods, |pod| self.is_updated(pod)))
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(self.object.meta(), &self.title).into_iter().chain(self.containers.warnings()).collect()
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}
