//! The output, exit codes and settings of the commands.

use std::{fs, process::Stdio};

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::support::{
    WAIT_TIMEOUT, assert_contains_all,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
};

#[tokio::test]
async fn read_commands_use_the_daemon_or_else_the_store_and_name_their_source() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.0.1", json!({})));
    let daemon = env.start_daemon(&[]).await;
    daemon.wait_for_upgrade("one", "Upgraded").await;
    let read_all = async |source: &str| {
        for (args, words) in [
            (&["status"][..], ["Rollout cart to 1.0.1 (run 1): Completed", "1 Upgraded"]),
            (&["why", "one"], ["Cluster one is reachable, on Kubernetes v1.", "it runs 1.0.1"]),
            (&["history", "--cluster", "one"], ["succeeded", "evict pod cart-0"]),
        ] {
            let output = env.run(args).await;
            assert_eq!(output.code, 0);
            assert_contains_all(output.stdout, &words);
            assert_contains_all(output.stderr, &[source]);
        }
        env.run_json(&["status"], 0).await
    };
    let live = read_all("From the daemon").await;
    assert_eq!(env.run_json(&["status", "--server", &daemon.address], 0).await, live);
    daemon.kill().await;
    assert_eq!(read_all("From the store").await, live);

    let unknown = env.run(&["why", "onee"]).await;
    assert_eq!(unknown.code, 2);
    assert_contains_all(unknown.stderr, &["did you mean `one`?"]);
    let closed = crate::support::api_proxy::ApiProxy::start(member.client.clone()).await;
    closed.set_disconnected(true);
    let explicit = env.run(&["status", "--server", &closed.url]).await;
    assert_eq!((explicit.code, explicit.stdout.as_str()), (1, ""), "an explicit server never falls back");
}

#[tokio::test]
async fn status_watch_prints_each_change() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let _daemon = env.start_daemon(&[]).await;
    let mut watch =
        env.command(&["status", "--watch", "-o", "json"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    for expected in ["Upgrading", "Upgraded"] {
        loop {
            let line = tokio::time::timeout(WAIT_TIMEOUT, lines.next_line()).await.unwrap().unwrap().unwrap();
            if phase_and_reason(&upgrade(&serde_json::from_str::<Value>(&line).unwrap(), "one")).starts_with(expected) {
                break;
            }
        }
        member.unhang_pods();
    }
}

#[tokio::test]
async fn run_once_prints_plain_lines_when_there_is_no_terminal() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let output = TestEnv::new(&[&member], rollout("1.1.0", json!({}))).run(&["run", "--once"]).await;
    assert_contains_all(&output.stderr, &["cart on one: Write: evict pod cart-2", "cart on one: Upgraded"]);
    assert_contains_all(&output.stdout, &["CLUSTER", "Completed"]);
    assert!(output.code == 0 && !output.stderr.contains('\u{1b}'));
}

#[tokio::test]
async fn an_invalid_fleet_file_or_setting_exits_with_2_and_writes_nothing() {
    let env = TestEnv::empty();
    env.write("fleet.yaml", "clusters:\n  - name: one\n    contxt: one\n");
    env.write("settings.toml", "probe_intervall = '1s'");
    for (args, words) in [
        (&["check"][..], ["fleet.yaml:3: clusters[0].contxt", "did you mean `context`?"]),
        (&["run"], ["fleet.yaml:3: clusters[0].contxt", "did you mean `context`?"]),
        (&["run", "-f", "absent.yaml"], ["absent.yaml", "cannot read"]),
        (&["run", "--probe-interval", "60"], ["probe_interval", "with a unit"]),
        (&["run", "--settings", "settings.toml"], ["probe_intervall", "probe_interval`"]),
    ] {
        let output = env.run(args).await;
        assert_eq!(output.code, 2, "{args:?}");
        assert_contains_all(output.stderr, &words);
    }
    assert_eq!(fs::read_dir(env.path("")).unwrap().count(), 2);
}

#[tokio::test]
async fn flags_override_environment_variables_which_override_the_settings_file() {
    let mut env = TestEnv::empty();
    env.write("settings.toml", "fleet = 'from-file.yaml'");
    let check = ["check", "--settings", "settings.toml"];
    assert_contains_all(env.run(&check).await.stderr, &["from-file.yaml"]);
    env.variables
        .extend([("FLEETUP_FLEET", "from-variable.yaml".into()), ("FLEETUP_PORT", "tcp://10.0.0.1:9480".into())]);
    assert_contains_all(env.run(&check).await.stderr, &["from-variable.yaml"]);
    assert_contains_all(env.run(&[&check[..], &["-f", "from-flag.yaml"]].concat()).await.stderr, &["from-flag.yaml"]);
}

#[tokio::test]
async fn the_example_fleet_files_and_settings_are_valid() {
    let env = TestEnv::empty();
    for example in ["fleet.yaml", "discovery.yaml"] {
        let config = concat!(env!("CARGO_MANIFEST_DIR"), "/config");
        let settings = format!("{config}/settings.toml");
        let fleet = format!("{config}/{example}");
        let checked = env.run_json(&["check", "--settings", &settings, "-f", &fleet], 0).await;
        assert_eq!((&checked["warnings"], checked["clusters"].as_array().unwrap().len()), (&json!([]), 3));
    }
}
