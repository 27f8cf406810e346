//! A missing context or kubeconfig blocks only its own clusters.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_contains_all,
    control_plane::kubeconfig,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn a_context_that_is_missing_at_a_restart_blocks_only_its_cluster() {
    let one = Member::running(Backend::RealA, "one", "1.0.0").await;
    let two = Member::running(Backend::RealA, "two", "1.0.0").await;
    one.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&one, &two], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    one.wait_for_pod_on("1.1.0").await;
    daemon.kill().await;
    let good = env.read("two.kubeconfig");
    env.write("two.kubeconfig", kubeconfig("other", &two.cluster, &two.user).to_string());
    assert_eq!(env.run(&["check"]).await.code, 2);
    assert_eq!(phase_and_reason(&upgrade(&env.run_json(&["plan"], 0).await, "two")), "Pending Unreachable");

    let daemon = env.start_daemon(&[]).await;
    one.unhang_pods();
    daemon.wait_for_upgrade("one", "Upgraded").await;
    assert_contains_all(
        &daemon.wait_for_upgrade("two", "Pending Unreachable").await["message"],
        &["there is no context", "two"],
    );
    env.patch_rollout(json!({"version": "1.2.0"}));
    one.wait_for_pod_on("1.2.0").await;
    env.write("two.kubeconfig", good);
    daemon.wait_for_run("Completed").await;
}

#[tokio::test]
async fn discovered_clusters_stay_while_their_kubeconfigs_cannot_be_read() {
    let one = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let two = Member::running(Backend::Simulated, "two", "1.0.0").await;
    let env = TestEnv::new(&[&one, &two], rollout("1.0.0", json!({"deferAfter": "1s"})));
    let entry = json!({"path": "found/*", "labels": {"namespace": two.namespace}});
    env.edit_fleet(|fleet| {
        fleet["clusters"].as_array_mut().unwrap().pop();
        fleet["discovery"] = json!([{"kubeconfig": entry}]);
    });
    assert_contains_all(
        &env.run_once(3).await["rollouts"][0]["message"],
        &["clusters may be missing", "no file matches"],
    );
    fs::create_dir(env.path("found")).unwrap();
    env.write("found/two", env.read("two.kubeconfig"));
    env.run_once(0).await;

    env.patch_rollout(json!({"version": "1.1.0"}));
    env.write("found/two", "clusters: [");
    let status = env.run_once(3).await;
    assert_eq!(
        ["one", "two"].map(|cluster| phase_and_reason(&upgrade(&status, cluster))),
        ["Upgraded", "Pending Unreachable"]
    );
    env.write("found/two", "");
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(3).await, "two")), "Pending Unreachable");
    fs::remove_dir_all(env.path("found")).unwrap();
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(3).await, "two")), "Pending Unreachable");
}
