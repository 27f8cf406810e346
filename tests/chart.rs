//! The Helm chart's output, on a real API server.

use fleetup::sim::{
    kinds::{self, Kind},
    remote::text,
};

use crate::support::{
    assert_mentions, crds,
    lab::Lab,
    member::{Backend, Member},
    programs,
};

const CHART: &str = "deploy/helm/fleetup";
const MONITORING: [&Kind; 2] = [
    &kinds::namespaced("monitoring.coreos.com/v1", "servicemonitors", "ServiceMonitor"),
    &kinds::namespaced("monitoring.coreos.com/v1", "prometheusrules", "PrometheusRule"),
];

#[tokio::test]
async fn the_chart_lints_and_a_server_takes_it_and_its_fleet_file_is_valid() {
    crds::install(&Backend::Bare.plane().await.admin(), &MONITORING, &[]).await;
    for (values, expected) in [
        ("values.yaml", &["statefulset.apps/", "service/"][..]),
        ("ci/full-values.yaml", &["servicemonitor.", "prometheusrule.", "ingress.", "networkpolicy."]),
    ] {
        let (member, values) = (Member::empty(Backend::Bare, "chart").await, format!("{CHART}/{values}"));
        let namespace = member.namespace.as_str();
        programs::output("helm", &["lint", "--strict", CHART, "-f", &values], "").await;
        let rendered =
            programs::output("helm", &["template", "fleetup", CHART, "-n", namespace, "-f", &values], "").await;
        // The server then warns of a pod template that breaks the standard.
        member.kubectl(&["label", "namespace", namespace, "pod-security.kubernetes.io/warn=restricted"], "").await;
        let applied = member.kubectl(&["apply", "--server-side", "--warnings-as-errors", "-f", "-"], &rendered).await;
        assert_mentions(applied, expected);

        let lab = Lab::empty();
        for (name, content) in member.get("api/v1/configmaps/fleetup").await["data"].as_object().unwrap() {
            lab.write(name, text(content));
        }
        lab.json(&["check"], 0).await;
    }
}
