//! `fleetup init`, which writes a first fleet file from a kubeconfig, and `fleetup schema`.

mod from_inventory;

use std::{
    collections::HashSet,
    fs::File,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, anyhow};
use schemars::generate::SchemaSettings;
use serde_json::json;

use super::{CliError, CliResult, output, render::count};
use crate::{
    config::{file::FleetFile, settings::Settings},
    domain::{
        forecast::completion::Completion,
        types::{
            names::{is_label_value, short_hash, to_label_value},
            wait::one_line,
        },
    },
    k8s::connect::kubeconfig::{Kubeconfigs, default_paths},
};

/// The name starts with a dot, so that the file is not loaded as part of a folder of fleet files.
const SCHEMA_FILE: &str = ".fleet.schema.json";

/// The fleet file's JSON Schema, in draft 7 because editors support that draft.
pub fn schema() -> String {
    format!("{:#}", SchemaSettings::draft07().into_generator().into_root_schema_for::<FleetFile>().as_value())
}

pub async fn init(settings: &Settings, kubeconfig: Option<&Path>, reads_inventory: bool) -> CliResult {
    let path = if settings.fleet.is_dir() { settings.fleet.join("fleet.yaml") } else { settings.fleet.clone() };
    let exists_error =
        || CliError::usage(anyhow!("{} exists, and is never overwritten; name another with -f", path.display()));
    if path.symlink_metadata().is_ok() {
        return Err(exists_error());
    }
    let files = match kubeconfig {
        Some(file) => vec![std::path::absolute(file)?],
        None => default_paths(),
    };
    let hint = if kubeconfig.is_some() { "" } else { "; give --kubeconfig, or try `fleetup demo`, which needs none" };
    let no_clusters = |error| CliError::usage(anyhow!("{error}{hint}"));
    if let Some(special_file) = files.iter().find(|file| file.starts_with("/dev") || (file.exists() && !file.is_file()))
    {
        return Err(no_clusters(format!(
            "{} is not a plain file, so the daemon could not read it again later",
            special_file.display()
        )));
    }
    let kubeconfigs = Kubeconfigs::read(&files).map_err(|error| no_clusters(error.to_string()))?;
    // The daemon may not have this shell's KUBECONFIG, so the fleet file names the kubeconfig. That is not possible for
    // a list of files, and not needed for the default.
    let is_explicit = kubeconfig.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|list| !list.is_empty());
    let named_kubeconfig = match files.as_slice() {
        [file] if is_explicit => Some(portable_path(file, &path)),
        _ => None,
    };
    let (mut entries, usable_count) = cluster_entries(&kubeconfigs, named_kubeconfig.as_deref());
    if usable_count == 0 {
        let files: Vec<_> = files.iter().map(|file| file.to_string_lossy()).collect();
        return Err(no_clusters(format!(
            "there is no usable context in {}{}",
            files.join(" or "),
            entries.replace("  # Left out:", ":").replace('\n', "")
        )));
    }

    if files.len() > 1 {
        let list = one_line(&std::env::join_paths(&files)?.to_string_lossy());
        let caveat = format!("These contexts are spread over several files, so fleetup needs KUBECONFIG={list}");
        output::note(&caveat);
        entries = format!("  # {caveat}\n{entries}");
    }
    let with_rollouts =
        |rollouts| format!(include_str!("fleet.yaml"), schema = SCHEMA_FILE, clusters = entries, rollouts = rollouts);
    let (rollouts, advice) = if reads_inventory {
        let inventory = from_inventory::read(settings, &path, &with_rollouts(String::new())).await?;
        (from_inventory::rollouts(&inventory), "Every rollout in it is paused. Keep those that you want, then")
    } else {
        (
            include_str!("example-rollout.yaml").into(),
            "Its example rollout is paused: point it at a StatefulSet of yours, then",
        )
    };
    match create_new_file(&path, &with_rollouts(rollouts)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(exists_error()),
        other => other.with_context(|| format!("cannot write {}", path.display()))?,
    }
    match create_new_file(&path.with_file_name(SCHEMA_FILE), &schema()) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            output::note(format_args!("warning: cannot write {SCHEMA_FILE}, which is for editors: {error}"));
        }
        _ => {}
    }
    output::print(format_args!(
        "Wrote {file} with {}. {advice}\n  \
         fleetup check -f {file}\n  \
         fleetup plan -f {file}   # reads the clusters, and writes nothing",
        count(usable_count, "cluster"),
        file = shlex::try_quote(&path.to_string_lossy())?,
    ))?;
    Ok(Completion::Done)
}

fn create_new_file(path: &Path, text: &str) -> io::Result<()> {
    writeln!(File::create_new(path)?, "{}", text.trim_end())
}

/// The path relative to the fleet file's folder if possible, or else relative to `~`, or else unchanged.
fn portable_path(file: &Path, fleet: &Path) -> PathBuf {
    let next_to_fleet =
        std::path::absolute(fleet).ok().and_then(|fleet| Some(file.strip_prefix(fleet.parent()?).ok()?.to_owned()));
    let under_home = || Some(Path::new("~").join(file.strip_prefix(std::env::home_dir()?).ok()?));
    next_to_fleet.or_else(under_home).unwrap_or_else(|| file.to_owned())
}

/// Quotes the text, unless it is a word that YAML reads as a string.
fn yaml_scalar(text: &str) -> String {
    let is_keyword =
        ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&text.to_lowercase().as_str());
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphabetic()) && is_label_value(text) && !is_keyword;
    if is_plain { text.to_owned() } else { json!(text).to_string() }
}

/// Returns the YAML entries for `clusters`, and how many of them are not commented out.
fn cluster_entries(kubeconfigs: &Kubeconfigs, file: Option<&Path>) -> (String, usize) {
    let mut lines = Vec::new();
    let mut names = HashSet::new();
    for context in kubeconfigs.context_names() {
        if let Err(error) = kubeconfigs.select(context) {
            lines.push(format!("  # Left out: {}", one_line(&error.to_string())));
            continue;
        }
        let mut name = to_label_value(context);
        if name.is_empty() || names.contains(&name) || (name != context && kubeconfigs.has_context(&name)) {
            name = to_label_value(&format!("{name}-{}", short_hash(context)));
        }
        lines.push(format!("  - name: {}", yaml_scalar(&name)));
        if name != context {
            lines.push(format!("    context: {}", yaml_scalar(context)));
        }
        if let Some(file) = file {
            lines.push(format!("    kubeconfig: {}", yaml_scalar(&file.to_string_lossy())));
        }
        lines.push("    labels: {}".into());
        names.insert(name);
    }
    (lines.join("\n"), names.len())
}
