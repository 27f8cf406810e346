//! The inventory: in the CLI, the API, the page and the metrics, and as the start of a fleet file.

use std::future::ready;

use fleetup::sim::{
    kinds,
    remote::{JsonApi, items, text},
    standins::nodes,
    workload,
};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    browser::Browser,
    control_plane,
    helm::{Charts, HELM_3, HelmCli, PASSWORD},
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    test_env::TestEnv,
    wait_until,
};

/// A fleet file with these clusters and no rollout.
fn fleet_of(members: &[&Member]) -> TestEnv {
    let mut env = TestEnv::empty();
    for member in members {
        env.add_cluster(&member.name, member);
    }
    env.write_fleet(&[]);
    env
}

/// A cluster's components in one namespace, such as `StatefulSet cart 1.0.0`.
fn components(cluster: &Value, namespace: &str) -> Vec<String> {
    let own = items(&cluster["components"]).filter(|component| component["namespace"] == namespace);
    own.map(|component| ["kind", "name", "version"].map(|key| text(&component[key])).join(" ")).collect()
}

/// A simulated cluster with `cart` in the namespace `shop`, and one node with this kubelet and these labels.
async fn shop(name: &str, version: &str, kubelet: &str, labels: Value) -> Member {
    let member = Member::in_namespace(Backend::Simulated, name, "shop".into()).await;
    member.deploy(workload::stateful_set("cart", &format!("shop/cart:{version}"), 1)).await;
    let node = json!({"metadata": {"labels": labels}, "status": {"nodeInfo": {"kubeletVersion": kubelet}}});
    JsonApi::new(&member.client, kinds::NODE, "").create(nodes::SERVER, node).await.unwrap();
    member
}

#[tokio::test]
async fn the_printed_role_lists_workloads_and_only_a_flag_adds_helm_releases() {
    let member = Member::empty(Backend::RealA, "one").await;
    let charts = Charts::new(&["1.0.0", "1.1.0"]);
    let helm = HelmCli::new(HELM_3, &member);
    helm.install(&charts.path("1.0.0"), "").await;
    helm.run(&["upgrade", "cart", &charts.path("1.1.0"), "--reuse-values"]).await;
    let job = [
        "create",
        "cronjob",
        "report",
        "--image",
        "registry.test:5000/report:7.1@sha256:ab",
        "--schedule",
        "0 0 1 1 *",
    ];
    member.kubectl(&job, "").await;
    let env = fleet_of(&[&member]);
    let namespace = &member.namespace;
    let with_role = async |flags: &str| {
        let role = env.run_ok(&format!("rbac --inventory --service-account {namespace}:reader{flags}")).await;
        assert!(!role.contains("'*'") && !role.contains("patch") && !role.contains("create"), "{role}");
        member.kubectl(&["apply", "-f", "-"], &role).await;
        let user = json!({"token": member.kubectl(&["create", "token", "reader"], "").await.trim()});
        env.write("one.kubeconfig", control_plane::kubeconfig("one", &member.cluster, &user).to_string());
    };
    let read = async || env.run_json(&["inventory"], 0).await["clusters"][0].take();

    with_role("").await;
    let cluster = wait_until(read, |cluster| items(&cluster["unread"]).count() == 1).await;
    assert_eq!(components(&cluster, namespace), ["CronJob report 7.1", "Deployment cart 1.0.0"]);
    assert_eq!(
        (&cluster["unread"][0]["kind"], &cluster["unread"][0]["forbidden"]),
        (&json!("Helm releases"), &json!(true))
    );
    assert_contains_all(
        env.run_ok("inventory").await,
        &["Not allowed to read Helm releases in 1 cluster: one", "v1.34"],
    );

    with_role(" --read-all-secrets").await;
    let cluster = wait_until(read, |cluster| cluster["unread"] == json!([])).await;
    assert_eq!(components(&cluster, namespace).last().unwrap(), "HelmRelease cart 1.1.0");
    assert!(!(cluster.to_string() + &env.read(".fleetup/inventory.json")).contains(PASSWORD));
    assert!(!env.path(".fleetup/fleetup.db").exists());
}

#[tokio::test]
async fn an_unreachable_cluster_shows_what_was_last_seen_and_each_vendor_has_its_own_end_of_life() {
    let eks = shop("eks", "1.10.0", "v1.34.1-eks-49a6c0", json!({})).await;
    let aks = shop("aks", "1.9.0", "v1.34.1", json!({"kubernetes.azure.com/cluster": "a"})).await;
    let other = shop("other", "1.10.0", "v1.34.1+IKS", json!({})).await;
    let openshift = Member::empty(Backend::Simulated, "openshift").await;
    openshift.install_openshift("4.18.10").await;
    let env = fleet_of(&[&eks, &aks, &other, &openshift]);
    let first = env.run_json(&["inventory"], 0).await;
    let ends: Vec<_> = items(&first["clusters"])
        .map(|cluster| format!("{} {}", text(&cluster["distribution"]), cluster["endOfLife"]))
        .collect();
    assert_eq!(ends, [r#"eks "2026-12-02""#, r#"aks "2026-11-30""#, "unknown null", r#"openshift "2026-08-25""#]);
    assert_eq!(first["clusters"][1]["kubelets"], json!({"v1.34.1": 1}));
    assert_eq!(first["clusters"][1]["components"][0]["lagsBehind"], "1.10.0");

    let product =
        json!({"result": {"releases": [{"name": "1.34", "eolFrom": "2031-01-01"}, {"name": "1.99", "eolFrom": null}]}});
    let dates = HttpServer::start(false, move |request| {
        ready(if request.uri().path() == "/products/azure-kubernetes-service" {
            json_response(200, &product)
        } else {
            json_response(429, &json!({}))
        })
    })
    .await;
    env.edit_fleet(|fleet| fleet["endOfLife"] = json!({"url": format!("{}/products", dates.url)}));
    aks.inject(|faults| faults.down = true);
    env.run_json(&["inventory", "-l", "env=eks"], 0).await;
    let second = env.run_json(&["inventory"], 0).await;
    let down = &second["clusters"][1];
    assert_eq!((&down["reachable"], &down["lastSeen"]), (&json!(false), &first["clusters"][1]["lastSeen"]));
    assert_eq!(
        (components(down, "shop"), text(&down["endOfLife"])),
        (vec!["StatefulSet cart 1.9.0".into()], "2031-01-01")
    );
    assert_eq!(second["clusters"][0]["endOfLife"], "2026-12-02");
    assert_contains_all(&second["warnings"], &["were not refreshed", "429"]);
    assert_eq!(env.run(&["inventory", "-l", "env=typo"]).await.code, 2);
}

#[tokio::test]
async fn the_daemon_reads_only_when_asked_and_text_from_a_cluster_stays_text() {
    let new = shop("new", "1.1.0", "v1.34.1", json!({})).await;
    let old = shop("old", "1.0.0", "v1.30.1", json!({})).await;
    let node = json!({"status": {"nodeInfo": {"kubeletVersion": "=cmd|<img src=x>"}}});
    JsonApi::new(&old.client, kinds::NODE, "").create("odd", node).await.unwrap();
    let env = fleet_of(&[&new, &old]);
    let daemon = env.start_daemon(&[]).await;
    wait_until(async || daemon.metric("cluster_up", &[]).await, |up| *up == Some(2.0)).await;
    assert_eq!(daemon.metric("cluster_info", &[]).await, None);

    let browser = Browser::open(&format!("http://{}/#tab=inventory", daemon.address)).await;
    browser.wait_for_text("component[data-cluster=old][data-name=cart].lagging", "1.0.0").await;
    browser.wait_for_text("component[data-cluster=new][data-name=cart]:not(.lagging)", "1.1.0").await;
    browser.wait_for_text("inventory-row[data-cluster=old]", "<img src=x>").await;
    browser.wait_for_text("inventory-row[data-cluster=old]", "2025-07-15 (ended)").await;
    browser.fill("search-q", "env=new").await;
    browser.wait_for_count("inventory-row", 1).await;

    assert_eq!(daemon.metric("inventory_lagging_components", &["old"]).await, Some(1.0));
    assert_eq!(daemon.metric("cluster_end_of_life_timestamp_seconds", &["old"]).await, Some(1_752_537_600.0));
    let csv = env.run_ok(&format!("inventory -o csv -l env=old --server {}", daemon.address)).await;
    assert_eq!(csv, daemon.text("/api/v1/inventory?format=csv&selector=env%3Dold").await);
    assert_contains_all(
        &csv,
        &[r#""old","Kubelet","","","'=cmd|<img src=x>""#, r#""old","StatefulSet","shop","cart","1.0.0""#],
    );
    daemon.kill().await;

    old.inject(|faults| faults.down = true);
    let daemon = env.start_daemon(&["--inventory-interval", "1h"]).await;
    wait_until(async || daemon.metric("inventory_clusters", &["cart"]).await, |count| *count == Some(2.0)).await;
    assert_contains_all(daemon.text("/api/v1/inventory?selector=env%3Dold").await, &[r#""reachable":false"#, "1.0.0"]);
}

#[tokio::test]
async fn init_writes_a_paused_rollout_for_each_workload_which_changes_nothing() {
    let new = shop("new", "1.1.0", "v1.34.1", json!({})).await;
    let old = shop("old", "1.0.0", "v1.34.1", json!({})).await;
    let mut mail = workload::stateful_set("mail", "shop/mail:1.30", 1);
    mail["spec"]["template"]["spec"]["containers"]
        .as_array_mut()
        .unwrap()
        .insert(0, json!({"name": "proxy", "image": "envoy:9.9"}));
    old.deploy(mail).await;
    let mut api = workload::stateful_set("api", "fluent-bit:9.9.0", 1);
    api["spec"]["template"]["spec"]["containers"] =
        json!([{"name": "log", "image": "fluent-bit:9.9.0"}, {"name": "server", "image": "corp/api:1.0.0"}]);
    old.deploy(api).await;
    for (member, database, queue) in [(&new, "postgres:16.1", "queue:2.0.0-rc.1"), (&old, "mysql:8.0.1", "queue:1.0.0")]
    {
        member.deploy(workload::stateful_set("db", database, 1)).await;
        member.deploy(workload::stateful_set("queue", queue, 1)).await;
    }
    old.deploy(workload::stateful_set("cache", "redis:latest", 1)).await;
    let mut env = TestEnv::empty();
    for member in [&new, &old] {
        env.write(&member.name, control_plane::kubeconfig(&member.name, &member.cluster, &member.user).to_string());
    }
    env.variables.push(("KUBECONFIG", format!("{}:{}", env.path("new").display(), env.path("old").display())));
    env.run_ok("init --from-inventory").await;
    assert_contains_all(
        env.read("fleet.yaml"),
        &["# Found 1.0.0 in old.", "StatefulSet shop/cache, on latest: that is not a version"],
    );
    assert_contains_all(
        env.read("fleet.yaml"),
        &["several things (api, fluent-bit)", "several things (mysql, postgres)"],
    );
    assert_contains_all(env.run_ok("check").await, &["queue (paused): statefulSet to 1.0.0"]);
    let inventory = env.run_json(&["inventory"], 0).await;
    let components = inventory["clusters"][1]["components"].as_array().unwrap();
    let lagging: Vec<_> =
        components.iter().filter(|own| own["lagsBehind"].is_string()).map(|own| &own["name"]).collect();
    assert_eq!(lagging, ["cart"]);
    let expected = ["cart (paused): statefulSet to 1.1.0 on new, old", "mail (paused): statefulSet to 1.30 on old"];
    assert_contains_all(env.run_ok("check").await, &expected);
    env.run_once(3).await;
    old.assert_untouched().await;

    env.write("fleet.yaml", env.read("fleet.yaml").replace("    paused: true", "    paused: false\n    stableFor: 0s"));
    env.run_once(0).await;
    assert_eq!(old.versions().await, ["1.1.0"]);
}
