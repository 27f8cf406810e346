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

#[derive(Clone)]
pub struct SystemUpgrade {
    pub plans: JsonApi,
    pub jobs: JsonApi,
    pub nodes: JsonApi,
}

/// A node that is done has it in this label. It does not depend on which Plan of that name it was.
fn hash(plan: &Value) -> (String, String) {
    (format!("plan.upgrade.cattle.io/{}", name(plan)), short_hash(text(&plan["spec"]["version"])))
}

fn selects(plan: &Value, node: &Value) -> bool {
    let selector =
        LabelSelector::deserialize(&plan["spec"]["nodeSelector"]).ok().and_then(|it| Selector::try_from(it).ok());
    let (labels, (key, hash)) = (Labels::deserialize(&node["metadata"]["labels"]).unwrap_or_default(), hash(plan));
    selector.is_some_and(|it| it.matches(&labels))
        && labels.get(&key).is_none_or(|done| *done != hash && done != "disabled")
}

impl SystemUpgrade {
    pub fn new(client: &Client, namespace: &str) -> Self {
        let [plans, jobs] = [kinds::PLAN, kinds::JOB].map(|kind| JsonApi::new(client, kind, namespace));
        Self { plans, jobs, nodes: JsonApi::new(client, kinds::NODE, "") }
    }

    /// One step of the Job for this node. True if it took one.
    async fn work(&self, plan: &Value, node: &str, faults: &Faults) -> kube::Result<bool> {
        let (wanted, (key, hash)) = (text(&plan["spec"]["version"]), hash(plan));
        // A Job has no owner, so it outlives its Plan, and the next one finds it by this name.
        let id = format!("apply-{}-on-{node}-with-{hash}", name(plan));
        let job = self.jobs.get(&id).await?;
        let notes = &plan["metadata"]["annotations"];
        if job.is_null() {
            let labels = json!({
                "upgrade.cattle.io/plan": name(plan), "upgrade.cattle.io/node": node,
                "upgrade.cattle.io/version": wanted.replace('+', "-"),
            });
            let pod = json!({"restartPolicy": "Never", "containers": [{"name": "upgrade", "image": plan["spec"]["upgrade"]["image"]}]});
            self.nodes.patch(node, json!({"spec": {"unschedulable": true}})).await?;
            let template = json!({"metadata": {"annotations": notes}, "spec": pod});
            let job = json!({"metadata": {"labels": labels}, "spec": {"template": template}});
            return self.jobs.create(&id, job).await.map(|()| true);
        }
        // A Job's template cannot change, so a Plan's new annotation replaces the Job.
        if job["spec"]["template"]["metadata"]["annotations"] != *notes {
            return self.jobs.delete(&id).await.map(|()| true);
        }
        if faults.hanging.contains(wanted) || faults.hanging.contains(node) || is_true(&job["status"], "Failed") {
            return Ok(false);
        }
        let mut status = json!({"startTime": now()});
        if faults.crashing.contains(wanted) || faults.crashing.contains(node) {
            for kind in ["FailureTarget", "Failed"] {
                set_condition(&mut status, kind, true, "BackoffLimitExceeded", "it has reached its backoff limit");
            }
            return self.jobs.patch_status(&id, status).await.map(|()| true);
        }
        nodes::set_version(&self.nodes, node, wanted).await?;
        if !is_true(&job["status"], "Complete") {
            status["completionTime"] = status["startTime"].clone();
            for kind in ["SuccessCriteriaMet", "Complete"] {
                set_condition(&mut status, kind, true, "CompletionsReached", "");
            }
            self.jobs.patch_status(&id, status).await?;
        }
        self.nodes
            .patch(node, json!({"metadata": {"labels": {key: hash}}, "spec": {"unschedulable": null}}))
            .await
            .map(|()| true)
    }
}

impl Reconcile for SystemUpgrade {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut moved = false;
        for plan in self.plans.list().await? {
            let (spec, all) = (&plan["spec"], self.nodes.list().await?);
            // An unsigned release makes a Plan complete with no node moved.
            let is_unsigned = faults.unsigned.contains(text(&spec["version"]));
            let mut next: Vec<_> = all.iter().filter(|node| selects(&plan, node) && !is_unsigned).map(name).collect();
            next.sort_by_key(|node| !items(&plan["status"]["applying"]).any(|it| it == node));
            next.truncate(spec["concurrency"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0));
            let applying = (!next.is_empty()).then_some(&next);
            let mut status = json!({"latestVersion": text(&spec["version"]).replace('+', "-"), "applying": applying});
            status["conditions"] = plan["status"]["conditions"].clone();
            let (mut reason, jobs) = (if next.is_empty() { "Complete" } else { "SyncJob" }, self.jobs.list().await?);
            let is_own = |job: &&Value| {
                name(job).starts_with(&format!("apply-{}-", name(&plan))) && name(job).ends_with(&hash(&plan).1)
            };
            if jobs.iter().filter(is_own).any(|job| is_true(&job["status"], "Failed")) {
                reason = "JobFailed";
            }
            set_condition(&mut status, "Complete", reason == "Complete", reason, "");
            moved |= self.plans.set_status(&plan, status).await?;
            for node in next {
                moved |= self.work(&plan, node, faults).await?;
            }
        }
        Ok(moved)
    }
}
