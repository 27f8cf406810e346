//! A context or a kubeconfig that is gone holds only its own clusters.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    plane::kubeconfig,
};

#[tokio::test]
async fn a_context_that_is_gone_at_a_restart_holds_only_its_cluster() {
    let (one, two) =
        (Member::running(Backend::RealA, "one", "1.0.0").await, Member::running(Backend::RealA, "two", "1.0.0").await);
    one.hang_pods_on("1.1.0");
    let lab = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
    let daemon = lab.start_daemon(&[]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    let good = lab.read("two.kubeconfig");
    lab.write("two.kubeconfig", kubeconfig("other", &two.cluster, &two.user).to_string());
    assert_eq!(lab.run(&["check"]).await.code, 2);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_json(&["plan"], 0).await, "two")), "Pending Unreachable");

    let daemon = lab.start_daemon(&[]).await;
    one.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_contains_all(
        &daemon.wait_for_upgrade("two", "Pending Unreachable").await["message"],
        &["there is no context", "two"],
    );
    lab.patch_rollout(json!({"version": "1.2.0"}));
    one.wait_for_pod_on("1.2.0").await;
    lab.write("two.kubeconfig", good);
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn discovered_clusters_stay_while_their_kubeconfigs_cannot_be_read() {
    let (one, two) = (
        Member::running(Backend::Simulated, "one", "1.0.0").await,
        Member::running(Backend::Simulated, "two", "1.0.0").await,
    );
    let lab = TestEnv::new(&[&one, &two], rollout("1.0.0", json!({"deferAfter": "1s"})));
    let entry = json!({"path": "found/*", "labels": {"namespace": two.namespace}});
    lab.edit_fleet(|fleet| {
        fleet["clusters"].as_array_mut().unwrap().pop();
        fleet["discovery"] = json!([{"kubeconfig": entry}]);
    });
    assert_contains_all(
        &lab.run_once(3).await["rollouts"][0]["message"],
        &["clusters may be missing", "no file matches"],
    );
    fs::create_dir(lab.path("found")).unwrap();
    lab.write("found/two", lab.read("two.kubeconfig"));
    lab.run_once(0).await;

    lab.patch_rollout(json!({"version": "1.1.0"}));
    lab.write("found/two", "clusters: [");
    let status = lab.run_once(3).await;
    assert_eq!(["one", "two"].map(|it| phase_and_reason(&upgrade(&status, it))), ["Upgraded", "Pending Unreachable"]);
    lab.write("found/two", "");
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(3).await, "two")), "Pending Unreachable");
    fs::remove_dir_all(lab.path("found")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(3).await, "two")), "Pending Unreachable");
}
