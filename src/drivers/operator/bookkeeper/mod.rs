//! The driver `bookkeeper`. It sets `spec.version`, and leaves the pods and the StatefulSet to the operator.

mod next;
mod observation;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use serde_json::{Value, json};

use self::observation::BookkeeperObservation;
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{
            error::into_observation,
            owners,
            target_ref::{TargetRef, namespaced_driver},
        },
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::FieldError,
};

const KIND: &str = "BookkeeperCluster";
/// The key under which the annotation `fleetup.io/failed` records a failed version.
const FAILURE_KEY: &str = "version";

namespaced_driver! {
    /// The settings of the driver `bookkeeper`.
    pub struct BookkeeperDriver {}
}

#[async_trait(?Send)]
impl Driver for BookkeeperDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.object_ref().validate()?;
        if to.major_minor().is_none()
            || to.as_str().split('-').next().is_some_and(|number| number.split('.').count() < 3)
        {
            return Err(FieldError::in_version(format!(
                "the BookKeeper operator accepts only versions that start with x.y.z, and {to} does not"
            )));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        self.object_ref().target("bookkeeper.pravega.io/v1alpha1", KIND)
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.object_ref())
    }

    fn identity(&self) -> Value {
        let Self { namespace, name, selector } = self;
        json!({"namespace": namespace, "name": name, "selector": selector})
    }

    fn permissions(&self) -> Vec<Permission> {
        self.object_ref().permissions(&["list", "watch", "patch"], "bookkeeper.pravega.io", "bookkeeperclusters")
    }

    /// Longer than the operator's own deadline, because the operator accepts a rollback only after it
    /// reports a failure.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(15)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: true, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(BookkeeperObservation::read(self.object_ref(), context.clients.kubernetes).await)
    }
}

impl Observation for BookkeeperObservation {
    fn status(&self, to: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let action = self.next_action(context);
        let progress = self.progress(&action);
        (action, progress)
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.cluster.metadata, &self.title)
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.next_cleanup(context, failed).map(CleanupAction::write)
    }
}
