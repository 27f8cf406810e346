//! A test's folder with its fleet file, and the built binary running in that folder.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::Stdio,
};

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{
    WAIT_TIMEOUT, control_plane,
    member::Member,
    programs::{find, free_port},
    wait_until,
};

/// A temporary folder with a fleet file and kubeconfigs, in which a test runs fleetup.
pub struct TestEnv {
    folder: TempDir,
    clusters: Vec<Value>,
    /// More top-level keys of the fleet file.
    pub extra_keys: Value,
    /// Environment variables for every command.
    pub variables: Vec<(&'static str, String)>,
}

/// The exit code and the output of a fleetup command.
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A rollout of the StatefulSet `cart` to `version`, with short timers. `extra` is merged over the rollout.
pub fn rollout(version: &str, extra: Value) -> Value {
    let mut rollout = json!({
        "name": "cart",
        "version": version,
        "driver": {"statefulSet": {"namespace": "{{ cluster.labels.namespace }}", "name": "cart"}},
        "stableFor": "100ms",
        "faultyFor": "200ms",
    });
    json_patch::merge(&mut rollout, &extra);
    rollout
}

/// A cluster's upgrade in the first rollout.
pub fn upgrade(status: &Value, cluster: &str) -> Value {
    let mut upgrades = status["rollouts"][0]["upgrades"].as_array().into_iter().flatten();
    upgrades.find(|upgrade| upgrade["cluster"] == cluster).cloned().unwrap_or_default()
}

/// The phase, and the reason if there is one: `Failed PodFaulty`.
pub fn phase_and_reason(upgrade: &Value) -> String {
    ["phase", "reason"].map(|key| upgrade[key].as_str().unwrap_or_default()).join(" ").trim().to_owned()
}

pub async fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &kill]).status().await.unwrap().success());
}

pub fn parse_time(value: &Value) -> jiff::Timestamp {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a time")).parse().unwrap()
}

pub fn http_client() -> reqwest::Client {
    fleetup::install_crypto_provider();
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

impl TestEnv {
    pub fn new(members: &[&Member], rollout: Value) -> Self {
        let mut env = Self::empty();
        for member in members {
            env.add_cluster(&member.name, member);
        }
        env.write_fleet(&[rollout]);
        env
    }

    pub fn empty() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            clusters: Vec::new(),
            extra_keys: json!({}),
            variables: Vec::new(),
        }
    }

    /// Adds a cluster to the next fleet file. The part of `name` before any `-` becomes the cluster's label `env`.
    pub fn add_cluster(&mut self, name: &str, member: &Member) {
        let file = format!("{name}.kubeconfig");
        self.write(&file, control_plane::kubeconfig(name, &member.cluster, &member.user).to_string());
        self.clusters.push(json!({"name": name, "kubeconfig": file, "labels": {"namespace": member.namespace, "env": name.split('-').next()}}));
    }

    /// Makes the daemon use a ServiceAccount in this member, with only the permissions that `rbac` prints.
    pub async fn use_least_permissions(&self, member: &Member) {
        let name = &member.name;
        let account = &member.namespace;
        let printed = self.run_ok(&format!("rbac --cluster {name} --service-account {account}:{account}")).await;
        member.kubectl(&["apply", "-f", "-"], &printed).await;
        let user = json!({"token": member.kubectl(&["create", "token", account], "").await.trim()});
        self.write(&format!("{name}.kubeconfig"), control_plane::kubeconfig(name, &member.cluster, &user).to_string());
    }

    pub fn remove_cluster(&mut self, name: &str) {
        self.clusters.retain(|cluster| cluster["name"] != name);
    }

    /// Writes the fleet file with these rollouts, the clusters that were added, and `extra_keys`.
    pub fn write_fleet(&self, rollouts: &[Value]) {
        let mut fleet = json!({"clusters": self.clusters, "rollouts": rollouts});
        json_patch::merge(&mut fleet, &self.extra_keys);
        self.write("fleet.yaml", format!("{fleet:#}"));
    }

    pub fn write_script(&self, name: &str, content: &str) {
        self.write(name, content);
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Replaces the file atomically with a rename, as editors do.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path("incoming"), content).unwrap();
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::rename(self.path("incoming"), self.path(name)).unwrap();
    }

    /// The content of a file in the test's folder, or an empty text if the file is missing.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// A fleetup command with a cleared environment, so that it can never use the developer's kubeconfig.
    pub fn command(&self, args: &[&str]) -> Command {
        self.command_of(&std::env::var("FLEETUP_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_fleetup").into()), args)
    }

    /// Like [`Self::command`], for another build of fleetup.
    pub fn command_of(&self, binary: &str, args: &[&str]) -> Command {
        let mut command = Command::new(binary);
        command.args(args).current_dir(self.folder.path()).stdin(Stdio::null()).kill_on_drop(true).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.folder.path());
        command.env("FLEETUP_LISTEN", "127.0.0.1:0").envs(self.variables.iter().cloned());
        command
    }

    pub async fn run(&self, args: &[&str]) -> CommandOutput {
        let log = format!("{:08x}.log", fastrand::u32(..));
        let mut command = self.command(args);
        let child = command.stdout(Stdio::piped()).stderr(File::create(self.path(&log)).unwrap()).spawn().unwrap();
        let output = tokio::time::timeout(WAIT_TIMEOUT, child.wait_with_output()).await;
        let stderr = self.read(&log);
        fs::remove_file(self.path(&log)).unwrap();
        let output = output.unwrap_or_else(|_| panic!("fleetup {args:?} did not end:\n{stderr}")).unwrap();
        CommandOutput { code: output.status.code().unwrap(), stdout: String::from_utf8(output.stdout).unwrap(), stderr }
    }

    /// Runs a command with `-o json`, asserts the exit code, and returns the parsed output.
    pub async fn run_json(&self, args: &[&str], code: i32) -> Value {
        let output = self.run(&[args, &["-o", "json"]].concat()).await;
        assert_eq!(output.code, code, "{}\n{}", output.stderr, output.stdout);
        serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {}", output.stderr))
    }

    /// Runs `run --once`, asserts the exit code, and returns the status.
    pub async fn run_once(&self, code: i32) -> Value {
        self.run_json(&["run", "--once"], code).await
    }

    /// The blockers that `plan` reports for the first rollout in the cluster `one`, one per line.
    pub async fn plan_blockers(&self) -> String {
        let planned = self.run(&["plan", "-o", "json"]).await;
        let upgrade = upgrade(&serde_json::from_str(&planned.stdout).expect(&planned.stderr), "one");
        items(&upgrade["blockers"])
            .map(|blocker| format!("{}: {}\n", text(&blocker["reason"]), text(&blocker["message"])))
            .collect()
    }

    /// The messages of the events of one kind.
    pub async fn events(&self, kind: &str) -> Vec<String> {
        let history = self.run_json(&["history", "--limit", "1000"], 0).await;
        items(&history["events"])
            .filter(|event| event["kind"] == kind)
            .map(|event| text(&event["message"]).to_owned())
            .collect()
    }

    /// Edits the fleet file that is on disk.
    pub fn edit_fleet(&self, edit: impl FnOnce(&mut Value)) {
        let mut fleet: Value = serde_json::from_str(&self.read("fleet.yaml")).unwrap();
        edit(&mut fleet);
        self.write("fleet.yaml", fleet.to_string());
    }

    /// Merges `extra` over the first rollout in the fleet file.
    pub fn patch_rollout(&self, extra: Value) {
        self.edit_fleet(|fleet| json_patch::merge(&mut fleet["rollouts"][0], &extra));
    }

    /// Replaces the fleet file's freezes with one that covers the present and every cluster.
    pub fn freeze(&self) {
        self.edit_fleet(|fleet| {
            fleet["freezes"] = json!([{"name": "now", "from": "2020-01-01", "to": "2100-01-01", "timezone": "UTC"}])
        });
    }

    pub fn unfreeze(&self) {
        self.edit_fleet(|fleet| fleet["freezes"] = json!([]));
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub async fn run_ok(&self, command: &str) -> String {
        let output = self.run(&command.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(output.code, 0, "{command}: {}", output.stderr);
        output.stdout
    }

    /// Like [`Self::run_ok`], but retries while the target is busy. After a failed soak the daemon resumes the attempt
    /// to record the failure, and refuses commands meanwhile.
    pub async fn run_ok_when_idle(&self, command: &str) {
        let try_command = async || {
            let CommandOutput { code, stderr, .. } = self.run(&command.split(' ').collect::<Vec<_>>()).await;
            (code, stderr)
        };
        let is_busy = |stderr: &str| stderr.contains("changed phase first") || stderr.contains("has to end first");
        let (code, stderr) = wait_until(try_command, |(_, stderr)| !is_busy(stderr)).await;
        assert_eq!(code, 0, "{command}: {stderr}");
    }

    /// The versions and the result of each attempt, such as `1.0.0 2.0.0 succeeded`.
    pub async fn attempts(&self) -> Vec<String> {
        let history = self.run_json(&["history"], 0).await;
        let line = |attempt: &Value| ["from", "to", "result"].map(|key| attempt[key].as_str().unwrap_or("-")).join(" ");
        history["attempts"].as_array().unwrap().iter().map(line).collect()
    }

    /// Starts a daemon, and waits until the daemon has written its address.
    pub async fn start_daemon(&self, args: &[&str]) -> Daemon<'_> {
        fs::remove_file(self.path(".fleetup/address")).ok();
        let mut daemon = self.spawn_with_log(&mut self.command(&[&["run"], args].concat()), String::new());
        let address = wait_until(async || self.read(".fleetup/address"), |address| !address.is_empty()).await;
        daemon.address = address.trim().split_once("://").unwrap().1.to_owned();
        daemon
    }

    /// Shifts the command's wall clock by the offset in the file `clock`, such as `+3h`.
    pub fn set_clock_by_file<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_PRELOAD", find("libfaketime.so")).env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
        command
            .envs(["FAKETIME_CACHE_DURATION", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|flag| (flag, "1")))
    }

    /// Starts a daemon on a free port without waiting for it. This also suits a daemon with no state folder for its
    /// address.
    pub fn spawn_daemon(&self, command: &mut Command) -> Daemon<'_> {
        let address = format!("127.0.0.1:{}", free_port());
        self.spawn_with_log(command.env("FLEETUP_LISTEN", &address), address)
    }

    pub fn spawn_with_log(&self, command: &mut Command, address: String) -> Daemon<'_> {
        let log = File::options().create(true).append(true).open(self.path("daemon.log")).unwrap();
        Daemon {
            env: self,
            child: command.stderr(log).stdout(Stdio::null()).spawn().unwrap(),
            address,
            client: http_client(),
        }
    }
}

/// A running `fleetup run`. The process is killed when this is dropped.
pub struct Daemon<'a> {
    env: &'a TestEnv,
    child: Child,
    pub address: String,
    client: reqwest::Client,
}

impl Daemon<'_> {
    /// Sends this token with every later request.
    pub fn use_token(&mut self, token: &str) {
        let header = (http::header::AUTHORIZATION, format!("Bearer {token}").parse().unwrap());
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        self.client = builder.default_headers([header].into_iter().collect()).build().unwrap();
    }

    pub fn request(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.get(format!("http://{}{path}", self.address))
    }

    pub async fn text(&self, path: &str) -> String {
        self.request(path).send().await.unwrap().text().await.unwrap()
    }

    /// The status, or null while the daemon does not answer.
    pub async fn status(&self) -> Value {
        self.try_text("/api/v1/status").await.map_or(Value::Null, |text| serde_json::from_str(&text).unwrap())
    }

    pub async fn try_text(&self, path: &str) -> Option<String> {
        self.request(path).send().await.ok()?.text().await.ok()
    }

    pub async fn is_ready(&self) -> bool {
        self.try_text("/readyz").await.is_some_and(|text| text == "ok\n")
    }

    pub async fn is_leader(&self) -> bool {
        self.metric("leader", &[]).await == Some(1.0)
    }

    pub fn pid(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// Waits for a cluster's [`phase_and_reason`] to start with `expected`, and returns the cluster's upgrade.
    pub async fn wait_for_upgrade(&self, cluster: &str, expected: &str) -> Value {
        wait_until(
            async || upgrade(&self.status().await, cluster),
            |upgrade| phase_and_reason(upgrade).starts_with(expected),
        )
        .await
    }

    /// Waits for the first rollout's own [`phase_and_reason`] to equal `expected`, and returns the rollout.
    pub async fn wait_for_run(&self, expected: &str) -> Value {
        wait_until(async || self.status().await["rollouts"][0].take(), |rollout| phase_and_reason(rollout) == expected)
            .await
    }

    /// The sum of the metric's samples whose line contains all these parts. `None` if no sample matches.
    pub async fn metric(&self, name: &str, parts: &[&str]) -> Option<f64> {
        let text = self.try_text("/metrics").await?;
        let named = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(&format!("fleetup_{name}")));
        let matching = named.filter(|line| parts.iter().all(|part| line.contains(part)));
        matching.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).reduce(|a, b| a + b)
    }

    pub async fn kill(mut self) {
        self.child.kill().await.unwrap();
    }

    pub async fn signal(&self, name: &str) {
        signal(&self.child, name).await;
    }

    pub async fn exit_code(mut self) -> Option<i32> {
        tokio::time::timeout(WAIT_TIMEOUT, self.child.wait()).await.expect("the daemon should end").unwrap().code()
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        // A command that follows must not find the daemon while it is dying.
        self.child.start_kill().ok();
        while let Ok(None) = self.child.try_wait() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        if std::thread::panicking() {
            eprintln!("The daemon's log:\n{}", self.env.read("daemon.log"));
        }
    }
}
