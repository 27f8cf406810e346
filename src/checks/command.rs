//! Check `command`: a program exits with 0. There is no shell, so arguments stay as they are.

use std::{io::Write, path::Path, sync::LazyLock, time::Duration};

use anyhow::Context;
use async_trait::async_trait;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::process::Command;

use super::{Check, Settings, When, output::Output, unknown};
use crate::{
    domain::health::Reading,
    exec::{self, Group},
    k8s::{client::Client, read::Reader},
    schema::{
        paths::Resolve,
        scalars::Parsed,
        text::{Mistake, Text},
    },
    util::limiter::{Lane, Turnstile},
};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How long the rest of its output may take to arrive. A process that has left its group can keep the pipe open.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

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
    /// Its exit code and its output.
    async fn run(&self, client: &Client) -> anyhow::Result<(i32, Output)> {
        let endpoint = client.endpoint();
        // The first file wins, so a plain `kubectl` reaches the server that this client does.
        let mut own = client.kubeconfig().await.map_err(anyhow::Error::msg)?;
        let mut others = &[][..];
        if endpoint.secret.is_none() {
            // The user is found in the other files, so no secret is copied.
            own["users"] = json!([]);
            others = &endpoint.kubeconfigs[..];
        }
        let mut file = tempfile::NamedTempFile::new().context("cannot make a temporary file")?;
        file.write_all(own.to_string().as_bytes())?;
        let files = std::env::join_paths([file.path()].into_iter().chain(others.iter().map(|file| file.as_path())))?;
        let argv: Vec<_> = self.run.iter().map(|word| &**word).collect();
        let command = exec::command(&argv, Path::new(self.folder.as_deref().unwrap_or(".")), files);
        let (mut output, pipe) = Output::new()?;
        let mut child = Command::from(command).stdout(pipe.try_clone()?).stderr(pipe).spawn()?;
        // It ends all that the program started, however the check ends.
        let group = Group(child.id());
        let timeout = self.timeout.map_or(TIMEOUT, |timeout| timeout.0);
        let exit = async {
            tokio::select! {
                status = child.wait() => status,
                read = output.read_to_end() => {
                    read?;
                    child.wait().await
                }
            }
        };
        let ended = tokio::time::timeout(timeout, exit).await.ok();
        drop(group);
        let status =
            ended.with_context(|| format!("it did not end within {}", humantime::format_duration(timeout)))??;
        // 126 and 127 are how a script says that it could not run something.
        let code = status.code().filter(|code| !matches!(code, 126 | 127));
        let code = code.with_context(|| format!("it ended with {status}"))?;
        if code != 0 {
            tokio::time::timeout(LAST_OUTPUT, output.read_to_end()).await.ok();
        }
        Ok((code, output))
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
        match PROGRAMS.enter(Lane::Usual).await.carry(self.run(reader.client())).await {
            Ok((0, _)) => Reading::default(),
            Ok((code, output)) => {
                let said = output.last_lines(reader.client()).await.map(|lines| format!(": {lines}"));
                Reading::failing_if(true, format!("{program} exits with {code}{}", said.unwrap_or_default()))
            }
            Err(error) => unknown(format!("cannot run {program}: {error:#}")),
        }
    }
}
