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
        reconcile::target_status::{TargetStatus, VersionPosition},
        spec::rollout::Capabilities,
        types::{
            template,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::{
            VersionChange,
            attempt::{ProgramLaunch, Progress},
            orphan::OrphanEvidence,
        },
    },
    drivers::{
        Action, AttemptContext, CleanupAction, Driver, Observation, ObserveContext, TargetObject,
        common::{
            annotations::Annotations,
            nodes::{self, Nodes},
            program,
        },
        or_invalid,
    },
    exec::Program,
    k8s::{
        SYSTEM_NAMESPACE,
        error::ApiError,
        rbac::Permission,
        write::{ObjectAddress, Write},
    },
    schema::{
        paths::PathResolver,
        scalars::{Parsed, not_blank},
        text::{FieldError, TemplateMode, Text},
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
    fn validate(&self, to: &Version) -> Result<(), FieldError> {
        for (key, argv) in [("upgrade", Some(&self.upgrade)), ("rollback", self.rollback.as_ref())] {
            if argv.is_some_and(|argv| argv.first().is_none_or(|program| program.is_empty())) {
                return Err(FieldError::at(key, "list the program and its arguments, as in [./upgrade, \"{{ to }}\"]"));
            }
        }
        if self.timeout().is_zero() {
            return Err(FieldError::at("timeout", "0 leaves no time to run"));
        }
        if to.major_minor().is_none() || !to.as_str().contains('.') {
            return Err(FieldError::in_version(format!("{to} is not a version of Kubernetes, such as 1.33 or 1.33.4")));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { upgrade, verify, folder, rollback: _, timeout: _ } = self;
        json!({"upgrade": upgrade, "verify": verify, "folder": folder})
    }

    fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        self.folder.get_or_insert_default().resolve_path(resolve);
    }

    /// The versions are filled in at the launch, when the direction is known.
    fn template_mode(&self, key: &str) -> TemplateMode {
        if matches!(key, "upgrade" | "rollback") { TemplateMode::KeepVersions } else { TemplateMode::Text }
    }

    fn rollback_key(&self) -> Option<&'static str> {
        Some("rollback")
    }

    fn permissions(&self) -> Vec<Permission> {
        let on_marks = |verbs| Permission::for_verbs(verbs, "", "configmaps", SYSTEM_NAMESPACE);
        let own = Permission::on_object(NOTEBOOK, on_marks(&["list", "watch", "patch"])).chain(on_marks(&["create"]));
        own.chain(nodes::permissions()).collect()
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.moves_nodes()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: self.rollback.is_some(), pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let nodes = if self.moves_nodes() { Nodes::read(reader).await? } else { Nodes::default() };
        let notebook = reader.get::<ConfigMap>(SYSTEM_NAMESPACE, NOTEBOOK).await?;
        let server = reader.client().server_version().await?.as_str().into();
        let marks = Annotations::read(notebook.as_ref().map_or(&ObjectMeta::default(), |it| &it.metadata));
        Ok(or_invalid(marks.map(|marks| View { settings: self.clone(), server, nodes, notebook, marks })))
    }
}

struct View {
    settings: CommandDriver,
    server: Version,
    nodes: Nodes,
    notebook: Option<Arc<ConfigMap>>,
    marks: Annotations<Value>,
}

impl View {
    fn has_no_nodes(&self) -> bool {
        self.settings.moves_nodes() && self.nodes.versions().next().is_none()
    }

    fn lack(&self, to: &Version) -> Option<String> {
        let server = (!to.is_met_by(&self.server)).then(|| format!("the API server reports {}", self.server));
        server
            .or_else(|| self.nodes.outdated_reason(to))
            .or_else(|| self.has_no_nodes().then(|| "it has no nodes".into()))
    }

    fn note(&self, body: Value, description: String) -> Write {
        match &self.notebook {
            Some(notebook) => Write::merge(&**notebook, body, description),
            None => {
                // A create takes no nulls.
                let mut whole = json!({});
                json_patch::merge(&mut whole, &body);
                Write::create(ObjectAddress::new::<ConfigMap>(SYSTEM_NAMESPACE, NOTEBOOK), whole, description)
            }
        }
    }

    fn follow(&self, launch: &ProgramLaunch, program: &Program, to: &Version, goal: &AttemptContext<'_>) -> Action {
        let lack = self.lack(to);
        program::follow(program, launch, goal.presence, to, lack).unwrap_or_else(|| self.done())
    }

    fn done(&self) -> Action {
        Action::done(self.nodes.instances())
    }

    /// The step of an attempt that launches nothing.
    fn watch(&self, to: &Version) -> Action {
        self.lack(to).map_or_else(|| self.done(), Action::working)
    }
}

impl Observation for View {
    fn status(&self, to: &Version, last_move: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        if self.has_no_nodes() {
            return Err(Wait::new(Reason::Invalid, "no node reports a version; set `verify: controlPlane`"));
        }
        let position = match (to.is_met_by(&self.server), self.nodes.all_run_version(to)) {
            (true, true) => VersionPosition::Arrived,
            (true, false) => VersionPosition::Partway { since: None },
            (false, _) => VersionPosition::OtherVersion,
        };
        let failed = self.marks.failed.get(PART).cloned();
        Ok(TargetStatus {
            failure_annotation: failed,
            ..self.nodes.target_status(position, &self.server, to, last_move)
        })
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.marks.orphan()
    }

    fn next(&self, goal: &AttemptContext<'_>) -> (Action, Progress) {
        let (from, to) = if goal.is_rollback { (goal.to, goal.from) } else { (goal.from, goal.to) };
        let step = match (self.settings.program(from, to, goal.is_rollback || from.is_after(to)), goal.launch) {
            (_, None | Some(ProgramLaunch { exit: Some(_), .. })) if goal.is_watch_only => self.watch(to),
            (_, None) if goal.is_adopted && !goal.is_rollback && !goal.is_rerun => self.watch(to),
            (Err(why), _) => Action::gone(why),
            (Ok(program), Some(launch)) => self.follow(launch, &program, to, goal),
            (Ok(_), None) if !goal.has_started && !self.marks.records_start_of(goal) => {
                let body = json!({"metadata": {"annotations": self.marks.start_patch(PART, goal, Value::Null)}});
                Action::start(self.note(body, format!("mark the move to {to} in ConfigMap {NOTEBOOK}")))
            }
            (Ok(_), None) if self.lack(to).is_none() && !goal.is_rollback && !goal.is_rerun => self.done(),
            (Ok(_), None)
                if !goal.is_rollback && to.is_after(from) && self.server.with_precision_of(to).is_after(to) =>
            {
                Action::reverted(None, self.server.as_str(), "the cluster")
            }
            (Ok(program), None) => Action::Launch(program),
        };
        let Progress { done, total } = self.nodes.progress(to);
        (step, Progress { done: done + u32::from(to.is_met_by(&self.server)), total: total + 1 })
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.exclusion_warnings.clone()
    }

    fn cleanup(&self, goal: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        self.marks
            .cleanup_patch(PART, goal, failed)
            .map(|(body, description)| CleanupAction::write(self.note(body, description)))
    }
}
