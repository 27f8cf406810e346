//! Driver `bookkeeper`. It sets `spec.version`, and leaves the pods and the StatefulSet to the operator.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::{
    domain::{
        health::{Part, PartState},
        reconcile::target_status::{Position, Survey},
        spec::rollout::Nature,
        types::{
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Move, attempt::Progress, progress::Standing},
    },
    drivers::{
        Chore, Driver, Focus, Goal, Observation, Step, Target,
        common::{
            annotations::{Marks, manager_of},
            owners,
            target_ref::{Place, namespaced_driver},
        },
        or_unfit,
    },
    k8s::{
        error::ApiError,
        rbac::Permission,
        resources::custom::{Condition, Conditions, custom_resource, parts},
        write::Write,
    },
    schema::text::Mistake,
};

const KIND: &str = "BookkeeperCluster";
/// What a failed version is recorded under.
const PART: &str = "version";

custom_resource!(BookkeeperCluster("bookkeeper.pravega.io", "v1alpha1", "bookkeeperclusters") { spec: Spec, status: Status });

parts! {
    Spec { version: String }
    Status { current_version: String, version_history: Vec<String>, replicas: u32, ready_replicas: u32, conditions: Conditions }
}

namespaced_driver! {
    pub struct BookkeeperDriver {}
}

#[async_trait(?Send)]
impl Driver for BookkeeperDriver {
    fn validate(&self, to: &Version) -> Result<(), Mistake> {
        self.here().validate()?;
        if to.minor().is_none() || to.as_str().split('-').next().is_some_and(|number| number.split('.').count() < 3) {
            return Err(Mistake::of_version(format!(
                "the operator takes only versions that start as x.y.z, and {to} does not"
            )));
        }
        Ok(())
    }

    fn target(&self) -> Target {
        self.here().target("bookkeeper.pravega.io/v1alpha1", KIND)
    }

    fn place(&self) -> Option<Place<'_>> {
        Some(self.here())
    }

    fn identity(&self) -> Value {
        let Self { namespace, name, selector } = self;
        json!({"namespace": namespace, "name": name, "selector": selector})
    }

    fn permissions(&self) -> Vec<Permission> {
        self.here().permissions(&["list", "watch", "patch"], "bookkeeper.pravega.io", "bookkeeperclusters")
    }

    /// Longer than the operator's own, since only its verdict opens the way back.
    fn default_deadline(&self) -> Duration {
        Duration::from_mins(15)
    }

    fn nature(&self) -> Nature {
        Nature { pausable: false, ..Nature::default() }
    }

    async fn observe(&self, context: &mut Focus<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let title = self.here().title(KIND);
        let found = self.here().find::<BookkeeperCluster>(reader).await?;
        Ok(or_unfit(found.and_then(|cluster| Ok(View { marks: Marks::read(&cluster.metadata)?, cluster, title }))))
    }
}

struct View {
    cluster: Arc<BookkeeperCluster>,
    title: String,
    marks: Marks<()>,
}

/// The operator's state machine.
#[derive(Clone, Copy)]
enum State<'a> {
    Idle,
    Upgrading,
    UpgradeFailed(&'a Condition),
    RollingBack,
    RollbackFailed(&'a Condition),
}

impl View {
    fn machine(&self) -> State<'_> {
        let conditions = &self.cluster.status.conditions;
        match conditions.if_true("Error") {
            Some(error) if error.reason == "RollbackFailed" => State::RollbackFailed(error),
            // The error stays for as long as a rollback lasts.
            _ if conditions.is_true("RollbackInProgress") => State::RollingBack,
            Some(error) => State::UpgradeFailed(error),
            None if conditions.is_true("Upgrading") => State::Upgrading,
            None => State::Idle,
        }
    }

    fn is_ready(&self) -> bool {
        self.cluster.status.conditions.is_true("PodsReady")
    }

    /// The spec asks for a version that the operator has not begun on.
    fn is_pending(&self) -> bool {
        matches!(self.machine(), State::Idle) && self.cluster.spec.version != self.cluster.status.current_version
    }

    /// The one version that the operator rolls back to.
    fn way_back(&self) -> &str {
        self.cluster.status.version_history.last().unwrap_or(&self.cluster.status.current_version)
    }

    fn unrest(&self) -> Option<String> {
        let status = &self.cluster.status;
        let why = match self.machine() {
            State::UpgradeFailed(error) | State::RollbackFailed(error) => error.to_string(),
            State::Upgrading => format!("its operator is upgrading it to {}", self.cluster.spec.version),
            State::RollingBack => format!("its operator is rolling it back to {}", self.way_back()),
            State::Idle if !self.is_ready() => {
                format!("{} of {} pods are ready", status.ready_replicas, status.replicas)
            }
            State::Idle if self.is_pending() => format!("its operator has not begun on {}", self.cluster.spec.version),
            State::Idle => return None,
        };
        Some(format!("{}: {why}", self.title))
    }

    fn set(&self, version: &str, marks: &Marks<()>) -> Write {
        let mut body = json!({"spec": {"version": version}});
        if *marks != self.marks {
            body["metadata"] = json!({"annotations": marks.annotations()});
        }
        Write::merge(self.cluster.as_ref(), body, format!("set spec.version to {version}"))
    }

    fn manager(&self) -> Option<String> {
        manager_of(&self.cluster.metadata, &["f:spec", "f:version"])
    }

    /// The operator only counts its ready pods, so a pod that is down looks like one that was added.
    fn parts(&self) -> Vec<Part> {
        let status = &self.cluster.status;
        let is_down = status.replicas > 0 && status.ready_replicas == 0 && !self.is_ready();
        let state = match self.unrest() {
            None => PartState::Ready,
            Some(why) if is_down || status.conditions.is_true("Error") => PartState::Failing(why),
            Some(why) => PartState::Starting(why),
        };
        vec![Part::named(&self.title, state)]
    }

    fn open_way_back(&self, goal: &Goal<'_>) -> Step {
        let mut marks = self.marks.clone();
        marks.set_failed(PART, goal, true);
        match self.machine() {
            State::Upgrading => Step::Preparing(Wait::new(
                Reason::InProgress,
                format!("{}: its operator takes a rollback only once it has given up", self.title),
            )),
            State::Idle if !self.is_pending() => Step::Gone(Wait::new(Reason::Refused, self.no_way_back())),
            _ => Step::open(self.set(goal.from.as_str(), &marks)),
        }
    }

    fn no_way_back(&self) -> String {
        format!(
            "{} runs {}, and its operator goes back only from a failed upgrade",
            self.title, self.cluster.status.current_version
        )
    }

    fn follow(&self, wanted: &str) -> Step {
        let Some(why) = self.unrest() else { return Step::done(self.parts()) };
        match self.machine() {
            State::RollbackFailed(_) => Step::faulty(Reason::OperatorFailed, why),
            State::UpgradeFailed(_) if wanted != self.way_back() => Step::faulty(Reason::OperatorFailed, why),
            // There is no observedGeneration, but an operator that runs would have begun.
            State::Idle if self.is_pending() && self.is_ready() => Step::Unheard(Standing::Stale(why)),
            State::Idle if self.is_pending() => Step::Unheard(Standing::Working(Wait::new(Reason::InProgress, why))),
            State::Idle if self.cluster.status.ready_replicas > 0 => Step::done(self.parts()),
            _ => Step::working(why),
        }
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, _: Option<&Move>) -> Result<Survey, Wait> {
        let (spec, status, state) = (&self.cluster.spec, &self.cluster.status, self.machine());
        if status.current_version.is_empty() {
            return Err(Wait::new(
                Reason::StaleStatus,
                format!("{}: its operator has not reported a version", self.title),
            ));
        }
        let (set_to, current) = (Version::from(spec.version.as_str()), Version::from(status.current_version.as_str()));
        let returns = matches!(state, State::UpgradeFailed(_) | State::RollingBack) && to.as_str() == self.way_back();
        let position = match state {
            State::Idle if set_to == *to && current == *to => Position::Arrived,
            State::Idle | State::Upgrading if set_to == *to => {
                Position::Moving { since: status.conditions.since("Upgrading").filter(|_| !self.is_pending()) }
            }
            _ if set_to == *to => Position::Partway { since: None },
            _ => Position::Elsewhere,
        };
        let blocker = match state {
            State::RollbackFailed(_) => Some(Wait::new(
                Reason::RollbackFailed,
                format!("{} needs repair by hand", self.unrest().unwrap_or_default()),
            )),
            _ if returns => None,
            State::UpgradeFailed(_) => Some(Wait::new(
                Reason::Unhealthy,
                format!("{} has to go back to {} first", self.title, self.way_back()),
            )),
            State::Idle if current.is_after(to) => Some(Wait::new(Reason::Invalid, self.no_way_back())),
            // An edit now would wait, and start by itself at any hour.
            _ => self.unrest().map(|why| Wait::new(Reason::Unhealthy, why)),
        };
        Ok(Survey {
            uid: self.cluster.uid().unwrap_or_default(),
            from: if returns { set_to.clone() } else { current.clone() },
            parts: Some(self.parts()),
            set_by: self.manager(),
            unhealthy: self
                .unrest()
                .map(|why| Wait::new(Reason::Unhealthy, why))
                .filter(|wait| blocker.as_ref() != Some(wait) || position == Position::Arrived),
            blockers: blocker.into_iter().collect(),
            failed: self.marks.failed.get(PART).cloned(),
            set_to,
            returns,
            ..Survey::plain(position, &current)
        })
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        let (status, set_to) = (&self.cluster.status, self.cluster.spec.version.as_str());
        let wanted = if goal.back { goal.from } else { goal.to }.as_str();
        let step = match goal.plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title) {
            Err(why) => Step::gone(why),
            Ok(()) if set_to == wanted => self.follow(wanted),
            Ok(()) if !goal.landed && !goal.back => Step::open(self.set(wanted, &self.marks)),
            Ok(()) if !goal.landed && set_to == goal.to.as_str() => self.open_way_back(goal),
            Ok(()) => Step::reverted(self.manager(), &format!("the version to {set_to}"), &self.title),
        };
        // The operator writes its count of updated pods as the message.
        let moving = ["RollbackInProgress", "Upgrading"].into_iter().find_map(|kind| status.conditions.if_true(kind));
        let done = if matches!(step, Step::Stand(Standing::Done { .. })) {
            Some(status.replicas)
        } else {
            moving.and_then(|it| it.message.parse().ok())
        };
        (step, Progress { done: done.unwrap_or(0).min(status.replicas), total: status.replicas })
    }

    fn warnings(&self) -> Vec<String> {
        owners::warnings(&self.cluster.metadata, &self.title)
    }

    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore> {
        goal.plan::<()>(self.cluster.metadata.uid.as_deref(), &self.title).ok()?;
        if self.is_pending() && self.cluster.spec.version == goal.to.as_str() {
            return (!goal.adopted).then(|| Chore::write(self.set(&self.cluster.status.current_version, &self.marks)));
        }
        // In any other state the operator's webhook refuses an edit, and its condition is the record.
        let (body, description) =
            self.marks.closing(PART, goal, failed).filter(|_| matches!(self.machine(), State::Idle))?;
        Some(Chore::write(Write::merge(self.cluster.as_ref(), body, description)))
    }
}
