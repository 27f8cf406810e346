//! Shows that the contract is open, with a driver that observes through a program and writes to no cluster.
//!
//! The driver is incomplete: a real driver would close its open pull request in `cleanup`.

use std::{fs, path::PathBuf, time::Duration};

use async_trait::async_trait;

use super::*;
use crate::{
    clients::Clients,
    domain::{
        reconcile::target_status::{TargetStatus, VersionPosition},
        spec::rollout::Capabilities,
        types::wait::{Reason, Wait},
        upgrade::{
            Upgrade, VersionChange,
            attempt::{AttemptReport, Progress},
            progress::TargetState,
        },
    },
    exec::{Capture, Program},
    k8s::{connect::kubeconfig::Endpoint, connection::Connection, error::ApiError, rbac::Permission, read::Reader},
    metrics::daemon::DaemonMetrics,
    testing::fixtures::{at, upgrading},
};

const PULL_REQUEST: &str = "pullRequest";

/// Upgrades by pull request. The forge is a folder with a file for each pull request, which holds its state.
struct ForgeDriver {
    forge: PathBuf,
}

fn shell(script: String, folder: PathBuf) -> Program {
    Program::new(vec!["sh".into(), "-c".into(), script], folder, Duration::from_secs(10))
}

async fn stdout_of(program: &Program, clients: &Clients<'_>) -> Result<String, ApiError> {
    let output = clients.run(program, Capture::Separate { max_bytes: 1024 }).await;
    let output = output.map_err(|error| ApiError::unavailable("ask the forge", error))?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

#[async_trait(?Send)]
impl Driver for ForgeDriver {
    fn validate(&self, _: &Version) -> Result<(), FieldError> {
        Ok(())
    }

    fn target(&self) -> TargetObject {
        TargetObject { api_version: "v1".into(), kind: "File".into(), namespace: String::new(), name: "version".into() }
    }

    fn identity(&self) -> Value {
        json!({"forge": self.forge})
    }

    fn permissions(&self) -> Vec<Permission> {
        Vec::new()
    }

    fn default_deadline(&self) -> Duration {
        Duration::from_hours(1)
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities { reversible: false, pausable: false, whole_cluster: false }
    }

    async fn observe(&self, context: &mut ObserveContext<'_>) -> Result<Box<dyn Observation>, ApiError> {
        let mut is_merged = false;
        if let Some(number) = context.results.and_then(|results| results.get(PULL_REQUEST)) {
            let read_state = shell(format!("cat {number}"), self.forge.clone());
            is_merged = stdout_of(&read_state, &context.clients).await? == "merged";
        }
        Ok(Box::new(ForgeObservation { forge: self.forge.clone(), is_merged }))
    }
}

struct ForgeObservation {
    forge: PathBuf,
    is_merged: bool,
}

impl Observation for ForgeObservation {
    fn status(&self, to: &Version, _: Option<&VersionChange>) -> Result<TargetStatus, Wait> {
        Ok(TargetStatus::healthy(
            if self.is_merged { VersionPosition::OnVersion } else { VersionPosition::OtherVersion },
            to,
        ))
    }

    fn next(&self, context: &AttemptContext<'_>) -> (Action, Progress) {
        let action = match context.results.get(PULL_REQUEST) {
            None => Action::start(OpenPullRequest { forge: self.forge.clone(), branch: context.attempt.to_string() }),
            Some(_) if self.is_merged => Action::done(Vec::new()),
            // Until the merge, nothing has started, so the window still applies.
            Some(number) => {
                let message = format!("pull request {number} is not merged yet");
                Action::AwaitPickup(TargetState::Working(Wait::new(Reason::InProgress, message)))
            }
        };
        (action, Progress::default())
    }

    fn cleanup(&self, _: &AttemptContext<'_>, _: bool) -> Option<CleanupAction> {
        None
    }
}

#[derive(Debug)]
struct OpenPullRequest {
    forge: PathBuf,
    branch: String,
}

#[async_trait(?Send)]
impl Effect for OpenPullRequest {
    fn description(&self) -> &str {
        "open a pull request"
    }

    fn idempotency_key(&self) -> String {
        self.branch.clone()
    }

    async fn send(&self, clients: &Clients<'_>) -> Result<Value, ApiError> {
        let open = shell("test -e 7 || echo open > 7; echo 7".into(), self.forge.clone());
        Ok(json!(stdout_of(&open, clients).await?.parse::<u32>().unwrap()))
    }

    fn result_key(&self) -> Option<&str> {
        Some(PULL_REQUEST)
    }
}

/// Observes and asks for the next action as the Upgrader does, with nothing kept but the upgrade.
async fn next_action(driver: &dyn Driver, upgrade: &Upgrade, reader: &mut Reader) -> Action {
    let attempt = upgrade.attempt().unwrap();
    let mut context = ObserveContext {
        clients: Clients { kubernetes: reader },
        to: &attempt.to,
        final_version: &upgrade.to,
        is_waiting: false,
        attempt: Some(attempt),
        is_rollback: false,
        timers: None,
        management: None,
        is_program_running: false,
        results: Some(&attempt.results),
    };
    let observation = driver.observe(&mut context).await.unwrap();
    observation.next(&AttemptContext::new(&"store".into(), &upgrade.id, upgrade.run, attempt)).0
}

/// A reader of a cluster that is never asked: the programs only get its kubeconfig.
async fn idle_reader(folder: &std::path::Path) -> Reader {
    let kubeconfig = json!({
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1", "insecure-skip-tls-verify": true}}],
        "users": [{"name": "a", "user": {"token": "a-token"}}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    });
    let path = folder.join("kubeconfig");
    fs::write(&path, kubeconfig.to_string()).unwrap();
    crate::install_crypto_provider();
    let mut connection = Connection::new(Endpoint::new(vec![path], "a"), DaemonMetrics::new().unwrap());
    Reader::new(connection.client().await.unwrap())
}

#[tokio::test]
async fn the_result_of_an_effect_outside_kubernetes_comes_back_to_its_driver() {
    let folder = tempfile::tempdir().unwrap();
    let driver = ForgeDriver { forge: folder.path().to_owned() };
    let mut reader = idle_reader(folder.path()).await;
    let mut upgrade = upgrading("a");

    let Action::Start(effect) = next_action(&driver, &upgrade, &mut reader).await else { panic!("no effect") };
    assert!(effect.as_kubernetes_write().is_none());
    let value = effect.send(&Clients { kubernetes: &mut reader }).await.unwrap();
    upgrade.report(AttemptReport::EffectResult { key: effect.result_key().unwrap().into(), value }, at(1));

    let Action::AwaitPickup(TargetState::Working(wait)) = next_action(&driver, &upgrade, &mut reader).await else {
        panic!("the driver does not wait")
    };
    assert_eq!(wait.message, "pull request 7 is not merged yet");

    fs::write(folder.path().join("7"), "merged").unwrap();
    assert!(matches!(next_action(&driver, &upgrade, &mut reader).await, Action::Report(TargetState::Done { .. })));
}
