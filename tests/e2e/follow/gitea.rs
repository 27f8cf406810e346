//! The sources `github`, `helm` and `image` on a real Gitea, which pages and asks for credentials.

use base64::{Engine, engine::general_purpose::STANDARD};
use reqwest::Method;
use serde_json::json;

use super::{following, planned_follow, simulated_fleet, wait_for_version};
use crate::support::{
    assert_contains_all,
    gitea::{GiteaUser, expect_success},
    helm::{self, Charts, HELM_4, HelmCli},
    member::{Backend, Member},
    registry::digest_of,
    test_env::{TestEnv, http_client},
};

#[tokio::test]
async fn releases_are_read_page_by_page_without_drafts_and_prereleases() {
    let user = GiteaUser::create().await;
    let repository = user.create_repository("cart").await;
    let publish = async |tag: &str, flag: &str| {
        let release = json!({"tag_name": tag, "target_commitish": "main", "name": tag, flag: true});
        user.call(Method::POST, &format!("{repository}/releases"), release).await;
    };
    // The highest version is published first, and so is on the last page.
    for (tag, flag) in [
        ("v1.10.0", ""),
        ("v1.1.0", ""),
        ("v1.2.0", ""),
        ("v1.3.0", ""),
        ("v1.11.0", "prerelease"),
        ("v1.12.0", "draft"),
    ] {
        publish(tag, flag).await;
    }
    let (env, member) =
        simulated_fleet(json!({"github": format!("{}/api/v1/{repository}", user.url), "prefix": "v"})).await;
    assert_contains_all(&planned_follow(&env, 1).await["error"], &["check the credentials"]);

    env.write("token", format!("{}\n", user.token));
    env.patch_rollout(json!({"follow": {"tokenFile": "token"}}));
    let daemon = env.start_daemon(&[]).await;
    let completed = wait_for_version(&daemon, "1.10.0 Completed").await;
    assert_eq!(completed["follow"][0]["passedOver"], json!([{"version": "1.11.0", "reason": "is a pre-release"}]));
    publish("v1.13.0", "").await;
    wait_for_version(&daemon, "1.13.0 Completed").await;
    assert_eq!(member.versions().await, ["1.13.0"; 3]);
    assert!(!(env.run_ok("state export").await + &env.read("daemon.log")).contains(&user.token));
}

#[tokio::test]
async fn a_chart_that_is_published_upgrades_its_release() {
    let user = GiteaUser::create().await;
    let charts = Charts::new(&["1.0.0", "1.1.0"]);
    let publish = async |version: &str| {
        let archive = std::fs::read(charts.package(version).await).unwrap();
        expect_success(
            user.request(Method::POST, &format!("api/packages/{}/helm/api/charts", user.name)).body(archive),
        )
        .await;
    };
    publish("1.0.0").await;
    let member = Member::empty(Backend::RealA, "one").await;
    let cli = HelmCli::new(HELM_4, &member);
    cli.install(&charts.path("1.0.0"), "").await;
    let repo = format!("{}/api/packages/{}/helm", user.url, user.name);
    let source = json!({"helm": {"repo": repo, "chart": "cart"}, "username": user.name, "passwordFile": "token"});
    let driver = helm::driver(&charts.path("{{ to }}"), json!({}));
    let env = TestEnv::new(&[&member], following(source, json!({"driver": driver})));
    env.write("token", &user.token);
    env.use_least_permissions(&member).await;
    let daemon = env.start_daemon(&[]).await;
    wait_for_version(&daemon, "1.0.0 Completed").await;
    publish("1.1.0").await;
    wait_for_version(&daemon, "1.1.0 Completed").await;
    assert_eq!(cli.history().await.last().unwrap(), "deployed cart-1.1.0");
}

#[tokio::test]
async fn tags_are_listed_with_a_token_from_dockers_credentials() {
    let user = GiteaUser::create().await;
    let config = json!({"os": "linux", "architecture": "amd64"}).to_string();
    let path = format!("v2/{}/cart", user.name);
    let as_user = |method, path: String| {
        http_client().request(method, format!("{}/{path}", user.url)).basic_auth(&user.name, Some(&user.token))
    };
    expect_success(
        as_user(Method::POST, format!("{path}/blobs/uploads/?digest={}", digest_of(&config))).body(config.clone()),
    )
    .await;
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let descriptor = json!({"mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest_of(&config), "size": config.len()});
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": descriptor, "layers": []});
    for tag in ["1.9.0", "1.10.0", "latest"] {
        let put = as_user(Method::PUT, format!("{path}/manifests/{tag}")).header("content-type", media_type);
        expect_success(put.body(manifest.to_string())).await;
    }
    let host = user.url.trim_start_matches("http://");
    let (mut env, _member) = simulated_fleet(json!({"image": format!("{host}/{}/cart", user.name)})).await;
    assert_contains_all(&planned_follow(&env, 1).await["error"], &["no credentials"]);
    let auth = STANDARD.encode(format!("{}:{}", user.name, user.token));
    env.write("config.json", json!({"auths": {host: {"auth": auth}}}).to_string());
    env.variables.push(("DOCKER_CONFIG", env.path("").display().to_string()));
    assert_eq!(planned_follow(&env, 0).await["chosen"], "1.10.0");
}
