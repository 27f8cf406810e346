//! Real upgrades: the command replaces kube-apiserver with a later version, on the same etcd.

use fleetup::sim::{kinds, remote::JsonApi, workload};
use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    control_plane::{ADMIN_TOKEN, ControlPlane, kubeconfig},
    programs,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

const REPLACE_API_SERVER: &str =
    r#"cd "$(cat "$1.folder")" && echo "kube-apiserver-$2" >program && kill -9 "$(cat pid)""#;

/// An environment in which the daemon is a ServiceAccount with only the permissions that `rbac` prints.
async fn create_env(control_planes: &[(&str, &ControlPlane)], version: &str, settings: Value) -> TestEnv {
    let env = TestEnv::empty();
    let mut rollout = rollout(version, settings);
    let argv = ["sh", "-c", REPLACE_API_SERVER, "swap", "{{ cluster.name }}", "{{ to }}"];
    rollout["driver"] = json!({"command": {"upgrade": argv, "verify": "controlPlane"}});
    let clusters: Vec<_> = control_planes.iter().map(|(name, _)| json!({"name": name, "kubeconfig": name})).collect();
    env.write("fleet.yaml", json!({"clusters": clusters, "rollouts": [rollout]}).to_string());
    let connect = |name, control_plane: &ControlPlane, token: &str| {
        env.write(name, kubeconfig(name, &control_plane.cluster(), &json!({"token": token})).to_string())
    };
    for (name, control_plane) in control_planes {
        connect(name, control_plane, ADMIN_TOKEN);
    }
    let permissions = env.run_ok("rbac").await;
    for (name, control_plane) in control_planes {
        env.write(&format!("{name}.folder"), control_plane.folder.display().to_string());
        let flag = format!("--kubeconfig={}", env.path(name).display());
        programs::output("kubectl", &[&flag, "apply", "-f", "-"], &permissions).await;
        connect(
            name,
            control_plane,
            programs::output("kubectl", &[&flag, "-n", "kube-system", "create", "token", "fleetup"], "").await.trim(),
        );
    }
    env
}

#[tokio::test]
async fn control_planes_upgrade_from_1_32_to_1_34_in_waves_and_keep_their_data() {
    let (canary, prod) = tokio::join!(ControlPlane::replaceable("1.32.2"), ControlPlane::replaceable("1.32.2"));
    let config_maps =
        |control_plane: &ControlPlane| JsonApi::new(&control_plane.admin_client(), kinds::CONFIG_MAP, "shop");
    for control_plane in [&canary, &prod] {
        workload::namespace(&control_plane.admin_client(), "shop").await.unwrap();
        config_maps(control_plane).create("note", json!({"data": {"text": "written on 1.32.2"}})).await.unwrap();
    }
    let waves = json!([{"name": "canary", "selector": "name=canary"}, {"name": "prod"}]);
    let env = create_env(
        &[("canary", &canary), ("prod", &prod)],
        "1.34.3",
        json!({"via": ["1.32.3", "1.33.4"], "waves": waves}),
    )
    .await;
    assert_eq!(upgrade(&env.run_json(&["plan"], 0).await, "prod")["path"], json!(["1.32.3", "1.33.4", "1.34.3"]));

    let daemon = env.start_daemon(&[]).await;
    for hops in 1..=6 {
        let done = async || daemon.metric("upgrades_total", &["\"succeeded\""]).await;
        crate::support::wait_until(done, |done| *done >= Some(hops.into())).await;
    }
    daemon.wait_for_run("Completed").await;
    let hops = ["1.32.2 1.32.3 succeeded", "1.32.3 1.33.4 succeeded", "1.33.4 1.34.3 succeeded"];
    assert_eq!(env.attempts().await, [hops, hops].concat());
    for (stream, count) in [("stream=\"z\"", 2.0), ("stream=\"y\"", 4.0)] {
        assert_eq!(daemon.metric("upgrades_total", &[stream, "\"command\"", "\"succeeded\""]).await, Some(count));
    }
    for control_plane in [&canary, &prod] {
        assert_eq!(control_plane.admin_client().apiserver_version().await.unwrap().git_version, "v1.34.3");
        assert_eq!(config_maps(control_plane).get("note").await.unwrap()["data"]["text"], "written on 1.32.2");
    }
}

#[tokio::test]
async fn a_call_to_a_removed_api_blocks_the_hop_until_it_is_waived() {
    let control_plane = ControlPlane::replaceable("1.31.4").await;
    let env = create_env(&[("one", &control_plane)], "1.32.2", json!({})).await;
    assert_eq!(env.plan_blockers().await, "");
    let call = http::Request::get("/apis/flowcontrol.apiserver.k8s.io/v1beta3/flowschemas").body(Vec::new());
    control_plane.admin_client().request_text(call.unwrap()).await.unwrap();
    let api = "flowschemas.v1beta3.flowcontrol.apiserver.k8s.io";
    assert_contains_all(env.plan_blockers().await, &["Invalid: removedApis", api, "gone in 1.32"]);

    env.patch_rollout(json!({"waive": [{"finding": "removedApis", "only": ["another"], "reason": "not this one"}]}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(1).await, "one")), "Pending Invalid");
    env.patch_rollout(json!({"waive": [{"finding": "removedApis", "only": [api], "reason": "the caller is retired"}]}));
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "Upgraded");
    assert_contains_all(env.events("Warning").await.concat(), &["the caller is retired", api]);
    let report = env.run_json(&["report", "--since", "1h"], 0).await;
    assert_contains_all(&report["attempts"][0]["grounds"]["waivers"][0], &["the caller is retired", api]);
    assert_eq!(control_plane.admin_client().apiserver_version().await.unwrap().git_version, "v1.32.2");
}
