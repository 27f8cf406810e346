//! From files to a [`Fleet`]. It reads files only, and reports every mistake that it can.

mod clusters;
mod rollouts;

pub use rollouts::DEFER_AFTER;

use std::path::{Path, PathBuf};

use super::{
    file::FleetFile,
    fleet::Fleet,
    problem::{MAX_PROBLEMS, Problem, Problems},
    stamp::{FleetStamp, fleet_files},
    yaml::Source,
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

/// Blocks. `path` is a file, or a folder of `.yaml`, `.yml` and `.json` files.
pub fn load(path: &Path) -> Result<Fleet, Problems> {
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
    let clusters = clusters::resolve(&documents, &mut findings);
    let rollouts = rollouts::resolve(&documents, &clusters, &mut findings);
    if !findings.problems.is_empty() {
        return Err(Problems(findings.problems));
    }
    Ok(Fleet { clusters, rollouts, stamp, discovers, warnings: findings.warnings })
}
