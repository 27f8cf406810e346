//! The files of the guide to a quarter's upgrade, with real Helm, a real registry and a real upgrade of the API server.

use std::{fs, os::unix::fs::PermissionsExt};

use fleetup::sim::remote::items;
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    control_plane::{self, ControlPlane},
    helm::{Charts, HELM_4, HelmCli},
    member::Member,
    programs::ROOT,
    registry::Registry,
    targets::rolling,
    test_env::TestEnv,
    wait_until,
};

/// The name, the installed version and the guide's version of each add-on.
const ADD_ONS: [(&str, &str, &str); 2] = [("cert-manager", "1.16.0", "1.17.2"), ("ingress-nginx", "4.11.0", "4.12.1")];
const PROGRAMS: [(&str, &str); 3] = [
    ("ticket", r#"echo "$*" >>steps; test "$1" = close || echo "$2/$3""#),
    ("smoke", r#"kubectl get deployment api --namespace shop && echo "smoke $1" >>steps"#),
    ("upgrade-kubernetes", r#"cd "$(cat "$1.folder")" && echo "kube-apiserver-$2" >program && kill -9 "$(cat pid)""#),
];

/// Installs the add-ons and the app. The app's member is the last.
async fn install(control_plane: &ControlPlane, name: &str, charts: &Charts, registry: &Registry) -> Vec<Member> {
    let mut members = Vec::new();
    for (add_on, installed, _) in ADD_ONS {
        let member = Member::on_control_plane(control_plane, name, add_on).await;
        HelmCli::new(HELM_4, &member).run(&["install", add_on, &charts.path(installed)]).await;
        members.push(member);
    }
    let shop = Member::on_control_plane(control_plane, name, "shop").await;
    for part in ["api", "worker"] {
        let mut deployment = rolling::workload(part, "2.0.0", None);
        deployment["metadata"]["labels"] = json!({"app.kubernetes.io/part-of": "shop"});
        deployment["spec"]["template"]["spec"]["containers"][0]["image"] =
            format!("{}/shop/{part}:2.0.0", registry.host()).into();
        shop.create("apis/apps/v1/deployments", deployment).await;
    }
    members.push(shop);
    members
}

#[tokio::test]
async fn each_cluster_takes_its_add_ons_then_kubernetes_then_the_app() {
    let charts = Charts::new(&[]);
    for (name, installed, wanted) in ADD_ONS {
        for version in [installed, wanted] {
            charts.write(version, &[("Chart.yaml", &format!("{{apiVersion: v2, name: {name}, version: {version}}}"))]);
        }
    }
    let repository = charts.serve(&ADD_ONS.map(|(_, _, wanted)| wanted)).await;
    let registry = Registry::start().await;
    let digest = registry.push("shop/api", "2.1.0").await;
    registry.push("shop/worker", "2.1.0").await;

    let mut env = TestEnv::empty();
    let mut clusters = Vec::new();
    for name in ["dev-1", "prod-1"] {
        let control_plane = ControlPlane::replaceable_with_controllers("1.33.4").await;
        let members = install(&control_plane, name, &charts, &registry).await;
        env.write(name, control_plane::kubeconfig(name, &members[0].cluster, &members[0].user).to_string());
        env.write(&format!("{name}.folder"), control_plane.folder.display().to_string());
        clusters.push((name, control_plane, members));
    }
    env.variables.push(("KUBECONFIG", format!("{}:{}", env.path("dev-1").display(), env.path("prod-1").display())));
    for (name, script) in PROGRAMS {
        env.write(name, format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(env.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    let guide = fs::read_to_string(format!("{ROOT}/docs/how-to/upgrade-a-quarter.md")).unwrap();
    let guide =
        guide.replace("https://charts.example.com", &repository.url).replace("registry.example.com", &registry.host());
    let files: Vec<_> = guide.split("```yaml\n").skip(1).map(|block| block.split("```").next().unwrap()).collect();
    env.write("backup-job.yaml", files[1]);
    env.write("fleet.yaml", files[0]);
    env.run_ok("check").await;
    let mut fleet: Value = serde_saphyr::from_str(&files[0].replace("soak: 1d", "soak: 1s")).unwrap();
    for rollout in fleet["rollouts"].as_array_mut().unwrap() {
        rollout["stableFor"] = "100ms".into();
    }
    // The clusters have no nodes.
    fleet["rollouts"][2]["driver"]["command"]["verify"] = "controlPlane".into();
    env.write("fleet.yaml", fleet.to_string());

    assert_contains_all(env.run_ok("plan").await, &["change Deployment cert-manager", &digest, "backup"]);
    assert_eq!(env.read("steps"), "");
    let daemon = env.start_daemon(&["--probe-interval", "2s"]).await;
    let wait_for_steps =
        async |count: usize| wait_until(async || env.read("steps"), |steps| steps.lines().count() >= count).await;
    // The canary finishes all four rollouts, while production waits for its approval after the add-ons.
    for count in 1..=13 {
        wait_for_steps(count).await;
    }
    assert_eq!(clusters[1].1.admin_client().apiserver_version().await.unwrap().git_version, "v1.33.4");
    env.run_ok("approve kubernetes --wave prod").await;
    let is_completed =
        |status: &Value| items(&status["rollouts"]).filter(|run| run["phase"] == "Completed").count() == 4;
    wait_until(async || daemon.status().await, is_completed).await;

    let steps = wait_for_steps(18).await;
    for (name, control_plane, members) in &clusters {
        let mut expected = Vec::new();
        for versions in ["1.16.0 to 1.17.2", "4.11.0 to 4.12.1", "1.33.4 to 1.34.3", "2.0.0 to 2.1.0"] {
            expected.extend([format!("open {name} {versions}"), format!("close {name}/{versions} succeeded")]);
        }
        expected.insert(7, format!("smoke {name}"));
        assert_eq!(steps.lines().filter(|line| line.contains(name)).collect::<Vec<_>>(), expected);
        assert_eq!(control_plane.admin_client().apiserver_version().await.unwrap().git_version, "v1.34.3");
        let shop = members.last().unwrap();
        assert_contains_all(shop.get("apis/apps/v1/deployments/api").await, &[&format!("shop/api:2.1.0@{digest}")]);
        assert_contains_all(shop.get("apis/batch/v1/jobs").await, &[&format!("{name}/2.0.0 to 2.1.0")]);
    }
}
