//! Finds clusters in kubeconfig files: one cluster for each context whose name matches a regular expression.

use std::path::{Path, PathBuf};

use regex::Regex;

use super::cache::KubeconfigContexts;
use crate::{
    domain::types::names::{Labels, is_label_key, short_list, to_label_value},
    k8s::connect::{
        KubeconfigError,
        kubeconfig::{self, Endpoint, Kubeconfigs},
    },
    schema::{paths::resolve_path, text::FieldError},
};

/// The validated `path` and `contexts` of one `kubeconfig` discovery entry.
pub struct KubeconfigSearch {
    /// `None` stands for the files that kubectl reads.
    glob: Option<String>,
    context_pattern: Regex,
}

/// The contexts in the files of a [`KubeconfigSearch`], whether or not their names match.
pub struct KubeconfigListing {
    pub contexts: Vec<KubeconfigContexts>,
    pub errors: Vec<KubeconfigSearchError>,
    /// Whether every file was either read, or has its contexts in the cache.
    pub is_complete: bool,
}

/// A context whose name matches a [`KubeconfigSearch`].
pub struct MatchedContext {
    pub endpoint: Endpoint,
    /// A label for each named group of the regular expression.
    pub labels: Labels,
}

/// Why the contexts of some kubeconfig files could not be listed. The next reload tries again.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigSearchError {
    #[error(transparent)]
    Pattern(#[from] glob::PatternError),
    #[error(transparent)]
    Glob(#[from] glob::GlobError),
    #[error("no file matches {0}; relative paths start at the fleet file")]
    NoFiles(String),
    #[error(transparent)]
    Read(#[from] KubeconfigError),
    #[error(
        "the kubeconfig {} has no context any more; to retire its clusters, take it out of the discovery",
        short_list(.0.iter().map(|file| file.display()))
    )]
    Emptied(Vec<PathBuf>),
}

fn matching_files(pattern: &str) -> Result<Vec<PathBuf>, KubeconfigSearchError> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut files = glob::glob_with(pattern, options)?.collect::<Result<Vec<_>, _>>()?;
    files.retain(|file| !file.is_dir());
    // An unmounted volume must not look like a fleet with no clusters.
    if files.is_empty() {
        return Err(KubeconfigSearchError::NoFiles(pattern.to_owned()));
    }
    Ok(files)
}

/// Compiles `contexts` so that it must match the whole name of a context.
fn compile_context_pattern(contexts: &str) -> Result<Regex, FieldError> {
    let invalid = |error: regex::Error| {
        // The crate's message has several lines, and the last line is the cause.
        let message = error.to_string();
        let cause = message.lines().last().unwrap_or_default().trim_start_matches("error: ");
        FieldError::at("contexts", format!("invalid regular expression: {cause}"))
    };
    // The anchors' parentheses could make an unbalanced expression valid, so it is first compiled alone.
    Regex::new(contexts).map_err(invalid)?;
    let regex = Regex::new(&format!("^(?:{contexts})$")).map_err(invalid)?;
    if let Some(group) = regex.capture_names().flatten().find(|group| !is_label_key(group)) {
        return Err(FieldError::at(
            "contexts",
            format!("the group name {group:?} is not a label key; rename the group"),
        ));
    }
    Ok(regex)
}

fn read_context_names(
    files: &[PathBuf],
    cached: Option<&KubeconfigContexts>,
) -> Result<Vec<String>, KubeconfigSearchError> {
    let names: Vec<_> = Kubeconfigs::read(files)?.context_names().into_iter().map(str::to_owned).collect();
    // A kubeconfig that has lost every context was probably emptied or truncated, so its clusters are not retired.
    if names.is_empty() && cached.is_some_and(|cached| !cached.names.is_empty()) {
        return Err(KubeconfigSearchError::Emptied(files.to_vec()));
    }
    Ok(names)
}

impl KubeconfigSearch {
    /// A relative `path` starts at `folder`.
    pub fn new(path: Option<&str>, contexts: Option<&str>, folder: &Path) -> Result<Self, FieldError> {
        let context_pattern = compile_context_pattern(contexts.unwrap_or(".*"))?;
        let folder = glob::Pattern::escape(&folder.to_string_lossy());
        let glob = path.map(|path| resolve_path(Path::new(&folder), Path::new(path)).to_string_lossy().into_owned());
        if let Some(Err(error)) = glob.as_deref().map(glob::Pattern::new) {
            return Err(FieldError::at("path", format!("invalid glob: {}", error.msg)));
        }
        Ok(Self { glob, context_pattern })
    }

    /// The key under which this search's contexts are cached in the store.
    pub fn key(&self) -> String {
        self.glob.clone().unwrap_or_default()
    }

    /// Reads the files, which blocks. A file that cannot be read keeps the contexts that it has in `cached`.
    pub fn list_contexts(&self, cached: Option<&[KubeconfigContexts]>) -> KubeconfigListing {
        // A glob's files are not merged, because tools give the same user name to the users of different clusters.
        let kubeconfigs = match self.glob.as_deref().map(matching_files) {
            None => vec![kubeconfig::default_paths()],
            Some(Ok(files)) => files.into_iter().map(|file| vec![file]).collect(),
            Some(Err(error)) => {
                let contexts = cached.unwrap_or_default().to_vec();
                return KubeconfigListing { contexts, errors: vec![error], is_complete: cached.is_some() };
            }
        };
        let mut listing = KubeconfigListing { contexts: Vec::new(), errors: Vec::new(), is_complete: true };
        for files in kubeconfigs {
            let cached = cached.unwrap_or_default().iter().find(|cached| cached.files == files);
            match read_context_names(&files, cached) {
                Ok(names) => listing.contexts.push(KubeconfigContexts { files, names }),
                Err(error) => {
                    listing.is_complete &= cached.is_some();
                    listing.contexts.extend(cached.cloned());
                    listing.errors.push(error);
                }
            }
        }
        listing
    }

    pub fn matching_contexts(&self, contexts: &[KubeconfigContexts]) -> Vec<MatchedContext> {
        let mut matches = Vec::new();
        for KubeconfigContexts { files, names } in contexts {
            for name in names {
                let Some(captures) = self.context_pattern.captures(name) else { continue };
                let mut labels = Labels::new();
                for group in self.context_pattern.capture_names().flatten() {
                    if let Some(value) = captures.name(group) {
                        labels.insert(group.to_owned(), to_label_value(value.as_str()));
                    }
                }
                matches.push(MatchedContext { endpoint: Endpoint::new(files.clone(), name), labels });
            }
        }
        matches
    }
}
