//! Which tokens and sign-ins the daemon accepts, and for how long.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use reqwest::Method;
use serde_json::{Value, json};

use super::{Credential, SharedFleet, client, cookie, location, token};
use crate::support::{
    assert_contains_all,
    issuer::{CLIENT_ID, Issuer},
    member::{Backend, Member},
    postgres::Database,
    wait_until,
};

async fn whoami(fleet: &SharedFleet, credential: &Credential) -> (u16, String) {
    fleet.call(credential, Method::GET, "/api/v1/whoami", &Value::Null).await
}

#[tokio::test]
async fn a_token_that_is_wrong_in_any_way_is_refused_with_the_cause() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    let with = |mut claims: Value| {
        claims["repository_id"] = json!("7");
        fleet.issuer.token(&claims)
    };
    let good = with(json!({}));
    let payload = good.split('.').nth(1).unwrap();
    let claims: Value = serde_json::from_slice(&URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
    let shared_secret = jsonwebtoken::EncodingKey::from_secret(&[7; 64]).unwrap();
    for (token, status, cause) in [
        (good.clone(), 200, "operator of the rollouts shop-*"),
        (with(json!({"exp": 1000})), 401, "has expired"),
        (with(json!({"nbf": 99_999_999_999_u64})), 401, "not valid yet"),
        (with(json!({"aud": CLIENT_ID})), 401, "not for the audience"),
        (with(json!({"iss": "https://other.example.com"})), 401, "have no issuer"),
        (with(json!({"aud": null})), 401, "lacks the claim aud"),
        (with(json!({"exp": null})), 401, "lacks the claim exp"),
        (with(json!({"sub": null})), 401, "lacks the claim sub"),
        (with(json!({"iss": null})), 401, "needs a sign-in or a valid token"),
        (format!("{}.{payload}.", URL_SAFE_NO_PAD.encode(r#"{"alg":"none"}"#)), 401, "not signed"),
        (jsonwebtoken::encode(&jsonwebtoken::Header::default(), &claims, &shared_secret).unwrap(), 401, "not signed"),
        (Issuer::start().await.token(&claims), 401, "not signed by a key of its issuer"),
        (fleet.issuer.token(&json!({})), 403, "lacks the claim repository_id"),
        (fleet.issuer.token(&json!({"repository_id": "77"})), 403, "no grant matches the claim repository_id (77)"),
    ] {
        let answer = whoami(&fleet, &Credential::Bearer(token)).await;
        assert!(answer.0 == status && answer.1.contains(cause), "{cause}: {answer:?}");
    }
}

#[tokio::test]
async fn a_service_account_of_a_real_api_server_can_approve() {
    let fleet = SharedFleet::new(json!(true)).await;
    let member = Member::empty(Backend::StandIn, "issuer").await;
    member.kubectl(&["create", "serviceaccount", "deployer"], "").await;
    let issue = async |audience: &str| {
        member.kubectl(&["create", "token", "deployer", "--audience", audience], "").await.trim().to_owned()
    };
    let jwt = issue("fleetup").await;
    let claims: Value = jsonwebtoken::dangerous::insecure_decode_claims(&jwt).unwrap();
    // The API server shows its keys to any service account.
    fleet.env.write("reader", member.kubectl(&["create", "token", "deployer"], "").await);
    let authority = member.cluster["certificate-authority-data"].as_str().unwrap();
    fleet.env.write("ca.pem", base64::engine::general_purpose::STANDARD.decode(authority).unwrap());
    let keys_url = format!("{}/openid/v1/jwks", member.cluster["server"].as_str().unwrap());
    let issuer = format!(
        r#"issuer = {}, audience = "fleetup", keys_url = "{keys_url}", ca_file = "ca.pem", token_file = "reader""#,
        claims["iss"]
    );
    let oidc = format!(r#"issuer = "{}", client_id = "{CLIENT_ID}""#, fleet.issuer.url);
    fleet.write_settings(&oidc, "shop", &issuer, &format!("sub = {}", claims["sub"]));
    let _daemon = fleet.start().await;

    assert_eq!(fleet.approve(&Credential::Bearer(issue("other").await), "shop-cart").await.0, 401);
    let (status, body) = fleet.approve(&Credential::Bearer(jwt), "shop-cart").await;
    assert_eq!(status, 200, "{body}");
    fleet.wait_for_status(|status| status.contains("machine system:serviceaccount:")).await;
}

#[tokio::test]
async fn a_cookie_writes_only_from_the_daemons_own_page_and_a_sign_in_belongs_to_its_browser() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    let Credential::Cookie(own) = fleet.sign_in("ana", &["shop"]).await else { unreachable!() };
    let own_origin = fleet.url();
    for (headers, status) in [
        (vec![], 403),
        (vec![("sec-fetch-site", "same-origin")], 403),
        (vec![("sec-fetch-site", "same-site"), ("x-fleetup-page", "1")], 403),
        (vec![("origin", "https://other.example.com"), ("x-fleetup-page", "1")], 403),
        (vec![("origin", own_origin.as_str()), ("x-fleetup-page", "1")], 200),
    ] {
        let mut request = fleet.request(&Credential::None, Method::POST, "/api/v1/rollouts/shop-cart/pause");
        for (name, value) in &headers {
            request = request.header(*name, *value);
        }
        assert_eq!(request.header("cookie", &own).send().await.unwrap().status(), status, "{headers:?}");
    }

    let login_url = format!("{own_origin}/auth/login?view=//other.example.com");
    let [first, second] =
        [client().get(&login_url).send().await.unwrap(), client().get(&login_url).send().await.unwrap()];
    let back = location(&client().get(location(&first)).send().await.unwrap());
    let finish = async |browser| client().get(&back).header("cookie", cookie(browser)).send().await.unwrap();
    assert_eq!(finish(&second).await.status(), 401);
    assert_eq!(location(&finish(&first).await), format!("{own_origin}/#//other.example.com"));
    assert_eq!(finish(&first).await.status(), 401);

    for (claims, cause) in [
        (json!({"groups": ["shop"], "nonce": "other"}), "belongs to another sign-in"),
        (json!({"groups": ["bank"]}), "no grant matches the claim groups (bank)"),
    ] {
        assert_contains_all(fleet.visit_provider(&login_url, claims).await.text().await.unwrap(), &[cause]);
    }
}

#[tokio::test]
async fn the_daemon_starts_and_fixed_tokens_work_while_the_provider_is_down() {
    let fleet = SharedFleet::new(json!(true)).await;
    fleet.issuer.set_down(true);
    let _daemon = fleet.start().await;
    let machine = Credential::Bearer(fleet.issuer.token(&json!({"repository_id": "7"})));
    assert_eq!(whoami(&fleet, &machine).await.0, 503);
    assert_eq!(fleet.call(&token("admin"), Method::POST, "/api/v1/pause", &Value::Null).await.0, 200);

    fleet.issuer.set_down(false);
    wait_until(async || whoami(&fleet, &machine).await, |(status, _)| *status == 200).await;
    let person = fleet.sign_in("ana", &["shop"]).await;
    fleet.issuer.set_down(true);
    assert_eq!([whoami(&fleet, &machine).await.0, whoami(&fleet, &person).await.0], [200; 2]);
}

#[tokio::test]
async fn a_sign_in_survives_a_failover_and_a_revocation_ends_it_and_its_stream() {
    let mut fleet = SharedFleet::new(json!(true)).await;
    let database = Database::create().await;
    fleet.env.variables.push(("FLEETUP_STATE", database.url()));
    let leader = fleet.env.spawn_daemon(&mut fleet.env.command(&["run", "--settings", "settings.toml"]));
    wait_until(async || leader.is_leader().await, |is_leader| *is_leader).await;
    let standby = fleet.start().await;
    let person = fleet.sign_in("ana", &["shop"]).await;
    assert_eq!(fleet.approve(&person, "bank-cart").await.0, 403);
    assert_eq!(fleet.approve(&person, "shop-cart").await.0, 200);
    let read = async || fleet.call(&token("admin"), Method::GET, "/api/v1/report?since=1h", &Value::Null).await.1;
    wait_until(read, |report| report.contains("Refused") && report.contains("user ana [id-ana]")).await;

    leader.kill().await;
    wait_until(async || standby.is_leader().await, |is_leader| *is_leader).await;
    let stream = fleet.request(&person, Method::GET, "/api/v1/events/stream").send().await.unwrap();
    assert_eq!(stream.status(), 200);
    let renamed = json!({"sub": "id-ana", "preferred_username": "anna", "groups": "shop"});
    fleet.visit_provider(&format!("{}/auth/login", fleet.url()), renamed).await;
    let (_, receipt) = fleet.call(&token("admin"), Method::POST, "/api/v1/revoke", &json!({"person": "ana"})).await;
    assert_eq!((receipt.as_str(), whoami(&fleet, &person).await.0), (r#"{"ended":2}"#, 401));
    tokio::time::timeout(crate::support::WAIT_TIMEOUT, stream.text()).await.unwrap().unwrap();
}

#[tokio::test]
async fn the_cli_signs_in_steers_as_the_person_and_signs_out() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    let (laptop, server) = (crate::support::test_env::TestEnv::empty(), fleet.url());
    assert_contains_all(laptop.run(&["status", "--server", &server]).await.stderr, &["fleetup login"]);

    let log_in = async |group: &str| {
        let log = fs::File::create(laptop.path("log")).unwrap();
        let mut login = laptop.command(&["login", "--no-browser", "--server", &server]);
        let login = login.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let printed =
            wait_until(async || laptop.read("log"), |log| log.contains("challenge=") && log.ends_with('\n')).await;
        let claims = json!({"sub": "7", "preferred_username": "ana", "groups": group});
        let back = location(&fleet.visit_provider(printed.lines().last().unwrap(), claims).await);
        // The command may exit before it has answered.
        client().get(back).send().await.ok();
        String::from_utf8(login.wait_with_output().await.unwrap().stdout).unwrap() + &laptop.read("log")
    };
    assert_contains_all(log_in("bank").await, &["no grant matches the claim groups (bank)"]);
    assert_contains_all(log_in("shop").await, &["Signed in as ana"]);
    let saved = fs::read_dir(laptop.path(".config/fleetup/sign-ins")).unwrap().next().unwrap().unwrap();
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let secret: Value = serde_json::from_slice(&fs::read(saved.path()).unwrap()).unwrap();

    laptop.run_ok(&format!("approve shop-cart --wave prod --server {server}")).await;
    let refused = laptop.run(&["abort", "bank-cart", "--server", &server]).await;
    assert!(refused.code == 1 && refused.stderr.contains("user ana [7] has no grant"), "{}", refused.stderr);
    laptop.run_ok(&format!("logout --server {server}")).await;
    assert_eq!(whoami(&fleet, &Credential::Bearer(secret["secret"].as_str().unwrap().into())).await.0, 401);
}

#[tokio::test]
async fn settings_that_would_let_strangers_in_are_refused() {
    let fleet = SharedFleet::new(json!(true)).await;
    let settings = fleet.env.read("settings.toml");
    for (old, new, cause) in [
        (r#"{repository_id = "7"}"#, "{}", "a claim that tells callers apart"),
        (r#"{repository_id = "7"}"#, r#"{aud = "fleetup-api"}"#, "a claim that tells callers apart"),
        (r#"groups = "shop""#, r#"groups = """#, "needs a value"),
        ("fleetup-api", CLIENT_ID, "an `audience` of its own"),
        (r#"["shop-*"]"#, "[]", "`rollouts` is empty"),
        ("rollouts =", "rollout =", "unknown field `rollout`"),
        (r#"["approve"]"#, r#"["aprove"]"#, "`verbs` must list"),
        ("external_url = \"http://127.0.0.1", "external_url = \"http://fleetup.example.com", "https://"),
    ] {
        fleet.env.write("settings.toml", settings.replace(old, new));
        let output = fleet.env.run(&["check", "--settings", "settings.toml"]).await;
        assert!(output.code == 2 && output.stderr.contains(cause), "{new}: {}", output.stderr);
    }
}
