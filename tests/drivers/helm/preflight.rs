//! What happens before Helm may write: rendering, CRDs, permissions, and the limit on processes.

use fleetup::sim::remote::items;
use serde_json::{Value, json};

use super::Shop;
use crate::support::{
    assert_contains_all,
    helm::{self, Charts, HELM_3, HELM_4, HelmCli, PASSWORD, POST_UPGRADE_HOOK},
    member::{Backend, Member},
    programs::free_port,
    registry::Registry,
    test_env::{TestEnv, rollout, upgrade},
};

async fn assert_mistakes_are_named_and_nothing_is_written(program: &'static str) {
    let shop = Shop::new(program, "", json!({"deferAfter": "1s"})).await;
    let registry = Registry::start().await;
    let repository = shop.charts.serve(&["1.0.0"]).await;
    let closed = format!("127.0.0.1:{}", free_port());
    shop.env.write("bad.yaml", "tier: [dev\n");
    shop.env.write("quoted.yaml", "fails: true\n");
    let fails = r#"{{ if .Values.fails }}{{ fail (print "bad password " .Values.password) }}{{ end }}"#;
    shop.charts.write("1.1.0", &[("templates/fails.yaml", fails)]);
    shop.charts.write("other", &[("Chart.yaml", "{apiVersion: v2, name: search, version: 1.1.0}")]);
    let fleet = shop.env.read("fleet.yaml");
    for (settings, expected) in [
        (json!({"repo": repository.url, "chart": "cart"}), ["Invalid: cannot fetch the chart cart 1.1.0", "not found"]),
        (json!({"chart": format!("oci://{}/charts/cart", registry.host())}), ["Invalid: cannot fetch", "not found"]),
        (json!({"chart": format!("oci://{closed}/charts/cart")}), ["Unreachable: cannot fetch", "connection refused"]),
        (
            json!({"repo": format!("http://{closed}"), "chart": "cart"}),
            ["Unreachable: cannot fetch", "connection refused"],
        ),
        (json!({"chart": "./nowhere"}), ["Invalid: cannot read the chart", "No such file"]),
        (
            json!({"chart": shop.charts.path("1.0.0")}),
            ["Invalid", "has the version 1.0.0, and the rollout asks for 1.1.0"],
        ),
        (
            json!({"chart": shop.charts.path("other")}),
            ["Invalid", "runs the chart cart, and the rollout has the chart search"],
        ),
        (json!({"values": ["missing.yaml"]}), ["Invalid: cannot read the values file", "missing.yaml"]),
        (json!({"values": ["bad.yaml"]}), ["Invalid: cannot render", "bad.yaml: "]),
        (json!({"values": ["quoted.yaml"]}), ["Invalid: cannot render", "bad password [hidden]"]),
        (json!({"program": "no-such-helm"}), ["Invalid", "there is no program no-such-helm; install Helm"]),
        (json!({"release": "search"}), ["Invalid: there is no Helm release", "/search"]),
    ] {
        shop.env.write("fleet.yaml", &fleet);
        shop.patch_driver(settings);
        assert_contains_all(shop.env.plan_blockers().await, &expected);
    }
    shop.env.write("fleet.yaml", &fleet);
    shop.patch_driver(json!({"chart": format!("oci://{closed}/charts/cart")}));
    assert_contains_all(shop.run_once(3).await, &["Pending Unreachable", &closed]);
    shop.member.assert_only_read().await;
}

#[tokio::test]
async fn with_helm_3_each_mistake_is_named_and_nothing_is_written() {
    assert_mistakes_are_named_and_nothing_is_written(HELM_3).await;
}

#[tokio::test]
async fn with_helm_4_each_mistake_is_named_and_nothing_is_written() {
    assert_mistakes_are_named_and_nothing_is_written(HELM_4).await;
}

#[tokio::test]
async fn a_release_that_flux_owns_is_invalid() {
    let labels = r"labels.helm\.toolkit\.fluxcd\.io/name=cart,labels.helm\.toolkit\.fluxcd\.io/namespace=flux";
    let shop = Shop::new(HELM_4, labels, json!({})).await;
    assert_contains_all(shop.run_once(1).await, &["Invalid", "`git`, or `resource`, on its HelmRelease flux/cart"]);
}

#[tokio::test]
async fn a_repository_of_helm_repo_add_is_updated_before_the_chart_is_fetched() {
    let shop = Shop::new(HELM_3, "", json!({})).await;
    let repository = shop.charts.serve(&["1.0.0"]).await;
    let mut add = tokio::process::Command::new(shop.env.path("helm"));
    add.args(["repo", "add", "corp", &repository.url]).env_clear().env("HOME", shop.env.path(""));
    assert!(add.output().await.unwrap().status.success());
    shop.charts.serve(&["1.1.0"]).await;
    shop.patch_driver(json!({"chart": "corp/cart"}));
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
}

/// A CRD of its own for each test, since the API server is shared.
fn crd(group: &str, kind: &str, properties: Value) -> String {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "properties": properties}});
    let spec = json!({
        "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "preserveUnknownFields": false,
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    });
    let metadata = json!({"name": format!("{plural}.{group}")});
    json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": metadata, "spec": spec})
        .to_string()
}

async fn assert_changed_crds_hold_the_start(program: &'static str) {
    let shop = Shop::new(program, "", json!({})).await;
    let group = format!("{}.test", shop.member.namespace);
    let size = json!({"size": {"type": "integer"}});
    let unchanged = crd(&group, "Coupon", size.clone());
    for installed in [&unchanged, &crd(&group, "Basket", json!({}))] {
        shop.member.kubectl(&["create", "-f", "-"], installed).await;
    }
    let dependency = "dependencies: [{name: extra, version: 1.0.0, condition: extra.enabled}]";
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "Role", "metadata": {"name": "cart"},
        "rules": [{"apiGroups": [""], "resources": ["endpoints"], "verbs": ["get"]}]});
    let binding = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": "cart"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "cart"}});
    shop.charts.write(
        "1.1.0",
        &[
            ("Chart.yaml", &format!("{{apiVersion: v2, name: cart, version: 1.1.0, {dependency}}}")),
            ("crds/unchanged.yaml", &unchanged),
            ("crds/changed.yaml", &crd(&group, "Basket", size.clone())),
            ("crds/new.yaml", &crd(&group, "Order", size.clone())),
            ("charts/extra/Chart.yaml", "{apiVersion: v2, name: extra, version: 1.0.0}"),
            ("charts/extra/values.yaml", "enabled: false"),
            ("charts/extra/crds/disabled.yaml", &crd(&group, "Disabled", size)),
            ("templates/role.yaml", &format!("{role:#}\n---\n{binding:#}")),
            POST_UPGRADE_HOOK,
        ],
    );
    let plan = upgrade(&shop.env.run_json(&["plan"], 1).await, "one");
    assert_contains_all(&plan["message"], &["baskets.", "orders.", "`crds: apply` or `crds: leave`"]);
    let mut changes: Vec<_> =
        items(&plan["changes"]).map(|change| change.as_str().unwrap().replace(&group, "*")).collect();
    changes.sort();
    let expected =
        ["add CRD orders.*", "add Role cart", "add RoleBinding cart", "change CRD baskets.*", "change Deployment cart"];
    assert_eq!(changes, expected);

    shop.patch_driver(json!({"crds": "leave"}));
    let text = shop.env.run_ok("plan").await;
    assert_contains_all(&text, &["the upgrade would:\n", "  change Deployment cart\n", "  leave CRD baskets."]);
    assert!(!text.contains(PASSWORD));
    shop.member.assert_only_read().await;

    // Helm cannot even render an object whose CRD is missing.
    let order = format!("{{apiVersion: {group}/v1, kind: Order, metadata: {{name: first}}, size: 1}}");
    std::fs::write(format!("{}/templates/order.yaml", shop.charts.path("1.1.0")), order).unwrap();
    shop.patch_driver(json!({"crds": "apply"}));
    let manifests = shop.env.run_ok("rbac").await;
    assert_contains_all(&manifests, &["- orders", "- jobs", "- deployments", "- escalate"]);
    assert!(!manifests.contains('*'), "{manifests}");
    shop.env.use_least_permissions(&shop.member).await;
    assert_contains_all(shop.run_once(0).await, &["Upgraded"]);
    let crds = shop.member.kubectl(&["get", "crds", "--output", "name"], "").await;
    assert_eq!(crds.matches(&group).count(), 3, "{crds}");
    assert_contains_all(
        shop.member.kubectl(&["get", "crd", &format!("baskets.{group}"), "-o", "json"], "").await,
        &["size"],
    );
}

#[tokio::test]
async fn with_helm_3_changed_crds_hold_the_start_until_the_file_decides() {
    assert_changed_crds_hold_the_start(HELM_3).await;
}

#[tokio::test]
async fn with_helm_4_changed_crds_hold_the_start_until_the_file_decides() {
    assert_changed_crds_hold_the_start(HELM_4).await;
}

#[tokio::test]
async fn rbac_prints_the_charts_kinds_without_access_to_the_cluster() {
    let mut shop = Shop::new(HELM_4, "", json!({})).await;
    let with_access = shop.env.run_ok("rbac").await;
    shop.member.user = json!({"token": "not-a-token"});
    shop.env.add_cluster("one", &shop.member);
    let without_access = shop.env.run(&["rbac"]).await;
    assert_eq!(without_access.stdout, with_access);
    assert_contains_all(without_access.stderr, &["cannot be read"]);
}

#[tokio::test]
async fn two_hundred_releases_that_are_up_to_date_start_no_process() {
    let shop = Shop::new(HELM_4, "", json!({})).await;
    let revision = shop.member.get("api/v1/secrets/sh.helm.release.v1.cart.v1").await;
    let mut rollouts = Vec::new();
    for name in (0..200).map(|index| format!("cart-{index}")) {
        let labels = json!({"owner": "helm", "name": name, "version": "1", "status": "deployed"});
        let metadata = json!({"name": format!("sh.helm.release.v1.{name}.v1"), "labels": labels});
        shop.member.create("api/v1/secrets", json!({"metadata": metadata, "data": revision["data"]})).await;
        let driver = helm::driver("cart", json!({"release": name, "program": "./helm"}));
        rollouts.push(rollout("1.0.0", json!({"name": name, "driver": driver})));
    }
    shop.env.write_fleet(&rollouts);
    let status = shop.env.run_once(0).await;
    assert_eq!(items(&status["rollouts"]).filter(|run| run["upgrades"][0]["phase"] == "UpToDate").count(), 200);
    assert_eq!(shop.env.read("helm.log"), "");
}

#[tokio::test]
async fn no_more_helm_processes_run_at_once_than_max_programs_allows_and_the_chart_is_fetched_once() {
    let charts = Charts::new(&["1.0.0", "1.1.0"]);
    let mut members = Vec::new();
    for index in 0..4 {
        let member = Member::empty(Backend::RealB, &format!("member-{index}")).await;
        HelmCli::new(HELM_4, &member).install(&charts.path("1.0.0"), "").await;
        members.push(member);
    }
    let driver = helm::driver(&charts.path("{{ to }}"), json!({"program": "./helm"}));
    let env = TestEnv::new(
        &members.iter().collect::<Vec<_>>(),
        rollout("1.1.0", json!({"driver": driver, "maxConcurrent": 4})),
    );
    let exclusive =
        r#"mkdir $folder/running || touch $folder/overlap; $real "$@"; code=$?; rmdir $folder/running; exit $code"#;
    helm::write_wrapper(&env, HELM_4, exclusive);
    env.run_json(&["run", "--once", "--max-programs", "1"], 0).await;
    assert!(!env.path("overlap").exists());
    let log = env.read("helm.log");
    assert_eq!([" package ", "--dry-run", "--labels"].map(|word| log.matches(word).count()), [1, 4, 4], "{log}");
}
