//! Finds clusters in kubeconfig files.

use std::path::{Path, PathBuf};

use regex::Regex;

use crate::{
    config::{file::KubeconfigDiscovery, fleet::Cluster, known::KubeconfigContexts},
    domain::types::names::{is_label_key, short_list, to_label_value},
    k8s::connect::kubeconfig::{self, Endpoint, Kubeconfigs},
    schema::text::FieldError,
};

/// Resolves `~` and relative paths, which start at `folder`.
pub fn resolve(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}

/// One discovery entry, checked.
pub struct Search<'a> {
    entry: &'a KubeconfigDiscovery,
    /// `None` for the files that kubectl reads.
    glob: Option<String>,
    contexts: Regex,
}

pub struct Found {
    pub contexts: Vec<KubeconfigContexts>,
    /// Why files could not be read.
    pub problems: Vec<String>,
    /// For each such file, the contexts that it last had are known.
    pub is_complete: bool,
}

fn files(pattern: &str) -> Result<Vec<PathBuf>, String> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let found = glob::glob_with(pattern, options).map_err(|error| error.to_string())?;
    let mut files = found.collect::<Result<Vec<_>, _>>().map_err(|error| error.to_string())?;
    files.retain(|file| !file.is_dir());
    if files.is_empty() {
        // An unmounted volume must not read as a fleet of none.
        return Err(format!("no file matches {pattern}; relative paths start at the fleet file"));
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

/// A kubeconfig that has lost every context was emptied or cut short, and has not retired its clusters.
fn context_names(files: &[PathBuf], known: Option<&KubeconfigContexts>) -> Result<Vec<String>, String> {
    let names: Vec<_> = Kubeconfigs::read(files)
        .map_err(|error| error.to_string())?
        .context_names()
        .into_iter()
        .map(str::to_owned)
        .collect();
    if names.is_empty() && known.is_some_and(|known| !known.names.is_empty()) {
        let files = short_list(files.iter().map(|file| file.display()));
        return Err(format!(
            "the kubeconfig {files} has no context any more; to retire its clusters, take it out of the discovery"
        ));
    }
    Ok(names)
}

impl<'a> Search<'a> {
    pub fn new(entry: &'a KubeconfigDiscovery, folder: &Path) -> Result<Self, FieldError> {
        let contexts =
            pattern(entry.contexts.as_deref().unwrap_or(".*")).map_err(|why| FieldError::at("contexts", why))?;
        let folder = glob::Pattern::escape(&folder.to_string_lossy());
        let glob =
            entry.path.as_ref().map(|path| resolve(Path::new(&folder), Path::new(path)).to_string_lossy().into_owned());
        if let Some(Err(error)) = glob.as_deref().map(glob::Pattern::new) {
            return Err(FieldError::at("path", format!("bad glob: {}", error.msg)));
        }
        Ok(Self { entry, glob, contexts })
    }

    /// The name under which what it finds is stored.
    pub fn key(&self) -> String {
        self.glob.clone().unwrap_or_default()
    }

    /// Blocks. A file that cannot be read keeps the contexts that it has in `last`.
    pub fn run(&self, last: Option<&[KubeconfigContexts]>) -> Found {
        // Files of a glob are read one by one, since tools give the same user name to different clusters' users.
        let sources = match self.glob.as_deref().map(files) {
            None => vec![kubeconfig::default_paths()],
            Some(Ok(files)) => files.into_iter().map(|file| vec![file]).collect(),
            Some(Err(problem)) => {
                let contexts = last.unwrap_or_default().to_vec();
                return Found { contexts, problems: vec![problem], is_complete: last.is_some() };
            }
        };
        let mut found = Found { contexts: Vec::new(), problems: Vec::new(), is_complete: true };
        for files in sources {
            let known = last.unwrap_or_default().iter().find(|known| known.files == files);
            match context_names(&files, known) {
                Ok(names) => found.contexts.push(KubeconfigContexts { files, names }),
                Err(problem) => {
                    found.is_complete &= known.is_some();
                    found.contexts.extend(known.cloned());
                    found.problems.push(problem);
                }
            }
        }
        found
    }

    pub fn clusters(&self, all: &[KubeconfigContexts]) -> Vec<Cluster> {
        let mut clusters = Vec::new();
        for KubeconfigContexts { files, names } in all {
            for context in names {
                let Some(found) = self.contexts.captures(context) else { continue };
                let mut labels = self.entry.labels.clone();
                let groups = self.contexts.capture_names().flatten();
                labels.extend(
                    groups.filter_map(|group| Some((group.to_owned(), to_label_value(found.name(group)?.as_str())))),
                );
                let name = labels.entry("name".into()).or_insert_with(|| to_label_value(context)).as_str().into();
                let endpoint = Endpoint::new(files.clone(), context);
                clusters.push(Cluster { name, labels, endpoint, is_ephemeral: self.entry.ephemeral, hold: None });
            }
        }
        clusters
    }
}
