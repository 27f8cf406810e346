//! Paths in the fleet file and in the settings file.

use std::path::{Path, PathBuf};

/// A function that makes a path from the fleet file absolute.
pub type PathResolver<'a> = dyn Fn(&Path) -> PathBuf + 'a;

/// Expands a leading `~`, and joins a relative path to `folder`.
pub fn resolve_path(folder: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => folder.join(path),
    }
}
