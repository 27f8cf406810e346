use fleetup::sim::{kinds, remote::name};
use serde_json::{Value, json};

use crate::{
    conformance::{Fixture, operators::Database, scenarios::prepare},
    support::{
        assert_mentions, crds,
        lab::{standing, upgrade},
        member::Backend,
        member::Member,
        until,
    },
};

const GENERATIONS: [Backend; 3] = [Backend::Early, Backend::Middle, Backend::Operators];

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
        member.hang(Database::TO);
        let daemon = lab.start(&[]).await;
        let moving = until(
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
        assert_mentions(lab.verdict().await, &["Invalid", "14.9.9", "14.8.0"]);
        lab.amend(json!({"version": Database::TO, "driver": {"kubeblocks": {"components": ["db"]}}}));
        assert_mentions(lab.verdict().await, &["Invalid", "no component db, but: pg, proxy"]);
        lab.amend(json!({"driver": {"kubeblocks": {"components": null}}}));
        assert_eq!(lab.verdict().await.contains("for component proxy"), backend != Backend::Early);
    }
}

#[tokio::test]
async fn a_cluster_version_has_to_be_available_for_the_definition_and_drop_no_component() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Early, Database::FROM, json!({})).await;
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
        lab.amend(json!({"version": name}));
        assert_mentions(lab.verdict().await, &["Invalid", said]);
    }
    lab.amend(json!({"version": "pg-14.8.0"}));
    let done = upgrade(&lab.once(0).await, "one");
    assert_eq!((&done["from"], &done["stream"]), (&json!("pg-14.7.2"), &json!("y")));
}

#[tokio::test]
async fn it_starts_only_from_an_allowed_phase_with_an_empty_queue() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    let clusters = member.remote(kinds::DATABASE);
    member.stall(true);
    for (phase, is_allowed) in
        [("Updating", false), ("Stopped", false), ("Abnormal", true), ("Failed", true), ("Running", true)]
    {
        // A pass of the operator that began before the stall may still put the phase back.
        let plan_in_phase = async || {
            clusters.patch_status("cart", json!({"phase": phase})).await.unwrap();
            let verdict = lab.verdict().await;
            (clusters.get("cart").await.unwrap()["status"]["phase"] == phase).then_some(verdict)
        };
        let verdict = until(plan_in_phase, Option::is_some).await.unwrap();
        assert_eq!(verdict.is_empty(), is_allowed, "{phase}");
    }
    clusters
        .patch("cart", json!({"metadata": {"annotations": {"kubeblocks.io/ops-request": r#"[{"name":"backup"}]"#}}}))
        .await
        .unwrap();
    assert_mentions(lab.verdict().await, &["Unhealthy", "backup"]);
}

#[tokio::test]
async fn a_request_that_hangs_on_a_failed_pod_is_noticed_and_overtaken_by_the_rollback() {
    for backend in GENERATIONS {
        let (member, _tap, lab) = prepare::<Database>(backend, Database::FROM, json!({"rollback": "auto"})).await;
        Database::make_faulty(&member);
        assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "RolledBack PodFaulty");
        let way_back = if backend == Backend::Early {
            "set clusterVersionRef to pg-14.7.2"
        } else {
            "create OpsRequest cart-rollback"
        };
        assert_mentions(&lab.events("Write").await[1], &[way_back]);
        assert_eq!(requests(&member).await[0]["spec"]["force"] == true, backend != Backend::Early);
    }
}

#[tokio::test]
async fn a_request_that_turns_out_invalid_fails_and_leaves_nothing_to_roll_back() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Middle, Database::FROM, json!({"rollback": "auto"})).await;
    member.inject(|faults| faults.unsigned.extend(["cart".into()]));
    let failed = upgrade(&lab.once(1).await, "one");
    assert_eq!((standing(&failed), requests(&member).await.len()), ("RolledBack Refused".into(), 1));
    assert_mentions(&failed["message"], &["the request is not valid"]);
}

#[tokio::test]
async fn a_request_that_has_not_started_does_not_outlast_the_window() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    member.stall(true);
    let daemon = lab.start(&[]).await;
    daemon.sees("one", "Upgrading StaleStatus").await;
    lab.freeze();
    daemon.sees("one", "Pending Frozen").await;
    assert_eq!(requests(&member).await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_blank_service_version_is_resolved_before_it_is_saved_as_the_way_back() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, "", json!({"rollback": "auto"})).await;
    assert_mentions(lab.verdict().await, &["Invalid", "no way back"]);
    let resolved = json!({"spec": {"compDef": "postgresql-14", "serviceVersion": Database::FROM}, "status": {"phase": "Running", "observedGeneration": 1}});
    member.remote(kinds::COMPONENT).create("cart-pg", resolved).await.unwrap();
    Database::make_faulty(&member);
    lab.once(1).await;
    assert_eq!(Database::running(&member).await.as_deref(), Some(Database::FROM));
}

#[tokio::test]
async fn an_aborted_request_is_no_success_keeps_its_way_back_and_outlives_the_store() {
    let (member, _tap, lab) = prepare::<Database>(Backend::Operators, Database::FROM, json!({})).await;
    member.hang(Database::TO);
    let daemon = lab.start(&[]).await;
    let running =
        until(async || requests(&member).await, |all| all.iter().any(|it| it["status"]["components"].is_object()))
            .await;
    member.remote(kinds::OPS_REQUEST).patch_status(name(&running[0]), json!({"phase": "Aborted"})).await.unwrap();
    daemon.sees("one", "Failed OperatorFailed").await;
    daemon.kill().await;
    member.release();
    until(async || Database::running(&member).await, Option::is_some).await;
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "Failed OperatorFailed");
    lab.steer("rollback cart --cluster one").await;
    lab.once(1).await;
    assert_eq!(Database::running(&member).await.as_deref(), Some(Database::FROM));
    std::fs::remove_dir_all(lab.path(".fleetup")).unwrap();
    assert_eq!(standing(&upgrade(&lab.once(1).await, "one")), "Failed FailedBefore");
}
