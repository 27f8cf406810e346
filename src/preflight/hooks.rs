//! Loads the hooks for a target's next attempt, and tests that each of them could start. No hook runs here.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use crate::{
    domain::{
        hooks::template::HookValues,
        types::{
            names::{Labels, short_hash},
            template::TemplateValues,
            wait::{Reason, Wait},
        },
    },
    hooks::{HookAction, HookSpec, LoadedHooks, job::HookJob},
    k8s::{
        client::Client,
        error::{ApiError, ErrorKind},
        rbac,
    },
};

/// How long a dry run that has passed is trusted. A waiting target may be probed every few seconds.
const DRY_RUN_TTL: Duration = Duration::from_mins(1);

/// Reads the manifests of the Jobs, off the actors' thread.
pub async fn load(hooks: &[HookSpec<PathBuf>], target_namespace: String, labels: &Labels) -> Result<LoadedHooks, Wait> {
    let hooks = hooks.to_vec();
    let labels = labels.clone();
    let loaded = tokio::task::spawn_blocking(move || LoadedHooks::load(&hooks, &target_namespace, &labels)).await;
    loaded.map_err(|error| Wait::new(Reason::Invalid, format!("the hooks cannot be loaded: {error}")))?
}

/// Fails for a template that the cluster has no value for, a program that cannot be run, a missing permission, or a Job
/// that the API server refuses.
pub async fn verify(hooks: &LoadedHooks, values: TemplateValues<'_>, client: &Client) -> Result<(), Wait> {
    let values = HookValues::before_start(values);
    let permissions = hooks.permissions(values)?;
    if !permissions.is_empty()
        && let Some(missing) = rbac::missing(client, &permissions).await.map_err(|error| error.wait())?
    {
        return Err(Wait::new(missing.reason, format!("for the hooks' Jobs, {}", missing.message)));
    }
    for spec in &hooks.specs {
        match &spec.action {
            HookAction::Program { argv, folder } => {
                let program = spec.program(argv, folder, values).map_err(|error| spec.invalid(error))?;
                program.locate().map_err(|error| spec.invalid(error))?;
            }
            HookAction::Job(manifest) => {
                let job = manifest.render(&spec.name, &"dry-run".into(), spec.timeout, values);
                let job = job.map_err(|error| spec.invalid(error))?;
                // Without the output that it needs, a good Job might be refused.
                if spec.inputs().next().is_none() {
                    dry_run(&job, client).await.map_err(|error| spec.invalid(error))?;
                }
            }
        }
    }
    Ok(())
}

/// Fails only if the Job is refused. An earlier hook may yet create its namespace, and an outage is no verdict.
async fn dry_run(job: &HookJob, client: &Client) -> Result<(), ApiError> {
    let write = job.creation();
    let key = format!("dry run of {}", job.title());
    let content = short_hash(&format!("{write:?}"));
    let last_pass = client.cached::<(String, Instant)>(&key);
    if last_pass.is_some_and(|(passed, at)| passed == content && at.elapsed() < DRY_RUN_TTL) {
        return Ok(());
    }
    match write.dry_run(client).await {
        Ok(_) => client.cache(&key, (content, Instant::now())),
        Err(error) if error.kind == ErrorKind::Refused => return Err(error),
        Err(_) => {}
    }
    Ok(())
}
