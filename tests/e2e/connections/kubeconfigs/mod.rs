//! Gives each kubeconfig to the real kubectl and to fleetup, against a real API server, and requires the same outcome.

mod proxies;
mod variants;

use std::{collections::BTreeSet, process::Stdio};

use fleetup::sim::workload;
use serde_json::{Value, json};

use self::variants::{SERVERS, Variants};
use crate::support::{
    assert_contains_all,
    control_plane::{ADMIN_TOKEN, ControlPlane, kubeconfig},
    http_server::{HttpServer, json_response},
    member::{Backend, Member},
    programs,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

/// Starts an OIDC issuer that returns `token` for the refresh token `good`.
async fn issuer(token: String) -> HttpServer {
    HttpServer::start(true, move |request| {
        let endpoint = format!("https://{}/token", request.headers()["host"].to_str().unwrap());
        std::future::ready(match request.uri().path() {
            "/.well-known/openid-configuration" => json_response(200, &json!({"token_endpoint": endpoint})),
            _ if request.body().contains("refresh_token=good") => {
                json_response(200, &json!({"access_token": "unused", "token_type": "Bearer", "id_token": token}))
            }
            _ => json_response(400, &json!({"error": "invalid_grant"})),
        })
    })
    .await
}

async fn kubectl(env: &TestEnv, config: &str, args: &str) -> Result<String, String> {
    // kubectl writes a refreshed ID token back into the kubeconfig, so kubectl gets a copy.
    env.write("for-kubectl", config);
    let mut command = tokio::process::Command::new(programs::find("kubectl"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", env.path("")).stdin(Stdio::null());
    let command = command.arg("--kubeconfig").arg(env.path("for-kubectl")).args(["--context", "one"]);
    let output = command.args(args.split(' ')).output().await.unwrap();
    let to_text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(to_text(output.stdout)) } else { Err(to_text(output.stderr)) }
}

#[tokio::test]
async fn fleetup_accepts_exactly_the_kubeconfigs_that_kubectl_accepts() {
    let env = TestEnv::empty();
    let script = format!("{}/tests/e2e/connections/kubeconfigs/certificates.sh", programs::ROOT);
    let generated = tokio::process::Command::new(script).arg(env.path("")).output().await.unwrap();
    assert!(generated.status.success(), "{}", String::from_utf8_lossy(&generated.stderr));
    let folder = env.path("");
    let prefix = folder.display();
    let names = BTreeSet::from(SERVERS.map(|(name, ..)| name));
    let flags: Vec<_> = names
        .iter()
        .map(|name| format!("--tls-sni-cert-key {prefix}{name}.crt,{prefix}{name}.key:{name}.test"))
        .collect();
    let control_plane = ControlPlane::with_flags(&format!("{} --client-ca-file {prefix}ca.crt", flags.join(" "))).await;
    workload::namespace(&control_plane.admin_client(), "shop").await.unwrap();
    let set = workload::stateful_set("cart", "shop/cart:1.0.0", 1);
    workload::create::<k8s_openapi::api::apps::v1::StatefulSet>(&control_plane.admin_client(), "shop", set)
        .await
        .unwrap();
    let admin = kubeconfig("one", &control_plane.cluster(), &json!({"token": ADMIN_TOKEN})).to_string();
    for command in [
        "create serviceaccount me",
        "create clusterrolebinding me --clusterrole cluster-admin --serviceaccount shop:me",
    ] {
        kubectl(&env, &admin, &format!("-n shop {command}")).await.unwrap();
    }
    let token = kubectl(&env, &admin, "-n shop create token me").await.unwrap().trim().to_owned();
    let issuer = issuer(token.clone()).await;
    let (proxy, _proxy) = proxies::start(control_plane.port).await;

    let mut variants = Variants { folder: &folder, cluster: control_plane.cluster(), all: Vec::new() };
    variants.clusters(&proxy);
    variants.users();
    variants.plugins();
    variants.sign_ins(&token, &issuer.url, &issuer.ca_pem);
    variants.files();
    let cluster = json!({"name": "one", "kubeconfig": "for-fleetup", "labels": {"namespace": "shop"}});
    env.write("fleet.yaml", json!({"clusters": [cluster], "rollouts": [rollout("1.1.0", json!({}))]}).to_string());
    let mut differences = Vec::new();
    for (name, config, is_accepted) in &variants.all {
        let kubectl_result = kubectl(&env, config, "get --raw /apis/apps/v1/namespaces/shop/statefulsets/cart").await;
        env.write("for-fleetup", config);
        let planned = env.run(&["plan", "-o", "json"]).await;
        let fleetup_result = upgrade(&serde_json::from_str(&planned.stdout).unwrap_or(Value::Null), "one");
        if kubectl_result.is_ok() != *is_accepted
            || (fleetup_result["from"] == "1.0.0") != *is_accepted
            || fleetup_result.is_null()
        {
            let kubectl_result = kubectl_result.map(drop);
            differences.push(format!(
                "{name:.200}: {is_accepted}, but kubectl: {kubectl_result:?}; fleetup: {} {}",
                fleetup_result["message"], planned.stderr
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn an_invalid_kubeconfig_entry_is_reported_and_affects_only_its_own_cluster() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let mut config = kubeconfig("one", &member.cluster, &member.user);
    let mut clusters = vec![json!({"name": "one", "kubeconfig": "all", "labels": {"namespace": member.namespace}})];
    let bad = [
        ("newline", json!({"token": "secret\n"}), "newline"),
        ("number", json!({"token": 7}), "wrong type"),
        ("garbled", json!({"client-certificate-data": "!", "client-key-data": "!"}), "not base64"),
    ];
    for (name, user, _) in &bad {
        config["users"].as_array_mut().unwrap().push(json!({"name": name, "user": user}));
        config["contexts"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": name, "context": {"cluster": "one", "user": name}}));
        clusters.push(json!({"name": name, "kubeconfig": "all", "labels": {"namespace": name}}));
    }
    let env = TestEnv::empty();
    env.write("all", config.to_string());
    env.write("fleet.yaml", json!({"clusters": clusters, "rollouts": [rollout("1.0.0", json!({}))]}).to_string());
    let plan = env.run_json(&["plan"], 0).await;
    assert_eq!(phase_and_reason(&upgrade(&plan, "one")), "UpToDate");
    for (name, _, cause) in bad {
        assert_eq!(phase_and_reason(&upgrade(&plan, name)), "Pending Unreachable");
        assert_contains_all(&upgrade(&plan, name)["message"], &[cause]);
    }
}
