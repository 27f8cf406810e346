//! Telling whether files have changed, without reading them.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

/// Links are followed, so a ConfigMap's swap shows, as does an editor's rename.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Self(path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}

/// The state on disk of a fleet file, or a folder of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetStamp(Vec<(PathBuf, Stamp)>);

impl FleetStamp {
    pub fn of(path: &Path) -> Self {
        Self(fleet_files(path).unwrap_or_default().into_iter().map(|file| (file.clone(), Stamp::of(&file))).collect())
    }
}

/// Hidden names are left out: they are editors' files, and a ConfigMap's `..data`.
pub(super) fn fleet_files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        !name.starts_with('.') && [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
    });
    files.sort();
    Ok(files)
}
