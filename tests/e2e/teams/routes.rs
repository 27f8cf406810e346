//! Every route, with every kind of caller.

use std::collections::BTreeSet;

use regex::Regex;
use reqwest::Method;
use serde_json::{Value, json};

use super::{Credential, SharedFleet, token};
use crate::support::{assert_contains_all, test_env::rollout, wait_until};

/// Who may use a route.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Anyone,
    /// Any caller with a grant. The answer names the other team only to a caller with no scope.
    Read,
    /// Like `Read`, but not for a caller who is limited to some rollouts.
    ReadClusters,
    /// Any caller with a grant. The answer is about that caller.
    Own,
    SteerOwnRollout,
    Unscoped,
}

/// Each path as the table of routes has it, a request for it, and its rule.
const RULES: [(&str, &str, Rule); 25] = [
    ("/", "GET /", Rule::Anyone),
    ("/assets/{name}", "GET /assets/main.js", Rule::Anyone),
    ("/metrics", "GET /metrics", Rule::Anyone),
    ("/healthz", "GET /healthz", Rule::Anyone),
    ("/readyz", "GET /readyz", Rule::Anyone),
    ("/auth/login", "GET /auth/login", Rule::Anyone),
    ("/auth/callback", "GET /auth/callback", Rule::Anyone),
    ("/openapi.json", "GET /api/v1/openapi.json", Rule::Anyone),
    ("/sign-in", "GET /api/v1/sign-in", Rule::Anyone),
    ("/status", "GET /api/v1/status", Rule::Read),
    ("/summary", "GET /api/v1/summary", Rule::Read),
    ("/history", "GET /api/v1/history", Rule::Read),
    ("/changes", "GET /api/v1/changes?cluster=bankone", Rule::Read),
    ("/report", "GET /api/v1/report?since=2020-01-01", Rule::Read),
    ("/calendar", "GET /api/v1/calendar?from=2027-01-01T00:00:00Z&to=2027-01-02T00:00:00Z", Rule::Read),
    ("/events", "GET /api/v1/events", Rule::Read),
    ("/events/stream", "GET /api/v1/events/stream?after=0", Rule::Read),
    ("/plan", "POST /api/v1/plan", Rule::Read),
    ("/inventory", "GET /api/v1/inventory", Rule::ReadClusters),
    ("/whoami", "GET /api/v1/whoami", Rule::Own),
    ("/rollouts/{name}/{verb}", "POST /api/v1/rollouts/shop-cart/pause", Rule::SteerOwnRollout),
    ("/pause", "POST /api/v1/pause", Rule::Unscoped),
    ("/resume", "POST /api/v1/resume", Rule::Unscoped),
    ("/revoke", "POST /api/v1/revoke", Rule::Unscoped),
    // This comes last, because it ends the sign-ins.
    ("/sign-out", "POST /api/v1/sign-out", Rule::Own),
];

#[test]
fn every_route_has_a_rule() {
    let source = include_str!("../../../src/http/routes/mod.rs");
    let paths = Regex::new(r#"\(\s*"(/[^"]*)""#).unwrap();
    let mut routes: BTreeSet<_> = paths.captures_iter(source).map(|found| found.get(1).unwrap().as_str()).collect();
    routes.remove("/api/v1");
    assert_eq!(routes, RULES.iter().map(|(path, ..)| *path).collect());
}

fn expected_status(rule: Rule, caller: &str) -> u16 {
    let is_allowed = match (rule, caller) {
        (Rule::Anyone, _) => return 0,
        (_, "nobody" | "wrong") => return 401,
        (_, "unmatched") => false,
        (Rule::Read | Rule::Own, _) => true,
        (Rule::ReadClusters, _) => ["admin", "viewer", "auditor", "site"].contains(&caller),
        (Rule::SteerOwnRollout, _) => ["admin", "shop", "site", "person", "machine"].contains(&caller),
        (Rule::Unscoped, _) => caller == "admin",
    };
    if is_allowed { 200 } else { 403 }
}

/// The status, and the body. Of an event stream, the first chunk.
async fn send(fleet: &SharedFleet, credential: &Credential, line: &str) -> (u16, String) {
    let (method, path) = line.split_once(' ').unwrap();
    let body = match path {
        "/api/v1/plan" => json!({"files": [{"name": "fleet.yaml", "text": fleet.env.read("fleet.yaml")}]}),
        "/api/v1/revoke" => json!({"person": "nobody"}),
        _ => Value::Null,
    };
    if !path.contains("stream") {
        return fleet.call(credential, method.parse().unwrap(), path, &body).await;
    }
    let mut response = fleet.request(credential, Method::GET, path).send().await.unwrap();
    (response.status().as_u16(), String::from_utf8_lossy(&response.chunk().await.unwrap().unwrap()).into())
}

#[tokio::test]
async fn every_route_follows_its_rule_for_every_kind_of_caller() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    fleet.approve(&token("admin"), "bank-cart").await;
    fleet.wait_for_status(|status| status.contains(r#""phase":"Upgraded""#)).await;
    let mut callers =
        Vec::from(["admin", "viewer", "shop", "approver", "site", "wrong"].map(|name| (name, token(name))));
    callers.extend([
        ("nobody", Credential::None),
        ("person", fleet.sign_in("ana", &["shop"]).await),
        ("auditor", fleet.sign_in("bo", &["auditors"]).await),
        ("machine", Credential::Bearer(fleet.issuer.token(&json!({"repository_id": "7"})))),
        // A person's claim gives a machine nothing.
        ("unmatched", Credential::Bearer(fleet.issuer.token(&json!({"groups": ["shop"]})))),
    ]);
    for (_, line, rule) in RULES {
        let (public, _) =
            if rule == Rule::Anyone { send(&fleet, &Credential::None, line).await } else { (0, String::new()) };
        for (caller, credential) in &callers {
            let (status, body) = send(&fleet, credential, line).await;
            assert_eq!(status, expected_status(rule, caller).max(public), "{line} by {caller}: {body}");
            if status == 200 && matches!(rule, Rule::Read | Rule::ReadClusters) {
                let sees_all = ["admin", "viewer", "auditor"].contains(caller);
                assert_eq!(body.contains("bank"), sees_all, "{line} by {caller}: {body}");
            }
        }
    }
}

#[tokio::test]
async fn a_refusal_says_what_is_missing_and_is_recorded() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    for (caller, path, missing) in [
        ("viewer", "rollouts/shop-cart/abort", "has the role viewer"),
        ("shop", "rollouts/bank-cart/abort", "no grant with the role operator for the rollout bank-cart"),
        ("approver", "rollouts/shop-cart/abort", "no grant with the verb abort"),
        ("site", "rollouts/bank-cart/abort", "only in the clusters that match `name=shopone`"),
        ("shop", "pause", "the whole fleet, which `pause --all` needs"),
    ] {
        let (status, body) = fleet.call(&token(caller), Method::POST, &format!("/api/v1/{path}"), &Value::Null).await;
        assert_eq!(status, 403, "{body}");
        assert_contains_all(body, &[missing]);
    }
    assert_eq!(fleet.approve(&token("approver"), "shop-cart").await.0, 200);
    let read = async || fleet.call(&token("admin"), Method::GET, "/api/v1/events?kind=Refused", &Value::Null).await.1;
    wait_until(read, |events| events.matches("Refused").count() == 5).await;
    fleet.members[1].assert_untouched().await;
}

#[tokio::test]
async fn a_grant_for_some_clusters_approves_a_wave_only_if_it_covers_all_of_them() {
    let fleet = SharedFleet::new(json!(true)).await;
    let waves =
        json!([{"name": "first", "selector": "name=shopone", "approval": true}, {"name": "prod", "approval": true}]);
    fleet.env.write_fleet(&[rollout("1.1.0", json!({"name": "shop-cart", "waves": waves}))]);
    let _daemon = fleet.start().await;
    for (wave, expected) in [("prod", 403), ("first", 200)] {
        let path = "/api/v1/rollouts/shop-cart/approve";
        let (status, body) = fleet.call(&token("site"), Method::POST, path, &json!({"wave": wave})).await;
        assert_eq!(status, expected, "{wave}: {body}");
    }
}

#[tokio::test]
async fn a_proposed_file_cannot_widen_a_scope() {
    let fleet = SharedFleet::new(json!(true)).await;
    let _daemon = fleet.start().await;
    let text = fleet.env.read("fleet.yaml").replace("bank-cart", "shop-spy");
    let proposal = json!({"files": [{"name": "fleet.yaml", "text": text}]});
    let (_, plan) = fleet.call(&token("shop"), Method::POST, "/api/v1/plan", &proposal).await;
    let plan: Value = serde_json::from_str(&plan).unwrap();
    let spy = &plan["status"]["rollouts"][1]["upgrades"][0];
    assert_eq!((&spy["cluster"], &spy["running"]), (&json!("bankone"), &Value::Null), "{plan}");
}
