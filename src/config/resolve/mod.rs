//! From files to a [`Fleet`]. It needs no network, and reports every mistake that it can.

mod calendar;
mod checks;
mod clusters;
mod discovered;
mod empty;
mod exempt;
mod methods;
mod notifications;
mod rollouts;
mod summary;

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::Arc,
};

use sha2::{Digest, Sha256};

use self::{discovered::Discovered, empty::EmptyGuards};
use super::{
    file::FleetFile,
    fleet::{Cluster, Fleet},
    git,
    known::LoadContext,
    path::FleetPath,
};
use crate::{
    domain::{
        spec::{
            config_revision::{ConfigRevision, GitHistory},
            fleet::{FleetSpec, RolloutMembers},
        },
        types::{int_or_percent::IntOrPercent, names::is_label_value, selector::Selector},
    },
    schema::{
        diagnostic::{Diagnostic, Diagnostics, MAX_DIAGNOSTICS},
        scalars::Parsed,
        text::SelectorText,
        yaml::YamlFile,
    },
};

/// The settings by which a fleet is loaded.
#[derive(Clone, Debug)]
pub struct Loader {
    pub path: FleetPath,
    /// The exec plugins that a hub's Secret may name.
    pub exec_plugins: Vec<String>,
    /// Only daemons that share a store have copies of the file to put in order.
    pub reads_git_history: bool,
}

/// One YAML document of one file.
struct Document<'a> {
    source: &'a YamlFile,
    index: usize,
    /// Where relative paths start.
    folder: PathBuf,
    content: FleetFile,
}

/// A key in a document.
#[derive(Clone)]
struct Place<'a> {
    document: &'a Document<'a>,
    key: String,
}

impl<'a> Place<'a> {
    fn at(&self, key: impl std::fmt::Display) -> Self {
        Self { document: self.document, key: format!("{}.{key}", self.key) }
    }

    fn problem(&self, message: impl ToString) -> Diagnostic {
        self.document.source.diagnostic(self.document.index, &self.key, message)
    }

    /// `file:line`, to point at from another place.
    fn address(&self) -> String {
        let problem = self.problem("");
        format!("{}:{}", problem.file.display(), problem.line.unwrap_or(1))
    }
}

/// Every item of one top-level list, across all documents.
fn entries<'a, T: 'a>(
    documents: &'a [Document<'a>],
    key: &'static str,
    list: impl Fn(&FleetFile) -> &[T] + Copy,
) -> impl Iterator<Item = (Place<'a>, &'a T)> {
    documents.iter().flat_map(move |document| {
        list(&document.content)
            .iter()
            .enumerate()
            .map(move |(index, entry)| (Place { document, key: format!("{key}[{index}]") }, entry))
    })
}

#[derive(Default)]
struct Findings {
    is_check: bool,
    problems: Vec<Diagnostic>,
    warnings: Vec<String>,
}

impl Findings {
    fn is_full(&self) -> bool {
        self.problems.len() >= MAX_DIAGNOSTICS
    }

    fn refuse(&mut self, place: &Place<'_>, message: impl ToString) {
        if !self.is_full() {
            self.problems.push(place.problem(message));
        }
    }

    /// For a kubeconfig or a context that is missing. Outside `check`, that holds only its own clusters.
    fn refuse_in_check(&mut self, place: &Place<'_>, message: impl ToString) {
        if self.is_check {
            self.refuse(place, message);
        } else if self.warnings.len() < MAX_DIAGNOSTICS {
            self.warn(place, message);
        }
    }

    fn warn(&mut self, place: &Place<'_>, message: impl ToString) {
        self.warnings.push(place.problem(message).to_string());
    }
}

/// The names of one kind of thing.
struct Unique<'a> {
    noun: &'static str,
    seen: HashMap<String, Place<'a>>,
}

impl<'a> Unique<'a> {
    fn new(noun: &'static str) -> Self {
        Self { noun, seen: HashMap::new() }
    }

    fn claim(&mut self, name: &str, entry: &Place<'a>, findings: &mut Findings) {
        let (noun, place) = (self.noun, entry.at("name"));
        if name.is_empty() || !is_label_value(name) {
            findings.refuse(&place, format!("a {noun}'s name has {}", clusters::LABEL_RULE));
        }
        if let Some(first) = self.seen.insert(name.to_owned(), place.clone()) {
            findings.refuse(
                &place,
                format!("duplicate name: {noun} {name} is also at {}; rename one of them", first.address()),
            );
        }
    }
}

fn selector(place: &Place<'_>, text: Option<&SelectorText>, findings: &mut Findings) -> Selector {
    let parsed = text.map_or(Ok(Selector::default()), SelectorText::selector);
    parsed.inspect_err(|why| findings.refuse(&place.at("selector"), why)).unwrap_or_default()
}

fn require_a_slot(place: &Place<'_>, max_concurrent: Option<Parsed<IntOrPercent>>, findings: &mut Findings) {
    if matches!(max_concurrent, Some(Parsed(IntOrPercent::Count(0) | IntOrPercent::Percent(0)))) {
        findings.refuse(&place.at("maxConcurrent"), "it is at least 1; to let nothing start, set `paused: true`");
    }
}

impl Loader {
    pub async fn load(self, known: LoadContext) -> Result<Fleet, Diagnostics> {
        let path = self.path.path.clone();
        let loaded = tokio::task::spawn_blocking(move || self.resolve(&known, false)).await;
        loaded.map_err(|error| Diagnostic::in_file(&path, error))?
    }

    /// Blocks. It also refuses a kubeconfig or a context that is missing.
    pub fn check(&self, known: &LoadContext) -> Result<Fleet, Diagnostics> {
        self.resolve(known, true)
    }

    fn resolve(&self, known: &LoadContext, is_check: bool) -> Result<Fleet, Diagnostics> {
        let (path, stamp, nested_files) = (&self.path.path, self.path.stamp(), self.path.nested_files());
        let files = self.path.files().map_err(|error| Diagnostic::in_file(path, error))?;
        let sources = files.iter().map(|file| YamlFile::read(file)).collect::<Result<Vec<_>, _>>()?;
        let documents = documents(&sources)?;
        let discovers = documents.iter().any(|document| !document.content.discovery.is_empty());

        let mut findings = Findings { is_check, ..Findings::default() };
        let (clusters, discovered) = clusters::resolve(&documents, known, &self.exec_plugins, &mut findings);
        refuse_nested_files(&nested_files, &clusters, &discovered)?;
        if !discovers && clusters.is_empty() {
            let message = "there are no clusters; list some under `clusters`, or add `discovery`";
            return Err(Diagnostic::in_file(path, message).into());
        }
        let Discovered { queries, listings, unlisted } = discovered;
        let empty = EmptyGuards {
            clusters: &clusters,
            in_force: if discovers { known.in_force.as_deref() } else { None },
            is_undiscovered: clusters.is_empty() || !unlisted.is_empty(),
        };
        let mut calendar = calendar::resolve(&documents, &empty, &mut findings);
        let rollouts = rollouts::resolve(&documents, &empty, &unlisted, &mut calendar, &mut findings);
        let receivers = notifications::resolve(&documents, &mut findings);
        summary::check_removed(&documents, &mut findings);
        if !findings.problems.is_empty() {
            return Err(Diagnostics(findings.problems));
        }

        let history = if self.reads_git_history { git::history_of(path, &files) } else { GitHistory::None };
        let edition = edition(&sources, history);
        let summary = Arc::new(summary::of(&documents, &edition.digest, &clusters, &calendar, &rollouts, &receivers));
        let labelled = clusters.iter().filter(|_| !calendar.limits.is_empty());
        let agenda = Arc::new(FleetSpec {
            rollouts: rollouts
                .iter()
                .map(|it| RolloutMembers { spec: it.spec.clone(), members: it.members.clone() })
                .collect(),
            labels: labelled.map(|cluster| (cluster.name.clone(), cluster.labels.clone())).collect(),
            limits: calendar.limits,
            summary: Some(summary.clone()),
        });
        Ok(Fleet {
            clusters,
            rollouts,
            receivers,
            spec: agenda,
            stamp,
            nested_files,
            revision: edition,
            summary,
            discovery_cache: Arc::new(listings),
            has_discovery: discovers,
            hub_queries: queries,
            warnings: findings.warnings,
        })
    }
}

fn documents(sources: &[YamlFile]) -> Result<Vec<Document<'_>>, Diagnostic> {
    let mut documents = Vec::new();
    for source in sources {
        let absolute = std::path::absolute(&source.path).map_err(|error| Diagnostic::in_file(&source.path, error))?;
        let folder = absolute.parent().unwrap_or(&absolute);
        for (index, content) in source.parse()?.into_iter().enumerate() {
            documents.push(Document { source, index, folder: folder.to_owned(), content });
        }
    }
    Ok(documents)
}

/// A freeze in a subfolder must not be left out in silence. The fleet's own kubeconfigs may be there.
fn refuse_nested_files(
    nested: &[PathBuf],
    clusters: &[Arc<Cluster>],
    discovered: &Discovered,
) -> Result<(), Diagnostics> {
    if nested.is_empty() {
        return Ok(());
    }
    let endpoints = clusters.iter().map(|it| &it.endpoint).chain(discovered.queries.iter().map(|it| &it.hub));
    let searched = discovered.listings.kubeconfigs.values().flatten().flat_map(|it| &it.files);
    let named: HashSet<_> = endpoints.flat_map(|it| &it.kubeconfigs).chain(searched).collect();
    let kubeconfigs: HashSet<_> = named.into_iter().filter_map(|file| file.canonicalize().ok()).collect();
    let unread = nested.iter().filter(|file| !file.canonicalize().is_ok_and(|file| kubeconfigs.contains(&file)));
    let message = "this file is in a subfolder, and is not read; give --recursive, or start the folder's name with `_`";
    let problems: Vec<_> = unread.take(MAX_DIAGNOSTICS).map(|file| Diagnostic::in_file(file, message)).collect();
    if problems.is_empty() { Ok(()) } else { Err(Diagnostics(problems)) }
}

fn edition(sources: &[YamlFile], history: GitHistory) -> ConfigRevision {
    let digest = sources.iter().fold(Sha256::new(), |digest, source| digest.chain_update(source.text())).finalize();
    let dates = sources.iter().filter_map(|source| source.path.metadata().ok()?.modified().ok()?.try_into().ok());
    ConfigRevision { digest: hex::encode(&digest[..16]), modified: dates.max().unwrap_or_default(), history }
}
