//! Several daemons on one PostgreSQL.

use std::time::Duration;

use serde_json::json;

use crate::support::{
    WAIT_TIMEOUT, assert_contains_all,
    member::{Backend, Member},
    pgbouncer::PgBouncer,
    postgres::{Database, PASSWORD},
    replicas::{LeaderLoss, fail_over, start_replica, write_token_settings},
    tcp_proxy::TcpProxy,
    test_env::{TestEnv, phase_and_reason, rollout, upgrade},
    wait_until,
};

#[tokio::test]
async fn a_standby_resumes_the_upgrade_however_the_leader_is_lost() {
    let losses = [LeaderLoss::Killed, LeaderLoss::Frozen, LeaderLoss::Isolated, LeaderLoss::Stopped];
    futures::future::join_all(losses.map(|loss| fail_over(Backend::RealA, loss))).await;
}

#[tokio::test]
async fn a_daemon_keeps_working_and_can_become_the_leader_with_a_distant_database() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    let proxy = TcpProxy::start(database.port).await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let first = start_replica(&env, &database.url_through(proxy.port), &[]).await;
    first.wait_for_run("Completed").await;
    let second = start_replica(&env, &database.url_through(proxy.port), &[]).await;
    proxy.set_delay(Duration::from_millis(150));
    let stored = async |version: &str| {
        let status =
            async || env.run_json(&["status", "--state", &database.url()], 0).await["rollouts"][0]["version"].take();
        wait_until(status, |stored| stored == version).await;
    };
    for version in ["1.1.0", "1.2.0"] {
        env.patch_rollout(json!({"version": version, "paused": true}));
        stored(version).await;
    }

    let (leader, standby) = if first.is_leader().await { (first, second) } else { (second, first) };
    leader.kill().await;
    wait_until(async || standby.is_leader().await, |is_leader| *is_leader).await;
}

#[tokio::test]
async fn a_standby_and_the_cli_answer_and_steer_through_the_store() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    let mut env = TestEnv::new(&[&member], rollout("1.1.0", json!({"waves": [{"name": "all", "approval": true}]})));
    env.variables.push(("FLEETUP_STATE", database.url()));
    assert_contains_all(env.run(&["pause", "--all"]).await.stderr, &["no daemon has run"]);
    let leader = start_replica(&env, &database.url(), &[]).await;
    let standby = start_replica(&env, &database.url(), &[]).await;
    assert!(standby.wait_for_upgrade("one", "Pending WaitingForApproval").await["expectedStart"].is_string());

    let through = format!("--server {} --token-file token", standby.address);
    let refused =
        env.run(&format!("approve cart --wave all --version 9 {through}").split(' ').collect::<Vec<_>>()).await;
    assert_eq!((refused.code, refused.stderr.contains("is at version 1.1.0")), (1, true));
    env.run_ok("pause cart").await;
    env.run_ok(&format!("approve cart --wave all {through}")).await;
    leader.wait_for_upgrade("one", "Pending Paused").await;
    assert_contains_all(standby.text("/api/v1/events?kind=Approve").await, &["token ops"]);

    for daemon in [standby, leader] {
        daemon.signal("TERM").await;
        assert_eq!(daemon.exit_code().await, Some(0));
    }
    env.run_ok("resume cart").await;
    env.run_json(&[&["run", "--once"], &write_token_settings(&env)[..]].concat(), 0).await;
    assert_eq!(env.attempts().await, ["1.0.0 1.1.0 succeeded"]);
    assert!(!env.path(".fleetup").exists() && !env.read("daemon.log").contains(PASSWORD));
}

#[tokio::test]
async fn a_pause_during_a_failover_takes_effect_before_the_next_pod() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let leader = start_replica(&env, &database.url(), &[]).await;
    let standby = start_replica(&env, &database.url(), &[]).await;
    member.wait_for_pod_on("1.1.0").await;
    leader.kill().await;
    member.unhang_pods();
    env.run_ok(&format!("pause --all --server {} --token-file token", standby.address)).await;
    standby.wait_for_upgrade("one", "Upgrading Paused").await;
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
}

#[tokio::test]
async fn a_leader_with_an_older_fleet_file_finishes_upgrades_in_flight_and_starts_nothing() {
    let one = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let two = Member::running(Backend::Simulated, "two", "1.0.0").await;
    let env = TestEnv::new(&[&one, &two], rollout("1.0.0", json!({})));
    let database = Database::create().await;
    let leader = start_replica(&env, &database.url(), &[]).await;
    leader.wait_for_run("Completed").await;
    let old = env.read("fleet.yaml");
    env.write("copy.yaml", &old);
    one.hang_pods_on("1.1.0");
    env.patch_rollout(
        json!({"version": "1.1.0", "waves": [{"name": "first", "selector": "env=one"}, {"name": "rest"}]}),
    );
    one.wait_for_pod_on("1.1.0").await;
    let standby = start_replica(&env, &database.url(), &["-f", "copy.yaml"]).await;
    assert_eq!(standby.metric("fleet_file_behind", &[]).await, Some(1.0));
    leader.signal("TERM").await;
    wait_until(async || standby.is_leader().await, |leads| *leads).await;
    one.unhang_pods();
    standby.wait_for_upgrade("one", "Upgraded").await;
    let status = standby.status().await;
    assert_contains_all(&status["fleetError"], &["older than the one last in force"]);
    assert_eq!([&status["rollouts"][0]["version"], &upgrade(&status, "two")["phase"]], ["1.1.0", "Pending"]);
    two.assert_untouched().await;

    env.write("copy.yaml", env.read("fleet.yaml"));
    standby.wait_for_upgrade("two", "Upgraded").await;
    let third = start_replica(&env, &database.url(), &[]).await;
    assert_eq!(
        [standby.is_leader().await, third.is_leader().await],
        [true, false],
        "a leader whose fleet file has caught up must stay the leader"
    );
    // A revert that the leader observes in its own copy of the file counts as intended.
    env.write("copy.yaml", old.replace(r#""version": "1.0.0""#, r#""version": "1.0.0", "waves": []"#));
    wait_until(async || [one.versions().await, two.versions().await].concat(), |all| *all == ["1.0.0"; 6]).await;
}

#[tokio::test]
async fn a_lost_database_stops_writes_and_the_daemon_recovers_by_itself() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    member.hang_pods_on("1.1.0");
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let proxy = TcpProxy::start(database.port).await;
    let daemon = start_replica(&env, &database.url_through(proxy.port), &[]).await;
    member.wait_for_pod_on("1.1.0").await;
    proxy.set_partitioned(true);
    member.unhang_pods();
    wait_until(async || daemon.text("/readyz").await, |text| text.contains("store cannot be used")).await;
    assert_eq!((daemon.text("/healthz").await.trim(), daemon.metric("store_up", &[]).await), ("ok", Some(0.0)));
    assert_eq!(member.versions().await, ["1.0.0", "1.0.0", "1.1.0"]);
    proxy.set_partitioned(false);
    wait_until(async || daemon.metric("upgrades_total", &[]).await, |count| *count == Some(1.0)).await;
    assert_eq!(phase_and_reason(&upgrade(&daemon.status().await, "one")), "Upgraded");
}

#[tokio::test]
async fn a_standby_exits_when_a_newer_version_has_migrated_the_store() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    let env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    let _leader = start_replica(&env, &database.url(), &[]).await;
    let standby = start_replica(&env, &database.url(), &[]).await;
    database.execute("UPDATE _sqlx_migrations SET version = 99 WHERE version = 1").await;
    assert_eq!(standby.exit_code().await, Some(1));
    assert_contains_all(env.read("daemon.log"), &["format 99, from a newer fleetup"]);
}

#[tokio::test]
async fn an_unusable_database_is_reported_without_its_password() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let database = Database::create().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let url = database.url();
    let untrusted = url.split('&').next().unwrap().to_owned();
    for (url, tokens, code, cause) in [
        (url.clone(), false, 2, "`tokens`"),
        (url.replace(PASSWORD, &format!("{PASSWORD}-not")), true, 1, "password authentication failed"),
        (untrusted, true, 1, "certificate"),
        (url.replace("verify-full", "disable"), true, 1, "pg_hba.conf"),
        (url.replace("sslmode", "ssl_mode"), true, 2, "parameter"),
    ] {
        let flags = write_token_settings(&env);
        let refused = env.run(&[&["run", "--state", &url], &flags[..if tokens { 2 } else { 0 }]].concat()).await;
        assert_eq!(refused.code, code, "{}", refused.stderr);
        assert!(refused.stderr.contains(cause) && !refused.stderr.contains(PASSWORD), "{}", refused.stderr);
    }
    member.assert_untouched().await;
}

#[tokio::test]
async fn a_daemon_that_waits_for_its_database_stops_on_sigterm() {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let silent = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("postgres://fleetup@{}/fleetup", silent.local_addr().unwrap());
    let daemon =
        env.spawn_daemon(&mut env.command(&[&["run", "--state", &url][..], &write_token_settings(&env)].concat()));
    let _connection = tokio::time::timeout(WAIT_TIMEOUT, silent.accept()).await.unwrap();
    daemon.signal("TERM").await;
    assert_eq!(daemon.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_url_without_its_scheme_in_a_settings_file_makes_no_folder() {
    let env = TestEnv::empty();
    env.write("settings.toml", "state = 'me:hush@db/fleet'");
    let refused = env.run(&["status", "--settings", env.path("settings.toml").to_str().unwrap()]).await;
    assert!(refused.code == 2 && !refused.stderr.contains("hush"), "{}", refused.stderr);
    assert_contains_all(refused.stderr, &["give a folder, or a URL"]);
}

#[tokio::test]
async fn behind_pgbouncer_two_daemons_migrate_together_and_fail_over() {
    let member = Member::running(Backend::RealA, "one", "1.0.0").await;
    let pool = PgBouncer::start(&Database::create().await).await;
    member.hang_pods_on("1.1.0");
    let pods = member.log_pods().await;
    let env = TestEnv::new(&[&member], rollout("1.1.0", json!({})));
    let (first, second) = tokio::join!(start_replica(&env, &pool.url, &[]), start_replica(&env, &pool.url, &[]));
    member.wait_for_pod_on("1.1.0").await;
    let (leader, standby) = if first.is_leader().await { (first, second) } else { (second, first) };
    assert!(!standby.is_leader().await);
    leader.kill().await;
    member.unhang_pods();
    standby.wait_for_upgrade("one", "Upgraded").await;
    assert_eq!(pods.history().await.taken_down, ["cart-2@1.0.0", "cart-1@1.0.0", "cart-0@1.0.0"]);
    for command in ["history", "state export"] {
        let output = env.run(&[command.split(' ').collect(), vec!["--state", &pool.url]].concat()).await;
        assert!(output.code == 0 && output.stdout.contains("1.1.0"), "{}", output.stderr);
    }
}

#[tokio::test]
async fn the_server_ca_is_verified_under_sslmode_require_too() {
    let database = Database::create().await;
    let env = TestEnv::empty();
    env.write("fleet.yaml", "clusters: []\nrollouts: []");
    let url = database.url().replace("verify-full", "require");
    env.write("other.crt", crate::support::http_server::self_signed_tls().1);
    let wrong = format!("{}sslrootcert={}", url.split("sslrootcert=").next().unwrap(), env.path("other.crt").display());
    let refused = env.run(&["status", "--state", &wrong]).await;
    assert_contains_all(refused.stderr, &["certificate"]);
    assert!(!env.run(&["status", "--state", &url]).await.stderr.contains("certificate"));
}
