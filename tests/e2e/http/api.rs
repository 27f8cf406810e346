//! The API's pagination, event stream and OpenAPI document, and TLS.

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};

use crate::support::{
    WAIT_TIMEOUT, assert_contains_all,
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, rollout},
    wait_until,
};

async fn get(daemon: &Daemon<'_>, route: &str) -> Value {
    daemon.request(&format!("/api/v1/{route}")).send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// Fetches every page of a route, and returns all entries of the field `list`.
async fn fetch_all_pages(daemon: &Daemon<'_>, route: &str, list: &str) -> Vec<Value> {
    let mut all = Vec::new();
    let mut before = String::new();
    loop {
        let page = get(daemon, &format!("{route}{before}")).await;
        all.extend(items(&page[list]).cloned());
        match page["next"].as_i64() {
            Some(next) => before = format!("&before={next}"),
            None => return all,
        }
    }
}

/// Reads the stream up to an event that mentions `last`.
async fn read_events_until(stream: &mut reqwest::Response, last: &str) -> Vec<Value> {
    let mut received = String::new();
    while !(received.contains(last) && received.ends_with("\n\n")) {
        let chunk = tokio::time::timeout(WAIT_TIMEOUT, stream.chunk()).await.expect(&received).unwrap().unwrap();
        received += str::from_utf8(&chunk).unwrap();
    }
    received.lines().filter_map(|line| line.strip_prefix("data: ")).map(|data| data.parse().unwrap()).collect()
}

#[tokio::test]
async fn pagination_and_the_event_stream_return_each_event_exactly_once() {
    let a = Member::running(Backend::RealA, "a", "1.0.0").await;
    let b = Member::running(Backend::RealB, "b", "1.0.0").await;
    let env = TestEnv::new(&[&a, &b], rollout("1.1.0", json!({})));
    let daemon = env.start_daemon(&[]).await;
    let mut stream = daemon.request("/api/v1/events/stream?after=0").send().await.unwrap();
    daemon.wait_for_run("Completed").await;
    let mut live_stream = daemon.request("/api/v1/events/stream").send().await.unwrap();
    env.run_ok("pause --all --reason the-end").await;

    let mut paged = fetch_all_pages(&daemon, "events?limit=3", "events").await;
    paged.reverse();
    assert!(paged.len() > 6, "{paged:?}");
    assert_eq!(read_events_until(&mut stream, "the-end").await, paged);
    assert_eq!(read_events_until(&mut live_stream, "the-end").await.len(), 1);
    let resumed = daemon.request("/api/v1/events/stream?after=0").header("Last-Event-ID", paged[4]["seq"].to_string());
    assert_eq!(read_events_until(&mut resumed.send().await.unwrap(), "the-end").await, paged[5..]);

    let writes = fetch_all_pages(&daemon, "events?limit=1&cluster=b&kind=Write", "events").await;
    let expected: Vec<_> =
        paged.iter().rev().filter(|event| event["cluster"] == "b" && event["kind"] == "Write").collect();
    assert!(!writes.is_empty() && writes.iter().eq(expected), "{writes:?}");
    assert_eq!(get(&daemon, "events?cluster=b'%20or%20''='").await["events"], json!([]));
    let attempts = fetch_all_pages(&daemon, "history?only=attempts&limit=1", "attempts").await;
    assert!(attempts.len() == 2 && attempts[0]["cluster"] != attempts[1]["cluster"], "{attempts:?}");

    for (route, expected) in [
        ("events?clutser=a", "clutser"),
        ("history?before=3", "only"),
        ("calendar?from=2030-01-01T00:00:00Z&to=2031-01-01T00:00:00Z", "62 days"),
    ] {
        let response = daemon.request(&format!("/api/v1/{route}")).send().await.unwrap();
        assert_eq!(response.status(), 400);
        assert_contains_all(&response.json::<Value>().await.unwrap()["error"], &[expected]);
    }
}

#[tokio::test]
async fn responses_match_the_openapi_document() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.run_once(0).await;
    env.edit_fleet(|fleet| {
        fleet["windows"] =
            json!([{"name": "nights", "days": ["Sat"], "from": "02:00", "to": "05:00", "timezone": "UTC"}]);
        fleet["freezes"] = json!([{"name": "new-year", "from": "2030-01-01", "to": "2030-01-03", "timezone": "UTC"}]);
    });
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let document = get(&daemon, "openapi.json").await;
    let week = "from=2030-01-01T00:00:00Z&to=2030-01-08T00:00:00Z";

    let calendar = get(&daemon, &format!("calendar?{week}")).await;
    assert_eq!(
        calendar["windows"][0]["spans"],
        json!([{"start": "2030-01-05T02:00:00Z", "end": "2030-01-05T05:00:00Z"}])
    );
    let scope = json!({"rollout": "cart", "clusters": ["one"], "windows": ["nights"], "freezes": ["new-year"]});
    assert_eq!(calendar["scopes"], json!([scope]));

    let token = env.read(".fleetup/token");
    for (route, query) in [("status", ""), ("history", ""), ("events", ""), ("whoami", ""), ("calendar", week)] {
        let request = daemon.request(&format!("/api/v1/{route}?{query}")).bearer_auth(token.trim());
        let response: Value = request.send().await.unwrap().json().await.unwrap();
        let reference = &document["paths"][format!("/{route}")]["get"]["responses"]["200"]["content"];
        let schema = json!({"$ref": text(&reference["application/json"]["schema"]["$ref"]), "components": document["components"]});
        let mut schemas = boon::Schemas::new();
        let mut compiler = boon::Compiler::new();
        compiler.add_resource("urn:answer", schema).unwrap();
        let schema = compiler.compile("urn:answer", &mut schemas).unwrap();
        schemas.validate(&response, schema).unwrap_or_else(|error| panic!("{route}: {error:#}"));
        assert!(schemas.validate(&json!({}), schema).is_err(), "{route}'s schema has no required field");
    }
}

#[tokio::test]
async fn tls_is_served_from_the_settings_and_renewed_without_a_restart() {
    let member = Member::running(Backend::Simulated, "one", "1.1.0").await;
    let mut env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    env.variables.extend([("FLEETUP_TLS_CERT_FILE", "tls.crt".into()), ("FLEETUP_TLS_KEY_FILE", "tls.key".into())]);
    let issue_certificate = |authority: &str| {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        env.write("tls.key", identity.signing_key.serialize_pem());
        for file in [authority, "tls.crt"] {
            env.write(file, identity.cert.pem());
        }
    };
    let refused = env.run(&["run"]).await;
    assert_eq!(refused.code, 2);
    assert_contains_all(refused.stderr, &["tls.cert_file", "tls.crt"]);

    issue_certificate("first.crt");
    let daemon = env.start_daemon(&[]).await;
    let server = format!("https://{}", daemon.address);
    let get_status = async |authority| env.run(&["status", "--server", &server, "--ca-file", authority]).await;
    let health = async || env.run(&["health", "--listen", &daemon.address]).await.code;
    crate::support::wait_until(health, |code| *code == 0).await;
    assert_contains_all(get_status("first.crt").await.stdout, &["cart"]);
    assert_contains_all(env.run_ok("status").await, &["cart"]);
    assert!(daemon.request("/metrics").send().await.is_err(), "plain HTTP must not be served beside TLS");

    issue_certificate("second.crt");
    assert_eq!((get_status("first.crt").await.code, get_status("second.crt").await.code), (1, 0));
    env.write("tls.crt", "half a certif");
    assert_eq!(get_status("second.crt").await.code, 0);

    let address = daemon.address.clone();
    daemon.kill().await;
    assert_eq!(env.run(&["health", "--listen", &address]).await.code, 1);
}

#[tokio::test]
async fn the_status_is_filtered_paged_and_summed_up_by_the_daemon() {
    let mut members = Vec::new();
    for name in ["prod-2", "dev-1", "prod-1", "prod-3"] {
        members.push(Member::running(Backend::Simulated, name, if name == "prod-3" { "1.1.0" } else { "1.0.0" }).await);
    }
    let env = TestEnv::new(&members.iter().collect::<Vec<_>>(), rollout("1.1.0", json!({"paused": true})));
    let daemon = env.start_daemon(&[]).await;
    assert_eq!(daemon.request("/api/v1/summary?rollout=cart").send().await.unwrap().status(), 400);
    let counts = async || get(&daemon, "summary").await["rollouts"][0]["upgrades"].take();
    wait_until(counts, |counts| *counts == json!({"Pending": 3, "UpToDate": 1})).await;
    assert_contains_all(env.run_ok("status --summary").await, &["3 Pending, 1 UpToDate", "4 clusters, 4 reachable"]);

    for (query, expected, next) in [
        ("", "dev-1 prod-1 prod-2 prod-3", Value::Null),
        ("selector=env%3Dprod&limit=2", "prod-1 prod-2", json!("prod-2")),
        ("selector=env%3Dprod&limit=2&after=prod-2", "prod-3", Value::Null),
        ("phase=pending,Failed&rollout=cart&limit=3", "dev-1 prod-1 prod-2", Value::Null),
        ("cluster=prod-1", "prod-1", Value::Null),
        ("rollout=other", "", Value::Null),
    ] {
        let status = get(&daemon, &format!("status?{query}")).await;
        let names = |list: &Value, key: &str| items(list).map(|item| text(&item[key])).collect::<Vec<_>>().join(" ");
        let shown = [names(&status["clusters"], "name"), names(&status["rollouts"][0]["upgrades"], "cluster")];
        assert_eq!((shown, &status["next"]), ([expected; 2].map(String::from), &next), "{query}");
    }
    for query in ["limit=0", "phase=Faild", "selector=a%20b"] {
        assert_eq!(daemon.request(&format!("/api/v1/status?{query}")).send().await.unwrap().status(), 400, "{query}");
    }
}
