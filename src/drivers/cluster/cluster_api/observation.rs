//! A Cluster with its children and its nodes, and what follows from them.

use kube::ResourceExt;

use super::object::ClusterApiObject;
use crate::{
    domain::{
        health::{self, InstanceState},
        reconcile::target_status::{TargetStatus, VersionPosition},
        types::{
            step::StepProgress,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{VersionChange, attempt::Progress, progress::TargetState},
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Observation,
        common::{
            annotations::field_manager,
            nodes::{self, Node, Nodes, version_as_written},
            owners,
        },
    },
    k8s::connect::kubeconfig::Endpoint,
};

pub struct ClusterApiObservation {
    pub management: Endpoint,
    pub cluster: ClusterApiObject,
    /// `None` for a kind that only the topology knows how to drive.
    pub control_plane: Option<ClusterApiObject>,
    pub workers: Vec<ClusterApiObject>,
    pub machines: Vec<ClusterApiObject>,
    pub nodes: Nodes,
}

impl ClusterApiObservation {
    fn has_topology(&self) -> bool {
        self.cluster.version().is_some()
    }

    /// What the opening write goes to.
    fn head(&self) -> &ClusterApiObject {
        self.control_plane.as_ref().filter(|_| !self.has_topology()).unwrap_or(&self.cluster)
    }

    fn children(&self) -> impl Iterator<Item = &ClusterApiObject> {
        self.control_plane.iter().chain(&self.workers)
    }

    fn all(&self) -> impl Iterator<Item = &ClusterApiObject> {
        [&self.cluster].into_iter().chain(self.children())
    }

    /// A wrong name would upgrade another cluster, in this one's window.
    fn stranger(&self) -> Option<String> {
        let own = [self.cluster.object.namespace().unwrap_or_default(), self.cluster.object.name_any()];
        let claim = |node: &Node| {
            let note = |key| node.annotations().get(&format!("cluster.x-k8s.io/cluster-{key}")).cloned();
            Some([note("namespace")?, note("name")?])
        };
        let claims: Vec<_> = self.nodes.all.iter().filter_map(|node| claim(node)).collect();
        let other = claims.first().map_or("no Cluster".into(), |claim| format!("Cluster {}", claim.join("/")));
        if !claims.contains(&own) {
            return Some(format!("its nodes belong to {other}, and not to {}", own.join("/")));
        }
        // Another management cluster may have a Cluster of the same name.
        let listed: Vec<_> = self.machines.iter().filter_map(|it| it.status()["nodeRef"]["name"].as_str()).collect();
        let is_known =
            listed.is_empty() || self.nodes.all.iter().any(|node| listed.contains(&node.name_any().as_str()));
        (!is_known).then(|| format!("no Machine of {} is one of its nodes; check `management`", own.join("/")))
    }

    fn drains(&self) -> impl Iterator<Item = (String, String)> {
        self.machines.iter().filter_map(ClusterApiObject::drain)
    }

    /// The objects whose status is older than their spec. That of a paused one stays so, and is no reason to wait.
    fn stale(&self) -> impl Iterator<Item = &ClusterApiObject> {
        self.all().filter(|part| {
            part.stale_reason().is_some() && part.paused_reason().or(self.cluster.paused_reason()).is_none()
        })
    }

    fn machines_of<'a>(&'a self, part: &'a ClusterApiObject) -> impl Iterator<Item = &'a ClusterApiObject> {
        self.machines.iter().filter(|machine| part.owns(machine))
    }

    fn nodes_of(&self, part: &ClusterApiObject) -> Nodes {
        let names: Vec<_> = self.machines_of(part).chain([part]).flat_map(ClusterApiObject::node_names).collect();
        self.nodes.filtered(|node| names.contains(&node.name_any().as_str()))
    }

    /// What a child that is set to `to` has yet to replace. Its counts are no proof: a MachineDeployment repeats the
    /// old ones for a moment, and a MachinePool's say nothing about versions.
    fn outdated(&self, part: &ClusterApiObject, to: &Version) -> Option<String> {
        if part.resource.kind == "MachinePool" {
            let nodes = self.nodes_of(part);
            return nodes
                .not_upgraded_reason(to)
                .filter(|_| !nodes.all_run_version(to))
                .map(|lack| format!("in {}, {lack}", part.title()));
        }
        let old = self.machines_of(part).find(|machine| machine.version().is_some() && !machine.is_set_to(to))?;
        Some(format!("{} still has {}, on {}", part.title(), old.title(), old.version()?))
    }

    /// Why the children that are set to `to` have not finished.
    fn unfinished(&self, to: &Version) -> Option<String> {
        self.children()
            .filter(|part| part.is_set_to(to))
            .find_map(|part| part.not_ready_reason().or_else(|| self.outdated(part, to)))
    }

    /// Once no kubelet is behind, a machine that fails is one that an autoscaler has added.
    fn failure(&self, to: &Version) -> Option<String> {
        let is_new =
            |machine: &&ClusterApiObject| machine.is_set_to(to) && machine.object.metadata.deletion_timestamp.is_none();
        let new = self.machines.iter().filter(is_new).filter(|_| !self.nodes.all_run_version(to));
        self.all().chain(new).find_map(ClusterApiObject::failure)
    }

    fn topology_wait(&self) -> Option<String> {
        let condition = self.cluster.condition("TopologyReconciled");
        let is_done = !self.has_topology()
            || self.cluster.paused_reason().is_some()
            || condition.as_ref().is_some_and(|it| it.status == "True");
        (!is_done)
            .then(|| condition.map_or("its topology is not reconciled".into(), |it| format!("the Cluster has {it}")))
    }

    /// Its nodes, and what Cluster API reports about each of its objects.
    fn health_parts(&self) -> Vec<health::Instance> {
        let mut parts = self.nodes.instances();
        for part in self.all() {
            let is_cluster = std::ptr::eq(part, &self.cluster);
            let unrest = if is_cluster { self.topology_wait() } else { part.not_ready_reason() };
            let state = part.failure().map(InstanceState::Failing).or(unrest.map(InstanceState::Starting));
            parts.push(health::Instance::named(part.title(), state.unwrap_or(InstanceState::Ready)));
        }
        parts
    }

    fn working(&self, why: String) -> Action {
        let drain = self.drains().next().map(|(node, why)| format!("node {node} is being drained: {why}"));
        let causes = self.all().find_map(ClusterApiObject::paused_reason).into_iter().chain(drain).chain([why]);
        Action::working(causes.collect::<Vec<_>>().join("; "))
    }

    /// A Cluster's own conditions can run ahead of its children, so each of those is asked.
    fn step(&self, to: &Version) -> Action {
        let set = |part: &ClusterApiObject| Action::start(part.set_version(to).in_cluster(&self.management));
        if !self.head().is_set_to(to) {
            return set(self.head());
        }
        if let Some(unseen) =
            self.stale().filter(|part| part.incomplete_reconcile().is_none()).find_map(ClusterApiObject::stale_reason)
        {
            return Action::Report(TargetState::Stale(unseen));
        }
        if let Some(struggle) = self.stale().find_map(ClusterApiObject::incomplete_reconcile) {
            return self.working(struggle);
        }
        if let Some(failure) = self.failure(to) {
            return Action::faulty(Reason::OperatorFailed, failure);
        }
        // Once nothing old is left, machines that come and go are up to `health_parts`.
        let is_all_new = self.nodes.outdated_reason(to).is_none()
            && self
                .children()
                .all(|part| part.is_set_to(to) && !part.has_old_machines() && self.outdated(part, to).is_none());
        if !is_all_new && let Some(unrest) = self.unfinished(to) {
            return self.working(unrest);
        }
        // A template that pins its image gives new machines the old kubelet.
        let pinned = |lack| format!("Cluster API has finished, but {lack}; is a machine image pinned?");
        let behind = self.children().find(|part| !part.is_set_to(to));
        let wait = match behind {
            // Set now, it would roll whenever someone lifts the pause.
            Some(part) if part.paused_reason().or(self.cluster.paused_reason()).is_some() => {
                Some(format!("{} waits for that", part.title()))
            }
            Some(part) if !self.has_topology() => {
                let moved = self.workers.iter().filter(|part| part.is_set_to(to)).map(|part| self.nodes_of(part));
                let lack = self.nodes.filtered(Node::is_control_plane).not_upgraded_reason(to);
                match lack.or_else(|| {
                    moved.filter(|nodes| !nodes.all_run_version(to)).find_map(|nodes| nodes.not_upgraded_reason(to))
                }) {
                    None => return set(part),
                    lack => lack.map(pinned),
                }
            }
            Some(part) => self.topology_wait().or(Some(format!("{} waits its turn", part.title()))),
            None => {
                self.topology_wait().or_else(|| self.nodes.outdated_reason(to).map(pinned)).or_else(|| self.stranger())
            }
        };
        wait.map_or_else(|| Action::done(self.health_parts()), |wait| self.working(wait))
    }
}

impl Observation for ClusterApiObservation {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        let invalid = |why| Wait::new(Reason::Invalid, why);
        self.stranger().map(invalid).map_or(Ok(()), Err)?;
        let set_to = self.head().version().ok_or_else(|| invalid(format!("{} has no version", self.head().title())))?;
        let is_all_set = self.children().all(|part| part.is_set_to(to));
        let is_rolling = self.failure(to).is_none()
            && (self.stale().any(|part| part.is_set_to(to))
                || self.unfinished(to).is_some()
                || self.topology_wait().is_some()
                || (self.has_topology() && !is_all_set));
        let position = match self.head().is_set_to(to) {
            false => VersionPosition::OtherVersion,
            true if is_all_set && self.nodes.all_run_version(to) => VersionPosition::Arrived,
            true if is_rolling => VersionPosition::Moving { since: None },
            true => VersionPosition::Partway { since: None },
        };
        let is_at_rest = matches!(position, VersionPosition::OtherVersion | VersionPosition::Arrived);
        let unrest = || {
            self.children()
                .find_map(ClusterApiObject::not_ready_reason)
                .or_else(|| self.topology_wait())
                .filter(|_| is_at_rest)
        };
        let stale = self
            .stale()
            .find_map(|part| part.incomplete_reconcile().or(part.stale_reason()))
            .map(|why| Wait::new(Reason::StaleStatus, why));
        let trouble = self.failure(to).or_else(unrest).map(|why| Wait::new(Reason::Unhealthy, why));
        let pause =
            self.all().find_map(ClusterApiObject::paused_reason).filter(|_| position != VersionPosition::Arrived);
        let survey = self.nodes.target_status(position, &set_to, to, last_move);
        let path =
            if self.has_topology() { &["f:spec", "f:topology", "f:version"][..] } else { &["f:spec", "f:version"] };
        Ok(TargetStatus {
            uid: self.cluster.object.uid().unwrap_or_default(),
            set_to: version_as_written(&set_to, to, last_move),
            saved_plan: nodes::saved_plan(Some(&self.step(to))),
            set_by: field_manager(&self.head().object.metadata, path),
            blockers: pause.map(|why| Wait::new(Reason::Unhealthy, why)).into_iter().collect(),
            instances: stale.is_none().then(|| self.health_parts()),
            unhealthy: stale.or(trouble).or(survey.unhealthy.clone()),
            ..survey
        })
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let step = match self.step(goal.to) {
            _ if self.cluster.object.uid().as_deref() != Some(goal.target_uid) => {
                Action::gone(format!("{} was deleted and created again", self.cluster.title()))
            }
            // The watch may lag behind our own write, so this counts only after a fresh read.
            Action::Start(_) if goal.has_started && !self.head().is_set_to(goal.to) => {
                Action::reverted(None, "another version", &self.head().title())
            }
            Action::Start(write) => nodes::start_or_advance(write, goal),
            step => step,
        };
        (step, self.nodes.progress(goal.to))
    }

    fn step_progress(&self, _: &AttemptContext<'_>) -> StepProgress {
        let refused = self.drains().filter(|(_, why)| why.contains("disruption budget"));
        StepProgress { stalled_drains: refused.map(|(node, _)| node).collect(), ..StepProgress::default() }
    }

    fn warnings(&self) -> Vec<String> {
        let owners = owners::warnings(&self.cluster.object.metadata, &self.cluster.title());
        owners
            .into_iter()
            .chain(self.all().find_map(ClusterApiObject::paused_reason))
            .chain(self.nodes.exclusion_warnings.clone())
            .collect()
    }

    fn cleanup(&self, _: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        None
    }
}
