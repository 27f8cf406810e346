//! Drivers `deployment` and `daemonSet`. One patch sets the image, and their own controllers replace the pods.

mod hold;
mod kinds;
mod observation;
mod revisions;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::Resource;
use serde_json::Value;

use self::{kinds::Rolling, observation::RollingObservation};
use crate::{
    domain::{spec::rollout::Capabilities, types::version::Version},
    drivers::{
        Driver, Observation, ObserveContext, TargetObject,
        common::{container::workload_driver, target_ref::TargetRef},
        or_invalid,
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::FieldError,
};

macro_rules! rolling_driver {
    ($name:ident, $kind:ty) => {
        workload_driver!($name);

        #[async_trait(?Send)]
        impl Driver for $name {
            fn validate(&self, to: &Version) -> Result<(), FieldError> {
                self.here().validate()?;
                self.images().validate(to)
            }

            fn accepts_digest(&self) -> bool {
                true
            }

            fn target(&self) -> TargetObject {
                self.here().target("apps/v1", &<$kind>::kind(&()))
            }

            fn target_ref(&self) -> Option<TargetRef<'_>> {
                Some(self.here())
            }

            fn identity(&self) -> Value {
                self.workload_identity()
            }

            fn permissions(&self) -> Vec<Permission> {
                let own = self.here().permissions(&["list", "watch", "patch"], "apps", &<$kind>::plural(&()));
                let namespace = self.here().namespace();
                let pods = Permission::for_verbs(&["list", "watch"], "", "pods", namespace);
                [own, pods, <$kind>::optional_permissions(namespace)].concat()
            }

            fn default_deadline(&self) -> Duration {
                Duration::from_mins(10)
            }

            fn capabilities(&self) -> Capabilities {
                Capabilities { pausable: false, ..Capabilities::default() }
            }

            async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
                Ok(or_invalid(RollingObservation::<$kind>::read(self.here(), self.images(), context).await?))
            }
        }
    };
}

rolling_driver!(DeploymentDriver, Deployment);
rolling_driver!(DaemonSetDriver, DaemonSet);
