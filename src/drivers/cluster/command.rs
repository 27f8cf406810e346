//! Driver `command`. A program upgrades the cluster, and only the cluster can say that it has.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    domain::{
        reconcile::target_status::{Position, Survey},
        spec::rollout::Nature,
        types::{
            template,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            Move,
            attempt::{Launch, Progress},
            orphan::Trace,
        },
    },
    drivers::{
        Chore, Driver, Focus, Goal, Observation, Step, Target,
        common::{
            annotations::Marks,
            nodes::{self, Nodes},
            program,
        },
        or_unfit,
    },
    exec::Program,
    k8s::{
        SYSTEM_NAMESPACE,
        error::ApiError,
        rbac::Permission,
        write::{Address, Write},
    },
    schema::{
        paths::Resolve,
        scalars::{Parsed, not_blank},
        text::{Mistake, TemplateMode, Text},
    },
};

const TIMEOUT: Duration = Duration::from_hours(2);
/// The ConfigMap that has the marks, and their one part.
const NOTEBOOK: &str = "fleetup-kubernetes";
const PART: &str = "kubernetes";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CommandDriver {
    /// The program and its arguments. There is no shell.
    upgrade: Vec<Text>,
    /// The same for the way back, where `{{ to }}` is the version to go back to.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    rollback: Option<Vec<Text>>,
    /// When its process group is killed. Default: 2h.
    timeout: Option<Parsed<Duration>>,
    /// What has to report the version. Default: nodes.
    verify: Option<Verify>,
    /// Where it runs. Default: the fleet file's folder.
    folder: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Verify {
    /// The API server and every kubelet.
    Nodes,
    /// The API server alone.
    ControlPlane,
}

impl CommandDriver {
    fn timeout(&self) -> Duration {
        self.timeout.map_or(TIMEOUT, |Parsed(own)| own)
    }

    fn moves_nodes(&self) -> bool {
        self.verify != Some(Verify::ControlPlane)
    }

    fn program(&self, from: &Version, to: &Version, is_back: bool) -> Result<Program, String> {
        let argv = if is_back { self.rollback.as_ref().ok_or("the driver has no `rollback`")? } else { &self.upgrade };
        Ok(Program {
            argv: argv.iter().map(|word| template::render_versions(word, from, to)).collect::<Result<_, _>>()?,
            folder: self.folder.as_deref().unwrap_or(".").into(),
            timeout: self.timeout(),
        })
    }
}

#[async_trait(?Send)]
impl Driver for CommandDriver {
    fn validate(&self, to: &Version) -> Result<(), Mistake> {
        for (key, argv) in [("upgrade", Some(&self.upgrade)), ("rollback", self.rollback.as_ref())] {
            if argv.is_some_and(|argv| argv.first().is_none_or(|program| program.is_empty())) {
                return Err(Mistake::at(key, "list the program and its arguments, as in [./upgrade, \"{{ to }}\"]"));
            }
        }
        if self.timeout().is_zero() {
            return Err(Mistake::at("timeout", "0 leaves no time to run"));
        }
        if to.minor().is_none() || !to.as_str().contains('.') {
            return Err(Mistake::of_version(format!("{to} is not a version of Kubernetes, such as 1.33 or 1.33.4")));
        }
        Ok(())
    }

    fn target(&self) -> Target {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { upgrade, verify, folder, rollback: _, timeout: _ } = self;
        json!({"upgrade": upgrade, "verify": verify, "folder": folder})
    }

    fn anchor(&mut self, resolve: &Resolve<'_>) {
        self.folder.get_or_insert_default().anchor(resolve);
    }

    /// The versions are filled in at the launch, when the direction is known.
    fn template_mode(&self, key: &str) -> TemplateMode {
        if matches!(key, "upgrade" | "rollback") { TemplateMode::KeepVersions } else { TemplateMode::Text }
    }

    fn rollback_key(&self) -> Option<&'static str> {
        Some("rollback")
    }

    fn permissions(&self) -> Vec<Permission> {
        let on_marks = |verbs| Permission::each(verbs, "", "configmaps", SYSTEM_NAMESPACE);
        let own = Permission::on(NOTEBOOK, on_marks(&["list", "watch", "patch"])).chain(on_marks(&["create"]));
        own.chain(nodes::permissions()).collect()
    }

    fn yields_to_budgets(&self) -> bool {
        self.moves_nodes()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn nature(&self) -> Nature {
        Nature { reversible: self.rollback.is_some(), pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut Focus<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let nodes = if self.moves_nodes() { Nodes::read(reader).await? } else { Nodes::default() };
        let notebook = reader.get::<ConfigMap>(SYSTEM_NAMESPACE, NOTEBOOK).await?;
        let server = reader.client().server_version().await?.as_str().into();
        let marks = Marks::read(notebook.as_ref().map_or(&ObjectMeta::default(), |it| &it.metadata));
        Ok(or_unfit(marks.map(|marks| View { settings: self.clone(), server, nodes, notebook, marks })))
    }
}

struct View {
    settings: CommandDriver,
    server: Version,
    nodes: Nodes,
    notebook: Option<Arc<ConfigMap>>,
    marks: Marks<Value>,
}

impl View {
    fn has_no_nodes(&self) -> bool {
        self.settings.moves_nodes() && self.nodes.versions().next().is_none()
    }

    fn lack(&self, to: &Version) -> Option<String> {
        let server = (!to.is_met_by(&self.server)).then(|| format!("the API server reports {}", self.server));
        server.or_else(|| self.nodes.behind(to)).or_else(|| self.has_no_nodes().then(|| "it has no nodes".into()))
    }

    fn note(&self, body: Value, description: String) -> Write {
        match &self.notebook {
            Some(notebook) => Write::merge(&**notebook, body, description),
            None => {
                // A create takes no nulls.
                let mut whole = json!({});
                json_patch::merge(&mut whole, &body);
                Write::create(Address::new::<ConfigMap>(SYSTEM_NAMESPACE, NOTEBOOK), whole, description)
            }
        }
    }

    fn follow(&self, launch: &Launch, program: &Program, to: &Version, goal: &Goal<'_>) -> Step {
        let lack = self.lack(to);
        program::follow(program, launch, goal.presence, to, lack).unwrap_or_else(|| self.done())
    }

    fn done(&self) -> Step {
        Step::done(self.nodes.parts())
    }

    /// The step of an attempt that launches nothing.
    fn watch(&self, to: &Version) -> Step {
        self.lack(to).map_or_else(|| self.done(), Step::working)
    }
}

impl Observation for View {
    fn survey(&self, to: &Version, last_move: Option<&Move>) -> Result<Survey, Wait> {
        if self.has_no_nodes() {
            return Err(Wait::new(Reason::Invalid, "no node reports a version; set `verify: controlPlane`"));
        }
        let position = match (to.is_met_by(&self.server), self.nodes.run(to)) {
            (true, true) => Position::Arrived,
            (true, false) => Position::Partway { since: None },
            (false, _) => Position::Elsewhere,
        };
        let failed = self.marks.failed.get(PART).cloned();
        Ok(Survey { failed, ..self.nodes.survey(position, &self.server, to, last_move) })
    }

    fn trace(&self) -> Option<Trace> {
        self.marks.trace()
    }

    fn next(&self, goal: &Goal<'_>) -> (Step, Progress) {
        let (from, to) = if goal.back { (goal.to, goal.from) } else { (goal.from, goal.to) };
        let step = match (self.settings.program(from, to, goal.back || from.is_after(to)), goal.launch) {
            (_, None | Some(Launch { exit: Some(_), .. })) if goal.hands_off => self.watch(to),
            (_, None) if goal.adopted && !goal.back && !goal.rerun => self.watch(to),
            (Err(why), _) => Step::gone(why),
            (Ok(program), Some(launch)) => self.follow(launch, &program, to, goal),
            (Ok(_), None) if !goal.landed && !self.marks.shows(goal) => {
                let body = json!({"metadata": {"annotations": self.marks.opening(PART, goal, Value::Null)}});
                Step::open(self.note(body, format!("mark the move to {to} in ConfigMap {NOTEBOOK}")))
            }
            (Ok(_), None) if self.lack(to).is_none() && !goal.back && !goal.rerun => self.done(),
            (Ok(_), None) if !goal.back && to.is_after(from) && self.server.cut_like(to).is_after(to) => {
                Step::reverted(None, self.server.as_str(), "the cluster")
            }
            (Ok(program), None) => Step::Launch(program),
        };
        let Progress { done, total } = self.nodes.progress(to);
        (step, Progress { done: done + u32::from(to.is_met_by(&self.server)), total: total + 1 })
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.left_out.clone()
    }

    fn tidy(&self, goal: &Goal<'_>, failed: bool) -> Option<Chore> {
        self.marks.closing(PART, goal, failed).map(|(body, description)| Chore::write(self.note(body, description)))
    }
}
