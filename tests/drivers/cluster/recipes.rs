//! The recipes in config/kubernetes, as a user would copy them, with the stand-in programs of programs.d.

use std::{fs, os::unix::fs::symlink};

use fleetup::sim::{kinds, standins::nodes};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    member::{Backend, Member},
    programs::ROOT,
    targets::cluster::kubelet_version,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

/// An environment with the recipe's rollout for the cluster `one`. Each label that the recipe reads has its key as its
/// value.
pub fn env_from_recipe(name: &str, member: &Member, version: &str) -> TestEnv {
    let path = format!("{ROOT}/config/kubernetes/{name}");
    let recipe = fs::read_to_string(format!("{path}.yaml")).unwrap();
    let mut env = TestEnv::new(&[member], serde_saphyr::from_str::<Value>(&recipe).unwrap()["rollouts"][0].take());
    env.patch_rollout(rollout(version, json!({"driver": null, "paused": false})));
    env.edit_fleet(|fleet| {
        let labels = &mut fleet["clusters"][0]["labels"];
        labels["distribution"] = name.into();
        for key in recipe.split("cluster.labels.").skip(1).filter_map(|rest| rest.split(' ').next()) {
            labels[key] = key.into();
        }
    });
    symlink(format!("{path}.sh"), env.path(&format!("{name}.sh"))).unwrap();
    env.variables.push(("PATH", format!("{ROOT}/tests/drivers/cluster/programs.d:{}", std::env::var("PATH").unwrap())));
    env
}

/// The recipe fails at the step `failing`, and a retry finishes. Returns the steps of both runs.
async fn fail_and_retry(name: &str, version: &str, failing: &str) -> Vec<String> {
    let member = Member::empty(Backend::Dedicated, "one").await;
    nodes::install(&member.remote(kinds::NODE), "v1.33.4", json!({})).await.unwrap();
    let env = env_from_recipe(name, &member, version);
    assert_eq!(env.run_json(&["check"], 0).await["warnings"], json!([]));
    env.write("failing", failing);
    let failed = upgrade(&env.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &[&format!("{failing} has failed")]);
    env.write("failing", "");
    env.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(kubelet_version(&member).await.unwrap(), &["v1.34.3"]);
    env.read("steps").lines().map(String::from).collect()
}

#[tokio::test]
async fn gke_waits_for_slow_pools_and_never_repeats_the_control_plane() {
    let steps = fail_and_retry("gke", "1.34", "agent-2").await;
    assert_eq!(steps, ["control plane", "agent-1", "agent-2", "agent-1", "agent-2"]);
}

#[tokio::test]
async fn aks_repeats_the_upgrade_request_on_a_retry() {
    let steps = fail_and_retry("aks", "1.34", "agent-1").await;
    assert_eq!(steps, ["server-1", "agent-1", "server-1", "agent-1", "agent-2"]);
}

#[tokio::test]
async fn talos_applies_its_manifests_on_a_retry_although_all_kubelets_are_upgraded() {
    assert_eq!(fail_and_retry("talos", "1.34.3", "manifests").await, ["manifests"; 2]);
}

#[tokio::test]
async fn kubeadm_uncordons_the_last_node_on_a_retry_and_skips_the_others() {
    assert_eq!(fail_and_retry("kubeadm", "1.34.3", "agent-2").await, ["server-1", "agent-1", "agent-2", "agent-2"]);
}
