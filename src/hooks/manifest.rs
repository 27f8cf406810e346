//! The manifest of a hook's Job: reading it, validating it, and turning it into the Job of one attempt.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::batch::v1::Job;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::job::{HookJob, KEEP_FINISHED_FOR};
use crate::{
    domain::{
        hooks::template::{self, HookTemplateError, HookValues, HookVariable},
        types::names::{AttemptId, short_hash},
    },
    schema::yaml::untyped_options,
};

/// The manifest is stored with each attempt.
const MAX_BYTES: u64 = 64 << 10;
/// A Job's name becomes the value of a label, and so has at most 63 characters.
const MAX_NAME_PREFIX: usize = 44;

/// A valid Job with a namespace, whose string values may have templates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobManifest(Value);

/// A manifest file that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct ManifestError {
    path: PathBuf,
    #[source]
    problem: ManifestProblem,
}

/// The second half of the message of a [`ManifestError`].
#[derive(Debug, thiserror::Error)]
enum ManifestProblem {
    #[error("cannot read the Job's manifest: {0}")]
    Unreadable(#[from] io::Error),
    #[error("the manifest is over the limit of {} KiB; mount large files from a ConfigMap", MAX_BYTES >> 10)]
    TooLarge,
    #[error("the manifest is not valid YAML, or has a value that starts with `{{{{` and lacks quotes: {0}")]
    Syntax(#[source] Box<serde_saphyr::Error>),
    #[error("the file must have exactly one object, with `apiVersion: batch/v1` and `kind: Job`")]
    NotOneJob,
    #[error("the manifest is not a valid Job: {0}")]
    Schema(#[from] serde_json::Error),
    #[error("the Job has no containers; list one under spec.template.spec.containers")]
    NoContainers,
    #[error("the Job's restartPolicy must be Never or OnFailure")]
    RestartPolicy,
    #[error("the target has no namespace for the Job to run in; set metadata.namespace")]
    NoNamespace,
    #[error("metadata.namespace may use only cluster.name and cluster.labels.KEY, because permissions depend on it")]
    VariableNamespace,
}

impl JobManifest {
    /// Reads and validates a manifest. A Job without a namespace gets `default_namespace`. Blocks.
    pub fn read(path: &Path, default_namespace: &str) -> Result<Self, ManifestError> {
        let manifest = read_limited(path).and_then(|text| Self::parse(&text, default_namespace));
        manifest.map_err(|problem| ManifestError { path: path.to_owned(), problem })
    }

    fn parse(text: &str, default_namespace: &str) -> Result<Self, ManifestProblem> {
        let mut options = untyped_options();
        // kubectl reads `defaultMode: 0644` as octal.
        options.legacy_octal_numbers = true;
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)
            .map_err(|error| ManifestProblem::Syntax(Box::new(error)))?;
        let Ok([mut body]) = <[Value; 1]>::try_from(documents) else { return Err(ManifestProblem::NotOneJob) };
        if body["apiVersion"] != "batch/v1" || body["kind"] != "Job" {
            return Err(ManifestProblem::NotOneJob);
        }
        let job = Job::deserialize(&body)?;
        let pod = job.spec.and_then(|spec| spec.template.spec).filter(|pod| !pod.containers.is_empty());
        let restart_policy = pod.ok_or(ManifestProblem::NoContainers)?.restart_policy;
        if !matches!(restart_policy.as_deref(), None | Some("Never" | "OnFailure")) {
            return Err(ManifestProblem::RestartPolicy);
        }
        let namespace = job.metadata.namespace.filter(|namespace| !namespace.is_empty());
        let namespace = namespace.as_deref().unwrap_or(default_namespace);
        if namespace.is_empty() {
            return Err(ManifestProblem::NoNamespace);
        }
        let is_of_cluster = |variable: &HookVariable<'_>| matches!(variable, HookVariable::Common(name) if name.starts_with("cluster."));
        if !template::variables(namespace).unwrap_or_default().iter().all(is_of_cluster) {
            return Err(ManifestProblem::VariableNamespace);
        }
        json_patch::merge(&mut body, &json!({"metadata": {"namespace": namespace}}));
        Ok(Self(body))
    }

    /// Every string value.
    pub(super) fn texts(&self) -> Vec<&str> {
        let mut texts = Vec::new();
        let mut values = vec![&self.0];
        while let Some(value) = values.pop() {
            match value {
                Value::String(text) => texts.push(text.as_str()),
                Value::Array(items) => values.extend(items),
                Value::Object(fields) => values.extend(fields.values()),
                Value::Null | Value::Bool(_) | Value::Number(_) => {}
            }
        }
        texts
    }

    pub(super) fn namespace(&self, values: HookValues<'_>) -> Result<String, HookTemplateError> {
        template::render(self.0["metadata"]["namespace"].as_str().unwrap_or_default(), values, str::to_owned)
    }

    /// The Job of one hook of one attempt. Its name is the same after a restart, so it is created only once.
    pub fn render(
        &self,
        hook: &str,
        attempt: &AttemptId,
        timeout: Duration,
        values: HookValues<'_>,
    ) -> Result<HookJob, HookTemplateError> {
        let mut body = self.0.clone();
        fill(&mut body, &mut Vec::new(), values)?;
        let written_name = ["name", "generateName"].into_iter().find_map(|key| body["metadata"][key].as_str());
        let name = job_name(written_name.unwrap_or_default(), hook, attempt);

        let spec = &body["spec"];
        let timeout_seconds = timeout.as_secs() + u64::from(timeout.subsec_nanos() > 0);
        let deadline = spec["activeDeadlineSeconds"].as_u64().unwrap_or(u64::MAX).min(timeout_seconds);
        let time_to_live = spec["ttlSecondsAfterFinished"].as_u64().unwrap_or(0).max(KEEP_FINISHED_FOR.as_secs());
        let restart_policy = spec["template"]["spec"]["restartPolicy"].as_str().unwrap_or("Never");
        let mut patch = json!({
            "metadata": {
                "name": name,
                "generateName": null,
                "labels": {"fleetup.io/hook": hook, "fleetup.io/attempt": attempt},
            },
            "spec": {
                // The cluster enforces the timeout, also while no daemon runs.
                "activeDeadlineSeconds": deadline,
                "ttlSecondsAfterFinished": time_to_live,
                "template": {"spec": {"restartPolicy": restart_policy}},
            },
        });
        // Kubernetes' default would run a failed hook six more times.
        if spec["backoffLimit"].is_null() && spec["backoffLimitPerIndex"].is_null() {
            patch["spec"]["backoffLimit"] = json!(0);
        }
        json_patch::merge(&mut body, &patch);
        Ok(HookJob { namespace: self.namespace(values)?, name, body })
    }
}

fn read_limited(path: &Path) -> Result<String, ManifestProblem> {
    let file = File::open(path)?;
    if file.metadata()?.len() > MAX_BYTES {
        return Err(ManifestProblem::TooLarge);
    }
    Ok(io::read_to_string(file.take(MAX_BYTES))?)
}

/// Renders each string value on its own, so that no value can change the structure. `keys` lead to `value`.
fn fill(value: &mut Value, keys: &mut Vec<String>, values: HookValues<'_>) -> Result<(), HookTemplateError> {
    match value {
        Value::String(text) => {
            let escape = if is_expanded_by_kubelet(keys) { escape_dollars } else { str::to_owned };
            *text = template::render(text, values, escape)?;
        }
        Value::Array(items) => {
            for item in items {
                fill(item, keys, values)?;
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                keys.push(key.clone());
                fill(field, keys, values)?;
                keys.pop();
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
    Ok(())
}

/// Whether the kubelet replaces `$(NAME)` in this field with a variable, which may hold a secret.
fn is_expanded_by_kubelet(keys: &[String]) -> bool {
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    matches!(
        keys[..],
        [.., "containers" | "initContainers", "command" | "args"]
            | [.., "containers" | "initContainers", "env", "value"]
            | [.., "livenessProbe" | "readinessProbe" | "startupProbe", "exec", "command"]
    )
}

/// The kubelet turns `$$` back into `$`.
fn escape_dollars(text: &str) -> String {
    text.replace('$', "$$")
}

/// The manifest's own name, or else the hook's, followed by a suffix that is unique to this hook of this attempt.
fn job_name(written: &str, hook: &str, attempt: &AttemptId) -> String {
    let dns_label = |text: &str| {
        let to_valid = |c: char| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '-' };
        text.chars().take(MAX_NAME_PREFIX).map(to_valid).collect::<String>().trim_matches('-').to_owned()
    };
    let mut prefix = dns_label(written);
    if prefix.is_empty() {
        prefix = dns_label(&format!("fleetup-{hook}"));
    }
    format!("{prefix}-{}{}", short_hash(attempt.as_str()), short_hash(&format!("{attempt}/{hook}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::{
        hooks::{AttemptHooks, Hook, HookEnd, HookMoment, HookState},
        types::{names::Labels, template::TemplateValues},
        upgrade::attempt::{AttemptOutcome, CapturedOutput},
    };

    const JOB: &str = "
apiVersion: batch/v1
kind: Job
metadata: {name: 'Backup-{{ to }}', annotations: {ticket: '{{ hooks.ticket.output }}'}}
spec:
  ttlSecondsAfterFinished: 0
  template:
    spec:
      containers: [{name: dump, image: dump, args: ['{{ hooks.ticket.output }}', '$(OWN)']}]
      volumes: [{name: scripts, configMap: {name: scripts, defaultMode: 0755}}]
";

    fn rendered(text: &str, ticket: &str) -> HookJob {
        let output = CapturedOutput { text: ticket.into(), gap: None };
        let state = HookState::Ended(Box::new(HookEnd { output, ..HookEnd::default() }));
        let list = vec![Hook { state, ..Hook::pending("ticket", HookMoment::Before) }];
        let values = HookValues {
            target: TemplateValues { cluster: &"eu".into(), labels: &Labels::new(), from: None, to: &"1.2".into() },
            hooks: &AttemptHooks { list, ..AttemptHooks::default() },
            result: AttemptOutcome::Failed,
        };
        let manifest = JobManifest::parse(text, "shop").unwrap();
        manifest.render("backup", &"attempt".into(), Duration::from_millis(1500), values).unwrap()
    }

    #[test]
    fn an_output_stays_text_for_yaml_and_for_the_kubelet() {
        let ticket = "a'\nkind: Pod $(PASSWORD) {{ to }}";
        let job = rendered(JOB, ticket);
        assert_eq!(job.body["metadata"]["annotations"]["ticket"], ticket);
        let pod = &job.body["spec"]["template"]["spec"];
        assert_eq!(pod["containers"][0]["args"], json!(["a'\nkind: Pod $$(PASSWORD) {{ to }}", "$(OWN)"]));
        assert_eq!(pod["volumes"][0]["configMap"]["defaultMode"], 0o755);
    }

    #[test]
    fn a_job_runs_once_within_the_timeout_and_outlasts_a_stopped_daemon() {
        let job = rendered(JOB, "");
        assert!(job.name.starts_with("backup-1-2-") && job.namespace == "shop", "{}", job.name);
        let limits = |job: &HookJob| {
            ["backoffLimit", "activeDeadlineSeconds", "ttlSecondsAfterFinished"]
                .map(|key| job.body["spec"][key].clone())
        };
        assert_eq!(limits(&job), [0, 2, 86400]);
        let own_limits = "backoffLimit: 3\n  activeDeadlineSeconds: 1\n  ttlSecondsAfterFinished: 99999";
        assert_eq!(limits(&rendered(&JOB.replace("ttlSecondsAfterFinished: 0", own_limits), "")), [3, 1, 99999]);
        assert!(job_name(&"x".repeat(300), "backup", &"attempt".into()).len() <= 63);
    }
}
