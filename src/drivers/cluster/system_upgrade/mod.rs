//! The driver `systemUpgrade`. It upgrades k3s and RKE2 with Plans for system-upgrade-controller, and deletes the
//! Plans afterwards.

mod next;
mod observation;
mod plan;
mod status;

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::{observation::SystemUpgradeObservation, plan::NodeRole};
use crate::{
    domain::{
        reconcile::target_status::TargetStatus,
        spec::rollout::Capabilities,
        types::{version::Version, wait::Wait},
        upgrade::{VersionChange, attempt::Progress},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{error::into_observation, nodes},
    },
    k8s::{error::ApiError, rbac::Permission},
    schema::text::{FieldError, Text},
};

const GROUP: &str = "upgrade.cattle.io";
const DEFAULT_NAMESPACE: &str = "system-upgrade";
const DEFAULT_SERVICE_ACCOUNT: &str = "system-upgrade";

/// The settings of the driver `systemUpgrade`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SystemUpgradeDriver {
    /// The namespace of system-upgrade-controller. Default: system-upgrade.
    namespace: Option<Text>,
    /// The service account of the upgrade Jobs. Default: system-upgrade.
    service_account_name: Option<Text>,
    /// The upgrade image without a tag, for a mirror. Default: rancher/k3s-upgrade or rancher/rke2-upgrade.
    image: Option<Text>,
    /// How many agents are upgraded at once. Servers are always upgraded one at a time. Default: 1.
    concurrency: Option<u16>,
    /// Drains each agent in addition to cordoning it. Default: false.
    drain: bool,
}

/// `k3s` or `rke2`, from a version's build suffix such as `+k3s1`.
fn distribution(version: &Version) -> Option<&'static str> {
    let (_, build) = version.as_str().split_once('+')?;
    ["k3s", "rke2"].into_iter().find(|name| build.strip_prefix(name).is_some_and(|number| !number.is_empty()))
}

impl SystemUpgradeDriver {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(DEFAULT_NAMESPACE)
    }

    fn job_delete_permissions(&self) -> Vec<Permission> {
        Permission::for_verbs(&["delete"], "batch", "jobs", self.namespace())
    }

    /// The `spec` of the Plan for one role.
    fn plan_spec(&self, role: NodeRole, to: &Version) -> Value {
        let default_image = || format!("rancher/{}-upgrade", distribution(to).unwrap_or_default());
        let image = self.image.as_ref().map_or_else(default_image, Text::to_string);
        let mut spec = json!({
            "version": to.with_v_prefix_of(&"v".into()),
            "upgrade": {"image": image},
            "serviceAccountName": self.service_account_name.as_deref().unwrap_or(DEFAULT_SERVICE_ACCOUNT),
            "nodeSelector": {"matchExpressions": role.match_expressions()},
            "tolerations": [{"operator": "Exists"}],
            // Without a concurrency, a Plan selects no node and is complete at once.
            "concurrency": if role == NodeRole::Agent { self.concurrency.unwrap_or(1) } else { 1 },
            "cordon": true,
        });
        if role == NodeRole::Agent && self.drain {
            spec["drain"] = json!({"force": true});
        }
        spec
    }
}

#[async_trait(?Send)]
impl Driver for SystemUpgradeDriver {
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        if let Some(namespace) = &self.namespace {
            namespace.validate_name("namespace")?;
        }
        if let Some(name) = &self.service_account_name {
            name.validate_name("serviceAccountName")?;
        }
        if self.concurrency == Some(0) {
            return Err(FieldError::at("concurrency", "0 would select no node; use 1 or more"));
        }
        let image_name = self.image.as_ref().and_then(|image| image.rsplit('/').next());
        if image_name.is_some_and(|name| name.is_empty() || name.contains([':', '@'])) {
            return Err(FieldError::at("image", "give the image with no tag, because the version becomes the tag"));
        }
        if distribution(to).is_none() || !to.has_patch_number() {
            let message = format!("{to} is not a k3s or RKE2 release, such as v1.33.4+k3s1 or v1.33.4+rke2r1");
            return Err(FieldError::in_version(message));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { namespace, image, service_account_name: _, concurrency: _, drain } = self;
        json!({"namespace": namespace, "image": image, "drain": drain})
    }

    fn permissions(&self) -> Vec<Permission> {
        let plans =
            Permission::for_verbs(&["list", "watch", "create", "patch", "delete"], GROUP, "plans", self.namespace());
        let jobs = Permission::for_verbs(&["list", "watch"], "batch", "jobs", self.namespace());
        [plans, jobs, Permission::optional(self.job_delete_permissions()), nodes::permissions()].concat()
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.drain
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_mins(30)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        into_observation(SystemUpgradeObservation::read(self, context.clients.kubernetes, context.to).await)
    }
}

impl Observation for SystemUpgradeObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        self.target_status(to, last_change)
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        (self.next_action(context), self.nodes.progress(context.to))
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.exclusion_warnings.clone()
    }

    fn cleanup(&self, context: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        self.next_cleanup(context.to).map(CleanupAction::write)
    }
}
