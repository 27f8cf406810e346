//! A cluster's Plans, Jobs and nodes, and what follows from them.

use std::sync::Arc;

use k8s_openapi::api::batch::v1::Job;
use kube::{ResourceExt, api::ApiResource};
use serde_json::json;

use super::{Plan, Role, SystemUpgradeDriver, distribution};
use crate::{
    domain::{
        reconcile::target_status::{Held, Position, Survey},
        types::{
            names::some_of,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Move, attempt::Progress, progress::Standing},
    },
    drivers::{
        Chore, Goal, Observation, Step,
        common::nodes::{self, Nodes, oldest},
    },
    k8s::write::{Address, Write},
};

/// In the selector of a Plan that is stopped. An annotation would go into its Jobs' pods, and restart them.
const NO_HOST: &str = "none.fleetup.io";

pub struct View {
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

impl View {
    fn nodes(&self, role: Role) -> Nodes {
        self.nodes.only(|node| Role::of(node) == role)
    }

    fn ours(&self) -> impl Iterator<Item = &Plan> {
        self.plans.iter().map(Arc::as_ref).filter(|it| Role::IN_ORDER.iter().any(|role| role.plan() == it.name_any()))
    }

    fn plan(&self, role: Role, to: &Version) -> Option<&Plan> {
        self.ours().find(|it| it.name_any() == role.plan() && to.is_same(&it.spec.version))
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
    pub fn leftover(&self, to: &Version) -> Option<&Job> {
        self.jobs.iter().map(Arc::as_ref).find(|job| {
            let has_plan = self.ours().any(|plan| plan.name_any() == label(job, "plan"));
            let is_for_version = Version::from(label(job, "version")).is_same(&to.as_str().replace('+', "-"));
            is_for_version && !has_plan && ending(job, "Failed").is_some()
        })
    }

    /// The Job's status does not say that this is why it has failed, and the node is cordoned by then.
    fn build_date_hint(&self, job: &Job, to: &Version) -> String {
        let node = self.nodes.all.iter().find(|node| node.name_any() == label(job, "node"));
        let running =
            node.map(|node| node.version()).filter(|it| it.minor() < to.minor() && distribution(to) == Some("k3s"));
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
        let cordoned = self.nodes.only(|node| node.spec.unschedulable);
        let cordoned = if cordoned.all.is_empty() {
            "no node".into()
        } else {
            some_of(cordoned.all.iter().map(|it| it.name_any()))
        };
        Some(format!("{failure}; left cordoned: {cordoned}"))
    }

    /// Servers have to be Ready before an agent moves. After that, a node that is not may be joining or leaving.
    fn lack(&self, role: Role, to: &Version) -> Option<String> {
        if self.nodes.behind(to).is_none() { None } else { self.nodes(role).lack(to) }
    }

    /// What is to be done about one role, or `None` once its nodes are upgraded.
    fn step(&self, role: Role, to: &Version) -> Option<Step> {
        let (nodes, name) = (self.nodes(role), role.plan());
        let Some(plan) = self.plan(role, to) else {
            let address = Address::new::<Plan>(self.settings.namespace(), name);
            let create = Write::create(
                address,
                json!({"spec": self.settings.spec(role, to)}),
                format!("create Plan {name} for {to}"),
            );
            return if nodes.run(to) { self.lack(role, to).map(Step::working) } else { Some(Step::open(create)) };
        };
        if let Some(failure) = self.failure(plan) {
            return Some(Step::faulty(Reason::OperatorFailed, failure));
        }
        if !plan.is_seen() {
            let stale = Standing::Stale(format!("system-upgrade-controller has not seen Plan {name}"));
            return Some(Step::Unheard(stale));
        }
        if plan.is_stopped() && !self.is_at_work() {
            return nodes
                .lack(to)
                .map(|lack| Step::faulty(Reason::OperatorFailed, format!("Plan {name} was stopped, and {lack}")));
        }
        Some(Step::working(match (&plan.status.applying[..], plan.status.conditions.is_true("Complete")) {
            ([], true) if nodes.all.is_empty() && role == Role::Server => format!("Plan {name} selects no node"),
            ([], true) => format!("Plan {name} is complete, but {}", self.lack(role, to)?),
            ([], false) => format!("Plan {name} is about to go on"),
            (applying, _) => format!("Plan {name} is upgrading {}", some_of(applying)),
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
                let (key, name) = (format!("plan.upgrade.cattle.io/{}", Role::of(node).plan()), node.name_any());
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
        let leftover = self.leftover(to).filter(|_| !self.may_delete_jobs).map(|job| {
            let name = job.name_any();
            let message = format!("the failed Job {name} would fail the next Plan, and fleetup may not delete it; delete it, or wait 15 minutes");
            Wait::new(Reason::Unhealthy, message)
        });
        mistake.map(|mistake| Wait::new(Reason::Invalid, mistake)).or(leftover)
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
        let servers = self.nodes(Role::Server);
        let control_plane = oldest(servers.versions()).ok_or_else(|| {
            Wait::new(Reason::Invalid, "no node is labelled as a server, so a Plan would select none")
        })?;
        let since = self.ours().filter_map(|plan| plan.creation_timestamp()).min().map(|time| time.0);
        let steps: Vec<_> = Role::IN_ORDER.into_iter().filter_map(|role| self.step(role, to)).collect();
        let has_plan = Role::IN_ORDER.iter().any(|role| self.plan(*role, to).is_some());
        let position = match has_plan && self.is_at_work() {
            true => Position::Moving { since },
            false if self.nodes.run(to) => Position::Arrived,
            false if has_plan || servers.run(to) => Position::Partway { since },
            false => Position::Elsewhere,
        };
        // That is how a Job leaves its node when it fails late.
        let cordoned = self.nodes.all.iter().find(|node| node.spec.unschedulable && position == Position::Arrived);
        let cordoned =
            cordoned.map(|node| Wait::new(Reason::Unhealthy, format!("node {} is cordoned", node.name_any())));
        let survey = self.nodes.survey(position, &control_plane, to, last_move);
        let names: Vec<_> = self.ours().map(|plan| plan.name_any()).collect();
        let message = format!("these Plans stay while a Job of theirs runs: {}", names.join(", "));
        Ok(Survey {
            blockers: self.blocker(to).filter(|_| position != Position::Arrived).into_iter().collect(),
            held: has_plan.then(|| Held { message, releasable: !self.is_at_work() }),
            saved: nodes::plan(steps.first()),
            unhealthy: survey.unhealthy.clone().or(cordoned),
            ..survey
        })
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        let step = match Role::IN_ORDER.into_iter().find_map(|role| self.step(role, goal.to)) {
            Some(Step::Open(write)) => match (nodes::open_or_release(write, goal), self.leftover(goal.to)) {
                (step, None) => step,
                (step, Some(job)) => {
                    let delete = Write::delete(job, format!("delete the failed Job {}", job.name_any()));
                    if matches!(step, Step::Open(_)) { Step::prepare(delete) } else { Step::write(delete) }
                }
            },
            Some(step) => step,
            None if self.nodes.all.is_empty() => Step::working("it has no nodes"),
            None => Step::done(self.nodes.parts()),
        };
        (step, self.nodes.progress(goal.to))
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.left_out.clone()
    }

    /// Left standing, a Plan would try again at any hour, and move each node that joins. But its Jobs end with it.
    fn tidy(&self, goal: &Goal<'_>, _: bool) -> Option<Chore> {
        let mut plans = Role::IN_ORDER.into_iter().filter_map(|role| self.plan(role, goal.to));
        if self.is_at_work() {
            return plans.find(|plan| !plan.is_stopped()).map(|plan| Chore::write(plan.stop()));
        }
        let plan = plans.next()?;
        let description = format!("delete Plan {}", plan.name_any());
        Some(Chore::write(Write::retract(&ApiResource::erase::<Plan>(&()), plan, description)))
    }
}
