//! The recipe for an Argo CD Application.

use fleetup::sim::{
    Faults,
    remote::{JsonApi, Reconcile, items, now, text},
};
use serde_json::{Value, json};

use super::env_from_recipe;
use crate::support::{
    crds::APPLICATION,
    member::Member,
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

/// The application controller, with automated sync.
struct ArgoCd(JsonApi);

impl ArgoCd {
    async fn sync(&self, application: &Value, faults: &Faults) -> kube::Result<()> {
        let operation = &application["operation"];
        let status = &application["status"];
        if status["operationState"]["phase"] != "Running" {
            let state = json!({"phase": "Running", "operation": operation, "finishedAt": null});
            return self.0.patch_status("cart", json!({"operationState": state})).await;
        }
        let revision = text(&operation["sync"]["revision"]);
        let has_failed = faults.crashing.contains(revision);
        let mut history: Vec<_> = items(&status["history"]).cloned().collect();
        if !has_failed {
            history.push(json!({"revision": revision}));
        }
        let state = json!({"phase": if has_failed { "Failed" } else { "Succeeded" }, "finishedAt": now()});
        self.0.patch("cart", json!({"operation": null})).await?;
        self.0.patch_status("cart", json!({"operationState": state, "history": history})).await
    }
}

impl Reconcile for ArgoCd {
    async fn reconcile(&self, faults: &Faults) -> kube::Result<bool> {
        let application = self.0.get("cart").await?;
        if !application["operation"].is_null() {
            return self.sync(&application, faults).await.map(|()| true);
        }
        let source = &application["spec"]["source"];
        let status = &application["status"];
        let wanted = text(&source["targetRevision"]);
        let live = items(&status["history"]).last().map_or("", |entry| text(&entry["revision"]));
        let compared = json!({
            "sync": {"status": if live == wanted { "Synced" } else { "OutOfSync" }, "revision": wanted, "comparedTo": {"source": source}},
            "health": {"status": if faults.hanging.contains(live) { "Progressing" } else { "Healthy" }},
            "reconciledAt": status["operationState"]["finishedAt"],
        });
        if self.0.set_status(&application, compared).await? {
            return Ok(true);
        }
        // Automated sync tries each revision once.
        let is_due = live != wanted && status["operationState"]["operation"]["sync"]["revision"] != wanted;
        if is_due {
            self.0.patch("cart", json!({"operation": {"sync": {"revision": wanted}}})).await?;
        }
        Ok(is_due)
    }
}

async fn application() -> (Member, JsonApi, TestEnv) {
    let object = json!({"spec": {"source": {"targetRevision": "2.3.0"}}});
    env_from_recipe("argo-cd", (APPLICATION, object), |member| ArgoCd(member.remote(APPLICATION)), "2.4.0").await
}

#[tokio::test]
async fn the_upgrade_waits_for_the_comparison_the_sync_and_health() {
    let (member, _, env) = application().await;
    member.set_stalled(true);
    member.hang_pods_on("2.4.0");
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    member.set_stalled(false);
    wait_until(async || daemon.status().await.to_string(), |status| status.contains("runs 2.4.0, and is not done"))
        .await;
    member.unhang_pods();
    assert_eq!(daemon.wait_for_upgrade("one", "Upgraded").await["from"], "2.3.0");
}

#[tokio::test]
async fn a_retry_asks_for_the_sync_that_argo_cd_would_not_repeat() {
    let (member, remote, env) = application().await;
    member.inject(|faults| faults.crashing.extend(["2.4.0".into()]));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed OperatorFailed");
    member.inject(|faults| faults.crashing.clear());
    env.run_ok("retry cart --cluster one --allow-unhealthy").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_eq!(remote.get("cart").await.unwrap()["status"]["history"][1]["revision"], "2.4.0");
}
