//! The Helm chart's output, on a real API server.

use fleetup::sim::{
    kinds::{self, ResourceKind},
    remote::{items, text},
};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all, crds,
    member::{Backend, Member},
    programs,
    test_env::TestEnv,
};

const CHART: &str = "deploy/helm/fleetup";
const MONITORING: [&ResourceKind; 2] = [
    &kinds::namespaced("monitoring.coreos.com/v1", "servicemonitors", "ServiceMonitor"),
    &kinds::namespaced("monitoring.coreos.com/v1", "prometheusrules", "PrometheusRule"),
];
const POSTGRES: &str = "postgres.url.secret=db,tokens.me.role=operator,tokens.me.secret=me";

/// Renders the chart with these values, and returns the objects by kind.
async fn render(values: &str) -> Value {
    let rendered = programs::output("helm", &["template", "fleetup", CHART, "--set", values], "").await;
    let mut objects = json!({});
    for document in rendered.split("\n---\n") {
        let object: Value = serde_saphyr::from_str(document).unwrap();
        objects[object["kind"].as_str().unwrap()] = object.clone();
    }
    objects
}

#[tokio::test]
async fn behind_tls_proxy_is_set_only_for_a_tls_ingress_or_on_request() {
    for (values, is_behind) in [
        ("ingress.enabled=true,ingress.host=a.example.com", false),
        ("ingress.enabled=true,ingress.host=a.example.com,ingress.tlsSecret=tls", true),
        ("behindTlsProxy=true", true),
    ] {
        let settings = render(values).await["ConfigMap"]["data"]["settings.toml"].take();
        assert_eq!(text(&settings).contains("behind_tls_proxy = true"), is_behind, "{values}");
    }
}

#[tokio::test]
async fn the_chart_lints_applies_to_an_api_server_and_has_a_valid_fleet_file() {
    crds::install(&Backend::StandIn.control_plane().await.admin_client(), &MONITORING, &[]).await;
    for (values, expected) in [
        ("values.yaml", &["statefulset.apps/", "service/"][..]),
        ("ci/full-values.yaml", &["servicemonitor.", "prometheusrule.", "ingress.", "networkpolicy."]),
        ("ci/ha-values.yaml", &["deployment.apps/", "poddisruptionbudget.", "servicemonitor."]),
    ] {
        let member = Member::empty(Backend::StandIn, "chart").await;
        let values = format!("{CHART}/{values}");
        let namespace = member.namespace.as_str();
        programs::output("helm", &["lint", "--strict", CHART, "-f", &values], "").await;
        let rendered =
            programs::output("helm", &["template", "fleetup", CHART, "-n", namespace, "-f", &values], "").await;
        // With this label the API server warns about a pod template that breaks the restricted Pod Security Standard.
        member.kubectl(&["label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted"], "").await;
        let applied = member.kubectl(&["apply", "--server-side", "--warnings-as-errors", "-f", "-"], &rendered).await;
        assert_contains_all(applied, expected);

        let env = TestEnv::empty();
        for (name, content) in member.get("api/v1/configmaps/fleetup").await["data"].as_object().unwrap() {
            env.write(name, text(content));
        }
        env.run_json(&["check", "--settings", "settings.toml", "--state", "state"], 0).await;
    }
}

#[tokio::test]
async fn a_fleet_repository_adds_containers_that_meet_the_restricted_standard() {
    let member = Member::empty(Backend::StandIn, "chart").await;
    let namespace = member.namespace.as_str();
    member.kubectl(&["label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted"], "").await;
    let values = "fleetRepository.url=https://git.example.com/fleet.git,fleetRepository.token.secret=git";
    let rendered =
        programs::output("helm", &["template", "fleetup", CHART, "-n", namespace, "--set", values], "").await;
    member.kubectl(&["apply", "--server-side", "--warnings-as-errors", "-f", "-"], &rendered).await;

    let pod = member.get("apis/apps/v1/statefulsets/fleetup").await["spec"]["template"]["spec"].take();
    assert_eq!([&pod["initContainers"][0]["name"], &pod["containers"][1]["name"]], ["fetch-fleet", "sync-fleet"]);
    let files = member.get("api/v1/configmaps/fleetup").await["data"].take();
    assert_contains_all(text(&files["settings.toml"]), &["/var/lib/fleet/current/fleet.yaml"]);
    assert!(files["fleet.yaml"].is_null());
}

#[tokio::test]
async fn the_default_is_one_daemon_with_a_volume_claim() {
    let objects = render("retention=30d,execPlugins={aws eks get-token}").await;
    let spec = &objects["StatefulSet"]["spec"];
    assert_eq!(spec["replicas"], 1);
    assert_eq!(spec["volumeClaimTemplates"][0]["metadata"]["name"], "state");
    assert!(spec["template"]["spec"]["affinity"].is_null());
    assert!(objects["Deployment"].is_null() && objects["PodDisruptionBudget"].is_null());
    let settings = text(&objects["ConfigMap"]["data"]["settings.toml"]);
    assert_contains_all(
        settings,
        &[r#"state = "/var/lib/fleetup/state""#, r#"retention = "30d""#, r#"exec_plugins = ["aws eks get-token"]"#],
    );
}

#[tokio::test]
async fn postgres_is_configured_from_secrets_and_needs_no_volume_claim() {
    let extra = "postgres.password.secret=login,postgres.ca.secret=trust,persistence.existingClaim=old";
    let objects = render(&format!("{POSTGRES},{extra}")).await;
    let spec = &objects["Deployment"]["spec"];
    assert_eq!(spec["strategy"]["rollingUpdate"], json!({"maxSurge": 1, "maxUnavailable": 0}));
    assert!(objects["StatefulSet"].is_null() && objects["PodDisruptionBudget"].is_null());
    assert!(!text(&objects["ConfigMap"]["data"]["settings.toml"]).contains("state ="));

    let pod = &spec["template"]["spec"];
    for variable in [
        json!({"name": "FLEETUP_STATE", "valueFrom": {"secretKeyRef": {"name": "db", "key": "url"}}}),
        json!({"name": "PGPASSWORD", "valueFrom": {"secretKeyRef": {"name": "login", "key": "password"}}}),
        json!({"name": "PGSSLMODE", "value": "verify-full"}),
        json!({"name": "PGSSLROOTCERT", "value": "/etc/fleetup/postgres/ca.crt"}),
    ] {
        assert!(items(&pod["containers"][0]["env"]).any(|found| *found == variable), "{variable} is not in {pod}");
    }
    let ca = json!({"name": "trust", "items": [{"key": "ca.crt", "path": "postgres/ca.crt"}]});
    assert!(items(&pod["volumes"][0]["projected"]["sources"]).any(|source| source["secret"] == ca), "{pod}");
    assert!(items(&pod["volumes"]).all(|volume| volume["name"] != "state"), "{pod}");
}

#[tokio::test]
async fn replicas_get_anti_affinity_a_disruption_budget_and_per_pod_scraping() {
    let objects = render(&format!("{POSTGRES},replicas=3,serviceMonitor.enabled=true")).await;
    let spec = &objects["Deployment"]["spec"];
    let budget = &objects["PodDisruptionBudget"]["spec"];
    assert_eq!(spec["replicas"], 3);
    assert_eq!(budget["maxUnavailable"], 1);
    assert_eq!(budget["selector"], spec["selector"]);
    let anti_affinity = &spec["template"]["spec"]["affinity"]["podAntiAffinity"];
    let term = &anti_affinity["preferredDuringSchedulingIgnoredDuringExecution"][0]["podAffinityTerm"];
    assert_eq!(term["labelSelector"], spec["selector"]);
    assert_contains_all(&objects["ServiceMonitor"], &["__meta_kubernetes_pod_name"]);

    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let customized =
        render(&format!("{POSTGRES},replicas=3,affinity.podAntiAffinity.{required}[0].topologyKey=zone")).await;
    let anti_affinity = &customized["Deployment"]["spec"]["template"]["spec"]["affinity"]["podAntiAffinity"];
    assert_eq!(*anti_affinity, json!({"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}));
}

#[tokio::test]
async fn values_that_cannot_work_are_refused() {
    let home = tempfile::tempdir().unwrap();
    for (values, reason) in [
        ("replicas=2", "more than one replica needs PostgreSQL"),
        ("postgres.url.secret=db", "name at least one in tokens"),
        ("postgres.ca.secret=trust", "need postgres.url.secret"),
        ("postgres.password.secret=login", "need postgres.url.secret"),
        ("postgres.url=postgres://db/fleetup", "want object"),
    ] {
        let mut helm = tokio::process::Command::new(programs::find("helm"));
        helm.current_dir(programs::ROOT).env_clear().env("HOME", home.path());
        let output = helm.args(["template", "fleetup", CHART, "--set", values]).output().await.unwrap();
        assert!(!output.status.success(), "{values}");
        assert_contains_all(String::from_utf8_lossy(&output.stderr), &[reason]);
    }
}
