//! Which files `-f` stands for.

use std::{
    io,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use crate::util::file_stamp::FileStamp;

/// A fleet file, or a folder of them.
#[derive(Clone, Debug)]
pub struct FleetPath {
    pub path: PathBuf,
    pub is_recursive: bool,
}

/// The state on disk of a fleet's files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetStamp(Vec<(PathBuf, FileStamp)>);

fn is_fleet_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
}

/// Hidden names are editors' files, and a ConfigMap's `..data`.
fn is_passed_over(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0 && (name.starts_with('.') || (name.starts_with('_') && entry.file_type().is_dir()))
}

impl FleetPath {
    /// The `.yaml`, `.yml` and `.json` files down to this depth, in order of name.
    fn walk(&self, depth: usize) -> io::Result<Vec<PathBuf>> {
        let walk = WalkDir::new(&self.path).follow_links(true).max_depth(depth).sort_by_file_name();
        let mut files = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !is_passed_over(entry)) {
            match entry {
                Ok(entry) if !entry.file_type().is_dir() && is_fleet_file(entry.path()) => {
                    files.push(entry.into_path())
                }
                Ok(_) => {}
                Err(error) if error.path().is_some_and(may_be_skipped) && error.depth() > 0 => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(files)
    }

    /// The files that are read.
    pub fn files(&self) -> io::Result<Vec<PathBuf>> {
        if !self.path.is_dir() {
            return Ok(vec![self.path.clone()]);
        }
        self.walk(if self.is_recursive { usize::MAX } else { 1 })
    }

    /// The files in subfolders that are not read, and look as if they should be.
    pub fn nested_files(&self) -> Vec<PathBuf> {
        if self.is_recursive || !self.path.is_dir() {
            return Vec::new();
        }
        let all = self.walk(usize::MAX).unwrap_or_default();
        all.into_iter().filter(|file| file.strip_prefix(&self.path).is_ok_and(|it| it.iter().count() > 1)).collect()
    }

    pub fn stamp(&self) -> FleetStamp {
        FleetStamp(
            self.files().unwrap_or_default().into_iter().map(|file| (file.clone(), FileStamp::of(&file))).collect(),
        )
    }
}

/// For what cannot be read: an editor's lock, a broken link to another kind of file, or a volume's `lost+found`.
fn may_be_skipped(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || name == "lost+found" || (!path.is_dir() && !is_fleet_file(path))
}
