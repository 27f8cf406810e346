//! system-upgrade-controller: a Job for each node that a Plan selects, `concurrency` at a time.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    Client,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::nodes;
use crate::{
    domain::types::names::{Labels, short_hash},
    sim::{
        Faults, kinds,
        remote::{JsonApi, Reconcile, is_true, items, name, now, set_condition, text},
    },
};

/// The stand-in for system-upgrade-controller.
#[derive(Clone)]
pub struct SystemUpgrade {
    pub plans: JsonApi,
    pub jobs: JsonApi,
    pub nodes: JsonApi,
}

/// Returns the label that marks a node as done. A recreated Plan with the same name and version has the same label.
fn done_label(plan: &Value) -> (String, String) {
    (format!("plan.upgrade.cattle.io/{}", name(plan)), short_hash(text(&plan["spec"]["version"])))
}

fn selects(plan: &Value, node: &Value) -> bool {
    let selector = LabelSelector::deserialize(&plan["spec"]["nodeSelector"])
        .ok()
        .and_then(|selector| Selector::try_from(selector).ok());
    let labels = Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default();
    let (key, hash) = done_label(plan);
    selector.is_some_and(|selector| selector.matches(&labels))
        && labels.get(&key).is_none_or(|done| *done != hash && done != "disabled")
}

impl SystemUpgrade {
    pub fn new(client: &Client, namespace: &str) -> Self {
        let [plans, jobs] = [kinds::PLAN, kinds::JOB].map(|kind| JsonApi::new(client, kind, namespace));
        Self { plans, jobs, nodes: JsonApi::new(client, kinds::NODE, "") }
    }

    /// Takes one step of the Plan's Job for this node. Returns whether anything changed.
    async fn advance_job(&self, plan: &Value, node: &str, faults: &Faults) -> kube::Result<bool> {
        let wanted = text(&plan["spec"]["version"]);
        let (key, hash) = done_label(plan);
        // A Job has no owner, so it outlives its Plan, and the next Plan finds the Job by this name.
        let job_name = format!("apply-{}-on-{node}-with-{hash}", name(plan));
        let job = self.jobs.get(&job_name).await?;
        let annotations = &plan["metadata"]["annotations"];
        if job.is_null() {
            let labels = json!({
                "upgrade.cattle.io/plan": name(plan), "upgrade.cattle.io/node": node,
                "upgrade.cattle.io/version": wanted.replace('+', "-"),
            });
            let pod = json!({"restartPolicy": "Never", "containers": [{"name": "upgrade", "image": plan["spec"]["upgrade"]["image"]}]});
            self.nodes.patch(node, json!({"spec": {"unschedulable": true}})).await?;
            let template = json!({"metadata": {"annotations": annotations}, "spec": pod});
            let job = json!({"metadata": {"labels": labels}, "spec": {"template": template}});
            return self.jobs.create(&job_name, job).await.map(|()| true);
        }
        // A Job's template cannot change, so a Plan's new annotation replaces the Job.
        if job["spec"]["template"]["metadata"]["annotations"] != *annotations {
            return self.jobs.delete(&job_name).await.map(|()| true);
        }
        if faults.hanging.contains(wanted) || faults.hanging.contains(node) || is_true(&job["status"], "Failed") {
            return Ok(false);
        }
        let mut status = json!({"startTime": now()});
        if faults.crashing.contains(wanted) || faults.crashing.contains(node) {
            for kind in ["FailureTarget", "Failed"] {
                set_condition(&mut status, kind, true, "BackoffLimitExceeded", "it has reached its backoff limit");
            }
            return self.jobs.patch_status(&job_name, status).await.map(|()| true);
        }
        nodes::set_version(&self.nodes, node, wanted).await?;
        if !is_true(&job["status"], "Complete") {
            status["completionTime"] = status["startTime"].clone();
            for kind in ["SuccessCriteriaMet", "Complete"] {
                set_condition(&mut status, kind, true, "CompletionsReached", "");
            }
            self.jobs.patch_status(&job_name, status).await?;
        }
        self.nodes
            .patch(node, json!({"metadata": {"labels": {key: hash}}, "spec": {"unschedulable": null}}))
            .await
            .map(|()| true)
    }
}

impl Reconcile for SystemUpgrade {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut changed = false;
        for plan in self.plans.list().await? {
            let spec = &plan["spec"];
            let all_nodes = self.nodes.list().await?;
            // An unsigned release makes a Plan complete without upgrading any node.
            let is_unsigned = faults.unsigned.contains(text(&spec["version"]));
            let mut next: Vec<_> =
                all_nodes.iter().filter(|node| selects(&plan, node) && !is_unsigned).map(name).collect();
            next.sort_by_key(|node| !items(&plan["status"]["applying"]).any(|applying| applying == node));
            next.truncate(spec["concurrency"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0));
            let applying = (!next.is_empty()).then_some(&next);
            let mut status = json!({"latestVersion": text(&spec["version"]).replace('+', "-"), "applying": applying});
            status["conditions"] = plan["status"]["conditions"].clone();
            let mut reason = if next.is_empty() { "Complete" } else { "SyncJob" };
            let jobs = self.jobs.list().await?;
            let is_own = |job: &&Value| {
                name(job).starts_with(&format!("apply-{}-", name(&plan))) && name(job).ends_with(&done_label(&plan).1)
            };
            if jobs.iter().filter(is_own).any(|job| is_true(&job["status"], "Failed")) {
                reason = "JobFailed";
            }
            set_condition(&mut status, "Complete", reason == "Complete", reason, "");
            changed |= self.plans.set_status(&plan, status).await?;
            for node in next {
                changed |= self.advance_job(&plan, node, faults).await?;
            }
        }
        Ok(changed)
    }
}
