//! `demo`, `init`, `schema`, `completions` and the help.

use std::{fs, process::Stdio};

use serde_json::{Value, json};

use crate::support::{
    assert_contains_all,
    lab::{TestEnv, phase_and_reason, upgrade},
    member::{Backend, Member},
    plane::kubeconfig,
    wait_until,
};

/// Its temporary folder is its own, and whatever the demo should not read is broken.
fn bare_machine() -> TestEnv {
    let mut lab = TestEnv::empty();
    fs::create_dir(lab.path("tmp")).unwrap();
    lab.write("kubeconfig", "not: [a kubeconfig");
    let temporary = lab.path("tmp").display().to_string();
    lab.variables.extend([("TMPDIR", temporary), ("KUBECONFIG", "kubeconfig".into()), ("PATH", String::new())]);
    lab
}

fn assert_nothing_left(lab: &TestEnv, files: usize) {
    assert_eq!([lab.path("tmp"), lab.path("")].map(|folder| fs::read_dir(folder).unwrap().count()), [0, files]);
}

#[tokio::test]
async fn the_demo_tells_its_story_and_leaves_nothing_behind() {
    let mut lab = bare_machine();
    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    lab.variables.push(("HTTPS_PROXY", format!("http://{}", proxy.local_addr().unwrap())));
    let finished = lab.run(&["demo", "--once", "-o", "json"]).await;
    assert_eq!(finished.code, 0, "{}", finished.stderr);
    assert_contains_all(&finished.stderr, &["This is a simulation", "fleetup why", "/metrics", "went as told"]);
    assert_contains_all(&finished.stderr, &["dns on shop-01-eu: Upgraded", "dns on shop-01-eu: Incident: Unhealthy"]);

    let status: Value = serde_json::from_str(&finished.stdout).unwrap();
    let upgrades = status["rollouts"][0]["upgrades"].as_array().unwrap();
    let count = |expected: &str| {
        upgrades.iter().filter(|it| format!("{} {}", phase_and_reason(it), it["stream"]).starts_with(expected)).count()
    };
    assert_eq!((upgrades.len(), count("RolledBack"), count("Deferred Unreachable")), (20, 1, 1));
    assert!(count("Upgraded \"y\"") > 0 && count("Upgraded \"z\"") > 0);

    let dns = &status["rollouts"][1];
    let ends: Vec<_> = dns["upgrades"].as_array().unwrap().iter().map(phase_and_reason).collect();
    assert_eq!((phase_and_reason(dns), &ends[0]), ("Halted Halted".into(), &"RolledBack SoakFailed".into()));
    assert_eq!(ends[1..], ["Pending Halted"; 4]);
    assert_nothing_left(&lab, 2);
}

#[tokio::test]
async fn an_interrupted_demo_cleans_up_and_its_hints_work() {
    let lab = bare_machine();
    let log = fs::File::create(lab.path("log")).unwrap();
    let mut demo = lab.command(&["demo", "--clusters", "4"]).stdout(Stdio::null()).stderr(log).spawn().unwrap();
    let said = wait_until(async || lab.read("log"), |log| log.contains("Upgrading")).await;
    let hint: Vec<_> = said.lines().find(|line| line.contains("fleetup why")).unwrap().split_whitespace().collect();
    assert_contains_all(lab.run(&hint[1..]).await.stdout, &["statefulset/shop/cart"]);
    crate::support::lab::signal(&demo, "INT").await;
    assert_eq!(demo.wait().await.unwrap().code(), Some(0));
    assert_nothing_left(&lab, 3);
}

#[tokio::test]
async fn init_writes_a_valid_paused_file_for_any_context_and_never_overwrites() {
    let mut member = Member::empty(Backend::RealA, "one").await;
    let (tap, lab) = (member.start_proxy().await, TestEnv::empty());
    let contexts =
        ["dev", "arn:aws:eks:eu-west-1:1:cluster/shop", "a/b", "a-b", "null", "1.30", "x: \"y\"\n# z", "日本"];
    let mut config = kubeconfig("c", &member.cluster, &member.user);
    let entry = |name, cluster| json!({"name": name, "context": {"cluster": cluster, "user": "c"}});
    config["contexts"] = contexts.iter().map(|name| entry(name, "c")).chain([entry(&"dangling", "gone")]).collect();
    fs::create_dir(lab.path(".kube")).unwrap();
    lab.write(".kube/config", config.to_string());

    assert_contains_all(lab.run(&["init"]).await.stdout, &["8 clusters"]);
    let checked = lab.run_json(&["check"], 0).await;
    let found: Vec<_> =
        checked["clusters"].as_array().unwrap().iter().map(|it| it["context"].as_str().unwrap()).collect();
    assert_eq!(found, contexts);
    assert_contains_all(
        upgrade(&lab.run_once(1).await, "dev")["blockers"].to_string(),
        &["no StatefulSet shop/cart", "Paused"],
    );
    assert_eq!(tap.writes(), [""; 0]);

    let written = lab.read("fleet.yaml");
    assert_contains_all(&written, &["$schema=./.fleet.schema.json", "Left out: context \"dangling\""]);
    assert_eq!(lab.read(".fleet.schema.json"), lab.run(&["schema"]).await.stdout);
    assert_eq!((lab.run(&["init"]).await.code, lab.read("fleet.yaml")), (2, written));
}

#[tokio::test]
async fn init_without_a_kubeconfig_says_what_to_do() {
    let lab = TestEnv::empty();
    let finished = lab.run(&["init"]).await;
    assert_eq!((finished.code, lab.path("fleet.yaml").exists()), (2, false));
    assert_contains_all(finished.stderr, &[".kube/config", "fleetup demo"]);
}

#[tokio::test]
async fn the_schema_takes_the_examples_and_no_misspelt_key() {
    let schema = serde_json::from_str(&TestEnv::empty().run(&["schema"]).await.stdout).unwrap();
    let (mut schemas, mut compiler) = (boon::Schemas::new(), boon::Compiler::new());
    compiler.add_resource("urn:fleet", schema).unwrap();
    let index = compiler.compile("urn:fleet", &mut schemas).unwrap();
    // As editors read YAML: `y` is a stream, and no boolean.
    let mut options = serde_saphyr::Options::default();
    options.strict_booleans = true;
    let validate = |text: &str| {
        schemas
            .validate(&serde_saphyr::from_str_with_options(text, options.clone()).unwrap(), index)
            .map_err(|it| format!("{it:#}"))
    };
    for example in [include_str!("../config/fleet.yaml"), include_str!("../config/discovery.yaml")] {
        assert_eq!(validate(example), Ok(()));
        assert!(validate(&example.replace("namespace:", "namspace:")).is_err());
    }
}

#[tokio::test]
async fn every_command_has_an_example_and_is_completed() {
    let lab = TestEnv::empty();
    let (help, completions) = (lab.run(&["--help"]).await.stdout, lab.run(&["completions", "bash"]).await.stdout);
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands: Vec<_> = listed.filter(|command| *command != "help").collect();
    assert!(commands.contains(&"run"), "{help}");
    for command in commands {
        let help = lab.run(&[command, "--help"]).await.stdout;
        assert_contains_all(help.split_once("\nExample").expect(command).1, &[&format!("fleetup {command}")]);
        assert_contains_all(&completions, &[&format!("fleetup,{command})")]);
    }
}
