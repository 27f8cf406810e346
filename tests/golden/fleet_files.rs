//! The fleet files that a release documented are still understood in the same way.

use std::fs;

use serde_json::{Map, Value, json};

use super::{RELEASE, Release, assert_keeps};
use crate::support::lab::TestEnv;

const CONTEXTS: [&str; 10] =
    ["dev-eu", "prod-eu", "prod-us", "dev-1", "prod-1", "hub", "gitops", "sim-1", "sim-2", "sim-3"];

/// These examples have no cluster for one of their guards, and take the upgrade step of CHANGELOG.md.
const WITH_EMPTY_GUARD: [(&str, &str); 5] = [
    ("docs-drivers-kubernetes-1.yaml", "{name: prod"),
    ("docs-guide-2.yaml", "{name: prod"),
    ("docs-guide-3.yaml", "{name: sale"),
    ("docs-waves-1.yaml", "{name: prod"),
    ("docs-waves-4.yaml", "{name: year-end"),
];

/// What `check` makes of each. It asks no cluster.
pub async fn check_all(release: Release) -> Value {
    let mut lab = TestEnv::empty();
    let contexts = CONTEXTS.map(|name| json!({"name": name, "context": {"cluster": "none", "user": "none"}}));
    let kubeconfig = json!({
        "clusters": [{"name": "none", "cluster": {"server": "https://cluster.invalid"}}],
        "users": [{"name": "none", "user": {}}],
        "contexts": contexts,
    });
    fs::create_dir(lab.path("clusters")).unwrap();
    for name in ["kubeconfig.yaml", "sim.yaml", "clusters/all.yaml"] {
        lab.write(name, kubeconfig.to_string());
    }
    lab.variables.push(("KUBECONFIG", "kubeconfig.yaml".into()));
    let mut checked = Map::new();
    for file in fs::read_dir(release.path("fleet-files")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        lab.write(&name, release.read(&format!("fleet-files/{name}")));
        if let Some((_, guard)) = WITH_EMPTY_GUARD.iter().find(|(file, _)| *file == name)
            && lab.run(&["check", "-f", &name]).await.stderr.contains("add `allowEmpty: true`")
        {
            lab.write(&name, lab.read(&name).replacen(guard, &format!("{guard}, allowEmpty: true"), 1));
        }
        let mut summary = lab.run_json(&["check", "-f", &name], 0).await;
        // A later version may warn of more.
        summary.as_object_mut().unwrap().remove("warnings");
        checked.insert(name, summary);
    }
    checked.sort_keys();
    checked.into()
}

#[tokio::test]
async fn every_documented_fleet_file_means_what_it_did() {
    assert_keeps(&check_all(RELEASE).await, &RELEASE.json("fleet-files.json"), "check");
}
