//! A cluster's Plans, Jobs and nodes, and what follows from them.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{NodeRole, Plan, SystemUpgradeDriver, distribution};
use crate::{
    domain::{
        reconcile::target_status::{HeldChange, TargetStatus, VersionPosition},
        types::{
            names::short_list,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, progress::TargetState},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation,
        common::nodes::{self, Nodes, oldest},
    },
    k8s::write::{ObjectAddress, Write},
};

/// In the selector of a Plan that is stopped. An annotation would go into its Jobs' pods, and restart them.
const NO_HOST: &str = "none.fleetup.io";

pub struct SystemUpgradeObservation {
    pub settings: SystemUpgradeDriver,
    pub plans: Vec<Arc<Plan>>,
    pub jobs: Vec<Arc<Job>>,
    pub nodes: Nodes,
    pub may_delete_jobs: bool,
}

fn label<'a>(job: &'a Job, key: &str) -> &'a str {
    job.labels().get(&format!("upgrade.cattle.io/{key}")).map_or("", String::as_str)
}

/// Its message, if the Job has ended in this way.
fn ending<'a>(job: &'a Job, kind: &str) -> Option<&'a str> {
    let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.find(|it| it.type_ == kind && it.status == "True").map(|it| it.message.as_deref().unwrap_or_default())
}

impl Plan {
    fn is_stopped(&self) -> bool {
        let expressions = self.spec.node_selector.match_expressions.iter().flatten();
        expressions.flat_map(|it| it.values.iter().flatten()).any(|host| host == NO_HOST)
    }

    /// Leaves it only the nodes that it is at work on.
    fn stop(&self) -> Write {
        let hosts: Vec<_> = self.status.applying.iter().map(String::as_str).chain([NO_HOST]).collect();
        let only = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": hosts}]});
        let body = json!({"spec": {"nodeSelector": only}});
        Write::merge(self, body, format!("keep Plan {} from starting on another node", self.name_any()))
    }

    /// Until then its conditions are about nothing, or about another version.
    fn is_seen(&self) -> bool {
        self.status.latest_version == self.spec.version.replace('+', "-")
    }
}

impl SystemUpgradeObservation {
    fn nodes(&self, role: NodeRole) -> Nodes {
        self.nodes.filtered(|node| NodeRole::of(node) == role)
    }

    fn ours(&self) -> impl Iterator<Item = &Plan> {
        self.plans
            .iter()
            .map(Arc::as_ref)
            .filter(|it| NodeRole::IN_ORDER.iter().any(|role| role.plan_name() == it.name_any()))
    }

    fn plan(&self, role: NodeRole, to: &Version) -> Option<&Plan> {
        self.ours().find(|it| it.name_any() == role.plan_name() && to.is_same(&it.spec.version))
    }

    /// A Job of an earlier Plan of the same name says nothing about this one.
    fn jobs<'a>(&'a self, plan: &'a Plan) -> impl Iterator<Item = &'a Job> {
        let is_alike = |job: &&Job| {
            label(job, "plan") == plan.name_any() && label(job, "version") == plan.spec.version.replace('+', "-")
        };
        let is_new = |job: &&Job| job.creation_timestamp() >= plan.creation_timestamp();
        self.jobs.iter().map(Arc::as_ref).filter(is_alike).filter(is_new)
    }

    /// A failed Job outlives its Plan, and the next Plan for its node and version would take it for its own.
    pub fn leftover_job(&self, to: &Version) -> Option<&Job> {
        self.jobs.iter().map(Arc::as_ref).find(|job| {
            let has_plan = self.ours().any(|plan| plan.name_any() == label(job, "plan"));
            let is_for_version = Version::from(label(job, "version")).is_same(&to.as_str().replace('+', "-"));
            is_for_version && !has_plan && ending(job, "Failed").is_some()
        })
    }

    /// The Job's status does not say that this is why it has failed, and the node is cordoned by then.
    fn build_date_hint(&self, job: &Job, to: &Version) -> String {
        let node = self.nodes.all.iter().find(|node| node.name_any() == label(job, "node"));
        let running = node
            .map(|node| node.version())
            .filter(|it| it.major_minor() < to.major_minor() && distribution(to) == Some("k3s"));
        let hint = |running| {
            format!(
                "; k3s refuses {to} if it was built in an earlier month than {running}, so read the Job's log, and take a later patch if it says so"
            )
        };
        running.map(hint).unwrap_or_default()
    }

    fn is_at_work(&self) -> bool {
        let is_running = |job: &Job| ending(job, "Failed").or(ending(job, "Complete")).is_none();
        self.ours().any(|plan| self.jobs(plan).any(is_running))
    }

    /// Progress on one node can overwrite the Plan's word on another, so the Jobs come first.
    fn failure(&self, plan: &Plan) -> Option<String> {
        let of_job = |job: &Job| {
            let (cause, hint) = (ending(job, "Failed")?, self.build_date_hint(job, &plan.spec.version.as_str().into()));
            Some(format!("the Job for node {} failed: {cause}{hint}", label(job, "node")))
        };
        let conditions = &plan.status.conditions;
        let own = conditions.if_false("Validated").or(conditions.if_false("LatestResolved"));
        let own = own.or(conditions.if_false("Complete").filter(|it| it.reason == "JobFailed"));
        let failure = self.jobs(plan).find_map(of_job).or(own.map(|it| format!("Plan {} has {it}", plan.name_any())))?;
        let cordoned = self.nodes.filtered(|node| node.spec.unschedulable);
        let cordoned = if cordoned.all.is_empty() {
            "no node".into()
        } else {
            short_list(cordoned.all.iter().map(|it| it.name_any()))
        };
        Some(format!("{failure}; left cordoned: {cordoned}"))
    }

    /// Servers have to be Ready before an agent moves. After that, a node that is not may be joining or leaving.
    fn lack(&self, role: NodeRole, to: &Version) -> Option<String> {
        if self.nodes.outdated_reason(to).is_none() { None } else { self.nodes(role).not_upgraded_reason(to) }
    }

    /// What is to be done about one role, or `None` once its nodes are upgraded.
    fn step(&self, role: NodeRole, to: &Version) -> Option<Action> {
        let (nodes, name) = (self.nodes(role), role.plan_name());
        let Some(plan) = self.plan(role, to) else {
            let address = ObjectAddress::new::<Plan>(self.settings.namespace(), name);
            let create = Write::create(
                address,
                json!({"spec": self.settings.spec(role, to)}),
                format!("create Plan {name} for {to}"),
            );
            return if nodes.all_run_version(to) {
                self.lack(role, to).map(Action::working)
            } else {
                Some(Action::start(create))
            };
        };
        if let Some(failure) = self.failure(plan) {
            return Some(Action::faulty(Reason::OperatorFailed, failure));
        }
        if !plan.is_seen() {
            let stale = TargetState::Stale(format!("system-upgrade-controller has not seen Plan {name}"));
            return Some(Action::AwaitPickup(stale));
        }
        if plan.is_stopped() && !self.is_at_work() {
            return nodes
                .not_upgraded_reason(to)
                .map(|lack| Action::faulty(Reason::OperatorFailed, format!("Plan {name} was stopped, and {lack}")));
        }
        Some(Action::working(match (&plan.status.applying[..], plan.status.conditions.is_true("Complete")) {
            ([], true) if nodes.all.is_empty() && role == NodeRole::Server => format!("Plan {name} selects no node"),
            ([], true) => format!("Plan {name} is complete, but {}", self.lack(role, to)?),
            ([], false) => format!("Plan {name} is about to go on"),
            (applying, _) => format!("Plan {name} is upgrading {}", short_list(applying)),
        }))
    }

    fn blocker(&self, to: &Version) -> Option<Wait> {
        let is_rival = |plan: &&Arc<Plan>| {
            let is_alike = ["k3s-upgrade", "rke2-upgrade"].iter().any(|image| plan.spec.upgrade.image.contains(image));
            let is_ours = self.ours().any(|ours| ours.name_any() == plan.name_any());
            if is_ours { !to.is_same(&plan.spec.version) } else { is_alike }
        };
        let mut nodes = self.nodes.all.iter();
        let mistake = self.plans.iter().find(is_rival).map(|plan| {
            format!("Plan {} also sets the version of its nodes; delete it once it has finished", plan.name_any())
        });
        let mistake = mistake.or_else(|| {
            nodes.find_map(|node| {
                let (key, name) =
                    (format!("plan.upgrade.cattle.io/{}", NodeRole::of(node).plan_name()), node.name_any());
                if distribution(&node.version()) != distribution(to) {
                    return Some(format!(
                        "node {name} runs {:?}, which is not the distribution of {to}",
                        node.version().as_str()
                    ));
                }
                node.labels()
                    .get(&key)
                    .filter(|it| *it == "disabled")
                    .map(|_| format!("node {name} has {key}=disabled"))
            })
        });
        let leftover = self.leftover_job(to).filter(|_| !self.may_delete_jobs).map(|job| {
            let name = job.name_any();
            let message = format!("the failed Job {name} would fail the next Plan, and fleetup may not delete it; delete it, or wait 15 minutes");
            Wait::new(Reason::Unhealthy, message)
        });
        mistake.map(|mistake| Wait::new(Reason::Invalid, mistake)).or(leftover)
    }
}

impl Observation for SystemUpgradeObservation {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let servers = self.nodes(NodeRole::Server);
        let control_plane = oldest(servers.versions()).ok_or_else(|| {
            Wait::new(Reason::Invalid, "no node is labelled as a server, so a Plan would select none")
        })?;
        let since = self.ours().filter_map(|plan| plan.creation_timestamp()).min().map(|time| time.0);
        let steps: Vec<_> = NodeRole::IN_ORDER.into_iter().filter_map(|role| self.step(role, to)).collect();
        let has_plan = NodeRole::IN_ORDER.iter().any(|role| self.plan(*role, to).is_some());
        let position = match has_plan && self.is_at_work() {
            true => VersionPosition::Moving { since },
            false if self.nodes.all_run_version(to) => VersionPosition::Arrived,
            false if has_plan || servers.all_run_version(to) => VersionPosition::Partway { since },
            false => VersionPosition::OtherVersion,
        };
        // That is how a Job leaves its node when it fails late.
        let cordoned =
            self.nodes.all.iter().find(|node| node.spec.unschedulable && position == VersionPosition::Arrived);
        let cordoned =
            cordoned.map(|node| Wait::new(Reason::Unhealthy, format!("node {} is cordoned", node.name_any())));
        let survey = self.nodes.target_status(position, &control_plane, to, last_move);
        let names: Vec<_> = self.ours().map(|plan| plan.name_any()).collect();
        let message = format!("these Plans stay while a Job of theirs runs: {}", names.join(", "));
        Ok(TargetStatus {
            blockers: self.blocker(to).filter(|_| position != VersionPosition::Arrived).into_iter().collect(),
            held: has_plan.then(|| HeldChange { message, releasable: !self.is_at_work() }),
            saved_plan: nodes::saved_plan(steps.first()),
            unhealthy: survey.unhealthy.clone().or(cordoned),
            ..survey
        })
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let step = match NodeRole::IN_ORDER.into_iter().find_map(|role| self.step(role, goal.to)) {
            Some(Action::Start(write)) => match (nodes::start_or_advance(write, goal), self.leftover_job(goal.to)) {
                (step, None) => step,
                (step, Some(job)) => {
                    let delete = Write::delete(job, format!("delete the failed Job {}", job.name_any()));
                    if matches!(step, Action::Start(_)) { Action::prepare(delete) } else { Action::write(delete) }
                }
            },
            Some(step) => step,
            None if self.nodes.all.is_empty() => Action::working("it has no nodes"),
            None => Action::done(self.nodes.instances()),
        };
        (step, self.nodes.progress(goal.to))
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.exclusion_warnings.clone()
    }

    /// Left standing, a Plan would try again at any hour, and move each node that joins. But its Jobs end with it.
    fn cleanup(&self, goal: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        let mut plans = NodeRole::IN_ORDER.into_iter().filter_map(|role| self.plan(role, goal.to));
        if self.is_at_work() {
            return plans.find(|plan| !plan.is_stopped()).map(|plan| CleanupAction::write(plan.stop()));
        }
        let plan = plans.next()?;
        let description = format!("delete Plan {}", plan.name_any());
        Some(CleanupAction::write(Write::delete_if_unchanged(&ApiResource::erase::<Plan>(&()), plan, description)))
    }
}
