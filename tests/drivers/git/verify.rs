//! A commit is not a success: the object in `verify`, and its pods, decide.

use serde_json::{Value, json};

use super::{Controller, GitFleet, file_of, manifest};
use crate::support::{assert_contains_all, git::Repository, member::Backend, wait_until};

const CONTROLLERS: [Controller; 3] = [Controller::HelmRelease, Controller::Kustomization, Controller::ArgoCd];

async fn fleet(controller: Controller, driver: Value, extra: Value) -> GitFleet {
    GitFleet::new(Repository::create(), &[("one", Backend::Operators)], controller, driver, extra).await
}

#[tokio::test]
async fn each_controller_is_followed_to_the_pods_with_only_the_permissions_that_rbac_prints() {
    for controller in CONTROLLERS {
        let fleet = fleet(controller, json!({}), json!({})).await;
        fleet.env.use_least_permissions(&fleet.members[0]).await;
        assert_eq!(fleet.env.plan_blockers().await, "", "{controller:?}");
        assert_eq!(fleet.repository.own_commits(), [""; 0]);
        assert_eq!(fleet.run(0).await, "Upgraded: ", "{controller:?}");
        assert_eq!(fleet.members[0].versions().await, ["1.1.0"; 3]);
        assert_eq!(fleet.repository.read(&file_of("one")), manifest("1.1.0"));
        assert_eq!(fleet.env.events("Warning").await, [""; 0]);
    }
}

#[tokio::test]
async fn pods_that_crash_are_rolled_back_by_a_new_commit_whatever_the_controller_reports() {
    for controller in CONTROLLERS {
        let fleet = fleet(controller, json!({}), json!({"rollback": "auto", "faultyFor": "1s"})).await;
        fleet.members[0].inject(|faults| faults.crashing = ["1.1.0".into()].into());
        assert_contains_all(format!("{controller:?} {}", fleet.run(1).await), &["RolledBack PodFaulty"]);
        assert_eq!(fleet.members[0].versions().await, ["1.0.0"; 3]);
        assert_eq!(
            fleet.repository.own_commits(),
            ["Upgrade cart to 1.1.0 (run 1)", "Roll back cart to 1.0.0 (run 1)"]
        );
    }
}

#[tokio::test]
async fn a_failed_hook_fails_the_upgrade_although_the_pods_are_healthy_and_the_next_version_repairs_it() {
    for controller in [Controller::HelmRelease, Controller::ArgoCd] {
        let fleet = fleet(controller, json!({}), json!({})).await;
        fleet.members[0].inject(|faults| faults.unsigned = ["1.1.0".into()].into());
        assert_contains_all(fleet.run(1).await, &["Failed OperatorFailed"]);
        fleet.env.patch_rollout(json!({"version": "1.1.1"}));
        assert_eq!(fleet.run(0).await, "Upgraded: ", "{controller:?}");
    }
}

#[tokio::test]
async fn a_commit_to_a_file_that_does_not_feed_the_cluster_is_no_success() {
    let fleet =
        fleet(Controller::Kustomization, json!({"file": "unused.yaml"}), json!({"progressDeadline": "3s"})).await;
    fleet.repository.commit("unused.yaml", &manifest("1.0.0"));
    for _ in 0..2 {
        assert_contains_all(
            fleet.run(1).await,
            &["Failed ProgressDeadlineExceeded", "check that unused.yaml feeds it"],
        );
    }
}

#[tokio::test]
async fn a_value_that_nothing_in_the_cluster_shows_has_to_be_in_the_path_that_is_applied() {
    for controller in [Controller::Kustomization, Controller::ArgoCd] {
        let fleet = fleet(controller, json!({"file": "clusters-old/crds.yaml"}), json!({})).await;
        for file in ["clusters-old/crds.yaml", "clusters/crds.yaml"] {
            fleet.repository.commit(file, &manifest("0.7.0"));
        }
        let refusal = "Invalid: nothing shows that spec.chart.spec.version in clusters-old/crds.yaml feeds";
        wait_until(async || fleet.env.plan_blockers().await, |blockers| blockers.contains(refusal)).await;
        assert_contains_all(fleet.run(1).await, &[refusal]);
        assert_eq!(fleet.repository.own_commits(), [""; 0]);

        fleet.env.patch_rollout(json!({"driver": {"git": {"file": "clusters/crds.yaml"}}}));
        assert_eq!(fleet.run(0).await, "Upgraded: ", "{controller:?}");
    }
}

#[tokio::test]
async fn a_sync_that_is_switched_off_is_named_before_any_commit() {
    for (controller, spec, expected) in [
        (Controller::HelmRelease, json!({"suspend": true}), "/cart is suspended"),
        (Controller::Kustomization, json!({"suspend": true}), "/cart is suspended"),
        (Controller::ArgoCd, json!({"syncPolicy": null}), "/cart has no automated sync"),
    ] {
        let fleet = fleet(controller, json!({}), json!({})).await;
        fleet.members[0].remote(controller.kind()).patch("cart", json!({"spec": spec})).await.unwrap();
        assert_contains_all(fleet.run(1).await, &["Pending Invalid", controller.kind().name, expected]);
        assert_eq!(fleet.repository.own_commits(), [""; 0]);
    }
}

#[tokio::test]
async fn an_application_in_a_management_cluster_is_judged_by_the_pods_in_the_upgraded_cluster() {
    let mut fleet = fleet(
        Controller::ArgoCd,
        json!({"verify": {"argoCd": {"management": "hub"}}}),
        json!({"selector": "name=one"}),
    )
    .await;
    let GitFleet { env, members, .. } = &mut fleet;
    env.add_cluster("hub", &members[0]);
    let rollouts = serde_json::from_str::<Value>(&env.read("fleet.yaml")).unwrap()["rollouts"].take();
    env.write_fleet(rollouts.as_array().unwrap());
    assert_eq!(fleet.run(0).await, "Upgraded: ");
    assert_eq!(fleet.members[0].versions().await, ["1.1.0"; 3]);
}
