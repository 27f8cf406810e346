//! Discovery from Cluster API and from Argo CD.

use std::os::unix::fs::PermissionsExt;

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use super::cluster_api::managed;
use crate::{
    conformance::kubernetes::kubelets,
    support::{
        assert_contains_all,
        lab::{TestEnv, phase_and_reason, rollout, upgrade},
        member::{Backend, Member},
        plane::{DAEMON_TOKEN, kubeconfig},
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

fn argo_lab(hub: &Member) -> TestEnv {
    let mut lab = TestEnv::empty();
    lab.write("hub", kubeconfig("hub", &hub.cluster, &hub.user).to_string());
    lab.extra_keys =
        json!({"discovery": [{"argoCd": {"kubeconfig": "hub", "context": "hub", "namespace": hub.namespace}}]});
    lab.write_fleet(&[rollout("1.1.0", json!({}))]);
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
    let lab = TestEnv::new(&[&hub], rollout("1.33.4", more));
    let entry = json!({"kubeconfig": "hub.kubeconfig", "context": "hub", "namespace": hub.namespace});
    lab.edit_fleet(|fleet| fleet["discovery"] = json!([{"clusterApi": entry}]));

    assert_contains_all(lab.run(&["check"]).await.stderr, &["the hub is not asked"]);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "main")), "Upgraded");
    assert_eq!(kubelets(&member).await.unwrap(), "v1.33.4");
    for file in std::fs::read_dir(lab.path(".fleetup")).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains(text(&member.user["token"])));
    }
}

#[tokio::test]
async fn a_hub_that_is_down_holds_only_its_own_clusters_and_loses_none() {
    let (mut hub, member) =
        (Member::empty(Backend::StandIn, "hub").await, Member::running(Backend::RealA, "one", "1.0.0").await);
    register(&hub, "one", &member, json!({"bearerToken": DAEMON_TOKEN})).await;
    let tap = hub.start_proxy().await;
    let (mut lab, listed) = (argo_lab(&hub), Member::running(Backend::Simulated, "listed", "1.0.0").await);
    lab.add_cluster("listed", &listed);
    lab.write_fleet(&[rollout("1.1.0", json!({}))]);
    tap.set_disconnected(true);
    let status = lab.run_once(3).await;
    assert_eq!(
        [&status["rollouts"][0], &upgrade(&status, "listed")].map(phase_and_reason),
        ["Progressing Unreachable", "Upgraded"]
    );
    tap.set_disconnected(false);
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");

    tap.set_disconnected(true);
    let daemon = lab.start_daemon(&["--probe-interval", "500ms"]).await;
    lab.patch_rollout(json!({"version": "1.2.0"}));
    listed.wait_for_pod_on("1.2.0").await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Unreachable").await["blockers"],
        &["the hub hub cannot be asked"],
    );
    assert!(daemon.status().await["fleetError"].is_null());
    assert_eq!(phase_and_reason(&upgrade(&lab.run_json(&["plan"], 0).await, "one")), "Pending Unreachable");

    let later = Member::running(Backend::RealB, "two", "1.2.0").await;
    register(&hub, "two", &later, json!({"bearerToken": DAEMON_TOKEN})).await;
    tap.set_disconnected(false);
    assert_eq!(items(&daemon.wait_for_upgrade("two", "UpToDate").await["blockers"]).count(), 0);
    daemon.wait_for_run("Completed").await;
    assert_contains_all(lab.events("Discovery").await.join("\n"), &["clusters added: two"]);
}

#[tokio::test]
async fn a_hubs_new_object_is_a_new_cluster_and_a_secret_that_is_only_rewritten_is_not() {
    let (hub, first) =
        (Member::empty(Backend::StandIn, "hub").await, Member::running(Backend::RealA, "one", "1.1.0").await);
    let second = Member::in_namespace(Backend::RealB, "one", first.namespace.clone()).await;
    second.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    let (lab, config) = (argo_lab(&hub), json!({"bearerToken": DAEMON_TOKEN}));
    register(&hub, "one", &first, config.clone()).await;
    lab.run_once(0).await;
    let tls = json!({"bearerToken": DAEMON_TOKEN, "tlsClientConfig": {"caData": second.cluster["certificate-authority-data"]}});
    let data = json!({"server": second.cluster["server"], "config": tls.to_string()});
    hub.patch("api/v1/secrets/cluster-one", json!({"stringData": data})).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "UpToDate IdentityChanged");
    hub.kubectl(&["delete", "secret", "cluster-one"], "").await;
    register(&hub, "one", &second, config).await;
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn a_secrets_exec_plugin_runs_only_if_the_settings_allow_it() {
    let (hub, member) =
        (Member::empty(Backend::StandIn, "hub").await, Member::running(Backend::RealA, "one", "1.1.0").await);
    let lab = argo_lab(&hub);
    let (plugin, credential) = (lab.path("plugin"), json!({"status": {"token": DAEMON_TOKEN}}));
    lab.write("plugin", format!("#!/bin/sh\necho \"$AWS_REGION\" >\"$0.ran\"\necho '{credential}'\n"));
    std::fs::set_permissions(&plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    for (name, env) in [("one", json!({"AWS_REGION": "eu"})), ("two", json!({"LD_PRELOAD": "x.so"}))] {
        let exec = json!({"command": plugin, "env": env, "apiVersion": "client.authentication.k8s.io/v1"});
        register(&hub, name, &member, json!({"execProviderConfig": exec})).await;
    }
    assert_contains_all(lab.plan_blockers().await, &["Unreachable", "exec_plugins"]);
    assert_eq!(lab.read("plugin.ran"), "");

    lab.write("settings.toml", format!("exec_plugins = [{plugin:?}]"));
    let plan = lab.run_json(&["plan", "--settings", "settings.toml"], 0).await;
    assert_eq!((phase_and_reason(&upgrade(&plan, "one")), lab.read("plugin.ran")), ("UpToDate".into(), "eu\n".into()));
    assert_contains_all(&upgrade(&plan, "two")["message"], &["LD_PRELOAD"]);
}

#[tokio::test]
async fn argo_cds_secrets_for_aks_and_eks_work_and_a_plugin_wins_over_a_token() {
    let (hub, member) =
        (Member::empty(Backend::StandIn, "hub").await, Member::running(Backend::RealA, "one", "1.1.0").await);
    let lab = argo_lab(&hub);
    let plugin = lab.path("plugin");
    lab.write("plugin", format!("#!/bin/sh\necho '{}'\n", json!({"status": {"token": DAEMON_TOKEN}})));
    std::fs::set_permissions(&plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    lab.write("settings.toml", format!("exec_plugins = [{plugin:?}]"));
    let azure = "AAD_ENVIRONMENT_NAME AZURE_TENANT_ID AAD_LOGIN_METHOD";
    for (names, authority, expected) in [
        (
            format!("{azure} AZURE_CLIENT_ID AZURE_FEDERATED_TOKEN_FILE"),
            Some("https://login.microsoftonline.com/"),
            "UpToDate",
        ),
        (format!("{azure} AAD_SERVICE_PRINCIPAL_CLIENT_ID AAD_SERVICE_PRINCIPAL_CLIENT_SECRET"), None, "UpToDate"),
        ("AWS_REGION AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN".into(), None, "UpToDate"),
        ("AZURE_FEDERATED_TOKEN_FILE".into(), Some("https://example.com"), "Pending Unreachable"),
    ] {
        let mut env: Value = names.split(' ').map(|name| (name, "made-up")).collect();
        json_patch::merge(&mut env, &json!({"AZURE_AUTHORITY_HOST": authority}));
        let exec = json!({"command": plugin, "env": env, "apiVersion": "client.authentication.k8s.io/v1beta1"});
        register(&hub, "one", &member, json!({"execProviderConfig": exec, "bearerToken": "expired"})).await;
        let plan = lab.run_json(&["plan", "--settings", "settings.toml"], 0).await;
        assert_eq!(phase_and_reason(&upgrade(&plan, "one")), expected, "{names}");
        hub.kubectl(&["delete", "secret", "cluster-one"], "").await;
    }
}
