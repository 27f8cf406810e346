//! Check `command`: a program exits with 0. There is no shell, so arguments stay as they are.

use std::time::Duration;

use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Check, CheckSettings, When, unknown};
use crate::{
    clients::Clients,
    domain::health::CheckReading,
    exec::{Capture, Program},
    k8s::read::Reader,
    schema::{
        paths::PathResolver,
        scalars::Parsed,
        text::{FieldError, Text},
    },
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
/// The output that is shown has to fit into one message.
const MAX_SHOWN_BYTES: usize = 500;
const MAX_SHOWN_LINES: usize = 5;

/// Fails while a program exits with a code other than 0.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct CommandCheck {
    /// The component's name in `fleetup why` and in metrics. Default: `command`.
    name: Option<Text>,
    /// The program and its arguments.
    run: Vec<Text>,
    /// The program's working directory. Default: the fleet file's folder.
    folder: Option<Text>,
    /// How long the program may run. Default: 30s.
    timeout: Option<Parsed<Duration>>,
    /// When the check gates an upgrade. Default: always.
    when: Option<Vec<When>>,
}

impl CommandCheck {
    fn program(&self) -> Program {
        let argv = self.run.iter().map(ToString::to_string).collect();
        let timeout = self.timeout.map_or(DEFAULT_TIMEOUT, |Parsed(timeout)| timeout);
        Program::new(argv, self.folder.as_deref().unwrap_or("."), timeout)
    }
}

/// The end of a program's output. `None` if the output is blank, or cannot be redacted.
async fn last_lines(output: &[u8], clients: &Clients<'_>) -> Option<String> {
    let text = String::from_utf8_lossy(output);
    if text.trim().is_empty() {
        return None;
    }
    let text = clients.redact(&text).await?;
    let text = text.trim_end();
    let tail = &text[text.ceil_char_boundary(text.len().saturating_sub(MAX_SHOWN_BYTES))..];
    let lines: Vec<_> = tail.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    Some(lines[lines.len().saturating_sub(MAX_SHOWN_LINES)..].join(" | "))
}

impl CheckSettings for CommandCheck {
    fn name_mut(&mut self) -> &mut Option<Text> {
        &mut self.name
    }

    fn when(&self) -> Option<&[When]> {
        self.when.as_deref()
    }

    fn resolve_paths(&mut self, resolve: &PathResolver<'_>) {
        self.folder.get_or_insert_with(|| String::new().into()).resolve_path(resolve);
    }
}

#[async_trait(?Send)]
impl Check for CommandCheck {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or("command")
    }

    fn validate(&self) -> Result<(), FieldError> {
        match (self.run.first(), self.timeout) {
            (None, _) => Err(FieldError::at("run", "list the program and its arguments, as in [kubectl, get, nodes]")),
            (_, Some(Parsed(Duration::ZERO))) => {
                Err(FieldError::at("timeout", "a timeout of 0 leaves the program no time to run"))
            }
            _ => Ok(()),
        }
    }

    async fn read(&self, reader: &mut Reader) -> CheckReading {
        let program = self.program();
        let name = program.name();
        let clients = Clients { kubernetes: reader };
        let output = match clients.run(&program, Capture::Combined).await {
            Ok(output) => output,
            Err(error) => return unknown(format!("cannot run {name}: {error}")),
        };
        match output.status.code() {
            Some(0) => CheckReading::default(),
            // 126 and 127 are how a script says that it could not run a command.
            None | Some(126 | 127) => unknown(format!("cannot run {name}: the program ended with {}", output.status)),
            Some(code) => {
                let printed = last_lines(&output.stdout, &clients).await.map(|lines| format!(": {lines}"));
                CheckReading::failing_if(true, format!("{name} exits with {code}{}", printed.unwrap_or_default()))
            }
        }
    }
}
