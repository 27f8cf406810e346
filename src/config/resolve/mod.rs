//! Turns the fleet's files into a [`Fleet`]: validates them, fills in defaults, and adds discovered clusters.
//!
//! Resolving uses no network. It continues after an error, so that one run reports as many errors as it can.

mod after;
mod calendar;
mod checks;
mod clusters;
mod diagnostics;
mod discovery;
mod empty_guards;
mod exempt;
mod follow;
mod hooks;
mod methods;
mod notifications;
mod rollouts;
mod shared_values;
mod summary;
mod waivers;
mod warnings;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    sync::Arc,
};

use sha2::{Digest, Sha256};

use self::{
    diagnostics::{DiagnosticCollector, FieldPath},
    discovery::DiscoveryOutcome,
    empty_guards::EmptyGuardCheck,
    follow::VersionResolver,
};
use super::{
    file::FleetFile,
    fleet::{Cluster, Fleet, Rollout},
    fleet_files::{FleetPath, FleetStamp},
    git,
    load_context::LoadContext,
    proposed,
};
use crate::{
    api::plan::ProposedFile,
    clients::HttpEndpoint,
    domain::{
        spec::{
            config_revision::{ConfigRevision, GitHistory},
            edit::FleetSpecSummary,
            fleet::{FleetSpec, Limit, RolloutMembers},
            rollout::Member,
        },
        types::{int_or_percent::IntOrPercent, selector::Selector},
    },
    schema::{
        diagnostic::{Diagnostic, Diagnostics, MAX_DIAGNOSTICS, suggest},
        scalars::Parsed,
        text::SelectorText,
        yaml::YamlFile,
    },
};

/// Loads a fleet from its files.
#[derive(Clone, Debug)]
pub struct Loader {
    pub path: FleetPath,
    /// The exec plugins that a hub's Secret may name.
    pub exec_plugins: Vec<String>,
    /// Set for replicas that share a store, which use Git history to tell whose copy of the files is newer.
    pub reads_git_history: bool,
}

/// One YAML document of one of the fleet's files.
struct FleetDocument<'a> {
    file: &'a YamlFile,
    /// The document's position in the file.
    index: usize,
    /// The folder at which the document's relative paths start.
    folder: PathBuf,
    /// That folder, relative to the fleet's own folder.
    subfolder: PathBuf,
    content: FleetFile,
}

impl Loader {
    /// Loads the fleet on a blocking thread. A missing kubeconfig or context is only a warning.
    pub async fn load(self, context: LoadContext) -> Result<Fleet, Diagnostics> {
        let path = self.path.path.clone();
        let loaded = tokio::task::spawn_blocking(move || self.resolve(&context, DiagnosticCollector::default())).await;
        loaded.map_err(|error| Diagnostic::in_file(&path, error))?
    }

    /// Loads the fleet for `fleetup check`, where a missing kubeconfig or context is an error. Blocks.
    pub fn check(&self, context: &LoadContext) -> Result<Fleet, Diagnostics> {
        self.resolve(context, DiagnosticCollector { is_strict: true, ..DiagnosticCollector::default() })
    }

    /// Resolves files that are under review as if they were in this fleet's place. It reads no path that they name.
    pub fn load_proposed(&self, files: &[ProposedFile], context: &LoadContext) -> Result<Fleet, Diagnostics> {
        let files = proposed::place_in(self.path.folder(), files);
        let diagnostics = DiagnosticCollector { is_offline: true, ..DiagnosticCollector::default() };
        self.resolve_files(&files, self.path.stamp(), Vec::new(), context, diagnostics)
    }

    fn resolve(&self, context: &LoadContext, diagnostics: DiagnosticCollector) -> Result<Fleet, Diagnostics> {
        let stamp = self.path.stamp();
        let nested_files = self.path.nested_files();
        let paths = self.path.files().map_err(|error| Diagnostic::in_file(&self.path.path, error))?;
        let files = paths.iter().map(|path| YamlFile::read(path)).collect::<Result<Vec<_>, _>>()?;
        self.resolve_files(&files, stamp, nested_files, context, diagnostics)
    }

    fn resolve_files(
        &self,
        files: &[YamlFile],
        stamp: FleetStamp,
        nested_files: Vec<PathBuf>,
        context: &LoadContext,
        mut diagnostics: DiagnosticCollector,
    ) -> Result<Fleet, Diagnostics> {
        let path = &self.path.path;
        let documents = parse_documents(path, files)?;
        let has_discovery = documents.iter().any(|document| !document.content.discovery.is_empty());

        let (clusters, discovery) = clusters::resolve(&documents, context, &self.exec_plugins, &mut diagnostics);
        reject_nested_files(&nested_files, &clusters, &discovery)?;
        if !has_discovery && clusters.is_empty() {
            let message = "there are no clusters; list some under `clusters`, or add `discovery`";
            return Err(Diagnostic::in_file(path, message).into());
        }
        let empty_guards = EmptyGuardCheck {
            clusters: &clusters,
            in_force: if has_discovery { context.in_force.as_deref() } else { None },
            is_discovery_pending: clusters.is_empty() || !discovery.pending.is_empty(),
        };
        let mut calendar = calendar::resolve(&documents, &empty_guards, &mut diagnostics);
        let mut versions = VersionResolver { choices: &context.choices, sources: Vec::new() };
        let pending = &discovery.pending;
        let rollouts =
            rollouts::resolve(&documents, &empty_guards, pending, &mut calendar, &mut versions, &mut diagnostics);
        let end_of_life_url = end_of_life_url(&documents, &mut diagnostics);
        let receivers = notifications::resolve(&documents, &mut diagnostics);
        summary::validate_removed(&documents, &mut diagnostics);
        if !diagnostics.errors.is_empty() {
            return Err(Diagnostics(diagnostics.errors));
        }

        let paths: Vec<_> = files.iter().filter(|_| !diagnostics.is_offline).map(|file| file.path.clone()).collect();
        let history =
            if paths.is_empty() { GitHistory::None } else { git::history_of(path, &paths, self.reads_git_history) };
        // A checkout that has changed since its files were read is at another commit.
        let commit = history.clean_commit().filter(|_| self.path.stamp() == stamp);
        let revision = config_revision(files, &paths, if self.reads_git_history { history } else { GitHistory::None });
        let summary = summary::summarize(&documents, &revision.digest, &clusters, &calendar, &rollouts, &receivers);
        let summary = Arc::new(summary);
        let spec = Arc::new(FleetSpec { commit, ..fleet_spec(&clusters, &rollouts, calendar.limits, summary.clone()) });
        Ok(Fleet {
            clusters,
            rollouts,
            receivers,
            sources: versions.sources,
            end_of_life_url,
            spec,
            stamp,
            nested_files,
            revision,
            summary,
            discovery_cache: Arc::new(discovery.cache),
            has_discovery,
            hub_queries: discovery.hub_queries,
            warnings: diagnostics.warnings,
        })
    }
}

fn parse_documents<'a>(fleet: &Path, files: &'a [YamlFile]) -> Result<Vec<FleetDocument<'a>>, Diagnostic> {
    let mut documents = Vec::new();
    for file in files {
        let absolute =
            std::path::absolute(file.base.join(&file.path)).map_err(|error| Diagnostic::in_file(&file.path, error))?;
        let folder = absolute.parent().unwrap_or(&absolute);
        let is_proposed = !file.base.as_os_str().is_empty();
        let relative = if is_proposed { Some(file.path.as_path()) } else { file.path.strip_prefix(fleet).ok() };
        let subfolder = relative.and_then(Path::parent).unwrap_or(Path::new(""));
        for (index, content) in file.parse()?.into_iter().enumerate() {
            documents.push(FleetDocument {
                file,
                index,
                folder: folder.to_owned(),
                subfolder: subfolder.to_owned(),
                content,
            });
        }
    }
    Ok(documents)
}

/// An unread file in a subfolder is an error, because it might hold a freeze. The fleet's own kubeconfigs may be there.
fn reject_nested_files(
    nested_files: &[PathBuf],
    clusters: &[Arc<Cluster>],
    discovery: &DiscoveryOutcome,
) -> Result<(), Diagnostics> {
    if nested_files.is_empty() {
        return Ok(());
    }
    let mut kubeconfigs: HashSet<&PathBuf> = HashSet::new();
    kubeconfigs.extend(clusters.iter().flat_map(|cluster| &cluster.endpoint.kubeconfigs));
    kubeconfigs.extend(discovery.hub_queries.iter().flat_map(|query| &query.hub.kubeconfigs));
    kubeconfigs.extend(discovery.cache.kubeconfigs.values().flatten().flat_map(|contexts| &contexts.files));
    let kubeconfigs: HashSet<_> = kubeconfigs.into_iter().filter_map(|file| file.canonicalize().ok()).collect();

    let unread = nested_files.iter().filter(|file| !file.canonicalize().is_ok_and(|file| kubeconfigs.contains(&file)));
    let message = "this file is in a subfolder, and is not read; give --recursive, or start the folder's name with `_`";
    let errors: Vec<_> = unread.take(MAX_DIAGNOSTICS).map(|file| Diagnostic::in_file(file, message)).collect();
    if errors.is_empty() { Ok(()) } else { Err(Diagnostics(errors)) }
}

fn config_revision(files: &[YamlFile], paths: &[PathBuf], history: GitHistory) -> ConfigRevision {
    let mut hasher = Sha256::new();
    for file in files {
        hasher.update(file.text());
    }
    let digest = hex::encode(&hasher.finalize()[..16]);
    let modified = paths.iter().filter_map(|path| path.metadata().ok()?.modified().ok()?.try_into().ok());
    ConfigRevision { digest, modified: modified.max().unwrap_or_default(), history }
}

/// The part of the fleet that admission decides by.
fn fleet_spec(
    clusters: &[Arc<Cluster>],
    rollouts: &[Arc<Rollout>],
    limits: Vec<Limit>,
    summary: Arc<FleetSpecSummary>,
) -> FleetSpec {
    // Only limits need the clusters' labels.
    let labelled_clusters = if limits.is_empty() { &[] } else { clusters };
    FleetSpec {
        rollouts: rollouts.iter().map(|rollout| members_with_version(rollout)).collect(),
        labels: labelled_clusters.iter().map(|cluster| (cluster.name.clone(), cluster.labels.clone())).collect(),
        limits,
        summary: Some(summary),
        commit: None,
    }
}

/// A cluster whose `follow` has not chosen a version yet has nothing to upgrade to.
fn members_with_version(Rollout { spec, members, .. }: &Rollout) -> RolloutMembers {
    let has_version = |member: &&Member| !spec.for_member(member).version.is_unchosen();
    let is_complete = spec.follows.iter().all(|follow| follow.in_force.is_some());
    let members = if is_complete { members.clone() } else { members.iter().filter(has_version).cloned().collect() };
    RolloutMembers { spec: spec.clone(), members }
}

fn end_of_life_url(documents: &[FleetDocument<'_>], diagnostics: &mut DiagnosticCollector) -> Option<String> {
    let mut url = None;
    for document in documents {
        let Some(entry) = &document.content.end_of_life else { continue };
        let field = FieldPath { document, path: "endOfLife.url".into() };
        if let Err(error) = HttpEndpoint::new(&entry.url).validate() {
            diagnostics.error(&field, error.message);
        }
        if url.replace(entry.url.clone()).is_some() {
            diagnostics.error(&field, "another file or document has `endOfLife` too; remove one of the two");
        }
    }
    url
}

/// Every item of the top-level list `key`, across all documents, with its field.
fn entries<'a, T: 'a>(
    documents: &'a [FleetDocument<'a>],
    key: &'static str,
    list: impl Fn(&FleetFile) -> &[T] + Copy,
) -> impl Iterator<Item = (FieldPath<'a>, &'a T)> {
    documents.iter().flat_map(move |document| {
        list(&document.content)
            .iter()
            .enumerate()
            .map(move |(index, entry)| (FieldPath { document, path: format!("{key}[{index}]") }, entry))
    })
}

fn rollout_names<'a>(documents: &'a [FleetDocument<'a>]) -> Vec<&'a str> {
    entries(documents, "rollouts", |file| &file.rollouts).map(|(_, entry)| entry.name.as_str()).collect()
}

/// Reports each of `names` that is not the name of a rollout.
fn validate_rollout_names(
    field: &FieldPath<'_>,
    names: &[String],
    known: &[&str],
    diagnostics: &mut DiagnosticCollector,
) {
    for name in names {
        if !known.contains(&name.as_str()) {
            diagnostics.error(field, format!("there is no rollout {name:?}; {}", suggest(name, known)));
        }
    }
}

/// Reports an empty list under a key whose absence means "all", because the list would match nothing.
fn reject_empty_list<T>(entry: &FieldPath<'_>, key: &str, list: Option<&[T]>, diagnostics: &mut DiagnosticCollector) {
    if list.is_some_and(<[T]>::is_empty) {
        diagnostics.error(&entry.child(key), format!("`{key}` is empty; add items, or remove the key to mean all"));
    }
}

/// Parses the `selector` of an entry. A missing selector selects every cluster.
fn parse_selector(
    entry: &FieldPath<'_>,
    text: Option<&SelectorText>,
    diagnostics: &mut DiagnosticCollector,
) -> Selector {
    match text.map(SelectorText::selector) {
        Some(Ok(selector)) => selector,
        Some(Err(error)) => {
            diagnostics.error(&entry.child("selector"), error);
            Selector::default()
        }
        None => Selector::default(),
    }
}

fn validate_max_concurrent(
    entry: &FieldPath<'_>,
    max_concurrent: Option<Parsed<IntOrPercent>>,
    diagnostics: &mut DiagnosticCollector,
) {
    if matches!(max_concurrent, Some(Parsed(IntOrPercent::Count(0) | IntOrPercent::Percent(0)))) {
        let message = "`maxConcurrent` must be at least 1; to keep upgrades from starting, set `paused: true`";
        diagnostics.error(&entry.child("maxConcurrent"), message);
    }
}
