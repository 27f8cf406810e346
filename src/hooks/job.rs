//! A hook's Job in the cluster: creating it, following it, and reading its pod's log.

use std::time::Duration;

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::{
    Api, ResourceExt,
    api::{ListParams, LogParams},
};
use serde_json::Value;
use tokio::time::timeout;

use crate::{
    domain::upgrade::attempt::CapturedOutput,
    k8s::{
        client::{CALL_DEADLINE, Client},
        error::{ApiError, ErrorKind},
        rbac::Permission,
        resources::pods,
        write::{ObjectAddress, Write},
    },
    util::redact,
};

/// The least time for which a finished Job stays, so that a daemon that was down can still read its outcome.
pub const KEEP_FINISHED_FOR: Duration = Duration::from_hours(24);

/// More lines than the stored output has bytes, so that a log that is cut here is known to be too long.
const MAX_LOG_LINES: i64 = 5000;
const MAX_LOG_BYTES: i64 = 1 << 20;

/// The Job of one hook of one attempt.
pub struct HookJob {
    pub namespace: String,
    pub name: String,
    pub(super) body: Value,
}

/// What the job controller says about a Job.
pub enum JobState {
    /// The Job does not exist.
    Missing,
    Active(Box<Job>),
    /// `failure` is `None` if the Job has succeeded.
    Finished {
        job: Box<Job>,
        failure: Option<String>,
        took: Duration,
    },
}

/// The permissions for a Job in this namespace. Its log is required only if a later hook needs it.
pub(super) fn permissions(namespace: &str, is_output_needed: bool) -> Vec<Permission> {
    let mut for_log = Permission::for_verbs(&["list"], "", "pods", namespace);
    for_log.extend(Permission::for_verbs(&["get"], "", "pods/log", namespace));
    let mut permissions = Permission::for_verbs(&["create", "get", "delete"], "batch", "jobs", namespace);
    permissions.extend(if is_output_needed { for_log } else { Permission::optional(for_log) });
    permissions
}

impl HookJob {
    /// Names the Job in messages.
    pub fn title(&self) -> String {
        format!("Job {}/{}", self.namespace, self.name)
    }

    pub fn creation(&self) -> Write {
        let address = ObjectAddress::new::<Job>(&self.namespace, &self.name);
        Write::create(address, self.body.clone(), format!("create {}", self.title()))
    }

    pub async fn state(&self, client: &Client) -> Result<JobState, ApiError> {
        let api = Api::<Job>::namespaced(client.kube(), &self.namespace);
        let job = match client.call("get", &self.title(), api.get(&self.name)).await {
            Ok(job) => Box::new(job),
            Err(error) if error.kind == ErrorKind::NotFound => return Ok(JobState::Missing),
            Err(error) => return Err(error),
        };
        let mut conditions = job.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let end = conditions.find(|end| end.status == "True" && matches!(end.type_.as_str(), "Complete" | "Failed"));
        let Some(end) = end else { return Ok(JobState::Active(job)) };
        let failure = (end.type_ == "Failed").then(|| {
            let [reason, message] = [&end.reason, &end.message].map(|text| text.as_deref().unwrap_or_default());
            format!("{} ended with {reason} ({message})", self.title())
        });
        let took = match (job.creation_timestamp(), &end.last_transition_time) {
            (Some(created), Some(ended)) => ended.0.duration_since(created.0).try_into().unwrap_or_default(),
            _ => Duration::ZERO,
        };
        Ok(JobState::Finished { job, failure, took })
    }

    /// Deletes the Job with its pods.
    pub async fn delete(&self, job: &Job, client: &Client) -> Result<(), ApiError> {
        Write::delete(job, format!("delete {}", self.title())).send(client).await.map(drop)
    }

    /// The Job's latest pod, or its latest pod that succeeded.
    async fn pod(&self, job: &Job, client: &Client) -> Result<Option<Pod>, ApiError> {
        let api = Api::<Pod>::namespaced(client.kube(), &self.namespace);
        let query = ListParams::default().labels(&format!("job-name={}", self.name));
        let listed = client.call("list", &format!("the pods of {}", self.title()), api.list(&query)).await?;
        let is_own =
            |pod: &Pod| pod.owner_references().iter().any(|owner| Some(&owner.uid) == job.metadata.uid.as_ref());
        let has_succeeded =
            |pod: &Pod| pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Succeeded");
        Ok(listed.into_iter().filter(is_own).max_by_key(|pod| (has_succeeded(pod), pod.creation_timestamp())))
    }

    /// Why an active Job is not getting on, if its pods show a reason.
    pub async fn obstacle(&self, job: &Job, client: &Client) -> Option<String> {
        let Some(pod) = self.pod(job, client).await.ok()? else { return Some("it has no pod yet".into()) };
        let is_unscheduled = pods::condition(&pod, "PodScheduled").is_some_and(|scheduled| scheduled.status == "False");
        if is_unscheduled { Some(pods::not_ready_reason(&pod)) } else { pods::fault(&pod) }
    }

    /// The log of the first container of the Job's pod.
    pub async fn output(&self, job: &Job, client: &Client) -> Result<CapturedOutput, ApiError> {
        let operation = format!("read the log of {}", self.title());
        let pod = self.pod(job, client).await?.ok_or_else(|| ApiError::refused(&operation, "its pod is gone"))?;
        // Admission may put a sidecar first, so the name comes from the manifest.
        let container = self.body["spec"]["template"]["spec"]["containers"][0]["name"].as_str().map(String::from);
        let params = LogParams {
            container,
            tail_lines: Some(MAX_LOG_LINES),
            limit_bytes: Some(MAX_LOG_BYTES),
            ..LogParams::default()
        };
        let api = Api::<Pod>::namespaced(client.kube(), &self.namespace);
        // A kubelet that does not answer says nothing about the connection, so this bypasses `Client::call`.
        let log = timeout(CALL_DEADLINE, api.logs(&pod.name_any(), &params))
            .await
            .map_err(|elapsed| ApiError::unavailable(&operation, elapsed))?
            .map_err(|error| ApiError::new(&operation, &error))?;
        let kubeconfig = client.kubeconfig().await.unwrap_or_default();
        Ok(CapturedOutput::new(log.as_bytes(), &redact::secrets_in(&kubeconfig)))
    }
}
