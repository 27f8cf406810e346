//! Driver `command`: a program upgrades the cluster, or anything whose version a second program prints. Success needs
//! the target to report the version, not only exit code 0.

mod observation;
mod running;

use std::time::Duration;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use self::observation::{CommandObservation, ReportedVersion};
use crate::{
    domain::{
        spec::rollout::Capabilities,
        types::{
            template,
            version::Version,
            wait::{Reason, Wait},
        },
    },
    drivers::{
        Driver, Observation, ObserveContext, TargetObject,
        common::{
            annotations::Annotations,
            nodes::{self, Nodes},
        },
        or_invalid,
    },
    exec::Program,
    k8s::{SYSTEM_NAMESPACE, error::ApiError, rbac::Permission},
    schema::{
        paths::PathResolver,
        scalars::{Parsed, not_blank},
        text::{FieldError, TemplateMode, Text},
    },
};

const DEFAULT_TIMEOUT: Duration = Duration::from_hours(2);

/// Upgrades Kubernetes by running a program. With `running`, upgrades something else.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CommandDriver {
    /// The program and its arguments. There is no shell.
    upgrade: Vec<Text>,
    /// The program that rolls back, and its arguments. Here `{{ to }}` is the version to go back to.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    rollback: Option<Vec<Text>>,
    /// How long the program may run before its process group is killed. Default: 2h.
    timeout: Option<Parsed<Duration>>,
    /// Which components have to report the version. Default: nodes.
    verify: Option<Verify>,
    /// The program's working directory. Default: the fleet file's folder.
    folder: Option<Text>,
    /// For a target that is not Kubernetes: a program that prints the running version, and its arguments.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    running: Option<Vec<Text>>,
    /// With `running`: the target's name. Default: a name that is derived from `running` and `folder`.
    #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "not_blank")]
    name: Option<Text>,
    /// `folder` before it was made absolute, so that the target keeps its name when the fleet file moves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    written_folder: Option<Text>,
}

/// The components that have to report the version.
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
        self.timeout.map_or(DEFAULT_TIMEOUT, |Parsed(timeout)| timeout)
    }

    fn upgrades_nodes(&self) -> bool {
        self.running.is_none() && self.verify != Some(Verify::ControlPlane)
    }

    fn folder(&self) -> &str {
        self.folder.as_deref().unwrap_or(".")
    }

    /// The ConfigMap that carries fleetup's annotations, since the target has no object of its own.
    fn config_map_name(&self) -> String {
        match self.running_target_name() {
            Some(name) => format!("fleetup-command-{name}"),
            None => "fleetup-kubernetes".into(),
        }
    }

    /// The one key under which those annotations record this driver's attempts.
    fn annotation_key(&self) -> &'static str {
        if self.running.is_some() { "command" } else { "kubernetes" }
    }

    async fn read_version(&self, context: &mut ObserveContext<'_>) -> Result<ReportedVersion, ApiError> {
        if let Some(argv) = &self.running {
            return Ok(ReportedVersion::Printed(running::read(argv, self.folder(), context).await));
        }
        let reader = &mut *context.clients.kubernetes;
        let nodes = if self.upgrades_nodes() { Nodes::read(reader).await? } else { Nodes::default() };
        let server = reader.client().server_version().await?.as_str().into();
        Ok(ReportedVersion::Kubernetes { server, nodes })
    }

    fn program(&self, from: &Version, to: &Version, is_rollback: bool) -> Result<Program, Wait> {
        let words = if is_rollback { self.rollback.as_ref() } else { Some(&self.upgrade) };
        let words = words.ok_or_else(|| Wait::new(Reason::Invalid, "the driver has no `rollback` program"))?;
        let argv: Result<_, _> = words.iter().map(|word| template::render_versions(word, from, to)).collect();
        let argv = argv.map_err(|error| Wait::new(Reason::Invalid, error.to_string()))?;
        Ok(Program::new(argv, self.folder(), self.timeout()))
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
            return Err(FieldError::at("timeout", "a timeout of 0 leaves the program no time to run"));
        }
        self.validate_running()?;
        if self.running.is_none() && (to.major_minor().is_none() || !to.as_str().contains('.')) {
            return Err(FieldError::in_version(format!(
                "{to} is not a version of Kubernetes, such as 1.33 or 1.33.4; to upgrade something else, set the driver's `running`"
            )));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        match self.running_target_name() {
            Some(name) => {
                TargetObject { api_version: "v1".into(), kind: "Command".into(), namespace: String::new(), name }
            }
            None => nodes::target(),
        }
    }

    fn identity(&self) -> Value {
        let Self { upgrade, verify, folder, rollback, running, name, timeout: _, written_folder: _ } = self;
        // A rollout to an older version runs `rollback` in its waves.
        json!({
            "upgrade": upgrade, "rollback": rollback, "verify": verify, "folder": folder,
            "running": running, "name": name,
        })
    }

    fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        self.written_folder = if self.running.is_some() { self.folder.clone() } else { None };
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
        let on_config_maps = |verbs| Permission::for_verbs(verbs, "", "configmaps", SYSTEM_NAMESPACE);
        let mut permissions: Vec<_> =
            Permission::on_object(&self.config_map_name(), on_config_maps(&["list", "watch", "patch"])).collect();
        permissions.extend(on_config_maps(&["create"]));
        if self.running.is_none() {
            permissions.extend(nodes::permissions());
        }
        permissions
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.upgrades_nodes()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: self.rollback.is_some(), pausable: false, whole_cluster: self.running.is_none() }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let config_map = context.clients.kubernetes.get::<ConfigMap>(SYSTEM_NAMESPACE, &self.config_map_name()).await?;
        let reported = self.read_version(context).await?;
        let annotations =
            Annotations::parse(config_map.as_ref().map_or(&ObjectMeta::default(), |found| &found.metadata));
        Ok(or_invalid(annotations.map(|annotations| CommandObservation {
            settings: self.clone(),
            reported,
            config_map,
            annotations,
        })))
    }
}
