//! `fleetup init` and `fleetup schema`.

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

/// Hidden, so that a folder of fleet files does not count it among them.
const SCHEMA_FILE: &str = ".fleet.schema.json";

/// Draft 7 is what editors understand.
pub fn schema() -> String {
    format!("{:#}", SchemaSettings::draft07().into_generator().into_root_schema_for::<FleetFile>().as_value())
}

pub fn init(settings: &Settings, kubeconfig: Option<&Path>) -> CliResult {
    let path = if settings.fleet.is_dir() { settings.fleet.join("fleet.yaml") } else { settings.fleet.clone() };
    let exists =
        || CliError::usage(anyhow!("{} exists, and is never overwritten; name another with -f", path.display()));
    if path.symlink_metadata().is_ok() {
        return Err(exists());
    }
    let files = kubeconfig.map_or(Ok(default_paths()), |file| std::path::absolute(file).map(|file| vec![file]))?;
    let hint = if kubeconfig.is_some() { "" } else { "; give --kubeconfig, or try `fleetup demo`, which needs none" };
    let no_clusters = |why| CliError::usage(anyhow!("{why}{hint}"));
    if let Some(odd) = files.iter().find(|file| file.starts_with("/dev") || (file.exists() && !file.is_file())) {
        return Err(no_clusters(format!("{} is not a plain file, which the daemon could read again", odd.display())));
    }
    let kubeconfigs = Kubeconfigs::read(&files).map_err(|error| no_clusters(error.to_string()))?;
    // The daemon may not have this shell's KUBECONFIG. A list of files cannot be named, and the default need not be.
    let chosen = kubeconfig.is_some() || std::env::var_os("KUBECONFIG").is_some_and(|list| !list.is_empty());
    let named = files.first().filter(|_| chosen && files.len() == 1).map(|file| portable(file, &path));
    let (mut entries, usable) = clusters(&kubeconfigs, named.as_deref());
    if usable == 0 {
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
    match create(&path, &format!(include_str!("init.yaml"), schema = SCHEMA_FILE, clusters = entries)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Err(exists()),
        other => other.with_context(|| format!("cannot write {}", path.display()))?,
    }
    match create(&path.with_file_name(SCHEMA_FILE), &schema()) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            output::note(format_args!("warning: cannot write {SCHEMA_FILE}, which is for editors: {error}"));
        }
        _ => {}
    }
    output::print(format_args!(
        "Wrote {file} with {}. Its example rollout is paused: point it at a StatefulSet of yours, then\n  \
         fleetup check -f {file}\n  \
         fleetup plan -f {file}   # reads the clusters, and writes nothing",
        count(usable, "cluster"),
        file = shlex::try_quote(&path.to_string_lossy())?,
    ))?;
    Ok(Completion::Done)
}

fn create(path: &Path, text: &str) -> io::Result<()> {
    writeln!(File::create_new(path)?, "{}", text.trim_end())
}

/// From the fleet file's folder, or from home, where it can be.
fn portable(file: &Path, fleet: &Path) -> PathBuf {
    let beside =
        std::path::absolute(fleet).ok().and_then(|fleet| Some(file.strip_prefix(fleet.parent()?).ok()?.to_owned()));
    let at_home = || Some(Path::new("~").join(file.strip_prefix(std::env::home_dir()?).ok()?));
    beside.or_else(at_home).unwrap_or_else(|| file.to_owned())
}

/// Quoted, unless it is a word that YAML leaves alone.
fn scalar(text: &str) -> String {
    let special = ["null", "true", "false", "yes", "no", "on", "off", "y", "n"].contains(&text.to_lowercase().as_str());
    let plain = text.starts_with(|c: char| c.is_ascii_alphabetic()) && is_label_value(text) && !special;
    if plain { text.to_owned() } else { json!(text).to_string() }
}

/// The entries under `clusters`, and how many are not commented out.
fn clusters(kubeconfigs: &Kubeconfigs, file: Option<&Path>) -> (String, usize) {
    let (mut lines, mut names) = (Vec::new(), HashSet::new());
    for context in kubeconfigs.context_names() {
        if let Err(why) = kubeconfigs.select(context) {
            lines.push(format!("  # Left out: {}", one_line(&why.to_string())));
            continue;
        }
        let mut name = to_label_value(context);
        if name.is_empty() || names.contains(&name) || (name != context && kubeconfigs.has_context(&name)) {
            name = to_label_value(&format!("{name}-{}", short_hash(context)));
        }
        lines.push(format!("  - name: {}", scalar(&name)));
        lines.extend((name != context).then(|| format!("    context: {}", scalar(context))));
        lines.extend(file.map(|file| format!("    kubeconfig: {}", scalar(&file.to_string_lossy()))));
        lines.push("    labels: {}".into());
        names.insert(name);
    }
    (lines.join("\n"), names.len())
}
