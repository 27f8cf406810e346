//! The registry client, seen through `plan`: media types, credentials, TLS, redirects and odd answers.

use std::{
    fs::{self, Permissions},
    future::ready,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use http::{Request, Response};
use serde_json::{Value, json};

use super::{CART, member_on, pinned_images, pinned_rollout};
use crate::support::{
    assert_contains_all,
    http_server::{HttpServer, json_response},
    member::Member,
    registry::{DOCKER, IDENTITY_TOKEN, OCI, PASSWORD, Registry, USER, digest_of},
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

const MANIFEST: &str = r#"{"schemaVersion": 2, "layers": []}"#;

/// A fleet of one cluster, whose target is to get 1.1.0 from the registry at `host`.
async fn fleet_on(host: &str) -> (TestEnv, Member) {
    let member = member_on("one", host).await;
    (TestEnv::new(&[&member], pinned_rollout("1.1.0", json!({}))), member)
}

/// The digest that `plan` finds, or else the reason and the message of its blocker.
async fn look_up(env: &TestEnv) -> String {
    let output = env.run(&["plan", "-o", "json"]).await;
    for secret in [PASSWORD, IDENTITY_TOKEN] {
        assert!(!output.stdout.contains(secret) && !output.stderr.contains(secret));
    }
    let plan: Value = serde_json::from_str(&output.stdout).expect(&output.stderr);
    match pinned_images(&plan).first() {
        Some(image) => image.split_once('@').unwrap().1.to_owned(),
        None => upgrade(&plan, "one")["blockers"][0].to_string(),
    }
}

fn write_docker_config(env: &TestEnv, config: Value) {
    fs::create_dir_all(env.path(".docker")).unwrap();
    env.write(".docker/config.json", config.to_string());
}

fn log_in(env: &TestEnv, host: &str, password: &str) {
    write_docker_config(env, json!({"auths": {host: {"auth": STANDARD.encode(format!("{USER}:{password}"))}}}));
}

/// Installs `docker-credential-test`. It records its arguments and its input in the file `asked`, then runs `script`.
fn install_helper(env: &mut TestEnv, script: &str) {
    env.write("docker-credential-test", format!("#!/bin/sh\necho \"$* $(cat)\" >asked\n{script}\n"));
    fs::set_permissions(env.path("docker-credential-test"), Permissions::from_mode(0o755)).unwrap();
    env.variables.push(("PATH", format!("{}:{}", env.path("").display(), std::env::var("PATH").unwrap())));
}

async fn stand_in(
    respond: impl Fn(Request<String>) -> Response<String> + Send + Sync + 'static,
) -> (HttpServer, String) {
    let server = HttpServer::start(false, move |request| ready(respond(request))).await;
    let host = server.url.trim_start_matches("http://").to_owned();
    (server, host)
}

fn response(status: u16, header: (&str, &str), body: &str) -> Response<String> {
    Response::builder().status(status).header(header.0, header.1).body(body.to_owned()).unwrap()
}

#[tokio::test]
async fn the_digest_is_that_of_the_index_or_manifest_in_each_media_type() {
    let registry = Registry::start().await;
    let (env, _member) = fleet_on(&registry.host()).await;
    for types in [OCI, DOCKER] {
        let index = registry.push_index(CART, "1.1.0", types).await;
        assert_eq!(look_up(&env).await, index);
        let manifest = registry.push_manifest(CART, "1.1.0", types).await;
        assert_eq!(look_up(&env).await, manifest);
    }
    assert_eq!(registry.requests(), ["HEAD /v2/shop/cart/manifests/1.1.0"; 4]);
}

#[tokio::test]
async fn a_password_comes_from_dockers_configuration_and_is_never_stored() {
    let open = Registry::start().await;
    let digest = open.push(CART, "1.1.0").await;
    let registry = open.copy_with_password().await;
    let host = registry.host();
    let (mut env, member) = fleet_on(&host).await;
    log_in(&env, &open.host(), PASSWORD);
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "401 Unauthorized", "no credentials"]);
    env.write(".docker/config.json", format!("{{\"auths\": \"{PASSWORD}\"}}"));
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "config.json is not a valid Docker configuration"]);

    log_in(&env, &host, "wrong");
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    let refused = daemon.wait_for_upgrade("one", "Pending DigestUnknown").await;
    assert_contains_all(&refused["message"], &["401 Unauthorized", "the credentials from", ".docker/config.json"]);
    member.assert_untouched().await;
    log_in(&env, &host, PASSWORD);
    daemon.wait_for_run("Completed").await;
    daemon.kill().await;
    env.run_ok("state export export.jsonl").await;
    let stored = env.read("export.jsonl") + &env.read("daemon.log");
    assert!(stored.contains(&digest));
    assert!(!stored.contains(PASSWORD) && !stored.contains(&STANDARD.encode(format!("{USER}:{PASSWORD}"))));

    fs::remove_dir_all(env.path(".fleetup")).unwrap();
    fs::rename(env.path(".docker"), env.path("elsewhere")).unwrap();
    env.variables.push(("DOCKER_CONFIG", env.path("elsewhere").display().to_string()));
    assert_eq!(look_up(&env).await, digest);
}

#[tokio::test]
async fn a_token_is_fetched_anonymously_with_a_password_or_with_an_identity_token() {
    let open = Registry::start().await;
    let private = open.push(CART, "1.1.0").await;
    let public = open.push("public/cart", "1.1.0").await;
    let registry = open.copy_with_tokens().await;
    let host = registry.host();
    let (env, _member) = fleet_on(&host).await;
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "no credentials", "check the repository's name"]);
    log_in(&env, &host, "wrong");
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "401 Unauthorized", "the credentials from"]);
    log_in(&env, &host, PASSWORD);
    assert_eq!(look_up(&env).await, private);
    write_docker_config(&env, json!({"auths": {format!("https://{host}/v1/"): {"identitytoken": IDENTITY_TOKEN}}}));
    assert_eq!(look_up(&env).await, private);

    write_docker_config(&env, json!({}));
    env.patch_rollout(json!({"driver": {"statefulSet": {"repository": format!("{host}/public/cart")}}}));
    assert_eq!(look_up(&env).await, public);
    env.patch_rollout(json!({"version": "1.2.0"}));
    assert_contains_all(look_up(&env).await, &["Invalid", "public/cart:1.2.0 does not exist"]);
}

#[tokio::test]
async fn a_credential_helper_is_asked_for_the_registry_and_its_failure_is_quoted() {
    let open = Registry::start().await;
    let digest = open.push(CART, "1.1.0").await;
    let registry = open.copy_with_tokens().await;
    let host = registry.host();
    let (mut env, _member) = fleet_on(&host).await;
    write_docker_config(&env, json!({"credsStore": "absent"}));
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "cannot run", "docker-credential-absent"]);

    write_docker_config(&env, json!({"credsStore": "absent", "credHelpers": {&host: "test"}}));
    let answer = |user, secret| format!("echo '{}'", json!({"Username": user, "Secret": secret}));
    for (script, expected) in [
        (answer(USER, PASSWORD), digest.as_str()),
        (answer("<token>", IDENTITY_TOKEN), &digest),
        (answer(USER, "wrong"), "the credentials from docker-credential-test"),
        ("echo credentials not found in native keychain; exit 1".into(), "no credentials"),
        ("echo the session has expired; exit 1".into(), "the session has expired"),
        (format!("{}; echo cannot renew {PASSWORD} >&2; exit 1", answer(USER, PASSWORD)), "cannot renew [hidden]"),
        (format!("echo {PASSWORD}"), "did not print JSON"),
    ] {
        install_helper(&mut env, &script);
        assert_contains_all(look_up(&env).await, &[expected]);
        assert_eq!(env.read("asked"), format!("get {host}\n"));
    }
}

#[tokio::test]
async fn a_private_certificate_authority_is_trusted_through_ssl_cert_file() {
    let open = Registry::start().await;
    let digest = open.push(CART, "1.1.0").await;
    let (registry, authority) = open.copy_with_tls().await;
    let (mut env, _member) = fleet_on(&registry.host()).await;
    assert_contains_all(look_up(&env).await, &["DigestUnknown", "certificate"]);
    env.write("ca.pem", authority);
    env.variables.push(("SSL_CERT_FILE", env.path("ca.pem").display().to_string()));
    assert_eq!(look_up(&env).await, digest);
}

#[tokio::test]
async fn the_manifest_is_hashed_if_head_gives_no_digest_and_a_login_page_is_not() {
    for (head_status, body, expected) in [
        (200, MANIFEST, digest_of(MANIFEST)),
        (405, MANIFEST, digest_of(MANIFEST)),
        (200, "<html>Sign in</html>", "not an image manifest".into()),
        (503, MANIFEST, "answers 503 Service Unavailable".into()),
    ] {
        let (_server, host) = stand_in(move |request| {
            let status = if request.method() == "HEAD" { head_status } else { 200 };
            response(status, ("docker-content-digest", "sha256:short"), body)
        })
        .await;
        let (env, _member) = fleet_on(&host).await;
        assert_contains_all(look_up(&env).await, &[&expected]);
    }
}

#[tokio::test]
async fn a_server_that_the_registry_redirects_to_gets_neither_its_token_nor_its_password() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let record = seen.clone();
    let (storage, _) = stand_in(move |request| {
        let authorization = request.headers().get("authorization").map(|value| value.to_str().unwrap().to_owned());
        record.lock().unwrap().extend(authorization.clone());
        match (request.uri().path(), authorization) {
            ("/token", _) => json_response(200, &json!({"token": "for-storage"})),
            (_, None) => response(401, ("www-authenticate", r#"Bearer realm="/token""#), ""),
            (_, Some(_)) => response(200, ("content-type", "application/json"), MANIFEST),
        }
    })
    .await;
    let target = format!("{}/manifest", storage.url);
    let (_registry, host) = stand_in(move |request| match request.headers().get("authorization") {
        Some(_) if request.uri().path() == "/token" => json_response(200, &json!({"token": "for-registry"})),
        Some(token) if token == "Bearer for-registry" => response(307, ("location", &target), ""),
        Some(_) | None => response(401, ("www-authenticate", r#"Bearer realm="/token""#), ""),
    })
    .await;
    let (env, _member) = fleet_on(&host).await;
    log_in(&env, &host, PASSWORD);
    assert_eq!(look_up(&env).await, digest_of(MANIFEST));
    assert_eq!(*seen.lock().unwrap(), ["Bearer for-storage"; 2]);
}

#[tokio::test]
async fn a_rate_limited_registry_is_left_alone_for_as_long_as_it_asks() {
    let times = Arc::new(Mutex::new(Vec::new()));
    let record = times.clone();
    let (_server, host) = stand_in(move |_| {
        record.lock().unwrap().push(std::time::Instant::now());
        response(429, ("retry-after", "4"), "")
    })
    .await;
    let (env, member) = fleet_on(&host).await;
    let daemon = env.start_daemon(&["--probe-interval", "500ms"]).await;
    let times = wait_until(async || times.lock().unwrap().clone(), |times| times.len() >= 2).await;
    assert!((times[1] - times[0]).as_secs() >= 4);
    let waiting = upgrade(&daemon.status().await, "one");
    assert_eq!(phase_and_reason(&waiting), "Pending DigestUnknown");
    assert_contains_all(&waiting["message"], &["429 Too Many Requests"]);
    member.assert_untouched().await;
}
