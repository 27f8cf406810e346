//! Reads a cluster's Plans, upgrade Jobs and nodes, and tells whether a Plan is running or has failed.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use kube::{Resource, ResourceExt};

use super::{
    GROUP, SystemUpgradeDriver, distribution,
    plan::{NodeRole, Plan, version_label},
};
use crate::{
    domain::types::{names::short_list, version::Version},
    drivers::common::{
        error::{ObserveError, TargetError},
        nodes::{Node, Nodes},
    },
    k8s::{
        rbac,
        read::{Filter, Reader, if_served},
    },
};

/// One read of a cluster's Plans, upgrade Jobs and nodes.
pub struct SystemUpgradeObservation {
    pub settings: SystemUpgradeDriver,
    /// All Plans in the controller's namespace, including Plans that fleetup did not create.
    pub plans: Vec<Arc<Plan>>,
    /// The Jobs of fleetup's Plans.
    jobs: Vec<Arc<Job>>,
    pub nodes: Nodes,
    /// Whether RBAC lets fleetup delete Jobs. It is checked only if there is a leftover Job.
    pub may_delete_jobs: bool,
}

/// A label that the controller sets on its Jobs: `plan`, `version` or `node`.
fn job_label<'a>(job: &'a Job, key: &str) -> &'a str {
    job.labels().get(&format!("{GROUP}/{key}")).map_or("", String::as_str)
}

/// The message of a Job's condition, such as `Failed` or `Complete`, if the condition is true.
fn job_condition<'a>(job: &'a Job, kind: &str) -> Option<&'a str> {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let condition = conditions.find(|condition| condition.type_ == kind && condition.status == "True")?;
    Some(condition.message.as_deref().unwrap_or_default())
}

async fn read_plans(settings: &SystemUpgradeDriver, reader: &mut Reader) -> Result<Vec<Arc<Plan>>, ObserveError> {
    let plans = if_served(reader.list::<Plan>(settings.namespace(), Filter::All).await)?;
    Ok(plans.ok_or_else(|| TargetError::kind_not_served("Plan", "upgrade.cattle.io/v1"))?)
}

impl SystemUpgradeObservation {
    pub async fn read(settings: &SystemUpgradeDriver, reader: &mut Reader, to: &Version) -> Result<Self, ObserveError> {
        let plans = read_plans(settings, reader).await?;
        let job_selector = format!("{GROUP}/plan in ({})", NodeRole::UPGRADE_ORDER.map(NodeRole::plan_name).join(","));
        let jobs = reader.list::<Job>(settings.namespace(), Filter::Labels(job_selector)).await?;
        let reason = "the upgrade image is for Linux, so Windows nodes are left out; upgrade them yourself";
        let nodes = Nodes::read(reader).await?.excluding(Node::is_windows, reason);
        let mut observation = Self { settings: settings.clone(), plans, jobs, nodes, may_delete_jobs: true };
        if observation.leftover_job(to).is_some() {
            // The watch of the Plans may lag behind that of the Jobs, and a Job that has just failed must be kept.
            reader.relist(&Plan::url_path(&(), Some(settings.namespace())));
            observation.plans = read_plans(settings, reader).await?;
        }
        if observation.leftover_job(to).is_some() {
            observation.may_delete_jobs =
                rbac::missing(reader.client(), &settings.job_delete_permissions()).await?.is_none();
        }
        Ok(observation)
    }

    pub fn nodes_with_role(&self, role: NodeRole) -> Nodes {
        self.nodes.filtered(|node| NodeRole::of(node) == role)
    }

    /// The Plans that fleetup created, for any version.
    pub fn own_plans(&self) -> impl Iterator<Item = &Plan> {
        let is_own = |plan: &&Plan| NodeRole::UPGRADE_ORDER.iter().any(|role| role.plan_name() == plan.name_any());
        self.plans.iter().map(Arc::as_ref).filter(is_own)
    }

    /// fleetup's Plan that upgrades this role to `to`.
    pub fn plan_for(&self, role: NodeRole, to: &Version) -> Option<&Plan> {
        self.own_plans().find(|plan| plan.name_any() == role.plan_name() && to.is_same(&plan.spec.version))
    }

    /// The Plan's Jobs, without the Jobs of an earlier Plan that had the same name.
    fn jobs_of<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a Job> {
        self.jobs.iter().map(Arc::as_ref).filter(|job| {
            job_label(job, "plan") == plan.name_any()
                && job_label(job, "version") == version_label(&plan.spec.version)
                && job.creation_timestamp() >= plan.creation_timestamp()
        })
    }

    /// A failed Job for `to` that has outlived its Plan. The next Plan for that node and version would treat the Job
    /// as its own, and fail.
    pub fn leftover_job(&self, to: &Version) -> Option<&Job> {
        self.jobs.iter().map(Arc::as_ref).find(|job| {
            let has_plan = self.own_plans().any(|plan| plan.name_any() == job_label(job, "plan"));
            let is_for_version = Version::from(job_label(job, "version")).is_same(&version_label(to.as_str()));
            is_for_version && !has_plan && job_condition(job, "Failed").is_some()
        })
    }

    pub fn has_running_job(&self) -> bool {
        let is_running = |job: &Job| job_condition(job, "Failed").is_none() && job_condition(job, "Complete").is_none();
        self.own_plans().any(|plan| self.jobs_of(plan).any(is_running))
    }

    /// Why the Plan has failed, and which nodes are left cordoned. The Jobs are checked first, because progress on one
    /// node can overwrite the Plan's condition about another node.
    pub fn failure(&self, plan: &Plan) -> Option<String> {
        let job_failure = |job: &Job| {
            let cause = job_condition(job, "Failed")?;
            let hint = self.build_date_hint(job, &plan.spec.version.as_str().into()).unwrap_or_default();
            Some(format!("the Job for node {} failed: {cause}{hint}", job_label(job, "node")))
        };
        let conditions = &plan.status.conditions;
        let plan_failure = conditions
            .if_false("Validated")
            .or(conditions.if_false("LatestResolved"))
            .or(conditions.if_false("Complete").filter(|condition| condition.reason == "JobFailed"))
            .map(|condition| format!("Plan {} has {condition}", plan.name_any()));
        let failure = self.jobs_of(plan).find_map(job_failure).or(plan_failure)?;
        let cordoned: Vec<_> =
            self.nodes.all.iter().filter(|node| node.spec.unschedulable).map(|node| node.name_any()).collect();
        let cordoned = if cordoned.is_empty() { "no node".into() } else { short_list(cordoned) };
        Some(format!("{failure}; left cordoned: {cordoned}"))
    }

    /// A likely cause of a failed k3s minor upgrade. The Job's status never names this cause, and the node is already
    /// cordoned when the Job fails.
    fn build_date_hint(&self, job: &Job, to: &Version) -> Option<String> {
        let running = self.nodes.all.iter().find(|node| node.name_any() == job_label(job, "node"))?.version();
        (running.major_minor() < to.major_minor() && distribution(to) == Some("k3s")).then(|| {
            format!(
                "; k3s refuses {to} if it was built in an earlier month than {running}, so read the Job's log, and take a later patch if the log says so"
            )
        })
    }
}
