//! Lists public names, one per line. The same code lists the names of a release and of the current binary.

use std::collections::BTreeSet;

use fleetup::sim::remote::{items, text};
use regex::Regex;
use serde_json::{Value, json};

use super::{RELEASE, Release};
use crate::support::{
    member::{Backend, Member},
    test_env::{Daemon, TestEnv, rollout},
};

pub type Names = BTreeSet<String>;

#[track_caller]
pub fn assert_none_gone(release: Release, file: &str, found: &Names) {
    let pinned = release.read(&format!("names/{file}"));
    let gone: Vec<_> = pinned.lines().filter(|name| !found.contains(*name)).collect();
    assert!(!pinned.is_empty() && gone.is_empty(), "these of {file} are gone: {gone:#?}");
}

fn fields(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// Adds the paths of a schema's fields, and their allowed values. Type names are not public, so references are
/// followed.
fn add_schema(names: &mut Names, root: &Value, schema: &Value, path: &str, outer: &[&str]) {
    if let Some(reference) = schema["$ref"].as_str().filter(|reference| !outer.contains(reference)) {
        let referred = root.pointer(reference.trim_start_matches('#')).unwrap();
        add_schema(names, root, referred, path, &[outer, &[reference]].concat());
    }
    for value in items(&schema["enum"]).chain(schema.get("const")).filter_map(Value::as_str) {
        names.insert(format!("{path} = {value}"));
    }
    for choice in ["oneOf", "anyOf", "allOf"].into_iter().flat_map(|key| items(&schema[key])) {
        add_schema(names, root, choice, path, outer);
    }
    for (key, field) in fields(&schema["properties"]) {
        names.insert(format!("{path}.{key}"));
        add_schema(names, root, field, &format!("{path}.{key}"), outer);
    }
    for (key, step) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[key].is_object() {
            add_schema(names, root, &schema[key], &format!("{path}{step}"), outer);
        }
    }
}

fn add_value(names: &mut Names, value: &Value, path: &str) {
    for (key, field) in fields(value) {
        names.insert(format!("{path}.{key}"));
        add_value(names, field, &format!("{path}.{key}"));
    }
    for item in items(value) {
        add_value(names, item, &format!("{path}[]"));
    }
}

pub async fn fleet_file_names() -> Names {
    let schema: Value = serde_json::from_str(&TestEnv::empty().run_ok("schema").await).unwrap();
    let mut names = Names::new();
    add_schema(&mut names, &schema, &schema, "", &[]);
    names
}

/// Commands, their flags and the flags' values, as the help lists them.
pub async fn command_names() -> Names {
    let env = TestEnv::empty();
    let flag = Regex::new(r"^ +(?:(-\w), )?(--[\w-]+)(?:.*\[possible values: (.*?)\])?").unwrap();
    let mut names = Names::new();
    let mut commands = vec![String::new()];
    while let Some(command) = commands.pop() {
        let help = env.run_ok(format!("{command} -h").trim()).await;
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        for name in listed.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help") {
            commands.push(format!("{command} {name}"));
        }
        names.insert(format!("fleetup{command}"));
        for found in help.lines().filter_map(|line| flag.captures(line)) {
            let long = &found[2];
            names.insert(format!("fleetup{command} {long}"));
            names.extend(found.get(1).map(|short| format!("fleetup{command} {long} is {}", short.as_str())));
            for value in found.get(3).into_iter().flat_map(|values| values.as_str().split(", ")) {
                names.insert(format!("fleetup{command} {long} {value}"));
            }
        }
    }
    names
}

const SETTINGS: &str = r#"
fleet = "fleet.yaml"
state = "state"
listen = "127.0.0.1:0"
retention = "90d"
probe_interval = "60s"
log_format = "json"
exec_plugins = ["aws eks get-token"]
tls = {cert_file = "tls.crt", key_file = "tls.key"}
server = "https://fleetup.invalid"
ca_file = "ca.crt"
token_file = "token"
tokens = [{name = "a", role = "viewer", file = "token"}, {name = "b", role = "operator", env = "TOKEN"}]
"#;

/// Each variable has a value that changes a command's exit code, which proves that the variable is read. `ADDRESS`
/// stands for a server that the test has started.
const VARIABLES: [(&str, &str, &str); 11] = [
    ("FLEETUP_FLEET", "absent.yaml", "check"),
    ("FLEETUP_LISTEN", "127.0.0.1:port", "check"),
    ("FLEETUP_RETENTION", "long", "check"),
    ("FLEETUP_PROBE_INTERVAL", "often", "check"),
    ("FLEETUP_LOG_FORMAT", "xml", "check"),
    ("FLEETUP_TLS_CERT_FILE", "absent.crt", "run --once"),
    ("FLEETUP_TLS_KEY_FILE", "absent.key", "run --once"),
    ("FLEETUP_STATE", "absent", "status"),
    ("FLEETUP_SERVER", "ftp://ADDRESS", "status"),
    ("FLEETUP_TOKEN_FILE", "absent", "status --server http://ADDRESS"),
    ("FLEETUP_CA_FILE", "absent", "status --server https://ADDRESS"),
];

/// The exit codes of commands. They also show which settings and variables are read.
pub async fn exit_code_names() -> Names {
    let member = Member::running(Backend::Simulated, "one", "1.0.0").await;
    member.inject(|faults| faults.crashing.extend(["3.0.0".into()]));
    let mut env = TestEnv::new(&[&member], rollout("1.0.0", json!({})));
    env.write("settings.toml", SETTINGS);
    env.write("unknown.toml", "no_such_key = 1");
    env.write("broken.yaml", "rollouts: [{}]");
    let address = text(&member.cluster["server"]).trim_start_matches("https://");
    let mut names = Names::new();
    let mut record = async |env: &TestEnv, case: &str, command: &str| {
        let code = env.run(&command.replace("ADDRESS", address).split(' ').collect::<Vec<_>>()).await.code;
        names.insert(format!("{case}: `{command}` exits with {code}"));
    };
    record(&env, "every setting", "check --settings settings.toml").await;
    for command in ["no-such-command", "check --no-such-flag", "check -f broken.yaml", "check --settings unknown.toml"]
    {
        record(&env, "bad usage", command).await;
    }
    for command in ["check", "plan", "run --once", "status", "history", "why one", "rbac", "state export out.jsonl"] {
        record(&env, "up to date", command).await;
    }
    for command in ["state export out.jsonl", "state import out.jsonl", "pause absent", "retry cart --cluster one"] {
        record(&env, "refused", command).await;
    }
    for (name, value, command) in VARIABLES {
        env.variables = vec![(name, value.replace("ADDRESS", address))];
        record(&env, &format!("{name}={value}"), command).await;
    }
    env.variables.clear();
    for (case, change, commands) in [
        ("a good version", json!({"version": "1.1.0"}), &["run --once"][..]),
        ("not yet due", json!({"version": "2.0.0", "upgradeAt": "2100-01-01T00:00:00Z"}), &["run --timeout 1s"]),
        ("aborted", json!({}), &["abort cart", "run --once"]),
        (
            "a bad version",
            json!({"version": "3.0.0", "upgradeAt": "2000-01-01T00:00:00Z"}),
            &["run --once", "plan", "status"],
        ),
    ] {
        env.patch_rollout(change);
        for command in commands {
            record(&env, case, command).await;
        }
    }
    names
}

/// Routes with their parameters, request bodies and responses.
pub async fn api_names(daemon: &Daemon<'_>) -> Names {
    let api: Value = serde_json::from_str(&daemon.text("/api/v1/openapi.json").await).unwrap();
    let mut names = Names::new();
    for (route, methods) in fields(&api["paths"]) {
        for (method, operation) in fields(methods) {
            let route = format!("{} {route}", method.to_uppercase());
            for parameter in items(&operation["parameters"]) {
                let path = format!("{route} ?{}", text(&parameter["name"]));
                add_schema(&mut names, &api, &parameter["schema"], &path, &[]);
                names.insert(path);
            }
            let responses = fields(&operation["responses"]).map(|(code, response)| (code.as_str(), response));
            for (part, message) in responses.chain(operation.get("requestBody").map(|body| ("body", body))) {
                names.insert(format!("{route} {part}"));
                for (_, content) in fields(&message["content"]) {
                    add_schema(&mut names, &api, &content["schema"], &format!("{route} {part} "), &[]);
                }
            }
        }
    }
    for route in ["/", "/metrics", "/healthz", "/readyz"] {
        names.insert(format!("{route} answers {}", daemon.request(route).send().await.unwrap().status().as_u16()));
    }
    names
}

/// The fields that the commands print for the pinned fleet.
pub async fn output_names(env: &TestEnv) -> Names {
    let mut names = Names::new();
    for command in ["check", "plan", "status", "history --limit 10000", "why paused"] {
        let output = env.run(&command.split(' ').chain(["-o", "json"]).collect::<Vec<_>>()).await;
        let printed = serde_json::from_str(&output.stdout).expect(&output.stderr);
        add_value(&mut names, &printed, &format!("{} ", command.split(' ').next().unwrap()));
    }
    names
}

/// Each metric's type, and each of its labels.
pub fn metric_names(scrape: &str) -> Names {
    let label = Regex::new(r#"(\w+)="(?:[^"\\]|\\.)*""#).unwrap();
    let mut names = Names::new();
    for line in scrape.lines() {
        if let Some(declared) = line.strip_prefix("# TYPE ") {
            names.insert(declared.to_owned());
        } else if let Some((name, labels)) = line.split_once('{')
            && !line.starts_with('#')
        {
            names.extend(label.captures_iter(labels).map(|found| format!("{name}{{{}}}", &found[1])));
        }
    }
    names
}

#[tokio::test]
async fn no_command_flag_or_key_of_the_fleet_file_is_gone() {
    assert_none_gone(RELEASE, "commands.txt", &command_names().await);
    assert_none_gone(RELEASE, "fleet-file.txt", &fleet_file_names().await);
}

#[tokio::test]
async fn settings_and_exit_codes_are_unchanged() {
    assert_none_gone(RELEASE, "outcomes.txt", &exit_code_names().await);
}
