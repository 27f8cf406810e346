//! Finds clusters in kubeconfig files.

use std::path::{Path, PathBuf};

use regex::Regex;

use super::{file::KubeconfigDiscovery, fleet::Cluster, text::Mistake};
use crate::{
    domain::names::{is_label_key, label_safe},
    k8s::kubeconfig::{self, Endpoint, Kubeconfigs},
};

/// Resolves `~` and relative paths, which start at `folder`.
pub fn resolve(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

fn files(folder: &Path, pattern: &str) -> Result<Vec<PathBuf>, String> {
    let folder = glob::Pattern::escape(&folder.to_string_lossy());
    let pattern = resolve(Path::new(&folder), Path::new(pattern));
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found =
        glob::glob_with(&pattern.to_string_lossy(), options).map_err(|error| format!("bad glob: {}", error.msg))?;
    let mut files = found.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
    files.retain(|file| !file.is_dir());
    if files.is_empty() {
        // An unmounted volume must not read as a fleet of none.
        return Err(format!("no file matches {}; relative paths start at the fleet file", pattern.display()));
    }
    Ok(files)
}

fn pattern(contexts: &str) -> Result<Regex, String> {
    let regex = Regex::new(contexts).and_then(|_| Regex::new(&format!("^(?:{contexts})$"))).map_err(|error| {
        format!(
            "bad regular expression: {}",
            error.to_string().lines().last().unwrap_or_default().trim_start_matches("error: ")
        )
    })?;
    let unfit = regex.capture_names().flatten().find(|group| !is_label_key(group)).map(str::to_owned);
    unfit.map_or(Ok(regex), |group| Err(format!("the group name {group:?} is not a label key")))
}

pub fn discover(entry: &KubeconfigDiscovery, folder: &Path) -> Result<Vec<Cluster>, Mistake> {
    let pattern = pattern(entry.contexts.as_deref().unwrap_or(".*")).map_err(|why| Mistake::at("contexts", why))?;
    // Files of a glob are read one by one, since tools give the same user name to different clusters' users.
    let sources = match &entry.path {
        Some(path) => {
            files(folder, path).map_err(|why| Mistake::at("path", why))?.into_iter().map(|file| vec![file]).collect()
        }
        None => vec![kubeconfig::default_paths()],
    };
    let mut clusters = Vec::new();
    for paths in sources {
        let kubeconfigs = Kubeconfigs::read(&paths).map_err(|why| Mistake::at("path", why))?;
        for context in kubeconfigs.context_names() {
            let Some(found) = pattern.captures(context) else { continue };
            let mut labels = entry.labels.clone();
            let groups = pattern.capture_names().flatten();
            labels.extend(groups.filter_map(|group| Some((group.to_owned(), label_safe(found.name(group)?.as_str())))));
            let name = labels.entry("name".into()).or_insert_with(|| label_safe(context)).as_str().into();
            clusters.push(Cluster { name, labels, endpoint: Endpoint::new(paths.clone(), context) });
        }
    }
    Ok(clusters)
}
