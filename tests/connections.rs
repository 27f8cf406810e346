//! The ways in which a kubeconfig leads to a cluster.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, rollout, upgrade},
    member::{Backend, Member},
    plane::{ADMIN_TOKEN, kubeconfig},
};

async fn up_to_date() -> Member {
    Member::running(Backend::RealA, "one", "1.0.0").await
}

fn lab_for(member: &Member) -> TestEnv {
    TestEnv::new(&[member], rollout("1.0.0", json!({"deferAfter": "0s"})))
}

/// Prints the file `credential`, and counts its runs.
fn install_plugin(lab: &TestEnv) {
    lab.write("plugin", "#!/bin/sh\necho \"$GREETING $1\" >> runs\ncat credential\n");
    fs::set_permissions(lab.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
}

fn plugin_user() -> Value {
    let env = [json!({"name": "GREETING", "value": "hello"})];
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": ["there"], "env": env}})
}

fn issue(lab: &TestEnv, status: Value) {
    lab.write(
        "credential",
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
            .to_string(),
    );
}

#[tokio::test]
async fn certificates_token_files_and_plugins_all_get_in() {
    let mut member = up_to_date().await;
    let (certificate, key) = Backend::RealA.control_plane().await.admin_certificate();
    for user in [
        json!({"client-certificate": "user.crt", "client-key": "user.key"}),
        json!({"tokenFile": "token"}),
        plugin_user(),
    ] {
        member.user = user;
        let lab = lab_for(&member);
        lab.write("user.crt", &certificate);
        lab.write("user.key", &key);
        lab.write("token", format!("{ADMIN_TOKEN}\n"));
        install_plugin(&lab);
        issue(&lab, json!({"clientCertificateData": certificate, "clientKeyData": key}));
        assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "UpToDate", "{}", member.user);
    }
}

#[tokio::test]
async fn credentials_are_fetched_again_after_a_401_or_an_expiry_and_never_shown() {
    let mut member = up_to_date().await;
    member.user = plugin_user();
    let lab = lab_for(&member);
    install_plugin(&lab);
    issue(&lab, json!({"token": "revoked-secret"}));
    let daemon = lab.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending Unreachable").await["message"], &["401"]);

    issue(&lab, json!({"token": ADMIN_TOKEN, "expirationTimestamp": "2020-01-01T00:00:00Z"}));
    daemon.wait_for_upgrade("one", "UpToDate").await;
    let runs = lab.read("runs").lines().count();
    crate::support::wait_until(async || lab.read("runs"), |now| now.lines().count() > runs).await;
    assert_eq!(lab.read("runs").lines().next(), Some("hello there"));

    daemon.kill().await;
    let mut files: Vec<_> = fs::read_dir(lab.path(".fleetup")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.push(lab.path("daemon.log"));
    assert!(files.iter().all(|file| !String::from_utf8_lossy(&fs::read(file).unwrap()).contains("-secret")));
}

#[tokio::test]
async fn a_context_may_be_spread_over_the_files_of_kubeconfig() {
    let member = up_to_date().await;
    let mut lab = TestEnv::empty();
    let whole = kubeconfig("one", &member.cluster, &member.user);
    lab.write("a", json!({"contexts": whole["contexts"], "users": whole["users"]}).to_string());
    lab.write("b", kubeconfig("one", &member.cluster, &json!({"token": "loses-to-the-first-file"})).to_string());
    lab.variables.push(("KUBECONFIG", "a:missing:b".into()));
    let cluster = json!({"name": "one", "labels": {"namespace": member.namespace}});
    lab.write(
        "fleet.yaml",
        json!({"clusters": [cluster], "rollouts": [rollout("1.0.0", json!({"deferAfter": "0s"}))]}).to_string(),
    );
    assert_eq!(phase_and_reason(&upgrade(&lab.run_once(0).await, "one")), "UpToDate");
}
