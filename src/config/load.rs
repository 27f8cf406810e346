//! From files to a [`Fleet`]. It reads no cluster, and reports every mistake that it can.

mod calendar;
mod checks;
mod clusters;
mod methods;
mod notifications;
mod rollouts;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures::future::join_all;
use sha2::{Digest, Sha256};

use super::{
    file::FleetFile,
    fleet::Fleet,
    problem::{MAX_PROBLEMS, Problem, Problems},
    scalars::Parsed,
    stamp::{FleetStamp, fleet_files},
    text::SelectorText,
    yaml::Source,
};
use crate::{
    domain::{
        agenda::{Agenda, Roster},
        edition::Edition,
        names::is_label_value,
        quota::Quota,
        selector::Selector,
    },
    k8s::hub::{Query, Registered},
    metrics::daemon::DaemonMetrics,
};

/// One YAML document of one file.
struct Document<'a> {
    source: &'a Source,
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

    fn problem(&self, message: impl ToString) -> Problem {
        self.document.source.problem(self.document.index, &self.key, message)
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
    problems: Vec<Problem>,
    warnings: Vec<String>,
}

impl Findings {
    fn is_full(&self) -> bool {
        self.problems.len() >= MAX_PROBLEMS
    }

    fn refuse(&mut self, place: &Place<'_>, message: impl ToString) {
        if !self.is_full() {
            self.problems.push(place.problem(message));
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

fn require_a_slot(place: &Place<'_>, max_concurrent: Option<Parsed<Quota>>, findings: &mut Findings) {
    if matches!(max_concurrent, Some(Parsed(Quota::Count(0) | Quota::Percent(0)))) {
        findings.refuse(&place.at("maxConcurrent"), "it is at least 1; to let nothing start, set `paused: true`");
    }
}

/// Blocks. `path` is a file, or a folder of `.yaml`, `.yml` and `.json` files.
/// It leaves out the clusters that only a hub knows of.
pub fn load(path: &Path) -> Result<Fleet, Problems> {
    load_with(path, None)
}

/// What hubs have answered, and the exec plugins that their Secrets may name.
pub struct Answers {
    pub found: HashMap<Query, Result<Vec<Registered>, String>>,
    pub plugins: Vec<String>,
}

/// With the clusters that hubs know of. A lookup that fails is an error, and never a smaller fleet.
pub async fn load_all(path: &Path, plugins: &[String], metrics: &DaemonMetrics) -> Result<Fleet, Problems> {
    let read = async |answers: Option<Answers>| {
        let own = path.to_owned();
        let loaded = tokio::task::spawn_blocking(move || load_with(&own, answers.as_ref())).await;
        loaded.map_err(|error| Problem::in_file(path, error))?
    };
    let fleet = read(None).await?;
    if fleet.queries.is_empty() {
        return Ok(fleet);
    }
    let answers = join_all(fleet.queries.iter().map(|query| query.ask(metrics))).await;
    read(Some(Answers { found: fleet.queries.into_iter().zip(answers).collect(), plugins: plugins.to_vec() })).await
}

fn edition(sources: &[Source]) -> Edition {
    let digest = sources.iter().fold(Sha256::new(), |digest, source| digest.chain_update(source.text())).finalize();
    let dates = sources.iter().filter_map(|source| source.path.metadata().ok()?.modified().ok()?.try_into().ok());
    Edition {
        digest: digest[..16].iter().map(|byte| format!("{byte:02x}")).collect(),
        modified: dates.max().unwrap_or_default(),
    }
}

fn load_with(path: &Path, answers: Option<&Answers>) -> Result<Fleet, Problems> {
    let stamp = FleetStamp::of(path);
    let files = fleet_files(path).map_err(|error| Problem::in_file(path, error))?;
    let sources = files.iter().map(|file| Source::read(file)).collect::<Result<Vec<_>, _>>()?;
    let mut documents = Vec::new();
    for source in &sources {
        let absolute = std::path::absolute(&source.path).map_err(|error| Problem::in_file(&source.path, error))?;
        let folder = absolute.parent().unwrap_or(&absolute);
        let contents = source.parse()?.into_iter().enumerate();
        documents.extend(contents.map(|(index, content)| Document {
            source,
            index,
            folder: folder.to_owned(),
            content,
        }));
    }
    let discovers = documents.iter().any(|document| !document.content.discovery.is_empty());
    if !discovers && documents.iter().all(|document| document.content.clusters.is_empty()) {
        return Err(
            Problem::in_file(path, "there are no clusters; list some under `clusters`, or add `discovery`").into()
        );
    }

    let mut findings = Findings::default();
    let (clusters, queries) = clusters::resolve(&documents, answers, &mut findings);
    let calendar = calendar::resolve(&documents, &clusters, &mut findings);
    let rollouts = rollouts::resolve(&documents, &clusters, &calendar, &mut findings);
    let receivers = notifications::resolve(&documents, &mut findings);
    if !findings.problems.is_empty() {
        return Err(Problems(findings.problems));
    }
    let labelled = clusters.iter().filter(|_| !calendar.limits.is_empty());
    let agenda = Arc::new(Agenda {
        rosters: rollouts.iter().map(|it| Roster { rules: it.rules.clone(), members: it.members.clone() }).collect(),
        labels: labelled.map(|cluster| (cluster.name.clone(), cluster.labels.clone())).collect(),
        limits: calendar.limits,
    });
    let edition = edition(&sources);
    Ok(Fleet { clusters, rollouts, receivers, agenda, stamp, edition, discovers, queries, warnings: findings.warnings })
}
