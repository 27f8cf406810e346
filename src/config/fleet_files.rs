//! Lists the fleet's files, from the file or the folder that `-f` names.

use std::{
    io,
    path::{Path, PathBuf},
};

use walkdir::{DirEntry, WalkDir};

use crate::util::file_stamp::FileStamp;

/// The path of a fleet file, or of a folder of fleet files.
#[derive(Clone, Debug)]
pub struct FleetPath {
    pub path: PathBuf,
    /// Whether the files in subfolders are read too.
    pub is_recursive: bool,
}

/// The paths and stamps of a fleet's files. It changes when a file is added, removed or modified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FleetStamp(Vec<(PathBuf, FileStamp)>);

fn is_fleet_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".yaml", ".yml", ".json"].iter().any(|extension| name.ends_with(extension))
}

/// Hidden entries are editors' files, or a mounted ConfigMap's `..data`. Users exclude a folder with a leading `_`.
fn is_ignored(entry: &DirEntry) -> bool {
    let name = entry.file_name().to_string_lossy();
    entry.depth() > 0 && (name.starts_with('.') || (name.starts_with('_') && entry.file_type().is_dir()))
}

impl FleetPath {
    /// The `.yaml`, `.yml` and `.json` files down to `depth`, in order of name.
    fn walk(&self, depth: usize) -> io::Result<Vec<PathBuf>> {
        let walk = WalkDir::new(&self.path).follow_links(true).max_depth(depth).sort_by_file_name();
        let mut files = Vec::new();
        for entry in walk.into_iter().filter_entry(|entry| !is_ignored(entry)) {
            match entry {
                Ok(entry) if !entry.file_type().is_dir() && is_fleet_file(entry.path()) => {
                    files.push(entry.into_path())
                }
                Ok(_) => {}
                Err(error) if error.path().is_some_and(is_harmless_if_unreadable) && error.depth() > 0 => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(files)
    }

    /// The fleet's own folder, or the folder of its only file.
    pub fn folder(&self) -> &Path {
        if self.path.is_dir() { &self.path } else { self.path.parent().unwrap_or(&self.path) }
    }

    /// The files to load the fleet from.
    pub fn files(&self) -> io::Result<Vec<PathBuf>> {
        if !self.path.is_dir() {
            return Ok(vec![self.path.clone()]);
        }
        self.walk(if self.is_recursive { usize::MAX } else { 1 })
    }

    /// The files in subfolders that look like fleet files, but are not read because the path is not recursive.
    pub fn nested_files(&self) -> Vec<PathBuf> {
        if self.is_recursive || !self.path.is_dir() {
            return Vec::new();
        }
        let all = self.walk(usize::MAX).unwrap_or_default();
        let is_nested =
            |file: &PathBuf| file.strip_prefix(&self.path).is_ok_and(|relative| relative.iter().count() > 1);
        all.into_iter().filter(is_nested).collect()
    }

    pub fn stamp(&self) -> FleetStamp {
        FleetStamp(
            self.files().unwrap_or_default().into_iter().map(|file| (file.clone(), FileStamp::of(&file))).collect(),
        )
    }
}

/// Whether an unreadable path is harmless: an editor's lock, a volume's `lost+found`, or a broken link that is not
/// named like a fleet file.
fn is_harmless_if_unreadable(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with('.') || name == "lost+found" || (!path.is_dir() && !is_fleet_file(path))
}
