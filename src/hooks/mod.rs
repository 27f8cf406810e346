//! Hooks: programs and Jobs that run before and after an upgrade. This module has their settings, and `job` talks to the
//! cluster. The rules are in `domain/hooks`, and `actors/upgrader/hooks` runs them.

pub mod job;
mod manifest;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub use self::manifest::{JobManifest, ManifestError};
use crate::{
    domain::{
        hooks::{
            Hook, HookMoment,
            template::{self, HookTemplateError, HookValues, HookVariable},
        },
        types::{
            names::Labels,
            wait::{Reason, Wait},
        },
    },
    exec::{Program, StdoutMode},
    k8s::rbac::Permission,
};

pub const DEFAULT_TIMEOUT: Duration = Duration::from_mins(10);
/// The time between SIGTERM at a program's timeout, and SIGKILL.
pub const GRACE_PERIOD: Duration = Duration::from_secs(10);

/// A hook's settings, with their templates unrendered.
///
/// `J` stands for a Job: the manifest's path in a loaded fleet, and the manifest itself in an attempt. Preflight reads
/// the file, so an edit of the manifest applies to the next attempt, as an edit of a program does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HookSpec<J> {
    pub name: String,
    pub moment: HookMoment,
    pub timeout: Duration,
    pub action: HookAction<J>,
}

/// What a hook runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HookAction<J> {
    Program { argv: Vec<String>, folder: PathBuf },
    Job(J),
}

/// The hooks that are stored with an attempt, and the cluster's labels for their templates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LoadedHooks {
    pub specs: Vec<HookSpec<JobManifest>>,
    pub labels: Labels,
}

/// Why a hook cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error(transparent)]
    Manifest(#[from] ManifestError),
    #[error(transparent)]
    Template(#[from] HookTemplateError),
    #[error("`{{{{ hooks.{0}.output }}}}` names no hook that runs before this hook")]
    UnknownHook(String),
    #[error("`{{{{ result }}}}` is known only in `finally` hooks")]
    ResultTooEarly,
    #[error("the program's name must not come from a hook's output or from `{{{{ result }}}}`")]
    VariableProgram,
}

impl HookSpec<PathBuf> {
    /// Reads the manifest of a Job, and validates the templates. Blocks.
    ///
    /// `earlier` are the hooks that run before this hook. `target_namespace` is empty for a cluster-scoped target.
    pub fn load(&self, earlier: &[Self], target_namespace: &str) -> Result<HookSpec<JobManifest>, HookError> {
        let action = match &self.action {
            HookAction::Program { argv, folder } => {
                let name = argv.first().map_or("", String::as_str);
                if template::variables(name)?.iter().any(|variable| !matches!(variable, HookVariable::Common(_))) {
                    return Err(HookError::VariableProgram);
                }
                HookAction::Program { argv: argv.clone(), folder: folder.clone() }
            }
            HookAction::Job(path) => HookAction::Job(JobManifest::read(path, target_namespace)?),
        };
        let spec = HookSpec { name: self.name.clone(), moment: self.moment, timeout: self.timeout, action };
        for variable in spec.variables()? {
            match variable {
                HookVariable::Output(name) if earlier.iter().all(|hook| hook.name != name) => {
                    return Err(HookError::UnknownHook(name.to_owned()));
                }
                HookVariable::Result if self.moment != HookMoment::Finally => return Err(HookError::ResultTooEarly),
                HookVariable::Output(_) | HookVariable::Result | HookVariable::Common(_) => {}
            }
        }
        Ok(spec)
    }
}

impl<J> HookSpec<J> {
    pub fn pending(&self) -> Hook {
        Hook::pending(&self.name, self.moment)
    }

    /// Why no attempt can start with this hook.
    pub fn invalid(&self, cause: impl Display) -> Wait {
        Wait::new(Reason::Invalid, format!("{} cannot run: {cause}", self.pending()))
    }

    /// The program to launch, with each argument rendered on its own.
    pub fn program(&self, argv: &[String], folder: &Path, values: HookValues<'_>) -> Result<Program, HookError> {
        let argv = argv.iter().map(|word| template::render(word, values, str::to_owned)).collect::<Result<_, _>>()?;
        Ok(Program {
            is_limited: true,
            stdout: StdoutMode::Separate,
            grace_period: GRACE_PERIOD,
            ..Program::new(argv, folder, self.timeout)
        })
    }
}

impl HookSpec<JobManifest> {
    fn variables(&self) -> Result<Vec<HookVariable<'_>>, HookTemplateError> {
        let texts = match &self.action {
            HookAction::Program { argv, .. } => argv.iter().map(String::as_str).collect(),
            HookAction::Job(manifest) => manifest.texts(),
        };
        let mut variables = Vec::new();
        for text in texts {
            variables.extend(template::variables(text)?);
        }
        Ok(variables)
    }

    /// The names of the hooks whose output this hook uses.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        let variables = self.variables().unwrap_or_default().into_iter();
        variables.filter_map(|variable| if let HookVariable::Output(name) = variable { Some(name) } else { None })
    }
}

impl LoadedHooks {
    /// Loads a rollout's hooks for one target. Blocks.
    pub fn load(hooks: &[HookSpec<PathBuf>], target_namespace: &str, labels: &Labels) -> Result<Self, Wait> {
        if hooks.is_empty() {
            return Ok(Self::default());
        }
        let mut specs = Vec::new();
        for (index, hook) in hooks.iter().enumerate() {
            specs.push(hook.load(&hooks[..index], target_namespace).map_err(|error| hook.invalid(error))?);
        }
        Ok(Self { specs, labels: labels.clone() })
    }

    pub fn is_empty(&self) -> bool {
        self.specs.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&HookSpec<JobManifest>> {
        self.specs.iter().find(|spec| spec.name == name)
    }

    /// The permissions that the Jobs need. A selector's `*` for the namespace stands for all namespaces.
    pub fn permissions(&self, values: HookValues<'_>) -> Result<Vec<Permission>, Wait> {
        let mut permissions = Vec::new();
        for spec in &self.specs {
            if let HookAction::Job(manifest) = &spec.action {
                let namespace = manifest.namespace(values).map_err(|error| spec.invalid(error))?;
                permissions.extend(job::permissions(&namespace.replace('*', ""), self.is_output_needed(&spec.name)));
            }
        }
        Ok(permissions)
    }

    /// Whether a later hook uses the output of this hook.
    pub fn is_output_needed(&self, name: &str) -> bool {
        self.specs.iter().flat_map(HookSpec::inputs).any(|input| input == name)
    }
}
