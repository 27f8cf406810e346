//! Driver `command`: a program upgrades the cluster. Success needs the cluster to report the version, not only exit
//! code 0.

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
        upgrade::{VersionChange, attempt::Progress, orphan::OrphanEvidence},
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

const DEFAULT_TIMEOUT: Duration = Duration::from_hours(2);
/// The ConfigMap that carries fleetup's annotations, since a cluster has no object of its own.
const CONFIG_MAP_NAME: &str = "fleetup-kubernetes";
/// The one key under which those annotations record this driver's attempts.
const ANNOTATION_KEY: &str = "kubernetes";

/// Upgrades Kubernetes by running a program.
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
        self.verify != Some(Verify::ControlPlane)
    }

    fn program(&self, from: &Version, to: &Version, is_rollback: bool) -> Result<Program, Wait> {
        let words = if is_rollback { self.rollback.as_ref() } else { Some(&self.upgrade) };
        let words = words.ok_or_else(|| Wait::new(Reason::Invalid, "the driver has no `rollback` program"))?;
        let argv: Result<_, _> = words.iter().map(|word| template::render_versions(word, from, to)).collect();
        let argv = argv.map_err(|error| Wait::new(Reason::Invalid, error.to_string()))?;
        Ok(Program::new(argv, self.folder.as_deref().unwrap_or("."), self.timeout()))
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
        if to.major_minor().is_none() || !to.as_str().contains('.') {
            return Err(FieldError::in_version(format!("{to} is not a version of Kubernetes, such as 1.33 or 1.33.4")));
        }
        Ok(())
    }

    fn target(&self) -> TargetObject {
        nodes::target()
    }

    fn identity(&self) -> Value {
        let Self { upgrade, verify, folder, rollback, timeout: _ } = self;
        // A rollout to an older version runs `rollback` in its waves.
        json!({"upgrade": upgrade, "rollback": rollback, "verify": verify, "folder": folder})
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
        let on_config_maps = |verbs| Permission::for_verbs(verbs, "", "configmaps", SYSTEM_NAMESPACE);
        Permission::on_object(CONFIG_MAP_NAME, on_config_maps(&["list", "watch", "patch"]))
            .chain(on_config_maps(&["create"]))
            .chain(nodes::permissions())
            .collect()
    }

    fn respects_disruption_budgets(&self) -> bool {
        self.upgrades_nodes()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: self.rollback.is_some(), pausable: false, whole_cluster: true }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let reader = &mut *context.clients.kubernetes;
        let nodes = if self.upgrades_nodes() { Nodes::read(reader).await? } else { Nodes::default() };
        let config_map = reader.get::<ConfigMap>(SYSTEM_NAMESPACE, CONFIG_MAP_NAME).await?;
        let server_version = reader.client().server_version().await?.as_str().into();
        let annotations =
            Annotations::parse(config_map.as_ref().map_or(&ObjectMeta::default(), |found| &found.metadata));
        Ok(or_invalid(annotations.map(|annotations| CommandObservation {
            settings: self.clone(),
            server_version,
            nodes,
            config_map,
            annotations,
        })))
    }
}

/// The versions that a cluster reports, and fleetup's annotations in it.
struct CommandObservation {
    settings: CommandDriver,
    server_version: Version,
    nodes: Nodes,
    config_map: Option<Arc<ConfigMap>>,
    annotations: Annotations<Value>,
}

impl CommandObservation {
    fn has_no_nodes(&self) -> bool {
        self.settings.upgrades_nodes() && self.nodes.versions().next().is_none()
    }

    /// Why the cluster does not count as being on `to` yet.
    fn why_not_on_version(&self, to: &Version) -> Option<String> {
        if !to.is_met_by(&self.server_version) {
            return Some(format!("the API server reports {}", self.server_version));
        }
        if let Some(reason) = self.nodes.outdated_reason(to) {
            return Some(reason);
        }
        self.has_no_nodes().then(|| "the cluster has no nodes".into())
    }

    /// Applies a merge patch to the ConfigMap, or creates the ConfigMap from the patch.
    fn write_config_map(&self, patch: Value, description: String) -> Write {
        if let Some(config_map) = &self.config_map {
            return Write::merge(config_map.as_ref(), patch, description);
        }
        // Merging into an empty object drops the nulls, which a create does not accept.
        let mut body = json!({});
        json_patch::merge(&mut body, &patch);
        Write::create(ObjectAddress::new::<ConfigMap>(SYSTEM_NAMESPACE, CONFIG_MAP_NAME), body, description)
    }

    fn done(&self) -> Action {
        Action::done(self.nodes.instances())
    }

    fn next_action(&self, from: &Version, to: &Version, context: &AttemptContext<'_>) -> Action {
        // A rollback and a rerun launch the program even if the cluster already reports the version.
        let must_launch = context.is_rollback || context.is_rerun;
        let only_watches = match context.launch {
            Some(launch) => context.is_watch_only && launch.exit.is_some(),
            None => context.is_watch_only || (context.is_adopted && !must_launch),
        };
        let why_not_on_version = self.why_not_on_version(to);
        if only_watches {
            return why_not_on_version.map_or_else(|| self.done(), Action::working);
        }
        let program = match self.settings.program(from, to, context.is_rollback || from.is_after(to)) {
            Ok(program) => program,
            Err(invalid) => return Action::TargetGone(invalid),
        };
        if let Some(launch) = context.launch {
            return program::follow(&program, launch, context.presence, to, why_not_on_version)
                .unwrap_or_else(|| self.done());
        }
        if !context.has_started && !self.annotations.records_start_of(context) {
            let annotations = self.annotations.start_patch(ANNOTATION_KEY, context, Value::Null);
            let description = format!("mark the move to {to} in ConfigMap {CONFIG_MAP_NAME}");
            return Action::start(
                self.write_config_map(json!({"metadata": {"annotations": annotations}}), description),
            );
        }
        if why_not_on_version.is_none() && !must_launch {
            return self.done();
        }
        let is_upgrade = !context.is_rollback && to.is_after(from);
        if is_upgrade && self.server_version.with_precision_of(to).is_after(to) {
            return Action::reverted(None, self.server_version.as_str(), "the cluster");
        }
        Action::Launch(program)
    }
}

impl Observation for CommandObservation {
    fn status(&self, to: &Version, last_change: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        if self.has_no_nodes() {
            return Err(Wait::new(Reason::Invalid, "no node reports a version; set `verify: controlPlane`"));
        }
        let position = match (to.is_met_by(&self.server_version), self.nodes.all_run_version(to)) {
            (true, true) => VersionPosition::OnVersion,
            (true, false) => VersionPosition::Partway { since: None },
            (false, _) => VersionPosition::OtherVersion,
        };
        Ok(TargetStatus {
            failure_annotation: self.annotations.failed.get(ANNOTATION_KEY).cloned(),
            ..self.nodes.target_status(position, &self.server_version, to, last_change)
        })
    }

    fn orphan_evidence(&self) -> Option<OrphanEvidence> {
        self.annotations.orphan()
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let (from, to) = if context.is_rollback { (context.to, context.from) } else { (context.from, context.to) };
        let nodes = self.nodes.progress(to);
        // The API server counts as one more instance.
        let done = nodes.done + u32::from(to.is_met_by(&self.server_version));
        (self.next_action(from, to, context), Progress { done, total: nodes.total + 1 })
    }

    fn warnings(&self) -> Vec<String> {
        self.nodes.exclusion_warnings.clone()
    }

    fn cleanup(&self, context: &AttemptContext<'_>, failed: bool) -> Option<CleanupAction> {
        let (patch, description) = self.annotations.cleanup_patch(ANNOTATION_KEY, context, failed)?;
        Some(CleanupAction::write(self.write_config_map(patch, description)))
    }
}
