//! A Cluster with its children and its nodes, and what follows from them.

use kube::ResourceExt;

use super::object::Part;
use crate::{
    domain::{
        health::{self, PartState},
        reconcile::target_status::{Position, Survey},
        types::{
            step::Detail,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{Move, attempt::Progress, progress::Standing},
    },
    drivers::{
        Chore, Goal, Observation, Step,
        common::{
            annotations::manager_of,
            nodes::{self, Node, Nodes, as_written},
            owners,
        },
    },
    k8s::connect::kubeconfig::Endpoint,
};

pub struct View {
    pub management: Endpoint,
    pub cluster: Part,
    /// `None` for a kind that only the topology knows how to drive.
    pub control_plane: Option<Part>,
    pub workers: Vec<Part>,
    pub machines: Vec<Part>,
    pub nodes: Nodes,
}

impl View {
    fn has_topology(&self) -> bool {
        self.cluster.version().is_some()
    }

    /// What the opening write goes to.
    fn head(&self) -> &Part {
        self.control_plane.as_ref().filter(|_| !self.has_topology()).unwrap_or(&self.cluster)
    }

    fn children(&self) -> impl Iterator<Item = &Part> {
        self.control_plane.iter().chain(&self.workers)
    }

    fn all(&self) -> impl Iterator<Item = &Part> {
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
        self.machines.iter().filter_map(Part::drain)
    }

    /// The objects whose status is older than their spec. That of a paused one stays so, and is no reason to wait.
    fn stale(&self) -> impl Iterator<Item = &Part> {
        self.all().filter(|part| part.staleness().is_some() && part.pause().or(self.cluster.pause()).is_none())
    }

    fn machines_of<'a>(&'a self, part: &'a Part) -> impl Iterator<Item = &'a Part> {
        self.machines.iter().filter(|machine| part.owns(machine))
    }

    fn nodes_of(&self, part: &Part) -> Nodes {
        let names: Vec<_> = self.machines_of(part).chain([part]).flat_map(Part::node_names).collect();
        self.nodes.only(|node| names.contains(&node.name_any().as_str()))
    }

    /// What a child that is set to `to` has yet to replace. Its counts are no proof: a MachineDeployment repeats the
    /// old ones for a moment, and a MachinePool's say nothing about versions.
    fn outdated(&self, part: &Part, to: &Version) -> Option<String> {
        if part.resource.kind == "MachinePool" {
            let nodes = self.nodes_of(part);
            return nodes.lack(to).filter(|_| !nodes.run(to)).map(|lack| format!("in {}, {lack}", part.title()));
        }
        let old = self.machines_of(part).find(|machine| machine.version().is_some() && !machine.is_set_to(to))?;
        Some(format!("{} still has {}, on {}", part.title(), old.title(), old.version()?))
    }

    /// Why the children that are set to `to` have not finished.
    fn unfinished(&self, to: &Version) -> Option<String> {
        self.children()
            .filter(|part| part.is_set_to(to))
            .find_map(|part| part.unrest().or_else(|| self.outdated(part, to)))
    }

    /// Once no kubelet is behind, a machine that fails is one that an autoscaler has added.
    fn failure(&self, to: &Version) -> Option<String> {
        let is_new = |machine: &&Part| machine.is_set_to(to) && machine.object.metadata.deletion_timestamp.is_none();
        let new = self.machines.iter().filter(is_new).filter(|_| !self.nodes.run(to));
        self.all().chain(new).find_map(Part::failure)
    }

    fn topology_wait(&self) -> Option<String> {
        let condition = self.cluster.condition("TopologyReconciled");
        let is_done = !self.has_topology()
            || self.cluster.pause().is_some()
            || condition.as_ref().is_some_and(|it| it.status == "True");
        (!is_done)
            .then(|| condition.map_or("its topology is not reconciled".into(), |it| format!("the Cluster has {it}")))
    }

    /// Its nodes, and what Cluster API reports about each of its objects.
    fn health_parts(&self) -> Vec<health::Part> {
        let mut parts = self.nodes.parts();
        for part in self.all() {
            let is_cluster = std::ptr::eq(part, &self.cluster);
            let unrest = if is_cluster { self.topology_wait() } else { part.unrest() };
            let state = part.failure().map(PartState::Failing).or(unrest.map(PartState::Starting));
            parts.push(health::Part::named(part.title(), state.unwrap_or(PartState::Ready)));
        }
        parts
    }

    fn working(&self, why: String) -> Step {
        let drain = self.drains().next().map(|(node, why)| format!("node {node} is being drained: {why}"));
        let causes = self.all().find_map(Part::pause).into_iter().chain(drain).chain([why]);
        Step::working(causes.collect::<Vec<_>>().join("; "))
    }

    /// A Cluster's own conditions can run ahead of its children, so each of those is asked.
    fn step(&self, to: &Version) -> Step {
        let set = |part: &Part| Step::open(part.set(to).at(&self.management));
        if !self.head().is_set_to(to) {
            return set(self.head());
        }
        if let Some(unseen) = self.stale().filter(|part| part.struggle().is_none()).find_map(Part::staleness) {
            return Step::Stand(Standing::Stale(unseen));
        }
        if let Some(struggle) = self.stale().find_map(Part::struggle) {
            return self.working(struggle);
        }
        if let Some(failure) = self.failure(to) {
            return Step::faulty(Reason::OperatorFailed, failure);
        }
        // Once nothing old is left, machines that come and go are up to `health_parts`.
        let is_all_new = self.nodes.behind(to).is_none()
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
            Some(part) if part.pause().or(self.cluster.pause()).is_some() => {
                Some(format!("{} waits for that", part.title()))
            }
            Some(part) if !self.has_topology() => {
                let moved = self.workers.iter().filter(|part| part.is_set_to(to)).map(|part| self.nodes_of(part));
                let lack = self.nodes.only(Node::is_control_plane).lack(to);
                match lack.or_else(|| moved.filter(|nodes| !nodes.run(to)).find_map(|nodes| nodes.lack(to))) {
                    None => return set(part),
                    lack => lack.map(pinned),
                }
            }
            Some(part) => self.topology_wait().or(Some(format!("{} waits its turn", part.title()))),
            None => self.topology_wait().or_else(|| self.nodes.behind(to).map(pinned)).or_else(|| self.stranger()),
        };
        wait.map_or_else(|| Step::done(self.health_parts()), |wait| self.working(wait))
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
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
            false => Position::Elsewhere,
            true if is_all_set && self.nodes.run(to) => Position::Arrived,
            true if is_rolling => Position::Moving { since: None },
            true => Position::Partway { since: None },
        };
        let is_at_rest = matches!(position, Position::Elsewhere | Position::Arrived);
        let unrest = || self.children().find_map(Part::unrest).or_else(|| self.topology_wait()).filter(|_| is_at_rest);
        let stale = self
            .stale()
            .find_map(|part| part.struggle().or(part.staleness()))
            .map(|why| Wait::new(Reason::StaleStatus, why));
        let trouble = self.failure(to).or_else(unrest).map(|why| Wait::new(Reason::Unhealthy, why));
        let pause = self.all().find_map(Part::pause).filter(|_| position != Position::Arrived);
        let survey = self.nodes.survey(position, &set_to, to, last_move);
        let path =
            if self.has_topology() { &["f:spec", "f:topology", "f:version"][..] } else { &["f:spec", "f:version"] };
        Ok(Survey {
            uid: self.cluster.object.uid().unwrap_or_default(),
            set_to: as_written(&set_to, to, last_move),
            saved: nodes::plan(Some(&self.step(to))),
            set_by: manager_of(&self.head().object.metadata, path),
            blockers: pause.map(|why| Wait::new(Reason::Unhealthy, why)).into_iter().collect(),
            parts: stale.is_none().then(|| self.health_parts()),
            unhealthy: stale.or(trouble).or(survey.unhealthy.clone()),
            ..survey
        })
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        let step = match self.step(goal.to) {
            _ if self.cluster.object.uid().as_deref() != Some(goal.target_uid) => {
                Step::gone(format!("{} was deleted and created again", self.cluster.title()))
            }
            // The watch may lag behind our own write, so this counts only after a fresh read.
            Step::Open(_) if goal.landed && !self.head().is_set_to(goal.to) => {
                Step::reverted(None, "another version", &self.head().title())
            }
            Step::Open(write) => nodes::open_or_release(write, goal),
            step => step,
        };
        (step, self.nodes.progress(goal.to))
    }

    fn detail(&self, _: &Goal<'_>) -> Detail {
        let refused = self.drains().filter(|(_, why)| why.contains("disruption budget"));
        Detail { stalled_drains: refused.map(|(node, _)| node).collect(), ..Detail::default() }
    }

    fn warnings(&self) -> Vec<String> {
        let owners = owners::warnings(&self.cluster.object.metadata, &self.cluster.title());
        owners.into_iter().chain(self.all().find_map(Part::pause)).chain(self.nodes.left_out.clone()).collect()
    }

    fn tidy(&self, _: &Goal<'_>, _: bool) -> Option<Chore> {
        None
    }
}
