//! The kinds of credentials in a kubeconfig, and kubeconfigs that span several files.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    control_plane::{ADMIN_TOKEN, kubeconfig},
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

async fn up_to_date_member() -> Member {
    Member::running(Backend::RealA, "one", "1.0.0").await
}

fn env_for(member: &Member) -> TestEnv {
    TestEnv::new(&[member], rollout("1.0.0", json!({"deferAfter": "0s"})))
}

/// Installs an exec plugin that prints the file `credential`, and logs each of its runs in the file `runs`.
fn install_plugin(env: &TestEnv) {
    env.write("plugin", "#!/bin/sh\necho \"$GREETING $1\" >> runs\ncat credential\n");
    fs::set_permissions(env.path("plugin"), fs::Permissions::from_mode(0o755)).unwrap();
}

fn plugin_user() -> Value {
    let env = [json!({"name": "GREETING", "value": "hello"})];
    json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "./plugin", "args": ["there"], "env": env}})
}

fn write_credential(env: &TestEnv, status: Value) {
    env.write(
        "credential",
        json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status})
            .to_string(),
    );
}

#[tokio::test]
async fn client_certificates_token_files_and_exec_plugins_all_authenticate() {
    let mut member = up_to_date_member().await;
    let (certificate, key) = Backend::RealA.control_plane().await.admin_certificate();
    for user in [
        json!({"client-certificate": "user.crt", "client-key": "user.key"}),
        json!({"tokenFile": "token"}),
        plugin_user(),
    ] {
        member.user = user;
        let env = env_for(&member);
        env.write("user.crt", &certificate);
        env.write("user.key", &key);
        env.write("token", format!("{ADMIN_TOKEN}\n"));
        install_plugin(&env);
        write_credential(&env, json!({"clientCertificateData": certificate, "clientKeyData": key}));
        assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate", "{}", member.user);
    }
}

#[tokio::test]
async fn credentials_are_fetched_again_after_a_401_or_an_expiry_and_never_shown() {
    let mut member = up_to_date_member().await;
    member.user = plugin_user();
    let env = env_for(&member);
    install_plugin(&env);
    write_credential(&env, json!({"token": "revoked-secret"}));
    let daemon = env.start_daemon(&["--probe-interval", "200ms"]).await;
    assert_contains_all(&daemon.wait_for_upgrade("one", "Pending Unreachable").await["message"], &["401"]);

    write_credential(&env, json!({"token": ADMIN_TOKEN, "expirationTimestamp": "2020-01-01T00:00:00Z"}));
    daemon.wait_for_upgrade("one", "UpToDate").await;
    let runs = env.read("runs").lines().count();
    crate::support::wait_until(async || env.read("runs"), |now| now.lines().count() > runs).await;
    assert_eq!(env.read("runs").lines().next(), Some("hello there"));

    daemon.kill().await;
    let mut files: Vec<_> = fs::read_dir(env.path(".fleetup")).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.push(env.path("daemon.log"));
    assert!(files.iter().all(|file| !String::from_utf8_lossy(&fs::read(file).unwrap()).contains("-secret")));
}

#[tokio::test]
async fn a_context_may_be_spread_over_the_files_of_kubeconfig() {
    let member = up_to_date_member().await;
    let mut env = TestEnv::empty();
    let whole = kubeconfig("one", &member.cluster, &member.user);
    env.write("a", json!({"contexts": whole["contexts"], "users": whole["users"]}).to_string());
    env.write("b", kubeconfig("one", &member.cluster, &json!({"token": "loses-to-the-first-file"})).to_string());
    env.variables.push(("KUBECONFIG", "a:missing:b".into()));
    let cluster = json!({"name": "one", "labels": {"namespace": member.namespace}});
    env.write(
        "fleet.yaml",
        json!({"clusters": [cluster], "rollouts": [rollout("1.0.0", json!({"deferAfter": "0s"}))]}).to_string(),
    );
    assert_eq!(phase_and_reason(&upgrade(&env.run_once(0).await, "one")), "UpToDate");
}
