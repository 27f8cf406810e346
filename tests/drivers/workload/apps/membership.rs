//! Workloads that join or leave an app, during an attempt and after it.

use serde_json::json;

use super::{API, DB, REPORT, Shop, WEB, path, wait_for_message};
use crate::support::{assert_contains_all, wait_until};

const NEW: &str = "deployment/new";

#[tokio::test]
async fn a_workload_that_joins_during_the_attempt_moves_last_and_goes_back_with_the_others() {
    let shop = Shop::on_one_version(json!({}), json!({"rollback": "auto"})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.add(NEW, "corp/api:0.8.0", json!({})).await;
    let held = shop.proxy.intercept(("PATCH", "/deployments/new"), super::Intercept::HoldRequest);
    shop.member.unhang_pods();
    held.await;
    shop.crash_new_pods();
    shop.proxy.release_request();
    daemon.wait_for_upgrade("one", "RolledBack PodFaulty").await;
    assert_eq!(shop.image_writes().await[3..7], ["report 1.1.0", "new 1.1.0", "new 0.8.0", "report 1.0.0"]);
    assert_eq!(shop.tags(&[API, WEB, DB, REPORT, NEW]).await, ["1.0.0", "1.0.0", "1.0.0", "1.0.0", "0.8.0"]);
}

#[tokio::test]
async fn a_workload_that_joins_on_a_later_version_is_not_downgraded() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.add(NEW, "corp/api:2.0.0", json!({})).await;
    shop.member.unhang_pods();
    wait_for_message(&daemon, "runs 2.0.0, which is later than 1.1.0").await;
    shop.assert_untouched(NEW).await;
    shop.delete(NEW).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
}

#[tokio::test]
async fn the_attempt_goes_on_without_a_deleted_workload_and_waits_for_the_last_of_a_repository() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.delete(WEB).await;
    shop.delete(DB).await;
    // The test servers run no garbage collector.
    shop.member.kubectl(&["delete", "pods", "--selector", "app=db", "--wait=false"], "").await;
    shop.member.unhang_pods();
    wait_for_message(&daemon, "runs corp/db; correct `repositories`").await;
    shop.add(DB, "corp/db:1.0.0", json!({})).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(shop.image_writes().await, ["api 1.1.0", "db 1.1.0", "report 1.1.0"]);
    assert_eq!(shop.pod_tags("db").await, ["1.1.0"; 2]);
}

#[tokio::test]
async fn a_workload_that_is_created_again_on_the_old_version_after_its_turn_is_a_revert() {
    let shop = Shop::on_one_version(json!({"order": ["report"]}), json!({})).await;
    let daemon = shop.start_and_hang("api").await;
    shop.delete(REPORT).await;
    shop.add(REPORT, "corp/api:1.0.0", json!({})).await;
    let failed = daemon.wait_for_upgrade("one", "Failed Reverted").await;
    assert_contains_all(&failed["message"], &["/report was deleted and created again"]);
    shop.assert_untouched(REPORT).await;
}

#[tokio::test]
async fn a_workload_that_loses_its_label_after_its_write_is_still_finished_and_cleaned_up() {
    let shop = Shop::on_one_version(json!({"order": ["db"]}), json!({})).await;
    let daemon = shop.start_and_hang("db").await;
    shop.add("deployment/replica", "corp/db:1.0.0", json!({})).await;
    shop.member.patch(&path(DB), json!({"metadata": {"labels": {"part-of": null}}})).await;
    shop.member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(shop.pod_tags("db").await, ["1.1.0"; 2]);
    assert_eq!(shop.get(DB).await["spec"]["updateStrategy"]["type"], "RollingUpdate");
    shop.assert_no_upgrade_annotation(&[DB]).await;
}

#[tokio::test]
async fn after_a_success_a_new_workload_is_upgraded_and_a_reverted_one_fails_the_upgrade() {
    let shop = Shop::on_one_version(json!({}), json!({})).await;
    let daemon = shop.env.start_daemon(&["--probe-interval", "500ms"]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    shop.add(NEW, "corp/api:1.0.5", json!({})).await;
    wait_until(async || shop.env.attempts().await, |attempts| attempts == &["1.0.0 1.1.0 succeeded"; 2]).await;
    assert_eq!(shop.image_writes().await[4..], ["new 1.1.0"]);

    shop.set_image(WEB, "corp/api:1.0.0").await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Failed Reverted").await["message"], &["gitops"]);
    shop.env.run_ok_when_idle("rollback cart --cluster one").await;
    daemon.wait_for_upgrade("one", "RolledBack").await;
    assert_eq!(shop.tags(&[API, WEB, DB, REPORT, NEW]).await, ["1.0.0", "1.0.0", "1.0.0", "1.0.0", "1.0.5"]);
}
