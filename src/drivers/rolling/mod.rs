//! Drivers `deployment` and `daemonSet`. One patch sets the image, and their own controllers replace the pods.

mod hold;
mod kinds;
mod view;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment};
use kube::Resource;

use self::view::View;
use super::{
    Driver, Focus, Observation, Target, container, or_unfit,
    place::{Place, namespaced_driver},
};
use crate::{
    config::text::{Mistake, Text},
    domain::{rollout::Nature, version::Version},
    k8s::{access::Permission, error::ApiError, reader::Reader},
};

macro_rules! rolling_driver {
    ($name:ident, $kind:ty) => {
        namespaced_driver! {
            pub struct $name {
                /// The container whose image changes. It may be left out when there is only one.
                container: Option<Text>,
                /// Moves the image to this repository, too.
                repository: Option<Text>,
            }
        }

        #[async_trait(?Send)]
        impl Driver for $name {
            fn validate(&self, to: &Version) -> Result<(), Mistake> {
                self.here().validate()?;
                container::validate(self.container.as_ref(), self.repository.as_ref(), to)
            }

            fn target(&self) -> Target {
                self.here().target("apps/v1", &<$kind>::kind(&()))
            }

            fn place(&self) -> Option<Place<'_>> {
                Some(self.here())
            }

            fn permissions(&self) -> Vec<Permission> {
                let own = self.here().permissions(&["list", "watch", "patch"], "apps", &<$kind>::plural(&()));
                [own, Permission::each(&["list", "watch"], "", "pods", self.here().namespace())].concat()
            }

            fn default_deadline(&self) -> Duration {
                Duration::from_mins(10)
            }

            fn nature(&self) -> Nature {
                Nature { pausable: false, ..Nature::default() }
            }

            async fn observe(&self, reader: &mut Reader, _: &Focus<'_>) -> Result<Box<dyn Observation>, ApiError> {
                let (container, repository) = (self.container.as_ref(), self.repository.as_ref());
                Ok(or_unfit(View::<$kind>::read(self.here(), container, repository, reader).await?))
            }
        }
    };
}

rolling_driver!(DeploymentDriver, Deployment);
rolling_driver!(DaemonSetDriver, DaemonSet);
