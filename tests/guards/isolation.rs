//! A context or a kubeconfig that is gone holds only its own clusters.

use std::fs;

use serde_json::json;

use crate::support::{
    assert_mentions,
    lab::{Lab, rollout, standing, upgrade},
    member::{Backend, Member},
    plane::kubeconfig,
};

#[tokio::test]
async fn a_context_that_is_gone_at_a_restart_holds_only_its_cluster() {
    let (one, two) =
        (Member::running(Backend::A, "one", "1.0.0").await, Member::running(Backend::A, "two", "1.0.0").await);
    one.hang("1.1.0");
    let lab = Lab::new(&[&one, &two], rollout("1.1.0", json!({})));
    let daemon = lab.start(&[]).await;
    one.has_a_pod_on("1.1.0").await;
    daemon.kill().await;
    let good = lab.read("two.kubeconfig");
    lab.write("two.kubeconfig", kubeconfig("other", &two.cluster, &two.user).to_string());
    assert_eq!(lab.run(&["check"]).await.code, 2);
    assert_eq!(standing(&upgrade(&lab.json(&["plan"], 0).await, "two")), "Pending Unreachable");

    let daemon = lab.start(&[]).await;
    one.release();
    daemon.sees("one", "Upgraded").await;
    assert_mentions(&daemon.sees("two", "Pending Unreachable").await["message"], &["there is no context", "two"]);
    lab.amend(json!({"version": "1.2.0"}));
    one.has_a_pod_on("1.2.0").await;
    lab.write("two.kubeconfig", good);
    daemon.run_is("Completed").await;
}

#[tokio::test]
async fn discovered_clusters_stay_while_their_kubeconfigs_cannot_be_read() {
    let (one, two) = (
        Member::running(Backend::Simulated, "one", "1.0.0").await,
        Member::running(Backend::Simulated, "two", "1.0.0").await,
    );
    let lab = Lab::new(&[&one, &two], rollout("1.0.0", json!({"deferAfter": "1s"})));
    let entry = json!({"path": "found/*", "labels": {"namespace": two.namespace}});
    lab.edit(|fleet| {
        fleet["clusters"].as_array_mut().unwrap().pop();
        fleet["discovery"] = json!([{"kubeconfig": entry}]);
    });
    assert_mentions(&lab.once(3).await["rollouts"][0]["message"], &["clusters may be missing", "no file matches"]);
    fs::create_dir(lab.path("found")).unwrap();
    lab.write("found/two", lab.read("two.kubeconfig"));
    lab.once(0).await;

    lab.amend(json!({"version": "1.1.0"}));
    lab.write("found/two", "clusters: [");
    let status = lab.once(3).await;
    assert_eq!(["one", "two"].map(|it| standing(&upgrade(&status, it))), ["Upgraded", "Pending Unreachable"]);
    lab.write("found/two", "");
    assert_eq!(standing(&upgrade(&lab.once(3).await, "two")), "Pending Unreachable");
    fs::remove_dir_all(lab.path("found")).unwrap();
    assert_eq!(standing(&upgrade(&lab.once(3).await, "two")), "Pending Unreachable");
}
