//! Fleet files that are under review, and so must not make fleetup read anything that they name.

use std::path::Path;

use super::fleet_files::FleetPath;
use crate::{
    api::plan::ProposedFile,
    schema::{
        diagnostic::{Diagnostic, Diagnostics},
        yaml::YamlFile,
    },
};

/// Reads the file at `path`, or the files of that folder. Blocks.
pub fn read_proposed(path: &FleetPath) -> Result<Vec<ProposedFile>, Diagnostics> {
    let mut files = Vec::new();
    for file in path.files().map_err(|error| Diagnostic::in_file(&path.path, error))? {
        let name = file.strip_prefix(path.folder()).unwrap_or(&file).to_string_lossy().into_owned();
        files.push(ProposedFile { name, text: YamlFile::read(&file)?.text().to_owned() });
    }
    Ok(files)
}

/// The files as if they were in `folder`, so that their relative paths mean the same as those of the files there.
pub(super) fn place_in(folder: &Path, files: &[ProposedFile]) -> Vec<YamlFile> {
    let place = |file: &ProposedFile| YamlFile::from_text(file.name.clone().into(), folder, file.text.clone());
    files.iter().map(place).collect()
}
