//! The driver `statefulSet`, under the real StatefulSet and disruption controllers.

use fleetup::sim::workload;
use serde_json::{Value, json};

use crate::support::{
    api_proxy::Intercept,
    assert_contains_all,
    member::{Backend, Member, STATEFUL_SET_PATH},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

const BUDGETS: &str = "apis/policy/v1/poddisruptionbudgets";

async fn strategy(member: &Member) -> Value {
    member.get(STATEFUL_SET_PATH).await["spec"]["updateStrategy"].clone()
}

async fn with_a_bad_version(backend: Backend) -> Member {
    let member = Member::running(backend, "one", "1.0.0").await;
    member.create(BUDGETS, workload::disruption_budget("cart", 1)).await;
    member.inject(|faults| faults.crashing.extend(["2.0.0".into()]));
    member
}

#[tokio::test]
async fn upgrades_take_down_one_pod_at_a_time_and_restore_the_update_strategy() {
    let minor = Member::empty(Backend::RealA, "minor").await;
    let patch = Member::empty(Backend::RealB, "patch").await;
    let strategies = [json!({"type": "RollingUpdate", "rollingUpdate": {"partition": 2}}), json!({"type": "OnDelete"})];
    let cases = [(&minor, "1.3.0", "y", &strategies[0]), (&patch, "1.4.0", "z", &strategies[1])];
    let mut logs = Vec::new();
    for (member, from, _, strategy) in cases {
        let mut set = workload::stateful_set("cart", &format!("shop/cart:{from}"), 3);
        set["spec"]["updateStrategy"] = strategy.clone();
        member.deploy(set).await;
        member.inject(|faults| {
            faults.pod_start_ms = 100;
            faults.pod_stop_ms = 50;
        });
        logs.push(member.log_pods().await);
    }

    let status = TestEnv::new(&[&minor, &patch], rollout("1.4.2", json!({"maxConcurrent": 2}))).run_once(0).await;
    assert_eq!(status["rollouts"][0]["phase"], "Completed");
    for ((member, from, stream, found), log) in cases.into_iter().zip(logs) {
        let upgrade = upgrade(&status, &member.name);
        let history = log.history().await;
        assert_eq!([&upgrade["phase"], &upgrade["from"], &upgrade["stream"]], ["Upgraded", from, stream]);
        assert_eq!(history.taken_down, [2, 1, 0].map(|ordinal| format!("cart-{ordinal}@{from}")));
        assert_eq!(history.max_unavailable, 1);
        assert_eq!(member.versions().await, ["1.4.2"; 3]);
        assert_eq!(strategy(member).await, *found);
        assert_eq!(member.get(STATEFUL_SET_PATH).await["metadata"]["annotations"], Value::Null);
        assert_eq!(member.events().await, ["UpgradeStarted", "UpgradeSucceeded"]);
    }
}

#[tokio::test]
async fn only_the_named_container_changes() {
    let member = Member::empty(Backend::RealA, "one").await;
    let mut set =
        workload::stateful_set("cart", &format!("images.example:5000/cart:1.0.0@sha256:{}", "a".repeat(64)), 1);
    set["spec"]["template"]["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "proxy", "image": "proxy:9"}));
    member.deploy(set).await;
    let images = async || {
        let containers = &member.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"];
        [0, 1].map(|index| containers[index]["image"].clone())
    };

    let env = TestEnv::new(&[&member], rollout("1.0.1", json!({})));
    assert_contains_all(&upgrade(&env.run_once(1).await, "one")["message"], &["several containers", "cart, proxy"]);
    env.write_fleet(&[rollout("1.0.1", json!({"driver": {"statefulSet": {"container": "cart", "unpin": true}}}))]);
    env.run_once(0).await;
    assert_eq!(images().await, ["images.example:5000/cart:1.0.1", "proxy:9"]);
    env.write_fleet(&[rollout(
        "1.0.1",
        json!({"driver": {"statefulSet": {"container": "cart", "repository": "mirror/cart"}}}),
    )]);
    env.run_once(0).await;
    assert_eq!(images().await, ["mirror/cart:1.0.1", "proxy:9"]);
}

#[tokio::test]
async fn an_exhausted_disruption_budget_blocks_the_start_and_evictions_until_it_recovers() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    // A broken pod of another StatefulSet under the same disruption budget uses the budget up.
    member.deploy(workload::stateful_set("till", "shop/till:1", 1)).await;
    let selector = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["cart", "till"]}]});
    member
        .create(BUDGETS, json!({"metadata": {"name": "shop"}, "spec": {"maxUnavailable": 1, "selector": selector}}))
        .await;
    let exhaust_budget = async |healthy: u32| {
        member.break_pod("till-0").await;
        wait_until(
            async || member.get(&format!("{BUDGETS}/shop")).await,
            |budget| budget["status"]["currentHealthy"] == healthy,
        )
        .await;
    };
    exhaust_budget(3).await;
    let log = member.log_pods().await;

    let env = TestEnv::new(&[&member], rollout("1.0.1", json!({})));
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Unhealthy").await["message"],
        &["PodDisruptionBudget shop"],
    );
    member.assert_untouched().await;

    member.hang_pods_on("1.0.1");
    member.inject(|faults| faults.broken_pods.clear());
    member.wait_for_pod_on("1.0.1").await;
    exhaust_budget(2).await;
    member.unhang_pods();
    let blocked = daemon.wait_for_upgrade("one", "Upgrading DisruptionBudget").await;
    assert_contains_all(&blocked["message"], &["PodDisruptionBudget shop"]);
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0"]);
    assert_contains_all(&member.leases().await[0]["metadata"]["name"], &["fleetup-statefulset-cart"]);

    member.inject(|faults| faults.broken_pods.clear());
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(log.history().await.max_unavailable, 1);
}

#[tokio::test]
async fn a_bad_image_is_rolled_back_and_halts_the_run() {
    let member = with_a_bad_version(Backend::RealA).await;
    let mut next = Member::running(Backend::RealB, "two", "1.0.0").await;
    let log = member.log_pods().await;
    let found = strategy(&member).await;
    let proxy = next.start_proxy().await;

    let status = TestEnv::new(&[&member, &next], rollout("2.0.0", json!({"rollback": "auto"}))).run_once(1).await;
    assert_eq!(status["rollouts"][0]["phase"], "Halted");
    assert_eq!(phase_and_reason(&upgrade(&status, "one")), "RolledBack PodFaulty");
    assert_contains_all(&upgrade(&status, "one")["message"], &["cart-2", "CrashLoopBackOff"]);
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-2@2.0.0"]);
    assert_eq!((member.versions().await, strategy(&member).await), (vec!["1.0.0".to_owned(); 3], found));
    assert_eq!(member.events().await, ["UpgradeStarted", "UpgradeFailed", "RollbackStarted", "RolledBack"]);
    assert_eq!((phase_and_reason(&upgrade(&status, "two")).as_str(), proxy.writes()), ("Pending Halted", vec![]));
}

#[tokio::test]
async fn a_bad_image_without_rollback_leaves_the_other_pods_alone_until_the_file_is_reverted() {
    let member = with_a_bad_version(Backend::RealB).await;
    let log = member.log_pods().await;
    let found = strategy(&member).await;
    let env = TestEnv::new(&[&member], rollout("2.0.0", json!({})));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed PodFaulty");
    assert_contains_all(&failed["held"], &["partition"]);
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "2.0.0"]);
    assert!(strategy(&member).await["rollingUpdate"]["partition"].as_u64() > Some(2));

    env.write_fleet(&[rollout("1.0.0", json!({}))]);
    assert_eq!(upgrade(&env.run_once(0).await, "one")["held"], Value::Null);
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0", "cart-2@2.0.0"]);
    assert_eq!((member.versions().await, strategy(&member).await), (vec!["1.0.0".to_owned(); 3], found));
    assert_eq!(env.attempts().await, ["1.0.0 2.0.0 failed", "2.0.0 1.0.0 rolled_back"]);
}

#[tokio::test]
async fn a_rollback_that_also_fails_is_reported_as_rollback_failed() {
    let member = with_a_bad_version(Backend::RealA).await;
    member.inject(|faults| faults.crashing.extend(["1.0.0".into()]));
    let env = TestEnv::new(&[&member], rollout("2.0.0", json!({"rollback": "auto"})));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RollbackFailed PodFaulty");
    assert_eq!(env.attempts().await, ["1.0.0 2.0.0 rollback_failed"]);
    assert_eq!(member.events().await.last().unwrap(), "RollbackFailed");
}

#[tokio::test]
async fn a_kill_in_mid_upgrade_evicts_no_pod_twice() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let log = member.log_pods().await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    for (pod, intercept) in [
        ("cart-2/eviction", Intercept::DropResponse),
        ("cart-1/eviction", Intercept::DropRequest),
        ("cart-0/eviction", Intercept::DropResponse),
    ] {
        let intercepted = proxy.intercept(("POST", pod), intercept);
        let daemon = env.start_daemon(&[]).await;
        intercepted.await;
        daemon.kill().await;
    }
    env.run_once(0).await;
    let history = log.history().await;
    assert_eq!(history.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    assert_eq!((history.max_unavailable, env.attempts().await), (1, vec!["1.0.0 1.1.0 succeeded".to_owned()]));
    assert_eq!(member.events().await, ["UpgradeStarted", "UpgradeSucceeded"]);
}

#[tokio::test]
async fn a_kill_in_mid_rollback_replaces_only_the_pods_that_moved() {
    let mut member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let log = member.log_pods().await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], rollout("2.0.0", json!({"rollback": "auto"})));
    let intercepted = proxy.intercept(("POST", "cart-1/eviction"), Intercept::DropRequest);
    let daemon = env.start_daemon(&[]).await;
    intercepted.await;
    daemon.kill().await;

    // The first new pod is healthy, and the second new pod will crash.
    member.inject(|faults| faults.crashing.extend(["2.0.0".into()]));
    for request in [("PATCH", "/statefulsets/cart"), ("DELETE", "/pods/cart-1"), ("POST", "cart-2/eviction")] {
        let intercepted = proxy.intercept(request, Intercept::DropResponse);
        let daemon = env.start_daemon(&[]).await;
        intercepted.await;
        daemon.kill().await;
    }
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack PodFaulty");
    let history = log.history().await;
    assert_eq!(history.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-1@2.0.0", "cart-2@2.0.0"]);
    assert_eq!((history.max_unavailable, env.attempts().await), (1, vec!["1.0.0 2.0.0 rolled_back".to_owned()]));
    assert_eq!(member.versions().await, ["1.0.0"; 3]);
}

#[tokio::test]
async fn an_image_that_someone_reverts_is_not_written_again() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"})));
    let daemon = env.start_daemon(&[]).await;
    member.wait_for_pod_on("1.1.0").await;
    member.set_image("argocd-controller", "shop/cart:1.0.0").await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Failed Reverted").await["message"], &["argocd-controller"]);
    daemon.kill().await;

    env.run_once(1).await;
    assert_eq!(
        member.get(STATEFUL_SET_PATH).await["spec"]["template"]["spec"]["containers"][0]["image"],
        "shop/cart:1.0.0"
    );
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 failed"]);
}

#[tokio::test]
async fn an_empty_store_does_not_retry_a_failed_version() {
    for rollback in ["auto", "manual"] {
        let mut member = with_a_bad_version(Backend::RealB).await;
        TestEnv::new(&[&member], rollout("2.0.0", json!({"rollback": rollback}))).run_once(1).await;
        let proxy = member.start_proxy().await;
        let status = TestEnv::new(&[&member], rollout("2.0.0", json!({"rollback": rollback}))).run_once(1).await;
        assert_eq!(
            (phase_and_reason(&upgrade(&status, "one")).as_str(), proxy.writes()),
            ("Failed FailedBefore", vec![])
        );
    }
}

#[tokio::test]
async fn a_stateful_set_that_is_already_rolling_is_adopted_with_its_previous_version() {
    let mut member = Member::running(Backend::RealA, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    member.set_image("kubectl", "shop/cart:1.1.0").await;
    member.wait_for_pod_on("1.1.0").await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading").await;
    member.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert!(!proxy.writes().concat().contains("/pods/"), "{:?}", proxy.writes());
}

#[tokio::test]
async fn a_write_that_admission_denies_fails_as_refused() {
    let member = Member::running(Backend::RealB, "one", "1.0.0").await;
    let rule =
        json!({"apiGroups": ["apps"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["statefulsets"]});
    let here = json!({"matchLabels": {"kubernetes.io/metadata.name": member.namespace}});
    let policy = json!({
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": "false", "message": "images must be signed"}],
    });
    let binding = json!({"policyName": member.namespace, "validationActions": ["Deny"]});
    for (plural, spec) in [("validatingadmissionpolicies", policy), ("validatingadmissionpolicybindings", binding)] {
        let body = json!({"metadata": {"name": member.namespace}, "spec": spec}).to_string().into_bytes();
        let request = http::Request::post(format!("/apis/admissionregistration.k8s.io/v1/{plural}"));
        member
            .client
            .request_text(request.header("content-type", "application/json").body(body).unwrap())
            .await
            .unwrap();
    }
    let probe = format!("{STATEFUL_SET_PATH}?dryRun=All");
    wait_until(async || member.try_patch(&probe, json!({"spec": {"replicas": 4}})).await, Result::is_err).await.ok();

    let failed =
        upgrade(&TestEnv::new(&[&member], rollout("1.1.0", json!({"rollback": "auto"}))).run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed Refused");
    assert_contains_all(&failed["message"], &["images must be signed"]);
    member.assert_untouched().await;
}

#[tokio::test]
async fn no_other_pod_is_evicted_while_a_new_pod_is_only_ready_between_crashes() {
    let member = with_a_bad_version(Backend::RealA).await;
    let log = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("2.0.0", json!({"faultyFor": "5m"})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading PodFaulty").await;
    member.inject(|faults| faults.crashing.clear());
    wait_until(
        async || upgrade(&daemon.status().await, "one"),
        |upgrade| upgrade["message"].to_string().contains("has restarted"),
    )
    .await;
    assert_eq!(log.history().await.taken_down, ["cart-2@1.0.0"]);
}

#[tokio::test]
async fn a_failed_upgrade_can_be_reverted_after_the_store_is_lost() {
    let member = Member::empty(Backend::RealB, "one").await;
    member.deploy(workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    member.inject(|faults| faults.crashing.extend(["2.0.0".into()]));
    TestEnv::new(&[&member], rollout("2.0.0", json!({}))).run_once(1).await;
    TestEnv::new(&[&member], rollout("1.0.0", json!({}))).run_once(0).await;
    assert_eq!(member.versions().await, ["1.0.0"]);
}
