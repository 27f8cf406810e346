//! The recipes in config/kubernetes, as a user would copy them, with the stand-in programs of programs.d.

use std::{fs, os::unix::fs::symlink};

use fleetup::sim::{kinds, standins::nodes};
use serde_json::{Value, json};

use crate::{
    conformance::kubernetes::kubelets,
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        programs::ROOT,
    },
};

/// The recipe's rollout for the cluster `one`. Each label that it reads has its own key as the value.
pub fn by_recipe(name: &str, member: &Member, version: &str) -> TestEnv {
    let path = format!("{ROOT}/config/kubernetes/{name}");
    let recipe = fs::read_to_string(format!("{path}.yaml")).unwrap();
    let mut lab = TestEnv::new(&[member], serde_saphyr::from_str::<Value>(&recipe).unwrap()["rollouts"][0].take());
    lab.patch_rollout(rollout(version, json!({"driver": null, "paused": false})));
    lab.edit_fleet(|fleet| {
        let labels = &mut fleet["clusters"][0]["labels"];
        labels["distribution"] = name.into();
        for key in recipe.split("cluster.labels.").skip(1).filter_map(|rest| rest.split(' ').next()) {
            labels[key] = key.into();
        }
    });
    symlink(format!("{path}.sh"), lab.path(&format!("{name}.sh"))).unwrap();
    lab.variables.push(("PATH", format!("{ROOT}/tests/kubernetes/programs.d:{}", std::env::var("PATH").unwrap())));
    lab
}

/// The recipe fails at the step `failing`, and a retry finishes. Returns the steps of both runs.
async fn fails_and_goes_on(name: &str, version: &str, failing: &str) -> Vec<String> {
    let member = Member::empty(Backend::Dedicated, "one").await;
    nodes::install(&member.remote(kinds::NODE), "v1.33.4", json!({})).await.unwrap();
    let lab = by_recipe(name, &member, version);
    assert_eq!(lab.run_json(&["check"], 0).await["warnings"], json!([]));
    lab.write("failing", failing);
    let failed = upgrade(&lab.run_once(1).await, "one");
    assert_eq!(phase_and_reason(&failed), "Failed CommandFailed");
    assert_contains_all(&failed["message"], &[&format!("{failing} has failed")]);
    lab.write("failing", "");
    lab.run_ok("retry cart --cluster one").await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(kubelets(&member).await.unwrap(), &["v1.34.3"]);
    lab.read("steps").lines().map(String::from).collect()
}

#[tokio::test]
async fn gke_waits_for_slow_pools_and_never_repeats_the_control_plane() {
    let steps = fails_and_goes_on("gke", "1.34", "agent-2").await;
    assert_eq!(steps, ["control plane", "agent-1", "agent-2", "agent-1", "agent-2"]);
}

#[tokio::test]
async fn aks_is_asked_again_after_a_failure() {
    let steps = fails_and_goes_on("aks", "1.34", "agent-1").await;
    assert_eq!(steps, ["server-1", "agent-1", "server-1", "agent-1", "agent-2"]);
}

#[tokio::test]
async fn talos_does_its_work_after_the_last_kubelet_on_a_retry() {
    assert_eq!(fails_and_goes_on("talos", "1.34.3", "manifests").await, ["manifests"; 2]);
}

#[tokio::test]
async fn kubeadm_uncordons_the_last_node_on_a_retry_and_skips_the_others() {
    assert_eq!(fails_and_goes_on("kubeadm", "1.34.3", "agent-2").await, ["server-1", "agent-1", "agent-2", "agent-2"]);
}
