//! A folder with a fleet file, and the built binary running in it.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::Stdio,
};

use fleetup::sim::remote::{items, text};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{
    WAIT_TIMEOUT,
    member::Member,
    plane,
    programs::{find, free_port},
    wait_until,
};

pub struct TestEnv {
    folder: TempDir,
    clusters: Vec<Value>,
    /// More top-level keys of the fleet file.
    pub extra_keys: Value,
    pub variables: Vec<(&'static str, String)>,
}

pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Moves `cart` to `version`, with short clocks. `more` is merged over it.
pub fn rollout(version: &str, more: Value) -> Value {
    let mut rollout = json!({
        "name": "cart",
        "version": version,
        "driver": {"statefulSet": {"namespace": "{{ cluster.labels.namespace }}", "name": "cart"}},
        "stableFor": "100ms",
        "faultyFor": "200ms",
    });
    json_patch::merge(&mut rollout, &more);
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
        let mut lab = Self::empty();
        members.iter().for_each(|member| lab.add_cluster(&member.name, member));
        lab.write_fleet(&[rollout]);
        lab
    }

    pub fn empty() -> Self {
        Self {
            folder: tempfile::tempdir().unwrap(),
            clusters: Vec::new(),
            extra_keys: json!({}),
            variables: Vec::new(),
        }
    }

    /// The name, up to any `-`, is also its label `env`.
    pub fn add_cluster(&mut self, name: &str, member: &Member) {
        let file = format!("{name}.kubeconfig");
        self.write(&file, plane::kubeconfig(name, &member.cluster, &member.user).to_string());
        self.clusters.push(json!({"name": name, "kubeconfig": file, "labels": {"namespace": member.namespace, "env": name.split('-').next()}}));
    }

    /// From now on the daemon is a ServiceAccount there, with what `rbac` prints and no more.
    pub async fn use_least_permissions(&self, member: &Member) {
        let (name, account) = (&member.name, &member.namespace);
        let printed = self.run_ok(&format!("rbac --cluster {name} --service-account {account}:{account}")).await;
        member.kubectl(&["apply", "-f", "-"], &printed).await;
        let user = json!({"token": member.kubectl(&["create", "token", account], "").await.trim()});
        self.write(&format!("{name}.kubeconfig"), plane::kubeconfig(name, &member.cluster, &user).to_string());
    }

    pub fn remove_cluster(&mut self, name: &str) {
        self.clusters.retain(|cluster| cluster["name"] != name);
    }

    pub fn write_fleet(&self, rollouts: &[Value]) {
        let mut fleet = json!({"clusters": self.clusters, "rollouts": rollouts});
        json_patch::merge(&mut fleet, &self.extra_keys);
        self.write("fleet.yaml", format!("{fleet:#}"));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// By a rename, as editors do.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path("incoming"), content).unwrap();
        fs::rename(self.path("incoming"), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// Nothing of the developer's environment gets in, least of all a kubeconfig.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command =
            Command::new(std::env::var("FLEETUP_TEST_BINARY").unwrap_or(env!("CARGO_BIN_EXE_fleetup").into()));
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

    pub async fn run_json(&self, args: &[&str], code: i32) -> Value {
        let finished = self.run(&[args, &["-o", "json"]].concat()).await;
        assert_eq!(finished.code, code, "{}\n{}", finished.stderr, finished.stdout);
        serde_json::from_str(&finished.stdout).unwrap_or_else(|error| panic!("{error}: {}", finished.stderr))
    }

    /// Runs to the end, expecting this exit code, and returns the status.
    pub async fn run_once(&self, code: i32) -> Value {
        self.run_json(&["run", "--once"], code).await
    }

    /// What `plan` has against the first rollout in the cluster `one`, a line for each; or nothing.
    pub async fn plan_blockers(&self) -> String {
        let planned = self.run(&["plan", "-o", "json"]).await;
        let upgrade = upgrade(&serde_json::from_str(&planned.stdout).expect(&planned.stderr), "one");
        items(&upgrade["blockers"]).map(|it| format!("{}: {}\n", text(&it["reason"]), text(&it["message"]))).collect()
    }

    /// The messages of the events of one kind.
    pub async fn events(&self, kind: &str) -> Vec<String> {
        let history = self.run_json(&["history", "--limit", "1000"], 0).await;
        items(&history["events"]).filter(|it| it["kind"] == kind).map(|it| text(&it["message"]).to_owned()).collect()
    }

    /// Changes the fleet file as it is.
    pub fn edit_fleet(&self, edit: impl FnOnce(&mut Value)) {
        let mut fleet: Value = serde_json::from_str(&self.read("fleet.yaml")).unwrap();
        edit(&mut fleet);
        self.write("fleet.yaml", fleet.to_string());
    }

    /// Merges this over the first rollout.
    pub fn patch_rollout(&self, more: Value) {
        self.edit_fleet(|fleet| json_patch::merge(&mut fleet["rollouts"][0], &more));
    }

    pub fn freeze(&self) {
        self.edit_fleet(|fleet| {
            fleet["freezes"] = json!([{"name": "now", "from": "2020-01-01", "to": "2100-01-01", "timezone": "UTC"}])
        });
    }

    pub fn unfreeze(&self) {
        self.edit_fleet(|fleet| fleet["freezes"] = json!([]));
    }

    /// Gives a command that must work, and returns what it says.
    pub async fn run_ok(&self, command: &str) -> String {
        let finished = self.run(&command.split(' ').collect::<Vec<_>>()).await;
        assert_eq!(finished.code, 0, "{command}: {}", finished.stderr);
        finished.stdout
    }

    /// After a failed soak the attempt is taken up once more, to mark the failure, and takes no command meanwhile.
    pub async fn run_ok_when_idle(&self, command: &str) {
        let give = async || {
            let CommandOutput { code, stderr, .. } = self.run(&command.split(' ').collect::<Vec<_>>()).await;
            (code, stderr)
        };
        let is_busy = |said: &str| said.contains("moved on meanwhile") || said.contains("has to end first");
        let (code, said) = wait_until(give, |(_, said)| !is_busy(said)).await;
        assert_eq!(code, 0, "{command}: {said}");
    }

    /// Each attempt, as `1.0.0 2.0.0 succeeded`.
    pub async fn attempts(&self) -> Vec<String> {
        let history = self.run_json(&["history"], 0).await;
        let line = |attempt: &Value| ["from", "to", "result"].map(|key| attempt[key].as_str().unwrap_or("-")).join(" ");
        history["attempts"].as_array().unwrap().iter().map(line).collect()
    }

    pub async fn start_daemon(&self, args: &[&str]) -> Daemon<'_> {
        fs::remove_file(self.path(".fleetup/address")).ok();
        let mut daemon = self.spawn_with_log(&mut self.command(&[&["run"], args].concat()), String::new());
        let address = wait_until(async || self.read(".fleetup/address"), |address| !address.is_empty()).await;
        daemon.address = address.trim().split_once("://").unwrap().1.to_owned();
        daemon
    }

    /// Its wall clock is off by what the file `clock` says, such as `+3h`.
    pub fn set_clock_by_file<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("LD_PRELOAD", find("libfaketime.so")).env("FAKETIME_TIMESTAMP_FILE", self.path("clock"));
        command
            .envs(["FAKETIME_CACHE_DURATION", "FAKETIME_DONT_FAKE_MONOTONIC", "NO_FAKE_STAT"].map(|flag| (flag, "1")))
    }

    /// For a daemon that has no folder to leave its address in, or that is not waited for.
    pub fn spawn_daemon(&self, command: &mut Command) -> Daemon<'_> {
        let address = format!("127.0.0.1:{}", free_port());
        self.spawn_with_log(command.env("FLEETUP_LISTEN", &address), address)
    }

    fn spawn_with_log(&self, command: &mut Command, address: String) -> Daemon<'_> {
        let log = File::options().create(true).append(true).open(self.path("daemon.log")).unwrap();
        Daemon {
            lab: self,
            child: command.stderr(log).stdout(Stdio::null()).spawn().unwrap(),
            address,
            client: http_client(),
        }
    }
}

pub struct Daemon<'a> {
    lab: &'a TestEnv,
    child: Child,
    pub address: String,
    client: reqwest::Client,
}

impl Daemon<'_> {
    pub fn request(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.get(format!("http://{}{path}", self.address))
    }

    pub async fn text(&self, path: &str) -> String {
        self.request(path).send().await.unwrap().text().await.unwrap()
    }

    /// Null while it does not answer.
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

    /// Waits for a cluster's [`phase_and_reason`] to start with `expected`, and returns its upgrade.
    pub async fn wait_for_upgrade(&self, cluster: &str, expected: &str) -> Value {
        wait_until(
            async || upgrade(&self.status().await, cluster),
            |upgrade| phase_and_reason(upgrade).starts_with(expected),
        )
        .await
    }

    /// Waits for the first rollout's own [`phase_and_reason`] to be `expected`.
    pub async fn wait_for_run(&self, expected: &str) -> Value {
        wait_until(async || self.status().await["rollouts"][0].take(), |rollout| phase_and_reason(rollout) == expected)
            .await
    }

    /// The sum of the samples whose line has all these parts, if there are any.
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
        if std::thread::panicking() {
            eprintln!("The daemon's log:\n{}", self.lab.read("daemon.log"));
        }
    }
}
