//! The fleet files that a release documented are still understood in the same way.

use std::fs;

use serde_json::{Map, Value, json};

use super::{RELEASE, Release, assert_keeps_pinned_values};
use crate::support::test_env::TestEnv;

const CONTEXTS: [&str; 10] =
    ["dev-eu", "prod-eu", "prod-us", "dev-1", "prod-1", "hub", "gitops", "sim-1", "sim-2", "sim-3"];

/// In these examples one guard selects no cluster. They get `allowEmpty: true`, as the upgrade notes in CHANGELOG.md
/// say.
const WITH_EMPTY_GUARD: [(&str, &str); 5] = [
    ("docs-drivers-kubernetes-1.yaml", "{name: prod"),
    ("docs-guide-2.yaml", "{name: prod"),
    ("docs-guide-3.yaml", "{name: sale"),
    ("docs-waves-1.yaml", "{name: prod"),
    ("docs-waves-4.yaml", "{name: year-end"),
];

/// The output of `check` for each pinned fleet file. `check` contacts no cluster.
pub async fn check_all(release: Release) -> Value {
    let mut env = TestEnv::empty();
    let contexts = CONTEXTS.map(|name| json!({"name": name, "context": {"cluster": "none", "user": "none"}}));
    let kubeconfig = json!({
        "clusters": [{"name": "none", "cluster": {"server": "https://cluster.invalid"}}],
        "users": [{"name": "none", "user": {}}],
        "contexts": contexts,
    });
    fs::create_dir(env.path("clusters")).unwrap();
    for name in ["kubeconfig.yaml", "sim.yaml", "clusters/all.yaml"] {
        env.write(name, kubeconfig.to_string());
    }
    env.variables.push(("KUBECONFIG", "kubeconfig.yaml".into()));
    let mut checked = Map::new();
    for file in fs::read_dir(release.path("fleet-files")).unwrap() {
        let name = file.unwrap().file_name().into_string().unwrap();
        env.write(&name, release.read(&format!("fleet-files/{name}")));
        if let Some((_, guard)) = WITH_EMPTY_GUARD.iter().find(|(file, _)| *file == name)
            && env.run(&["check", "-f", &name]).await.stderr.contains("add `allowEmpty: true`")
        {
            env.write(&name, env.read(&name).replacen(guard, &format!("{guard}, allowEmpty: true"), 1));
        }
        let mut summary = env.run_json(&["check", "-f", &name], 0).await;
        // A later version may add warnings.
        summary.as_object_mut().unwrap().remove("warnings");
        checked.insert(name, summary);
    }
    checked.sort_keys();
    checked.into()
}

#[tokio::test]
async fn every_fleet_file_that_the_release_documented_keeps_its_meaning() {
    assert_keeps_pinned_values(&check_all(RELEASE).await, &RELEASE.json("fleet-files.json"), "check");
}
