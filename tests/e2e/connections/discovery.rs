//! Discovery from Cluster API and from Argo CD.

use std::os::unix::fs::PermissionsExt;

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use crate::drivers::cluster::cluster_api::managed;
use crate::support::{
    assert_contains_all,
    control_plane::{DAEMON_TOKEN, kubeconfig},
    member::{Backend, Member},
    targets::cluster::kubelet_version,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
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

fn argo_env(hub: &Member) -> TestEnv {
    let mut env = TestEnv::empty();
    env.write("hub", kubeconfig("hub", &hub.cluster, &hub.user).to_string());
    env.extra_keys =
        json!({"discovery": [{"argoCd": {"kubeconfig": "hub", "context": "hub", "namespace": hub.namespace}}]});
    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    env
}

#[tokio::test]
async fn clusters_of_cluster_api_are_discovered_with_their_labels_and_upgraded() {
    let (hub, member, operator) = managed(true).await;
    operator.clusters.patch("main", json!({"metadata": {"labels": {"tier": "gold"}}})).await.unwrap();
    let value = kubeconfig("admin@main", &member.cluster, &member.user).to_string();
    hub.create("api/v1/secrets", json!({"metadata": {"name": "main-kubeconfig"}, "stringData": {"value": value}}))
        .await;
    let settings = json!({"management": "hub", "namespace": "{{ cluster.labels.fleetup.io/namespace }}", "name": "{{ cluster.name }}"});
    // Only the member has this node, so the check passes only with the member's kubeconfig.
    let checks = json!([{"command": {"run": ["kubectl", "get", "node", "agent-1"]}}]);
    let extra =
        json!({"selector": "tier=gold", "driver": {"statefulSet": null, "clusterApi": settings}, "checks": checks});
    let env = TestEnv::new(&[&hub], rollout("1.33.4", extra));
    let entry = json!({"kubeconfig": "hub.kubeconfig", "context": "hub", "namespace": hub.namespace});
    env.edit_fleet(|fleet| fleet["discovery"] = json!([{"clusterApi": entry}]));

    assert_contains_all(env.run(&["check"]).await.stderr, &["the hub is not asked"]);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "main")), "Upgraded");
    assert_eq!(kubelet_version(&member).await.unwrap(), "v1.33.4");
    for file in std::fs::read_dir(env.path(".fleetup")).unwrap() {
        let stored = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&stored).contains(text(&member.user["token"])));
    }
}

#[tokio::test]
async fn an_unreachable_hub_blocks_only_its_own_clusters_and_they_stay_in_the_fleet() {
    let mut hub = Member::empty(Backend::StandIn, "hub").await;
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    register(&hub, "one", &member, json!({"bearerToken": DAEMON_TOKEN})).await;
    let proxy = hub.start_proxy().await;
    let mut env = argo_env(&hub);
    let listed = Member::running(Backend::Simulated, "listed", "1.0.0").await;
    env.add_cluster("listed", &listed);
    env.write_fleet(&[rollout("1.1.0", json!({}))]);
    proxy.set_disconnected(true);
    let status = env.run_once(3).await;
    assert_eq!(
        [&status["rollouts"][0], &upgrade(&status, "listed")].map(phase_and_reason),
        ["Progressing Unreachable", "Upgraded"]
    );
    proxy.set_disconnected(false);
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");

    proxy.set_disconnected(true);
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    env.patch_rollout(json!({"version": "1.2.0"}));
    listed.wait_for_pod_on("1.2.0").await;
    assert_contains_all(
        &daemon.wait_for_upgrade("one", "Pending Unreachable").await["blockers"],
        &["the hub hub cannot be asked"],
    );
    assert!(daemon.status().await["fleetError"].is_null());
    assert_eq!(phase_and_reason(&upgrade(&env.run_json(&["plan"], 0).await, "one")), "Pending Unreachable");

    let later = Member::running(Backend::RealB, "two", "1.2.0").await;
    register(&hub, "two", &later, json!({"bearerToken": DAEMON_TOKEN})).await;
    proxy.set_disconnected(false);
    assert_eq!(items(&daemon.wait_for_upgrade("two", "UpToDate").await["blockers"]).count(), 0);
    daemon.wait_for_run("Completed").await;
    assert_contains_all(env.events("Discovery").await.join("\n"), &["clusters added: two"]);
}

#[tokio::test]
async fn a_recreated_secret_may_point_at_a_new_cluster_but_an_edited_secret_may_not() {
    let hub = Member::empty(Backend::StandIn, "hub").await;
    let first = Member::running(Backend::RealA, "one", "1.1.0").await;
    let second = Member::in_namespace(Backend::RealB, "one", first.namespace.clone()).await;
    second.deploy(fleetup::sim::workload::stateful_set("cart", "shop/cart:1.0.0", 1)).await;
    let env = argo_env(&hub);
    let config = json!({"bearerToken": DAEMON_TOKEN});
    register(&hub, "one", &first, config.clone()).await;
    env.run_once(0).await;
    let tls = json!({"bearerToken": DAEMON_TOKEN, "tlsClientConfig": {"caData": second.cluster["certificate-authority-data"]}});
    let data = json!({"server": second.cluster["server"], "config": tls.to_string()});
    hub.patch("api/v1/secrets/cluster-one", json!({"stringData": data})).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "UpToDate IdentityChanged");
    hub.kubectl(&["delete", "secret", "cluster-one"], "").await;
    register(&hub, "one", &second, config).await;
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
}

#[tokio::test]
async fn an_exec_plugin_from_a_secret_runs_only_if_the_settings_allow_it() {
    let hub = Member::empty(Backend::StandIn, "hub").await;
    let member = Member::running(Backend::RealA, "one", "1.1.0").await;
    let env = argo_env(&hub);
    let plugin = env.path("plugin");
    let credential = json!({"status": {"token": DAEMON_TOKEN}});
    env.write("plugin", format!("#!/bin/sh\necho \"$AWS_REGION\" >\"$0.ran\"\necho '{credential}'\n"));
    std::fs::set_permissions(&plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    for (name, variables) in [("one", json!({"AWS_REGION": "eu"})), ("two", json!({"LD_PRELOAD": "x.so"}))] {
        let exec = json!({"command": plugin, "env": variables, "apiVersion": "client.authentication.k8s.io/v1"});
        register(&hub, name, &member, json!({"execProviderConfig": exec})).await;
    }
    assert_contains_all(env.plan_blockers().await, &["Unreachable", "exec_plugins"]);
    assert_eq!(env.read("plugin.ran"), "");

    env.write("settings.toml", format!("exec_plugins = [{plugin:?}]"));
    let plan = env.run_json(&["plan", "--settings", "settings.toml"], 0).await;
    assert_eq!((phase_and_reason(&upgrade(&plan, "one")), env.read("plugin.ran")), ("UpToDate".into(), "eu\n".into()));
    assert_contains_all(&upgrade(&plan, "two")["message"], &["LD_PRELOAD"]);
}

#[tokio::test]
async fn argo_cd_secrets_for_aks_and_eks_work_and_an_exec_plugin_overrides_a_token() {
    let hub = Member::empty(Backend::StandIn, "hub").await;
    let member = Member::running(Backend::RealA, "one", "1.1.0").await;
    let env = argo_env(&hub);
    let plugin = env.path("plugin");
    env.write("plugin", format!("#!/bin/sh\necho '{}'\n", json!({"status": {"token": DAEMON_TOKEN}})));
    std::fs::set_permissions(&plugin, std::fs::Permissions::from_mode(0o700)).unwrap();
    env.write("settings.toml", format!("exec_plugins = [{plugin:?}]"));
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
        let mut variables: Value = names.split(' ').map(|name| (name, "made-up")).collect();
        json_patch::merge(&mut variables, &json!({"AZURE_AUTHORITY_HOST": authority}));
        let exec = json!({"command": plugin, "env": variables, "apiVersion": "client.authentication.k8s.io/v1beta1"});
        register(&hub, "one", &member, json!({"execProviderConfig": exec, "bearerToken": "expired"})).await;
        let plan = env.run_json(&["plan", "--settings", "settings.toml"], 0).await;
        assert_eq!(phase_and_reason(&upgrade(&plan, "one")), expected, "{names}");
        hub.kubectl(&["delete", "secret", "cluster-one"], "").await;
    }
}
