//! system-upgrade-controller: a Job for one node of a Plan after another.

use kube::Client;
use serde_json::{Value, json};

use super::nodes;
use crate::{
    domain::names::short_hash,
    sim::{
        Faults, kinds,
        remote::{Reconcile, Remote, items, name, now, set_condition, text},
    },
};

#[derive(Clone)]
pub struct SystemUpgrade {
    pub plans: Remote,
    pub jobs: Remote,
    pub nodes: Remote,
}

impl SystemUpgrade {
    pub fn new(client: &Client, namespace: &str) -> Self {
        let [plans, jobs] = [kinds::PLAN, kinds::JOB].map(|kind| Remote::new(client, kind, namespace));
        Self { plans, jobs, nodes: Remote::new(client, kinds::NODE, "") }
    }

    /// One step of the Job for this node. True if it took one.
    async fn work(&self, plan: &Value, node: &str, faults: &Faults) -> kube::Result<bool> {
        let (wanted, id) =
            (text(&plan["spec"]["version"]), format!("apply-{node}-{}", short_hash(text(&plan["metadata"]["uid"]))));
        let job = self.jobs.get(&id).await?;
        if job.is_null() {
            let labels = json!({
                "upgrade.cattle.io/plan": name(plan), "upgrade.cattle.io/node": node,
                "upgrade.cattle.io/version": wanted.replace('+', "-"),
            });
            let owner = json!({"apiVersion": kinds::PLAN.api_version, "kind": "Plan", "name": name(plan), "uid": plan["metadata"]["uid"]});
            let pod = json!({"restartPolicy": "Never", "containers": [{"name": "upgrade", "image": plan["spec"]["upgrade"]["image"]}]});
            self.nodes.patch(node, json!({"spec": {"unschedulable": true}})).await?;
            let job = json!({"metadata": {"labels": labels, "ownerReferences": [owner]}, "spec": {"template": {"spec": pod}}});
            return self.jobs.create(&id, job).await.map(|()| true);
        }
        if faults.hanging.contains(wanted) || items(&job["status"]["conditions"]).next().is_some() {
            return Ok(false);
        }
        let mut status = json!({"startTime": now()});
        if faults.crashing.contains(wanted) {
            for kind in ["FailureTarget", "Failed"] {
                set_condition(&mut status, kind, true, "BackoffLimitExceeded", "it has reached its backoff limit");
            }
            return self.jobs.patch_status(&id, status).await.map(|()| true);
        }
        nodes::set_version(&self.nodes, node, wanted).await?;
        self.nodes.patch(node, json!({"spec": {"unschedulable": null}})).await?;
        status["completionTime"] = status["startTime"].clone();
        for kind in ["SuccessCriteriaMet", "Complete"] {
            set_condition(&mut status, kind, true, "CompletionsReached", "");
        }
        self.jobs.patch_status(&id, status).await.map(|()| true)
    }
}

impl Reconcile for SystemUpgrade {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let mut moved = false;
        for plan in self.plans.list().await? {
            let (spec, all) = (&plan["spec"], self.nodes.list().await?);
            let is_for_servers = spec["nodeSelector"]["matchExpressions"][0]["operator"] != "DoesNotExist";
            let selected = all
                .iter()
                .filter(|node| nodes::is_server(node) == is_for_servers && spec["concurrency"].as_u64() > Some(0));
            // An unsigned release makes a Plan complete with no node moved.
            let mut behind = selected.filter(|node| {
                nodes::version(node) != spec["version"] && !faults.unsigned.contains(text(&spec["version"]))
            });
            let next = behind.next().map(name);
            let mut status =
                json!({"latestVersion": text(&spec["version"]).replace('+', "-"), "applying": next.map(|it| [it])});
            status["conditions"] = plan["status"]["conditions"].clone();
            set_condition(
                &mut status,
                "Complete",
                next.is_none(),
                if next.is_none() { "Complete" } else { "SyncJob" },
                "",
            );
            moved |= self.plans.set_status(&plan, status).await?;
            if let Some(node) = next {
                moved |= self.work(&plan, node, faults).await?;
            }
        }
        Ok(moved)
    }
}
