//! Unit tests of the StatefulSet driver, on objects written as JSON.

use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::{
    domain::{reconcile::target_status::VersionPosition, types::names::RunNumber, upgrade::progress::TargetState},
    drivers::common::disruption_budgets::DisruptionBudgets,
};

/// A StatefulSet whose template has version 2.0 and the revision `new`, under `OnDelete`.
fn set(replicas: u32) -> Value {
    json!({
        "metadata": {"name": "cart", "namespace": "shop", "uid": "set", "generation": 2},
        "spec": {"replicas": replicas, "selector": {}, "updateStrategy": {"type": "OnDelete"},
                 "template": {"spec": {"containers": [{"name": "app", "image": "cart:2.0"}]}}},
        "status": {"replicas": replicas, "observedGeneration": 2, "updateRevision": "new"},
    })
}

fn pod(ordinal: u32, revision: &str) -> Value {
    json!({
        "metadata": {"name": format!("cart-{ordinal}"), "uid": format!("{revision}-{ordinal}"),
                     "labels": {"controller-revision-hash": revision},
                     "ownerReferences": [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "cart", "uid": "set"}]},
        "spec": {"containers": [{"name": "app", "image": if revision == "new" { "cart:2.0" } else { "cart:1.0" }}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    })
}

fn with(mut object: Value, patch: Value) -> Value {
    json_patch::merge(&mut object, &patch);
    object
}

fn unready(pod: Value) -> Value {
    with(pod, json!({"status": {"conditions": null}}))
}

fn observation(set: Value, pods: Vec<Value>, budgets: Vec<Value>) -> StatefulSetObservation {
    fn typed<K: serde::de::DeserializeOwned>(object: Value) -> Arc<K> {
        serde_json::from_value(object).unwrap()
    }
    let driver = typed::<StatefulSetDriver>(json!({"namespace": "shop", "name": "cart"}));
    let title = driver.object_ref().title("StatefulSet");
    let mut observation =
        StatefulSetObservation::new(typed(set), title, driver.image_settings(), &"2.0".into()).unwrap();
    observation.set_pods(&pods.into_iter().map(typed).collect::<Vec<_>>());
    observation.budgets = DisruptionBudgets(budgets.into_iter().map(typed).collect());
    observation
}

fn with_context<T>(has_started: bool, decide: impl FnOnce(&AttemptContext<'_>) -> T) -> T {
    decide(&AttemptContext {
        store: &"store".into(),
        rollout: &"shop".into(),
        cluster: &"one".into(),
        review: None,
        run: RunNumber(1),
        attempt: &"attempt".into(),
        started_at: jiff::Timestamp::UNIX_EPOCH,
        target_uid: "set",
        from: &"1.0".into(),
        to: &"2.0".into(),
        saved_plan: &json!({"container": "app", "previousImage": "cart:1.0", "image": "cart:2.0",
                       "strategy": {"type": "RollingUpdate"}, "revisions": ["old"]}),
        is_rollback: false,
        has_started,
        is_repair: false,
        is_watch_only: false,
        is_adopted: false,
        is_rerun: false,
        launch: None,
        presence: crate::exec::ProgramPresence::Absent,
        launch_followed_for: std::time::Duration::ZERO,
        results: &Default::default(),
    })
}

/// The next action of a started attempt, as text.
fn next_action(set: Value, pods: Vec<Value>) -> String {
    match with_context(true, |context| observation(set, pods, vec![]).next(context).0) {
        Action::Write(write) | Action::Start(write) => write.description().to_owned(),
        Action::Report(TargetState::Done { instances }) => {
            instances.iter().find_map(|instance| instance.unready_reason()).unwrap_or("done").into()
        }
        Action::Report(TargetState::Stale(message)) => message,
        Action::Report(
            TargetState::Working(wait) | TargetState::Faulty(wait) | TargetState::ChangedExternally(wait),
        )
        | Action::TargetGone(wait)
        | Action::WriteWhenStable { wait, .. } => wait.to_string(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn ordinals_are_numbers_and_may_start_anywhere() {
    let set = with(set(3), json!({"spec": {"ordinals": {"start": 8}}}));
    assert_eq!(next_action(set, vec![pod(8, "old"), pod(9, "old"), pod(10, "old")]), "evict pod cart-10");
}

#[test]
fn stale_status_a_missing_pod_or_no_pod_is_not_success() {
    assert_eq!(next_action(set(1), vec![pod(0, "new")]), "done");
    let stale = with(set(1), json!({"status": {"observedGeneration": 1, "updateRevision": "old"}}));
    assert!(next_action(stale, vec![pod(0, "old")]).contains("has not yet seen"));
    assert!(next_action(set(2), vec![pod(0, "new")]).contains("only 1 of 2 pods exist"));
    assert!(next_action(set(0), vec![]).contains("scaled to 0"));
    let unowned = with(pod(0, "new"), json!({"metadata": {"ownerReferences": null}}));
    assert!(next_action(set(1), vec![unowned]).contains("only 0 of 1 pods exist"));
}

#[test]
fn no_pod_is_evicted_while_another_pod_is_down() {
    assert!(next_action(set(2), vec![unready(pod(0, "old")), pod(1, "old")]).contains("cart-0 is not ready"));
    let terminating = with(pod(1, "old"), json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}}));
    assert!(next_action(set(2), vec![pod(0, "old"), terminating]).contains("cart-1 is terminating"));
}

#[test]
fn min_ready_seconds_delays_the_next_eviction() {
    let pods = || vec![pod(0, "old"), pod(1, "new")];
    let set = |status| with(set(2), json!({"spec": {"minReadySeconds": 9}, "status": status}));
    assert!(
        next_action(set(json!({"availableReplicas": 1, "updatedReplicas": 1})), pods()).contains("minReadySeconds")
    );
    assert!(
        next_action(set(json!({"availableReplicas": 2})), pods()).contains("minReadySeconds"),
        "status from before the eviction"
    );
    assert_eq!(next_action(set(json!({"availableReplicas": 2, "updatedReplicas": 1})), pods()), "evict pod cart-0");
}

#[test]
fn a_faulty_init_container_is_a_fault_only_in_a_new_pod() {
    let status = json!({"status": {"initContainerStatuses": [{"name": "init", "state": {"waiting": {"reason": "ErrImagePull"}}}]}});
    let broken = |revision| vec![with(unready(pod(0, revision)), status.clone())];
    assert!(next_action(set(1), broken("new")).starts_with("PodFaulty"));
    assert!(next_action(set(1), broken("old")).starts_with("InProgress"));
}

#[test]
fn a_controller_that_rolls_by_itself_is_only_followed() {
    let rolling = |partition| {
        with(
            set(2),
            json!({"spec": {"updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": partition}}}}),
        )
    };
    let pods = || vec![pod(0, "old"), pod(1, "new")];
    assert!(next_action(rolling(0), pods()).contains("its controller is about to"));
    assert!(next_action(rolling(1), pods()).starts_with("Reverted"));
    let status = |partition| observation(rolling(partition), pods(), vec![]).status(&"2.0".into(), None).unwrap();
    assert_eq!((status(0).position, status(0).from), (VersionPosition::Moving { since: None }, "1.0".into()));
    assert_eq!(status(1).position, VersionPosition::Partway { since: None });
}

/// The StatefulSet after the start write, with this `currentRevision`.
fn started(current: &str) -> Value {
    let Action::Start(write) = with_context(false, |context| observation(set(2), vec![], vec![]).next(context).0)
    else {
        panic!("the first action is not a start write")
    };
    with(
        with(set(2), write.as_kubernetes_write().unwrap().body().unwrap().clone()),
        json!({"status": {"currentRevision": current}}),
    )
}

fn cleanup_after_failure(set: Value, pods: Vec<Value>) -> Option<Value> {
    with_context(true, |context| observation(set, pods, vec![]).next_cleanup(context, true))
        .map(|write| write.body().unwrap().clone())
}

#[test]
fn the_strategy_is_restored_when_no_old_pod_is_left() {
    let patch = cleanup_after_failure(started("old"), vec![pod(0, "new"), pod(1, "new")]).unwrap();
    assert_eq!(patch["spec"], json!({"updateStrategy": {"type": "RollingUpdate"}}));
}

#[test]
fn a_held_stateful_set_is_partway_to_the_failed_version() {
    let pods = || vec![pod(0, "old"), pod(1, "new")];
    for (current, strategy, image) in [("old", "RollingUpdate", "cart:2.0"), ("older", "OnDelete", "cart:1.0")] {
        let mut set = started(current);
        let patch: json_patch::Patch =
            serde_json::from_value(cleanup_after_failure(set.clone(), pods()).unwrap()).unwrap();
        json_patch::patch(&mut set, &patch).unwrap();
        assert_eq!(set["spec"]["updateStrategy"]["type"], strategy);
        assert_eq!(set["spec"]["template"]["spec"]["containers"][0]["image"], image);
        assert_eq!(cleanup_after_failure(set.clone(), pods()), None);

        let status = |to: &str| observation(set.clone(), pods(), vec![]).status(&to.into(), None).unwrap();
        let failed = status("2.0");
        assert!(matches!(failed.position, VersionPosition::Partway { .. }) && !failed.held.unwrap().releasable);
        assert_eq!([failed.from, failed.running, failed.set_to], ["1.0", "1.0", "2.0"].map(Version::from));
        assert_eq!(failed.saved_plan["strategy"], json!({"type": "RollingUpdate"}));
        assert!(status("1.0").is_previous_version);
    }
}

#[test]
fn a_failed_upgrade_left_on_on_delete_without_a_hold_is_reported_as_held() {
    let annotation = json!({"store": "store", "attempt": "attempt", "startedAt": "2027-01-01T00:00:00Z", "back": false,
                      "saved": {"container": "app", "previousImage": "cart:1.0", "image": "cart:2.0",
                                "strategy": {"type": "RollingUpdate"}, "revisions": ["old"]}});
    let set = with(set(2), json!({"metadata": {"annotations": {"fleetup.io/upgrade": annotation.to_string()}}}));
    let status = observation(set, vec![pod(0, "old"), pod(1, "new")], vec![]).status(&"1.0".into(), None).unwrap();
    assert!(
        status.is_previous_version
            && status.held.is_some_and(|held| held.message.contains("OnDelete") && !held.releasable)
    );
    assert_eq!(status.saved_plan["strategy"], json!({"type": "RollingUpdate"}));
}

#[test]
fn a_budget_that_can_never_allow_an_eviction_is_a_blocker() {
    let blocked = |specs: &[Value]| {
        let budgets = specs
            .iter()
            .map(|spec| json!({"metadata": {"name": "pdb"}, "spec": with(json!({"selector": {}}), spec.clone())}));
        !observation(set(3), vec![pod(0, "old")], budgets.collect())
            .status(&"2.0".into(), None)
            .unwrap()
            .blockers
            .is_empty()
    };
    for spec in [
        json!({"maxUnavailable": 0}),
        json!({"maxUnavailable": "0%"}),
        json!({"minAvailable": 3}),
        json!({"minAvailable": "70%"}),
    ] {
        assert!(blocked(std::slice::from_ref(&spec)), "{spec}");
    }
    for spec in
        [json!({"maxUnavailable": "1%"}), json!({"minAvailable": 2}), json!({"maxUnavailable": 0, "selector": null})]
    {
        assert!(!blocked(std::slice::from_ref(&spec)), "{spec}");
    }
    assert!(blocked(&[json!({"maxUnavailable": 1}), json!({"maxUnavailable": 1})]));
}
