//! Discovery from Cluster API and from Argo CD.

use std::os::unix::fs::PermissionsExt;

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use super::cluster_api::managed;
use crate::{
    conformance::kubernetes::kubelets,
    support::{
        assert_mentions,
        lab::{Lab, rollout, standing, upgrade},
        member::{Backend, Member},
        plane::{DAEMON_TOKEN, kubeconfig},
        until,
    },
};

async fn register(hub: &Member, name: &str, member: &Member, mut config: Value) {
    config["tlsClientConfig"] = json!({"caData": member.cluster["certificate-authority-data"], "insecure": false});
    let labels = json!({"argocd.argoproj.io/secret-type": "cluster", "namespace": member.namespace});
    let data = json!({"name": name, "server": member.cluster["server"], "config": config.to_string()});
    hub.create(
        "api/v1/secrets",
        json!({"metadata": {"name": format!("cluster-{name}"), "labels": labels}, "stringData": data}),
    )
    .await;
}

fn argo_lab(hub: &Member) -> Lab {
    let mut lab = Lab::empty();
    lab.write("hub", kubeconfig("hub", &hub.cluster, &hub.user).to_string());
    lab.top = json!({"discovery": [{"argoCd": {"kubeconfig": "hub", "context": "hub", "namespace": hub.namespace}}]});
    lab.ask_for(&[rollout("1.1.0", json!({}))]);
    lab
}

#[tokio::test]
async fn cluster_apis_clusters_are_found_with_their_labels_and_upgraded() {
    let (hub, member, operator) = managed(true).await;
    operator.clusters.patch("main", json!({"metadata": {"labels": {"tier": "gold"}}})).await.unwrap();
    let value = kubeconfig("admin@main", &member.cluster, &member.user).to_string();
    hub.create("api/v1/secrets", json!({"metadata": {"name": "main-kubeconfig"}, "stringData": {"value": value}}))
        .await;
    let settings = json!({"management": "hub", "namespace": "{{ cluster.labels.fleetup.io/namespace }}", "name": "{{ cluster.name }}"});
    // Only the member has this node.
    let checks = json!([{"command": {"run": ["kubectl", "get", "node", "agent-1"]}}]);
    let more =
        json!({"selector": "tier=gold", "driver": {"statefulSet": null, "clusterApi": settings}, "checks": checks});
    let lab = Lab::new(&[&hub], rollout("1.33.4", more));
    let entry = json!({"kubeconfig": "hub.kubeconfig", "context": "hub", "namespace": hub.namespace});
    lab.edit(|fleet| fleet["discovery"] = json!([{"clusterApi": entry}]));

    assert_mentions(lab.run(&["check"]).await.stderr, &["the hub is not asked"]);
    assert_eq!(standing(&upgrade(&lab.once(0).await, "main")), "Upgraded");
    assert_eq!(kubelets(&member).await.unwrap(), "v1.33.4");
    for file in std::fs::read_dir(lab.path(".fleetup")).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains(text(&member.user["token"])));
    }
}

#[tokio::test]
async fn a_failed_lookup_never_empties_the_fleet() {
    let (mut hub, member) =
        (Member::empty(Backend::Bare, "hub").await, Member::running(Backend::A, "one", "1.0.0").await);
    register(&hub, "one", &member, json!({"bearerToken": DAEMON_TOKEN})).await;
    let tap = hub.tap().await;
    let lab = argo_lab(&hub);
    let daemon = lab.start(&["--probe-interval", "500ms"]).await;
    daemon.sees("one", "Upgraded").await;
    tap.cut(true);
    let status = until(async || daemon.status().await, |status| status["fleetError"].is_string()).await;
    assert_eq!(standing(&upgrade(&status, "one")), "Upgraded");
    assert_eq!(lab.run(&["plan"]).await.code, 2);

    let later = Member::running(Backend::B, "two", "1.1.0").await;
    register(&hub, "two", &later, json!({"bearerToken": DAEMON_TOKEN})).await;
    tap.cut(false);
    assert_eq!(items(&daemon.sees("two", "UpToDate").await["blockers"]).count(), 0);
}

#[tokio::test]
async fn a_secrets_exec_plugin_runs_only_if_the_settings_allow_it() {
    let (hub, member) = (Member::empty(Backend::Bare, "hub").await, Member::running(Backend::A, "one", "1.1.0").await);
    let lab = argo_lab(&hub);
    let (plugin, credential) = (lab.path("plugin"), json!({"status": {"token": DAEMON_TOKEN}}));
    lab.write("plugin", format!("#!/bin/sh\necho \"$AWS_REGION\" >\"$0.ran\"\necho '{credential}'\n"));
    std::fs::set_permissions(&plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    for (name, env) in [("one", json!({"AWS_REGION": "eu"})), ("two", json!({"LD_PRELOAD": "x.so"}))] {
        let exec = json!({"command": plugin, "env": env, "apiVersion": "client.authentication.k8s.io/v1"});
        register(&hub, name, &member, json!({"execProviderConfig": exec})).await;
    }
    assert_mentions(lab.verdict().await, &["Unreachable", "exec_plugins"]);
    assert_eq!(lab.read("plugin.ran"), "");

    lab.write("settings.toml", format!("exec_plugins = [{plugin:?}]"));
    let plan = lab.json(&["plan", "--settings", "settings.toml"], 0).await;
    assert_eq!((standing(&upgrade(&plan, "one")), lab.read("plugin.ran")), ("UpToDate".into(), "eu\n".into()));
    assert_mentions(&upgrade(&plan, "two")["message"], &["LD_PRELOAD"]);
}
