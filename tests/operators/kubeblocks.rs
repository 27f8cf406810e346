use fleetup::sim::{kinds, remote::name};
use serde_json::{Value, json};

use crate::{
    conformance::{Fixture, operators::Database, scenarios::prepare},
    support::{
        assert_contains_all, crds,
        lab::{phase_and_reason, upgrade},
        member::Backend,
        member::Member,
        wait_until,
    },
};

const GENERATIONS: [Backend; 3] = [Backend::OldestCrds, Backend::OlderCrds, Backend::Operators];

async fn requests(member: &Member) -> Vec<Value> {
    member.remote(Database::kinds(member)[1]).list().await.unwrap()
}

#[tokio::test]
async fn each_generation_gets_its_own_request_and_only_what_changes_is_tracked() {
    let components = json!({"components": [{"componentName": "pg", "serviceVersion": "14.8.0"}]});
    let expected = [
        ("clusterRef", json!({"clusterVersionRef": "pg-14.8.0"})),
        ("clusterName", components.clone()),
        ("clusterName", components),
    ];
    for (backend, (key, asked)) in GENERATIONS.into_iter().zip(expected) {
        let (member, _tap, lab) = prepare::<Database>(backend, Database::FROM, json!({})).await;
        member.hang_pods_on(Database::TO);
        let daemon = lab.start_daemon(&[]).await;
        let moving = wait_until(
            async || upgrade(&daemon.status().await, "one"),
            |it| it["message"].to_string().ends_with("is running: pg 0/2\""),
        )
        .await;
        assert_eq!((&moving["progress"]["total"], &moving["stream"]), (&json!(2), &json!("y")));
        let spec = requests(&member).await[0]["spec"].take();
        assert_eq!((&spec[key], &spec["upgrade"]), (&json!("cart"), &asked));
        assert!(spec["force"] != true && spec["ttlSecondsAfterSucceed"].is_null(), "{spec}");
    }
}

#[tokio::test]
async fn what_the_catalogue_or_the_cluster_lacks_is_invalid_and_what_there_is_is_listed() {
    for backend in GENERATIONS {
        let (_member, _tap, lab) = prepare::<Database>(backend, Database::FROM, json!({"version": "14.9.9"})).await;
        assert_contains_all(lab.plan_blockers().await, &["Invalid", "14.9.9", "14.8.0"]);
        lab.patch_rollout(json!({"version": Database::TO, "driver": {"kubeblocks": {"components": ["db"]}}}));
        assert_contains_all(lab.plan_blockers().await, &["Invalid", "no component db, but: pg, proxy"]);
        lab.patch_rollout(json!({"driver": {"kubeblocks": {"components": null}}}));
        assert_eq!(lab.plan_blockers().await.contains("for component proxy"), backend != Backend::OldestCrds);
    }
}

#[tokio::test]
async fn a_cluster_version_has_to_be_available_for_the_definition_and_drop_no_component() {
    let (member, _tap, lab) = prepare::<Database>(Backend::OldestCrds, Database::FROM, json!({})).await;
    let both = [("pg", "15"), ("proxy", "1")];
    for (name, definition, components, phase, said) in [
        ("pg-15.0.1", "pg", &both[..], "Unavailable", "no ClusterVersion pg-15.0.1 is available"),
        ("pg-15.0.2", "other", &both[..], "Available", "no ClusterVersion pg-15.0.2 is available"),
        ("pg-15.0.3", "pg", &both[..1], "Available", "has nothing for component proxy"),
    ] {
        Database::publish(
            &member,
            crds::CLUSTER_VERSION,
            name,
            Database::cluster_version(definition, components),
            phase,
        )
        .await;
        lab.patch_rollout(json!({"version": name}));
        assert_contains_all(lab.plan_blockers().await, &["Invalid", said]);
    }
    lab.patch_rollout(json!({"version": "pg-14.8.0"}));
    let done = upgrade(&lab.run_once(0).await, "one");
    assert_eq!((&done["from"], &done["stream"]), (&json!("pg-14.7.2"), &json!("y")));
}

#[tokio::test]
async fn it_starts_only_from_an_allowed_phase_with_an_empty_queue() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    let clusters = member.remote(kinds::DATABASE);
    member.set_stalled(true);
    for (phase, is_allowed) in
        [("Updating", false), ("Stopped", false), ("Abnormal", true), ("Failed", true), ("Running", true)]
    {
        // A pass of the operator that began before the stall may still put the phase back.
        let plan_in_phase = async || {
            clusters.patch_status("cart", json!({"phase": phase})).await.unwrap();
            let verdict = lab.plan_blockers().await;
            (clusters.get("cart").await.unwrap()["status"]["phase"] == phase).then_some(verdict)
        };
        let verdict = wait_until(plan_in_phase, Option::is_some).await.unwrap();
        assert_eq!(verdict.is_empty(), is_allowed, "{phase}");
    }
    clusters
        .patch("cart", json!({"metadata": {"annotations": {"kubeblocks.io/ops-request": r#"[{"name":"backup"}]"#}}}))
        .await
        .unwrap();
    assert_contains_all(lab.plan_blockers().await, &["Unhealthy", "backup"]);
}

#[tokio::test]
async fn a_request_that_hangs_on_a_failed_pod_is_noticed_and_overtaken_by_the_rollback() {
    for backend in GENERATIONS {
        let (member, _tap, lab) = prepare::<Database>(backend, Database::FROM, json!({"rollback": "auto"})).await;
        Database::make_faulty(&member);
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "RolledBack PodFaulty");
        let way_back = if backend == Backend::OldestCrds {
            "set clusterVersionRef to pg-14.7.2"
        } else {
            "create OpsRequest cart-rollback"
        };
        assert_contains_all(&lab.events("Write").await[1], &[way_back]);
        assert_eq!(requests(&member).await[0]["spec"]["force"] == true, backend != Backend::OldestCrds);
    }
}

#[tokio::test]
async fn a_request_that_turns_out_invalid_fails_and_leaves_nothing_to_roll_back() {
    let (member, _tap, lab) =
        prepare::<Database>(Backend::OlderCrds, Database::FROM, json!({"rollback": "auto"})).await;
    member.inject(|faults| faults.unsigned.extend(["cart".into()]));
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!((phase_and_reason(&failed), requests(&member).await.len()), ("RolledBack Refused".into(), 1));
    assert_contains_all(&failed["message"], &["the request is not valid"]);
}

#[tokio::test]
async fn a_request_that_has_not_started_does_not_outlast_the_window() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    member.set_stalled(true);
    let daemon = lab.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgrading StaleStatus").await;
    lab.freeze();
    daemon.wait_for_upgrade("one", "Pending Frozen").await;
    assert_eq!(requests(&member).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_blank_service_version_is_resolved_before_it_is_saved_as_the_way_back() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, "", json!({"rollback": "auto"})).await;
    assert_contains_all(lab.plan_blockers().await, &["Invalid", "no way back"]);
    let resolved = json!({"spec": {"compDef": "postgresql-14", "serviceVersion": Database::FROM}, "status": {"phase": "Running", "observedGeneration": 1}});
    member.remote(kinds::COMPONENT).create("cart-pg", resolved).await.unwrap();
    Database::make_faulty(&member);
    lab.run_once(1).await;
    assert_eq!(Database::running(&member).await.as_deref(), Some(Database::FROM));
}

#[tokio::test]
async fn an_aborted_request_is_no_success_keeps_its_way_back_and_outlives_the_store() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    member.hang_pods_on(Database::TO);
    let daemon = lab.start_daemon(&[]).await;
    let running =
        wait_until(async || requests(&member).await, |all| all.iter().any(|it| it["status"]["components"].is_object()))
            .await;
    member.remote(kinds::OPS_REQUEST).patch_status(name(&running[0]), json!({"phase": "Aborted"})).await.unwrap();
    daemon.wait_for_upgrade("one", "Failed OperatorFailed").await;
    daemon.kill().await;
    member.unhang_pods();
    wait_until(async || Database::running(&member).await, Option::is_some).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed OperatorFailed");
    lab.run_ok("rollback cart --cluster one").await;
    lab.run_once(1).await;
    assert_eq!(Database::running(&member).await.as_deref(), Some(Database::FROM));
    std::fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Failed FailedBefore");
}
