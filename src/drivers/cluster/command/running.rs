//! The key `running` of the driver `command`: a program that prints the version of something other than Kubernetes.

use std::{process::ExitStatus, time::Duration};

use serde_json::json;

use super::CommandDriver;
use crate::{
    clients::Clients,
    domain::{
        types::{
            names::short_hash,
            template,
            version::Version,
            wait::{Reason, Wait},
        },
        upgrade::VersionChange,
    },
    drivers::ObserveContext,
    exec::{Capture, Program},
    schema::text::{FieldError, Text},
};

/// With the pause between two runs, this stays below the gap between observations that `stableFor` no longer counts.
const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_OUTPUT_BYTES: u64 = 1 << 20;
const MAX_SHOWN_BYTES: usize = 200;
/// The name is a part of the names of a Lease and a ConfigMap.
const MAX_NAME_LENGTH: usize = 200;
const MAX_PROGRAM_NAME_LENGTH: usize = 24;

/// Why `running` has given no version. Each message follows the program's name.
#[derive(Debug, PartialEq, thiserror::Error)]
enum RunningError {
    #[error("cannot be run: {0}")]
    NoExit(String),
    #[error("has ended with {status}: {last_line}")]
    Failed { status: ExitStatus, last_line: String },
    #[error("has output that cannot be shown, because the cluster's credentials cannot be read")]
    NotRedacted,
    #[error("has printed nothing to stdout; make it print the version there")]
    Empty,
    #[error("has printed {count} lines, starting with {first:?}; make it print only the version to stdout")]
    SeveralLines { count: usize, first: String },
    #[error("has printed {0:?}; make it print the version alone, in letters, digits, `.`, `_`, `-` and `+`")]
    NotAVersion(String),
}

impl CommandDriver {
    pub(super) fn validate_running(&self) -> Result<(), FieldError> {
        let Some(argv) = &self.running else {
            if self.name.is_some() {
                return Err(FieldError::at("name", "`name` needs `running`; without it the target is Kubernetes"));
            }
            return Ok(());
        };
        if argv.first().is_none_or(|program| program.is_empty()) {
            return Err(FieldError::at("running", "list the program and its arguments, as in [./installed-version]"));
        }
        if self.verify.is_some() {
            return Err(FieldError::at("verify", "`verify` is for Kubernetes; remove it, or remove `running`"));
        }
        for (key, texts) in [("running", argv.as_slice()), ("name", self.name.as_slice())] {
            if texts.iter().any(|text| template::uses_version(text)) {
                let message =
                    format!("`{key}` has to be the same for every version; remove `{{{{ to }}}}` and `{{{{ from }}}}`");
                return Err(FieldError::at(key, message));
            }
        }
        let Some(name) = &self.name else { return Ok(()) };
        if name.sample().len() > MAX_NAME_LENGTH {
            return Err(FieldError::at("name", format!("give a name of at most {MAX_NAME_LENGTH} characters")));
        }
        name.validate_name("name")
    }

    /// The target's name. `None` without `running`. Two drivers that read their version in the same way have the same
    /// target, whatever their rollouts are called and however they upgrade.
    pub(super) fn running_target_name(&self) -> Option<String> {
        let argv = self.running.as_ref()?;
        if let Some(name) = &self.name {
            return Some(name.to_string());
        }
        let file = argv.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default().to_lowercase();
        let stem = &file[..file.floor_char_boundary(MAX_PROGRAM_NAME_LENGTH)];
        let hash = short_hash(&json!([argv, self.written_folder]).to_string());
        let words = stem.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        Some(words.chain([hash.as_str()]).collect::<Vec<_>>().join("-"))
    }
}

/// Runs the program, and returns the version that it prints. Any problem makes the version unknown.
pub(super) async fn read(argv: &[Text], folder: &str, context: &ObserveContext<'_>) -> Result<Version, Wait> {
    // The upgrade may take hours, and nothing is decided from the version until it has ended.
    if context.is_program_running {
        return Err(Wait::new(Reason::CheckUnknown, "the version is not read while the upgrade's program runs"));
    }
    let program = Program::new(argv.iter().map(ToString::to_string).collect(), folder, TIMEOUT);
    run(&program, &context.clients).await.map_err(|error| {
        Wait::new(Reason::CheckUnknown, format!("the version is unknown: `running` ({}) {error}", program.name()))
    })
}

async fn run(program: &Program, clients: &Clients<'_>) -> Result<Version, RunningError> {
    let output = clients.run(program, Capture::Separate { max_bytes: MAX_OUTPUT_BYTES }).await;
    let output = output.map_err(|error| RunningError::NoExit(error.to_string()))?;
    let shows_stdout = output.status.success() || output.stderr.trim_ascii().is_empty();
    let text = String::from_utf8_lossy(if shows_stdout { &output.stdout } else { &output.stderr });
    let text = clients.redact(&text).await.ok_or(RunningError::NotRedacted)?;
    if !output.status.success() {
        let last_line = shortened(text.trim().lines().last().unwrap_or("it printed nothing"));
        return Err(RunningError::Failed { status: output.status, last_line });
    }
    parse(&text)
}

fn shortened(line: &str) -> String {
    line[..line.floor_char_boundary(MAX_SHOWN_BYTES)].to_owned()
}

fn parse(stdout: &str) -> Result<Version, RunningError> {
    let lines = stdout.trim_start_matches('\u{feff}').lines().map(str::trim);
    match lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().as_slice() {
        [] => Err(RunningError::Empty),
        [line] if Version::from(*line).is_safe_to_interpolate() => Ok((*line).into()),
        [line] => Err(RunningError::NotAVersion(shortened(line))),
        lines @ [first, ..] => Err(RunningError::SeveralLines { count: lines.len(), first: shortened(first) }),
    }
}

/// Splits off a leading `v` that comes before a digit. `None` for a version that is not a number, such as `victoria`.
fn number(version: &Version) -> Option<&str> {
    let number = version.as_str().strip_prefix('v').unwrap_or(version.as_str());
    number.starts_with(|c: char| c.is_ascii_digit()).then_some(number)
}

/// Whether two versions are equal, apart from a `v` in front of a number.
pub(super) fn is_same(a: &Version, b: &Version) -> bool {
    a == b || number(a).is_some_and(|own| number(b) == Some(own))
}

/// A printed version, with or without a leading `v` as the fleet file writes its versions.
pub(super) fn as_written(printed: &Version, to: &Version, last_change: Option<&VersionChange>) -> Version {
    let mut known = [to].into_iter().chain(last_change.into_iter().flat_map(|last| [&last.to, &last.from]));
    match known.find(|version| is_same(version, printed)) {
        Some(version) => version.clone(),
        None if number(printed).is_some() && number(to).is_some() => printed.with_v_prefix_of(to),
        None => printed.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::drivers::Driver;

    #[test]
    fn the_output_has_to_be_one_version() {
        for text in ["1.2.3", " 1.2.3\r\n", "\n1.2.3\n\n", "\u{feff}1.2.3\r\n"] {
            assert_eq!(parse(text), Ok("1.2.3".into()));
        }
        assert_eq!(parse(" \r\n"), Err(RunningError::Empty));
        assert_eq!(parse("1.2.3\n1.2.3"), Err(RunningError::SeveralLines { count: 2, first: "1.2.3".into() }));
        for text in ["client version: 1.2.3", "\"1.2.3\"", "--force"] {
            assert_eq!(parse(text), Err(RunningError::NotAVersion(text.into())));
        }
    }

    #[test]
    fn only_a_leading_v_may_differ() {
        for (printed, to, expected) in [
            ("v1.2.3", "1.2.3", "1.2.3"),
            ("1.2.2", "v1.2.3", "v1.2.2"),
            ("1.2.3-rc1", "1.2.3", "1.2.3-rc1"),
            ("victoria", "ictoria", "victoria"),
        ] {
            assert_eq!(as_written(&printed.into(), &to.into(), None).as_str(), expected);
        }
    }

    #[test]
    fn the_target_is_named_for_running_and_the_written_folder_wherever_the_fleet_file_is() {
        let target = |settings: &str, fleet_folder: &str| {
            let mut driver: CommandDriver = serde_saphyr::from_str(settings).unwrap();
            driver.resolve_paths(&|path| std::path::Path::new(fleet_folder).join(path));
            driver.target().id().to_string()
        };
        let name = target("{upgrade: [a], running: [./OS_version.sh]}", "/a");
        assert_eq!(name, format!("command/os-version-sh-{}", short_hash(r#"[["./OS_version.sh"],null]"#)));
        assert_eq!(name, target("{upgrade: [b], running: [./OS_version.sh], timeout: 1m}", "/b"));
        assert_ne!(name, target("{upgrade: [a], running: [./OS_version.sh, mesh]}", "/a"));
        assert_ne!(name, target("{upgrade: [a], running: [./OS_version.sh], folder: mesh}", "/a"));
        assert_eq!(target("{upgrade: [a], running: [b], name: mesh}", "/a"), "command/mesh");
    }
}
