//! Real upgrades: the command replaces kube-apiserver with a later one, on the same etcd.

use fleetup::sim::{kinds, remote::JsonApi, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    plane::{ADMIN_TOKEN, ControlPlane, kubeconfig},
    programs,
};

const SWAP: &str = r#"cd "$(cat "$1.folder")" && echo "kube-apiserver-$2" >program && kill -9 "$(cat pid)""#;

/// As a ServiceAccount that has only what `rbac` prints.
async fn lab(planes: &[(&str, &ControlPlane)], version: &str, settings: Value) -> TestEnv {
    let (lab, mut rollout) = (TestEnv::empty(), rollout(version, settings));
    let argv = ["sh", "-c", SWAP, "swap", "{{ cluster.name }}", "{{ to }}"];
    rollout["driver"] = json!({"command": {"upgrade": argv, "verify": "controlPlane"}});
    let clusters: Vec<_> = planes.iter().map(|(name, _)| json!({"name": name, "kubeconfig": name})).collect();
    lab.write("fleet.yaml", json!({"clusters": clusters, "rollouts": [rollout]}).to_string());
    let connect = |name, plane: &ControlPlane, token: &str| {
        lab.write(name, kubeconfig(name, &plane.cluster(), &json!({"token": token})).to_string())
    };
    planes.iter().for_each(|(name, plane)| connect(name, plane, ADMIN_TOKEN));
    let permissions = lab.run_ok("rbac").await;
    for (name, plane) in planes {
        lab.write(&format!("{name}.folder"), plane.folder.display().to_string());
        let flag = format!("--kubeconfig={}", lab.path(name).display());
        programs::output("kubectl", &[&flag, "apply", "-f", "-"], &permissions).await;
        connect(
            name,
            plane,
            programs::output("kubectl", &[&flag, "-n", "kube-system", "create", "token", "fleetup"], "").await.trim(),
        );
    }
    lab
}

#[tokio::test]
async fn control_planes_climb_from_1_32_to_1_34_in_waves_and_keep_their_data() {
    let (canary, prod) = tokio::join!(ControlPlane::replaceable("1.32.2"), ControlPlane::replaceable("1.32.2"));
    let notes = |plane: &ControlPlane| JsonApi::new(&plane.admin_client(), kinds::CONFIG_MAP, "shop");
    for plane in [&canary, &prod] {
        workload::namespace(&plane.admin_client(), "shop").await.unwrap();
        notes(plane).create("note", json!({"data": {"text": "written on 1.32.2"}})).await.unwrap();
    }
    let waves = json!([{"name": "canary", "selector": "name=canary"}, {"name": "prod"}]);
    let lab =
        lab(&[("canary", &canary), ("prod", &prod)], "1.34.3", json!({"via": ["1.32.3", "1.33.4"], "waves": waves}))
            .await;
    assert_eq!(upgrade(&lab.run_json(&["plan"], 0).await, "prod")["path"], json!(["1.32.3", "1.33.4", "1.34.3"]));

    let daemon = lab.start_daemon(&[]).await;
    for hops in 1..=6 {
        let done = async || daemon.metric("upgrades_total", &["\"succeeded\""]).await;
        crate::support::wait_until(done, |done| *done >= Some(hops.into())).await;
    }
    daemon.wait_for_run("Completed").await;
    let hops = ["1.32.2 1.32.3 succeeded", "1.32.3 1.33.4 succeeded", "1.33.4 1.34.3 succeeded"];
    assert_eq!(lab.attempts().await, [hops, hops].concat());
    for (stream, count) in [("stream=\"z\"", 2.0), ("stream=\"y\"", 4.0)] {
        assert_eq!(daemon.metric("upgrades_total", &[stream, "\"command\"", "\"succeeded\""]).await, Some(count));
    }
    for plane in [&canary, &prod] {
        assert_eq!(plane.admin_client().apiserver_version().await.unwrap().git_version, "v1.34.3");
        assert_eq!(notes(plane).get("note").await.unwrap()["data"]["text"], "written on 1.32.2");
    }
}

#[tokio::test]
async fn a_call_to_a_removed_api_blocks_the_hop_until_it_is_waived() {
    let plane = ControlPlane::replaceable("1.31.4").await;
    let lab = lab(&[("one", &plane)], "1.32.2", json!({})).await;
    assert_eq!(lab.plan_blockers().await, "");
    let call = http::Request::get("/apis/flowcontrol.apiserver.k8s.io/v1beta3/flowschemas").body(Vec::new());
    plane.admin_client().request_text(call.unwrap()).await.unwrap();
    let api = "flowschemas.v1beta3.flowcontrol.apiserver.k8s.io";
    assert_contains_all(lab.plan_blockers().await, &["Invalid: removedApis", api, "gone in 1.32"]);

    lab.patch_rollout(json!({"waive": [{"finding": "removedApis", "only": ["another"], "reason": "not this one"}]}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(1).await, "one")), "Pending Invalid");
    lab.patch_rollout(json!({"waive": [{"finding": "removedApis", "only": [api], "reason": "the caller is retired"}]}));
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(lab.events("Warning").await.concat(), &["the caller is retired", api]);
    assert_eq!(plane.admin_client().apiserver_version().await.unwrap().git_version, "v1.32.2");
}
