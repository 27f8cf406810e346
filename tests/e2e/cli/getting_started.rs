//! `demo`, `init`, `schema`, `completions` and the help.

use std::{fs, process::Stdio};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    control_plane::kubeconfig,
    member::{Backend, Member},
    test_env::{TestEnv, phase_and_reason, upgrade},
    wait_until,
};

/// An environment with its own temporary folder, an empty PATH and a broken kubeconfig, which the demo must not read.
fn isolated_env() -> TestEnv {
    let mut env = TestEnv::empty();
    fs::create_dir(env.path("tmp")).unwrap();
    env.write("kubeconfig", "not: [a kubeconfig");
    let temporary = env.path("tmp").display().to_string();
    env.variables.extend([("TMPDIR", temporary), ("KUBECONFIG", "kubeconfig".into()), ("PATH", String::new())]);
    env
}

fn assert_nothing_left(env: &TestEnv, files: usize) {
    assert_eq!([env.path("tmp"), env.path("")].map(|folder| fs::read_dir(folder).unwrap().count()), [0, files]);
}

#[tokio::test]
async fn the_demo_plays_its_scenario_and_leaves_no_files_behind() {
    let mut env = isolated_env();
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    env.variables.push(("HTTPS_PROXY", format!("http://{}", proxy.local_addr().unwrap())));
    let output = env.run(&["demo", "--once", "-o", "json"]).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    assert_contains_all(&output.stderr, &["This is a simulation", "fleetup why", "/metrics", "ended as expected"]);
    assert_contains_all(&output.stderr, &["dns on shop-01-eu: Upgraded", "dns on shop-01-eu: Incident: Unhealthy"]);

    let status: Value = serde_json::from_str(&output.stdout).unwrap();
    let upgrades = status["rollouts"][0]["upgrades"].as_array().unwrap();
    let count = |expected: &str| {
        upgrades
            .iter()
            .filter(|upgrade| format!("{} {}", phase_and_reason(upgrade), upgrade["stream"]).starts_with(expected))
            .count()
    };
    assert_eq!((upgrades.len(), count("RolledBack"), count("Deferred Unreachable")), (20, 1, 1));
    assert!(count("Upgraded \"y\"") > 0 && count("Upgraded \"z\"") > 0);

    let dns = &status["rollouts"][1];
    let ends: Vec<_> = dns["upgrades"].as_array().unwrap().iter().map(phase_and_reason).collect();
    assert_eq!((phase_and_reason(dns), &ends[0]), ("Halted Halted".into(), &"RolledBack SoakFailed".into()));
    assert_eq!(ends[1..], ["Pending Halted"; 4]);
    assert_nothing_left(&env, 2);
}

#[tokio::test]
async fn an_interrupted_demo_cleans_up_and_its_hints_work() {
    let env = isolated_env();
    let log = fs::File::create(env.path("log")).unwrap();
    let mut demo = env.command(&["demo", "--clusters", "4"]).stdout(Stdio::null()).stderr(log).spawn().unwrap();
    let output = wait_until(async || env.read("log"), |log| log.contains("Upgrading")).await;
    let hint: Vec<_> = output.lines().find(|line| line.contains("fleetup why")).unwrap().split_whitespace().collect();
    assert_contains_all(env.run(&hint[1..]).await.stdout, &["statefulset/shop/cart"]);
    crate::support::test_env::signal(&demo, "INT").await;
    assert_eq!(demo.wait().await.unwrap().code(), Some(0));
    assert_nothing_left(&env, 3);
}

#[tokio::test]
async fn init_writes_a_valid_paused_file_for_any_context_and_never_overwrites() {
    let mut member = Member::empty(Backend::RealA, "one").await;
    let proxy = member.start_proxy().await;
    let env = TestEnv::empty();
    let contexts =
        ["dev", "arn:aws:eks:eu-west-1:1:cluster/shop", "a/b", "a-b", "null", "1.30", "x: \"y\"\n# z", "日本"];
    let mut config = kubeconfig("c", &member.cluster, &member.user);
    let entry = |name, cluster| json!({"name": name, "context": {"cluster": cluster, "user": "c"}});
    config["contexts"] = contexts.iter().map(|name| entry(name, "c")).chain([entry(&"dangling", "gone")]).collect();
    fs::create_dir(env.path(".kube")).unwrap();
    env.write(".kube/config", config.to_string());

    assert_contains_all(env.run(&["init"]).await.stdout, &["8 clusters"]);
    let checked = env.run_json(&["check"], 0).await;
    let found: Vec<_> =
        checked["clusters"].as_array().unwrap().iter().map(|cluster| cluster["context"].as_str().unwrap()).collect();
    assert_eq!(found, contexts);
    assert_contains_all(
        upgrade(&env.run_once(1).await, "dev")["blockers"].to_string(),
        &["no StatefulSet shop/cart", "Paused"],
    );
    assert_eq!(proxy.writes(), [""; 0]);

    let written = env.read("fleet.yaml");
    assert_contains_all(&written, &["$schema=./.fleet.schema.json", "Left out: context \"dangling\""]);
    assert_eq!(env.read(".fleet.schema.json"), env.run(&["schema"]).await.stdout);
    assert_eq!((env.run(&["init"]).await.code, env.read("fleet.yaml")), (2, written));
}

#[tokio::test]
async fn init_without_a_kubeconfig_says_what_to_do() {
    let env = TestEnv::empty();
    let output = env.run(&["init"]).await;
    assert_eq!((output.code, env.path("fleet.yaml").exists()), (2, false));
    assert_contains_all(output.stderr, &[".kube/config", "fleetup demo"]);
}

#[tokio::test]
async fn the_schema_accepts_the_examples_and_rejects_a_misspelt_key() {
    let schema = serde_json::from_str(&TestEnv::empty().run(&["schema"]).await.stdout).unwrap();
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    compiler.add_resource("urn:fleet", schema).unwrap();
    let index = compiler.compile("urn:fleet", &mut schemas).unwrap();
    // Reads YAML as editors do: `y` is the name of a stream, and not a boolean.
    let mut options = serde_saphyr::Options::default();
    options.strict_booleans = true;
    let validate = |text: &str| {
        schemas
            .validate(&serde_saphyr::from_str_with_options(text, options.clone()).unwrap(), index)
            .map_err(|error| format!("{error:#}"))
    };
    for example in [include_str!("../../../config/fleet.yaml"), include_str!("../../../config/discovery.yaml")] {
        assert_eq!(validate(example), Ok(()));
        assert!(validate(&example.replace("namespace:", "namspace:")).is_err());
    }
}

#[tokio::test]
async fn every_command_has_a_help_example_and_shell_completion() {
    let env = TestEnv::empty();
    let help = env.run(&["--help"]).await.stdout;
    let completions = env.run(&["completions", "bash"]).await.stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert!(commands.contains(&"run"), "{help}");
    for command in commands {
        let help = env.run(&[command, "--help"]).await.stdout;
        assert_contains_all(help.split_once("\nExample").expect(command).1, &[&format!("fleetup {command}")]);
        assert_contains_all(&completions, &[&format!("fleetup,{command})")]);
    }
}
