//! Driver `systemUpgrade`: k3s and RKE2, through Plans that last as long as the upgrade does.

mod observation;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::ResourceExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::observation::SystemUpgradeObservation;
use crate::{
    domain::{spec::rollout::Capabilities, types::version::Version},
    drivers::{
        Driver, Observation, ObserveContext, TargetObject,
        common::{
            nodes::{self, CONTROL_PLANE_LABEL, Node, Nodes, OS_LABEL, VIRTUAL_NODE_LABELS},
            target_ref::not_served,
        },
        or_invalid,
    },
    k8s::{
        error::ApiError,
        rbac::{self, Permission},
        read::{Filter, if_served},
        resources::custom::{Conditions, custom_resource, parts},
    },
    schema::text::{FieldError, Text},
};

const GROUP: &str = "upgrade.cattle.io";
const ETCD: &str = "node-role.kubernetes.io/etcd";
const STOCK: &str = "system-upgrade";

custom_resource!(Plan("upgrade.cattle.io", "v1", "plans") { spec: PlanSpec, status: PlanStatus });

parts! {
    PlanSpec { version: String, upgrade: Container, node_selector: LabelSelector }
    Container { image: String }
    PlanStatus { latest_version: String, applying: Vec<String>, conditions: Conditions }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct SystemUpgradeDriver {
    /// The controller's. Default: system-upgrade.
    namespace: Option<Text>,
    /// The Jobs'. Default: system-upgrade.
    service_account_name: Option<Text>,
    /// With no tag, for a mirror. Default: rancher/k3s-upgrade or rancher/rke2-upgrade.
    image: Option<Text>,
    /// Agents at once; servers always go one by one. Default: 1.
    concurrency: Option<u16>,
    /// Drain each agent, and not only cordon it. Default: false.
    drain: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum NodeRole {
    /// A server that runs etcd, and no API server.
    Etcd,
    Server,
    Agent,
}

impl NodeRole {
    const IN_ORDER: [Self; 3] = [Self::Etcd, Self::Server, Self::Agent];

    fn plan_name(self) -> &'static str {
        match self {
            Self::Etcd => "fleetup-etcd",
            Self::Server => "fleetup-server",
            Self::Agent => "fleetup-agent",
        }
    }

    fn of(node: &Node) -> Self {
        if node.is_control_plane() {
            Self::Server
        } else if node.labels().contains_key(ETCD) {
            Self::Etcd
        } else {
            Self::Agent
        }
    }

    /// The `matchExpressions` for the nodes that [`Self::of`] gives this role.
    fn selector(self) -> Vec<Value> {
        let with = |key, is_there| json!({"key": key, "operator": if is_there { "Exists" } else { "DoesNotExist" }});
        let mut all = vec![with(CONTROL_PLANE_LABEL, self == Self::Server)];
        all.extend((self != Self::Server).then(|| with(ETCD, self == Self::Etcd)));
        let left_out = [(OS_LABEL, "windows")].into_iter().chain(VIRTUAL_NODE_LABELS);
        all.extend(left_out.map(|(key, value)| json!({"key": key, "operator": "NotIn", "values": [value]})));
        all
    }
}

fn distribution(version: &Version) -> Option<&'static str> {
    let (_, build) = version.as_str().split_once('+')?;
    ["k3s", "rke2"].into_iter().find(|name| build.strip_prefix(name).is_some_and(|number| !number.is_empty()))
}

impl SystemUpgradeDriver {
    fn namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(STOCK)
    }

    fn delete_jobs(&self) -> Vec<Permission> {
        Permission::for_verbs(&["delete"], "batch", "jobs", self.namespace())
    }

    fn spec(&self, role: NodeRole, to: &Version) -> Value {
        let stock = || format!("rancher/{}-upgrade", distribution(to).unwrap_or_default());
        let image = self.image.as_ref().map_or_else(stock, Text::to_string);
        let mut spec = json!({
            "version": to.with_v_prefix_of(&"v".into()),
            "upgrade": {"image": image},
            "serviceAccountName": self.service_account_name.as_deref().unwrap_or(STOCK),
            "nodeSelector": {"matchExpressions": role.selector()},
            "tolerations": [{"operator": "Exists"}],
            // Without this it selects no node, and is complete at once.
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
        self.namespace.iter().try_for_each(|it| it.validate_name("namespace"))?;
        self.service_account_name.iter().try_for_each(|it| it.validate_name("serviceAccountName"))?;
        if self.concurrency == Some(0) {
            return Err(FieldError::at("concurrency", "0 would select no node"));
        }
        if self
            .image
            .as_ref()
            .and_then(|it| it.rsplit('/').next())
            .is_some_and(|it| it.is_empty() || it.contains([':', '@']))
        {
            return Err(FieldError::at("image", "give it with no tag: the version becomes that"));
        }
        let unfit = || FieldError::in_version(format!("{to} is no release, such as v1.33.4+k3s1 or v1.33.4+rke2r1"));
        distribution(to).filter(|_| to.has_patch_number()).map(drop).ok_or_else(unfit)
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { namespace, image, service_account_name: _, concurrency: _, drain: _ } = self;
        json!({"namespace": namespace, "image": image})
    }

    fn permissions(&self) -> Vec<Permission> {
        let plans =
            Permission::for_verbs(&["list", "watch", "create", "patch", "delete"], GROUP, "plans", self.namespace());
        let jobs = Permission::for_verbs(&["list", "watch"], "batch", "jobs", self.namespace());
        [plans, jobs, Permission::optional(self.delete_jobs()), nodes::permissions()].concat()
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
        let reader = &mut *context.clients.kubernetes;
        let Some(plans) = if_served(reader.list::<Plan>(self.namespace(), Filter::All).await)? else {
            return Ok(or_invalid(Err::<SystemUpgradeObservation, _>(not_served("Plan", "upgrade.cattle.io/v1"))));
        };
        let ours = format!("{GROUP}/plan in ({})", NodeRole::IN_ORDER.map(NodeRole::plan_name).join(","));
        let jobs = reader.list::<Job>(self.namespace(), Filter::Labels(ours)).await?;
        let why = "the upgrade image is for Linux, so Windows nodes are left out; upgrade them yourself";
        let nodes = Nodes::read(reader).await?.excluding(Node::is_windows, why);
        let mut view = SystemUpgradeObservation { settings: self.clone(), plans, jobs, nodes, may_delete_jobs: true };
        if view.leftover_job(context.to).is_some() {
            view.may_delete_jobs = rbac::missing(reader.client(), &self.delete_jobs()).await?.is_none();
        }
        Ok(Box::new(view))
    }
}
