//! The driver `kubeblocks`, on KubeBlocks 0.7, 0.9 and 1.x.

use fleetup::sim::{kinds, remote::name};
use serde_json::{Value, json};

use crate::{
    conformance::scenarios::prepare,
    support::{
        assert_contains_all, crds,
        member::Backend,
        member::Member,
        targets::{Fixture, operator::KubeBlocksFixture},
        test_env::{phase_and_reason, upgrade},
        wait_until,
    },
};

const GENERATIONS: [Backend; 3] =
    [Backend::KubeBlocks07AndEarlyEmbeddedCluster, Backend::KubeBlocks09AndCapiV1Beta1, Backend::Operators];

async fn requests(member: &Member) -> Vec<Value> {
    member.remote(KubeBlocksFixture::kinds(member)[1]).list().await.unwrap()
}

#[tokio::test]
async fn each_kubeblocks_version_gets_its_own_request_format_and_only_changed_components_are_tracked() {
    let components = json!({"components": [{"componentName": "pg", "serviceVersion": "14.8.0"}]});
    let expected = [
        ("clusterRef", json!({"clusterVersionRef": "pg-14.8.0"})),
        ("clusterName", components.clone()),
        ("clusterName", components),
    ];
    for (backend, (key, asked)) in GENERATIONS.into_iter().zip(expected) {
        let (member, _proxy, env) = prepare::<KubeBlocksFixture>(backend, KubeBlocksFixture::FROM, json!({})).await;
        member.hang_pods_on(KubeBlocksFixture::TO);
        let daemon = env.start_daemon(&[]).await;
        let moving = wait_until(
            async || upgrade(&daemon.status().await, "one"),
            |upgrade| upgrade["message"].to_string().ends_with("is running: pg 0/2\""),
        )
        .await;
        assert_eq!((&moving["progress"]["total"], &moving["stream"]), (&json!(2), &json!("y")));
        let spec = requests(&member).await[0]["spec"].take();
        assert_eq!((&spec[key], &spec["upgrade"]), (&json!("cart"), &asked));
        assert!(spec["force"] != true && spec["ttlSecondsAfterSucceed"].is_null(), "{spec}");
    }
}

#[tokio::test]
async fn an_unknown_version_or_component_is_invalid_and_the_known_ones_are_listed() {
    for backend in GENERATIONS {
        let (_member, _proxy, env) =
            prepare::<KubeBlocksFixture>(backend, KubeBlocksFixture::FROM, json!({"version": "14.9.9"})).await;
        assert_contains_all(env.plan_blockers().await, &["Invalid", "14.9.9", "14.8.0"]);
        env.patch_rollout(json!({"version": KubeBlocksFixture::TO, "driver": {"kubeblocks": {"components": ["db"]}}}));
        assert_contains_all(env.plan_blockers().await, &["Invalid", "no component db; its components are: pg, proxy"]);
        env.patch_rollout(json!({"driver": {"kubeblocks": {"components": null}}}));
        assert_eq!(
            env.plan_blockers().await.contains("for component proxy"),
            backend != Backend::KubeBlocks07AndEarlyEmbeddedCluster
        );
    }
}

#[tokio::test]
async fn a_cluster_version_has_to_be_available_for_the_definition_and_drop_no_component() {
    let (member, _proxy, env) =
        prepare::<KubeBlocksFixture>(Backend::KubeBlocks07AndEarlyEmbeddedCluster, KubeBlocksFixture::FROM, json!({}))
            .await;
    let both = [("pg", "15"), ("proxy", "1")];
    for (name, definition, components, phase, expected) in [
        ("pg-15.0.1", "pg", &both[..], "Unavailable", "no ClusterVersion pg-15.0.1 is available"),
        ("pg-15.0.2", "other", &both[..], "Available", "no ClusterVersion pg-15.0.2 is available"),
        ("pg-15.0.3", "pg", &both[..1], "Available", "has no entry for component proxy"),
    ] {
        KubeBlocksFixture::publish(
            &member,
            crds::CLUSTER_VERSION,
            name,
            KubeBlocksFixture::cluster_version(definition, components),
            phase,
        )
        .await;
        env.patch_rollout(json!({"version": name}));
        assert_contains_all(env.plan_blockers().await, &["Invalid", expected]);
    }
    env.patch_rollout(json!({"version": "pg-14.8.0"}));
    let done = upgrade(&env.run_once(0).await, "one");
    assert_eq!((&done["from"], &done["stream"]), (&json!("pg-14.7.2"), &json!("y")));
}

#[tokio::test]
async fn an_upgrade_starts_only_from_an_allowed_phase_with_an_empty_request_queue() {
    let (member, _proxy, env) =
        prepare::<KubeBlocksFixture>(Backend::Operators, KubeBlocksFixture::FROM, json!({})).await;
    let clusters = member.remote(kinds::DATABASE);
    member.set_stalled(true);
    for (phase, is_allowed) in
        [("Updating", false), ("Stopped", false), ("Abnormal", true), ("Failed", true), ("Running", true)]
    {
        // An operator reconcile that began before the stall may still overwrite the phase.
        let plan_in_phase = async || {
            clusters.patch_status("cart", json!({"phase": phase})).await.unwrap();
            let blockers = env.plan_blockers().await;
            (clusters.get("cart").await.unwrap()["status"]["phase"] == phase).then_some(blockers)
        };
        let blockers = wait_until(plan_in_phase, Option::is_some).await.unwrap();
        assert_eq!(blockers.is_empty(), is_allowed, "{phase}");
    }
    clusters
        .patch("cart", json!({"metadata": {"annotations": {"kubeblocks.io/ops-request": r#"[{"name":"backup"}]"#}}}))
        .await
        .unwrap();
    assert_contains_all(env.plan_blockers().await, &["Unhealthy", "backup"]);
}

#[tokio::test]
async fn a_request_that_hangs_on_a_failed_pod_is_detected_and_superseded_by_the_rollback() {
    for backend in GENERATIONS {
        let (member, _proxy, env) =
            prepare::<KubeBlocksFixture>(backend, KubeBlocksFixture::FROM, json!({"rollback": "auto"})).await;
        KubeBlocksFixture::make_faulty(&member);
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "RolledBack PodFaulty");
        let rollback_write = if backend == Backend::KubeBlocks07AndEarlyEmbeddedCluster {
            "set clusterVersionRef to pg-14.7.2"
        } else {
            "create OpsRequest cart-rollback"
        };
        assert_contains_all(&env.events("Write").await[1], &[rollback_write]);
        assert_eq!(
            requests(&member).await[0]["spec"]["force"] == true,
            backend != Backend::KubeBlocks07AndEarlyEmbeddedCluster
        );
    }
}

#[tokio::test]
async fn a_request_that_turns_out_invalid_fails_and_leaves_nothing_to_roll_back() {
    let (member, _proxy, env) = prepare::<KubeBlocksFixture>(
        Backend::KubeBlocks09AndCapiV1Beta1,
        KubeBlocksFixture::FROM,
        json!({"rollback": "auto"}),
    )
    .await;
    member.inject(|faults| faults.unsigned.extend(["cart".into()]));
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!((phase_and_reason(&failed), requests(&member).await.len()), ("RolledBack Refused".into(), 1));
    assert_contains_all(&failed["message"], &["the request is not valid"]);
}

#[tokio::test]
async fn a_request_that_has_not_started_is_withdrawn_in_a_freeze() {
    let (member, _proxy, env) =
        prepare::<KubeBlocksFixture>(Backend::Operators, KubeBlocksFixture::FROM, json!({})).await;
    member.set_stalled(true);
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    env.freeze();
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(requests(&member).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_blank_service_version_is_resolved_before_it_is_saved_for_rollback() {
    let (member, _proxy, env) = prepare::<KubeBlocksFixture>(Backend::Operators, "", json!({"rollback": "auto"})).await;
    assert_contains_all(env.plan_blockers().await, &["Invalid", "a rollback would be impossible"]);
    let resolved = json!({"spec": {"compDef": "postgresql-14", "serviceVersion": KubeBlocksFixture::FROM}, "status": {"phase": "Running", "observedGeneration": 1}});
    member.remote(kinds::COMPONENT).create("cart-pg", resolved).await.unwrap();
    KubeBlocksFixture::make_faulty(&member);
    env.run_once(1).await;
    assert_eq!(KubeBlocksFixture::running(&member).await.as_deref(), Some(KubeBlocksFixture::FROM));
}

#[tokio::test]
async fn an_aborted_request_fails_can_be_rolled_back_and_is_remembered_without_the_store() {
    let (member, _proxy, env) =
        prepare::<KubeBlocksFixture>(Backend::Operators, KubeBlocksFixture::FROM, json!({})).await;
    member.hang_pods_on(KubeBlocksFixture::TO);
    let daemon = env.start_daemon(&[]).await;
    let running = wait_until(
        async || requests(&member).await,
        |all| all.iter().any(|request| request["status"]["components"].is_object()),
    )
    .await;
    member.remote(kinds::OPS_REQUEST).patch_status(name(&running[0]), json!({"phase": "Aborted"})).await.unwrap();
    daemon.wait_for_upgrade("one", "Failed OperatorFailed").await;
    daemon.kill().await;
    member.unhang_pods();
    wait_until(async || KubeBlocksFixture::running(&member).await, Option::is_some).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed OperatorFailed");
    env.run_ok("rollback cart --cluster one").await;
    env.run_once(1).await;
    assert_eq!(KubeBlocksFixture::running(&member).await.as_deref(), Some(KubeBlocksFixture::FROM));
    std::fs::remove_dir_all(env.path(".fleetup")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Failed FailedBefore");
}
