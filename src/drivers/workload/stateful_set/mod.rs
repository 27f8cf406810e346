//! Driver `statefulSet`.
//!
//! The controller's own rolling update deletes pods past their disruption budget. So the set is switched to
//! `OnDelete` together with the new image, and its pods are evicted one at a time.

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

use self::observation::StatefulSetObservation;
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence, progress::PodsByRevision},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, InvalidTarget, Observation, ObserveContext, TargetObject,
        common::{
            container::{ImagePlan, workload_driver},
            disruption_budgets::DisruptionBudgets,
            owners, refused_pods,
            target_ref::TargetRef,
        },
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        read::{Filter, Reader},
        resources::pods,
        write::Write,
    },
    schema::text::FieldError,
};

workload_driver!(StatefulSetDriver);

/// The plan and its undo.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StatefulSetPlan {
    #[serde(flatten)]
    images: ImagePlan,
    strategy: StatefulSetUpdateStrategy,
    /// The revisions of the pods from before the upgrade, which a rollback leaves alone.
    revisions: Vec<String>,
    /// The UIDs of the pods that were not ready, which a repair replaces first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unready: Vec<String>,
}

#[async_trait(?Send)]
impl Driver for StatefulSetDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        self.here().validate()?;
        self.images().validate(to)
    }

    fn accepts_digest(&self) -> bool {
        true
    }

    fn target(&self) -> TargetObject {
        self.here().target("apps/v1", "StatefulSet")
    }

    fn target_ref(&self) -> Option<TargetRef<'_>> {
        Some(self.here())
    }

    fn identity(&self) -> Value {
        self.workload_identity()
    }

    fn permissions(&self) -> Vec<Permission> {
        let namespace = self.here().namespace();
        let mut needed = self.here().permissions(&["list", "watch", "patch"], "apps", "statefulsets");
        needed.extend(Permission::for_verbs(&["list", "watch", "delete"], "", "pods", namespace));
        needed.extend(Permission::for_verbs(&["create"], "", "pods/eviction", namespace));
        needed.extend(Permission::for_verbs(&["list", "watch"], "policy", "poddisruptionbudgets", namespace));
        needed.extend(refused_pods::permissions(namespace));
        needed
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(10)
    }

    /// Its status counts its pods, so one that turns unready or is replaced shows there.
    /// What becomes of a pod that is unready already does not.
    async fn fingerprint(&self, reader: &mut Reader) -> Option<String> {
        let set = self.here().find::<StatefulSet>(reader).await.ok()?.ok()?;
        let ready = set.status.as_ref()?.ready_replicas.unwrap_or(0);
        if ready < set.spec.as_ref()?.replicas.unwrap_or(1) {
            return None;
        }
        set.metadata.resource_version.clone()
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let namespace = &self.namespace;
        let set = match self.here().find::<StatefulSet>(reader).await? {
            Ok(set) => set,
            Err(why) => return Ok(Box::new(InvalidTarget(why))),
        };
        let selector = set.spec.as_ref().map(|spec| spec.selector.clone()).unwrap_or_default();
        let mut view = match StatefulSetObservation::new(self, set, context.to) {
            Ok(view) => view,
            Err(why) => return Ok(Box::new(InvalidTarget(why))),
        };
        // Most reads are of a set that has arrived, and has no pod to evict.
        if !view.claims_to_run(context.to) {
            view.budgets = DisruptionBudgets(reader.list(namespace, Filter::All).await?);
        }
        if context.timers.is_none() {
            view.containers.check_digest_pinning(view.set.as_ref(), context.to, reader.client()).await?;
        }
        // After those, so that what an eviction rests on is the freshest.
        let pods = pods::selected(reader, namespace, &selector).await?;
        view.set_pods(&pods);
        if view.missing_ordinal().is_some() {
            let cause = refused_pods::cause(view.set.as_ref(), &pods, context.timers.is_some(), reader.client());
            view.pod_creation_error = Box::pin(cause).await;
        }
        Ok(Box::new(view))
    }
}

impl Observation for StatefulSetObservation {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        status::survey(self, to, last_move)
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        next::next(self, goal)
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.set.metadata, &self.title).into_iter().chain(self.containers.warnings()).collect()
    }

    fn evictions(&self, to: &Version) -> Vec<Write> {
        status::evictions(self, to)
    }

    fn lap(&self) -> Option<&str> {
        self.update_revision().map(String::as_str)
    }

    fn pods(&self) -> Option<PodsByRevision> {
        self.update_revision()?;
        let (updated, old): (Vec<_>, Vec<_>) = self.pods.values().partition(|pod| self.is_updated(pod));
        Some(PodsByRevision { updated: pods::instances(updated, 0), old: old.len() })
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        hold::tidy(self, goal, failed).map(CleanupAction::write)
    }
}
