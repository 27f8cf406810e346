//! Each kubeconfig goes to the real kubectl and to fleetup, against a real API server, and must fare the same with both.

mod proxies;
mod variants;

use std::{collections::BTreeSet, process::Stdio};

use fleetup::sim::workload;
use serde_json::{Value, json};

use self::variants::{SERVERS, Variants};
use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    plane::{ADMIN_TOKEN, ControlPlane, kubeconfig},
    programs,
    server::{HttpServer, json_response},
};

/// Gives `token` for the refresh token `good`.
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

async fn kubectl(lab: &TestEnv, config: &str, args: &str) -> Result<String, String> {
    // It writes a new ID token back, so it gets a copy.
    lab.write("for-kubectl", config);
    let mut command = tokio::process::Command::new(programs::find("kubectl"));
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", lab.path("")).stdin(Stdio::null());
    let command = command.arg("--kubeconfig").arg(lab.path("for-kubectl")).args(["--context", "one"]);
    let output = command.args(args.split(' ')).output().await.unwrap();
    let said = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(said(output.stdout)) } else { Err(said(output.stderr)) }
}

#[tokio::test]
async fn fleetup_gets_in_where_kubectl_does_and_nowhere_else() {
    let (lab, script) = (TestEnv::empty(), format!("{}/tests/kubeconfigs/certificates.sh", programs::ROOT));
    let made = tokio::process::Command::new(script).arg(lab.path("")).output().await.unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    let folder = lab.path("");
    let (at, names) = (folder.display(), BTreeSet::from(SERVERS.map(|(name, ..)| name)));
    let flags: Vec<_> =
        names.iter().map(|name| format!("--tls-sni-cert-key {at}{name}.crt,{at}{name}.key:{name}.test")).collect();
    let plane = ControlPlane::with_flags(&format!("{} --client-ca-file {at}ca.crt", flags.join(" "))).await;
    workload::namespace(&plane.admin_client(), "shop").await.unwrap();
    let set = workload::stateful_set("cart", "shop/cart:1.0.0", 1);
    workload::create::<k8s_openapi::api::apps::v1::StatefulSet>(&plane.admin_client(), "shop", set).await.unwrap();
    let admin = kubeconfig("one", &plane.cluster(), &json!({"token": ADMIN_TOKEN})).to_string();
    for command in [
        "create serviceaccount me",
        "create clusterrolebinding me --clusterrole cluster-admin --serviceaccount shop:me",
    ] {
        kubectl(&lab, &admin, &format!("-n shop {command}")).await.unwrap();
    }
    let token = kubectl(&lab, &admin, "-n shop create token me").await.unwrap().trim().to_owned();
    let (issuer, (proxy, _proxy)) = (issuer(token.clone()).await, proxies::start(plane.port).await);

    let mut variants = Variants { folder: &folder, cluster: plane.cluster(), all: Vec::new() };
    variants.clusters(&proxy);
    variants.users();
    variants.plugins();
    variants.sign_ins(&token, &issuer.url, &issuer.ca_pem);
    variants.files();
    let cluster = json!({"name": "one", "kubeconfig": "for-fleetup", "labels": {"namespace": "shop"}});
    lab.write("fleet.yaml", json!({"clusters": [cluster], "rollouts": [rollout("1.1.0", json!({}))]}).to_string());
    let mut differences = Vec::new();
    for (name, config, gets_in) in &variants.all {
        let theirs = kubectl(&lab, config, "get --raw /apis/apps/v1/namespaces/shop/statefulsets/cart").await;
        lab.write("for-fleetup", config);
        let planned = lab.run(&["plan", "-o", "json"]).await;
        let ours = upgrade(&serde_json::from_str(&planned.stdout).unwrap_or(Value::Null), "one");
        if theirs.is_ok() != *gets_in || (ours["from"] == "1.0.0") != *gets_in || ours.is_null() {
            let theirs = theirs.map(drop);
            differences.push(format!(
                "{name:.200}: {gets_in}, but kubectl: {theirs:?}; fleetup: {} {}",
                ours["message"], planned.stderr
            ));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
async fn a_bad_entry_hurts_only_its_own_cluster_and_is_named() {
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
    let lab = TestEnv::empty();
    lab.write("all", config.to_string());
    lab.write("fleet.yaml", json!({"clusters": clusters, "rollouts": [rollout("1.0.0", json!({}))]}).to_string());
    let plan = lab.run_json(&["plan"], 0).await;
    assert_eq!(phase_and_reason(&upgrade(&plan, "one")), "UpToDate");
    for (name, _, cause) in bad {
        assert_eq!(phase_and_reason(&upgrade(&plan, name)), "Pending Unreachable");
        assert_contains_all(&upgrade(&plan, name)["message"], &[cause]);
    }
}
