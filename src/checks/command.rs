//! Check `command`: a program exits with 0. There is no shell, so arguments stay as they are.

use std::{io::Write, path::Path, process::Stdio, sync::LazyLock, time::Duration};

use anyhow::Context;
use async_trait::async_trait;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;

use super::{Check, Resolve, Settings, When, unknown};
use crate::{
    config::{
        scalars::Parsed,
        text::{Mistake, Text},
    },
    domain::health::Reading,
    k8s::{client::Client, reader::Reader},
    program::{self, Group},
    turnstile::{Lane, Turnstile},
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// A fleet's worth must not start at once.
static PROGRAMS: LazyLock<Turnstile> = LazyLock::new(|| Turnstile::new(16, Duration::from_secs(5)));

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CommandCheck {
    /// The component's name in `why` and in metrics. Default: `command`.
    name: Option<Text>,
    /// The program and its arguments.
    run: Vec<Text>,
    /// Where it runs. Default: the fleet file's folder.
    folder: Option<Text>,
    /// Default: 30s.
    timeout: Option<Parsed<Duration>>,
    /// When the check gates an upgrade. Default: always.
    when: Option<Vec<When>>,
}

impl CommandCheck {
    /// Its output is dropped: it may hold secrets, or differ at every look.
    async fn exit_code(&self, client: &Client) -> anyhow::Result<i32> {
        let endpoint = client.endpoint();
        let (own, others) = match endpoint.secret {
            Some(_) => (client.kubeconfig().await.map_err(anyhow::Error::msg)?, &[][..]),
            // The first file's current context wins, so a plain `kubectl` reaches this cluster. No secret is copied.
            None => (
                json!({"apiVersion": "v1", "kind": "Config", "current-context": endpoint.context}).to_string(),
                &endpoint.kubeconfigs[..],
            ),
        };
        let mut file = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
        file.write_all(own.as_bytes())?;
        let files = std::env::join_paths([file.path()].into_iter().chain(others.iter().map(|file| file.as_path())))?;
        let argv: Vec<_> = self.run.iter().map(|word| &**word).collect();
        let command = program::command(&argv, Path::new(self.folder.as_deref().unwrap_or(".")), files);
        let mut child = Command::from(command).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        // It ends all that the program started, however the check ends.
        let _group = Group(child.id());
        let timeout = self.timeout.map_or(TIMEOUT, |timeout| timeout.0);
        let ended = tokio::time::timeout(timeout, child.wait()).await.ok();
        let status =
            ended.with_context(|| format!("it did not end within {}", humantime::format_duration(timeout)))??;
        // 126 and 127 are how a script says that it could not run something.
        status.code().filter(|code| !matches!(code, 126 | 127)).with_context(|| format!("it ended with {status}"))
    }
}

impl Settings for CommandCheck {
    fn given_name(&mut self) -> &mut Option<Text> {
        &mut self.name
    }

    fn when(&self) -> Option<&[When]> {
        self.when.as_deref()
    }

    fn anchor(&mut self, resolve: &Resolve<'_>) {
        self.folder.get_or_insert_with(|| String::new().into()).anchor(resolve);
    }
}

#[async_trait(?Send)]
impl Check for CommandCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("command")
    }

    fn validate(&self) -> Result<(), Mistake> {
        match (self.run.first(), self.timeout) {
            (None, _) => Err(Mistake::at("run", "list the program and its arguments, as in [kubectl, get, nodes]")),
            (_, Some(Parsed(Duration::ZERO))) => Err(Mistake::at("timeout", "0 leaves no time to run")),
            _ => Ok(()),
        }
    }

    async fn read(&self, reader: &mut Reader) -> Reading {
        let program = self.run.first().map(ToString::to_string).unwrap_or_default();
        match PROGRAMS.enter(Lane::Usual).await.carry(self.exit_code(reader.client())).await {
            Ok(code) => Reading::failing_if(code != 0, format!("{program} exits with {code}")),
            Err(error) => unknown(format!("cannot run {program}: {error:#}")),
        }
    }
}
